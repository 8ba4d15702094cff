"""What every module with noisy weights shares: its settings, its parameters and its passes."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypedDict

import torch
from torch import Tensor, nn

from . import _defaults, _draws, _kl, _ops
from ._configs import Configs
from ._defaults import LEAST_SPREAD, NO_PRUNING
from ._dispatch import is_traced
from ._memory import HALF_TYPES, has_memory
from ._methods import Estimator, Method, MethodName, method_named
from ._rates import is_capturing

# Where `log_sigma2` starts if all weights are zero, so that their first small steps are kept.
ZERO_START_SPREAD = -20.0


# The buffers of a prior that is centred on trained values.
CENTRES = ("weight_centre", "bias_centre")

# An optimiser that is given only parameters finds their layers here.
LIVING_LAYERS: "weakref.WeakSet[Layer]" = weakref.WeakSet()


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


class PosteriorDraw(Protocol):
    """What runs a layer inside `sampling`."""

    def key_of(self, layer: "Layer") -> Tensor: ...

    def weight_of(self, layer: "Layer") -> Tensor:
        """The sample of its noisy weights, as the kernels take them."""

    def run(self, layer: "Layer", x: Tensor, channels_last: bool) -> Tensor | None:
        """None leaves it to the layer's own pass."""


def _can_look_at(x: Tensor) -> bool:
    """Whether Python may branch on a tensor's values now."""
    return not (torch.compiler.is_compiling() or is_traced() or is_capturing(x.device))


