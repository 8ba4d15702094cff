"""Tensors and devices as the native module takes them. Its safety rests on this file."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from sparse_vd._native import Flat, Matrix, Place, workspace_bytes

cpu_place = functools.cache(Place.Cpu)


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
        return nullcontext(cpu_place(torch.get_num_threads()))
    if not first.is_cuda:
        raise NotImplementedError(f"sparse_vd runs on the CPU and on CUDA, not on {device.type}")
    return _on_gpu(device)


def has_memory(tensor: Tensor) -> bool:
    """A tensor with no memory of its own reports its offset from null."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()


def address(tensor: Tensor) -> int:
    if not has_memory(tensor) and tensor.numel():
        raise NotImplementedError("sparse_vd cannot use a sharded, fake or freed tensor")
    return tensor.data_ptr()


def adjacent(tensor: Tensor) -> Tensor:
    """A parameter or its like, copied only if its values are not side by side."""
    if tensor.dtype != torch.float32:
        raise TypeError(f"sparse_vd needs float32 here, not {tensor.dtype}")
    return tensor.resolve_neg().contiguous()


def flat(tensor: Tensor) -> Flat:
    """A contiguous tensor."""
    return Flat(address(tensor), tensor.numel())


def as_rows(tensor: Tensor) -> Tensor:
    """One example a row, copied only if a row has gaps or rows overlap."""
    rows = tensor.resolve_neg().flatten(1)
    pitch, step = rows.stride()
    return rows if step == 1 and pitch >= rows.shape[1] else rows.contiguous()


def matrix(rows: Tensor) -> Matrix:
    """A tensor from `as_rows`."""
    height, width = rows.shape
    return Matrix(address(rows), height, width, rows.stride(0))
