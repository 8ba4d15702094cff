"""A user's data and a model's outputs, checked and in one form."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ._memory import HALF_TYPES

Inputs: TypeAlias = Tensor | Mapping[str, Tensor]
Data: TypeAlias = Inputs | Iterable[Any]


class Batch(NamedTuple):
    inputs: Inputs
    """A mapping holds the model's keyword arguments."""
    targets: Tensor | None

    def tensors(self) -> list[Tensor]:
        return [self.inputs] if isinstance(self.inputs, Tensor) else list(self.inputs.values())

    @property
    def examples(self) -> int:
        return len(self.tensors()[0])

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        if isinstance(self.inputs, Tensor):
            return Batch(change(self.inputs), self.targets)
        return Batch({name: change(own) for name, own in self.inputs.items()}, self.targets)

    def rows(self, chosen: slice) -> "Batch":
        inputs = self.with_inputs(lambda tensor: tensor[chosen]).inputs
        return Batch(inputs, None if self.targets is None else self.targets[chosen])

    def pieces(self, size: int) -> Iterator["Batch"]:
        return (self.rows(slice(start, start + size)) for start in range(0, self.examples, size))

    def beside(self, model: nn.Module) -> "Batch":
        """On the device of the model's first parameter, and widened to f32 if that is."""
        first = next(model.parameters(), None)
        if first is None:
            return self

        def moved(tensor: Tensor) -> Tensor:
            widens = tensor.dtype in HALF_TYPES and first.dtype is torch.float32
            return tensor.to(first.device, torch.float32 if widens else tensor.dtype)

        return self.with_inputs(moved)

    def outputs_of(self, model: nn.Module) -> Tensor:
        """With a row for each example."""
        inputs = self.inputs
        outputs = model(inputs) if isinstance(inputs, Tensor) else model(**inputs)
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"the model returns a {type(outputs).__name__}, not one tensor; "
                "wrap it in a module that returns its logits or its means"
            )
        is_real = outputs.is_floating_point()
        if outputs.dim() not in (1, 2) or len(outputs) != self.examples or not is_real:
            raise ValueError(
                f"the model's output is {list(outputs.shape)} of {outputs.dtype}, but a likelihood "
                f"takes real numbers of the shape [{self.examples}, outputs]"
            )
        return outputs.reshape(self.examples, -1)


def _batch(given: Any) -> Batch:
    targets = None
    if isinstance(given, tuple | list) and len(given) in (1, 2):
        targets = given[1] if len(given) == 2 else None
        given = given[0]
    if isinstance(given, Mapping):
        targets = given.get("labels", targets)
        given = {name: value for name, value in given.items() if name != "labels"}
    values = list(given.values()) if isinstance(given, Mapping) else [given]
    if not values or not all(isinstance(value, Tensor) and value.dim() for value in values):
        raise TypeError(
            "a batch is a tensor with its examples first, or a mapping of such tensors, "
            "perhaps in a pair with its targets"
        )
    batch = Batch(given, None if targets is None else torch.as_tensor(targets))
    lengths = {len(value) for value in values}
    if batch.targets is not None:
        lengths.add(len(batch.targets) if batch.targets.dim() else 0)
    if len(lengths) > 1:
        raise ValueError(f"a batch's tensors differ in their examples: {sorted(lengths)}")
    return batch


def _is_pair(data: Any) -> bool:
    """Inputs with their targets, and not two batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    inputs, targets = data
    if not isinstance(inputs, Tensor | Mapping) or isinstance(targets, Mapping):
        return False
    if isinstance(inputs, Tensor) and isinstance(targets, Tensor):
        is_alike = (inputs.shape[1:], inputs.dtype) == (targets.shape[1:], targets.dtype)
        return not is_alike or inputs.shape == targets.shape
    return True


def batches_of(data: Data) -> Iterator[Batch]:
    """`data` is one batch, a pair of its inputs and targets, or a loader."""
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        raise TypeError("a Dataset gives single examples; put it in a DataLoader")
    is_empty = True
    for given in [data] if isinstance(data, Tensor | Mapping) or _is_pair(data) else data:
        batch = _batch(given)
        if batch.examples:
            is_empty = False
            yield batch
    if is_empty:
        raise ValueError("the data has no examples")
