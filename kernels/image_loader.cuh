// Filling tiles from images, for the portable mainloop. It is loader.cuh's counterpart.
//
// With the channels last, the columns of a tap are adjacent in memory. If they are whole chunks of
// 16 bytes, cursors copy them, with zeros for the padding. Other channel counts take narrower
// copies. What no copy can serve, as with the channels first, is gathered value by value.
//
// A cursor moves two chunks of each of the side's matrices in a step, and must stop before the
// last tile of the depth. Past the edge of the outputs, its values reach only sums that are
// dropped.
#pragma once

#include "images.cuh"
#include "tile.cuh"

// The row of a tile that a thread fills. Eight lanes write together. If they span several rows,
// half of those lie four further down, where the tile's twist sends them to the other banks.
template <int kRowThreads>
DEVICE uint32_t row_of_thread(uint32_t thread) {
  const uint32_t row = thread / kRowThreads;
  if (kRowThreads >= 8) return row;
  // This bit of the row trades places with its bit of four.
  constexpr uint32_t kBit = 4 / kRowThreads;
  return (row & ~(4 | kBit)) | (thread & 4) | (row & 4) / kRowThreads;
}

// For patches whose columns are the depth. A thread keeps two positions, and finds a tap for both.
template <class Tile, int kThreads, class S>
struct CursorOverTaps {
  static constexpr int kCopyRows = kThreads / Tile::kRowChunks;
  static_assert(2 * kThreads * 16 == Tile::kBytes);

  // Where the first tap lies, which may be in the padding.
  struct Corner {
    int32_t y, x;
    uint64_t addresses[S::kTiles];
  };

  Corner corners[2];
  uint32_t col;
  uint32_t place = held(Tile::offset(row(), chunk()));

  DEVICE CursorOverTaps(const S& side, uint32_t first, uint32_t depth)
      : col(depth + chunk() * (16 / Tile::kSize)) {
    const Patches& patches = side.first;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t own_row = min(first + row() + i * kCopyRows, patches.planes.rows - 1);
      const Position position = position_of(patches, own_row);
      const Spot spot = spot_of(patches, position, Tap{});
      Corner& corner = corners[i];
      corner.y = held(spot.y), corner.x = held(spot.x);
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) {
        const Planes& m = side.matrix(tile).planes;
        corner.addresses[tile] = held_address(corner_address(m, position.image, spot));
      }
    }
  }

  DEVICE void copy_and_advance(const S& side, uint32_t tiles, bool wanted) {
    const Patches& patches = side.first;
    const Tap tap = tap_of(patches, col, true);
    const uint32_t down = tap.y * patches.y.dilation, across = tap.x * patches.x.dilation;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Corner& corner = corners[i];
      const bool inside = (corner.y + down < patches.y.size) & (corner.x + across < patches.x.size);
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) {
        const Planes& m = side.matrix(tile).planes;
        const int32_t offset = down * m.y_pitch + (across * m.x_pitch + tap.channel * Tile::kSize);
        const uint64_t from = corner.addresses[tile] + offset;
        const uint32_t to = tiles + place + tile * Tile::kBytes + i * kCopyRows * Tile::kRowBytes;
        ptx::copy_or_clear_chunk_if(wanted, to, from, inside);
      }
    }
    col += Tile::kDepth;
  }

 private:
  static DEVICE uint32_t row() { return threadIdx.x / Tile::kRowChunks; }
  static DEVICE uint32_t chunk() { return threadIdx.x % Tile::kRowChunks; }
};

// For a matrix whose rows are the depth. A thread keeps a chunk in each half of the columns, and
// finds a position for both.
template <class Tile, int kThreads, class S>
struct CursorOverRows {
  static constexpr int kRowThreads = Tile::kRowChunks / 2, kHalfBytes = Tile::kRowBytes / 2;
  static constexpr bool kOnPatches = std::is_same_v<typename S::Source, Patches>;
  static_assert(2 * kThreads * 16 == Tile::kBytes);

