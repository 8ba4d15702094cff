"""What users attach to a module, which must outlive its replacement."""

from collections.abc import Collection

from torch import nn

from ._layer import CENTRES, Layer

# Each of a module's tables of hooks, and the flag that goes with the backward ones.
_HOOKS = [name for name in vars(nn.Module()) if "hook" in name]


def changes_its_calls(module: nn.Module) -> bool:
    """Whether a call does more than the `forward` of its class."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def hand_over_hooks(old: nn.Module, new: nn.Module) -> None:
    """The two share their tables, so a hook's handle still removes it."""
    for name in _HOOKS:
        vars(new)[name] = vars(old)[name]


def hand_over_extras(old: nn.Module, new: nn.Module, without: Collection[str] = ()) -> None:
    """The hooks, and the attributes, buffers, children and other parameters that they may use."""
    hand_over_hooks(old, new)
    is_ours = isinstance(old, Layer)
    for name, value in vars(old).items():
        if not (is_ours and name in Layer.OWN_ATTRIBUTES):
            vars(new).setdefault(name, value)
    for name, buffer in old._buffers.items():
        if not (is_ours and name in CENTRES):
            new._buffers[name] = buffer
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set
    new._modules.update(old._modules)
    spreads = old._spreads if is_ours else ()
    for name, parameter in old._parameters.items():
        if name not in spreads and name not in without:
            new._parameters.setdefault(name, parameter)
