"""Regenerates the witness PTX beside this file. It needs triton==3.6.0, and no GPU.

The tests take single barriers out of that PTX and expect a race. Later versions have spare ones.

Triton's code generator is tested on real GPUs, and shares no code or author with our kernels. If
the interpreter gets the right product from its PTX, it agrees with the hardware on the register
layouts of mma.sync, ldmatrix and wgmma, and on swizzles, descriptors and tensor maps.
"""

import json
import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

SIDE = 64
# Whether each operand's rows run along the depth, as in the three products of a layer.
LAYOUTS = {"forward": (True, True), "input": (True, False), "weight": (False, False)}


@triton.jit
def product(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    side: tl.constexpr,
    left_along: tl.constexpr,
    right_along: tl.constexpr,
) -> None:
    """out[i, j] = sum over k of left[i, k] * right[k, j], one square tile per block."""
    i = (tl.program_id(0) * side + tl.arange(0, side))[:, None]
    j = (tl.program_id(1) * side + tl.arange(0, side))[None, :]
    sums = tl.zeros((side, side), tl.float32)
    for first in range(0, depth, side):
        k = first + tl.arange(0, side)
        a = tl.load(left + (i * depth + k[None, :] if left_along else k[None, :] * rows + i))
        b = tl.load(right + (j * depth + k[:, None] if right_along else k[:, None] * cols + j))
        sums = tl.dot(a, b, sums)
    tl.store(out + i * cols + j, sums)


@triton.jit
def mapped_product(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    side: tl.constexpr,
    left_along: tl.constexpr,
    right_along: tl.constexpr,
) -> None:
    """As `product`, but through tensor maps, twice as wide, and squaring `left` in registers."""
    row, col = tl.program_id(0) * side, tl.program_id(1) * 2 * side
    sums = tl.zeros((side, 2 * side), tl.float32)
    for k in range(0, depth, side):
        a = left.load([row, k]) if left_along else left.load([k, row]).T
        b = right.load([col, k]).T if right_along else right.load([k, col])
        sums = tl.dot(a * a, b, sums)
    i, j = row + tl.arange(0, side), col + tl.arange(0, 2 * side)
    tl.store(out + i[:, None] * cols + j[None, :], sums)


@triton.jit
def mapped_store(values: tl.tensor, out: tl.tensor) -> None:
    """Stores 16 rows of 32 values through a tensor map, with their corner at (16, 32)."""
    places = 32 * tl.arange(0, 16)[:, None] + tl.arange(0, 32)[None, :]
    out.store([16, 32], tl.load(values + places))


def write(name: str, source: ASTSource, compute: int, **options: int) -> CompiledKernel:
    kernel = triton.compile(source, GPUTarget("cuda", compute, 32), options)
    # The debug information holds paths, and no code.
    code = re.sub(r"^\s*\.loc\s.*\n", "", kernel.asm["ptx"].partition("\t.file")[0], flags=re.M)
    Path(__file__).with_name(name).write_text(code)
    return kernel


def emit(layout: str, dtype: str, compute: int, mapped: bool) -> dict[str, object]:
    """Writes one kernel's PTX, and returns how to launch it."""
    left_along, right_along = LAYOUTS[layout]
    constants = {"side": SIDE, "left_along": left_along, "right_along": right_along}
    function, operands = product, [f"*{dtype}"] * 2
    if mapped:
        blocks = [SIDE, SIDE], [2 * SIDE, SIDE] if right_along else [SIDE, 2 * SIDE]
        function, operands = mapped_product, [f"tensordesc<{dtype}{block}>" for block in blocks]
    types = [*operands, "*fp32", *["i32"] * 3, *["constexpr"] * 3]
    source = ASTSource(
        function,
        dict(zip(function.arg_names, types, strict=True)),
        constants,
        {(index,): [["tt.divisibility", 16]] for index in range(2 if mapped else 0, 6)},
    )
    name = f"{layout}_{'mapped' if mapped else dtype}_sm{compute}.ptx"
    kernel = write(name, source, compute, num_stages=3)
    return {
        "file": name,
        "dtype": dtype,
        **constants,
        "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "boxes": [tensor_map["block_size"] for tensor_map in kernel.metadata.tensordesc_meta],
    }


def main() -> None:
    kinds = [("bf16", 80, False), ("fp32", 80, False), ("bf16", 90, False), ("bf16", 90, True)]
    lines = [json.dumps(emit(layout, *kind)) for kind in kinds for layout in LAYOUTS]
    Path(__file__).with_name("launches.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
    types = {"values": "*bf16", "out": "tensordesc<bf16[16, 32]>"}
    aligned = {(0,): [["tt.divisibility", 16]]}
    write("store_mapped_sm90.ptx", ASTSource(mapped_store, types, {}, aligned), 90, num_warps=1)


if __name__ == "__main__":
    main()
