"""The layers."""

import json
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _defaults, _ops
from ._defaults import LEAST_SPREAD, NO_PRUNING
from ._dispatch import is_traced
from ._memory import has_channels_last, has_memory
from ._methods import Estimator, Method, MethodName, method_named
from ._rates import is_capturing

# Where `log_sigma2` starts if all weights are zero, so that their first small steps are kept.
ZERO_START_SPREAD = -20.0

_HALF_TYPES = (torch.bfloat16, torch.float16)

Pair = int | tuple[int, int]


class Options(TypedDict, total=False):
    """What a layer takes beyond the arguments of its `torch.nn` namesake."""

    method: Method | MethodName
    """Sparse VD by default."""
    estimator: Estimator
    """How the weights' noise is sampled; "lrt" by default."""
    threshold: float | None
    """The log alpha from which Sparse VD prunes a weight: 3 by default, or None for no pruning."""
    mask_in_training: bool
    """Whether samples leave pruned weights out of their mean too, as they do by default."""
    initial_spread: float
    """Where `log_sigma2`, `rho` or `log_alpha` starts: by default -10, -5 and -2."""


class FixedNoise(NamedTuple):
    """What `set_noise` has given a layer."""

    key: Tensor
    """The compiler would take an int for a constant."""
    row_offset: int


def _can_look_at(x: Tensor) -> bool:
    """Whether Python may branch on a tensor's values now."""
    return not (torch.compiler.is_compiling() or is_traced() or is_capturing(x.device))


