"""Noise for any weight: its module runs as ever, and reads a sample in place of the parameter.

The parameter stays where it is, under its name. Its module gets a `NoisyWeight` as a child, and a
subclass in which that name is a property.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ._layer import Layer, Options
from ._layers import linear_entry

SUFFIX = "_noise"


class NoisyWeight(Layer):
    """The spreads of one parameter of the module that holds this."""

    def __init__(self, owner: nn.Module, name: str, **options: Unpack[Options]) -> None:
        super().__init__()
        # The table and not the parameter, which `to` or `load_state_dict` may replace.
        self._owner_parameters = owner._parameters
        self.name = name
        self.input_dimension = 0 if getattr(owner, "transposed", False) else 1
        self.bias = None
        self.training = owner.training
        self._add_noise(options)

    @property
    def weight(self) -> nn.Parameter:  # type: ignore[override,unused-ignore]
        return self._owner_parameters[self.name]

    def _shape_entry(self) -> dict[str, Any]:
        rows, *others = self.theta.shape
        return linear_entry(math.prod(others), rows)

    def reset_parameters(self) -> None:
        nn.init.constant_(getattr(self, self._spreads[0]), self._initial_spread)

    def extra_repr(self) -> str:
        return f"{self.name}, method={self.method}"


class _RunningCalls(threading.local):
    """For each module whose `forward` this thread is in, the weights that the call has drawn."""

    def __init__(self) -> None:
        self.drawn: dict[int, dict[str, Tensor]] = {}


_running = _RunningCalls()


def _source(module: nn.Module, name: str) -> Layer:
    return module if isinstance(module, Layer) else module._modules[name + SUFFIX]


def _reader(name: str, is_always_drawn: bool) -> property:
    def read(module: nn.Module) -> Tensor:
        if torch.compiler.is_compiling():
            return _source(module, name).read_weight()
        if (drawn := _running.drawn.get(id(module))) is not None:
            if name not in drawn:
                drawn[name] = _source(module, name).read_weight()
            return drawn[name]
        return _source(module, name).read_weight() if is_always_drawn else module._parameters[name]

    return property(read)


def _drawing_once(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def call(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or id(module) in _running.drawn:
            return forward(module, *arguments, **keywords)
        _running.drawn[id(module)] = {}
        try:
            return forward(module, *arguments, **keywords)
        finally:
            del _running.drawn[id(module)]
            if isinstance(module, nn.RNNBase):
                # It would hold on to the samples, and so to their graph.
                module._init_flat_weights()

    return call


def _blank(*recipe: Any) -> Any:
    return object.__new__(_drawing_class(*recipe))


@functools.cache
def _drawing_class(plain: type, names: tuple[str, ...], always_drawn: tuple[str, ...]) -> type:
    def reduce(module: nn.Module, _protocol: int) -> Any:
        return _blank, (plain, names, always_drawn), module.__getstate__()

    members: dict[str, Any] = {name: _reader(name, name in always_drawn) for name in names}
    members |= {"_undrawn_class": plain, "__reduce_ex__": reduce, "__module__": plain.__module__}
    if not issubclass(plain, Layer):
        members["forward"] = _drawing_once(plain.forward)  # type: ignore[attr-defined]
    return type(plain.__name__, (plain,), members)


def own_class(module: nn.Module) -> type:
    """Its class, apart from any drawing of its weights."""
    kind: type = vars(type(module)).get("_undrawn_class", type(module))
    return kind


def noisy_weights_of(module: nn.Module) -> Iterator[NoisyWeight]:
    return (child for child in module._modules.values() if isinstance(child, NoisyWeight))


def draw_when_read(module: nn.Module, always_drawn: tuple[str, ...]) -> None:
    """Its noisy weights read as samples within its `forward`, and those named anywhere."""
    names = tuple(child.name for child in noisy_weights_of(module)) or always_drawn
    plain = own_class(module)
    module.__class__ = _drawing_class(plain, names, always_drawn) if names else plain


def remove_noisy_weights(module: nn.Module) -> None:
    for child in list(noisy_weights_of(module)):
        del module._modules[child.name + SUFFIX]
    module.__class__ = own_class(module)
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
