"""Subnetwork linearised Laplace, for any model."""

import json
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sparse_vd import _native

from ._batches import Batch, Data, batches_of
from ._jacobian import Columns, hessian_roots
from ._likelihood import Head, Likelihood
from ._memory import HALF_TYPES, flat, from_bytes, on_host
from ._models import replace_modules
from ._plain import to_plain
from ._predict import checked_samples, head_of
from ._prediction import Prediction
from ._products import slots_of
from ._sampling import own_generator
from ._subnetwork import Selection, checked_indices, choose, count_of, values_of


def _point_estimate(model: nn.Module) -> nn.Module:
    """A copy, so that the posterior outlives whatever happens to the model."""
    with torch.inference_mode(False):
        point = to_plain(model).eval().requires_grad_(False)
        point.zero_grad()
        # This turns the fast paths off, which hooks cannot follow.
        replace_modules(point, lambda _: None)
        is_half = any(each.dtype in HALF_TYPES for each in point.parameters())
        return point.float() if is_half else point


class Laplace:
    """A full Gaussian over some weights of a model, which is linearised in them.

    `laplace` fits one. To restore one, make it of the same model, and call `load_state_dict`.
    """

    indices: Tensor
    """The subnetwork's rising places among the values of `parameter_names`."""
    prior_precision: float

    def __init__(self, model: nn.Module) -> None:
        self._point = _point_estimate(model)
        self._slots = slots_of(self._point)
        self._fitted: _native.Gaussian | None = None

    @property
    def parameter_names(self) -> list[str]:
        """The weights and biases that a subnetwork can be taken from, in order."""
        return [slot.name for slot in self._slots]

    @property
    def _gaussian(self) -> _native.Gaussian:
        if self._fitted is None:
            raise RuntimeError("this posterior is empty; use `laplace`, or `load_state_dict`")
        return self._fitted

    @property
    def temperature(self) -> float:
        """What a classifier's logits are divided by, last of all. Only validation data sets it."""
        return self._gaussian.temperature

    def precision(self) -> Tensor:
        """The posterior's precision matrix, in float64."""
        return from_bytes(self._gaussian.precision()).view(len(self.indices), -1)

    def _adopt(self, indices: Tensor, head: Head) -> None:
        self.indices = indices
        self._head = head
        self._columns = Columns(self._point, self._slots, indices)

    def _fit(self, data: Data, prior_precision: float | None, validation: Data | None) -> None:
        curvature = _native.Curvature(len(self.indices), torch.get_num_threads())
        examples = 0
        for _, tape in self._columns.passes.over(batches_of(data)):
            gradients = self._columns.pull(tape, hessian_roots(self._head, tape.outputs))
            curvature.add(flat(gradients))
            examples += tape.examples

        temperature = 1.0
        if prior_precision is None:
            weights = values_of(self._slots)[self.indices].tolist()
            most_likely = curvature.most_likely_precision(weights)
            if validation is None:
                stride = math.ceil(examples / _native.Sweep.CHECKED_ROWS)
                sweep = self._sweep(curvature, _every(stride, batches_of(data)))
                prior_precision = sweep.harmless(most_likely)
            else:
                sweep = self._sweep(curvature, batches_of(validation))
                prior_precision, chosen = sweep.best(most_likely)
                calibration = json.loads(chosen)
                temperature = calibration.get("temperature", 1.0)
                if "noise" in calibration:
                    self._head = Head(self._head.entry | {"log_variance": calibration["noise"]})
        self.prior_precision = prior_precision
        self._fitted = _native.Gaussian(curvature, prior_precision, temperature)

    def _sweep(self, curvature: _native.Curvature, batches: Iterable[Batch]) -> _native.Sweep:
        sweep = None
        for batch, tape in self._columns.passes.over(batches):
            examples, width = tape.outputs.shape
            sweep = sweep or _native.Sweep(curvature, self._head.for_outputs(width), width)
            with self._head.native(_with_targets(batch).targets, examples, width) as targets:
                sweep.add(self._columns.linearised(tape), targets)
        assert sweep is not None
        return sweep

    def predict(
        self,
        data: Data,
        samples: int = 100,
        *,
        link: Literal["probit", "sampling"] = "probit",
        seed: int = 0,
    ) -> Prediction:
        """`data` is as for `svd.predict`.

        A classifier's variances and entropies come from `samples` of its Gaussian logits. So do its
        probabilities under the link "sampling"; "probit" has a closed form.
        """
        if link not in ("probit", "sampling"):
            raise ValueError(f'a link is "probit" or "sampling", not {link!r}')
        gaussian = self._gaussian
        options = _native.Sampling(checked_samples(samples), seed, link == "probit")

        def parts() -> Iterator[_native.Prediction]:
            first = 0
            for batch, tape in self._columns.passes.over(batches_of(data)):
                empty = self._head.mixture(tape.outputs, batch.targets)
                yield gaussian.predict(empty, self._columns.linearised(tape), first, options)
                first += tape.examples

        with own_generator(self._point, seed=None):
            return Prediction(parts(), self._head, self._slots[0].parameter.device)

    def state_dict(self) -> dict[str, Any]:
        """For `torch.save`. It holds none of the model but the subnetwork's own weights."""
        return {
            "factor": from_bytes(self._gaussian.packed_factor()),
            "indices": self.indices.clone(),
            "weights": values_of(self._slots)[self.indices],
            "prior_precision": self.prior_precision,
            "temperature": self.temperature,
            "likelihood": dict(self._head.entry),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the state is of another model, this one stays as it was."""
        indices = checked_indices(state["indices"], self._slots)
        if not torch.equal(values_of(self._slots)[indices], on_host(state["weights"])):
            raise ValueError("this posterior was fitted to a model with other weights")
        factor = on_host(state["factor"], torch.float64)
        restore = _native.Gaussian.from_packed_factor
        gaussian = restore(len(indices), flat(factor), state["temperature"])
        head = Head(dict(state["likelihood"]))
        self.prior_precision = state["prior_precision"]
        self._adopt(indices, head)
        self._fitted = gaussian


def _with_targets(batch: Batch) -> Batch:
    if batch.targets is None:
        raise ValueError("choosing the prior needs targets; give them, or a `prior_precision`")
    return batch


def _every(stride: int, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Every so many examples, from the first on."""
    seen = 0
    for batch in batches:
        some = batch.rows(slice(-seen % stride, None, stride))
        seen += batch.examples
        if some.examples:
            yield some


def laplace(
    model: nn.Module,
    data: Data,
    likelihood: Likelihood | None = None,
    *,
    size: int = 1000,
    select: Selection = "variance",
    prior_precision: float | None = None,
    validation: Data | None = None,
) -> Laplace:
    """Fits a posterior over `size` weights and biases of a trained model's linear and convolution
    layers. The model may be converted or not, and stays as it is.

    `data` is its training set, and the likelihood is as for `predict`. `select` is "variance",
    "swag", "magnitude", "last-layer" or "kept", or the indices themselves.

    The prior's precision is by default the widest that does the training rows no harm. With
    `validation` it is the best on those rows, and so is a temperature or a learned noise.
    """
    head = head_of(model, likelihood)
    if operator.index(size) < 1:
        raise ValueError("a subnetwork needs a weight")
    if prior_precision is not None:
        _native.Gaussian.check_prior(prior_precision)
        if validation is not None:
            raise ValueError("`validation` is for choosing the prior; give it or `prior_precision`")
    # It is gone through several times.
    data = list(data) if isinstance(data, Iterator) else data
    validation = list(validation) if isinstance(validation, Iterator) else validation

    posterior = Laplace(model)
    with own_generator(model, seed=None), torch.inference_mode(False):
        if prior_precision is None:
            _with_targets(next(batches_of(data if validation is None else validation)))
        if isinstance(select, str) and select in ("variance", "swag"):
            # One that is too large is refused before the work of choosing it.
            _native.Curvature(min(size, count_of(posterior._slots)), threads=1)
        if isinstance(select, str):
            indices = choose(select, size, model, posterior._point, data, head)
        else:
            indices = checked_indices(select, posterior._slots)
        posterior._adopt(indices, head)
        posterior._fit(data, prior_precision, validation)
    return posterior
