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

  const M& first;
  const M& other;

  // Loads a fragment for each product from consecutive tiles, and returns the first as stored.
  template <class Precision, class Tile>
  static DEVICE Raw load(typename Precision::Fragment (&fragments)[kProducts], uint32_t tiles,
                         uint32_t tile_bytes, uint32_t first, int part) {
    const Raw raw = Tile::fragment(tiles, first, part);
    fragments[0] = Precision::convert(raw);
    if constexpr (kProducts == 2) {
      Raw second = kTiles == 2 ? Tile::fragment(tiles + tile_bytes, first, part) : raw;
      if constexpr (kComputed) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          second.r[i] = kTiles == 2 ? Precision::multiply(raw.r[i], second.r[i])
                                    : Precision::square(raw.r[i]);
        }
      }
      fragments[1] = Precision::convert(second);
    }
    return raw;
  }
};

// The ring of stages holds this many tiles; src/cuda/plan.rs sizes shared memory by it.
constexpr int kRingTiles = 12;

// One output tile of one group's product, over one part of the depth.
struct Work {
  uint32_t tile, split, group, row0, col0;
  int first_step, end_step;

  // Tiles walk down bands of 8 rows, so that those running together share operands in L2.
  DEVICE Work(const Schedule& s, uint32_t index, uint32_t extent)
      : tile(index / s.splits), split(index % s.splits), group(tile / (s.tile_rows * s.tile_cols)) {
    const uint32_t own = tile - group * s.tile_rows * s.tile_cols;
    const uint32_t band = own / (8 * s.tile_cols), within = own % (8 * s.tile_cols);
    const uint32_t height = min(s.tile_rows - 8 * band, 8u);
    row0 = (8 * band + within % height) * extent;
    col0 = within / height * extent;
    first_step = split * s.steps_per_split;
    end_step = min(first_step + s.steps_per_split, s.steps);
  }
};

// One warp's sums: `kStrips` of 16 rows by `kSpans` of 32 columns, for each product.
template <int kProducts, int kStrips, int kSpans, bool kTotals>
struct Sums {
  static constexpr int kOctets = 2 * kStrips * kSpans;
  static constexpr int kQuads = kStrips * (4 * kProducts * kSpans + kTotals);

  uint32_t row0, col0;
  float values[kProducts][kStrips][4 * kSpans][4] = {};
  // The left operand's row sums, in each strip's first two values.
  float left_totals[kStrips][4] = {};

  DEVICE Sums(uint32_t row, uint32_t col) : row0(row), col0(col) {}

  // The warps of the first columns see each element of the left operand exactly once.
  DEVICE bool owns_totals() const { return kTotals && col0 == 0; }

  template <class Precision>
  DEVICE void add_to_totals(int strip, const Raw& left) {
    if (!owns_totals()) return;
    left_totals[strip][0] += Precision::total(left.r[0]) + Precision::total(left.r[2]);
    left_totals[strip][1] += Precision::total(left.r[1]) + Precision::total(left.r[3]);
  }

  // Split-K. Each warp leaves its part in the workspace, and whichever arrives last adds all parts
  // in their own order, so the result does not depend on timing. Returns whether that is this warp.
  DEVICE bool combine(const Schedule& s, const Work& work, uint32_t warp, uint32_t warps) {
    if (s.splits == 1) return true;
    const uint32_t place = work.tile * warps + warp, lane = threadIdx.x % 32;
    float4* const parts = s.parts + place * s.splits * (kQuads * 32) + lane;
    for_each_quad([&](int i, float (&quad)[4]) {
      __stcg(parts + (work.split * kQuads + i) * 32,
             make_float4(quad[0], quad[1], quad[2], quad[3]));
      quad[0] = quad[1] = quad[2] = quad[3] = 0.0f;
    });
    __threadfence();
    __syncwarp();
    // The counter wraps to zero, ready for the next launch.
    const uint32_t earlier = lane == 0 ? atomicInc(s.arrivals + place, s.splits - 1) : 0;
    if (__shfl_sync(0xffffffffu, earlier, 0) != s.splits - 1) return false;
    __threadfence();
#pragma unroll 1
    for (uint32_t split = 0; split < s.splits; ++split) {
      for_each_quad([&](int i, float (&quad)[4]) {
        const float4 part = __ldcg(parts + (split * kQuads + i) * 32);
        quad[0] += part.x, quad[1] += part.y, quad[2] += part.z, quad[3] += part.w;
      });
    }
    return true;
  }

  // Calls `visit(row, col, first, second)` for each of this thread's octets within `rows` x `cols`.
  // With one product, `second` is the first again. `kRolled` keeps a long `visit` to one copy.
  template <bool kRolled = false, class Visit>
  DEVICE void for_each_octet(uint32_t rows, uint32_t cols, Visit visit) const {
#pragma unroll(kRolled ? 1 : kOctets)
    for (int i = 0; i < kOctets; ++i) {
      // Registers cannot be indexed, so a rolled loop picks its octet out of all of them.
      Octet first = octet(0, 0), second = octet(kProducts - 1, 0);
#pragma unroll
      for (int j = 1; j < kOctets; ++j) {
        if (i == j) first = octet(0, j), second = octet(kProducts - 1, j);
      }
      const uint32_t col = col0 + i % kSpans * 32 + threadIdx.x % 4 * 2;
      if (row(i / kSpans) < rows && col < cols) visit(row(i / kSpans), col, first, second);
    }
  }

  // Calls `visit(row, total)` once for each row below `rows`. The whole warp must call it.
  template <class Visit>
  DEVICE void for_each_total(uint32_t rows, Visit visit) const {
    if (!owns_totals()) return;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const float total = sum_lanes<4>(left_totals[i / 2][i % 2]);
      if (threadIdx.x % 4 == 0 && row(i) < rows) visit(row(i), total);
    }
  }

 private:
  DEVICE uint32_t row(int i) const { return row0 + 8 * i + threadIdx.x % 32 / 4; }

  DEVICE Octet octet(int product, int index) const {
    const int i = index / kSpans, span = index % kSpans;
    Octet result;
#pragma unroll
    for (int j = 0; j < 8; ++j)
      result.values[j] = values[product][i / 2][4 * span + j / 2][i % 2 * 2 + j % 2];
    return result;
  }

  template <class Visit>
  DEVICE void for_each_quad(Visit visit) {
    constexpr int kAcross = 4 * kSpans, kSums = kProducts * kStrips * kAcross;
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      visit(i, values[i / kAcross / kStrips][i / kAcross % kStrips][i % kAcross]);
#pragma unroll
    for (int i = kSums; i < kQuads; ++i) visit(i, left_totals[i - kSums]);
  }
};
