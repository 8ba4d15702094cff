// The products of layer.cuh on mma.sync, for compute 8.0 and later, at the precision PRECISION.
// Matrices may have any shape and alignment.
//
// A block owns a square tile of the output: 32 wide with 2 warps, 64 with 4, or 128 with 8, except
// at f32, whose split operands would spill. A warp owns half the tile's rows by 32 of its columns.
// Operands arrive through a ring of stages in shared memory, filled by cp.async, each 64 bytes
// deep. Once the products are done, the ring holds the sums for the epilogue.
//
// A stage is multiplied in slices: one patch of 16 rows, over half the depth. Each slice first
// loads the next one's fragments, so the stage's one barrier comes before its last slice. That
// barrier publishes the next stage, and frees this one for the copies that the next step starts.
#pragma once

#include "image_loader.cuh"
#include "layer.cuh"
#include "loader.cuh"
#include "occupancy.cuh"

// One side of the product: its tiles in each stage, and how this thread fills and reads them.
template <class S, Hand kHand, class Element, int kExtent, int kOffset>
struct Operand {
  using OwnTile = Tile<Element, kExtent, kPortableDepthBytes, S::kRows>;
  using Reader = typename OwnTile::template Reader<kHand>;
  static constexpr int kThreads = 2 * kExtent, kBytes = S::kTiles * OwnTile::kBytes;
  static constexpr bool kOnImages = !std::is_same_v<typename S::Source, Matrix>;
  using Feed = std::conditional_t<kOnImages, ImageFeed<OwnTile, kThreads, S>,
                                  MatrixFeed<OwnTile, kThreads, S>>;

  Feed feed;
  Reader reader;

  DEVICE Operand(const S& side, uint32_t of_tile, uint32_t of_warp, int step)
      : feed(side, of_tile, depth(step)), reader(of_warp) {
    reader.lane_offset = held(reader.lane_offset);
  }

  DEVICE bool has_cursors() const { return feed.has_cursors(); }
  DEVICE void copy_next(uint32_t stage, bool wanted) { feed.copy_next(tile(stage, 0), wanted); }
  DEVICE void copy_any(uint32_t stage, int step) const {
    feed.copy_any(tile(stage, 0), depth(step));
  }

  DEVICE void load(Raw (&stored)[S::kTiles], uint32_t stage, int index, int part) const {
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i) stored[i] = reader.load(tile(stage, i), index, part);
  }

 private:
  static DEVICE uint32_t depth(int step) { return step * OwnTile::kDepth; }
  static DEVICE uint32_t tile(uint32_t stage, int i) {
    return stage + kOffset + i * OwnTile::kBytes;
  }
};

// Tensor cores truncate every term, so a long sum of positive ones shrinks. This takes the upper 16
// bits of each out of them now and then, which leaves them a sum that is 128 times smaller.
template <int kQuads>
struct Carry {
  static constexpr int kEverySteps = 64;
  uint32_t pairs[kQuads][2] = {};

  DEVICE void give_back(float (&sums)[kQuads][4]) const {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      const float2 upper = unpack(kBf16, pairs[i / 2][i % 2]);
      sums[i / 2][i % 2 * 2] += upper.x, sums[i / 2][i % 2 * 2 + 1] += upper.y;
    }
  }

  DEVICE void take(float (&sums)[kQuads][4]) {
    give_back(sums);
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      float* const pair = &sums[i / 2][i % 2 * 2];
      pairs[i / 2][i % 2] = __byte_perm(__float_as_uint(pair[0]), __float_as_uint(pair[1]), 0x7632);
      const float2 upper = unpack(kBf16, pairs[i / 2][i % 2]);
      pair[0] -= upper.x, pair[1] -= upper.y;
    }
  }
};

// What fills the stages in a loop of steps.
enum class Filler { kCursors, kLoader, kEither };
template <Filler kFiller>
using By = std::integral_constant<Filler, kFiller>;

template <class Op, int kExtent>
struct Portable {
  using Precision = typename Op::Precision;
  using Element = typename Precision::Element;
  using Fragment = typename Precision::Fragment;
  using Left = Operand<typename Op::Left, Hand::kLeft, Element, kExtent, 0>;
  using Right = Operand<typename Op::Right, Hand::kRight, Element, kExtent, Left::kBytes>;

