// Transposes matrices of any float type, through a tile of 4096 values in shared memory.
//
// Blocks have 256 threads. A tile is 16 to 256 columns wide, so that it also suits a narrow matrix.
// Neighbouring threads read along its rows, and write along its columns.

#include "matrix.cuh"
#include "occupancy.cuh"

constexpr int kTileValues = 1 << kTransposeTileLog2, kPerThread = kTileValues / kBlockThreads;

// A thread's values of a tile: one column of every few rows of the matrix that it reads or writes.
struct Strip {
  char* first;
  uint64_t step;  // in bytes
  int count;      // those inside the matrix
  // Where they lie in the tile.
  uint32_t place, place_step;
};

// One axis of the matrix that is read, and the tile's span of it.
struct Span {
  uint32_t size, first, length_log2;
  uint32_t place_step;  // from one value to the next in shared memory
};

DEVICE Strip strip_of(const Matrix& m, uint32_t matrix, uint64_t row_pitch, const Span& down,
                      const Span& across) {
  static_assert(kBlockThreads == 1 << 8);
  const uint32_t apart_log2 = 8 - across.length_log2;
  const uint32_t own_row = threadIdx.x >> across.length_log2;
  const uint32_t own_col = threadIdx.x - (own_row << across.length_log2);
  const uint32_t row = down.first + own_row, col = across.first + own_col;
  Strip strip;
  strip.first = m.data + matrix * m.pitch + row * row_pitch + uint64_t{col} * m.element_bytes;
  strip.step = row_pitch << apart_log2;
  strip.count =
      row < down.size && col < across.size ? ((down.size - 1 - row) >> apart_log2) + 1 : 0;
  strip.place = own_row * down.place_step + own_col * across.place_step;
  strip.place_step = down.place_step << apart_log2;
  return strip;
}

template <DType kType>
using Bits = std::conditional_t<kType == kF32, uint32_t, uint16_t>;

template <DType kType>
DEVICE void read_strip(float* tile, Strip strip) {
  uint32_t bits[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i, strip.first += strip.step)
    bits[i] = i < strip.count ? *reinterpret_cast<const Bits<kType>*>(strip.first) : 0;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const float value = kType == kF32 ? __uint_as_float(bits[i]) : unpack(kType, bits[i]).x;
    tile[strip.place + i * strip.place_step] = value;
  }
}

template <DType kType>
DEVICE void write_strip(const float* tile, Strip strip) {
#pragma unroll
  for (int i = 0; i < kPerThread; ++i, strip.first += strip.step) {
    const float value = tile[strip.place + i * strip.place_step];
    const uint32_t bits = kType == kF32 ? __float_as_uint(value) : pack(kType, value, 0.0f);
    if (i < strip.count) *reinterpret_cast<Bits<kType>*>(strip.first) = bits;
  }
}

KERNEL transpose(const TransposeParams p) {
  // Each row has a spare place, which spreads a column over the banks.
  __shared__ float tile[kTileValues + kBlockThreads];
  const uint32_t height_log2 = kTransposeTileLog2 - p.width_log2;
  const uint32_t tile_rows = ((p.rows - 1) >> height_log2) + 1;
  const uint32_t tile_cols = ((p.cols - 1) >> p.width_log2) + 1;
  for_each_element<kBlockThreads>(p.count, tile_rows * tile_cols, [&](uint32_t matrix, uint32_t i) {
    const Span down{p.rows, i / tile_cols << height_log2, height_log2, (1u << p.width_log2) + 1};
    const Span across{p.cols, i % tile_cols << p.width_log2, p.width_log2, 1};
    const Strip read = strip_of(p.from, matrix, p.from_row_pitch, down, across);
    if (p.from.dtype == kF32) read_strip<kF32>(tile, read);
    if (p.from.dtype == kBf16) read_strip<kBf16>(tile, read);
    if (p.from.dtype == kF16) read_strip<kF16>(tile, read);
    __syncthreads();
    const Strip written = strip_of(p.to, matrix, p.to_row_pitch, across, down);
    if (p.to.dtype == kF32) write_strip<kF32>(tile, written);
    if (p.to.dtype == kBf16) write_strip<kBf16>(tile, written);
    if (p.to.dtype == kF16) write_strip<kF16>(tile, written);
    __syncthreads();
  });
}
