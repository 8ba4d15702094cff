"""Many draws in a row from weights that do not change, for less than each would cost alone."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._draws import Normal
from ._layer import Layer
from ._memory import has_channels_last
from ._ops import present
from ._sampling import Draw

# A small model's samples are drawn several at a time, up to this many values.
VALUES_AT_ONCE = 1 << 20


class _Stock:
    """Samples of one tensor, drawn ahead."""

    def __init__(self, normal: Normal, like: Tensor) -> None:
        """Each sample has the shape of `like`, and lies in memory as that does."""
        self._shape = like.shape
        self._channels_last = has_channels_last(like)
        if self._channels_last:
            turned = (each.view(like.shape).permute(0, 2, 3, 1) for each in normal)
            normal = Normal(*(each.reshape(len(like), -1) for each in turned))
        self.normal = normal
        self.round = -1
        self.samples: tuple[Tensor, ...] = ()

    def refill(self, key: Tensor, count: int) -> None:
        drawn = self.normal.samples(key, count)
        if self._channels_last:
            outputs, channels, *window = self._shape
            self.samples = drawn.view(count, outputs, *window, channels).movedim(-1, 2).unbind()
        else:
            self.samples = drawn.view(count, *self._shape).unbind()


class _FirstCall(NamedTuple):
    layer: Layer
    x: Tensor


class RepeatedDraw(Draw):
    """Draws for one batch after another.

    The first noisy layer gets the same input in every sample. If that is one row an example, and
    its weights meet nothing else, its outputs are exactly normal, and their moments serve them all.
    """

    def __init__(self, model: nn.Module, samples: int) -> None:
        super().__init__(model, shares_masks=False)
        weights = sum(layer.theta.numel() for layer in self.layers)
        self._at_once = max(min(VALUES_AT_ONCE // max(weights, 1), samples), 1)
        self._stocks: dict[tuple[int, int], _Stock] = {}
        self._samples_taken = 0

    def start_batch(self, examples: int) -> None:
        self._examples = examples
        self._uses: Counter[int] = Counter()
        self._is_first_sample = True
        self._first: _FirstCall | None = None
        self._moments: Normal | None = None

    def end_sample(self) -> None:
        first = self._first
        if self._is_first_sample and first and self._uses[id(first.layer.theta)] == 1:
            self._moments = self._output_moments(first)
        self._is_first_sample = False
        self._samples_taken += 1

    def _stock(self, layer: Layer, is_for_bias: bool) -> _Stock:
        """Tied weights share theirs."""
        name = (id(layer), 1) if is_for_bias else (id(layer.theta), 0)
        if name not in self._stocks:
            slots = present(*layer.kernel_slots())
            if is_for_bias:
                *_, like, spread = slots
                posterior = (like[None], spread[None], layer._configs.bias_alone)
            else:
                like, *_ = slots
                posterior = (*layer.weight_matrices(), layer._configs.weights_alone)
            self._stocks[name] = _Stock(Normal.of_weights(*posterior, is_sampled=True), like)
        return self._stocks[name]

    def _from_stock(self, layer: Layer, is_for_bias: bool) -> Tensor:
        stock = self._stock(layer, is_for_bias)
        current_round, place = divmod(self._samples_taken, self._at_once)
        if stock.round != current_round:
            stock.refill(self.key_of(layer, is_for_bias), self._at_once)
            stock.round = current_round
        return stock.samples[place]

    def weight_of(self, layer: Layer) -> Tensor:
        self._uses[id(layer.theta)] += 1
        return self._from_stock(layer, is_for_bias=False)

    def bias_of(self, layer: Layer) -> Tensor:
        return self._from_stock(layer, is_for_bias=True)

    def _output_moments(self, call: _FirstCall) -> Normal:
        layer, x = call
        weights = self._stock(layer, is_for_bias=False).normal
        *_, bias, bias_spread = layer.kernel_slots()
        if bias_spread is not None:
            return Normal.of_outputs(x, weights, self._stock(layer, is_for_bias=True).normal)
        zeros = x.new_zeros(1, len(weights.mean))
        return Normal.of_outputs(x, weights, Normal(zeros if bias is None else zeros + bias, zeros))

    def run(self, layer: Layer, x: Tensor, channels_last: bool) -> Tensor | None:
        has_a_row_each = x.dim() == 2 and len(x) == self._examples and x.dtype is torch.float32
        if self._is_first_sample and not self._uses and has_a_row_each and not layer._masks_inputs:
            self._first = _FirstCall(layer, x.clone())
        elif self._moments is not None and self._first is not None and layer is self._first.layer:
            if has_a_row_each and torch.equal(x, self._first.x):
                return self._moments.samples(self.key_of(layer))
            self._moments = None
        return super().run(layer, x, channels_last)
