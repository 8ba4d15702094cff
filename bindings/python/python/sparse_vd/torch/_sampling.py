"""Drawing functions from a model's posterior."""

import operator
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import _draws, _ops
from ._dropout import SharedMasks, drops_in_training
from ._layer import Layer
from ._models import key_of_layer, layers_of


def _gpus_of(model: nn.Module) -> set[int]:
    return {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}


def _seed(gpus: set[int], seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    for gpu in gpus:
        torch.cuda.default_generators[gpu].manual_seed(seed)


@contextmanager
def own_generator(model: nn.Module, seed: int | None) -> Iterator[None]:
    """Inside, the generators of the model's devices start from `seed`, or else as they stand.

    Afterwards they are as they were.
    """
    gpus = _gpus_of(model)
    with torch.random.fork_rng(gpus, device_type="cuda"):
        if seed is not None:
            _seed(gpus, seed)
        yield


class Draw:
    """One sample of all of a model's weights, which each position, token and call meets.

    LRT would give each of those a sample of its own.
    """

    def __init__(self, model: nn.Module, shares_masks: bool) -> None:
        self.layers = [layer for layer in layers_of(model) if layer._is_noisy]
        self.dropping = [module for module in model.modules() if drops_in_training(module)]
        if not (self.layers or self.dropping):
            raise ValueError(
                "the model has nothing to sample: no dropout, and no layer with noise; "
                "`convert` it and train on, or fit `laplace`"
            )
        self._shares_masks = shares_masks
        # Tied weights have one place, and so one sample.
        self._weight_places = {id(layer.theta): 2 * at for at, layer in enumerate(self.layers)}
        self._bias_places = {layer: 2 * at + 1 for at, layer in enumerate(self.layers)}
        self.key = 0

    def renew(self) -> None:
        """Takes the next sample from torch's generator."""
        self.key = int(torch.randint(2**62, (), device="cpu"))

    def key_of(self, layer: Layer, is_for_bias: bool = False) -> Tensor:
        place = self._bias_places[layer] if is_for_bias else self._weight_places[id(layer.theta)]
        key = key_of_layer(self.key, place)
        return torch.full((), key, dtype=torch.int64, device=layer.theta.device)

    def weight_of(self, layer: Layer) -> Tensor:
        return layer.oriented(layer.drawn_weight(self.key_of(layer)))

    def bias_of(self, layer: Layer) -> Tensor:
        """The sample of a noisy bias."""
        *_, bias, spread = _ops.present(*layer.kernel_slots())
        key = self.key_of(layer, is_for_bias=True)
        sample, _ = _draws.weight(bias[None], spread[None], key, None, layer._configs.bias_alone, 0)
        return sample[0]

    def run(self, layer: Layer, x: Tensor, channels_last: bool) -> Tensor | None:
        slots = layer.kernel_slots()
        weight, _, bias, bias_spread = slots
        if not layer._masks_inputs:
            weight = self.weight_of(layer)
        elif self._shares_masks:
            ones = x.new_ones(1, *x.shape[1:], dtype=torch.float32)
            x = x * _ops.input_factors(ones, slots, self.key_of(layer), layer._configs.usual).to(x)
        else:
            return None
        if bias_spread is not None:
            bias = self.bias_of(layer)
        config = layer._configs.plain_channels_last if channels_last else layer._configs.plain
        y: Tensor = _ops.layer(x, weight, None, bias, None, None, None, config, 0)[0]
        return y


@contextmanager
def modes_for(model: nn.Module, draw: Draw | None) -> Iterator[None]:
    """The model runs as in `eval()`, but for the draw's noise. Afterwards it is as it was."""
    modes = {module: module.training for module in model.modules()}
    earlier_draws = {layer: layer._posterior_draw for layer in layers_of(model)}
    dropping = [] if draw is None else draw.dropping
    # Code that has dropout may also keep statistics in training.
    buffers = [(module, dict(module._buffers)) for module in dropping]
    values = [(own, own.clone()) for module in dropping for own in module.buffers(recurse=False)]
    try:
        for module in modes:
            module.training = False
        for layer in earlier_draws:
            layer._posterior_draw = draw if layer._is_noisy else None
        for module in dropping:
            module.training = True
        # A fast path for inference would skip their children's dropout.
        for module in modes if dropping else ():
            if isinstance(module, nn.TransformerEncoderLayer):
                module.training = True
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        for layer, earlier in earlier_draws.items():
            layer._posterior_draw = earlier
        for module, table in buffers:
            module._buffers.update(table)
        for buffer, before in values:
            buffer.data.copy_(before)


class _OutermostCalls:
    """Hooks that start a draw whenever the model, or a part of it, is called from outside."""

    def __init__(self, model: nn.Module, draw: Draw, number: int | None) -> None:
        self._model = model
        self._draw = draw
        self._number = number
        self._depth = 0
        self._gpus = _gpus_of(model)
        self._places = {module: place for place, module in enumerate(draw.dropping)}
        self._calls: Counter[nn.Module] = Counter()
        self.during_a_call = ExitStack()

    def enter(self, module: nn.Module, _arguments: Any) -> None:
        self._depth += 1
        if self._depth == 1 and self._number is None:
            self._draw.renew()
        elif self._depth == 1 and self._places:
            self._calls.clear()
            self.during_a_call.enter_context(own_generator(self._model, seed=None))
            self.during_a_call.enter_context(SharedMasks())
        if self._number is not None and module in self._places:
            # Its masks then do not depend on what ran before it.
            place = self._calls[module] * len(self._places) + self._places[module]
            self._calls[module] += 1
            _seed(self._gpus, key_of_layer(self._draw.key, -1 - place))

    def leave(self, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0:
            self.during_a_call.close()


@contextmanager
def sampling(model: nn.Module, draw: int | None = None) -> Iterator[None]:
    """Inside, the model's noise is on, torch's dropout too, and all else is as in `eval()`.

    Each call of the model takes one fresh sample of the weights from torch's generator. A numbered
    `draw` is one function instead, whatever the batch and its order, and leaves the generator
    alone. Modes and buffers are put back afterwards.
    """
    number = None if draw is None else operator.index(draw) % 2**63
    sample = Draw(model, shares_masks=number is not None)
    if number is None:
        sample.renew()
    else:
        with own_generator(model, number):
            sample.renew()
    calls = _OutermostCalls(model, sample, number)
    with modes_for(model, sample), ExitStack() as hooks:
        hooks.callback(calls.during_a_call.close)
        for module in model.modules():
            if module._modules or isinstance(module, Layer) or module in sample.dropping:
                hooks.enter_context(module.register_forward_pre_hook(calls.enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(calls.leave, always_call=True))
        yield
