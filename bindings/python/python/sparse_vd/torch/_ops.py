"""The custom ops, with their gradients and their shapes for the compiler.

A `config` is a layer's entry in a model file, as JSON, with its estimator, perhaps
`channels_last`, and without an image's size. The parameters come in the order of
`Compiled.parameters`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_vd import _native
from sparse_vd._native import Call, Place, Precision

from ._dispatch import define
from ._memory import adjacent, as_rows, empty, flat, has_channels_last, matrix, place_of

# The row offset of a call whose rows nobody has placed, so that each rank has a draw of its own.
ROWS_OF_THE_RANK = -1

_PRECISIONS = {
    torch.float32: Precision.F32,
    torch.bfloat16: Precision.Bf16,
    torch.float16: Precision.F16,
}


class Compiled:
    """A layer for images of one height and width, with the facts that calls need."""

    def __init__(self, config: str, image: tuple[int, ...] = ()) -> None:
        self.native = _native.Layer(config, image or None)
        self.parameters = self.native.parameters
        self.output = self.native.output
        self.channels_last = self.native.channels_last
        self.workspaces = functools.cache(self._workspaces)

    def _workspaces(self, dtype: torch.dtype, on_gpu: bool, is_sampled: bool) -> _native.Workspaces:
        if dtype not in _PRECISIONS:
            raise TypeError(f"sparse_vd computes in float32, bfloat16 and float16, not {dtype}")
        return self.native.workspaces(_PRECISIONS[dtype], on_gpu, is_sampled)

    def empty_outputs(self, x: Tensor, is_sampled: bool) -> tuple[Tensor, Tensor]:
        """Room for the output, and for what the backward pass needs."""
        saved = _workspace(self.workspaces(x.dtype, x.is_cuda, is_sampled).saved, x)
        return self.empty_output(x), saved

    def empty_output(self, x: Tensor) -> Tensor:
        return empty(x, (x.shape[0], *self.output), self.channels_last)

    def can_keep_order_of(self, weight: Tensor) -> bool:
        """Whether a pass over these channels-last parameters alone can take them as they lie."""
        return has_channels_last(weight) and self.native.suits_channels_last(is_sampled=False)


compiled = functools.lru_cache(4096)(Compiled)


def _workspace(size: _native.WorkspaceBytes, x: Tensor) -> Tensor:
    return x.new_empty(size.fixed + size.per_example * x.shape[0], dtype=torch.uint8)


def for_input(config: str, x: Tensor) -> Compiled:
    return compiled(config) if x.dim() == 2 else compiled(config, tuple(map(int, x.shape[2:])))


def _given(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def allows_tf32() -> bool:
    """This setting also reflects `allow_tf32`, which can raise when it is read."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def precision_of(dtype: torch.dtype, may_use_tf32: bool) -> Precision:
    return Precision.Tf32 if may_use_tf32 and dtype == torch.float32 else _PRECISIONS[dtype]


def _call(
    place: Place, rows: Tensor, parameters: Sequence[Tensor], key: Tensor | None, row_offset: int
) -> Call:
    noise = None
    if key is not None:
        if key.dtype != torch.int64 or key.numel() != 1 or row_offset >= 2**32:
            raise ValueError("a key is one int64, and a row offset is below 2^32")
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed and row_offset == ROWS_OF_THE_RANK else 0
        noise = _native.Noise(key.data_ptr(), rank, max(row_offset, 0))
    precision = precision_of(rows.dtype, rows.is_cuda and allows_tf32())
    return Call(place, precision, list(map(flat, parameters)), matrix(rows), noise)


def _layer_outputs(
    x: Tensor,
    weight: Tensor,
    spread: Tensor | None,
    bias: Tensor | None,
    bias_spread: Tensor | None,
    key: Tensor | None,
    config: str,
    row_offset: int,
) -> tuple[Tensor, Tensor]:
    return for_input(config, x).empty_outputs(x, key is not None)


def _layer(
    x: Tensor,
    weight: Tensor,
    spread: Tensor | None,
    bias: Tensor | None,
    bias_spread: Tensor | None,
    key: Tensor | None,
    config: str,
    row_offset: int,
) -> tuple[Tensor, Tensor]:
    """The output for a batch of vectors or of images, and what the backward pass needs.

    With no `key` it is the mean.
    """
    sized = for_input(config, x)
    y, saved = sized.empty_outputs(x, key is not None)
    rows = as_rows(x, sized.channels_last)
    slots = (weight, spread, bias, bias_spread)
    parameters = [adjacent(slot, sized.channels_last) for slot in slots if slot is not None]
    with place_of(x, parameters if key is None else [*parameters, key]) as place:
        call = _call(place, rows, parameters, key, row_offset)
        sized.native.forward(call, flat(saved), matrix(y))
    return y, saved


def _layer_gradients(
    g: Tensor,
    saved: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    key: Tensor | None,
    config: str,
    row_offset: int,
    wants_dx: bool,
    wants_parameters: bool,
) -> list[Tensor]:
    likes = [x] * wants_dx + list(parameters) * wants_parameters
    channels_last = compiled(config).channels_last
    return [empty(like, like.shape, channels_last) for like in likes]


