// Reading and writing matrices in global memory. Offsets are 64-bit.
#pragma once

#include "params.cuh"
#include "ptx.cuh"

DEVICE bool present(const Matrix& m) { return m.rows != 0; }

template <class T = float>
DEVICE T& at(const Matrix& m, uint32_t row, uint32_t col) {
  return reinterpret_cast<T*>(m.data + row * m.pitch)[col];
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
template <bool kOnlyF32 = false>
DEVICE float load(const Matrix& m, uint32_t row, uint32_t col) {
  return kOnlyF32 || m.dtype == kF32 ? at(m, row, col)
                                     : unpack(m.dtype, at<uint16_t>(m, row, col)).x;
}

template <bool kOnlyF32 = false>
DEVICE void store(const Matrix& m, uint32_t row, uint32_t col, float value) {
  if (kOnlyF32 || m.dtype == kF32) {
    at(m, row, col) = value;
  } else {
    at<uint16_t>(m, row, col) = pack(m.dtype, value, 0.0f);
  }
}

// The eight values of one row that a tensor-core thread holds out of 32 columns: four pairs, eight
// columns apart. One Philox call makes the noise of exactly these.
struct Octet {
  float values[8];

  // The column of value `i`, if value 0 is in column `col`.
  static DEVICE uint32_t column(uint32_t col, int i) { return col + i / 2 * 8 + i % 2; }

  template <class Combine>
  DEVICE Octet zip(Octet other, Combine combine) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) other.values[i] = combine(values[i], other.values[i]);
    return other;
  }

  DEVICE Octet operator+(const Octet& other) const {
    return zip(other, [](float a, float b) { return a + b; });
  }
  DEVICE Octet operator*(const Octet& other) const {
    return zip(other, [](float a, float b) { return a * b; });
  }
  DEVICE Octet operator*(float factor) const {
    return zip(*this, [=](float a, float) { return a * factor; });
  }

  static DEVICE bool is_whole(const Matrix& m, uint32_t col) {
    return m.aligned && column(col, 7) < m.cols;
  }

  // Columns past the edge read as zero. `kOnlyF32` leaves out the code for 16-bit types.
  template <bool kOnlyF32 = false>
  static DEVICE Octet read(const Matrix& m, uint32_t row, uint32_t col) {
    Octet octet;
    if (is_whole(m, col) && (kOnlyF32 || m.dtype == kF32)) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const float2 pair = at<float2>(m, row, col / 2 + i * 2);
        octet.values[i] = pair.x, octet.values[i + 1] = pair.y;
      }
    } else if (is_whole(m, col)) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const float2 pair = unpack(m.dtype, at<uint32_t>(m, row, col / 2 + i * 2));
        octet.values[i] = pair.x, octet.values[i + 1] = pair.y;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        octet.values[i] = column(col, i) < m.cols ? load<kOnlyF32>(m, row, column(col, i)) : 0.0f;
      }
    }
    return octet;
  }

  // Columns past the edge are dropped.
  template <bool kOnlyF32 = false>
  DEVICE void write(const Matrix& m, uint32_t row, uint32_t col) const {
    if (is_whole(m, col) && (kOnlyF32 || m.dtype == kF32)) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        at<float2>(m, row, col / 2 + i * 2) = make_float2(values[i], values[i + 1]);
      }
    } else if (is_whole(m, col)) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        at<uint32_t>(m, row, col / 2 + i * 2) = pack(m.dtype, values[i], values[i + 1]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (column(col, i) < m.cols) store<kOnlyF32>(m, row, column(col, i), values[i]);
      }
    }
  }

  // Both are in images.cuh.
  static DEVICE Octet read(const Planes& m, uint32_t row, uint32_t col);
  DEVICE void write(const Planes& m, uint32_t row, uint32_t col) const;
};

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

template <class Visit>
DEVICE void for_each_octet(const Matrix& m, Visit visit) {
  for_each_element(m.rows, (m.cols + 31) / 32 * 4, [&](uint32_t row, uint32_t octet) {
    visit(row, octet / 4 * 32 + octet % 4 * 2);
  });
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
