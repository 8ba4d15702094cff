// The products of convolution.cuh for groups of up to four channels a side, as in a depthwise
// layer, at the precision PRECISION. Such a group would leave a tile of the tensor cores all but
// empty, so these use plain multiplications, on operands that are rounded in the same way.
//
// Blocks have 256 threads. Neighbouring threads take neighbouring channels if those are last, and
// else neighbouring rows. In `forward` and `backward_input` a thread makes four rows of one
// channel. In `backward_weight` it sums 3x3 taps of one kernel over some positions.

#include "convolution.cuh"
#include "occupancy.cuh"

// One value for the first product, and one for the second.
struct Pair {
  float first, second;

  DEVICE void add_product(const Pair& a, const Pair& b) {
    first = fmaf(a.first, b.first, first);
    second = fmaf(a.second, b.second, second);
  }
};

// What the tensor cores would make of a fragment's first value.
template <class P>
DEVICE float first_value(const typename P::Fragment& fragment) {
  if constexpr (P::kIsSplit) {
    return __uint_as_float(fragment.high.r[0]);
  } else if constexpr (P::kType == kF32) {
    return __uint_as_float(fragment.r[0] & 0xffffe000u);
  } else {
    return unpack(P::kType, fragment.r[0]).x;
  }
}

// A side's factors. `read(i)` gives the bits of an element of its matrix `i`.
template <class P, class S, class Read>
DEVICE Pair factors(Read read) {
  Raw stored[S::kTiles] = {};
#pragma unroll
  for (int i = 0; i < S::kTiles; ++i) stored[i].r[0] = read(i);
  typename P::Fragment fragments[S::kProducts];
  S::template convert<P>(fragments, stored);
  return {first_value<P>(fragments[0]),
          first_value<typename P::OfNoise>(fragments[S::kProducts - 1])};
}

template <class P, class S>
DEVICE Pair image_factors(const S& side, uint32_t image, const Spot& spot) {
  return factors<P, S>([&](int i) -> uint32_t {
    return spot.inside ? at<typename P::Element>(planes_of(side.matrix(i)), image, spot) : 0;
  });
}

template <class P, class S>
DEVICE Pair weight_factors(const S& side, uint32_t col, uint32_t depth) {
  if constexpr (std::is_same_v<typename S::Source, Matrix>) {
    return factors<P, S>(
        [&](int i) { return at<typename P::Element>(side.matrix(i), col, depth); });
  } else {
    const Position tap = position_of(side.first, depth);
    return image_factors<P>(side, tap.image, Spot{tap.y, tap.x, col, true});
  }
}

// An op's epilogue, on one output.
template <class Op>
DEVICE void finish(const typename Op::Params& p, uint32_t row, uint32_t col, const Pair& sums) {
  using Epilogue = typename Op::Epilogue;
  const Ragged<Op::kWidth> place(row, col, 1);
  const Epilogue epilogue(p, Ragged<Op::kWidth>(0, col, 1));
  typename Epilogue::Outputs outputs;
  if constexpr (Op::kSecondIsVariance) {
    // LRT's epilogue would trade its noise within the warp. The first word serves columns 0 to 7, a
    // pair to each call.
    const Words words = epilogue.philox.spaced(p.noise.row_offset + row, p.group, col);
    const Draw pair = draw({sums.second, sums.second}, words);
    const float noise = col % 2 ? pair.noise.values[1] : pair.noise.values[0];
    outputs.octets[0] = Octet{sums.first + noise} + epilogue.bias;
    outputs.octets[1] = {col % 2 ? pair.r.values[1] : pair.r.values[0]};
    activate(p.activation, outputs.octets[0]);
  } else {
    typename Epilogue::Inputs inputs;
    if constexpr (!std::is_empty_v<typename Epilogue::Inputs>) inputs = Epilogue::load(p, place);
    const float second = Op::Left::kProducts == 2 ? sums.second : sums.first;
    outputs = epilogue.compute(p, row, inputs, {sums.first}, {second});
  }
  Epilogue::store(p, place, outputs);
}

// A patch of a side's matrices, by where its first tap lies. That may be in the padding.
template <class P, class S>
struct Patch {
  uint32_t y, x;
  uint64_t corners[S::kTiles];

  Patch() = default;

