"""The fused optimiser."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sparse_vd import _native

from . import _ops
from ._layers import Layer
from ._memory import adjacent, flat, place_of
from ._models import distinct_layers
from ._rates import Group, is_capturing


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

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: Group) -> None:
        moving = [tensor for tensor in group["params"] if tensor.grad is not None]
        if not self._layers and (isinstance(group["kl_weight"], Tensor) or group["kl_weight"]):
            raise ValueError(
                "kl_weight needs the model itself, with sparse_vd layers, not its parameters"
            )
        if any(tensor.dtype != torch.float32 or tensor.grad.is_sparse for tensor in moving):
            raise TypeError("sparse_vd's Adam needs float32 parameters and dense gradients")
        for tensor in moving:
            if not self.state[tensor]:
                self._start(tensor)

        # A replay may have a KL weight that its capture lacks, so layers always take that way.
        waiting = dict.fromkeys(moving)
        for layer in self._layers:
            slots = [tensor for tensor in layer.slots() if tensor is not None]
            if moving_slots := [tensor for tensor in slots if tensor in waiting]:
                self._step_layer(group, layer, slots, moving_slots)
            for tensor in moving_slots:
                del waiting[tensor]
        for tensor in waiting:
            self._launch(group, None, [self._tensors(tensor)], tensor)

        torch.autograd.graph.increment_version(moving)
        for tensor in moving:
            self._steps[tensor] += 1
            if tensor.is_cpu:
                self.state[tensor]["step"] += 1
        if counters := [self.state[tensor]["step"] for tensor in moving if not tensor.is_cpu]:
            torch._foreach_add_(counters, 1)

    def _step_layer(
        self, group: Group, layer: Layer, slots: list[Tensor], moving: list[Tensor]
    ) -> None:
        """One pass for the parameters of each step count. The others stand in as copies."""
        cohorts: dict[int, list[Tensor]] = {}
        for tensor in moving:
            cohorts.setdefault(self._steps[tensor], []).append(tensor)
        is_whole = len(cohorts) == 1 and len(moving) == len(slots)
        before = slots if is_whole else [tensor.clone() for tensor in slots]
        for cohort in cohorts.values():
            members = set(cohort)
            tensors = [
                self._tensors(tensor)
                if tensor in members
                else [value.clone(), *(torch.zeros_like(tensor) for _ in range(3))]
                for tensor, value in zip(slots, before, strict=True)
            ]
            self._launch(group, layer, tensors, cohort[0])

    def _launch(
        self, group: Group, layer: Layer | None, originals: list[list[Tensor]], counted: Tensor
    ) -> None:
        """Steps a layer, or a lone tensor, with the step count of `counted`."""
        working = [list(map(adjacent, tensors)) for tensors in originals]
        described = [_native.AdamTensor(*map(flat, tensors)) for tensors in working]
        with place_of(counted, (tensor for tensors in working for tensor in tensors)) as place:
            step = self._next_step(group, counted)
            if layer is None:
                step.on_tensor(place, described[0])
            else:
                step.on_layer(place, _ops.compiled(layer._config).native, described)
        for tensors, copies in zip(originals, working, strict=True):
            for original, copy in zip(tensors, copies, strict=True):
                if copy is not original:
                    original.copy_(copy)

    def _next_step(self, group: Group, parameter: Tensor) -> _native.AdamStep:
        count = self.state[parameter]["step"]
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

    def _tensors(self, parameter: Any) -> list[Tensor]:
        """A parameter, its gradient and its moments."""
        state = self.state[parameter]
        return [parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]]
