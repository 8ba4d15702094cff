"""From the inputs that `torch.nn`'s layers take to the batches that the kernels do.

Trainable layers and pruned ones share these. Each has `_run`, for a batch of vectors or of images.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._memory import has_channels_last


def run_on_features(layer: Any, input: Tensor, inputs: int, outputs: int) -> Tensor:
    if input.dim() == 0 or input.shape[-1] != inputs:
        raise ValueError(f"the input is {list(input.shape)}, but the layer takes {inputs} features")
    if input.dim() == 2:
        return layer._run(input, 1)
    y = layer._run(input.reshape(-1, inputs), math.prod(input.shape[1:-1]))
    return y.view(*input.shape[:-1], outputs)


def pads_first(convolution: Any) -> bool:
    """Whether its padding is more than the kernels do: not zeros, or not symmetric."""
    padding = convolution._reversed_padding_repeated_twice
    return bool(convolution.padding_mode != "zeros" or padding[::2] != padding[1::2])


def padded(convolution: Any, input: Tensor) -> Tensor:
    mode = "constant" if convolution.padding_mode == "zeros" else convolution.padding_mode
    return functional.pad(input, convolution._reversed_padding_repeated_twice, mode)


def window_of(convolution: Any) -> dict[str, list[int]]:
    """As the kernels slide it. A sequence is an image of one row."""
    padding = list(convolution._reversed_padding_repeated_twice[::2])[::-1]
    window = {name: getattr(convolution, name) for name in ("kernel_size", "stride", "dilation")}
    sizes = {name: [1, *map(int, size)][-2:] for name, size in window.items()}
    return sizes | {"padding": [0, 0] if pads_first(convolution) else [0, *map(int, padding)][-2:]}


def convolve(convolution: Any, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What `_run` does, on PyTorch's kernels."""
    weight = weight if weight.dim() == 4 else weight[:, :, None]
    window = window_of(convolution)
    steps = (window["stride"], window["padding"], window["dilation"])
    return functional.conv2d(images, weight, bias, *steps, convolution.groups)


def run_on_images(layer: Any, input: Tensor, weights_have_channels_last: bool) -> Tensor:
    """For a convolution of one dimension or two."""
    sides = len(layer.kernel_size)
    if input.dim() - sides not in (1, 2) or input.shape[-1 - sides] != layer.in_channels:
        raise ValueError(
            f"the input is {list(input.shape)}, but the layer takes "
            f"{'images' if sides == 2 else 'sequences'} of {layer.in_channels} channels"
        )
    if pads_first(layer):
        input = padded(layer, input)
    if input.dim() == 4:
        if weights_have_channels_last or has_channels_last(input):
            y = layer._run(input, 1, channels_last=True)
            return y.contiguous(memory_format=torch.channels_last)
        return layer._run(input, 1)
    images = input if sides == 2 else input.unsqueeze(-2)
    y = layer._run(images, 1) if images.dim() == 4 else layer._run(images[None], 1)[0]
    return y if sides == 2 else y.squeeze(-2)