  uint32_t row;
  uint32_t place = held(Tile::offset(first_row(), threadIdx.x % kRowThreads));
  // For patches: where each chunk lies under the first position.
  Spot spots[2];
  // For the rest: the first chunk's columns in the first row, and whether each chunk has columns.
  uint64_t starts[S::kTiles];
  bool has_columns[2];

  DEVICE CursorOverRows(const S& side, uint32_t first, uint32_t depth) : row(depth + first_row()) {
    const uint32_t first_col = first + threadIdx.x % kRowThreads * (16 / Tile::kSize);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t col = first_col + i * (kHalfBytes / Tile::kSize);
      has_columns[i] = held(col < planes_of(side.first).cols);
      if constexpr (kOnPatches) {
        const Tap tap = tap_of(side.first, has_columns[i] ? col : 0, true);
        const Spot spot = spot_of(side.first, Position{}, tap);
        spots[i] = {held(spot.y), held(spot.x), held(spot.channel * Tile::kSize)};
      }
    }
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) {
      const char* const data = planes_of(side.matrix(tile)).data;
      starts[tile] = held_address(reinterpret_cast<uint64_t>(data) + first_col * Tile::kSize);
    }
  }

  DEVICE void copy_and_advance(const S& side, uint32_t tiles, bool wanted) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) {
        const uint32_t to = tiles + (place ^ i * kHalfBytes) + tile * Tile::kBytes;
        if constexpr (kOnPatches) {
          copy_tap(side.first, side.matrix(tile).planes, spots[i], to, wanted);
        } else {
          const uint64_t from = row_address(side.first, side.matrix(tile), starts[tile]);
          ptx::copy_or_clear_chunk_if(wanted, to, from + i * kHalfBytes, has_columns[i]);
        }
      }
    }
    row += Tile::kDepth;
  }

 private:
  static DEVICE uint32_t first_row() { return row_of_thread<kRowThreads>(threadIdx.x); }

  DEVICE void copy_tap(const Patches& patches, const Planes& m, Spot spot, uint32_t to,
                       bool wanted) const {
    const Position position = position_of(patches, row);
    spot.y += position.y * patches.y.stride;
    spot.x += position.x * patches.x.stride;
    const bool inside = (spot.y < patches.y.size) & (spot.x < patches.x.size);
    ptx::copy_or_clear_chunk_if(
        wanted, to, address_of(m, position.image, spot.y, spot.x, spot.channel), inside);
  }

  // These planes are outputs, whose grid is the whole image. So its positions are evenly spaced.
  DEVICE uint64_t row_address(const Planes& first, const Planes& m, uint64_t start) const {
    const auto [image, position] = divide(row, first.positions);
    return ptx::add_product(start + position * m.x_pitch, image, m.pitch);
  }

  DEVICE uint64_t row_address(const KernelTaps& first, const Planes& m, uint64_t start) const {
    const Position tap = position_of(first, row);
    return ptx::add_product(start + (tap.y * m.y_pitch + tap.x * m.x_pitch), tap.image, m.pitch);
  }
};

// Fills a side's tiles, which lie one after the other. `first` is their first output.
template <class Tile, int kThreads, class S>
struct ImageFeed {
  using Element = typename Tile::Element;
  using OwnCursor = std::conditional_t<Tile::kAlong, CursorOverTaps<Tile, kThreads, S>,
                                       CursorOverRows<Tile, kThreads, S>>;
  static constexpr int kRows = Tile::kBytes / Tile::kRowBytes, kRowThreads = kThreads / kRows;
  static_assert(kThreads % kRows == 0);

  S side;
  uint32_t first;
  OwnCursor cursor;

  DEVICE ImageFeed(const S& own, uint32_t of_tile, uint32_t depth)
      : side(own), first(of_tile), cursor(own, of_tile, depth) {}

  DEVICE bool has_cursors() const { return piece_bytes() == 16; }

  DEVICE void copy_next(uint32_t tiles, bool wanted) {
    cursor.copy_and_advance(side, tiles, wanted);
  }

