"""A pruned chain of layers, on the sparse kernels."""

import json
import math
from collections.abc import Sequence
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_vd import _native

from ._chain import Chain
from ._dispatch import is_traced, refuse_forward_mode
from ._memory import address, as_rows, cpu_place, flat, has_channels_last, matrix, place_of
from ._network import Ends

# The sizes of image for which a chain of convolutions stays ready.
KEPT_SIZES = 4


def _refuse_tracers() -> None:
    refuse_forward_mode()
    if is_traced():
        raise NotImplementedError(
            "a tracer or a transform would take a pruned model's output for a constant; "
            "use its `export_onnx`, or trace the model that it was made from"
        )


class _Shortcut(NamedTuple):
    """What the shortest way through `forward` needs."""

    native: _native.Pruned
    packed: _native.Flat
    inputs: int
    outputs: int
    owner: Tensor
    """It keeps `packed` alive under a call, whatever another thread loads."""


class Pruned(Ends):
    """A chain of layers without its pruned weights and dead units. It has no gradients.

    It runs on whichever device its input is on. Convolutions alone take images of any size; with a
    linear layer after them, they keep the size of the first input.
    """

    def __init__(self, chain: Chain | None, ends: dict[str, Any]) -> None:
        super().__init__()
        outline = None if chain is None else chain.outline()
        self._chain = chain
        self._ends = ends
        self._flattens = outline is None or outline.flattens_its_input
        self._takes_images = outline is not None and outline.takes_images
        self._gives_images = outline is not None and outline.gives_images
        self._native: Any = None
        self._packed: dict[torch.device, Tensor] = {}
        self._shortcut: _Shortcut | None = None
        self._on_other_images: dict[tuple[int, ...], Pruned] = {}
        self.set_ends(ends)
        self.eval()
        if not self._takes_images:
            self.native()

    @classmethod
    def of_file(cls, native: _native.Pruned, gives_images: bool = False) -> "Pruned":
        pruned = cls(None, json.loads(native.ends()))
        pruned._takes_images = pruned._gives_images = gives_images
        pruned._flattens = not gives_images
        pruned._adopt(native)
        return pruned

    def native(self, input_shape: Sequence[int] | None = None) -> Any:
        if self._chain is not None:
            metadata = self._chain.metadata(input_shape, self._ends)
            self._adopt(_native.Pruned.of(metadata, self._chain.tensors()))
        return self._native

    def _adopt(self, native: _native.Pruned) -> None:
        self._chain = None
        self._native = native
        self._on_other_images = {}
        self._features = native.inputs
        if self._takes_images:
            height, width = native.input_sides
            self.input_shape = (native.inputs // (height * width), height, width)
        self._output = native.output_image if self._gives_images else [native.outputs]
        packed = torch.frombuffer(native.packed(), dtype=torch.uint8).clone()
        self._packed = {packed.device: packed}
        is_plain = (
            self.preprocessing is None
            and self.input_shape is None
            and not native.scratch_bytes(on_gpu=False)
        )
        shortcut = _Shortcut(native, flat(packed), native.inputs, native.outputs, owner=packed)
        self._shortcut = shortcut if is_plain else None

    def compression(self) -> float:
        """The weights that it had, divided by those that are left."""
        return float(self.native().compression())

    def export_onnx(self, path: str | PathLike[str]) -> None:
        """Writes it as ONNX, whose `input` has one flattened example a row."""
        self.native().export_onnx(path)

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._outside_the_graph(input)
        _refuse_tracers()
        if (
            self._shortcut
            and input.dtype is torch.float32
            and input.is_cpu
            and not (input.requires_grad or input.is_neg())
        ):
            native, packed, inputs, outputs, _owner = self._shortcut
            shape = input.shape
            if len(shape) == 2 and shape[1] == inputs and input.is_contiguous():
                y = input.new_empty(shape[0], outputs)
                x = _native.Matrix(address(input), shape[0], inputs, inputs)
                native.run(cpu_place(torch.get_num_threads()), packed, None, x, address(y))
                return y
        return self._run(input)

    @torch.compiler.disable
    def _outside_the_graph(self, input: Tensor) -> Tensor:
        _refuse_tracers()
        return self._run(input)

    def _run(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("a pruned model has no gradients; run it under torch.no_grad()")
        if input.dtype == torch.float64 and not self._needs_float64():
            raise TypeError("sparse_vd has no float64 kernels; use float32")
        native = self.native(input.shape[-3:])
        image = tuple(input.shape[-3:])
        takes_any_size = self._gives_images and not self._flattens
        if takes_any_size and len(image) == 3 and image[1:] != tuple(native.input_sides):
            return self._on_image(image[1:])._run(input)
        x, leading = self._examples(input)
        x = as_rows(self._before(x if x.dtype == torch.float64 else x.float()))
        y = x.new_empty((len(x), *self._output))
        with place_of(x) as place:
            if x.device not in self._packed:
                self._packed[x.device] = self._packed[torch.device("cpu")].to(x.device)
            scratch = x.new_empty(len(x) * native.scratch_bytes(x.is_cuda), dtype=torch.uint8)
            packed = self._packed[x.device]
            native.run(place, flat(packed), flat(scratch), matrix(x), address(y))
        y = self._after(y).view(*leading, *self._output)
        if self._gives_images and has_channels_last(input):
            y = y.contiguous(memory_format=torch.channels_last)
        return y.to(input.dtype) if input.is_floating_point() and y.dtype != torch.float64 else y

    def _on_image(self, sides: tuple[int, ...]) -> "Pruned":
        other = self._on_other_images.get(sides)
        if other is None:
            other = Pruned.of_file(self._native.on_image(sides), gives_images=True)
            newest = list(self._on_other_images.items())[1 - KEPT_SIZES :]
            self._on_other_images = dict([*newest, (sides, other)])
        return other

    def _examples(self, input: Tensor) -> tuple[Tensor, Sequence[int]]:
        """One example a row, and the dimensions that count examples."""
        shape = tuple(input.shape)
        if self.input_shape is not None and shape[-3:] == self.input_shape:
            leading = shape[:-3]
        elif self._flattens and len(shape) > 1 and math.prod(shape[1:]) == self._features:
            leading = shape[:1]
        elif shape[-1:] == (self._features,):
            leading = shape[:-1]
        else:
            raise ValueError(
                f"the input is {list(shape)}, "
                f"but the model takes {list(self.input_shape or [self._features])}"
            )
        return input.reshape(-1, self._features), leading

    def get_extra_state(self) -> Any:
        return torch.frombuffer(bytearray(self.native().to_bytes()), dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        self._adopt(_native.Pruned(bytes(state.tolist()), "the state"))

    def __getstate__(self) -> dict[str, Any]:
        native = self._native and self._native.to_bytes()
        derived: dict[str, Any] = {"_packed": {}, "_shortcut": None, "_on_other_images": {}}
        return self.__dict__ | derived | {"_native": native}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._native is not None:
            self._adopt(_native.Pruned(self._native, "the state"))
