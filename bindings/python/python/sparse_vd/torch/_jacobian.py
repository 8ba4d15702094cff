"""The derivatives of a plain model's outputs by its weights, example by example."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparse_vd import _native

from ._batches import Batch, Data, batches_of
from ._likelihood import Head
from ._memory import flat, from_bytes, matrix, on_host
from ._products import Picks, Slot, all_inputs, is_transposed
from ._tape import Tape

# About this many rows of a Jacobian are made at a time.
ROWS = 1024
# More examples at a time would leave a CPU's caches.
EXAMPLES_ON_A_CPU = 32
# The gradients of this many directions share one pass over a layer's inputs.
DIRECTIONS = 16
# The most values of whole per-example gradients that are held at once.
GRADIENT_VALUES = 1 << 22


class Passes:
    """Cuts data into pieces whose examples can be told apart in every layer, and runs each."""

    def __init__(
        self, model: nn.Module, slots: Iterable[Slot], keep: Callable[[nn.Module, Tensor], Any]
    ) -> None:
        self._model = model
        self._layers = {layer for slot in slots for layer in slot.layers}
        self._keep = keep
        self._row_orders: dict[tuple[Any, ...], list[bool] | None] = {}
        self._size = 0

    def _piece_size(self, batch: Batch) -> int:
        if not self._size:
            with torch.no_grad():
                outputs = batch.rows(slice(2)).with_inputs(torch.clone).outputs_of(self._model)
            most = EXAMPLES_ON_A_CPU if outputs.is_cpu else ROWS
            self._size = max(min(ROWS // max(outputs.shape[1], 1), most), 1)
        return self._size

    def _tapes(self, piece: Batch) -> Iterator[tuple[Batch, Tape]]:
        tape = Tape(self._model, piece, self._layers, self._keep)
        pattern = tape.pattern()
        if piece.examples > 1 and pattern not in self._row_orders:
            self._row_orders[pattern] = tape.find_row_orders()
        orders = [False] * len(tape.calls) if piece.examples == 1 else self._row_orders[pattern]
        if orders is not None:
            tape.has_tokens_first = orders
            yield piece, tape
            return
        self._size = 1
        for example in piece.pieces(1):
            yield from self._tapes(example)

    def over(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Tape]]:
        for batch in batches:
            batch = batch.beside(self._model)
            for piece in batch.pieces(self._piece_size(batch)):
                yield from self._tapes(piece)


def hessian_roots(head: Head, outputs: Tensor) -> Tensor:
    """[directions, examples, outputs]"""
    values = on_host(outputs)
    roots = _native.hessian_roots(head.for_outputs(values.shape[1]), matrix(values))
    return from_bytes(roots, torch.float32).view(-1, *values.shape)


class Columns:
    """A subnetwork's columns of the Jacobian. The others are never made."""

    def __init__(self, model: nn.Module, slots: list[Slot], indices: Tensor) -> None:
        self._size = len(indices)
        self._picks: dict[nn.Module, list[Picks]] = {}
        used = []
        for slot in slots:
            picks = Picks.of(slot, indices)
            if picks.runs:
                used.append(slot)
                for layer in slot.layers:
                    self._picks.setdefault(layer, []).append(picks)
        self.passes = Passes(model, used, self._picked_inputs)

    def _picked_inputs(self, layer: nn.Module, x: Tensor) -> list[Tensor | None]:
        return [picks.inputs(layer, x) if picks.columns else None for picks in self._picks[layer]]

    def pull(self, tape: Tape, directions: Tensor) -> Tensor:
        """The directions' gradients, as [examples, directions, weights] on the host."""
        parts = [self._pull_some(tape, some) for some in directions.split(DIRECTIONS)]
        return on_host(torch.cat(parts, 1))

    def linearised(self, tape: Tape) -> _native.Linearised:
        examples, width = tape.outputs.shape
        axes = torch.eye(width, device="cpu")[:, None].expand(width, examples, width)
        gradients = self.pull(tape, axes)
        outputs = on_host(tape.outputs)
        return _native.Linearised.of(flat(outputs), flat(gradients), self._size)

    def _pull_some(self, tape: Tape, directions: Tensor) -> Tensor:
        # For each call and each of its picks, [used outputs, examples, directions, positions].
        stacks: dict[tuple[int, int], Tensor] = {}
        for number, direction in enumerate(directions):
            for call, g in enumerate(tape.gradients(direction)):
                for which, picks in enumerate(
                    [] if g is None else self._picks[tape.calls[call].layer]
                ):
                    assert g is not None
                    used = tape.by_example(call, g).transpose(0, 1)
                    if (call, which) not in stacks:
                        shape = (len(picks.runs), tape.examples, len(directions), used.shape[2])
                        stacks[call, which] = g.new_empty(shape)
                    is_whole = len(picks.runs) == len(used)
                    stacks[call, which][:, :, number] = (
                        used if is_whole else used[picks.used_outputs]
                    )

        rows = tape.outputs.new_zeros(tape.examples, len(directions), self._size)
        for (call, which), g in stacks.items():
            picks = self._picks[tape.calls[call].layer][which]
            x = tape.calls[call].inputs[which]
            x = None if x is None else tape.by_example(call, x)
            rows.index_add_(2, picks.places, _summed_over_positions(g, x, picks).to(rows))
        return rows


