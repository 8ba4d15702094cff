"""The custom ops, with their gradients and their shapes for the compiler.

A `config` is a layer's entry in a model file, as JSON, with its estimator and without an image's
size. The parameters come in the order of `Compiled.names`.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_vd import _native

from ._dispatch import define
from ._memory import Place, adjacent, as_rows, flat, matrix, place_of

_PRECISIONS = {torch.float32: 0, torch.bfloat16: 2, torch.float16: 3}
_TF32 = 1


class Compiled:
    """A layer for one size of input, with the facts that calls need."""

    def __init__(self, config: str, image: tuple[int, ...]) -> None:
        entry = json.loads(config)
        if entry["type"] == "conv2d":
            # The parameters do not depend on the image, so without one the smallest will do.
            axes = zip(entry["kernel_size"], entry["dilation"], strict=True)
            entry["input"] += image or [(taps - 1) * gap + 1 for taps, gap in axes]
        self.native = _native.Layer(json.dumps(entry))
        self.names, self.dimensions, self.in_kl = zip(*self.native.describe(), strict=True)
        self.output = self.native.output()[: 3 if image else 1]
        self.workspaces = functools.cache(self.native.workspaces)

    def workspace(self, which: int, x: Tensor, key: Tensor | None) -> Tensor:
        """Room for `saved` (0) or `scratch` (1)."""
        if x.dtype not in _PRECISIONS:
            raise TypeError(f"sparse_vd computes in float32, bfloat16 and float16, not {x.dtype}")
        fixed, each = self.workspaces(_PRECISIONS[x.dtype], key is not None)[which]
        return x.new_empty(fixed + each * x.shape[0], dtype=torch.uint8)


compiled = functools.lru_cache(4096)(Compiled)


def _for_input(config: str, x: Tensor) -> Compiled:
    return compiled(config, tuple(map(int, x.shape[2:])))


def _given(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def allows_tf32() -> bool:
    """This setting also reflects `allow_tf32`, which can raise when it is read."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _call(
    place: Place, rows: Tensor, parameters: Sequence[Tensor], key: Tensor | None, row_offset: int
) -> Any:
    noise = None
    if key is not None:
        if key.dtype != torch.int64 or key.numel() != 1 or row_offset >= 2**32:
            raise ValueError("a key is one int64, and a row offset is below 2^32")
        # Unless the caller places the rows, each rank has its own draw.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed and row_offset < 0 else 0
        noise = (key.data_ptr(), rank, max(row_offset, 0))
    tf32 = rows.is_cuda and allows_tf32()
    precision = _PRECISIONS[rows.dtype] or (_TF32 if tf32 else 0)
    return place, precision, list(map(flat, parameters)), matrix(rows), noise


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
    own = _for_input(config, x)
    return x.new_empty((x.shape[0], *own.output)), own.workspace(0, x, key)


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

    With no `key` it is the mean. A negative `row_offset` leaves the rows to the rank.
    """
    y, saved = _layer_outputs(x, weight, spread, bias, bias_spread, key, config, row_offset)
    rows, parameters = as_rows(x), list(map(adjacent, _given(weight, spread, bias, bias_spread)))
    with place_of(x, _given(*parameters, key)) as place:
        call = _call(place, rows, parameters, key, row_offset)
        _for_input(config, x).native.forward(call, flat(saved), matrix(y.flatten(1)))
    return y, saved


def _layer_gradients(
    g: Tensor,
    saved: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    key: Tensor | None,
    config: str,
    row_offset: int,
    wanted: Sequence[bool],
) -> list[Tensor]:
    likes = [x] * wanted[0] + list(parameters) * wanted[1]
    return [like.new_empty(like.shape) for like in likes]


def _layer_backward(
    g: Tensor,
    saved: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    key: Tensor | None,
    config: str,
    row_offset: int,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradient of `x` if `wanted[0]`, and then the parameters' if `wanted[1]`."""
    if g.dtype != x.dtype or saved.dtype != torch.uint8:
        raise TypeError("`g` has the type of `x`, and `saved` is the forward pass's")
    results = _layer_gradients(g, saved, x, parameters, key, config, row_offset, wanted)
    own, parameters = _for_input(config, x), list(map(adjacent, parameters))
    g, rows, spaces = as_rows(g), as_rows(x), [saved.contiguous(), own.workspace(1, x, key)]
    dx = matrix(results[0].flatten(1)) if wanted[0] else None
    gradients = list(map(flat, results[wanted[0] :])) if wanted[1] else None
    with place_of(x, _given(g, saved, *parameters, key)) as place:
        call = _call(place, rows, parameters, key, row_offset)
        own.native.backward(call, list(map(flat, spaces)), matrix(g), dx, gradients)
    return results


def _kl(
    weight: Tensor, spread: Tensor, bias: Tensor | None, bias_spread: Tensor | None, config: str
) -> Tensor:
    """A layer's KL divergence, in float64, and its number of kept weights."""
    native, parameters = (
        compiled(config, ()).native,
        list(map(adjacent, _given(weight, spread, bias, bias_spread))),
    )
    rows, spare = native.kl_rows()
    room = weight.new_empty((rows + spare, 2), dtype=torch.float64)
    with place_of(weight, parameters) as place:
        native.kl(place, list(map(flat, parameters)), flat(room))
    return room[:rows].sum(0)


def _kl_gradients(g: Tensor, parameters: Sequence[Tensor], config: str) -> list[Tensor]:
    pairs = zip(parameters, compiled(config, ()).in_kl, strict=True)
    return [like.new_empty(like.shape if in_kl else 0) for like, in_kl in pairs]


def _kl_backward(g: Tensor, parameters: Sequence[Tensor], config: str) -> list[Tensor]:
    """Each parameter's gradient, which is empty if the KL does not depend on it."""
    results, parameters = _kl_gradients(g, parameters, config), list(map(adjacent, parameters))
    with place_of(g, parameters) as place:
        # Reading a GPU's factor would wait for it.
        factor = g.tolist()[0] if g.is_cpu else 1.0
        compiled(config, ()).native.kl_backward(
            place, list(map(flat, parameters)), factor, list(map(flat, results))
        )
    if not g.is_cpu:
        torch._foreach_mul_(results, g[0].float())
    return results


def _placed(
    gradients: Sequence[Tensor | None], slots: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """One gradient for each slot that holds a parameter."""
    remaining = iter(gradients)
    return [None if slot is None else next(remaining, None) for slot in slots]


def _keep_layer(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output[1], *inputs[:6])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[6:]


def _differentiate_layer(ctx: Any, g: Tensor | None, _: Any) -> Any:
    if g is None:
        return (None,) * 8
    saved, x, *slots, key = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[0], any(ctx.needs_input_grad[1:])]
    results = layer_backward(g, saved, x, _given(*slots), key, *ctx.settings, wanted)
    dx = results[0] if wanted[0] else None
    return dx, *_placed(results[wanted[0] :], slots), None, None, None


def _keep_kl(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.config = inputs[4]


def _differentiate_kl(ctx: Any, g: Tensor) -> Any:
    slots = ctx.saved_tensors
    results = kl_backward(g, _given(*slots), ctx.config)
    return *_placed([own if own.numel() else None for own in results], slots), None


layer = define(_layer, _layer_outputs, _keep_layer, _differentiate_layer)
layer_backward = define(_layer_backward, _layer_gradients)
kl = define(
    _kl, lambda weight, *_: weight.new_empty(2, dtype=torch.float64), _keep_kl, _differentiate_kl
)
kl_backward = define(_kl_backward, _kl_gradients)
