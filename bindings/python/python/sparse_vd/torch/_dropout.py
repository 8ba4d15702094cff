"""PyTorch's own dropout: where a model has it, and how to give all examples the same mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ._code import names_in_forward
from ._layer import Layer

_MODULES = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
# Each multiplies its input by a mask.
_FUNCTIONS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
# Each also shifts it.
_SHIFTING = (functional.alpha_dropout, functional.feature_alpha_dropout)


def _is_dropout(name: str) -> bool:
    return "drop" in name.lower() or name == "stochastic_depth"


def drops_in_training(module: nn.Module) -> bool:
    """Whether its own code, apart from its children's, has dropout that `train()` turns on."""
    if isinstance(module, _MODULES):
        return bool(module.p > 0)
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return bool(module.dropout > 0)
    if isinstance(module, Layer | nn.TransformerEncoderLayer | nn.TransformerEncoder):
        return False
    names = names_in_forward(module)
    if "training" not in names:
        return False
    children = module._modules
    if "p" in names and any(isinstance(child, _MODULES) and child.p for child in children.values()):
        return True
    dropping = [name for name in names if _is_dropout(name) and name not in children]
    rates = [vars(module)[name] for name in (*dropping, "p") if name in vars(module)]
    return any(rates) if rates and dropping else bool(dropping)


class SharedMasks(TorchFunctionMode):
    """Dropout draws a mask for one example, which the whole batch gets."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_on_a_batch = bool(args) and isinstance(args[0], Tensor) and args[0].dim() > 1
        # Stochastic depth draws its masks so.
        if function is Tensor.bernoulli_ and is_on_a_batch:
            x, *others = args
            return x.copy_(function(x.new_empty(1, *x.shape[1:]), *others, **kwargs))
        if function not in _FUNCTIONS + _SHIFTING or not (is_on_a_batch and kwargs["training"]):
            return function(*args, **kwargs)
        x, *others = args
        shift = x.new_zeros(1, *x.shape[1:])
        ones = torch.ones_like(shift)
        if function in _SHIFTING:
            with torch.random.fork_rng([x.device] if x.is_cuda else [], device_type="cuda"):
                shift = function(shift, *others, **kwargs)
        y = torch.addcmul(shift, x, function(ones, *others, **kwargs) - shift)
        return x.copy_(y) if kwargs["inplace"] else y
