"""State files: any model's tensors for inference, where only the kept weights take room."""

import json
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparse_vd import _native

from ._layer import CENTRES
from ._memory import flat
from ._models import layers_of
from ._plain import refuse_parametrised, refuse_pruned

M = TypeVar("M", bound=nn.Module)

# By their names in safetensors.
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def plain_state(model: nn.Module) -> dict[str, Any]:
    """What the unconverted model's `state_dict` would hold, before the mask."""
    ours: list[Tensor | None] = []
    for layer in layers_of(model):
        ours += [*map(layer._parameters.get, layer._spreads), *map(layer._buffers.get, CENTRES)]
        ours.append(layer._scheduled_threshold)
    left_out = {id(tensor) for tensor in ours if tensor is not None}
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if id(value) not in left_out}


def _uncompiled(model: nn.Module) -> nn.Module:
    """`torch.compile` would put a prefix before every name."""
    return model._modules.get("_orig_mod", model)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _check_storable(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise TypeError(f"a state file holds dense tensors with values, and `{name}` is not one")
    if value.dtype not in _TYPE_NAMES:
        raise TypeError(f"a state file cannot hold `{name}`, which is {value.dtype}")


def save_state(model: nn.Module, path: str | PathLike[str]) -> None:
    """Writes any model's tensors, atomically, as `to_plain` would have them.

    Pruned weights take next to no room. Spreads are left out, so it is no checkpoint.
    """
    refuse_pruned(model)
    refuse_parametrised(model)
    masks = {id(layer.theta): layer for layer in layers_of(model) if layer._prunes}
    entries = {}
    values = {}
    first_names: dict[int, str] = {}
    for name, tensor in plain_state(_uncompiled(model)).items():
        _check_storable(name, tensor)
        entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
        if (first := first_names.setdefault(id(tensor), name)) != name:
            entries[name]["same_as"] = first
            continue
        if id(tensor) in masks:
            tensor = masks[id(tensor)].masked_weight().to(tensor.dtype)
        values[name] = _bytes_of(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous())
    _native.save_state(path, json.dumps(entries), {name: flat(own) for name, own in values.items()})


def _differences(entries: dict[str, Any], wanted: dict[str, Tensor]) -> list[str]:
    found = [f"it lacks `{name}`" for name in wanted if name not in entries]
    found += [f"the model has no `{name}`" for name in entries if name not in wanted]
    sources: dict[int, str] = {}
    for name, tensor in wanted.items():
        if name not in entries:
            continue
        shape = entries[name]["shape"]
        if shape != list(tensor.shape):
            found.append(f"`{name}` is {shape}, but {list(tensor.shape)} in the model")
        source = entries[name].get("same_as", name)
        if sources.setdefault(id(tensor), source) != source:
            found.append(f"only the model ties `{name}` to `{sources[id(tensor)]}`")
        if entries[name]["dtype"] not in _TYPES:
            found.append(f"`{name}` is of the type {entries[name]['dtype']}")
    return found


def load_state(model: M, path: str | PathLike[str]) -> M:
    """Reads what `save_state` wrote into an unconverted model of that architecture, and returns it.

    If the file is damaged or does not fit, the model stays as it was.
    """
    refuse_pruned(model)
    if layers_of(model):
        raise ValueError("a state loads into an unconverted model; load first, and then `convert`")
    target = _uncompiled(model)
    wanted = target.state_dict(keep_vars=True)
    for name, tensor in wanted.items():
        _check_storable(name, tensor)
    file = _native.State(path)
    entries = json.loads(file.entries())
    if differences := _differences(entries, wanted):
        more = f", and {len(differences) - 3} more" * (len(differences) > 3)
        raise ValueError(f"{path} is of another architecture: {'; '.join(differences[:3])}{more}")

    state = target.state_dict()
    for name, entry in entries.items():
        state[name] = torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="cpu")
        file.copy_to(name, flat(_bytes_of(state[name])))
    target.load_state_dict(state)
    return model
