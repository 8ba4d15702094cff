// One matrix's tile in shared memory: `kExtent` output rows or columns by `kDepthBytes`.
//
// A tile keeps the orientation that the matrix has in global memory, in 16-byte chunks. Chunks are
// permuted within their row, so that neither the copies nor the fragment loads meet a bank twice.
// For rows of 128 bytes of bf16, that is the permutation of TMA's 128-byte swizzle.
#pragma once

#include "images.cuh"
#include "precision.cuh"

constexpr int kPortableDepthBytes = 64, kHopperDepthBytes = 128;

// Whether a row of the matrix runs along the product's depth, or across it.
enum class Rows { kAlongDepth, kAcrossDepth };

template <class Element, int kExtent, int kDepthBytes, Rows kRows>
struct Tile {
  static constexpr bool kAlong = kRows == Rows::kAlongDepth;
  static constexpr int kSize = sizeof(Element);
  static constexpr int kBytes = kExtent * kDepthBytes;
  static constexpr int kRowBytes = kAlong ? kDepthBytes : kExtent * kSize;
  static constexpr int kRowChunks = kRowBytes / 16;
  static_assert(kAlong || kRowChunks >= 8, "the permutation needs rows of 128 bytes");

  static DEVICE uint32_t offset(uint32_t row, uint32_t chunk) {
    const uint32_t twist = kRowBytes == 64 ? row / 2 % 4 : kSize == 2 ? row % 8 : row % 4 * 2;
    return row * kRowBytes + (chunk ^ twist) * 16;
  }

  // Starts copying the tile at (`first`, `depth`). Whatever lies outside the matrix becomes zero.
  template <int kThreads>
  static DEVICE void copy(uint32_t tile, const Matrix& m, uint32_t first, uint32_t depth) {
    constexpr int kCopyRows = kThreads / kRowChunks, kCopies = kBytes / 16 / kThreads;
    static_assert(kThreads % kRowChunks == 0 && kCopies * kThreads * 16 == kBytes);
    const uint32_t row0 = kAlong ? first : depth, col0 = kAlong ? depth : first;
    if (!m.aligned) return copy_unaligned<kThreads>(tile, m, row0, col0);
    const uint32_t row = threadIdx.x / kRowChunks, chunk = threadIdx.x % kRowChunks;
    const uint32_t col = col0 + chunk * (16 / kSize);
    const uint32_t bytes = min(max(int(m.cols - col), 0), 16 / kSize) * kSize;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t local = row + i * kCopyRows;
      const bool inside = row0 + local < m.rows && bytes != 0;
      const void* from = &at<Element>(m, inside ? row0 + local : 0, inside ? col : 0);
      ptx::copy_async(tile + offset(local, chunk), from, inside ? bytes : 0);
    }
  }

  // cp.async needs aligned rows. These plain stores are published by the same barrier as it is.
  template <int kThreads>
  static DEVICE void copy_unaligned(uint32_t tile, const Matrix& m, uint32_t row0, uint32_t col0) {
    constexpr int kCols = kRowBytes / kSize;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < kBytes / kSize; i += kThreads) {
      const uint32_t row = i / kCols, col = i % kCols;
      const bool inside = row0 + row < m.rows && col0 + col < m.cols;
      const Element value = inside ? at<Element>(m, row0 + row, col0 + col) : Element{0};
      ptx::store_shared(tile + offset(row, col * kSize / 16) + col * kSize % 16, value);
    }
  }

  // The same for images. A thread gathers whole chunks of one row, and its neighbours take the next
  // rows.
  template <int kThreads, class Images>
  static DEVICE void copy(uint32_t tile, const Images& m, uint32_t first, uint32_t depth) {
    constexpr int kTileRows = kBytes / kRowBytes, kPerWord = 4 / kSize;
    static_assert(kThreads % kTileRows == 0);
    const uint32_t row = threadIdx.x % kTileRows;
    const ImageRow<Images> from(m, (kAlong ? first : depth) + row);
#pragma unroll 1
    for (uint32_t chunk = threadIdx.x / kTileRows; chunk < kRowChunks;
         chunk += kThreads / kTileRows) {
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < 4 * kPerWord; ++i) {
        uint32_t index;
        const bool found = from.find((kAlong ? depth : first) + chunk * 4 * kPerWord + i, index);
        const uint32_t bits = found ? from.template element<Element>(index) : 0;
        words[i / kPerWord] |= bits << i % kPerWord * 16;
      }
      ptx::store_shared(tile + offset(row, chunk), words);
    }
  }

  // Loads outputs `first` to `first + 15` over one part, of 32 bytes, of the tile's depth.
  static DEVICE Raw fragment(uint32_t tile, uint32_t first, uint32_t part) {
    const uint32_t lane = threadIdx.x % 32;
    Raw raw;
    if constexpr (kAlong) {
      ptx::load_matrices(raw.r, tile + offset(first + lane % 16, part * 2 + lane / 16));
    } else if constexpr (kSize == 2) {
      const uint32_t depth = part * 16 + lane / 16 * 8 + lane % 8;
      ptx::load_matrices_transposed(raw.r, tile + offset(depth, first / 8 + lane / 8 % 2));
    } else {
      // ldmatrix cannot transpose 32-bit values.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t depth = part * 8 + i / 2 * 4 + lane % 4,
                       output = first + i % 2 * 8 + lane / 4;
        raw.r[i] = ptx::load_shared(tile + offset(depth, output / 4) + output % 4 * 4);
      }
    }
    return raw;
  }
};
