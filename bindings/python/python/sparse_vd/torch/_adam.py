"""The fused optimiser."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_vd import _native

from . import _kl, _ops
from ._layer import LIVING_LAYERS, Layer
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
    group: Group


class _SideBySide:
    """Tensors in fours, as `_Moving` has them. Any that had to be copied is written back."""

    def __init__(self, tensors: list[Tensor], channels_last: bool) -> None:
        self._given = tensors
        self._working = [adjacent(tensor, channels_last) for tensor in tensors]

    def __enter__(self) -> list[_native.AdamTensor]:
        places = list(map(flat, self._working))
        return [_native.AdamTensor(*places[at : at + 4]) for at in range(0, len(places), 4)]

    def __exit__(self, *_: object) -> None:
        for original, copy in zip(self._given, self._working, strict=True):
            if copy is not original:
                original.copy_(copy)


def _refuse_other_rules(group: dict[str, Any]) -> None:
    """A group or a state may come from another optimiser."""
    decouples = group.get("decoupled_weight_decay") and group.get("weight_decay")
    others = ["amsgrad", "maximize", "momentum", "alpha", "momentum_decay"]
    if given := [name for name in others if group.get(name)] + ["AdamW's decay"] * bool(decouples):
        raise ValueError(f"sparse_vd's Adam has no {given[0]}; use a torch.optim optimiser")


class Adam(torch.optim.Optimizer):
    """`torch.optim.Adam` in one pass over each float32 tensor.

    It takes a model, parameters or groups of them. It can also add the KL's gradient itself, which
    is the fastest way to train: leave `kl(model)` out of the loss, and set `kl_weight` to beta over
    the size of the data set. Like `lr`, it is an entry of each parameter group.

    With a model or a `kl_weight`, `weight_decay` spares the layers that have a prior, and every
    spread.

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
            self._step()
        return loss

    def find_layers(self) -> None:
        """Looks for the layers that its parameters belong to, unless it knows them."""
        if self._layers:
            return
        own = {id(parameter) for group in self.param_groups for parameter in group["params"]}
        layers = [layer for layer in LIVING_LAYERS if layer._spreads and id(layer.theta) in own]
        # A layer that `convert` has replaced may live on, with the same weights but other spreads.
        layers.sort(key=lambda layer: id(getattr(layer, layer._spreads[0])) in own)
        self._layers = list({id(layer.theta): layer for layer in layers}.values())
        if not self._layers:
            raise ValueError("kl_weight needs the parameters of sparse_vd layers that have a prior")

    def _step(self) -> None:
        kl_weights = [group["kl_weight"] for group in self.param_groups]
        if any(isinstance(weight, Tensor) or weight for weight in kl_weights):
            self.find_layers()
        given = [
            (parameter, gradient, group)
            for group in self.param_groups
            for parameter in group["params"]
            if (gradient := parameter.grad) is not None
        ]
        for parameter, gradient, _ in given:
            if parameter.dtype is not torch.float32 or gradient.is_sparse:
                raise TypeError("sparse_vd's Adam needs float32 parameters and dense gradients")
        moving = [self._moving(*each) for each in given]

        # A replay may have a KL weight that its capture lacks, so layers always take that way.
        waiting = {id(each.parameter): each for each in moving}
        for layer in self._layers:
            slots = _ops.present(*layer.slots())
            self._step_layer(layer, [waiting.pop(id(slot), None) for slot in slots])
        for each in waiting.values():
            self._step_tensor(each, each.tensors)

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

    def _moving(self, parameter: Tensor, gradient: Tensor, group: Group) -> _Moving:
        state = self.state[parameter]
        if not state:
            self._start(parameter)
        tensors = [parameter, gradient, state["exp_avg"], state["exp_avg_sq"]]
        return _Moving(parameter, tensors, state, self._steps[parameter], group)

    def _step_layer(self, layer: Layer, slots: list[_Moving | None]) -> None:
        moving = [each for each in slots if each]
        if not moving:
            return
        first = moving[0]
        is_alike = all(each.group is first.group and each.steps == first.steps for each in moving)
        if len(moving) < len(slots) or not is_alike or "weight_centre" in layer._buffers:
            return self._step_apart(layer, slots)
        compiled = _ops.compiled(layer._configs.usual)
        tensors = list(map(layer.oriented, itertools.chain(*(each.tensors for each in moving))))
        side_by_side = _SideBySide(tensors, compiled.can_keep_order_of(tensors[0]))
        with side_by_side as described, place_of(first.parameter, tensors) as place:
            self._next_step(first).on_layer(place, compiled.native, described)

    def _step_apart(self, layer: Layer, slots: list[_Moving | None]) -> None:
        """One pass for the KL's gradients, and then one for each tensor, by its own settings."""
        compiled = _ops.compiled(layer._configs.usual)
        parameters = _ops.present(*layer.kernel_slots())
        one = parameters[0].new_ones(1)
        centres = _ops.present(*layer.centres())
        of_kl = _kl.kl_backward(one, parameters, centres, layer._configs.usual)
        for each, facts, kl_gradient in zip(slots, compiled.parameters, of_kl, strict=True):
            if each is None:
                continue
            value, gradient, *moments = map(layer.oriented, each.tensors)
            if facts.is_in_kl and value.is_cpu:
                weight = float(each.group["kl_weight"])
                gradient = torch.add(gradient, kl_gradient, alpha=weight, out=kl_gradient)
            elif facts.is_in_kl:
                weight = each.group.on(value.device)["kl_weight"]
                gradient = torch.addcmul(gradient, kl_gradient, weight, out=kl_gradient)
            decays = not (facts.is_in_kl or layer._prunes)
            ceiling = compiled.native.spread_ceiling if facts.is_spread else math.inf
            self._step_tensor(each, [value, gradient, *moments], decays, ceiling)

    def _step_tensor(
        self, moving: _Moving, tensors: list[Tensor], decays: bool = True, ceiling: float = math.inf
    ) -> None:
        if tensors[0].dim() == 2 and not tensors[0].is_contiguous():
            tensors = [tensor.t() for tensor in tensors]
        side_by_side = _SideBySide(tensors, has_channels_last(tensors[0]))
        with side_by_side as [described], place_of(moving.parameter, tensors) as place:
            self._next_step(moving).on_tensor(place, described, decays, ceiling)

    def _next_step(self, counted: _Moving) -> _native.AdamStep:
        group = counted.group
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
