// From a product's sums to its outputs, for both mainloops.
//
// The sums pass through shared memory. Registers cannot be indexed, so that lets the epilogue be a
// loop; and it gives each lane eight adjacent columns, for 16-byte accesses. A warp finishes a
// column of patches, eight rows at a time: lane 4r + q has columns 8q to 8q + 7 of row r.
#pragma once

#include "octet.cuh"
#include "product.cuh"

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

  // This lane's octet of the eight rows from `8 * turn` on.
  DEVICE Octet read(int product, uint32_t turn) const {
    const uint32_t lane = threadIdx.x % 32;
    Stored<kF32> sums;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t own = base + offset(lane / 4, lane % 4 * 2 + half);
      ptx::load_shared(&sums.words[4 * half], own + product * kProductBytes + turn * 8 * kRowBytes);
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
// The source gives the sums, `kTurns` times eight rows. It may lack some turns, and may take over
// the storing of the outputs. Loads run ahead of their use by as much as `kRegisters` can hold.
template <class Op, int kTurns, int kRegisters, class Source>
DEVICE void finish_column(const typename Op::Params& p, uint32_t row0, uint32_t col0,
                          Source& source) {
  using Epilogue = typename Op::Epilogue;
  using Inputs = typename Epilogue::Inputs;
  constexpr int kFit = std::is_empty_v<Inputs> ? 1 : 4 * kRegisters / int(sizeof(Inputs));
  constexpr int kAhead = kFit >= 4 && kTurns >= 4 ? 4 : kFit >= 2 ? 2 : 1;

  const uint32_t rows = Op::rows(p), cols = Op::cols(p);
  if (row0 >= rows || col0 >= cols) return;
  const uint32_t turns = min((rows - row0 + 7) / 8, uint32_t{kTurns});
  const uint32_t first_row = row0 + threadIdx.x % 32 / 4;
  const uint32_t col = col0 + threadIdx.x % 4 * 8;
  const uint32_t count = col < cols ? min(cols - col, 8u) : 0;
  const bool aligned = Epilogue::is_aligned(p);
  const auto at_turn = [&](uint32_t turn, auto visit) {
    const uint32_t row = first_row + 8 * turn;
    const Ragged place(row, col, row < rows && source.holds(turn) ? count : 0);
    if constexpr (Op::kOnMatrices) {
      at_place(aligned, place, visit);
    } else {
      visit(place);
    }
  };

  Inputs inputs[kAhead];
  const auto load = [&](Inputs& to, uint32_t turn) {
    if constexpr (!std::is_empty_v<Inputs>)
      at_turn(turn, [&](auto place) { to = Epilogue::load(p, place); });
  };
#pragma unroll
  for (int i = 0; i < kAhead; ++i) load(inputs[i], i);
  const Epilogue epilogue(p, Ragged(0, col, count));

#pragma unroll 1
  for (uint32_t first = 0; first < turns; first += kAhead) {
    source.begin(first);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const uint32_t turn = first + i;
      const Octet sums = source.read(0, turn);
      const Octet second = Op::Left::kProducts == 2 ? source.read(1, turn) : sums;
      const auto outputs = epilogue.compute(p, first_row + 8 * turn, inputs[i], sums, second);
      if (!source.keeps(turn, outputs))
        at_turn(turn, [&](auto place) { Epilogue::store(p, place, outputs); });
      if (kAhead < kTurns && first + kAhead < turns) load(inputs[i], turn + kAhead);
    }
  }
}