def _layer_backward(
    g: Tensor,
    saved: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    key: Tensor | None,
    config: str,
    row_offset: int,
    wants_dx: bool,
    wants_parameters: bool,
) -> list[Tensor]:
    """Whichever are wanted of the gradient of `x`, and then of the parameters' gradients."""
    if g.dtype != x.dtype or saved.dtype != torch.uint8:
        raise TypeError("`g` has the type of `x`, and `saved` is the forward pass's")
    results = _layer_gradients(
        g, saved, x, parameters, key, config, row_offset, wants_dx, wants_parameters
    )
    sized = for_input(config, x)
    # Each copy needs a name, which keeps it alive until the native call has returned.
    parameters = [adjacent(parameter, sized.channels_last) for parameter in parameters]
    g = as_rows(g, sized.channels_last)
    rows = as_rows(x, sized.channels_last)
    saved = saved.contiguous()
    scratch = _workspace(sized.workspaces(x.dtype, x.is_cuda, key is not None).scratch, x)
    dx = matrix(results[0]) if wants_dx else None
    gradients = list(map(flat, results[wants_dx:])) if wants_parameters else None
    memory = _native.BackwardMemory(flat(saved), flat(scratch), matrix(g), dx, gradients)
    with place_of(x, _given(g, saved, *parameters, key)) as place:
        sized.native.backward(_call(place, rows, parameters, key, row_offset), memory)
    return results


def _kl(
    weight: Tensor, spread: Tensor, bias: Tensor | None, bias_spread: Tensor | None, config: str
) -> Tensor:
    """A layer's KL divergence, in float64, and its number of kept weights."""
    native = compiled(config).native
    channels_last = compiled(config).can_keep_order_of(weight)
    parameters = [
        adjacent(slot, channels_last) for slot in _given(weight, spread, bias, bias_spread)
    ]
    workspace = weight.new_empty(native.kl_workspace, dtype=torch.float64)
    totals = weight.new_empty(native.kl_totals, dtype=torch.float64)
    with place_of(weight, parameters) as place:
        native.kl(place, list(map(flat, parameters)), flat(workspace), flat(totals))
    return totals.sum(0)


def _kl_gradients(g: Tensor, parameters: Sequence[Tensor], config: str) -> list[Tensor]:
    pairs = zip(parameters, compiled(config).parameters, strict=True)
    channels_last = compiled(config).can_keep_order_of(parameters[0])
    return [
        empty(like, like.shape if facts.is_in_kl else [0], channels_last) for like, facts in pairs
    ]


def _kl_backward(g: Tensor, parameters: Sequence[Tensor], config: str) -> list[Tensor]:
    """Each parameter's gradient, which is empty if the KL does not depend on it."""
    results = _kl_gradients(g, parameters, config)
    channels_last = compiled(config).can_keep_order_of(parameters[0])
    parameters = [adjacent(parameter, channels_last) for parameter in parameters]
    with place_of(g, parameters) as place:
        # Reading a GPU's factor would wait for it.
        factor = g.tolist()[0] if g.is_cpu else 1.0
        compiled(config).native.kl_backward(
            place, list(map(flat, parameters)), factor, list(map(flat, results))
        )
    if not g.is_cpu:
        torch._foreach_mul_(results, g[0].float())
    return results


def masked_weight(slots: Sequence[Tensor | None], config: str) -> Tensor:
    parameters = list(map(adjacent, _given(*slots)))
    masked = parameters[0].new_empty(parameters[0].shape)
    room = torch.empty_like(masked)
    with place_of(masked, parameters) as place:
        compiled(config).native.mask(place, list(map(flat, parameters)), flat(masked), flat(room))
    return masked


def _placed(
    gradients: Sequence[Tensor | None], slots: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """One gradient for each slot that holds a parameter."""
    remaining = iter(gradients)
    return [None if slot is None else next(remaining, None) for slot in slots]


def _keep_layer(ctx: Any, inputs: Any, output: Any) -> None:
    _, saved = output
    *tensors, ctx.config, ctx.row_offset = inputs
    ctx.save_for_backward(saved, *tensors)
    ctx.mark_non_differentiable(saved)
    ctx.set_materialize_grads(False)


def _differentiate_layer(ctx: Any, g: Tensor | None, _: Any) -> Any:
    if g is None:
        return (None,) * len(ctx.needs_input_grad)
    saved, x, *slots, key = ctx.saved_tensors
    wants_dx, *wants_others = ctx.needs_input_grad
    results = layer_backward(
        g, saved, x, _given(*slots), key, ctx.config, ctx.row_offset, wants_dx, any(wants_others)
    )
    dx = results[0] if wants_dx else None
    return dx, *_placed(results[wants_dx:], slots), None, None, None


def _keep_kl(ctx: Any, inputs: Any, output: Any) -> None:
    *slots, ctx.config = inputs
    ctx.save_for_backward(*slots)


def _differentiate_kl(ctx: Any, g: Tensor) -> Any:
    slots = ctx.saved_tensors
    results = kl_backward(g, _given(*slots), ctx.config)
    return *_placed([result if result.numel() else None for result in results], slots), None


layer = define(_layer, _layer_outputs, _keep_layer, _differentiate_layer)
layer_backward = define(_layer_backward, _layer_gradients)
kl = define(
    _kl, lambda weight, *_: weight.new_empty(2, dtype=torch.float64), _keep_kl, _differentiate_kl
)
kl_backward = define(_kl_backward, _kl_gradients)
