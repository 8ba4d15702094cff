"""A chain of modules as a model file describes it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparse_vd import _native

from . import _ops
from ._convert import like
from ._hooks import changes_its_calls
from ._layer import Layer
from ._layers import Conv2d, Linear
from ._memory import flat
from ._network import Network
from ._shapes import pads_first

WINDOW = ("kernel_size", "stride", "padding", "dilation")


class Unsupported(ValueError):
    """A module that model files have no entry for."""


def _modules(
    model: nn.Module, with_hooks: bool = False, with_ends: bool = False
) -> Iterator[nn.Module]:
    if "forward" in vars(model) or (changes_its_calls(model) and not with_hooks):
        raise Unsupported(f"a model file cannot hold the hooks or the patch of {model}")
    if type(model).forward is nn.Sequential.forward or (with_ends and isinstance(model, Network)):
        for child in model._modules.values():
            yield from _modules(child) if child is not None else ()
    else:
        yield model


def _window(pool: nn.Module) -> dict[str, Any]:
    """An average pool has no dilation, and a size may be one number for both sides."""
    sizes = {name: torch.tensor(getattr(pool, name, 1), device="cpu") for name in WINDOW}
    return {name: size.expand(2).tolist() for name, size in sizes.items()}


def _entry(module: nn.Module) -> dict[str, Any]:
    kind = type(module)
    if kind in (nn.ReLU, nn.Tanh, nn.Identity):
        return {"type": kind.__name__.lower()}
    if kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
        return {"type": "flatten"}
    if kind is nn.Dropout:
        return {"type": "dropout", "rate": module.p}
    if kind is nn.GELU and module.approximate == "none":
        return {"type": "gelu"}
    if kind is nn.MaxPool2d and not (module.ceil_mode or module.return_indices):
        return {"type": "max_pool2d"} | _window(module)
    if kind is nn.AvgPool2d and not (module.ceil_mode or module.divisor_override):
        window = _window(module)
        if module.count_include_pad or window["padding"] == [0, 0]:
            return {"type": "avg_pool2d"} | window
    if isinstance(module, Linear) and kind.forward is Linear.forward:
        return module.entry()
    if isinstance(module, Conv2d) and kind.forward is Conv2d.forward and not pads_first(module):
        return module.entry()
    raise Unsupported(f"a model file cannot hold {module}")


def _host_copy(parameter: Tensor) -> Tensor:
    return parameter.detach().to(
        "cpu", torch.float32, copy=True, memory_format=torch.contiguous_format
    )


class Chain:
    """Modules that run one after another, with copies of their parameters on the CPU.

    `for_inference` leaves dropout out, and the model's own hooks to the caller.
    """

    def __init__(self, model: nn.Module, for_inference: bool = False) -> None:
        entries = []
        layers = {}
        for place, module in enumerate(_modules(model, with_hooks=for_inference, with_ends=True)):
            if for_inference and type(module) is nn.Dropout:
                module = nn.Identity()
            elif type(module) in (nn.Linear, nn.Conv2d):
                module = like(module, {"method": "dense"}) or module
            entries.append(_entry(module))
            if isinstance(module, Layer):
                layers[place] = module
        self._entries = json.dumps(entries)
        try:
            self.outline()
        except ValueError as error:
            raise Unsupported(str(error)) from None
        self._tensors = {
            f"{place}.{facts.name}": _host_copy(slot)
            for place, layer in layers.items()
            for facts, slot in zip(
                _ops.compiled(layer._configs.usual).parameters,
                _ops.present(*layer.slots()),
                strict=True,
            )
        }

    def outline(self) -> _native.Outline:
        return _native.Outline(self._entries)

    def architecture(self, input_shape: Sequence[int] | None) -> _native.Architecture:
        outline = self.outline()
        if not outline.takes_images:
            return outline.fit(None)
        if input_shape is None or len(input_shape) != 3:
            raise ValueError(
                "a convolution needs `input_shape`: one input's channels, height and width"
            )
        _, height, width = input_shape
        return outline.fit((int(height), int(width)))

    def metadata(self, input_shape: Sequence[int] | None, ends: dict[str, Any]) -> str:
        return json.dumps({"architecture": json.loads(self.architecture(input_shape).json)} | ends)

    def tensors(self) -> dict[str, _native.HostTensor]:
        """They point into this chain's memory."""
        return {
            name: _native.HostTensor(tensor.shape, flat(tensor))
            for name, tensor in self._tensors.items()
        }
