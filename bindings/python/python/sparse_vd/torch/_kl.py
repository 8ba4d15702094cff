"""A layer's KL divergence as a custom op. The centres are a Gaussian prior's means, if not zero."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._dispatch import define
from ._memory import adjacent, empty, flat, place_of
from ._ops import compiled, in_slots, present


def _kl(
    weight: Tensor,
    spread: Tensor,
    bias: Tensor | None,
    bias_spread: Tensor | None,
    centre: Tensor | None,
    bias_centre: Tensor | None,
    config: str,
) -> Tensor:
    """A layer's KL divergence, in float64, and its number of kept weights."""
    native = compiled(config).native
    channels_last = compiled(config).can_keep_order_of(weight)
    slots = present(weight, spread, bias, bias_spread)
    parameters = [adjacent(slot, channels_last) for slot in slots]
    centres = [adjacent(tensor, channels_last) for tensor in present(centre, bias_centre)]
    workspace = weight.new_empty(native.kl_workspace, dtype=torch.float64)
    totals = weight.new_empty(native.kl_totals, dtype=torch.float64)
    with place_of(weight, parameters + centres) as place:
        inputs = (list(map(flat, parameters)), list(map(flat, centres)))
        native.kl(place, *inputs, flat(workspace), flat(totals))
    return totals.sum(0)


def _kl_gradients(
    g: Tensor, parameters: Sequence[Tensor], centres: Sequence[Tensor], config: str
) -> list[Tensor]:
    pairs = zip(parameters, compiled(config).parameters, strict=True)
    channels_last = compiled(config).can_keep_order_of(parameters[0])
    return [
        empty(like, like.shape if facts.is_in_kl else [0], channels_last) for like, facts in pairs
    ]


def _kl_backward(
    g: Tensor, parameters: Sequence[Tensor], centres: Sequence[Tensor], config: str
) -> list[Tensor]:
    """Each parameter's gradient, which is empty if the KL does not depend on it."""
    results = _kl_gradients(g, parameters, centres, config)
    channels_last = compiled(config).can_keep_order_of(parameters[0])
    parameters = [adjacent(parameter, channels_last) for parameter in parameters]
    centres = [adjacent(centre, channels_last) for centre in centres]
    with place_of(g, parameters + centres) as place:
        # Reading a GPU's factor would wait for it.
        factor = g.tolist()[0] if g.is_cpu else 1.0
        inputs = (list(map(flat, parameters)), list(map(flat, centres)))
        compiled(config).native.kl_backward(place, *inputs, factor, list(map(flat, results)))
    if not g.is_cpu:
        torch._foreach_mul_(results, g[0].float())
    return results


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.config = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, g: Tensor) -> Any:
    *slots, centre, bias_centre = ctx.saved_tensors
    results = kl_backward(g, present(*slots), present(centre, bias_centre), ctx.config)
    gradients = in_slots([result if result.numel() else None for result in results], slots)
    return *gradients, None, None, None


kl = define(_kl, lambda weight, *_: weight.new_empty(2, dtype=torch.float64), _keep, _differentiate)
kl_backward = define(_kl_backward, _kl_gradients)
