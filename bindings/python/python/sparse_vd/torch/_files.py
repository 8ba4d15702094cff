"""Model files, which the command line and the Rust library read and write too."""

import json
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack

import torch
from torch import nn

from sparse_vd import _native

from ._chain import WINDOW, Chain, Unsupported
from ._hooks import changes_its_calls
from ._layer import Options
from ._layers import Conv2d, Linear
from ._likelihood import Likelihood
from ._methods import method_named
from ._network import Ends, Network
from ._pruned import Pruned

Numbers: TypeAlias = float | Sequence[float] | torch.Tensor


class RawData(TypedDict, total=False):
    """How raw data becomes a model's input, and how its output becomes a prediction."""

    input_offset: Numbers
    """The input is (raw - input_offset) * input_scale. Each is one number, or one a feature."""
    input_scale: Numbers
    """1 / 255 for a model trained on pixels / 255, and 1 for one that takes them as they are."""
    target_mean: Numbers
    """A regression predicts output * target_deviation + target_mean."""
    target_deviation: float
    features: Sequence[str]
    """The names of a table's columns, in the model's order."""
    target: str
    """The name of its target's column; "target" by default."""
    classes: Sequence[str]
    """Each class's label; by default its number."""


def _each(numbers: Numbers, count: int, name: str) -> list[float]:
    values = torch.as_tensor(numbers, dtype=torch.float64).flatten()
    if len(values) not in (1, count):
        raise ValueError(f"`{name}` needs 1 or {count} values, not {len(values)}")
    return list(values.expand(count).tolist())


def _preprocessing(raw: RawData, inputs: int, outputs: int, is_regression: bool) -> dict[str, Any]:
    if unknown := raw.keys() - RawData.__annotations__:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    entry: dict[str, Any] = {
        "offset": _each(raw.get("input_offset", 0.0), inputs, "input_offset"),
        "scale": _each(raw.get("input_scale", 1.0), inputs, "input_scale"),
        "centred": False,
    }
    if "target_mean" in raw or "target_deviation" in raw:
        if not is_regression:
            raise ValueError("only a model with a GaussianLikelihood has targets to scale")
        mean = _each(raw.get("target_mean", 0.0), outputs, "target_mean")
        entry["targets"] = {"mean": mean, "deviation": float(raw.get("target_deviation", 1.0))}
    if "features" in raw:
        classes = list(map(str, raw.get("classes", range(max(outputs, 2)))))
        entry["columns"] = {
            "features": list(raw["features"]),
            "target": raw.get("target", "target"),
            "classes": None if is_regression else classes,
        }
    elif "target" in raw or "classes" in raw:
        raise ValueError("`target` and `classes` belong to a table, so give its `features` too")
    return entry


def save(
    model: nn.Module,
    path: str | PathLike[str],
    *,
    input_shape: Sequence[int] | None = None,
    likelihood: Likelihood | None = None,
    **raw: Unpack[RawData],
) -> None:
    """Writes a `torch.nn.Sequential`, or a pruned one, atomically.

    It may hold linear and convolution layers, ReLU, Tanh, GELU, MaxPool2d, AvgPool2d, Flatten, and
    Dropout before a plain layer. Convolutions need `input_shape`: one input's channels, height and
    width. The likelihood is categorical by default; a loaded model keeps its own, and its
    preprocessing.

    The command line gives a model raw data, so say how that becomes its input; see `RawData`.
    """
    loaded_ends = model if isinstance(model, Ends) else Ends()
    ends = loaded_ends.ends(likelihood)
    if raw and loaded_ends.preprocessing is not None:
        raise ValueError("a loaded model keeps its preprocessing")
    if isinstance(model, Pruned):
        if changes_its_calls(model):
            raise Unsupported(f"a model file cannot hold the hooks or the patch of {model}")
        pruned = model.native(input_shape)
        widths: _native.Pruned | _native.Architecture = pruned
    else:
        chain = Chain(model)
        input_shape = input_shape or loaded_ends.input_shape
        widths = chain.architecture(input_shape)
    if raw:
        is_regression = ends["likelihood"]["type"] == "gaussian"
        ends["preprocessing"] = _preprocessing(raw, widths.inputs, widths.outputs, is_regression)
    if isinstance(model, Pruned):
        pruned.save(path, json.dumps({"architecture": []} | ends))
    else:
        _native.save(path, chain.metadata(input_shape, ends), chain.tensors())


def _module(entry: dict[str, Any]) -> nn.Module:
    window: Any = {name: tuple(entry[name]) for name in WINDOW if name in entry}
    if "method" not in entry:
        plain: dict[str, Callable[..., nn.Module]] = {
            "relu": nn.ReLU,
            "tanh": nn.Tanh,
            "gelu": nn.GELU,
            "flatten": nn.Flatten,
            "identity": nn.Identity,
            "max_pool2d": nn.MaxPool2d,
            "avg_pool2d": lambda dilation, **sizes: nn.AvgPool2d(**sizes),
        }
        return nn.Dropout(entry["rate"]) if "rate" in entry else plain[entry["type"]](**window)
    options: Options = {
        "method": method_named(**entry["method"]),
        "threshold": entry["pruning"]["threshold"],
        "mask_in_training": entry["pruning"]["in_training"],
    }
    if entry["type"] == "linear":
        return Linear(entry["inputs"], entry["outputs"], entry["bias"], "meta", **options)
    return Conv2d(
        entry["input"][0],
        entry["out_channels"],
        groups=entry["groups"],
        bias=entry["bias"],
        device="meta",
        **window,
        **options,
    )


def load(path: str | PathLike[str]) -> Network | Pruned:
    """Reads a model, a checkpoint's model or a pruned model, onto the CPU and in eval mode."""
    loaded = _native.load(path)
    metadata = json.loads(loaded.metadata)
    tensors = loaded.tensors
    if "pruned" in metadata:
        return Pruned.of_file(_native.Pruned(Path(path).read_bytes(), path))
    model = Network(*map(_module, metadata["architecture"]))
    state = {
        name: torch.frombuffer(tensors[name], dtype=torch.float32).view(empty.shape).clone()
        for name, empty in model.state_dict().items()
    }
    model.load_state_dict(state, assign=True)
    model.set_ends(metadata)
    model._fingerprint = model.fingerprint()
    first = next(entry for entry in metadata["architecture"] if "method" in entry)
    model.input_shape = tuple(first["input"]) if "input" in first else None
    return model.eval()