def _summed_over_positions(g: Tensor, x: Tensor | None, picks: Picks) -> Tensor:
    """[examples, directions, picks]. A bias has no input."""
    if x is None:
        return g.sum(3).permute(1, 2, 0)
    if x.shape[2] == 1:
        of_picks = g[torch.searchsorted(picks.used_outputs, picks.outputs), :, :, 0]
        return of_picks.permute(1, 2, 0) * x.transpose(1, 2)
    runs = zip(g, x.split(picks.runs, 1), strict=True)
    return torch.cat(
        [torch.bmm(of_output, inputs.transpose(1, 2)) for of_output, inputs in runs], 2
    )


def _add_squares(total: Tensor, layer: nn.Module, g: Tensor, x: Tensor) -> None:
    """Of each example's gradient of the weights, from [examples, columns, positions] of each."""
    groups = getattr(layer, "groups", 1)
    total = (
        total.t()[None] if is_transposed(layer) else total.view(groups, len(total) // groups, -1)
    )
    g = g.unflatten(1, (groups, -1))
    x = x.unflatten(1, (groups, -1))
    if x.shape[3] == 1:
        total += g[..., 0].square().permute(1, 2, 0) @ x[..., 0].square().transpose(0, 1)
        return
    examples = max(GRADIENT_VALUES // total.numel(), 1)
    for some_g, some_x in zip(g.split(examples), x.split(examples), strict=True):
        total += (some_g @ some_x.transpose(2, 3)).square_().sum(0)


def _joined(parts: list[Tensor]) -> Tensor:
    """A layer that is called again adds positions."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


def diagonal(model: nn.Module, slots: list[Slot], data: Data, head: Head) -> Tensor:
    """The curvature's diagonal over all slots, in float64 on the host."""
    totals = [slot.parameter.new_zeros(slot.parameter.shape, dtype=torch.float64) for slot in slots]
    for _, tape in Passes(model, slots, all_inputs).over(batches_of(data)):
        calls_of: dict[nn.Module, list[int]] = {}
        for number, call in enumerate(tape.calls):
            calls_of.setdefault(call.layer, []).append(number)
        inputs = [tape.by_example(number, call.inputs) for number, call in enumerate(tape.calls)]
        sums = [slot.parameter.new_zeros(slot.parameter.shape) for slot in slots]
        for direction in hessian_roots(head, tape.outputs):
            found = enumerate(tape.gradients(direction))
            gradients = {call: tape.by_example(call, g) for call, g in found if g is not None}
            for slot, total in zip(slots, sums, strict=True):
                calls = [call for layer in slot.layers for call in calls_of.get(layer, ())]
                if calls := [call for call in calls if call in gradients]:
                    g = _joined([gradients[call] for call in calls])
                    if slot.is_bias:
                        total += g.sum(2).square().sum(0)
                    else:
                        x = _joined([inputs[call] for call in calls])
                        _add_squares(total, slot.layers[0], g, x)
        torch._foreach_add_(totals, sums)
    return torch.cat([on_host(total, torch.float64).flatten() for total in totals])
