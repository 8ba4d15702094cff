"""Weights themselves, sampled or masked, as custom ops.

They are a float32 matrix with a spread for each, and `config` is that of a linear layer of that
shape with no bias.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_vd import _native

from ._dispatch import define
from ._memory import adjacent, flat, matrix, place_of
from ._ops import at_threshold, compiled, noise_of


class Normal(NamedTuple):
    """A matrix of independent normal values, with no gaps."""

    mean: Tensor
    variance: Tensor

    @classmethod
    def of_weights(cls, theta: Tensor, spread: Tensor, config: str, is_sampled: bool) -> "Normal":
        """Pruned ones have a mean of zero."""
        parameters = [adjacent(theta), adjacent(spread)]
        normal = cls(theta.new_empty(theta.shape), theta.new_empty(theta.shape))
        with place_of(theta, parameters) as place:
            native = compiled(config).native
            native.operands(place, list(map(flat, parameters)), is_sampled, *map(flat, normal))
        return normal

    @classmethod
    def of_outputs(cls, x: Tensor, weights: "Normal", bias: "Normal") -> "Normal":
        """Those of a linear layer."""
        x = adjacent(x)
        shape = (len(x), len(weights.mean))
        normal = cls(x.new_empty(shape), x.new_empty(shape))
        squares = torch.empty_like(x)
        with place_of(x, [*weights, *bias]) as place:
            operands = (matrix(x), weights.native(), bias.native(), matrix(squares))
            normal.native().measure(place, *operands)
        return normal

    def native(self) -> _native.Normal:
        return _native.Normal(matrix(self.mean), matrix(self.variance))

    def samples(self, key: Tensor, count: int = 1) -> Tensor:
        """Each one's rows follow the last one's."""
        y = self.mean.new_empty(count * len(self.mean), self.mean.shape[1])
        with place_of(y, [key]) as place:
            self.native().sample_outputs(place, noise_of(key, row_offset=0), matrix(y))
        return y


def _weight_outputs(
    theta: Tensor,
    spread: Tensor,
    key: Tensor | None,
    threshold: Tensor | None,
    config: str,
    row_offset: int,
) -> tuple[Tensor, Tensor]:
    return theta.new_empty(theta.shape), theta.new_empty([0] if key is None else theta.shape)


def _weight(
    theta: Tensor,
    spread: Tensor,
    key: Tensor | None,
    threshold: Tensor | None,
    config: str,
    row_offset: int,
) -> tuple[Tensor, Tensor]:
    """A sample, and its derivative by the variance. With no `key` it is the masked mean."""
    normal = Normal.of_weights(theta, spread, at_threshold(config, threshold), key is not None)
    if key is None:
        return normal.mean, theta.new_empty(0)
    sample, weight_r = _weight_outputs(theta, spread, key, threshold, config, row_offset)
    with place_of(theta, [key]) as place:
        noise = noise_of(key, row_offset)
        normal.native().sample_weights(place, noise, matrix(sample), matrix(weight_r))
    return sample, weight_r


def _weight_gradients(
    g: Tensor,
    weight_r: Tensor,
    theta: Tensor,
    spread: Tensor,
    threshold: Tensor | None,
    config: str,
) -> tuple[Tensor, Tensor]:
    return theta.new_empty(theta.shape), theta.new_empty(theta.shape)


def _weight_backward(
    g: Tensor,
    weight_r: Tensor,
    theta: Tensor,
    spread: Tensor,
    threshold: Tensor | None,
    config: str,
) -> tuple[Tensor, Tensor]:
    """The gradients of the means and of the spreads."""
    is_sampled = weight_r.numel() > 0
    d_theta = theta.new_empty(theta.shape).copy_(g)
    d_spread = adjacent(d_theta * weight_r) if is_sampled else torch.zeros_like(d_theta)
    parameters = [adjacent(theta), adjacent(spread)]
    with place_of(d_theta, [d_spread, *parameters]) as place:
        compiled(at_threshold(config, threshold)).native.operands_backward(
            place, list(map(flat, parameters)), is_sampled, flat(d_theta), flat(d_spread)
        )
    return d_theta, d_spread


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    theta, spread, _key, threshold, ctx.config, _row_offset = inputs
    _, weight_r = output
    ctx.save_for_backward(weight_r, theta, spread, threshold)
    ctx.mark_non_differentiable(weight_r)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, g: Tensor | None, _: Any) -> Any:
    gradients = (None, None) if g is None else weight_backward(g, *ctx.saved_tensors, ctx.config)
    return *gradients, None, None, None, None


weight = define(_weight, _weight_outputs, _keep, _differentiate)
weight_backward = define(_weight_backward, _weight_gradients)
