// Filling tiles from matrices in global memory, for the portable mainloop.
//
// A `Cursor` makes the usual stages in three instructions a chunk. `Loader` makes any stage, of any
// matrix, with zeros for whatever lies outside it. A `MatrixFeed` has both, for a product's side.
#pragma once

#include "tile.cuh"

// A thread's chunks of consecutive tiles of a matrix with aligned rows.
//
// It must stop before the last tile of the depth. Past the edge of the outputs it copies other
// values of the matrix, or the padding of a row, and these reach only sums that are dropped.
template <class Tile, int kThreads>
struct Cursor {
  static constexpr int kCopies = Tile::kBytes / 16 / kThreads;
  static constexpr int kCopyRows = kThreads / Tile::kRowChunks;
  static_assert(kCopies * kThreads * 16 == Tile::kBytes && kCopyRows % 4 == 0);

  uint64_t from[kCopies];
  // The bytes from one depth to the next.
  uint32_t stride;

  Cursor() = default;

  DEVICE Cursor(const Matrix& m, uint32_t first, uint32_t depth)
      : stride(Tile::kAlong ? m.element_bytes : m.pitch) {
    const uint32_t col = (Tile::kAlong ? depth : first) + chunk() * (16 / Tile::kSize);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t own_row = (Tile::kAlong ? first : depth) + row() + i * kCopyRows;
      from[i] = reinterpret_cast<uint64_t>(&at<typename Tile::Element>(
          m, Tile::kAlong ? min(own_row, m.rows - 1) : own_row, col < m.cols ? col : 0));
    }
  }

  // Where this thread's first chunk lies in a tile.
  static DEVICE uint32_t first_place() { return Tile::offset(row(), chunk()); }

  DEVICE void copy_and_advance(uint32_t tile, uint32_t to, bool wanted) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      ptx::copy_chunk_if(wanted, tile + to + i * kCopyRows * Tile::kRowBytes, from[i]);
      from[i] = ptx::add_product(from[i], Tile::kDepth, stride);
    }
  }

 private:
  static DEVICE uint32_t row() { return threadIdx.x / Tile::kRowChunks; }
  static DEVICE uint32_t chunk() { return threadIdx.x % Tile::kRowChunks; }
};

template <class Tile, int kThreads>
struct Loader {
  using Element = typename Tile::Element;

  // Starts copying the tile at (`first`, `depth`).
  static DEVICE void copy(uint32_t tile, const Matrix& m, uint32_t first, uint32_t depth) {
    const uint32_t row0 = Tile::kAlong ? first : depth, col0 = Tile::kAlong ? depth : first;
    if (m.aligned) return copy_pieces<16>(tile, m, row0, col0);
    if (Tile::kSize == 4 || (reinterpret_cast<uint64_t>(m.data) | m.pitch) % 4 == 0)
      return copy_pieces<4>(tile, m, row0, col0);
    gather(tile, m, row0, col0);
  }

 private:
  template <int kBytes>
  static DEVICE void copy_pieces(uint32_t tile, const Matrix& m, uint32_t row0, uint32_t col0) {
#pragma unroll 1
    for (uint32_t at_byte = ptx::thread_index() * kBytes; at_byte < Tile::kBytes;
         at_byte += kThreads * kBytes) {
      const uint32_t row = at_byte / Tile::kRowBytes, byte = at_byte % Tile::kRowBytes;
      const uint32_t col = col0 + byte / Tile::kSize;
      const bool inside = row0 + row < m.rows && col < m.cols;
      const uint32_t valid = inside ? min(m.cols - col, kBytes / Tile::kSize) * Tile::kSize : 0;
      const void* from = &at<Element>(m, inside ? row0 + row : 0, inside ? col : 0);
      ptx::copy_async<kBytes>(tile + Tile::offset(row, byte / 16) + byte % 16, from, valid);
    }
  }

  // A thread gathers whole chunks of one row, and its neighbours take the next rows. The same
  // barrier publishes these plain stores as the copies.
  static DEVICE void gather(uint32_t tile, const Matrix& m, uint32_t row0, uint32_t col0) {
    constexpr int kRows = Tile::kBytes / Tile::kRowBytes, kPerWord = 4 / Tile::kSize;
    static_assert(kThreads % kRows == 0);
    const uint32_t thread = ptx::thread_index(), row = thread % kRows;
    const auto element = [&m, col0, own_row = row0 + row](uint32_t col) -> uint32_t {
      return own_row < m.rows && col0 + col < m.cols ? at<Element>(m, own_row, col0 + col) : 0;
    };
#pragma unroll 1
    for (uint32_t chunk = thread / kRows; chunk < Tile::kRowChunks; chunk += kThreads / kRows) {
      uint32_t words[4] = {};
#pragma unroll
      for (int i = 0; i < 4 * kPerWord; ++i)
        words[i / kPerWord] |= element(chunk * 4 * kPerWord + i) << i % kPerWord * 16;
      ptx::store_shared(tile + Tile::offset(row, chunk), words);
    }
  }
};

// Fills a side's tiles, which lie one after the other. `first` is their first output.
template <class Tile, int kThreads, class S>
struct MatrixFeed {
  S side;
  uint32_t first;
  uint32_t first_place = held(Cursor<Tile, kThreads>::first_place());
  Cursor<Tile, kThreads> cursors[S::kTiles];

  DEVICE MatrixFeed(const S& own, uint32_t of_tile, uint32_t depth) : side(own), first(of_tile) {
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i) cursors[i] = {side.matrix(i), first, depth};
  }

  DEVICE bool has_cursors() const {
    return side.first.aligned && side.matrix(S::kTiles - 1).aligned;
  }

  DEVICE void copy_next(uint32_t tiles, bool wanted) {
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i)
      cursors[i].copy_and_advance(tiles + i * Tile::kBytes, first_place, wanted);
  }

  DEVICE void copy_any(uint32_t tiles, uint32_t depth) const {
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i)
      Loader<Tile, kThreads>::copy(tiles + i * Tile::kBytes, side.matrix(i), first, depth);
  }
};
