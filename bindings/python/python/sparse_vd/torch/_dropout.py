"""PyTorch's own dropout: where a model has it, and how to give all examples the same mask."""

from collections.abc import Callable
from typing import Any

from torch import nn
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
        if function not in _FUNCTIONS or not args or args[0].dim() < 2 or not kwargs["training"]:
            return function(*args, **kwargs)
        x, *others = args
        factors = function(x.new_ones(1, *x.shape[1:]), *others, **kwargs)
        return x.mul_(factors) if kwargs["inplace"] else x * factors
