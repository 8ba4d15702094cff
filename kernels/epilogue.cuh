// From a product's sums to its outputs, for both mainloops.
//
// The sums pass through shared memory. Registers cannot be indexed, so that lets the epilogue be a
// loop; and it gives each lane adjacent columns, for 16-byte accesses. A warp finishes a column of
// patches in turns. In each, a lane has `kWidth` columns of one row, so the warp has `kWidth` rows.
#pragma once

#include "octet.cuh"
#include "product.cuh"

// Where this lane's values lie in a turn.
template <int kWidth>
struct Share {
  uint32_t row = threadIdx.x % 32 * kWidth / 32, col = threadIdx.x * kWidth % 32;
};

// `kPatches` of 16 rows by 32 sums, one below the other, for each product in turn.
template <int kProducts, int kPatches>
struct Staging {
  static constexpr int kRowBytes = 128, kPatchBytes = 16 * kRowBytes;
  static constexpr int kProductBytes = kPatches * kPatchBytes, kBytes = kProducts * kProductBytes;

  // A multiple of `kRowBytes`.
  uint32_t base;

  // Writes one of the warp's patches as patch `to`.
  template <class Sums>
  DEVICE void write(uint32_t to, const Sums& sums, int patch) const {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t own = base + to * kPatchBytes + offset(lane / 4, lane % 4 / 2) + lane % 2 * 8;
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* pair = &sums.values[product][4 * patch + i / 2][i % 2 * 2];
        const uint32_t below = product * kProductBytes + i % 2 * 8 * kRowBytes;
        ptx::store_shared((own ^ i / 2 * 32) + below, pair[0], pair[1]);
      }
    }
  }

  // This lane's share of the turn that starts at `row`.
  template <int kWidth>
  DEVICE Floats<kWidth> read(int product, uint32_t row) const {
    const Share<kWidth> share;
    Stored<kF32, kWidth> sums;
#pragma unroll
    for (int i = 0; i < kWidth; i += 4) {
      const uint32_t own = base + offset(share.row, (share.col + i) / 4);
      ptx::load_shared(&sums.words[i], own + product * kProductBytes + row * kRowBytes);
    }
    return sums.widened();
  }

 private:
  // A write serves four rows at once and a read two, and neither meets a bank twice.
  static DEVICE uint32_t offset(uint32_t row, uint32_t chunk) {
    return row * kRowBytes + (chunk ^ (row % 4 * 2 + row % 2)) * 16;
  }
};

// Runs an op's epilogue on the column of patches at (`row0`, `col0`). The whole warp calls it.
//
// The source gives the sums of `kRows` rows. It may lack some patches, and may take over the
// storing of the outputs, `kRowsAtOnce` rows together. Loads run ahead of their use by as much as
// `kRegisters` can hold.
template <class Op, int kRows, int kRegisters, class Source>
DEVICE void finish_column(const typename Op::Params& p, uint32_t row0, uint32_t col0,
                          Source& source) {
  using Epilogue = typename Op::Epilogue;
  using Inputs = typename Epilogue::Inputs;
  constexpr int kWidth = Op::kWidth;
  constexpr int kFit = std::is_empty_v<Inputs> ? 1 : 4 * kRegisters / int(sizeof(Inputs));
  constexpr int kAhead = kFit >= 4 && kRows >= 4 * kWidth ? 4 : kFit >= 2 ? 2 : 1;
  constexpr int kRowsAhead = kAhead * kWidth;

  const uint32_t rows = Op::rows(p), cols = Op::cols(p);
  if (row0 >= rows || col0 >= cols) return;
  const uint32_t height = min(rows - row0, uint32_t{kRows});
  const uint32_t end =
      (height + Source::kRowsAtOnce - 1) / Source::kRowsAtOnce * Source::kRowsAtOnce;
  const Share<kWidth> share;
  const uint32_t first_row = row0 + share.row, col = col0 + share.col;
  const uint32_t count = col < cols ? min(cols - col, uint32_t{kWidth}) : 0;
  const bool has_whole_rows = Epilogue::is_aligned(p) && cols - col0 >= 32;
  const uint32_t whole_rows = has_whole_rows ? height / kWidth * kWidth : 0;
  // A turn goes by its first row within the column.
  const auto at_turn = [&](uint32_t turn, auto visit) {
    const uint32_t row = first_row + turn;
    if (__builtin_expect(turn < whole_rows && source.holds(turn), true))
      return visit(Whole<kWidth>(row, kRegisters < 48 ? ptx::opaque(col) : col));
    const bool is_wanted = row < rows && source.holds(turn);
    visit(Ragged<kWidth>(row, ptx::opaque(col), ptx::opaque(is_wanted ? count : 0)));
  };

  Inputs inputs[kAhead];
  const auto load = [&](Inputs& to, uint32_t turn) {
    if constexpr (!std::is_empty_v<Inputs>)
      at_turn(turn, [&](auto place) { to = Epilogue::load(p, place); });
  };
#pragma unroll
  for (int i = 0; i < kAhead; ++i) load(inputs[i], i * kWidth);
  const Epilogue epilogue(p, Ragged<kWidth>(0, col, count));
  // Inputs that do not fit twice are at least brought to L2 in time, 16 rows at once.
  const auto prefetch = [&](uint32_t from) {
    if constexpr (Op::kPrefetches && kAhead == 1) {
      const uint32_t lane = threadIdx.x % 32;
      if (lane < 16 && from + lane < height)
        Epilogue::prefetch(p, row0 + from + lane, ptx::opaque(col0));
    }
  };
  prefetch(0);

#pragma unroll 1
  for (uint32_t first = 0; first < end; first += kRowsAhead) {
    source.begin(first);
    if (first % 16 == 0) prefetch(first + 16);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const uint32_t turn = first + i * kWidth;
      const auto sums = source.template read<kWidth>(0, turn);
      const auto second = Op::Left::kProducts == 2 ? source.template read<kWidth>(1, turn) : sums;
      const auto outputs = epilogue.compute(p, first_row + turn, inputs[i], sums, second);
      if (!source.keeps(turn, outputs))
        at_turn(turn, [&](auto place) { Epilogue::store(p, place, outputs); });
      if (kRowsAhead < kRows && first + kRowsAhead < height) load(inputs[i], turn + kRowsAhead);
    }
  }
}
