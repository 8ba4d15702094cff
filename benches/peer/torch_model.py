"""Sparse variational dropout in PyTorch, written for speed.

A network is a flat list of tensors: theta, log_sigma2 and bias for each layer in turn. A theta of
four dimensions is a convolution, which is followed by 2x2 max pooling.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

K1, K2, K3 = 0.63576, 1.87320, 1.48695
THRESHOLD = 3.0

Product = Callable[[Tensor, Tensor], Tensor]


def default_product(x: Tensor, weights: Tensor) -> Tensor:
    return functional.linear(x, weights)


# The compiler would take oneDNN's weights for constants, so the call hides in an op of its own.
_LIBRARY = torch.library.Library("peer", "DEF")
_LIBRARY.define("onednn(Tensor x, Tensor weights) -> Tensor")
_LIBRARY.impl(
    "onednn", lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""), "CPU"
)
_LIBRARY.impl("onednn", lambda x, w: x.new_empty((x.shape[0], w.shape[0])), "Meta")
_onednn = torch.ops.peer.onednn


class _OneDnnProduct(torch.autograd.Function):
    """x @ weights.T through oneDNN, which PyTorch does not use for f32 training by itself."""

    @staticmethod
    def forward(x: Tensor, weights: Tensor) -> Tensor:
        return _onednn(x, weights)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weights = context.saved_tensors
        dx = _onednn(g, weights.T) if context.needs_input_grad[0] else None
        return dx, _onednn(g.T.contiguous(), x.T)


def onednn_product(x: Tensor, weights: Tensor) -> Tensor:
    return _OneDnnProduct.apply(x, weights)


class _KlGradient(torch.autograd.Function):
    """Zero, with the gradient of Molchanov's fit. Like ours, a step never sums the KL itself."""

    @staticmethod
    def forward(theta: Tensor, log_sigma2: Tensor) -> Tensor:
        return theta.new_zeros(())

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        theta, log_sigma2 = context.saved_tensors
        z2 = theta * theta * torch.exp(-log_sigma2)
        fit = torch.sigmoid(K3 * torch.log(z2) - K2)
        slope = weight * (K1 * K3 * fit * (1 - fit) + 0.5 * z2 / (1 + z2))
        return torch.where(theta == 0, 0.0, 2 * slope / theta), -slope


def noise_shapes(parameters: Sequence[Tensor], x: Tensor, per_example: bool) -> list[list[int]]:
    shapes, sides = [], list(x.shape[2:])
    for theta in parameters[::3]:
        sides = [side - taps + 1 for side, taps in zip(sides, theta.shape[2:], strict=False)]
        shapes.append([len(x), *(theta.shape if per_example else [len(theta), *sides])])
        sides = [side // 2 for side in sides]
    return shapes


def objective(
    parameters: Sequence[Tensor],
    x: Tensor,
    targets: Tensor,
    noise: Sequence[Tensor],
    kl_weight: float,
    product: Product,
) -> Tensor:
    """What a step differentiates. Noise with three dimensions is per-example noise."""
    dtype, total_kl = x.dtype, 0.0
    for index, xi in enumerate(noise):
        theta, log_sigma2, bias = parameters[3 * index : 3 * index + 3]
        s = torch.exp(log_sigma2)
        w = torch.where(theta * theta > s * math.exp(-THRESHOLD), theta, 0.0)
        if theta.dim() == 4:
            variance = functional.conv2d(x * x, s.to(dtype)).float()
            y = functional.conv2d(x, w.to(dtype), bias.to(dtype))
            y = functional.max_pool2d(y + torch.sqrt(variance + 1e-30) * xi, 2)
        else:
            x = x.flatten(1)
            y = product(x, w.to(dtype)) + bias
            if xi.dim() == 3:
                y = y + (xi * torch.exp(0.5 * log_sigma2) * x[:, None, :]).sum(-1)
            else:
                y = y + torch.sqrt(product(x * x, s.to(dtype)).float() + 1e-30) * xi
        x = y.relu().to(dtype)
        total_kl = total_kl + _KlGradient.apply(theta, log_sigma2)
    if targets.is_floating_point():
        return 0.5 * (y - targets).square().sum() / len(y) + kl_weight * total_kl
    return functional.cross_entropy(y, targets) + kl_weight * total_kl
