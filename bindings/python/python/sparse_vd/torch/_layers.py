"""The layers that run on the fused kernels."""

from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from . import _shapes
from ._layer import Layer, Options
from ._memory import has_channels_last

PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]


def linear_entry(inputs: int, outputs: int) -> dict[str, Any]:
    return {"type": "linear", "inputs": int(inputs), "outputs": int(outputs)}


class Linear(Layer, nn.Linear):
    """`torch.nn.Linear` with noise. Under Sparse VD it has `weight`, `log_sigma2` and `bias`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._add_noise(options)

    def _shape_entry(self) -> dict[str, Any]:
        return linear_entry(self.in_features, self.out_features)

    def forward(self, input: Tensor) -> Tensor:
        return _shapes.run_on_features(self, input, self.in_features, self.out_features)


class TransposedLinear(Layer):
    """What `convert` makes of Hugging Face's `Conv1D`, whose `weight` is [inputs, outputs]."""

    input_dimension = 0

    def __init__(self, plain: nn.Module, **options: Unpack[Options]) -> None:
        super().__init__()
        self._plain_class = getattr(plain, "_plain_class", type(plain))
        self.weight = plain._parameters["weight"]
        self.bias = plain.bias
        self.nx, self.nf = self.weight.shape
        # Its shape stays, but its values now lie as the kernels read them.
        self.weight.data = self.weight.data.t().contiguous().t()
        self._add_noise(options)

    def _shape_entry(self) -> dict[str, Any]:
        return linear_entry(self.nx, self.nf)

    def oriented(self, tensor: Tensor) -> Tensor:
        return tensor.t()

    def kernel_slots(self) -> list[Tensor | None]:
        return [None if slot is None else slot.t() for slot in super().kernel_slots()]

    def forward(self, x: Tensor) -> Tensor:
        return _shapes.run_on_features(self, x, self.nx, self.nf)

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}, method={self.method}"


class Convolution(Layer):
    """What `Conv1d` and `Conv2d` share."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, ...],
        stride: int | tuple[int, ...] = 1,
        padding: int | tuple[int, ...] | str = 0,
        dilation: int | tuple[int, ...] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{groups} groups must divide both the {in_channels} input channels "
                f"and the {out_channels} output channels"
            )
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )
        self._add_noise(options)

    def _shape_entry(self) -> dict[str, Any]:
        return {
            "type": "conv2d",
            "input": [int(self.in_channels)],
            "out_channels": int(self.out_channels),
            "groups": int(self.groups),
        } | _shapes.window_of(self)

    def forward(self, input: Tensor) -> Tensor:
        return _shapes.run_on_images(self, input, has_channels_last(self.theta))


class Conv1d(Convolution, nn.Conv1d):
    """`torch.nn.Conv1d` with noise."""


class Conv2d(Convolution, nn.Conv2d):
    """`torch.nn.Conv2d` with noise."""
