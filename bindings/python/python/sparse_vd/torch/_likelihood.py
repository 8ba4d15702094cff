"""Likelihoods. Only the Gaussian one has parameters; the others are torch's own losses."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparse_vd import _native

from ._memory import flat, on_host


class GaussianLikelihood(nn.Module):
    """Normal targets, with a variance for each output. `scale` is the deviation to start from."""

    def __init__(self, outputs: int, scale: float = 1.0, learned: bool = True) -> None:
        super().__init__()
        self.log_variance = nn.Parameter(torch.full((outputs,), 2 * math.log(scale)), learned)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of an example, averaged over the batch."""
        if outputs.shape != targets.shape:
            raise ValueError(
                f"the outputs are {list(outputs.shape)}, but the targets {list(targets.shape)}"
            )
        variance = self.log_variance.exp().expand_as(outputs)
        nll = functional.gaussian_nll_loss(outputs, targets, variance, full=True, eps=1e-30)
        return nll * len(self.log_variance)


Likelihood = Literal["categorical", "bernoulli"] | GaussianLikelihood


class Head(NamedTuple):
    """What a model's outputs say about its targets."""

    entry: dict[str, Any]
    """As in a model file."""

    @classmethod
    def of(cls, likelihood: Likelihood) -> "Head":
        if isinstance(likelihood, GaussianLikelihood):
            log_variance = likelihood.log_variance
            values = {"log_variance": log_variance.tolist(), "learned": log_variance.requires_grad}
            return cls({"type": "gaussian"} | values)
        if likelihood not in ("categorical", "bernoulli"):
            raise ValueError(
                'a likelihood is "categorical", "bernoulli" or a GaussianLikelihood, '
                f"not {likelihood!r}"
            )
        return cls({"type": likelihood})

    @property
    def kind(self) -> str:
        return str(self.entry["type"])

    def for_outputs(self, width: int) -> str:
        """The entry as JSON, if it suits this many outputs."""
        if self.kind == "categorical" and width < 2:
            raise ValueError('one output is no choice of classes; use "bernoulli", or a regression')
        if self.kind == "gaussian" and len(self.entry["log_variance"]) != width:
            variances = len(self.entry["log_variance"])
            raise ValueError(f"the model has {width} outputs, but the likelihood {variances}")
        return json.dumps(self.entry)

    def checked(self, targets: Tensor, examples: int, width: int) -> Tensor:
        """A label for each example, or else a row of values."""
        if self.kind != "categorical":
            if targets.shape != (examples, width) and (targets.shape, width) != ((examples,), 1):
                shape = list(targets.shape)
                raise ValueError(f"the targets are {shape}, but the outputs {[examples, width]}")
            return targets.reshape(examples, width).float()
        if targets.is_floating_point() or targets.shape not in ((examples,), (examples, 1)):
            raise ValueError(
                f"the targets are {list(targets.shape)} of {targets.dtype}, "
                f"but a classifier takes {examples} integer labels"
            )
        labels = targets.reshape(examples).long()
        if len(wrong := labels[(labels < 0) | (labels >= width)]):
            raise ValueError(f"there is a label {int(wrong[0])}, but the model has {width} classes")
        return labels

    @contextmanager
    def native(self, targets: Tensor | None, examples: int, width: int) -> Iterator[Any]:
        """The targets' memory lasts as long as this."""
        if targets is None:
            yield None
        elif self.kind == "categorical":
            labels = on_host(self.checked(targets, examples, width), torch.int32)
            yield _native.Targets.Labels(flat(labels))
        else:
            values = on_host(self.checked(targets, examples, width))
            yield _native.Targets.Values(flat(values))

    def mixture(self, outputs: Tensor, targets: Tensor | None) -> _native.Mixture:
        """An empty one, for samples like these outputs."""
        examples, width = outputs.shape
        with self.native(targets, examples, width) as native:
            return _native.Mixture.of(examples, width, self.for_outputs(width), native)
