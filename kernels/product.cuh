// What the portable and the Hopper mainloops share: a product's sides, its schedule and its sums.
#pragma once

#include "tile.cuh"

// How a side gets its operand of the second product from its operand of the first.
enum class Second {
  kNone,     // there is no second product
  kOther,    // it is another matrix
  kSquare,   // it is the first, squared
  kProduct,  // it is the first times another matrix
};

template <Rows kRowsOfSide, Second kSecondOfSide, class M>
struct Side {
  static constexpr Rows kRows = kRowsOfSide;
  static constexpr Second kSecond = kSecondOfSide;
  static constexpr int kProducts = kSecond == Second::kNone ? 1 : 2;
  static constexpr int kTiles = kSecond == Second::kOther || kSecond == Second::kProduct ? 2 : 1;
  static constexpr bool kComputed = kSecond == Second::kSquare || kSecond == Second::kProduct;
  using Source = M;

  const M& first;
  const M& other;

  DEVICE const M& matrix(int tile) const { return tile == 0 ? first : other; }

  // From a fragment of each tile to one for each product.
  template <class Precision>
  static DEVICE void convert(typename Precision::Fragment (&fragments)[kProducts],
                             const Raw (&stored)[kTiles]) {
    fragments[0] = Precision::convert(stored[0]);
    if constexpr (kProducts == 2) {
      Raw second = stored[kTiles - 1];
      if constexpr (kComputed) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          second.r[i] = kTiles == 2 ? Precision::multiply(stored[0].r[i], second.r[i])
                                    : Precision::square(second.r[i]);
        }
      }
      fragments[1] = Precision::convert(second);
    }
  }
};

// One output tile of one group's product, over the whole depth or one part of it.
struct Work {
  uint32_t group, row0, col0;
  int first_step, end_step;
  bool is_split;
  // If it is: which of the split tiles this is, and which of its parts.
  uint32_t split_tile, split;

  DEVICE Work(const Schedule& s, uint32_t piece, uint32_t extent)
      : is_split(piece >= s.whole_tiles) {
    const uint32_t past_whole = is_split ? piece - s.whole_tiles : 0;
    split_tile = past_whole / s.splits, split = past_whole % s.splits;
    first_step = split * s.steps_per_split;
    end_step = is_split ? min(first_step + s.steps_per_split, s.steps) : s.steps;

    // Tiles walk down bands of 8 rows, so that those running together share operands in L2.
    const uint32_t tile = min(piece, s.whole_tiles) + split_tile;
    group = tile / (s.tile_rows * s.tile_cols);
    const uint32_t own = tile - group * s.tile_rows * s.tile_cols;
    const uint32_t band = own / (8 * s.tile_cols), within = own % (8 * s.tile_cols);
    const uint32_t height = min(s.tile_rows - 8 * band, 8u);
    row0 = (8 * band + within % height) * extent;
    col0 = within / height * extent;
  }
};

// One warp's sums: `kPatches` of 16 rows by 32 columns, for each product.
template <int kProducts, int kPatches, bool kTotals>
struct Sums {
  static constexpr int kSumQuads = kProducts * kPatches * 4;
  static constexpr int kQuads = kSumQuads + kTotals;

  // Each four of the second index are a patch.
  float values[kProducts][kPatches * 4][4] = {};
  // In the first two: this lane's share of the sums of 16 rows of the left operand.
  float totals[4] = {};

  template <class Precision>
  DEVICE void add_to_totals(const Raw& left) {
    totals[0] += Precision::total(left.r[0]) + Precision::total(left.r[2]);
    totals[1] += Precision::total(left.r[1]) + Precision::total(left.r[3]);
  }

  // Calls `visit(row, total)` once for each of those 16 rows. The whole warp must call it.
  template <class Visit>
  DEVICE void for_each_total(Visit visit) const {
    const float upper = sum_lanes<4>(totals[0]), lower = sum_lanes<4>(totals[1]);
    const uint32_t lane = threadIdx.x % 32;
    if (lane % 4 < 2) visit(lane / 4 + lane % 4 * 8, lane % 4 == 0 ? upper : lower);
  }

  // Split-K. Each warp leaves its part in the workspace, and whichever arrives last adds all parts
  // in their own order, so the result does not depend on timing. Returns whether that is this warp.
  DEVICE bool combine(const Schedule& s, const Work& work, uint32_t warp, uint32_t warps) {
    if (__builtin_expect(!work.is_split, true)) return true;
    const uint32_t place = work.split_tile * warps + warp, lane = threadIdx.x % 32;
    float4* parts = s.parts + place * s.splits * (kQuads * 32) + lane;
    float4* const own = parts + work.split * (kQuads * 32);
    for_each_quad([&](int i, float (&quad)[4]) {
      __stcg(own + i * 32, make_float4(quad[0], quad[1], quad[2], quad[3]));
      quad[0] = quad[1] = quad[2] = quad[3] = 0.0f;
    });
    __threadfence();
    __syncwarp();
    // The counter wraps to zero, ready for the next launch.
    const uint32_t earlier = lane == 0 ? atomicInc(s.arrivals + place, s.splits - 1) : 0;
    if (__shfl_sync(0xffffffffu, earlier, 0) != s.splits - 1) return false;
    __threadfence();
#pragma unroll 1
    for (uint32_t split = 0; split < s.splits; ++split, parts += kQuads * 32) {
      for_each_quad([&](int i, float (&quad)[4]) {
        const float4 part = __ldcg(parts + i * 32);
        quad[0] += part.x, quad[1] += part.y, quad[2] += part.z, quad[3] += part.w;
      });
    }
    return true;
  }

 private:
  template <class Visit>
  DEVICE void for_each_quad(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSumQuads; ++i) visit(i, values[i / (kPatches * 4)][i % (kPatches * 4)]);
    if constexpr (kTotals) visit(kSumQuads, totals);
  }
};