  static constexpr int kWarps = kExtent / 16, kProducts = Op::Left::kProducts;
  static constexpr int kPatches = kExtent / 32, kSlices = 2 * kPatches;
  static constexpr int kRingBytes = kPortableRingBytes<kExtent>;
  static constexpr int kStageBytes = Left::kBytes + Right::kBytes;
  static constexpr int kStages = kRingBytes / kStageBytes;
  static constexpr bool kCarries = Op::kSecondIsVariance && std::is_same_v<Precision, Tf32>;
  // With few warps, the epilogue's loads must run further ahead.
  static constexpr int kInputRegisters = kExtent == 32 ? 112 : 56;
  // Beside split operands, the cursors of four matrices of images would spill.
  static constexpr bool kFitsCursors =
      !(Left::kOnImages && Precision::kIsSplit && Op::Left::kTiles + Op::Right::kTiles == 4);
  static_assert(kStages >= 3);
  using WarpSums = Sums<kProducts, kPatches, Op::kTotals>;

  static DEVICE uint32_t warp() { return threadIdx.x / 32; }
  static DEVICE uint32_t row_of(uint32_t warp) { return warp / kPatches * (kExtent / 2); }
  static DEVICE uint32_t col_of(uint32_t warp) { return warp % kPatches * 32; }
  // In the first column of tiles, the warps of a row each total one patch of the left operand.
  static DEVICE uint32_t totals_row() { return 16 * warp(); }

  static DEVICE void run(const typename Op::Params& first_group, const Schedule& schedule) {
    extern __shared__ __align__(128) char memory[];
    const uint32_t ring = __cvta_generic_to_shared(memory);
    const Work work(schedule, blockIdx.x, kExtent);
    const typename Op::Params& p = Op::Shapes::of_group(first_group, work.group);
    WarpSums sums;
    multiply(sums, p, work, schedule.steps, ring);
    // The last slice's loads are done after this, and the ring is free.
    __syncthreads();
    if (!sums.combine(schedule, work, warp(), kWarps)) return;
    const uint32_t finisher = uniform_warp();
    Source source(sums, ring);
    finish_column<Op, 16 * kPatches, kInputRegisters>(p, work.row0 + row_of(finisher),
                                                      work.col0 + col_of(finisher), source);
    if constexpr (Op::kTotals) {
      if (work.col0 == 0) Op::finish_totals(p, work.row0 + totals_row(), sums);
    }
  }

  static DEVICE void multiply(WarpSums& sums, const typename Op::Params& p, const Work& work,
                              int steps, uint32_t ring) {
    Left left(Op::left(p), work.row0, row_of(warp()), work.first_step);
    Right right(Op::right(p), work.col0, col_of(warp()), work.first_step);
    // Cursors fill the steps before this one, and the loader the rest.
    const int cursor_end = kFitsCursors && left.has_cursors() && right.has_cursors()
                               ? min(work.end_step, steps - 1)
                               : 0;
    const auto fill_without_cursors = [&](uint32_t stage, int step) {
      if (__builtin_expect(step >= cursor_end && step < work.end_step, false)) {
        left.copy_any(stage, step);
        right.copy_any(stage, step);
      }
    };

    // Empty groups of copies keep the count that the waits rely on.
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) {
      const int step = work.first_step + i;
      left.copy_next(ring + i * kStageBytes, step < cursor_end);
      right.copy_next(ring + i * kStageBytes, step < cursor_end);
      fill_without_cursors(ring + i * kStageBytes, step);
      ptx::commit_copies();
    }
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();

    Raw next_left[Op::Left::kTiles], next_right[2][Op::Right::kTiles];
    const auto load_slice = [&](uint32_t stage, int slice) {
      const int patch = slice % kPatches, part = slice / kPatches;
      left.load(next_left, stage, patch, part);
      if (patch == 0) {
        right.load(next_right[0], stage, 0, part);
        right.load(next_right[1], stage, 1, part);
      }
    };
    load_slice(ring, 0);