  DEVICE Patch(const S& side, uint32_t row) {
    const Position position = position_of(side.first, row);
    const Spot corner = spot_of(side.first, position, Tap{});
    y = corner.y, x = corner.x;
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i)
      corners[i] =
          ptx::opaque_address(corner_address(side.matrix(i).planes, position.image, corner));
  }

  DEVICE Pair factors_at(const S& side, const Tap& tap) const {
    const Patches& patches = side.first;
    const int32_t down = tap.y * patches.y.dilation, across = tap.x * patches.x.dilation;
    const bool inside = (y + down < patches.y.size) & (x + across < patches.x.size);
    return factors<P, S>([&](int i) -> uint32_t {
      const Planes& m = side.matrix(i).planes;
      const int64_t offset =
          int64_t{down} * m.y_pitch + int64_t{across} * m.x_pitch + tap.channel * m.channel_pitch;
      const uint64_t from = corners[i] + offset;
      return inside ? __ldg(reinterpret_cast<const typename P::Element*>(from)) : 0;
    });
  }
};

// `forward` and `backward_input`. A thread's rows share each load of a weight.
template <class Op>
DEVICE void slide(const typename Op::Params& first_group, const NarrowGrid& grid) {
  using P = typename Op::Precision;
  const uint32_t rows = Op::rows(first_group), cols = Op::cols(first_group);
  const uint32_t band_rows = kNarrowRows * grid.lanes, bands = (rows + band_rows - 1) / band_rows;
  for_each_element(bands, grid.channels * grid.lanes, [&](uint32_t band, uint32_t item) {
    const uint32_t channel = item / grid.lanes, col = channel % cols;
    const uint32_t first_row = band * band_rows + item % grid.lanes;
    const typename Op::Params p = Op::Shapes::of_group(first_group, channel / cols);
    const auto left = Op::left(p);
    Patch<P, typename Op::Left> patches[kNarrowRows];
#pragma unroll
    for (int i = 0; i < kNarrowRows; ++i)
      patches[i] = {left, min(first_row + i * grid.lanes, rows - 1)};

    Pair sums[kNarrowRows] = {};
#pragma unroll 1
    for (uint32_t depth = 0; depth < columns(left.first); ++depth) {
      const Tap tap = tap_of(left.first, depth, left.first.tap_by_tap);
      const Pair weight = weight_factors<P>(Op::right(p), col, depth);
#pragma unroll
      for (int i = 0; i < kNarrowRows; ++i)
        sums[i].add_product(patches[i].factors_at(left, tap), weight);
    }

    // Shifting the sums keeps them in registers, and the epilogue's code to one copy.
#pragma unroll 1
    for (uint32_t row = first_row, i = 0; i < kNarrowRows && row < rows; row += grid.lanes, ++i) {
      finish<Op>(p, row, col, sums[0]);
#pragma unroll
      for (int j = 1; j < kNarrowRows; ++j) sums[j - 1] = sums[j];
    }
  });
}

// `backward_weight`. As `Work` counts them, a tile's row is a run of output channels, and its
// column one input channel's square of taps. In a step each thread takes one position.
template <class Op>
struct Correlation {
  using P = typename Op::Precision;
  using Params = typename Op::Params;
  static constexpr int kTaps = kNarrowSide * kNarrowSide, kProducts = Op::Left::kProducts;
  using OwnSums = Sums<kProducts, 1, true>;

  static DEVICE void run(const Params& first_group, const NarrowGrid& grid,
                         const Schedule& schedule) {
    const Work work(schedule, blockIdx.x, 1);
    const uint32_t block_channels = 32 / grid.lanes, group_outputs = Op::rows(first_group);
    const uint32_t channel = work.row0 * block_channels + threadIdx.x % block_channels;
    // Threads past the last channel repeat it, and write nothing.
    const uint32_t read_channel = min(channel, grid.channels - 1);
    const uint32_t output = read_channel % group_outputs;
    const Params p = Op::Shapes::of_group(first_group, read_channel / group_outputs);
    const Tap corner = corner_of(grid, work.col0);

    OwnSums sums;
    const uint32_t step_rows = kBlockThreads / block_channels;
    const uint32_t end = min(work.end_step * step_rows, p.g.rows);
#pragma unroll 1
    for (uint32_t row = work.first_step * step_rows + threadIdx.x / block_channels; row < end;
         row += step_rows) {
      add_position(sums, p, position_of(p.x, row), output, corner);
    }
    sum_over_block(sums, block_channels);
    if (threadIdx.x >= 32 || !sums.combine(schedule, work, 0, 1)) return;
    if (threadIdx.x >= block_channels || channel >= grid.channels) return;
    finish_taps(p, grid, output, corner, sums);
    if (work.col0 == 0) finish_bias(p, output, sums.totals[0]);
  }

