"""A layer's passes as custom ops, with their gradients and their shapes for the compiler.

A `config` is a layer's entry in a model file, as JSON, with its estimator, perhaps
`channels_last`, and without an image's size. The parameters come in the order of
`Compiled.parameters`. A `threshold` tensor, on the CPU, replaces the config's, so that a compiled
graph can follow a schedule.
"""

import functools
import json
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


def at_threshold(config: str, threshold: Tensor | None) -> str:
    return config if threshold is None else _with_threshold(config, float(threshold))


@functools.lru_cache(4096)
def _with_threshold(config: str, threshold: float) -> str:
    entry = json.loads(config)
    entry["pruning"]["threshold"] = threshold
    return json.dumps(entry)


def present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def allows_tf32() -> bool:
    """This setting also reflects `allow_tf32`, which can raise when it is read."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def precision_of(dtype: torch.dtype, may_use_tf32: bool) -> Precision:
    return Precision.Tf32 if may_use_tf32 and dtype == torch.float32 else _PRECISIONS[dtype]


def noise_of(key: Tensor, row_offset: int) -> _native.Noise:
    if key.dtype != torch.int64 or key.numel() != 1 or row_offset >= 2**32:
        raise ValueError("a key is one int64, and a row offset is below 2^32")
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if distributed and row_offset == ROWS_OF_THE_RANK else 0
    return _native.Noise(key.data_ptr(), rank, max(row_offset, 0))


def _call(
    place: Place, rows: Tensor, parameters: Sequence[Tensor], key: Tensor | None, row_offset: int
) -> Call:
    noise = None if key is None else noise_of(key, row_offset)
    precision = precision_of(rows.dtype, rows.is_cuda and allows_tf32())
    return Call(place, precision, list(map(flat, parameters)), matrix(rows), noise)


def _layer_outputs(
    x: Tensor,
    weight: Tensor,
    spread: Tensor | None,
    bias: Tensor | None,
    bias_spread: Tensor | None,
    key: Tensor | None,
    threshold: Tensor | None,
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
    threshold: Tensor | None,
    config: str,
    row_offset: int,
) -> tuple[Tensor, Tensor]:
    """The output for a batch of vectors or of images, and what the backward pass needs.

    With no `key` it is the mean.
    """
    sized = for_input(at_threshold(config, threshold), x)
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
    threshold: Tensor | None,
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
    threshold: Tensor | None,
    config: str,
    row_offset: int,
    wants_dx: bool,
    wants_parameters: bool,
) -> list[Tensor]:
    """Whichever are wanted of the gradient of `x`, and then of the parameters' gradients."""
    if g.dtype != x.dtype or saved.dtype != torch.uint8:
        raise TypeError("`g` has the type of `x`, and `saved` is the forward pass's")
    results = _layer_gradients(
        g, saved, x, parameters, key, threshold, config, row_offset, wants_dx, wants_parameters
    )
    sized = for_input(at_threshold(config, threshold), x)
    # Each copy needs a name, which keeps it alive until the native call has returned.
    parameters = [adjacent(parameter, sized.channels_last) for parameter in parameters]
    g = as_rows(g, sized.channels_last)
    rows = as_rows(x, sized.channels_last)
    saved = saved.contiguous()
    scratch = _workspace(sized.workspaces(x.dtype, x.is_cuda, key is not None).scratch, x)
    dx = matrix(results[0]) if wants_dx else None
    gradients = list(map(flat, results[wants_dx:])) if wants_parameters else None
    memory = _native.BackwardMemory(flat(saved), flat(scratch), matrix(g), dx, gradients)
    with place_of(x, present(g, saved, *parameters, key)) as place:
        sized.native.backward(_call(place, rows, parameters, key, row_offset), memory)
    return results


def input_factors(ones: Tensor, slots: Sequence[Tensor | None], key: Tensor, config: str) -> Tensor:
    """What dropout multiplies a float32 batch by."""
    parameters = list(map(adjacent, present(*slots)))
    factors = torch.empty_like(ones)
    with place_of(ones, [*parameters, key]) as place:
        call = _call(place, ones, parameters, key, row_offset=0)
        for_input(config, ones).native.mask_input(call, matrix(factors))
    return factors


def in_slots(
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
    saved, x, *slots, key, threshold = ctx.saved_tensors
    wants_dx, *wants_others = ctx.needs_input_grad
    forward_arguments = (x, present(*slots), key, threshold, ctx.config, ctx.row_offset)
    results = layer_backward(g, saved, *forward_arguments, wants_dx, any(wants_others))
    dx = results[0] if wants_dx else None
    return dx, *in_slots(results[wants_dx:], slots), None, None, None, None


layer = define(_layer, _layer_outputs, _keep_layer, _differentiate_layer)
layer_backward = define(_layer_backward, _layer_gradients)
