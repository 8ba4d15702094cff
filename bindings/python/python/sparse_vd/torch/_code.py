"""What a module's `forward` does, as far as its bytecode shows. Nothing is run."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

# Reading these of a tensor does not use its values.
_NOT_VALUES = {"dtype", "device", "shape", "size", "dim", "ndim", "numel", "requires_grad"}
_NOT_VALUES |= {"is_cuda", "is_meta", "new_zeros", "new_ones", "new_empty", "new_full"}

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(1024)
def _reached_code(kind: Any) -> list[CodeType]:
    """`forward`, with the methods and its own file's functions that it names, and so on."""
    bases = [base for base in kind.__mro__ if base not in nn.Module.__mro__]

    def methods(name: str) -> list[object]:
        found = [vars(base)[name] for base in bases if name in vars(base)]
        return [getattr(each, "fget", getattr(each, "__func__", each)) for each in found]

    reached: dict[FunctionType, list[CodeType]] = {}
    waiting = methods("forward")
    while waiting:
        candidate = waiting.pop()
        function = inspect.unwrap(candidate) if isinstance(candidate, FunctionType) else None
        if not isinstance(function, FunctionType) or function in reached:
            continue
        reached[function] = list(_with_nested(function.__code__))
        for name in {name for code in reached[function] for name in code.co_names}:
            waiting += methods(name)
            helper = function.__globals__.get(name)
            if isinstance(helper, FunctionType) and helper.__module__ == function.__module__:
                waiting.append(helper)
    return [code for codes in reached.values() for code in codes]


def names_in_forward(module: nn.Module) -> set[str]:
    """The attributes and the globals that it uses."""
    return {name for code in _reached_code(module.__class__) for name in code.co_names}


@functools.lru_cache(4096)
def _paths_read(kind: Any, attribute: str) -> set[str | None]:
    """The `a.b` of each `self.a.b.ATTRIBUTE` whose values it uses, and None for any other owner."""
    paths: set[str | None] = set()
    for code in _reached_code(kind):
        if attribute not in code.co_names:
            continue
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if (step.opname, step.argval) != ("LOAD_ATTR", attribute):
                continue
            following = steps[at + 1 : at + 3]
            if following[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if following[0].argval in _NOT_VALUES:
                    continue
            elif [each.argval for each in following] == ["torch", "Tensor"]:
                # It is the first argument of `isinstance`.
                continue
            start = at
            while steps[start - 1].opname == "LOAD_ATTR":
                start -= 1
            # One instruction may load two locals.
            root = steps[start - 1].argval
            is_own = (root[-1] if isinstance(root, tuple) and root else root) == "self"
            paths.add(".".join(each.argval for each in steps[start:at]) if is_own else None)
    return paths


def _within_reach(
    module: nn.Module, names: set[str], is_parent: bool = True
) -> Iterator[nn.Module]:
    """A parent's children, and those further down that its code can get at with these names."""
    for name, child in module.named_children():
        if is_parent or name in names or isinstance(module, _CONTAINERS):
            yield child
            yield from _within_reach(child, names, is_parent=False)


def read_by_parents(model: nn.Module, attribute: str) -> set[nn.Module]:
    """The modules whose tensor of this name some other module's `forward` may compute with.

    Where the code does not say whose it is, as in a loop, all modules within its reach count.
    """
    read: set[nn.Module] = set()
    for parent in model.modules():
        # They read weights only on a fast path, which is turned off.
        if type(parent) in (nn.TransformerEncoderLayer, nn.TransformerEncoder):
            continue
        paths = _paths_read(parent.__class__, attribute) - {""} if parent._modules else set()
        if paths:
            descendants = dict(parent.named_modules(remove_duplicate=False))
            read.update(descendants[path] for path in paths if path in descendants)
            if None in paths:
                read.update(_within_reach(parent, names_in_forward(parent)))
    return read
