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


class Adam(torch.optim.Optimizer):
    """`torch.optim.Adam` in one pass over each float32 tensor.

    Given a model in place of its parameters, it can also add the KL's gradient itself, in the same
    pass. That is the fastest way to train: leave `kl(model)` out of the loss, and set `kl_weight`
    to beta over the size of the data set. Like `lr`, it is an entry of each parameter group.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        kl_weight: float = 0.0,
    ) -> None:
        if not all(0 <= value < float("inf") for value in (lr, weight_decay, kl_weight)):
            raise ValueError("lr, weight_decay and kl_weight must be finite, and not negative")
        if not (all(0 <= beta < 1 for beta in betas) and 1e-12 <= eps <= 1):
            raise ValueError("betas must lie in [0, 1), and eps in [1e-12, 1]")
        self._layers: list[Layer] = []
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

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_layers": self._layers}

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        waiting = dict.fromkeys(own for own in group["params"] if own.grad is not None)
        if group.get("kl_weight") and not self._layers:
            raise ValueError(
                "kl_weight needs the model itself, with sparse_vd layers, not its parameters"
            )
        for own in waiting:
            if own.dtype != torch.float32 or own.grad.is_sparse:
                raise TypeError("sparse_vd's Adam needs float32 parameters and dense gradients")
            if own.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "sparse_vd's Adam counts its steps on the host, so no graph can capture it"
                )
        for layer in self._layers if group.get("kl_weight") else ():
            slots = [own for own in layer.slots() if own is not None]
            if any(own in waiting for own in slots):
                self._step(slots, group, layer, [own in waiting for own in slots])
                for own in slots:
                    waiting.pop(own, None)
        for own in waiting:
            self._step([own], group, None, [True])

    def _step(
        self,
        parameters: list[Tensor],
        group: dict[str, Any],
        layer: Layer | None,
        moving: list[bool],
    ) -> None:
        # The part of a layer that is frozen takes its step on a copy.
        originals = [
            self._tensors(own)
            if moves
            else [own.clone(), *(torch.zeros_like(own) for _ in range(3))]
            for own, moves in zip(parameters, moving, strict=True)
        ]
        working = [list(map(adjacent, tensors)) for tensors in originals]
        states = [self.state[own] for own, moves in zip(parameters, moving, strict=True) if moves]
        betas = (float(group["betas"][0]), float(group["betas"][1]))
        settings = (
            float(group["lr"]),
            betas,
            group["eps"],
            group["weight_decay"],
            int(states[0]["step"]),
        )
        addresses = [list(map(flat, tensors)) for tensors in working]
        with place_of(parameters[0], (own for tensors in working for own in tensors)) as place:
            if layer is None:
                _native.adam(place, addresses[0], settings)
            else:
                _ops.compiled(layer._config, ()).native.adam(
                    place, addresses, settings, group["kl_weight"]
                )
        for tensors, copies in zip(originals, working, strict=True):
            for original, copy in zip(tensors, copies, strict=True):
                if copy is not original:
                    original.copy_(copy)
        torch.autograd.graph.increment_version(parameters)
        for state in states:
            state["step"] += 1

    def _tensors(self, parameter: Any) -> list[Tensor]:
        """A parameter, its gradient and its moments."""
        state = self.state[parameter]
        if not state:
            state.update(
                step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
            )
        return [parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]]
