// The products of layer.cuh on mma.sync, for compute 8.0 and later, at the precision PRECISION.
// Matrices may have any shape and alignment.
//
// A block owns a square tile of the output: 64 wide with 4 warps, or 128 wide with 8, except at
// f32, whose split operands would spill. A warp owns half the tile's rows by 32 of its columns.
// Operands arrive through a ring of stages in shared memory, filled by cp.async, each 64 bytes
// deep.
#pragma once

#include "layer.cuh"

template <class Op, int kExtent, class Precision = PRECISION>
struct Portable {
  using Left = typename Op::Left;
  using Right = typename Op::Right;
  template <class S>
  using TileOf = Tile<typename Precision::Element, kExtent, kPortableDepthBytes, S::kRows>;

  static constexpr int kThreads = 2 * kExtent, kProducts = Left::kProducts;
  static constexpr int kTileBytes = TileOf<Left>::kBytes;
  static constexpr int kStageBytes = (Left::kTiles + Right::kTiles) * kTileBytes;
  static constexpr int kStages = kRingTiles * kTileBytes / kStageBytes;
  static constexpr int kDepth = kPortableDepthBytes / sizeof(typename Precision::Element);
  static constexpr int kStrips = kExtent / 2 / 16;
  static_assert(kStages >= 3);
  using WarpSums = Sums<kProducts, kStrips, 1, Op::kTotals>;

  static DEVICE uint32_t warp_row() { return threadIdx.x / kExtent * (kExtent / 2); }
  static DEVICE uint32_t warp_col() { return threadIdx.x % kExtent / 32 * 32; }

  static DEVICE void run(const typename Op::Params& first_group, const Schedule& schedule) {
    extern __shared__ __align__(128) char ring[];
    const uint32_t base = __cvta_generic_to_shared(ring);
    const Work work(schedule, blockIdx.x, kExtent);
    const typename Op::Params& p = Op::Shapes::of_group(first_group, work.group);
    const auto fill = [&](int step, int stage) {
      if (step < work.end_step) {
        const uint32_t to = base + stage * kStageBytes;
        copy(Op::left(p), to, work.row0, step * kDepth);
        copy(Op::right(p), to + Left::kTiles * kTileBytes, work.col0, step * kDepth);
      }
      // Empty groups keep the count that the wait relies on.
      ptx::commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) fill(work.first_step + stage, stage);

    WarpSums sums(work.row0 + warp_row(), work.col0 + warp_col());
#pragma unroll 1
    for (int step = work.first_step, stage = 0, spare = kStages - 1; step < work.end_step; ++step) {
      // The barrier publishes this step's stage, and frees the one that the last step read.
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
      multiply(sums, base + stage * kStageBytes, 0);
      // The copies' address arithmetic runs while the tensor cores work through the first half.
      fill(step + kStages - 1, spare);
      multiply(sums, base + stage * kStageBytes, 1);
      spare = stage;
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    if (sums.combine(schedule, work, threadIdx.x / 32, kThreads / 32)) Op::epilogue(p, sums);
  }

  template <class S>
  static DEVICE void copy(const S& side, uint32_t to, uint32_t first, uint32_t depth) {
    TileOf<S>::template copy<kThreads>(to, side.first, first, depth);
    if constexpr (S::kTiles == 2)
      TileOf<S>::template copy<kThreads>(to + kTileBytes, side.other, first, depth);
  }

  static DEVICE void multiply(WarpSums& sums, uint32_t stage, int half) {
    typename Precision::Fragment left[kProducts], right[2][kProducts];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      Right::template load<Precision, TileOf<Right>>(right[j], stage + Left::kTiles * kTileBytes,
                                                     kTileBytes, warp_col() + 16 * j, half);
    }
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const Raw raw = Left::template load<Precision, TileOf<Left>>(left, stage, kTileBytes,
                                                                   warp_row() + 16 * i, half);
      sums.template add_to_totals<Precision>(i, raw);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        Precision::mma(sums.values[0][i][j], left[0], right[j / 2][0], j % 2);
      if constexpr (kProducts == 2) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          Precision::OfNoise::mma(sums.values[1][i][j], left[1], right[j / 2][1], j % 2);
      }
    }
  }
};

#define PRODUCT(name, Op, E, Shapes, extent)                                                      \
  extern "C" __global__ __launch_bounds__(2 * extent, 1) void name(const Op<E, Shapes>::Params p, \
                                                                   const Schedule s) {            \
    Portable<Op<E, Shapes>, extent>::run(p, s);                                                   \
  }
