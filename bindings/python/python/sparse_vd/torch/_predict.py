"""Monte Carlo predictions of any model."""

import operator
from collections import Counter

import torch
from torch import Tensor, nn

from sparse_vd import _native

from ._batches import Batch, Data, batches_of
from ._defaults import MAX_SAMPLES
from ._draws import Normal
from ._layer import Layer
from ._likelihood import Head, Likelihood
from ._memory import flat, on_host
from ._network import Ends
from ._prediction import Prediction
from ._sampling import Draw, modes_for, own_generator


def checked_samples(samples: int) -> int:
    if not 0 <= operator.index(samples) <= MAX_SAMPLES:
        raise ValueError(f"a prediction takes 0 to {MAX_SAMPLES} samples, not {samples}")
    return int(samples)


def head_of(model: nn.Module, likelihood: Likelihood | None) -> Head:
    return Head.of(likelihood or (model.likelihood if isinstance(model, Ends) else "categorical"))


def _output_moments(layer: Layer, x: Tensor) -> Normal:
    configs = layer._configs
    weights = Normal.of_weights(*layer.weight_matrices(), configs.weights_alone, is_sampled=True)
    *_, bias, spread = layer.kernel_slots()
    if bias is not None and spread is not None:
        of_bias = Normal.of_weights(bias[None], spread[None], configs.bias_alone, is_sampled=True)
    else:
        zeros = x.new_zeros(1, len(weights.mean))
        of_bias = Normal(zeros if bias is None else zeros + bias, zeros)
    return Normal.of_outputs(x, weights, of_bias)


class _RepeatedDraw(Draw):
    """Draws for one batch after another, each many times over.

    The first noisy layer gets the same input in every sample. If that is one row an example, and
    its weights meet nothing else, its outputs are exactly normal, and their moments serve them all.
    """

    def start_batch(self, examples: int) -> None:
        self._examples = examples
        self._uses: Counter[int] = Counter()
        self._is_first_sample = True
        self._first: tuple[Layer, Tensor] | None = None
        self._moments: Normal | None = None

    def end_sample(self) -> None:
        if self._is_first_sample and self._first is not None:
            layer, x = self._first
            if self._uses[id(layer.theta)] == 1:
                self._moments = _output_moments(layer, x)
        self._is_first_sample = False

    def key_of(self, layer: Layer, is_for_bias: bool = False) -> Tensor:
        self._uses[id(layer.theta)] += not is_for_bias
        return super().key_of(layer, is_for_bias)

    def run(self, layer: Layer, x: Tensor) -> Tensor | None:
        has_a_row_each = x.dim() == 2 and len(x) == self._examples and x.dtype is torch.float32
        if self._is_first_sample and not self._uses and has_a_row_each and not layer._masks_inputs:
            self._first = (layer, x.clone())
        elif self._moments is not None and self._first is not None and layer is self._first[0]:
            if has_a_row_each and torch.equal(x, self._first[1]):
                return self._moments.sample(self.key_of(layer))
            self._moments = None
        return super().run(layer, x)


def _of_batch(
    model: nn.Module, batch: Batch, head: Head, draw: _RepeatedDraw | None, samples: int
) -> _native.Prediction:
    """Only one sample is held at a time."""
    mixture = None
    working = None
    versions: list[int] = []
    if draw is not None:
        draw.start_batch(batch.examples)
    for _ in range(max(samples, 1)):
        # A model may change its input in place.
        if working is None or versions != [tensor._version for tensor in working.tensors()]:
            working = batch.with_inputs(torch.clone)
            versions = [tensor._version for tensor in working.tensors()]
        if draw is not None:
            draw.renew()
        outputs = on_host(working.outputs_of(model))
        if draw is not None:
            draw.end_sample()
        mixture = mixture or head.mixture(outputs, batch.targets)
        mixture.add(flat(outputs))
    assert mixture is not None
    return mixture.finish()


def predict(
    model: nn.Module,
    data: Data,
    samples: int = 100,
    likelihood: Likelihood | None = None,
    *,
    seed: int | None = None,
) -> Prediction:
    """Averages the model's samples, as `sampling` draws them. With 0 it runs as in `eval()`.

    `data` is a tensor, a mapping of keyword tensors, or a loader of those, each perhaps in a pair
    with its targets. The likelihood is categorical by default, or a loaded model's own. The noise
    follows `seed`, or else torch's generator, which is left as it was, like all modes and buffers.
    """
    head = head_of(model, likelihood)
    draw = _RepeatedDraw(model, shares_masks=False) if checked_samples(samples) else None
    device = next(model.parameters(), torch.empty(0)).device
    # Tensors from inference mode do not count their changes.
    with (
        own_generator(model, seed),
        modes_for(model, draw),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        batches = (batch.beside(model) for batch in batches_of(data))
        parts = (_of_batch(model, batch, head, draw, samples) for batch in batches)
        return Prediction(parts, head, device)
