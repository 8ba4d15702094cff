"""Giving a plain model's weights noise."""

import fnmatch
import math
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar, Unpack, overload

import torch
from torch import nn

from ._code import read_by_parents
from ._defaults import LEAST_SPREAD
from ._hooks import hand_over_extras
from ._inventory import EMBEDDING, UNKNOWN, Holder, holders_of_weights, is_hugging_face_conv1d
from ._layer import CENTRES, Layer, Options
from ._layers import Conv1d, Conv2d, Linear, TransposedLinear
from ._methods import MeanField
from ._models import replace_modules
from ._noisy_weight import SUFFIX, NoisyWeight, draw_when_read, own_class

M = TypeVar("M", bound=nn.Module)

Choice: TypeAlias = str | nn.Module | Iterable[str | nn.Module]

_CONVOLUTIONS = {nn.Conv1d: Conv1d, Conv1d: Conv1d, nn.Conv2d: Conv2d, Conv2d: Conv2d}
_CONVOLUTION_ARGUMENTS = (
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"),
    *("groups", "padding_mode"),
)

# Under `moped`, no deviation starts below this share of the tensor's usual one. A zero's would
# never grow.
LEAST_SHARE = 1e-3

# A warning names this many weights.
NAMED = 8


def _is_fusable(module: nn.Module) -> bool:
    """A subclass or a patch may do anything."""
    kind = own_class(module)
    is_known = kind in (nn.Linear, Linear, TransposedLinear, *_CONVOLUTIONS)
    is_plain = "forward" not in vars(module) and module._parameters.get("weight") is not None
    return (is_known or is_hugging_face_conv1d(kind)) and is_plain


def like(module: nn.Module, options: Options) -> Layer | None:
    """A fused layer on the same parameters, if there is one."""
    if not _is_fusable(module):
        return None
    kind = own_class(module)
    has_bias = module.bias is not None
    layer: Layer
    if kind in _CONVOLUTIONS:
        shape = {name: getattr(module, name) for name in _CONVOLUTION_ARGUMENTS}
        layer = _CONVOLUTIONS[kind](**shape, bias=has_bias, device="meta", **options)
    elif isinstance(module, nn.Linear):
        layer = Linear(module.in_features, module.out_features, has_bias, "meta", **options)
    else:
        layer = TransposedLinear(module, **options)
    layer.weight = module._parameters["weight"]
    layer.bias = module.bias
    layer.start_spreads()
    layer.training = module.training
    return layer


def _chosen(model: nn.Module, choice: Choice, argument: str) -> set[int]:
    """The ids of the parameters in these modules, or under these names or patterns."""
    named = dict(model.named_parameters(remove_duplicate=False))
    chosen: set[int] = set()
    for each in [choice] if isinstance(choice, str | nn.Module) else choice:
        if isinstance(each, nn.Module):
            found = set(map(id, each.parameters())) & set(map(id, named.values()))
        else:
            names = fnmatch.filter(named, each) + fnmatch.filter(named, each + ".*")
            found = {id(named[name]) for name in names}
        if not found:
            raise ValueError(f"`{argument}` has {each!r}, but the model has no parameter there")
        chosen |= found
    return chosen


def _obstacle(holders: list[Holder], waived: list[str], has_weight_noise: bool) -> str | None:
    """Tied weights are converted together, or not at all."""
    for holder in holders:
        obstacle = holder.obstacle()
        if obstacle is not None and obstacle not in waived:
            return obstacle
        if not (has_weight_noise or _is_fusable(holder.module)):
            return "this method needs a linear or convolution layer"
    return None


@torch.no_grad()
def _centre_prior(layer: Layer, relative_spread: float) -> None:
    """MOPED: the prior's means are the trained values, and each deviation is a share of its own."""
    theta, spread, bias, bias_spread = layer.slots()
    for name, mean, rho in zip(CENTRES, (theta, bias), (spread, bias_spread), strict=True):
        if mean is not None and rho is not None:
            centre = mean.detach().float().clone()
            layer.register_buffer(name, centre)
            usual = (centre if centre.any() else layer.theta.float()).square().mean().sqrt()
            deviation = relative_spread * centre.abs().clamp(min=LEAST_SHARE * usual)
            # The inverse of softplus, in a form that cannot overflow.
            rho.copy_((deviation + (-(-deviation).expm1()).log()).clamp(min=LEAST_SPREAD))


