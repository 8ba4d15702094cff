"""Functions of a whole model."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from ._defaults import FINE_TUNING
from ._inventory import holders_of_weights
from ._layer import Layer

M = TypeVar("M", bound=nn.Module)

# In eval mode these modules would read their layers' weights, and not call them, unless these
# attributes are false.
FAST_PATHS = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}


def layers_of(model: nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def distinct_layers(model: nn.Module) -> list[Layer]:
    """One of each set of layers that share their weights."""
    first_with: dict[Tensor, Layer] = {}
    for layer in layers_of(model):
        first_with.setdefault(layer.theta, layer)
    return list(first_with.values())


def kl(model: nn.Module) -> Tensor:
    """The KL divergence of all layers, as a sum. Divide it by the size of the whole data set."""
    terms = [layer.kl() for layer in distinct_layers(model)]
    if not terms:
        raise ValueError("the model has no sparse_vd layer; `convert` swaps them in")
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


def bypassed_layers(model: nn.Module) -> list[Layer]:
    """Those that a model which has run has never called. Code that `convert` could not see may read
    their `weight` itself, and so get no mask."""
    called = {layer.theta for layer in layers_of(model) if layer._was_called}
    return [layer for layer in distinct_layers(model) if called and layer.theta not in called]


def warn_of_bypassed_layers(model: nn.Module) -> list[Layer]:
    bypassed = bypassed_layers(model)
    if bypassed:
        names = ", ".join(name for name, module in model.named_modules() if module in bypassed)
        message = f"not counted as converted, since the model has never called them: {names}"
        warnings.warn(message, stacklevel=3)
    return bypassed


class Weight(NamedTuple):
    """A converted weight."""

    name: str
    """As in the plain model's `state_dict`."""
    theta: nn.Parameter
    """Its means."""
    spread: nn.Parameter | None
    """What sets the size of its noise, if that is learned."""
    layer: Layer
    """It has the `threshold`, `kept()` and `masked_weight()`."""

    @property
    def log_sigma2(self) -> nn.Parameter:
        """The spread, under Sparse VD."""
        return self.layer.log_sigma2


def weights(model: nn.Module) -> list[Weight]:
    """Each converted weight once, whether it runs on the fused kernels or not."""
    found = []
    for holders in holders_of_weights(model):
        converted = [(holder.path, layer) for holder in holders if (layer := holder.layer())]
        for name, layer in converted[:1]:
            _, spread, *_ = layer.slots()
            found.append(Weight(name, layer.theta, spread, layer))
    return found


def parameter_groups(
    model: nn.Module, lr: float = 1e-3, *, spread_lr: float = FINE_TUNING["spread_rate"]
) -> list[dict[str, Any]]:
    """Two groups for any optimiser: the spreads, with their own rate and no decay, come second.

    A spread is a logarithm, and has far further to go than a weight.
    """
    spreads = {getattr(layer, name) for layer in layers_of(model) for name in layer._spreads}
    groups: list[dict[str, Any]] = [
        {"params": [each for each in model.parameters() if each not in spreads], "lr": lr},
        {
            "params": [each for each in model.parameters() if each in spreads],
            "lr": spread_lr,
            "weight_decay": 0.0,
        },
    ]
    return [group for group in groups if group["params"]]


def compression(model: nn.Module) -> float:
    """All weights of the model's sparse_vd layers, divided by those that are not pruned.

    Once the model has run, a layer that was never called counts as not pruned, with a warning.
    `summary` also counts what is not converted.
    """
    layers = distinct_layers(model)
    bypassed = warn_of_bypassed_layers(model)
    kept = sum(layer.theta.numel() if layer in bypassed else layer.kept() for layer in layers)
    return sum(layer.theta.numel() for layer in layers) / kept if kept else float("inf")


def set_noise(model: nn.Module, key: int | None, row_offset: int = 0) -> None:
    """Makes the noise a function of `key` alone, on every rank, until the next call.

    The first example of a batch then draws what example `row_offset` of a larger batch would. Give
    each step a new key. `None` goes back to a fresh key from torch's generator at each call.
    Under `torch.compile`, each row offset is compiled anew. A CUDA graph that was captured under a
    key replays with the latest key, and with the row offset of its capture.
    """
    if row_offset < 0:
        raise ValueError(f"a row offset cannot be {row_offset}")
    for index, layer in enumerate(layers_of(model)):
        layer.fix_noise(None if key is None else key_of_layer(key, index), row_offset)


def key_of_layer(key: int, index: int) -> int:
    return (key + index * 0x9E3779B97F4A7C15) % 2**63


def copy_of(model: M) -> M:
    """A deep copy, also of a module that holds a computed tensor, as `weight_norm` leaves one."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})


def replace_modules(model: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> Any:
    """Swaps modules in place, from the top down, each once however often it is used."""
    done: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module not in done:
            new = replacement(module)
            done[module] = module if new is None else new
            for name, child in module._modules.items() if new is None else ():
                module._modules[name] = child if child is None else visit(child)
            for kind, switch in FAST_PATHS.items():
                if isinstance(module, kind):
                    vars(module).setdefault("_fast_path", getattr(module, switch, False))
                    setattr(module, switch, False)
        return done[module]

    return visit(model)
