"""The fused optimiser."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_vd import _native

from . import _ops
from ._layers import Layer
from ._memory import adjacent, flat, has_channels_last, place_of
from ._models import distinct_layers
from ._rates import Group, is_capturing


class _Moving(NamedTuple):
    """A parameter that has a gradient."""

    parameter: Tensor
    tensors: list[Tensor]
    """It, its gradient and its two moments."""
    state: dict[str, Any]
    steps: int


def _refuse_other_rules(group: dict[str, Any]) -> None:
    """A group or a state may come from another optimiser."""
    decouples = group.get("decoupled_weight_decay") and group.get("weight_decay")
    others = ["amsgrad", "maximize", "momentum", "alpha", "momentum_decay"]
    if given := [name for name in others if group.get(name)] + ["AdamW's decay"] * bool(decouples):
        raise ValueError(f"sparse_vd's Adam has no {given[0]}; use a torch.optim optimiser")


class Adam(torch.optim.Optimizer):
    """`torch.optim.Adam` in one pass over each float32 tensor.

    Given a model in place of its parameters, it can also add the KL's gradient itself, in the same
    pass. That is the fastest way to train: leave `kl(model)` out of the loss, and set `kl_weight`
    to beta over the size of the data set. Like `lr`, it is an entry of each parameter group.

    `weight_decay` then spares the layers that have a prior, and every spread.

    A CUDA graph can capture any step but the first. Each replay is the next step, with the current
    `lr` and `kl_weight`.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        kl_weight: float | Tensor = 0.0,
    ) -> None:
        if not all(0 <= value < float("inf") for value in (lr, weight_decay, kl_weight)):
            raise ValueError("lr, weight_decay and kl_weight must be finite, and not negative")
        if not (all(0 <= beta < 1 for beta in betas) and 1e-12 <= eps <= 1):
            raise ValueError("betas must lie in [0, 1), and eps in [1e-12, 1]")
        self._layers: list[Layer] = []
        # Each parameter's steps, not counting replays, which advance all alike.
        self._steps: dict[Tensor, int] = {}
        if isinstance(params, nn.Module):
            self._layers = [layer for layer in distinct_layers(params) if layer._spreads]
            params = params.parameters()
        super().__init__(
            params,
            {
                "lr": lr,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "kl_weight": kl_weight,
            },
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _refuse_other_rules(param_group)
        super().add_param_group(param_group)
        self.param_groups[-1] = Group(self.param_groups[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_layers": self._layers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:
            _refuse_other_rules(group)
        # What another optimiser's state lacks, such as `kl_weight`, stays as it is.
        earlier = self.__dict__.get("param_groups", state["param_groups"])
        groups = [Group(old | new) for old, new in zip(earlier, state["param_groups"], strict=True)]
        super().__setstate__(state | {"param_groups": groups, "_steps": {}})
        for parameter, counted in self.state.items():
            if counted:
                self._start_counting(parameter, int(counted["step"]))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The inherited one spends a small model's time on telling the profiler."""
        if not set_to_none or torch.compiler.is_compiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: Group) -> None:
        if not self._layers and (isinstance(group["kl_weight"], Tensor) or group["kl_weight"]):
            raise ValueError(
                "kl_weight needs the model itself, with sparse_vd layers, not its parameters"
            )
        given = [(parameter, parameter.grad) for parameter in group["params"]]
        given = [(parameter, gradient) for parameter, gradient in given if gradient is not None]
        for parameter, gradient in given:
            if parameter.dtype is not torch.float32 or gradient.is_sparse:
                raise TypeError("sparse_vd's Adam needs float32 parameters and dense gradients")
        moving = [self._moving(parameter, gradient) for parameter, gradient in given]

        # A replay may have a KL weight that its capture lacks, so layers always take that way.
        waiting = {id(each.parameter): each for each in moving}
        for layer in self._layers:
            slots = [tensor for tensor in layer.slots() if tensor is not None]
            own = [waiting.pop(id(slot), None) for slot in slots]
            self._step_layer(group, layer, slots, own)
        for each in waiting.values():
            self._launch(group, None, [each.tensors], each)

        torch.autograd.graph.increment_version([each.parameter for each in moving])
        counters = []
        for each in moving:
            self._steps[each.parameter] = each.steps + 1
            if each.parameter.is_cpu:
                each.state["step"] += 1
            else:
                counters.append(each.state["step"])
        if counters:
            torch._foreach_add_(counters, 1)

    def _moving(self, parameter: Tensor, gradient: Tensor) -> _Moving:
        state = self.state[parameter]
        if not state:
            self._start(parameter)
        tensors = [parameter, gradient, state["exp_avg"], state["exp_avg_sq"]]
        return _Moving(parameter, tensors, state, self._steps[parameter])

    def _step_layer(
        self, group: Group, layer: Layer, slots: list[Tensor], moving: list[_Moving | None]
    ) -> None:
        """One pass for the parameters of each step count. The others stand in as copies."""
        cohorts = {each.steps: each for each in moving if each}
        is_whole = len(cohorts) == 1 and all(moving)
        before = slots if is_whole or not cohorts else [tensor.clone() for tensor in slots]
        for steps, member in cohorts.items():
            tensors = [
                each.tensors
                if each and each.steps == steps
                else [value.clone(), *(torch.zeros_like(value) for _ in range(3))]
                for each, value in zip(moving, before, strict=True)
            ]
            self._launch(group, layer, tensors, member)

    def _launch(
        self, group: Group, layer: Layer | None, originals: list[list[Tensor]], counted: _Moving
    ) -> None:
        """Steps a layer, or a lone tensor, with the step count of `counted`."""
        first = originals[0][0]
        if layer is None:
            channels_last = has_channels_last(first)
        else:
            channels_last = _ops.compiled(layer._config).can_keep_order_of(first)
        given = list(itertools.chain(*originals))
        working = [adjacent(tensor, channels_last) for tensor in given]
        places = list(map(flat, working))
        described = [_native.AdamTensor(*places[at : at + 4]) for at in range(0, len(places), 4)]
        with place_of(counted.parameter, working) as place:
            step = self._next_step(group, counted)
            if layer is None:
                step.on_tensor(place, described[0])
            else:
                step.on_layer(place, _ops.compiled(layer._config).native, described)
        for original, copy in zip(given, working, strict=True):
            if copy is not original:
                original.copy_(copy)

    def _next_step(self, group: Group, counted: _Moving) -> _native.AdamStep:
        parameter = counted.parameter
        count = counted.state["step"]
        beta1, beta2 = group["betas"]
        rule = ((float(beta1), float(beta2)), group["eps"], group["weight_decay"])
        if parameter.is_cpu:
            return _native.AdamStep(
                *rule, int(count), float(group["lr"]), float(group["kl_weight"])
            )
        rates = group.on(parameter.device)
        return _native.AdamStep.live(
            *rule, count.data_ptr(), rates["lr"].data_ptr(), rates["kl_weight"].data_ptr()
        )

    def _start(self, parameter: Tensor) -> None:
        if is_capturing(parameter.device):
            raise RuntimeError(
                "every replay would clear Adam's moments; take one step before the capture"
            )
        self.state[parameter].update(
            exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
        )
        self._start_counting(parameter, 0)

    def _start_counting(self, parameter: Tensor, steps: int) -> None:
        """A GPU counts in its own memory."""
        self._steps[parameter] = steps
        self.state[parameter]["step"] = steps if parameter.is_cpu else parameter.new_full((), steps)
