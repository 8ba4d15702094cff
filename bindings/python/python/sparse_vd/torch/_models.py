"""Functions of a whole model."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, Unpack, overload

import torch
from torch import Tensor, nn

from ._hooks import hand_over_extras
from ._layers import Conv2d, Layer, Linear, Options

M = TypeVar("M", bound=nn.Module)


def layers_of(model: nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def distinct_layers(model: nn.Module) -> list[Layer]:
    """One of each set of layers that share their weights."""
    first_with: dict[Tensor, Layer] = {}
    for layer in layers_of(model):
        first_with.setdefault(layer.weight, layer)
    return list(first_with.values())


def kl(model: nn.Module) -> Tensor:
    """The KL divergence of all layers, as a sum. Divide it by the size of the whole data set."""
    terms = [layer.kl() for layer in distinct_layers(model)]
    if not terms:
        raise ValueError("the model has no sparse_vd layer; `convert` swaps them in")
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


def compression(model: nn.Module) -> float:
    """All weights of the model's sparse_vd layers, divided by those that are not pruned.

    Once the model has run, a layer that was never called counts as not pruned, with a warning: its
    parent may read `weight` itself, and so get no mask.
    """
    called = {layer.weight for layer in layers_of(model) if layer._was_called}
    layers = distinct_layers(model)
    bypassed = [layer for layer in layers if called and layer.weight not in called]
    if bypassed:
        names = ", ".join(name for name, module in model.named_modules() if module in bypassed)
        message = f"not counted as converted, since the model has never called them: {names}"
        warnings.warn(message, stacklevel=2)
    kept = sum(layer.weight.numel() if layer in bypassed else layer.kept() for layer in layers)
    return sum(layer.weight.numel() for layer in layers) / kept if kept else float("inf")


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
        layer.fix_noise(
            None if key is None else (key + index * 0x9E3779B97F4A7C15) % 2**63, row_offset
        )


def replace_modules(model: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> Any:
    """Swaps modules in place, from the top down, each once however often it is used."""
    done: dict[nn.Module, nn.Module] = {}

    def visit(module: nn.Module) -> nn.Module:
        if module not in done:
            new = replacement(module)
            done[module] = module if new is None else new
            for name, child in module._modules.items() if new is None else ():
                module._modules[name] = child if child is None else visit(child)
            # In eval mode these would read their layers' weights, and not call them.
            if isinstance(module, nn.TransformerEncoderLayer):
                module.activation_relu_or_gelu = 0
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
        return done[module]

    return visit(model)


def like(module: nn.Module, options: Options) -> Layer | None:
    """A layer on the same parameters. A subclass or a patch may do anything, and gets none."""
    layer: Layer
    if type(module) not in (nn.Linear, nn.Conv2d, Linear, Conv2d) or not isinstance(
        module.weight, nn.Parameter
    ):
        return None
    if "forward" in vars(module):
        return None
    if isinstance(module, nn.Linear):
        layer = Linear(
            module.in_features, module.out_features, module.bias is not None, "meta", **options
        )
    else:
        names = (
            "in_channels",
            "out_channels",
            "kernel_size",
            "stride",
            "padding",
            "dilation",
            "groups",
            "padding_mode",
        )
        layer = Conv2d(
            **{name: getattr(module, name) for name in names},
            bias=module.bias is not None,
            device="meta",
            **options,
        )
    layer.weight, layer.bias = module.weight, module.bias  # type: ignore[assignment,unused-ignore]
    for name in layer._spreads:
        values = torch.full_like(
            getattr(layer, name), layer._initial_spread, device=module.weight.device
        )
        setattr(layer, name, nn.Parameter(values, module.weight.requires_grad))
    layer.training = module.training
    return layer


@overload
def convert(model: nn.Linear | nn.Conv2d, **options: Unpack[Options]) -> Layer: ...
@overload
def convert(model: M, **options: Unpack[Options]) -> M: ...  # type: ignore[overload-cannot-match]
def convert(model: nn.Module, **options: Unpack[Options]) -> nn.Module:
    """Swaps every `Linear` and `Conv2d` in place, keeping its weights, and returns the model.

    Its outputs in eval mode stay the same until training prunes, unless `initial_spread` is given.
    Hooks stay, and layers that share weights go on sharing them. A sparse_vd layer stays as it is,
    unless a new `method` is given.
    """
    first_with: dict[Tensor, Layer] = {}

    def replacement(module: nn.Module) -> nn.Module | None:
        if isinstance(module, Layer) and "method" not in options:
            return None
        layer = like(module, options)
        if layer is None or (isinstance(module, Layer) and layer.method == module.method):
            return None
        hand_over_extras(module, layer)
        layer.allow_a_zero_start()
        if "initial_spread" not in options:
            layer.keep_all_weights()
        first = first_with.setdefault(layer.weight, layer)
        for name in layer._spreads[:1]:
            setattr(layer, name, getattr(first, name))
        return layer

    return replace_modules(model, replacement)
