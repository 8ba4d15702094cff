"""Monte Carlo predictions of any model."""

import operator

import torch
from torch import Tensor, nn

from sparse_vd import _native

from ._batches import Batch, Data, batches_of
from ._defaults import MAX_SAMPLES
from ._likelihood import Head, Likelihood
from ._memory import flat, on_host
from ._network import Ends
from ._prediction import Prediction
from ._repeated_draw import RepeatedDraw
from ._sampling import modes_for, own_generator


def checked_samples(samples: int) -> int:
    if not 0 <= operator.index(samples) <= MAX_SAMPLES:
        raise ValueError(f"a prediction takes 0 to {MAX_SAMPLES} samples, not {samples}")
    return int(samples)


def head_of(model: nn.Module, likelihood: Likelihood | None) -> Head:
    return Head.of(likelihood or (model.likelihood if isinstance(model, Ends) else "categorical"))


def _finite(outputs: Tensor) -> Tensor:
    """A logit of minus infinity rules its class out."""
    if outputs.isnan().any() or outputs.isposinf().any():
        raise ValueError("the model's outputs hold NaN or infinity; check its inputs")
    return outputs.clamp(min=torch.finfo(outputs.dtype).min)


def _of_batch(
    model: nn.Module, batch: Batch, head: Head, draw: RepeatedDraw | None, samples: int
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
        if not outputs.sum().isfinite():
            outputs = _finite(outputs)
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
    draw = RepeatedDraw(model, samples) if checked_samples(samples) else None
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
