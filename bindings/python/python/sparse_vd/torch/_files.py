"""Model files, which the command line and the Rust library read and write too."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparse_vd import _native

from ._chain import WINDOW, Chain
from ._layers import Conv2d, Linear, Options
from ._methods import method_named
from ._network import Ends, Likelihood, Network
from ._pruned import Pruned


def save(
    model: nn.Module,
    path: str | PathLike[str],
    *,
    input_shape: Sequence[int] | None = None,
    likelihood: Likelihood | None = None,
) -> None:
    """Writes a `torch.nn.Sequential`, or a pruned one, atomically.

    It may hold linear and convolution layers, ReLU, Tanh, MaxPool2d, Flatten, and Dropout before a
    plain layer. Convolutions need `input_shape`: one input's channels, height and width. The
    likelihood is categorical by default; a loaded model keeps its own, and its preprocessing.
    """
    if isinstance(model, Pruned):
        return model.native(input_shape).save(path)
    ends = model if isinstance(model, Network) else Ends()
    chain = Chain(list(model) if isinstance(model, Network) else model)
    _native.save(path, *chain.describe(input_shape or ends.input_shape, **ends.ends(likelihood)))


def _module(entry: dict[str, Any]) -> nn.Module:
    window: Any = {name: tuple(entry[name]) for name in WINDOW if name in entry}
    if "method" not in entry:
        plain = {
            "relu": nn.ReLU,
            "tanh": nn.Tanh,
            "flatten": nn.Flatten,
            "max_pool2d": nn.MaxPool2d,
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
    text, tensors = _native.load(path)
    metadata = json.loads(text)
    if "pruned" in metadata:
        return Pruned.of_file(_native.Pruned(Path(path).read_bytes(), path))
    model = Network(*map(_module, metadata["architecture"]))
    state = {
        name: torch.frombuffer(tensors[name], dtype=torch.float32).view(empty.shape).clone()
        for name, empty in model.state_dict().items()
    }
    model.load_state_dict(state, assign=True)
    model.set_ends(metadata)
    first = next(entry for entry in metadata["architecture"] if "method" in entry)
    model.input_shape = tuple(first["input"]) if "input" in first else None
    return model.eval()
