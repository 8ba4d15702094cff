"""What is converted, what is kept, and what that would take to store."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from sparse_vd import _native

from ._inventory import Holder, holders_of_weights
from ._models import bypassed_layers
from ._noisy_weight import NoisyWeight
from ._plain import refuse_pruned
from ._state import plain_state


class Row(NamedTuple):
    """One weight."""

    name: str
    """Tied weights' names are joined by " = "."""
    is_converted: bool
    note: str
    """How its noise is made, or why it has none."""
    weights: int
    kept: int


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


@dataclass(frozen=True)
class Summary:
    """It prints as a table."""

    rows: list[Row]
    dense_bytes: int
    """Of the plain model's `state_dict`."""
    stored_bytes: int
    """An estimate of what `save_state` writes."""

    @property
    def sparsity(self) -> float:
        """The share of the converted weights that is pruned."""
        converted = [row for row in self.rows if row.is_converted]
        weights = sum(row.weights for row in converted)
        return 1 - sum(row.kept for row in converted) / weights if weights else 0.0

    def __str__(self) -> str:
        width = max(len("weight"), *(len(row.name) for row in self.rows), 0)
        lines = [f"{'weight':<{width}} {'size':>12} {'kept':>12} {'pruned':>7}  noise"]
        for row in self.rows:
            pruned = 1 - row.kept / max(row.weights, 1)
            counts = f"{row.weights:>12,} {row.kept:>12,} {pruned:>7.1%}"
            lines.append(f"{row.name:<{width}} {counts}  {row.note}")
        total = sum(row.weights for row in self.rows)
        converted = sum(row.weights for row in self.rows if row.is_converted)
        return "\n".join(
            [
                *lines,
                f"{converted:,} of {total:,} weights are converted, "
                f"and {self.sparsity:.2%} of those are pruned",
                f"about {_size(self.stored_bytes)} to store, and {_size(self.dense_bytes)} dense",
            ]
        )

    __repr__ = __str__


def _row(holders: list[Holder], bypassed: set[int]) -> Row:
    name = " = ".join(holder.path for holder in holders)
    parameter = holders[0].parameter
    weights = parameter.numel()
    layer = holders[0].layer()
    if layer is None or id(parameter) in bypassed:
        obstacles = [obstacle for holder in holders if (obstacle := holder.obstacle())]
        reason = "never called" if layer else obstacles[0] if obstacles else "left out"
        return Row(name, False, f"not converted: {reason}", weights, weights)
    route = "sampled weights" if isinstance(layer, NoisyWeight) else "fused"
    return Row(name, True, f"{layer.method.name}, {route}", weights, layer.kept())


def summary(model: nn.Module) -> Summary:
    """Each weight, converted or not, with its kept values; and the size of the whole model."""
    refuse_pruned(model)
    bypassed = {id(layer.theta) for layer in bypassed_layers(model)}
    rows = {id(each[0].parameter): _row(each, bypassed) for each in holders_of_weights(model)}
    tensors = {id(each): each for each in plain_state(model).values() if isinstance(each, Tensor)}
    dense_bytes = 0
    stored_bytes = 0
    for identity, tensor in tensors.items():
        row = rows.get(identity)
        kept = tensor.numel()
        if row is not None:
            kept = row.kept if row.is_converted else int(tensor.count_nonzero())
        dense_bytes += tensor.numel() * tensor.element_size()
        stored_bytes += _native.stored_bytes(tensor.numel(), kept, tensor.element_size())
    return Summary(list(rows.values()), dense_bytes, stored_bytes)
