"""Registering a function with PyTorch, and calling it the shortest safe way."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

_PLAIN = {torch.Tensor, torch.nn.Parameter, type(None), str, int, bool, list}


def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError("sparse_vd has no double backward: its gradients have no gradients")


def refuse_forward_mode() -> None:
    """An op with no rule for tangents would give them as zero."""
    if torch.autograd.forward_ad._current_level >= 0:
        raise NotImplementedError("sparse_vd has no forward-mode gradients; use reverse mode")


def is_traced() -> bool:
    """Whether something records or transforms PyTorch's ops, and so would miss a native call."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    )


def _watched(arguments: tuple[Any, ...]) -> bool:
    """Whether a compiler, a mode, a profiler, a transform or a tensor subclass must see the op."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_torch_function_mode_enabled()
        or torch.autograd._profiler_enabled()
        or is_traced()
        or not _PLAIN.issuperset(map(type, arguments))
    )


def define(
    run: Callable[..., Any],
    outputs: Callable[..., Any],
    keep: Callable[..., None] | None = None,
    differentiate: Callable[..., Any] = _refuse,
) -> Callable[..., Any]:
    """Makes `run` the op `sparse_vd::NAME`, whose empty results `outputs` gives.

    The dispatcher costs more than a small layer's kernels, so a call that nothing watches goes
    around it.
    """
    op = torch.library.custom_op(f"sparse_vd::{run.__name__[1:]}", run, mutates_args=())
    op.register_fake(outputs)
    op.register_autograd(differentiate, setup_context=keep)
    tracked = op
    if keep is not None:

        def forward(ctx: Any, *arguments: Any) -> Any:
            results = run(*arguments)
            keep(ctx, arguments, results)
            return results

        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function: Any = type(f"sparse_vd{run.__name__}", (torch.autograd.Function,), methods)
        tracked = function.apply

    def call(*arguments: Any) -> Any:
        refuse_forward_mode()
        if _watched(arguments):
            return op(*arguments)
        if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            return tracked(*arguments)
        return run(*arguments)

    return call
