"""Choosing the weights that get a posterior."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparse_vd import _native

from ._batches import Batch, Data, batches_of
from ._jacobian import diagonal
from ._likelihood import Head
from ._memory import flat, from_bytes, on_host
from ._models import copy_of, weights
from ._products import Slot, slots_of

Rule = Literal["variance", "swag", "magnitude", "last-layer", "kept"]
Selection: TypeAlias = Rule | Sequence[int] | Tensor


def values_of(slots: list[Slot]) -> Tensor:
    return torch.cat([on_host(slot.parameter).flatten() for slot in slots])


def count_of(slots: list[Slot]) -> int:
    return slots[-1].start + slots[-1].parameter.numel()


def checked_indices(given: Sequence[int] | Tensor, slots: list[Slot]) -> Tensor:
    indices = torch.as_tensor(given).cpu()
    is_whole = not (indices.is_floating_point() or indices.dtype is torch.bool)
    if not is_whole or indices.dim() != 1 or not len(indices):
        raise ValueError("a subnetwork's indices are a list of integers")
    rising = indices.long().unique()
    if len(rising) < len(indices) or rising[0] < 0 or rising[-1] >= count_of(slots):
        raise ValueError(f"a subnetwork needs distinct indices from 0 to {count_of(slots) - 1}")
    return rising


def _survivors(model: nn.Module, slots: list[Slot]) -> Tensor:
    merits = torch.full((count_of(slots),), math.nan, dtype=torch.float64, device="cpu")
    starts = {slot.name: slot.start for slot in slots}
    for weight in weights(model):
        if weight.layer._prunes and weight.name in starts:
            masked = on_host(weight.layer.masked_weight())
            log_sigma2 = on_host(weight.log_sigma2)
            own = from_bytes(_native.merits_of_survivors(flat(masked), flat(log_sigma2)))
            merits[starts[weight.name] :][: len(own)] = own
    return merits


def _last_layer(point: nn.Module, slots: list[Slot], data: Data) -> Tensor:
    """It is the last to be called, wherever it was declared."""
    called: list[nn.Module] = []
    layers = {layer for slot in slots for layer in slot.layers}
    hooks = [layer.register_forward_hook(lambda own, *_: called.append(own)) for layer in layers]
    with torch.no_grad():
        next(batches_of(data)).rows(slice(2)).beside(point).with_inputs(torch.clone).outputs_of(
            point
        )
    for hook in hooks:
        hook.remove()
    merits = values_of(slots).abs()
    for slot in slots:
        if not called or called[-1] not in slot.layers:
            merits[slot.start :][: slot.parameter.numel()] = math.nan
    return merits


def _loss(head: Head, outputs: Tensor, batch: Batch) -> Tensor:
    if batch.targets is None:
        raise ValueError("SWAG trains on, so the data needs targets")
    targets = head.checked(batch.targets, *outputs.shape).to(outputs.device)
    if head.kind == "categorical":
        return functional.cross_entropy(outputs, targets)
    if head.kind == "bernoulli":
        return functional.binary_cross_entropy_with_logits(outputs, targets) * outputs.shape[1]
    # A small noise would multiply the step, and make the walk diverge.
    return functional.mse_loss(outputs, targets) * outputs.shape[1] / 2


def _endless(data: Data) -> Iterator[Batch]:
    while True:
        yield from batches_of(data)


@torch.enable_grad()
def _swag(point: nn.Module, data: Data, head: Head) -> Tensor:
    walker = copy_of(point)
    slots = slots_of(walker)
    parameters = [slot.parameter.requires_grad_() for slot in slots]
    walk = _native.Swag()
    sgd = torch.optim.SGD(parameters, walk.RATE, walk.MOMENTUM)
    batches = _endless(data)
    for _ in range(walk.ITERATES):
        for _ in range(walk.STEPS_BETWEEN):
            batch = next(batches).beside(walker).with_inputs(torch.clone)
            sgd.zero_grad()
            _loss(head, batch.outputs_of(walker), batch).backward()
            sgd.step()
        values = values_of(slots)
        if not values.isfinite().all():
            raise ValueError("SWAG's walk has diverged; standardise the data, or select otherwise")
        walk.add(flat(values))
    return from_bytes(walk.merits())


def choose(
    rule: str, size: int, model: nn.Module, point: nn.Module, data: Data, head: Head
) -> Tensor:
    """The rising places of the best weights. `point` is the model's plain copy."""
    slots = slots_of(point)
    if rule == "variance":
        curvatures = diagonal(point, slots, data, head)
        if not curvatures.isfinite().all():
            raise ValueError("the model's gradients are not finite on this data")
        merits = from_bytes(_native.merits_of_curvatures(flat(curvatures)))
    elif rule == "swag":
        merits = _swag(point, data, head)
    elif rule == "magnitude":
        merits = values_of(slots).abs()
    elif rule == "last-layer":
        merits = _last_layer(point, slots, data)
    elif rule == "kept":
        merits = _survivors(model, slots)
    else:
        raise ValueError(
            f"`select` is one of {', '.join(get_args(Rule))}, or indices; not {rule!r}"
        )
    merits = on_host(merits, torch.float64)
    return torch.tensor(_native.best_merits(flat(merits), size), device="cpu")
