"""What a model believes about each example."""

import json
from collections.abc import Iterable

import torch
from torch import Tensor

from sparse_vd import _native

from ._likelihood import Head
from ._memory import from_bytes


class Prediction:
    """Its tensors are float32, on the model's device. Entropies are in nats."""

    mean: Tensor
    """[examples, outputs]: probabilities, or a regression's values."""
    model_variance: Tensor
    """The variance that comes from not knowing the weights."""
    noise_variance: Tensor
    """The variance that would remain if they were known."""
    entropy: Tensor
    """[examples]. A regression's is that of a Gaussian with its variance."""
    mutual_information: Tensor
    """The part of the entropy that comes from not knowing the weights."""

    def __init__(
        self, batches: Iterable[_native.Prediction], head: Head, device: torch.device
    ) -> None:
        remaining = iter(batches)
        self._native = next(remaining)
        for later in remaining:
            self._native.extend(later)
        self._head = head
        self._device = device
        self.mean = self._rows(self._native.mean())
        self.model_variance = self._rows(self._native.model_variance())
        self.noise_variance = self._rows(self._native.noise_variance())
        self.entropy = self._rows(self._native.entropy())[:, 0]
        self.mutual_information = self._rows(self._native.mutual_information())[:, 0]

    def _rows(self, values: bytearray) -> Tensor:
        return from_bytes(values).view(self._native.examples, -1).to(self._device, torch.float32)

    def intervals(self, level: float = 0.95) -> Tensor:
        """[examples, outputs, 2]: the central intervals of Gaussians with the same moments.

        They bound a regression's target, or else the probability itself.
        """
        return self._rows(self._native.intervals(level)).view(*self.mean.shape, 2)

    def metrics(self, targets: Tensor | None = None, level: float = 0.95) -> dict[str, float]:
        """`nll`; and `test_error`, `brier` and `ece`, or else `rmse` and `coverage` at `level`.

        The targets are by default those that came with the data. Others meet only the moments, so
        a regression's NLL is then that of one Gaussian, and several events count as independent.
        """
        given = None if targets is None else torch.as_tensor(targets)
        with self._head.native(given, *self.mean.shape) as native:
            return dict(json.loads(self._native.metrics(native, level)))

    def __repr__(self) -> str:
        return f"Prediction({self._head.kind}, {list(self.mean.shape)})"
