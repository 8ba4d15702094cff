"""Back to ordinary modules."""

from typing import Any, TypeVar

from torch import nn

from ._layer import CENTRES, LIVING_LAYERS, Layer
from ._layers import Conv1d, Conv2d, Linear, TransposedLinear
from ._models import FAST_PATHS, copy_of, layers_of
from ._noisy_weight import NoisyWeight, noisy_weights_of, own_class, remove_noisy_weights
from ._pruned import Pruned
from ._pruned_layers import PrunedLayer

M = TypeVar("M", bound=nn.Module)

_NAMESAKES: dict[Any, type] = {Linear: nn.Linear, Conv1d: nn.Conv1d, Conv2d: nn.Conv2d}


def refuse_pruned(model: nn.Module) -> None:
    """Its units and its batch norms may be gone."""
    if any(isinstance(each, Pruned | PrunedLayer) for each in model.modules()):
        raise ValueError("this model has been through `prune`; pass the one that it was made from")


def refuse_parametrised(model: nn.Module) -> None:
    """Zeros cannot be written into weights that are computed."""
    for name, layer in model.named_modules():
        if isinstance(layer, Layer) and not isinstance(layer.theta, nn.Parameter):
            raise TypeError(f"the weights of `{name}` are computed; remove their parametrisation")


def _plain_class(layer: Layer) -> type:
    if isinstance(layer, TransposedLinear):
        return layer._plain_class
    for ours, plain in _NAMESAKES.items():
        if isinstance(layer, ours) and type(layer).forward is ours.forward:
            return plain
    raise TypeError(f"{own_class(layer).__name__} has a `forward` of its own, and no plain class")


def settle_noisy_weights(model: nn.Module) -> None:
    """Each weight that is not a fused layer's becomes its masked mean, in place."""
    for layer in layers_of(model):
        if isinstance(layer, NoisyWeight):
            layer.zero_pruned_weights()
    for module in list(model.modules()):
        if any(noisy_weights_of(module)):
            remove_noisy_weights(module)


def _make_plain(layer: Layer) -> None:
    plain = _plain_class(layer)
    if isinstance(layer, TransposedLinear):
        layer.theta.data = layer.theta.data.contiguous()
    for name in layer._spreads:
        del layer._parameters[name]
    for name in CENTRES:
        layer._buffers.pop(name, None)
    for name in vars(layer).keys() & Layer.OWN_ATTRIBUTES:
        delattr(layer, name)
    LIVING_LAYERS.discard(layer)
    layer.__class__ = plain


def to_plain(model: M) -> M:
    """A copy in its original classes, with zeros for the pruned weights.

    It gives the outputs of `eval()`, and nothing of this package is left in it.
    """
    refuse_pruned(model)
    refuse_parametrised(model)
    copied = copy_of(model)
    settle_noisy_weights(copied)
    for layer in layers_of(copied):
        layer.zero_pruned_weights()
        _make_plain(layer)
    for module in copied.modules():
        for kind, switch in FAST_PATHS.items():
            if isinstance(module, kind) and "_fast_path" in vars(module):
                setattr(module, switch, vars(module).pop("_fast_path"))
    return copied
