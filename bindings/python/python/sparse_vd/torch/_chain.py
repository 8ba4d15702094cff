"""A chain of modules as a model file describes it."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _ops
from ._hooks import changes_its_calls
from ._layers import Conv2d, Layer, Linear
from ._memory import flat
from ._models import like
from ._network import Network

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


def _entry(module: nn.Module) -> dict[str, Any]:
    kind = type(module)
    if kind in (nn.ReLU, nn.Tanh):
        return {"type": kind.__name__.lower()}
    if kind is nn.Identity or (
        kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)
    ):
        return {"type": "flatten"}
    if kind is nn.Dropout:
        return {"type": "dropout", "rate": module.p}
    if kind is nn.MaxPool2d and not (module.ceil_mode or module.return_indices):
        sizes = {name: getattr(module, name) for name in WINDOW}
        return {"type": "max_pool2d"} | {
            name: [size] * 2 if isinstance(size, int) else list(size)
            for name, size in sizes.items()
        }
    is_ours = isinstance(module, Layer) and kind.forward in (Linear.forward, Conv2d.forward)
    if (
        is_ours
        and isinstance(module, Layer)
        and not (isinstance(module, Conv2d) and module.pads_first())
    ):
        return module.entry()
    raise Unsupported(f"a model file cannot hold {module}")


class Chain:
    """Modules that run one after another, with copies of their parameters on the CPU.

    With `keeps_hooks`, the caller sees to those of the model itself.
    """

    def __init__(self, model: nn.Module, keeps_hooks: bool = False) -> None:
        self.entries: list[dict[str, Any]] = []
        self.tensors: dict[str, Tensor] = {}
        # Whether it starts by flattening its input, and whether it takes and gives images.
        self.flattens = self.takes_images = self.gives_images = False
        for place, module in enumerate(_modules(model, keeps_hooks, with_ends=True)):
            if not isinstance(module, Layer):
                module = like(module, {"method": "dense"}) or module
            self.entries.append(_entry(module))
            if isinstance(module, Layer):
                self._add(place, module)
            elif isinstance(module, nn.Flatten):
                self.flattens, self.gives_images = not self.takes_images, False
        if not self.tensors:
            raise Unsupported("a model needs at least one layer")

    def _add(self, place: int, layer: Layer) -> None:
        images = isinstance(layer, Conv2d)
        if not self.tensors:
            self.takes_images = self.gives_images = images
        if images != self.gives_images:
            raise Unsupported(
                f"module {place} is out of place: convolutions come first, and then a Flatten"
            )
        names = _ops.compiled(layer._config, ()).names
        for name in names:
            values = getattr(layer, name).detach()
            self.tensors[f"{place}.{name}"] = values.to(
                "cpu", torch.float32, copy=True, memory_format=torch.contiguous_format
            )

    def fits_a_file(self) -> bool:
        """Whether each activation and pooling has its own layer, and the last layer is bare."""
        letters = {"linear": "l", "conv2d": "c", "relu": "a", "tanh": "a", "max_pool2d": "p"}
        word = "".join(letters.get(entry["type"], "") for entry in self.entries)
        return (
            re.fullmatch(r"(c(ap?|pa?)?)*(la?)*", word) is not None
            and "a" not in re.split("[cl]", word)[-1]
        )

    def describe(self, image: Sequence[int] | None, **metadata: Any) -> tuple[str, Any]:
        """The metadata and the tensors for the native module. `image` is an input's shape."""
        if self.takes_images and (image is None or len(image) != 3):
            raise ValueError(
                "a convolution needs `input_shape`: one input's channels, height and width"
            )
        architecture, sides = [], list(map(int, image or ()))[1:]
        for entry in self.entries:
            architecture.append(
                entry | {"input": entry["input"] + sides} if "input" in entry else entry
            )
            if "kernel_size" in entry:
                axes = zip(sides, *(entry[name] for name in WINDOW), strict=False)
                sides = [
                    max((side + 2 * pad - (taps - 1) * gap - 1) // step + 1, 0)
                    for side, taps, step, pad, gap in axes
                ]
        tensors = {name: (list(own.shape), flat(own)) for name, own in self.tensors.items()}
        return json.dumps({"architecture": architecture, "preprocessing": None} | metadata), tensors
