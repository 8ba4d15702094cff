"""A layer's settings, as the ops take them."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _ops


def _of_matrix(entry: dict[str, Any], rows: int, cols: int) -> str:
    method = entry["method"] | ({"alpha": "weight"} if "alpha" in entry["method"] else {})
    shape = {"type": "linear", "inputs": cols, "outputs": rows, "bias": False}
    return json.dumps(entry | shape | {"method": method})


class Configs(NamedTuple):
    usual: str
    channels_last_mean: str
    """For images that lie that way. It is the usual one if that would change the result."""
    channels_last_sample: str
    plain: str
    """For weights that have been drawn already."""
    plain_channels_last: str
    weights_alone: str
    """For drawing the weights, as a matrix with a spread for each."""
    bias_alone: str

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Configs":
        """It fails if the layer cannot exist."""
        usual = json.dumps(entry)
        native = _ops.compiled(usual).native
        channels_last = json.dumps(entry | {"channels_last": True})
        plain = entry | {"method": {"name": "dense"}}
        dimensions: Sequence[int] = native.parameters[0].dimensions
        rows, *others = dimensions
        return cls(
            usual=usual,
            channels_last_mean=channels_last if native.suits_channels_last(False) else usual,
            channels_last_sample=channels_last if native.suits_channels_last(True) else usual,
            plain=json.dumps(plain),
            plain_channels_last=json.dumps(plain | {"channels_last": True}),
            weights_alone=_of_matrix(entry, rows, math.prod(others)),
            bias_alone=_of_matrix(entry, 1, rows),
        )
