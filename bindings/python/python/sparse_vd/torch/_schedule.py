"""The KL's weight over a run, and training to a chosen sparsity."""

import functools
import math
import operator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sparse_vd import _native

from ._adam import Adam
from ._defaults import FINE_TUNING, LEAST_SPREAD, NO_PRUNING, THRESHOLD, THRESHOLDS_AT_ONCE
from ._layer import Layer
from ._models import distinct_layers, kl, layers_of, warn_of_bypassed_layers, weights
from ._steering import count_kept, prune_groups

# The share of a run for which a layer may train without its mask.
UNMASKED = 0.1


def _restart_spreads(layer: Layer) -> None:
    """They start in proportion to the layer's weights, whatever the scale of those."""
    mean_square = float(layer.theta.float().square().mean())
    if mean_square > 0:
        layer.log_sigma2.fill_(max(math.log(mean_square) + FINE_TUNING["spread"], LEAST_SPREAD))


def _is_untrained(layer: Layer) -> bool:
    return layer._starts_at_default and float(layer.log_sigma2.max()) == layer._initial_spread


class Schedule:
    """Takes a converted model to a `sparsity`, or to the `pattern` "2:4", in a number of steps.

    Add `penalty()` to each step's mean loss, and call `step()` after the optimiser's. With neither
    goal it only warms the KL up, as the trainer does.

    `examples` is the size of the whole data set. `beta` is the KL's full weight: 0.1 with a goal,
    and else 1. Given an `svd.Adam` as `optimizer`, it sets that one's `kl_weight`, which is faster,
    and the penalty is zero.
    """

    def __init__(
        self,
        model: nn.Module,
        steps: int,
        examples: int,
        *,
        sparsity: float | None = None,
        pattern: Literal["2:4"] | None = None,
        beta: float | None = None,
        optimizer: Adam | None = None,
    ) -> None:
        if min(operator.index(steps), operator.index(examples)) < 1:
            raise ValueError(f"`steps` and `examples` must be positive, not {steps} and {examples}")
        if pattern not in (None, "2:4"):
            raise ValueError(f'the only pattern is "2:4", not {pattern!r}')
        if pattern is not None and sparsity is not None:
            raise ValueError("give a sparsity or a pattern, not both")
        if beta is not None and not 0 <= beta < math.inf:
            raise ValueError(f"beta cannot be {beta}")
        if not (optimizer is None or isinstance(optimizer, Adam)):
            raise TypeError("only `svd.Adam` adds the KL itself; with any other, use `penalty()`")
        if not layers_of(model):
            raise ValueError("the model has no sparse_vd layer; `convert` swaps them in")
        self._model = model
        self._optimizer = optimizer
        self._goal: dict[str, Any] = {"steps": int(steps), "sparsity": sparsity, "pattern": pattern}
        self._examples = examples
        self._pruning = [layer for layer in distinct_layers(model) if layer._prunes]
        self._plan = None if sparsity is None and pattern is None else self._checked_plan()
        usual_beta = 1.0 if self._plan is None else FINE_TUNING["kl_weight"]
        self._full_beta = usual_beta if beta is None else beta
        self.steps_taken = 0
        self.threshold = THRESHOLD

        if self._plan is not None:
            self._start()
        if optimizer is not None:
            optimizer.find_layers()
        self._tell_optimizer()

    @torch.no_grad()
    def _start(self) -> None:
        """A layer from a checkpoint or an earlier run keeps its threshold and its spreads."""
        for layer in layers_of(self._model):
            if layer._prunes and layer._scheduled_threshold is None:
                layer.follow_schedule(THRESHOLD)
        for layer in filter(_is_untrained, self._pruning):
            _restart_spreads(layer)
            layer.keep_all_weights()

    def _checked_plan(self) -> _native.Schedule:
        total = sum(layer.theta.numel() for layer in self._pruning)
        plan = _native.Schedule(self._goal["sparsity"], self._goal["steps"], total)
        for name, theta, _, layer in weights(self._model):
            if layer._prunes:
                try:
                    plan.check_width(f"`{name}`", theta.shape[layer.input_dimension])
                except ValueError as error:
                    raise ValueError(f"{error}; leave it out with `convert`'s `skip`") from None
        # Weights that start as zeros, with no mask in training, do come back.
        masked = [layer for layer in self._pruning if layer.mask_in_training]
        with torch.no_grad():
            not_zero, *_ = count_kept(masked, [NO_PRUNING] * THRESHOLDS_AT_ONCE)
        plan.check_zeros(not_zero + total - sum(layer.theta.numel() for layer in masked))
        return plan

    @property
    def beta(self) -> float:
        """The KL's weight in the coming step."""
        if self._plan is None:
            return self._full_beta * _native.warm_up(self.steps_taken, self._goal["steps"])
        return self._full_beta * self._plan.kl_factor(self.steps_taken, self.threshold)

    @property
    def kl_weight(self) -> float:
        """Beta over the examples."""
        return self.beta / self._examples

    def penalty(self) -> Tensor:
        """What to add to a batch's mean loss: beta * KL / examples."""
        if self._optimizer is not None:
            return torch.zeros((), device=layers_of(self._model)[0].theta.device)
        return self.kl_weight * kl(self._model)

    @torch.compiler.disable
    @torch.no_grad()
    def step(self) -> None:
        """Counts a step, and prunes what is due. The last writes zeros into the pruned weights.

        It depends on the parameters alone, so the ranks of a distributed run agree.
        """
        self.steps_taken += 1
        plan = self._plan
        if plan is not None and plan.is_due(self.steps_taken):
            self._review(plan)
        if plan is not None and self.steps_taken == 1:
            warn_of_bypassed_layers(self._model)
        self._tell_optimizer()

    def _review(self, plan: _native.Schedule) -> None:
        for layer in self._pruning:
            # Its tiny first spreads would rank it above every other layer.
            if layer._started_from_zero and not layer.mask_in_training:
                _restart_spreads(layer)
        count = functools.partial(count_kept, self._pruning)
        self._set_threshold(plan.threshold(self.steps_taken, self.threshold, count))
        pruned = plan.pruned_of_each_group(self.steps_taken)
        for layer in self._pruning:
            if pruned:
                prune_groups(layer, pruned)
            elif self.steps_taken >= self._goal["steps"]:
                layer.zero_pruned_weights()

    def _set_threshold(self, threshold: float) -> None:
        for layer in layers_of(self._model):
            if layer._prunes:
                layer.follow_schedule(threshold)
                # One that started from zeros has learned by now, and must adapt to its mask.
                if (
                    not layer.mask_in_training
                    and self.steps_taken >= UNMASKED * self._goal["steps"]
                ):
                    layer.mask_in_training = True
        self.threshold = threshold

    def _tell_optimizer(self) -> None:
        for group in self._optimizer.param_groups if self._optimizer else ():
            group["kl_weight"] = self.kl_weight

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint, beside the model's and the optimiser's."""
        return self._goal | {"steps_taken": self.steps_taken, "threshold": self.threshold}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues a run that had the same steps and the same goal."""
        for name, own in self._goal.items():
            if state[name] != own:
                raise ValueError(f"that run had `{name}={state[name]!r}`, and this one {own!r}")
        self.steps_taken = operator.index(state["steps_taken"])
        if self._plan is not None:
            self._set_threshold(state["threshold"])
        self._tell_optimizer()