    Carry<4 * kPatches> carry;
    const uint32_t last_stage = __shfl_sync(0xffffffffu, ring + (kStages - 1) * kStageBytes, 0);
    uint32_t stage = ring, spare = last_stage;
    const auto take_step = [&](int step, auto by) {
      constexpr Filler kFiller = decltype(by)::value;
      const int filled = step + kStages - 1;
      const bool by_cursors = kFiller == Filler::kCursors || filled < cursor_end;
      if constexpr (kFiller != Filler::kCursors) fill_without_cursors(spare, filled);
      if (__builtin_expect(Op::kTotals && work.col0 == 0, false)) add_to_totals(sums, stage);
      if constexpr (kCarries) {
        if (__builtin_expect(step % carry.kEverySteps == carry.kEverySteps - 1, false))
          carry.take(sums.values[1]);
      }

      Fragment columns[2][kProducts];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const int patch = slice % kPatches;
        Fragment rows[kProducts];
        Op::Left::template convert<Precision>(rows, next_left);
        if (patch == 0) {
          Op::Right::template convert<Precision>(columns[0], next_right[0]);
          Op::Right::template convert<Precision>(columns[1], next_right[1]);
        }
        if (slice == kSlices - 1) {
          ptx::commit_copies();
          ptx::wait_for_copies<kStages - 2>();
          __syncthreads();
          spare = stage;
          stage += stage == last_stage ? (1 - kStages) * kStageBytes : kStageBytes;
        }
        load_slice(stage, (slice + 1) % kSlices);
        if constexpr (kFiller != Filler::kLoader) {
          if (slice == 0) left.copy_next(spare, by_cursors);
          if (slice == kPatches / 2) right.copy_next(spare, by_cursors);
        }
        multiply_slice(sums, patch, rows, columns);
      }
    };
    int step = work.first_step;
    // The cursors and the loader of images each take many registers, so each has its own loop.
    if constexpr (Left::kOnImages && kFitsCursors) {
#pragma unroll 1
      for (; step < cursor_end - (kStages - 1); ++step) take_step(step, By<Filler::kCursors>{});
    }
#pragma unroll 1
    for (; step < work.end_step; ++step)
      take_step(step, By<Left::kOnImages ? Filler::kLoader : Filler::kEither>{});
    if constexpr (kCarries) carry.give_back(sums.values[1]);
  }

  static DEVICE void multiply_slice(WarpSums& sums, int patch, const Fragment (&rows)[kProducts],
                                    const Fragment (&columns)[2][kProducts]) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      Precision::mma(sums.values[0][4 * patch + j], rows[0], columns[j / 2][0], j % 2);
    if constexpr (kProducts == 2) {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        Precision::OfNoise::mma(sums.values[1][4 * patch + j], rows[1], columns[j / 2][1], j % 2);
    }
  }

  static DEVICE void add_to_totals(WarpSums& sums, uint32_t stage) {
    const typename Left::Reader reader(totals_row());
#pragma unroll
    for (int part = 0; part < 2; ++part)
      sums.template add_to_totals<Precision>(reader.load(stage, 0, part));
  }

  // The warp's sums, for `finish_column`. The ring has room for three patches of each warp, so a
  // fourth waits in its registers until the first has been finished.
  struct Source {
    static constexpr int kStaged = kPatches < 3 ? kPatches : 3, kRowsAtOnce = 1;
    using WarpStaging = Staging<kProducts, kStaged>;
    static_assert(kWarps * WarpStaging::kBytes <= kRingBytes);

    const WarpSums& sums;
    WarpStaging staging;

    DEVICE Source(const WarpSums& own, uint32_t ring)
        : sums(own), staging{ring + warp() * WarpStaging::kBytes} {
#pragma unroll
      for (int patch = 0; patch < kStaged; ++patch) staging.write(patch, sums, patch);
      __syncwarp();
    }

    DEVICE void begin(uint32_t turn) const {
      if (kPatches == kStaged || turn != 32) return;
      __syncwarp();
      staging.write(0, sums, kPatches - 1);
      __syncwarp();
    }

    template <int kWidth>
    DEVICE Floats<kWidth> read(int product, uint32_t turn) const {
      const bool is_fourth = kPatches > kStaged && turn >= 48;
      return staging.template read<kWidth>(product, is_fourth ? turn - 48 : turn);
    }

    DEVICE bool holds(uint32_t) const { return true; }

    template <class Outputs>
    DEVICE bool keeps(uint32_t, const Outputs&) const {
      return false;
    }
  };
};

#define PRODUCT(name, Op, E, Shapes, extent)                                               \
  extern "C" __global__                                                                    \
  __launch_bounds__(2 * extent, (kPortableBlocks<extent, PRECISION::kIsSplit>)) void name( \
      const Op<E, Shapes, PRECISION>::Params p, const Schedule s) {                        \
    Portable<Op<E, Shapes, PRECISION>, extent>::run(p, s);                                 \
  }