 private:
  static DEVICE Tap corner_of(const NarrowGrid& grid, uint32_t col) {
    const uint32_t down = (grid.kernel_size[0] + kNarrowSide - 1) / kNarrowSide;
    const uint32_t across = (grid.kernel_size[1] + kNarrowSide - 1) / kNarrowSide;
    return {col / across % down * kNarrowSide, col % across * kNarrowSide, col / across / down};
  }

  static DEVICE Tap tap_at(const Tap& corner, int i) {
    return {corner.y + i / kNarrowSide, corner.x + i % kNarrowSide, corner.channel};
  }

  // Taps past the kernel's edge are summed too, and dropped.
  static DEVICE void add_position(OwnSums& sums, const Params& p, const Position& position,
                                  uint32_t output, const Tap& corner) {
    const Spot spot{position.y, position.x, output, true};
    const Pair g = image_factors<P>(Op::left(p), position.image, spot);
    sums.totals[0] += P::total(at<typename P::Element>(p.g, position.image, spot));
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const Spot under_tap = spot_of(p.x, position, tap_at(corner, i));
      const Pair x = image_factors<P>(Op::right(p), position.image, under_tap);
      sums.values[0][i / 4][i % 4] += g.first * x.first;
      if constexpr (kProducts == 2) sums.values[1][i / 4][i % 4] += g.second * x.second;
    }
  }

  template <class Visit>
  static DEVICE void for_each_sum(OwnSums& sums, Visit visit) {
#pragma unroll
    for (int i = 0; i < kProducts * kTaps; ++i)
      visit(i, sums.values[i / kTaps][i % kTaps / 4][i % kTaps % 4]);
    visit(kProducts * kTaps, sums.totals[0]);
  }

  // Gives each of the first `block_channels` threads the sums of its channel.
  static DEVICE void sum_over_block(OwnSums& sums, uint32_t block_channels) {
    __shared__ float of_threads[kProducts * kTaps + 1][kBlockThreads];
    for_each_sum(sums, [&](int i, float& sum) { of_threads[i][threadIdx.x] = sum; });
    __syncthreads();
    if (threadIdx.x >= 32) return;
#pragma unroll 1
    for (uint32_t other = threadIdx.x + 32; other < kBlockThreads; other += 32)
      for_each_sum(sums, [&](int i, float& sum) { sum += of_threads[i][other]; });
#pragma unroll 1
    for (uint32_t distance = 16; distance >= block_channels; distance /= 2)
      for_each_sum(sums,
                   [&](int, float& sum) { sum += __shfl_xor_sync(0xffffffffu, sum, distance); });
  }

  static DEVICE void finish_taps(const Params& p, const NarrowGrid& grid, uint32_t output,
                                 const Tap& corner, const OwnSums& sums) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const Tap tap = tap_at(corner, i);
      if (tap.y >= grid.kernel_size[0] || tap.x >= grid.kernel_size[1]) continue;
      const uint32_t index = tap.y * grid.kernel_size[1] + tap.x, run = p.x.run.value;
      const uint32_t col = p.x.tap_by_tap ? index * run + tap.channel : tap.channel * run + index;
      const Pair own{sums.values[0][i / 4][i % 4], sums.values[kProducts - 1][i / 4][i % 4]};
      finish<Op>(p, output, col, own);
    }
  }
};

#define SLIDE(name, Op, E)                                                               \
  KERNEL name(const Op<E, Convolution<E>, PRECISION>::Params p, const NarrowGrid grid) { \
    slide<Op<E, Convolution<E>, PRECISION>>(p, grid);                                    \
  }
#define CORRELATE(name, Op, E)                                                                   \
  KERNEL name(const ConvolutionWeightParams p, const NarrowGrid grid, const Schedule schedule) { \
    Correlation<Op<E, Convolution<E>, PRECISION>>::run(p, grid, schedule);                       \
  }

ESTIMATORS(SLIDE, forward, Forward)
ESTIMATORS(SLIDE, backward_input, BackwardInput)
ESTIMATORS(CORRELATE, backward_weight, BackwardWeight)