  // Any stage, with zeros for whatever lies outside the matrices.
  DEVICE void copy_any(uint32_t tiles, uint32_t depth) const {
    const uint32_t row0 = Tile::kAlong ? first : depth, col0 = Tile::kAlong ? depth : first;
    if (piece_bytes() & 16) return copy_pieces<16>(tiles, row0, col0);
    if (piece_bytes() & 8) return copy_pieces<8>(tiles, row0, col0);
    if (piece_bytes() & 4) return copy_pieces<4>(tiles, row0, col0);
    gather(tiles, row0, col0);
  }

 private:
  DEVICE const Planes& planes(int tile) const { return planes_of(side.matrix(tile)); }

  DEVICE uint32_t piece_bytes() const {
    return min(planes(0).piece_bytes, planes(S::kTiles - 1).piece_bytes);
  }

  // Neighbouring threads take neighbouring pieces of a row.
  template <int kBytes>
  DEVICE void copy_pieces(uint32_t tiles, uint32_t row0, uint32_t col0) const {
    constexpr int kApartBytes = kRowThreads * kBytes;
    const uint32_t thread = ptx::thread_index(), row = row_of_thread<kRowThreads>(thread);
    const uint32_t first_byte = thread % kRowThreads * kBytes;
    const uint32_t place = Tile::offset(row, first_byte / 16) + first_byte % 16;
    const Position position = position_of(side.first, row0 + row);
    const uint32_t cols = row0 + row < planes(0).rows ? planes(0).cols : 0;
    uint64_t starts[S::kTiles];
#pragma unroll
    for (int tile = 0; tile < S::kTiles; ++tile) {
      const Planes& m = planes(tile);
      starts[tile] =
          ptx::opaque_address(reinterpret_cast<uint64_t>(m.data) + position.image * m.pitch);
    }
#pragma unroll 2
    for (uint32_t byte = 0; byte < Tile::kRowBytes; byte += kApartBytes) {
      const uint32_t col = col0 + (first_byte + byte) / Tile::kSize;
      Spot spot{position.y, position.x, col, true};
      if constexpr (std::is_same_v<typename S::Source, Patches>)
        spot = spot_of(side.first, position, tap_of(side.first, col, true));
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile) {
        const Planes& m = planes(tile);
        const uint32_t offset =
            spot.y * m.y_pitch + spot.x * m.x_pitch + spot.channel * Tile::kSize;
        ptx::copy_async<kBytes>(tiles + (place ^ byte) + tile * Tile::kBytes,
                                reinterpret_cast<const void*>(starts[tile] + offset),
                                spot.inside & (col < cols) ? kBytes : 0);
      }
    }
  }

  // Neighbouring threads take neighbouring rows, which are adjacent if the channels are first. The
  // same barrier publishes these plain stores as the copies.
  DEVICE void gather(uint32_t tiles, uint32_t row0, uint32_t col0) const {
    constexpr int kPerWord = 4 / Tile::kSize, kPerChunk = 4 * kPerWord;
    const uint32_t thread = ptx::thread_index(), row = thread % kRows;
    const Position position = position_of(side.first, row0 + row);
#pragma unroll 1
    for (uint32_t chunk = thread / kRows; chunk < Tile::kRowChunks; chunk += kRowThreads) {
      const uint32_t col = col0 + chunk * kPerChunk;
      uint32_t words[S::kTiles][4] = {};
      if (row0 + row < planes(0).rows && col < planes(0).cols) {
#pragma unroll
        for (int i = 0; i < kPerChunk; ++i) {
          const Spot spot = spot_of(side.first, position, col + i);
#pragma unroll
          for (int tile = 0; tile < S::kTiles; ++tile) {
            const Element& element = at<Element>(planes(tile), position.image, spot);
            words[tile][i / kPerWord] |= (spot.inside ? uint32_t{element} : 0) << i % kPerWord * 16;
          }
        }
      }
#pragma unroll
      for (int tile = 0; tile < S::kTiles; ++tile)
        ptx::store_shared(tiles + tile * Tile::kBytes + Tile::offset(row, chunk), words[tile]);
    }
  }
};
