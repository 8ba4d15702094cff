// One matrix's tile in shared memory: `kExtent` output rows or columns by `kDepthBytes`.
//
// A tile keeps the orientation that the matrix has in global memory, in 16-byte chunks. Chunks are
// permuted within their row, so that neither the copies nor the fragment loads meet a bank twice.
// For rows of 128 bytes of bf16, that is the permutation of TMA's 128-byte swizzle.
#pragma once

#include "precision.cuh"

constexpr int kPortableDepthBytes = 64, kHopperDepthBytes = 128;

// Whether a row of the matrix runs along the product's depth, or across it.
enum class Rows { kAlongDepth, kAcrossDepth };

// Which operand of the mma a fragment is. That decides the order of its registers.
enum class Hand { kLeft, kRight };

template <class TileElement, int kExtent, int kDepthBytes, Rows kRows>
struct Tile {
  using Element = TileElement;
  static constexpr bool kAlong = kRows == Rows::kAlongDepth;
  static constexpr int kSize = sizeof(Element);
  static constexpr int kBytes = kExtent * kDepthBytes;
  static constexpr int kDepth = kDepthBytes / kSize;
  static constexpr int kRowBytes = kAlong ? kDepthBytes : kExtent * kSize;
  static constexpr int kRowChunks = kRowBytes / 16;
  static_assert(kRowBytes >= 128 || (kRowBytes == 64 && (kAlong || kSize == 2)));

  static DEVICE uint32_t offset(uint32_t row, uint32_t chunk) {
    const uint32_t twist = kRowBytes == 64 ? row / 2 % 4 : kSize == 2 ? row % 8 : row % 4 * 2;
    return row * kRowBytes + (chunk ^ twist) * 16;
  }

  // Loads a warp's fragments from any tile of this kind. Each is 16 outputs by one part of the
  // depth, of 32 bytes.
  template <Hand kHand>
  struct Reader {
    // Where this lane's share of the first fragment lies.
    uint32_t lane_offset;

    // `first` is the warp's first output, and a multiple of its count of outputs.
    DEVICE explicit Reader(uint32_t first) {
      const uint32_t lane = threadIdx.x % 32;
      const uint32_t output = first + 8 * output_half(lane / 8);
      if constexpr (kAlong) {
        lane_offset = offset(output + lane % 8, depth_half(lane / 8));
      } else if constexpr (kSize == 2) {
        lane_offset = offset(8 * depth_half(lane / 8) + lane % 8, output / 8);
      } else {
        lane_offset = offset(lane % 4, first / 4 + lane / 16) + lane / 4 % 4 * 4;
      }
    }

    DEVICE Raw load(uint32_t tile, int index, int part) const {
      Raw raw;
      if constexpr (kAlong) {
        ptx::load_matrices(raw.r, moved(tile, 16 * index, 2 * part));
      } else if constexpr (kSize == 2) {
        ptx::load_matrices_transposed(raw.r, moved(tile, 16 * part, 2 * index));
      } else {
        // ldmatrix cannot transpose 32-bit values.
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = 8 * part + 4 * depth_half(i);
          raw.r[i] = ptx::load_shared(moved(tile, row, 4 * index + 2 * output_half(i)));
        }
      }
      return raw;
    }

   private:
    // What register `i` holds. An mma needs each operand in adjacent registers.
    static DEVICE uint32_t output_half(uint32_t i) { return kHand == Hand::kLeft ? i % 2 : i / 2; }
    static DEVICE uint32_t depth_half(uint32_t i) { return kHand == Hand::kLeft ? i / 2 : i % 2; }

    // Such rows leave the twist as it is, and such chunks share no bit with the lane's own. So all
    // but the XOR becomes the instruction's constant.
    DEVICE uint32_t moved(uint32_t tile, int rows, int chunks) const {
      return tile + (lane_offset ^ chunks % 8 * 16) + (rows * kRowBytes + chunks / 8 * 128);
    }
  };
};