class Layer(nn.Module):
    """What all modules with noise share. `train()` samples, and `eval()` gives the masked mean.

    `threshold`, `mask_in_training` and `estimator` can be assigned at any time.
    """

    # The dimension of the weights that runs over the inputs.
    input_dimension = 1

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
    _starts_at_default = True
    _started_from_zero = False
    # Once a schedule sets the threshold, a copy that compiled graphs read.
    _scheduled_threshold: Tensor | None = None
    _threshold_version: int | None = None
    _posterior_draw: PosteriorDraw | None = None

    # What it has beyond its plain namesake, apart from its spreads and its centres.
    OWN_ATTRIBUTES = (
        *("method", "estimator", "threshold", "mask_in_training", "noise", "_key", "_spreads"),
        *("_was_called", "_may_start_from_zero", "_starts_at_default", "_initial_spread"),
        *("_scheduled_threshold", "_threshold_version", "_steady_configs"),
        *("_configs", "_posterior_draw"),
        *("_is_noisy", "_masks_inputs", "_prunes", "_plain_class", "_started_from_zero"),
    )

    def _shape_entry(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def theta(self) -> nn.Parameter:
        """The weights' means. It is `weight`, unless a parent reads that and so gets noise."""
        own = self._parameters.get("weight")
        return self.weight if own is None else own

    def oriented(self, tensor: Tensor) -> Tensor:
        """A parameter or its like as the kernels take it, or back again."""
        return tensor

    def _add_noise(self, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__:
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        method = options.get("method", _defaults.METHOD)
        self.method = method_named(method) if isinstance(method, str) else method
        self.estimator = options.get("estimator", _defaults.ESTIMATOR)
        self.threshold = options.get("threshold", _defaults.THRESHOLD)
        self.mask_in_training = options.get("mask_in_training", _defaults.MASK_IN_TRAINING)
        self._configure()
        native = _ops.compiled(self._configs.usual).native
        self._initial_spread = options.get("initial_spread", native.initial_spread)
        self._starts_at_default = "initial_spread" not in options
        self._spreads = tuple(facts.name for facts in native.parameters if facts.is_spread)
        self.start_spreads()
        LIVING_LAYERS.add(self)

    def start_spreads(self) -> None:
        """Makes them anew, beside the weights. One for each weight lies in memory as those do."""
        theta = self.theta
        means, *others = _ops.compiled(self._configs.usual).parameters
        for facts in others:
            if facts.is_spread:
                if facts.dimensions == means.dimensions:
                    values = torch.empty_like(theta, dtype=torch.float32)
                else:
                    values = theta.new_empty(facts.dimensions, dtype=torch.float32)
                spread = nn.Parameter(values.fill_(self._initial_spread), theta.requires_grad)
                self.register_parameter(facts.name, spread)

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
        entry: dict[str, Any] = self.entry() | {"estimator": self.estimator}
        self._configs = Configs.of(entry)
        native = _ops.compiled(self._configs.usual).native
        self._is_noisy = native.is_noisy
        self._masks_inputs = native.masks_inputs
        self._prunes = native.prunes
        if self._scheduled_threshold is not None:
            self._scheduled_threshold.fill_(entry["pruning"]["threshold"])
            self._threshold_version = self._scheduled_threshold._version
            entry["pruning"]["threshold"] = _defaults.THRESHOLD
            self._steady_configs = Configs.of(entry)

    def _configs_now(self) -> tuple[Configs, Tensor | None]:
        """With the threshold as a tensor, if each new one would compile the graph again."""
        scheduled = self._scheduled_threshold
        if scheduled is not None and torch.compiler.is_compiling():
            return self._steady_configs, scheduled
        # Code such as a moving average's writes straight into the tensors of `state_dict`.
        if scheduled is not None and scheduled._version != self._threshold_version:
            self.threshold = float(scheduled)
        return self._configs, None

    def follow_schedule(self, threshold: float) -> None:
        """Sets the threshold, which from now on is part of `state_dict`."""
        if self._scheduled_threshold is None:
            with torch.inference_mode(False):
                self._scheduled_threshold = torch.zeros((), dtype=torch.float32, device="cpu")
        elif threshold == self.threshold:
            return
        self.threshold = threshold

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._scheduled_threshold is not None:
            destination[prefix + "threshold"] = self._scheduled_threshold

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if prefix + "threshold" in state:
            self.follow_schedule(float(state.pop(prefix + "threshold")))
        super()._load_from_state_dict(state, prefix, *others)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_posterior_draw": None, "_threshold_version": None})
        LIVING_LAYERS.add(self)
        if "_configs" not in state:
            self._configure()

    def __setattr__(self, name: str, value: Any) -> None:
        watched = name in ("estimator", "threshold", "mask_in_training", "bias")
        if "_configs" not in self.__dict__ or not (watched or name == "method"):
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
        """Spreads and centres stay in float32. In half precision, steps would round to nothing."""
        spreads = _ops.present(*map(self._parameters.get, self._spreads))
        gradients = [spread.grad for spread in spreads]
        kept = set(map(id, [*spreads, *gradients, *map(self._buffers.get, CENTRES)]))

        def keeping_spreads(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_narrowed = id(tensor) in kept and changed.dtype in HALF_TYPES
            return tensor.to(changed.device) if is_narrowed else changed

        return super()._apply(keeping_spreads, recurse)

    @torch.no_grad()
    def keep_all_weights(self) -> None:
        """Lowers the spread of each weight that the mask would take, until it gets through."""
        if self._prunes and self.threshold is not None:
            highest = 2 * self.theta.float().abs().log() + (self.threshold - 1)
            lowered = torch.minimum(self.log_sigma2, highest.clamp(min=LEAST_SPREAD))
            # A zero stays pruned, and loses nothing by it.
            self.log_sigma2.copy_(lowered.where(self.theta != 0, self.log_sigma2))

    @torch.no_grad()
    def allow_a_zero_start(self) -> None:
        """Weights that are all zero are all masked, and would never get a gradient."""
        if not self._prunes:
            return
        spread = self._parameters.get(self._spreads[0])
        if type(spread) is not nn.Parameter or not (has_memory(spread) and has_memory(self.theta)):
            return
        if not self.theta.any() and (spread == self._initial_spread).all():
            self.mask_in_training = False
            self._started_from_zero = True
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
            if self._key is None or self._key.device != self.theta.device:
                self._key = torch.empty((), dtype=torch.int64, device=self.theta.device)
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

    def centres(self) -> list[Tensor | None]:
        """The prior's means for the weights and for the bias, where they are not zero."""
        centres = map(self._buffers.get, CENTRES)
        return [None if centre is None else self.oriented(centre) for centre in centres]

    def kernel_slots(self) -> list[Tensor | None]:
        """The slots in float32."""
        slots = self.slots()
        for index, slot in enumerate(slots):
            if slot is not None and slot.dtype is not torch.float32:
                if slot.dtype is torch.float64 and index == 0:
                    raise TypeError("sparse_vd has no float64 kernels; use float32")
                slots[index] = slot.float()
        return slots

    def _kl_and_kept(self) -> Tensor:
        configs, _ = self._configs_now()
        totals: Tensor = _kl.kl(*self.kernel_slots(), *self.centres(), configs.usual)
        return totals

    def kl(self) -> Tensor:
        """The KL divergence from the prior, summed over the layer."""
        if not self._spreads:
            return self.theta.new_zeros((), dtype=torch.float32)
        return self._kl_and_kept()[0].float()

    @torch.no_grad()
    def kept(self) -> int:
        """The number of weights that are not pruned."""
        return int(self._kl_and_kept()[1]) if self._prunes else self.theta.numel()

    @torch.no_grad()
    def masked_weight(self) -> Tensor:
        """A float32 copy of the weights that `eval()` multiplies by."""
        masked = self.drawn_weight(key=None)
        return masked if self._prunes else masked.clone()

    @torch.no_grad()
    def zero_pruned_weights(self) -> None:
        """Writes the mask into the weights, for good."""
        if self._prunes:
            self.theta.copy_(self.masked_weight())

    def weight_matrices(self) -> tuple[Tensor, Tensor]:
        """Noisy weights' means and spreads, with a row for each output."""
        theta, spread, *_ = _ops.present(*self.kernel_slots())
        matrix = theta.reshape(len(theta), -1)
        rows = len(theta) if spread.numel() > 1 else 1
        return matrix, spread.reshape(rows, -1).expand_as(matrix)

    def drawn_weight(self, key: Tensor | None, row_offset: int = 0) -> Tensor:
        """One float32 sample of the weights, or with no `key` their masked mean."""
        if self._masks_inputs or not self._is_noisy or (key is None and not self._prunes):
            return self.theta.float()
        configs, threshold = self._configs_now()
        noise = (key, threshold, configs.weights_alone, row_offset)
        drawn, _ = _draws.weight(*self.weight_matrices(), *noise)
        return self.oriented(drawn.view(self.oriented(self.theta).shape))

    def read_weight(self) -> Tensor:
        """The weights for code that multiplies by them itself: noisy or masked, as a call's are."""
        theta = self.theta
        if theta.is_meta:
            return theta
        if self._posterior_draw is not None and not self._masks_inputs:
            self._was_called = True
            return self.oriented(self._posterior_draw.weight_of(self)).to(theta.dtype)
        return self.drawn_weight(*self._start_pass(theta, rows_each=1)).to(theta.dtype)

    def _check_the_start(self) -> None:
        """Runs before the first step, when the user has had every chance to set the parameters."""
        for name in self._spreads:
            spread = self._parameters.get(name)
            if type(spread) is nn.Parameter and spread.requires_grad and spread.dtype in HALF_TYPES:
                raise TypeError(f"`{name}` cannot train in {spread.dtype}; keep it in float32")
        self.allow_a_zero_start()
        self._may_start_from_zero = False

    def _start_pass(self, x: Tensor, rows_each: int) -> tuple[Tensor | None, int]:
        """Returns the key of its noise, which the mean lacks, and its row offset."""
        if not self._was_called:
            self._was_called = True
        if self._posterior_draw is not None:
            return self._posterior_draw.key_of(self), 0
        if not self.training:
            return None, _ops.ROWS_OF_THE_RANK
        if self._may_start_from_zero and _can_look_at(x):
            self._check_the_start()
        is_scheduled = self._scheduled_threshold is not None
        if is_scheduled and not torch.compiler.is_compiling() and is_capturing(x.device):
            raise RuntimeError("a CUDA graph would keep this threshold, which a Schedule moves")
        if self.noise is not None:
            # The backward pass needs this key, whatever `set_noise` does before then.
            return self.noise.key.to(x.device, copy=True), self.noise.row_offset * rows_each
        key = torch.randint(2**62, (), device=x.device) if self._is_noisy else None
        return key, _ops.ROWS_OF_THE_RANK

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
        computed_in = torch.float32 if kind == "cpu" else dtype
        if x.dtype is not computed_in:
            x = x.to(computed_in)
        if self._posterior_draw is not None:
            self._was_called = True
            if (drawn := self._posterior_draw.run(self, x, channels_last)) is not None:
                return drawn.to(dtype)
        key, row_offset = self._start_pass(x, rows_each)
        configs, threshold = self._configs_now()
        config = configs.usual
        if channels_last:
            config = configs.channels_last_mean if key is None else configs.channels_last_sample
        y, _saved = _ops.layer(x, *self.kernel_slots(), key, threshold, config, row_offset)
        return y if dtype is computed_in else y.to(dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, method={self.method}"
