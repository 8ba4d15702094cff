"""Tensors and devices as the native module takes them. Its safety rests on this file."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from sparse_vd._native import Flat, Matrix, Place, workspace_bytes

HALF_TYPES = (torch.bfloat16, torch.float16)

cpu_place = functools.cache(Place.Cpu)


@functools.cache
def _on_cpu(threads: int) -> AbstractContextManager[Place]:
    return nullcontext(cpu_place(threads))


@contextmanager
def _on_gpu(device: torch.device) -> Iterator[Place]:
    with torch.cuda.device(device):
        # PyTorch's allocator makes this cheap, and keeps it safe on any stream and in any graph.
        size = workspace_bytes(device.index)
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        stream = torch.cuda.current_stream(device).cuda_stream
        yield Place.Gpu(device.index, stream, workspace.data_ptr())


def place_of(first: Tensor, others: Iterable[Tensor] = ()) -> AbstractContextManager[Place]:
    """Where these tensors are: on the CPU's threads, or on a GPU's current stream."""
    device = first.device
    for other in others:
        if other.device != device:
            raise RuntimeError(f"sparse_vd got tensors on both {device} and {other.device}")
    if first.is_cpu:
        return _on_cpu(torch.get_num_threads())
    if not first.is_cuda:
        raise NotImplementedError(f"sparse_vd runs on the CPU and on CUDA, not on {device.type}")
    return _on_gpu(device)


def has_memory(tensor: Tensor) -> bool:
    """A tensor with no memory of its own reports its offset from null."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()


def address(tensor: Tensor) -> int:
    pointer = tensor.data_ptr()
    if (not pointer or tensor.storage_offset()) and not has_memory(tensor) and tensor.numel():
        raise NotImplementedError("sparse_vd cannot use a sharded, fake or freed tensor")
    return pointer


def has_channels_last(tensor: Tensor) -> bool:
    """Whether images or a convolution's weights lie that way, and not also the usual way."""
    return tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def adjacent(tensor: Tensor, channels_last: bool = False) -> Tensor:
    """A parameter or its like, copied only if its values are not side by side in that order."""
    if tensor.dtype is not torch.float32:
        raise TypeError(f"sparse_vd needs float32 here, not {tensor.dtype}")
    if channels_last and tensor.dim() == 4:
        return tensor.resolve_neg().contiguous(memory_format=torch.channels_last)
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.resolve_neg().contiguous()


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """Of the type and on the device of `like`."""
    if channels_last and len(shape) == 4:
        order = torch.channels_last
        return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)
    return like.new_empty(shape)


def flat(tensor: Tensor) -> Flat:
    """A tensor with no gaps."""
    return Flat(address(tensor), tensor.numel())


def as_rows(tensor: Tensor, channels_last: bool = False) -> Tensor:
    """Each example's values side by side in that order, copied only if they are not."""
    order = torch.channels_last if channels_last else torch.contiguous_format
    if tensor.is_contiguous(memory_format=order) and not tensor.is_neg():
        return tensor
    ordered = tensor.permute(0, 2, 3, 1) if channels_last else tensor
    rows = ordered.resolve_neg().flatten(1)
    pitch, step = rows.stride()
    return rows if step == 1 and pitch >= rows.shape[1] else rows.contiguous()


def matrix(rows: Tensor) -> Matrix:
    """A tensor from `as_rows` or from `empty`, with one example a row."""
    height, *sides = rows.shape
    return Matrix(address(rows), height, math.prod(sides), rows.stride(0))


def on_host(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Its values side by side on the CPU, copied only if they are not."""
    return tensor.detach().to("cpu", dtype).resolve_neg().contiguous()


def from_bytes(values: bytearray, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.frombuffer(values, dtype=dtype)
