// Reading and writing matrices in global memory. Offsets are 64-bit.
#pragma once

#include <type_traits>

#include "params.cuh"
#include "ptx.cuh"

DEVICE bool present(const Matrix& m) { return m.rows != 0; }

// Whether an operand allows 16-byte accesses, as one that is absent does.
DEVICE bool is_aligned(const Matrix& m) { return m.aligned | !present(m); }
DEVICE bool is_aligned(const Planes& m) { return m.piece_bytes == 16 || m.rows == 0; }

template <class... Operands>
DEVICE bool all_aligned(const Operands&... operands) {
  return (is_aligned(operands) & ...);
}

template <class T = float>
DEVICE T& at(const Matrix& m, uint32_t row, uint32_t col) {
  return *reinterpret_cast<T*>(m.data + col * sizeof(T) + row * m.pitch);
}

// Two values of a 16-bit type.
DEVICE float2 unpack(DType dtype, uint32_t pair) {
  if (dtype == kF16) return make_float2(ptx::widen_f16(pair), ptx::widen_f16(pair >> 16));
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

DEVICE uint32_t pack(DType dtype, float low, float high) {
  return dtype == kF16 ? ptx::pack_f16(low, high) : ptx::pack_bf16(low, high);
}

// One element of a matrix of any float type.
DEVICE float load(const Matrix& m, uint32_t row, uint32_t col) {
  return m.dtype == kF32 ? at(m, row, col) : unpack(m.dtype, at<uint16_t>(m, row, col)).x;
}

DEVICE void store(const Matrix& m, uint32_t row, uint32_t col, float value) {
  if (m.dtype == kF32) {
    at(m, row, col) = value;
  } else {
    at<uint16_t>(m, row, col) = pack(m.dtype, value, 0.0f);
  }
}

// Taking it from one lane tells the compiler that all of them agree on it.
DEVICE uint32_t uniform_warp() { return __shfl_sync(0xffffffffu, threadIdx.x / 32, 0); }

// The same value, which the assembler now keeps in a register, and does not work out anew in a
// loop.
DEVICE uint32_t held(uint32_t value) { return __shfl_sync(0xffffffffu, value, threadIdx.x % 32); }
DEVICE uint64_t held_address(uint64_t address) {
  return uint64_t{held(address >> 32)} << 32 | held(address);
}

// The threads of a block in every kernel but the products.
constexpr int kBlockThreads = 256;
#define KERNEL extern "C" __global__ __launch_bounds__(kBlockThreads) void

// Spreads the elements of a matrix over the grid, so that neighbouring threads get neighbouring
// elements whatever the shape. Only the first position costs a division. `kTeam` neighbouring
// threads visit each element together.
template <int kTeam = 1, class Visit>
DEVICE void for_each_element(uint32_t rows, uint32_t cols, Visit visit) {
  if (cols == 0) return;
  const uint32_t thread = (blockIdx.x * kBlockThreads + threadIdx.x) / kTeam;
  const uint32_t stride = gridDim.x * (kBlockThreads / kTeam);
  const uint32_t row_step = stride / cols, col_step = stride % cols;
  for (uint32_t row = thread / cols, col = thread % cols; row < rows;) {
    visit(row, col);
    row += row_step, col += col_step;
    if (col >= cols) col -= cols, ++row;
  }
}

// Combines the values of lanes `kStride` apart within groups of `kLanes`, in a fixed order, and
// gives all of them the result.
template <int kLanes = 32, int kStride = 1, class T, class Combine>
DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance >= kStride; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

template <int kLanes = 32, int kStride = 1, class T>
DEVICE T sum_lanes(T value) {
  return reduce_lanes<kLanes, kStride>(value, [](T a, T b) { return a + b; });
}

// Even lanes get the sum of `first`, and odd ones that of `second`.
template <class T>
DEVICE T sum_both_over_warp(T first, T second) {
  first = sum_lanes(first), second = sum_lanes(second);
  return threadIdx.x % 2 ? second : first;
}

// The same for threads 0 and 1 of a block.
template <class T>
DEVICE T sum_both_over_block(T first, T second) {
  constexpr int kWarps = kBlockThreads / 32;
  __shared__ T of_warps[kWarps][2];
  const T of_warp = sum_both_over_warp(first, second);
  // An earlier call may still be reading.
  __syncthreads();
  if (threadIdx.x % 32 < 2) of_warps[threadIdx.x / 32][threadIdx.x % 2] = of_warp;
  __syncthreads();
  T total = 0;
  if (threadIdx.x < 2) {
    for (int warp = 0; warp < kWarps; ++warp) total += of_warps[warp][threadIdx.x];
  }
  return total;
}