class Layer(nn.Module):
    """What `Linear` and `Conv2d` share. `train()` samples, and `eval()` gives the masked mean.

    `threshold`, `mask_in_training` and `estimator` can be assigned at any time.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    method: Method
    estimator: Estimator
    threshold: float | None
    mask_in_training: bool
    noise: FixedNoise | None = None
    _key: Tensor | None = None
    _spreads: tuple[str, ...] = ()
    _was_called = False
    _may_start_from_zero = True

    def _shape_entry(self) -> dict[str, Any]:
        raise NotImplementedError

    def _add_noise(self, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__:
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        method = options.get("method", _defaults.METHOD)
        self.method = method_named(method) if isinstance(method, str) else method
        self.estimator = options.get("estimator", _defaults.ESTIMATOR)
        self.threshold = options.get("threshold", _defaults.THRESHOLD)
        self.mask_in_training = options.get("mask_in_training", _defaults.MASK_IN_TRAINING)
        self._configure()
        native = _ops.compiled(self._config).native
        self._is_noisy = native.is_noisy
        self._prunes = native.prunes
        self._initial_spread = options.get("initial_spread", native.initial_spread)
        for facts in native.parameters:
            if facts.is_spread:
                values = self.weight.new_full(
                    facts.dimensions, self._initial_spread, dtype=torch.float32
                )
                self.register_parameter(facts.name, nn.Parameter(values, self.weight.requires_grad))
                self._spreads += (facts.name,)

    def entry(self) -> dict[str, Any]:
        """The layer as a model file has it, but for the size of an image."""
        threshold = NO_PRUNING if self.threshold is None else min(self.threshold, NO_PRUNING)
        # Even that threshold would mask a zero, and so keep its gradient from it.
        in_training = self.mask_in_training and self.threshold is not None
        return self._shape_entry() | {
            "bias": self.bias is not None,
            "method": self.method.entry(),
            "pruning": {"threshold": float(threshold), "in_training": bool(in_training)},
        }

    def _configure(self) -> None:
        entry = self.entry() | {"estimator": self.estimator}
        config = json.dumps(entry)
        native = _ops.compiled(config).native
        self._config = config
        channels_last = json.dumps(entry | {"channels_last": True})
        self._config_for_channels_last = {
            is_sampled: channels_last if native.suits_channels_last(is_sampled) else config
            for is_sampled in (False, True)
        }

    def __setattr__(self, name: str, value: Any) -> None:
        watched = name in ("estimator", "threshold", "mask_in_training", "bias")
        if "_config" not in self.__dict__ or not (watched or name == "method"):
            return super().__setattr__(name, value)
        if not watched:
            raise AttributeError("a layer keeps its method; `convert` makes one with another")
        before = getattr(self, name)
        super().__setattr__(name, value)
        try:
            self._configure()
        except (TypeError, ValueError):
            super().__setattr__(name, before)
            raise

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc,unused-ignore]
        for name in self._spreads:
            nn.init.constant_(getattr(self, name), self._initial_spread)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Spreads stay in float32. In half precision, their steps would round to nothing."""
        spreads = [self._parameters.get(name) for name in self._spreads]
        kept = {
            id(tensor)
            for spread in spreads
            if spread is not None
            for tensor in (spread, spread.grad)
        }

        def keeping_spreads(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_narrowed = id(tensor) in kept and changed.dtype in _HALF_TYPES
            return tensor.to(changed.device) if is_narrowed else changed

        return super()._apply(keeping_spreads, recurse)

    @torch.no_grad()
    def keep_all_weights(self) -> None:
        """Lowers the spread of each weight that the mask would take, until it gets through."""
        if self._prunes and self.threshold is not None:
            highest = 2 * self.weight.float().abs().log() + (self.threshold - 1)
            lowered = torch.minimum(self.log_sigma2, highest.clamp(min=LEAST_SPREAD))
            # A zero stays pruned, and loses nothing by it.
            self.log_sigma2.copy_(lowered.where(self.weight != 0, self.log_sigma2))

    @torch.no_grad()
    def allow_a_zero_start(self) -> None:
        """Weights that are all zero are all masked, and would never get a gradient."""
        if not self._prunes:
            return
        spread = self._parameters.get(self._spreads[0])
        if type(spread) is not nn.Parameter or not (has_memory(spread) and has_memory(self.weight)):
            return
        if not self.weight.any() and (spread == self._initial_spread).all():
            self.mask_in_training = False
            spread.clamp_(max=ZERO_START_SPREAD)

    def train(self, mode: bool = True) -> Self:
        if mode and self._may_start_from_zero:
            self.allow_a_zero_start()
        return super().train(mode)

    def fix_noise(self, key: int | None, row_offset: int) -> None:
        """This layer's part of `set_noise`."""
        if key is None:
            self.noise = None
            return
        # A captured graph goes on reading this tensor, so it stays, and changes in place.
        with torch.inference_mode(False):
            if self._key is None or self._key.device != self.weight.device:
                self._key = torch.empty((), dtype=torch.int64, device=self.weight.device)
            self.noise = FixedNoise(self._key.fill_(key), row_offset)

    def slots(self) -> list[Tensor | None]:
        """The weights, their spread, the bias and its spread, as far as the layer has them."""
        # `getattr` is slow, but finds what a parametrisation or a wrapper has put in their place.
        own = self._parameters
        spread, bias_spread, *_ = *self._spreads, None, None
        return [
            None if name is None else own[name] if name in own else getattr(self, name)
            for name in ("weight", spread, "bias", bias_spread)
        ]

    def _float_slots(self) -> list[Tensor | None]:
        slots = self.slots()
        for index, slot in enumerate(slots):
            if slot is not None and slot.dtype is not torch.float32:
                if slot.dtype is torch.float64 and index == 0:
                    raise TypeError("sparse_vd has no float64 kernels; use float32")
                slots[index] = slot.float()
        return slots

    def kl(self) -> Tensor:
        """The KL divergence from the prior, summed over the layer."""
        if not self._spreads:
            return self.weight.new_zeros((), dtype=torch.float32)
        return _ops.kl(*self._float_slots(), self._config)[0].float()

    def kept(self) -> int:
        """The number of weights that are not pruned."""
        if not self._prunes:
            return self.weight.numel()
        with torch.no_grad():
            return int(_ops.kl(*self._float_slots(), self._config)[1])

    @torch.no_grad()
    def masked_weight(self) -> Tensor:
        """A float32 copy of the weights that `eval()` multiplies by."""
        return _ops.masked_weight(self._float_slots(), self._config)

    def _check_the_start(self) -> None:
        """Runs before the first step, when the user has had every chance to set the parameters."""
        for name in self._spreads:
            spread = self._parameters.get(name)
            if (
                type(spread) is nn.Parameter
                and spread.requires_grad
                and spread.dtype in _HALF_TYPES
            ):
                raise TypeError(f"`{name}` cannot train in {spread.dtype}; keep it in float32")
        self.allow_a_zero_start()
        self._may_start_from_zero = False

    def _run(self, x: Tensor, rows_each: int, channels_last: bool = False) -> Tensor:
        """`x` is a batch of vectors or of images, with `rows_each` of them for each example."""
        kind = "cpu" if x.is_cpu else x.device.type
        dtype = x.dtype
        if kind not in ("cpu", "cuda"):
            raise NotImplementedError(f"sparse_vd runs on the CPU and on CUDA, not on {kind}")
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"sparse_vd computes in float32, bfloat16 and float16, not {dtype}")
        if torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
        if not self._was_called:
            self._was_called = True
        if self.training and self._may_start_from_zero and _can_look_at(x):
            self._check_the_start()
        key = None
        row_offset = _ops.ROWS_OF_THE_RANK
        if self.training and self.noise is not None:
            # The backward pass needs this key, whatever `set_noise` does before then.
            key = self.noise.key.to(x.device, copy=True)
            row_offset = self.noise.row_offset * rows_each
        elif self.training and self._is_noisy:
            key = torch.randint(2**62, (), device=x.device)
        computed_in = torch.float32 if kind == "cpu" else dtype
        if x.dtype is not computed_in:
            x = x.to(computed_in)
        config = self._config_for_channels_last[key is not None] if channels_last else self._config
        y, _saved = _ops.layer(x, *self._float_slots(), key, config, row_offset)
        return y if dtype is computed_in else y.to(dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, method={self.method}"


class Linear(Layer, nn.Linear):
    """`torch.nn.Linear` with noise. Under Sparse VD it has `weight`, `log_sigma2` and `bias`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._add_noise(options)

    def _shape_entry(self) -> dict[str, Any]:
        return {
            "type": "linear",
            "inputs": int(self.in_features),
            "outputs": int(self.out_features),
        }

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise ValueError(
                f"the input is {list(input.shape)}, but the layer takes {self.in_features} features"
            )
        if input.dim() == 2:
            return self._run(input, 1)
        y = self._run(input.reshape(-1, self.in_features), math.prod(input.shape[1:-1]))
        return y.view(*input.shape[:-1], self.out_features)


class Conv2d(Layer, nn.Conv2d):
    """`torch.nn.Conv2d` with noise."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{groups} groups must divide both the {in_channels} input channels "
                f"and the {out_channels} output channels"
            )
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )
        self._add_noise(options)

    def pads_first(self) -> bool:
        """Whether its padding is more than the kernels do: not zeros, or not symmetric."""
        left, right, top, bottom = self._reversed_padding_repeated_twice
        return self.padding_mode != "zeros" or left != right or top != bottom

    def _shape_entry(self) -> dict[str, Any]:
        left, _, top, _ = (0,) * 4 if self.pads_first() else self._reversed_padding_repeated_twice
        return {
            "type": "conv2d",
            "input": [int(self.in_channels)],
            "out_channels": int(self.out_channels),
            "groups": int(self.groups),
            "padding": [int(top), int(left)],
        } | {
            name: list(map(int, getattr(self, name)))
            for name in ("kernel_size", "stride", "dilation")
        }

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() not in (3, 4) or input.shape[-3] != self.in_channels:
            raise ValueError(
                f"the input is {list(input.shape)}, "
                f"but the layer takes images of {self.in_channels} channels"
            )
        if self.pads_first():
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input = functional.pad(input, self._reversed_padding_repeated_twice, mode)
        if input.dim() == 3:
            return self._run(input[None], 1)[0]
        if has_channels_last(input) or has_channels_last(self.weight):
            y = self._run(input, 1, channels_last=True)
            return y.contiguous(memory_format=torch.channels_last)
        return self._run(input, 1)
