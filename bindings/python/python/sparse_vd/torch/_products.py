"""A plain model's linear and convolution layers, as products of weights and inputs.

A weight's gradient is a sum over positions, of the gradient at its output times its input.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._code import read_by_parents
from ._inventory import is_hugging_face_conv1d
from ._shapes import padded

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _is_product(module: nn.Module) -> bool:
    kind = type(module)
    is_known = is_hugging_face_conv1d(kind) or any(
        isinstance(module, base) and kind.forward is base.forward
        for base in (nn.Linear, *_CONVOLUTIONS)
    )
    return is_known and "forward" not in vars(module)


class Slot(NamedTuple):
    """A weight tensor or a bias that only such layers use."""

    name: str
    parameter: nn.Parameter
    layers: list[nn.Module]
    is_bias: bool
    start: int
    """Its place among the values of all slots."""


def slots_of(model: nn.Module) -> list[Slot]:
    """Layer by layer, weights before biases. What other code computes with is left out."""
    holders: dict[nn.Parameter, dict[nn.Module, str]] = {}
    names: dict[nn.Parameter, str] = {}
    for prefix, module in model.named_modules():
        for name in sorted(module._parameters, key=lambda name: name == "bias"):
            if (parameter := module._parameters[name]) is not None:
                holders.setdefault(parameter, {})[module] = name
                names.setdefault(parameter, f"{prefix}.{name}" if prefix else name)
    read = {name: read_by_parents(model, name) for name in ("weight", "bias")}
    slots = []
    start = 0
    for parameter, places in holders.items():
        if all(
            name in read and _is_product(module) and module not in read[name]
            for module, name in places.items()
        ):
            is_bias = "bias" in places.values()
            slots.append(Slot(names[parameter], parameter, list(places), is_bias, start))
            start += parameter.numel()
    if not slots:
        raise ValueError("the model has no linear or convolution layer to put a posterior on")
    return slots


def is_transposed(layer: nn.Module) -> bool:
    return is_hugging_face_conv1d(type(layer))


def _windows(layer: nn.Module, x: Tensor) -> Tensor:
    """A view [rows, channels, *taps, *positions]. A linear layer has neither of the last two."""
    if not isinstance(layer, _CONVOLUTIONS):
        return x.reshape(-1, x.shape[-1])
    sides = len(layer.kernel_size)
    x = padded(layer, x.reshape(-1, *x.shape[-1 - sides :]))
    for side in range(sides):
        dilation = layer.dilation[side]
        extent = (layer.kernel_size[side] - 1) * dilation + 1
        x = x.unfold(2 + side, extent, layer.stride[side])[..., ::dilation]
    return x.movedim(list(range(2, 2 + sides)), list(range(2 + sides, 2 + 2 * sides)))


def all_inputs(layer: nn.Module, x: Tensor) -> Tensor:
    """[rows, columns of the weights in each group in turn, positions], as a copy."""
    windows = _windows(layer, x)
    columns = (
        x.shape[-1] if windows.dim() == 2 else layer.in_channels * math.prod(layer.kernel_size)
    )
    copy = windows.clone(memory_format=torch.contiguous_format)
    return copy.view(len(windows), columns, -1)


def at_outputs(layer: nn.Module, g: Tensor) -> Tensor:
    """The output or its gradient as [rows, outputs, positions]."""
    if not isinstance(layer, _CONVOLUTIONS):
        return g.reshape(-1, g.shape[-1], 1)
    return g.reshape(-1, *g.shape[-1 - len(layer.kernel_size) :]).flatten(2)


class Picks(NamedTuple):
    """Some values of one slot, in the order of their outputs."""

    outputs: Tensor
    columns: tuple[Tensor, ...]
    """Each one's input channel and taps. A bias has none."""
    places: Tensor
    """In the subnetwork."""
    used_outputs: Tensor
    runs: list[int]
    """How many belong to each used output."""

    @classmethod
    def of(cls, slot: Slot, indices: Tensor) -> "Picks":
        """Those of a subnetwork's rising `indices` that lie in the slot."""
        layer = slot.layers[0]
        indices = indices.to(slot.parameter.device)
        is_inside = (indices >= slot.start) & (indices < slot.start + slot.parameter.numel())
        places = is_inside.nonzero()[:, 0]
        coordinates = torch.unravel_index(indices[places] - slot.start, slot.parameter.shape)
        outputs, *columns = coordinates[::-1] if is_transposed(layer) else coordinates
        if columns and isinstance(layer, _CONVOLUTIONS):
            group = outputs // (layer.out_channels // layer.groups)
            columns[0] = columns[0] + group * slot.parameter.shape[1]
        outputs, order = outputs.sort(stable=True)
        used_outputs, runs = outputs.unique_consecutive(return_counts=True)
        ordered = tuple(column[order] for column in columns)
        return cls(outputs, ordered, places[order], used_outputs, runs.tolist())

    def inputs(self, layer: nn.Module, x: Tensor) -> Tensor:
        """[rows, picks, positions], as a copy."""
        picked = _windows(layer, x)[:, *self.columns]
        return picked.reshape(len(picked), len(self.outputs), -1)
