"""Lone pruned layers, which stand in for the fused ones in any model."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparse_vd import _native

from . import _ops, _shapes
from ._dispatch import define
from ._hooks import hand_over_extras
from ._layer import Layer
from ._memory import as_rows, flat, has_channels_last, matrix, place_of

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class SparseRows(NamedTuple):
    """Weights in compressed sparse rows, one for each output channel."""

    offsets: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "SparseRows":
        rows = weight.flatten(1)
        row_of, columns = rows.nonzero(as_tuple=True)
        ends = torch.bincount(row_of, minlength=len(rows)).cumsum(0)
        return cls(functional.pad(ends, (1, 0)).int(), columns.int(), rows[row_of, columns].float())

    def dense(self, shape: torch.Size) -> Tensor:
        rows = self.values.new_zeros(shape).flatten(1)
        rows[torch.repeat_interleave(self.offsets.diff().long()), self.columns] = self.values
        return rows.view(shape)


def _sparse_layer(
    x: Tensor, offsets: Tensor, columns: Tensor, values: Tensor, bias: Tensor, config: str
) -> Tensor:
    """The output for a batch of vectors or of images."""
    types = (x.dtype, offsets.dtype, columns.dtype, values.dtype, bias.dtype)
    if types != (torch.float32, torch.int32, torch.int32, torch.float32, torch.float32):
        raise TypeError("a sparse layer takes int32 indices, and float32 for the rest")
    sized = _ops.for_input(config, x)
    y = sized.empty_output(x)
    rows = as_rows(x, sized.channels_last)
    operands = [operand.contiguous() for operand in (offsets, columns, values, bias)]
    scratch = x.new_empty(len(x), 2 * x.shape[1:].numel()) if x.is_cuda else None
    with place_of(x, operands) as place:
        weights = _native.SparseWeights(*map(flat, operands))
        room = None if scratch is None else matrix(scratch)
        weights.run(sized.native, place, matrix(rows), matrix(y), room)
    return y


def _sparse_layer_output(
    x: Tensor, offsets: Tensor, columns: Tensor, values: Tensor, bias: Tensor, config: str
) -> Tensor:
    return _ops.for_input(config, x).empty_output(x)


sparse_layer = define(_sparse_layer, _sparse_layer_output)


class PrunedLayer(nn.Module):
    """What the pruned layers share. They have no gradients.

    Each runs on the sparse kernels where they should be faster, and on PyTorch's dense ones
    elsewhere. `weight` and `bias` are there to be read; `load_state_dict` changes them.
    """

    def __init__(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> None:
        """It has the shape, the attributes and the hooks of `layer`, with these values.

        The weights have a row for each output.
        """
        super().__init__()
        entry = layer.entry() | {"method": {"name": "dense"}, "estimator": "lrt", "bias": True}
        self._config = json.dumps(entry)
        self._channels_last_config = json.dumps(entry | {"channels_last": True})
        self._shape = weight.shape
        hand_over_extras(layer, self, without=("weight", "bias"))
        # It follows `to()`, and so tells the type, the device and the order that are wanted.
        self._sample = layer.theta.new_zeros([2] * weight.dim())
        if has_channels_last(layer.theta):
            self._sample = self._sample.contiguous(memory_format=torch.channels_last)
        self._store(weight, bias)
        self.eval()

    def _store(self, weight: Tensor, bias: Tensor | None) -> None:
        """Keeps only the form that should be faster on a CPU."""
        self._kept = int(weight.count_nonzero())
        native = _ops.compiled(self._config).native
        is_best_sparse = _native.is_best_sparse_on_a_cpu(native, self._kept)
        self._most_sites_on_a_gpu = {
            (dtype, allows_tf32): _native.most_sparse_sites_on_a_gpu(
                native, self._kept, _ops.precision_of(dtype, allows_tf32)
            )
            for dtype in _FLOAT_TYPES
            for allows_tf32 in (False, True)
        }
        self._has_bias = bias is not None
        self._float_bias = torch.zeros(len(weight)) if bias is None else bias.float().clone()
        self._rows = SparseRows.of(weight) if is_best_sparse else None
        self._dense = None if is_best_sparse else weight.clone()
        self._follow_the_sample()

    def _follow_the_sample(self) -> None:
        device = self._sample.device
        self._channels_last = has_channels_last(self._sample)
        self._float_bias = self._float_bias.to(device)
        if self._rows is not None:
            self._rows = SparseRows(*(tensor.to(device) for tensor in self._rows))
            self._dense = None
        elif self._dense is not None:
            self._dense = self._as_wanted(self._dense)

    def _as_wanted(self, weight: Tensor) -> Tensor:
        order = torch.channels_last if self._channels_last else torch.contiguous_format
        return weight.to(self._sample).contiguous(memory_format=order)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._sample = fn(self._sample)
        self._follow_the_sample()
        return super()._apply(fn, recurse)

    def _oriented(self, weight: Tensor) -> Tensor:
        """From a row for each output to the plain layer's shape, or back."""
        return weight

    @property
    def weight(self) -> Tensor:
        """With zeros for the pruned ones. A sparse layer makes them when they are first read."""
        return self._oriented(self._dense_weight())

    def _dense_weight(self) -> Tensor:
        if self._dense is None:
            assert self._rows is not None
            with torch.inference_mode(False):
                self._dense = self._as_wanted(self._rows.dense(self._shape))
        return self._dense

    @property
    def bias(self) -> Tensor | None:
        return self._float_bias.to(self._sample.dtype) if self._has_bias else None

    def kept(self) -> int:
        """The number of weights that are not zero."""
        return self._kept

    def compression(self) -> float:
        """The weights that it had, divided by those that are left."""
        return self._shape.numel() / self._kept if self._kept else float("inf")

    def _dense_forward(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return functional.linear(x, self._dense_weight(), self.bias)
        return _shapes.convolve(self, x, self._dense_weight(), self.bias)

    def _is_best_sparse_on_its_device(self, x: Tensor, dtype: torch.dtype) -> bool:
        # cuDNN takes TF32 unless it is told not to.
        allows_tf32 = x.dim() == 4 or _ops.allows_tf32()
        sites = x.numel() // x.shape[1]
        return x.is_cuda and sites <= self._most_sites_on_a_gpu[dtype, allows_tf32]

    def _run(self, x: Tensor, _rows_each: int, channels_last: bool = False) -> Tensor:
        """`x` is a batch of vectors or of images."""
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("a pruned model has no gradients; run it under torch.no_grad()")
        kind = "cpu" if x.is_cpu else x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        if self._rows is None or dtype not in _FLOAT_TYPES:
            return self._dense_forward(x)
        if kind != "cpu" and not self._is_best_sparse_on_its_device(x, dtype):
            return self._dense_forward(x)
        config = self._channels_last_config if channels_last else self._config
        y: Tensor = sparse_layer(x.float(), *self._rows, self._float_bias, config)
        return y if dtype is torch.float32 else y.to(dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state = {"weight": self.weight} if self._rows is None else self._rows._asdict()
        if self._has_bias:
            state["bias"] = self._float_bias
        destination.update({prefix + name: tensor for name, tensor in state.items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Takes either form of the weights, whichever this layer had."""
        _metadata, _strict, missing, _unexpected, errors = others
        is_sparse = prefix + "values" in state
        names = [*(SparseRows._fields if is_sparse else ["weight"]), *["bias"] * self._has_bias]
        given = {name: state.pop(prefix + name) for name in names if prefix + name in state}
        missing.extend(prefix + name for name in names if name not in given)
        if len(given) == len(names):
            try:
                self._load(given)
            except (ValueError, RuntimeError, IndexError) as error:
                errors.append(f"{prefix.rstrip('.') or 'the layer'}: {error}")
        super()._load_from_state_dict(state, prefix, *others)

    def _load(self, given: dict[str, Tensor]) -> None:
        given = {name: tensor.detach().cpu() for name, tensor in given.items()}
        bias = given.pop("bias", None)
        if "weight" in given:
            weight = self._oriented(given["weight"])
        else:
            rows = SparseRows(**given)
            if len(rows.offsets) != self._shape[0] + 1 or (rows.columns < 0).any():
                raise ValueError(f"its sparse rows do not fit weights of {list(self._shape)}")
            weight = rows.dense(self._shape)
        if weight.shape != self._shape or (bias is not None and bias.shape != self._shape[:1]):
            raise ValueError(f"its values do not fit weights of {list(self._shape)}")
        self._store(weight, bias)

    def extra_repr(self) -> str:
        form = "dense" if self._rows is None else "sparse"
        return f"{list(self._shape)}, kept={self._kept}, {form}"


class PrunedLinear(PrunedLayer):
    """A pruned `Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return _shapes.run_on_features(self, input, self.in_features, self.out_features)


class PrunedTransposedLinear(PrunedLayer):
    """Hugging Face's `Conv1D`, pruned."""

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.t()

    def forward(self, x: Tensor) -> Tensor:
        return _shapes.run_on_features(self, x, self.nx, self.nf)


class PrunedConv2d(PrunedLayer):
    """A pruned `Conv2d`, for images of any size."""

    def forward(self, input: Tensor) -> Tensor:
        return _shapes.run_on_images(self, input, self._channels_last)


class PrunedConv1d(PrunedLayer):
    """A pruned `Conv1d`, for sequences of any length."""

    def forward(self, input: Tensor) -> Tensor:
        return _shapes.run_on_images(self, input, weights_have_channels_last=False)