def _warn(left_out: dict[str, str]) -> None:
    named = [f"{name} ({reason})" for name, reason in left_out.items()]
    more = f", and {len(named) - NAMED} more that `summary` lists" * (len(named) > NAMED)
    warnings.warn(f"convert leaves out {', '.join(named[:NAMED])}{more}", stacklevel=3)


def _new_layers(planned: list[list[Holder]], options: Options) -> dict[Holder, Layer]:
    """One for each module that holds a planned weight. Tied weights share their spreads."""
    layers: dict[Holder, Layer] = {}
    for holders in planned:
        tied: list[Layer] = []
        for holder in {(each.module, each.name): each for each in holders}.values():
            fused = like(holder.module, options) if holder.name == "weight" else None
            layers[holder] = fused or NoisyWeight(holder.module, holder.name, **options)
            tied.append(layers[holder])
        for layer in tied:
            for name in layer._spreads[:1]:
                setattr(layer, name, getattr(tied[0], name))
    return layers


def _install(model: nn.Module, layers: dict[Holder, Layer], included: set[int]) -> nn.Module:
    readers = {name: read_by_parents(model, name) for name in {each.name for each in layers}}
    swaps: dict[nn.Module, nn.Module] = {}
    always_drawn: dict[nn.Module, tuple[str, ...]] = {}
    for holder, layer in layers.items():
        owner = holder.module
        if isinstance(layer, NoisyWeight):
            owner._modules[holder.name + SUFFIX] = layer
        else:
            hand_over_extras(owner, layer)
            swaps[owner] = layer
            owner = layer
        is_read = holder.module in readers[holder.name] or id(holder.parameter) in included
        always_drawn[owner] = always_drawn.get(owner, ()) + (holder.name,) * is_read
    for owner, names in always_drawn.items():
        draw_when_read(owner, names)
    converted: nn.Module = replace_modules(model, swaps.get)
    return converted


@overload
def convert(model: nn.Linear | nn.Conv1d | nn.Conv2d, **options: Any) -> Layer: ...
@overload
def convert(model: M, **options: Any) -> M: ...  # type: ignore[overload-cannot-match]
def convert(  # type: ignore[misc,unused-ignore]
    model: nn.Module,
    *,
    skip: Choice = (),
    embeddings: bool = False,
    include: Choice = (),
    moped: float | None = None,
    **options: Unpack[Options],
) -> nn.Module:
    """Gives a model's weights noise, in place, and returns it. A warning names those left out.

    Its outputs in eval mode stay the same until training prunes, unless `initial_spread` is given.
    Hooks stay, and so do ties. A converted weight stays as it is, unless a new `method` is given.

    `skip` leaves out modules, or names such as "head" or "blocks.*.attn". `embeddings` adds those,
    and any head that shares one. `include` adds matrices that your own modules hold. `moped` gives
    mean field a prior around the current weights, and deviations of that share of their sizes.
    """
    if moped is not None:
        options.setdefault("method", "mean-field")
    probe = Linear(1, 1, device="meta", **options)
    if moped is not None and not (isinstance(probe.method, MeanField) and 0 < moped < math.inf):
        raise ValueError("`moped` is a positive share, such as 0.1, and needs mean field")
    skipped = _chosen(model, skip, "skip")
    included = _chosen(model, include, "include")

    planned = []
    left_out = {}
    for holders in holders_of_weights(model):
        identity = id(holders[0].parameter)
        earlier = [holder.layer() for holder in holders]
        is_settled = all(
            layer and ("method" not in options or layer.method == probe.method) for layer in earlier
        )
        if identity in skipped or (is_settled and moped is None):
            continue
        waived = [EMBEDDING, UNKNOWN] if identity in included or all(earlier) else []
        has_weight_noise = not probe._masks_inputs and (probe._is_noisy or all(earlier))
        obstacle = _obstacle(holders, waived + [EMBEDDING] * embeddings, has_weight_noise)
        is_custom = any(
            isinstance(each.module, Layer) and not _is_fusable(each.module) for each in holders
        )
        if obstacle is None and not is_custom:
            planned.append(holders)
        elif probe._is_noisy:
            names = " = ".join(holder.path for holder in holders)
            left_out[names] = obstacle or "a subclass keeps its method"
    if left_out:
        _warn(left_out)

    for holders in planned:
        if (earlier_layer := holders[0].layer()) is not None:
            earlier_layer.zero_pruned_weights()
    layers = _new_layers(planned, options)
    for layer in layers.values():
        layer.allow_a_zero_start()
        if moped is not None:
            _centre_prior(layer, moped)
        elif "initial_spread" not in options:
            layer.keep_all_weights()
    return _install(model, layers, included)
