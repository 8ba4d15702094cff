// Eight values of one row, and the three ways in which they can lie in a matrix.
//
// Code that is written once for any such place gets 16-byte accesses from `Whole`, and any shape
// and alignment from `Ragged`.
#pragma once

#include "matrix.cuh"

struct Octet {
  float values[8];

  template <class Combine>
  DEVICE Octet zip(Octet other, Combine combine) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) other.values[i] = combine(values[i], other.values[i]);
    return other;
  }

  DEVICE Octet operator+(const Octet& other) const {
    return zip(other, [](float a, float b) { return a + b; });
  }
  DEVICE Octet operator*(const Octet& other) const {
    return zip(other, [](float a, float b) { return a * b; });
  }
  DEVICE Octet operator*(float factor) const {
    return zip(*this, [=](float a, float) { return a * factor; });
  }
};

// An octet as it is stored. Nothing waits for its load until it is widened.
template <DType kType>
struct Stored {
  static constexpr int kWords = kType == kF32 ? 8 : 4;
  using Element = std::conditional_t<kType == kF32, uint32_t, uint16_t>;
  uint32_t words[kWords];

  static DEVICE Stored of(const Octet& octet) {
    Stored stored;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      stored.words[i] = kType == kF32
                            ? __float_as_uint(octet.values[i])
                            : pack(kType, octet.values[2 * i % 8], octet.values[(2 * i + 1) % 8]);
    }
    return stored;
  }

  // `element(i)` gives the bits of value `i`.
  template <class Read>
  static DEVICE Stored gather(Read element) {
    Stored stored = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      stored.words[i * kWords / 8] |= uint32_t{element(i)} << (kType == kF32 ? 0 : i % 2 * 16);
    return stored;
  }

  DEVICE Element element(int i) const {
    return kType == kF32 ? words[i * kWords / 8] : words[i / 2] >> i % 2 * 16;
  }

  DEVICE Octet widened() const {
    Octet octet;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t word = words[i * kWords / 8];
      const float2 pair = unpack(kType, word);
      octet.values[i] = kType == kF32 ? __uint_as_float(word) : i % 2 ? pair.y : pair.x;
    }
    return octet;
  }
};

// What a place offers on top of its own `fetch` and `put`.
template <class Place>
struct Access {
  template <class M>
  DEVICE Octet read(const M& m) const {
    return place().template fetch<kF32>(m).widened();
  }

  DEVICE Octet read_or_zeros(const Matrix& m) const { return present(m) ? read(m) : Octet{}; }

  // The matrix holds f32 or `kType`.
  template <DType kType = kF32, class M>
  DEVICE void write(const M& m, const Octet& octet) const {
    if (kType == kF32 || m.dtype == kF32) {
      place().put(m, Stored<kF32>::of(octet));
    } else {
      place().put(m, Stored<kType>::of(octet));
    }
  }

  // The matrix holds any float type.
  DEVICE void write_any(const Matrix& m, const Octet& octet) const {
    if (m.dtype == kF16) return write<kF16>(m, octet);
    write<kBf16>(m, octet);
  }

 private:
  DEVICE const Place& place() const { return static_cast<const Place&>(*this); }
};

// The first `count` of eight adjacent columns. The others read as zero, and are not written.
struct Ragged : Access<Ragged> {
  uint32_t row, col, count;

  DEVICE Ragged(uint32_t own_row, uint32_t first_col, uint32_t columns)
      : row(own_row), col(first_col), count(columns) {}

  template <DType kType>
  DEVICE Stored<kType> fetch(const Matrix& m) const {
    const auto* from = &at<typename Stored<kType>::Element>(m, row, col);
    return Stored<kType>::gather([&](int i) { return i < count ? uint32_t{from[i]} : 0u; });
  }

  template <DType kType>
  DEVICE void put(const Matrix& m, const Stored<kType>& stored) const {
    auto* to = &at<typename Stored<kType>::Element>(m, row, col);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count) to[i] = stored.element(i);
    }
  }

  // Both are in images.cuh.
  template <DType kType>
  DEVICE Stored<kType> fetch(const Planes& m) const;
  template <DType kType>
  DEVICE void put(const Planes& m, const Stored<kType>& stored) const;
};

// Eight adjacent columns from a multiple of 8 on, all inside a matrix with aligned rows.
struct Whole : Access<Whole> {
  uint32_t row, col;

  DEVICE Whole(uint32_t own_row, uint32_t first_col) : row(own_row), col(first_col) {}

  template <DType kType>
  DEVICE Stored<kType> fetch(const Matrix& m) const {
    Stored<kType> stored;
    const auto* from = &at<typename Stored<kType>::Element>(m, row, col);
#pragma unroll
    for (int i = 0; i < stored.kWords; i += 4)
      ptx::load_global(&stored.words[i], reinterpret_cast<const uint32_t*>(from) + i);
    return stored;
  }

  template <DType kType>
  DEVICE void put(const Matrix& m, const Stored<kType>& stored) const {
    auto* to = &at<typename Stored<kType>::Element>(m, row, col);
#pragma unroll
    for (int i = 0; i < stored.kWords; i += 4)
      ptx::store_global(reinterpret_cast<uint32_t*>(to) + i, &stored.words[i]);
  }
};

// Calls `visit` with the faster place that serves. `aligned` speaks for every matrix that it uses.
template <class Visit>
DEVICE void at_place(bool aligned, const Ragged& place, Visit visit) {
  if (__builtin_expect(aligned && place.count == 8, true)) {
    visit(Whole(place.row, place.col));
  } else {
    visit(place);
  }
}

// Four pairs of columns, eight columns apart, from 0, 2, 4 or 6 past a multiple of 32 on. One Philox
// call makes the noise of exactly these. Columns past the edge read as zero, and are not written.
struct Spaced : Access<Spaced> {
  uint32_t row, col;

  DEVICE Spaced(uint32_t own_row, uint32_t first_col) : row(own_row), col(first_col) {}

  // The column of value `i`.
  DEVICE uint32_t column(int i) const { return col + i / 2 * 8 + i % 2; }

  template <DType kType>
  DEVICE Stored<kType> fetch(const Matrix& m) const {
    using Element = typename Stored<kType>::Element;
    const Element* from = &at<Element>(m, row, col);
    if (!is_whole(m)) {
      return Stored<kType>::gather(
          [&](int i) { return column(i) < m.cols ? uint32_t{from[column(i) - col]} : 0u; });
    }
    Stored<kType> stored;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kType == kF32) {
        const uint2 pair = reinterpret_cast<const uint2*>(from)[4 * i];
        stored.words[2 * i] = pair.x, stored.words[2 * i + 1] = pair.y;
      } else {
        stored.words[i] = reinterpret_cast<const uint32_t*>(from)[4 * i];
      }
    }
    return stored;
  }

  template <DType kType>
  DEVICE void put(const Matrix& m, const Stored<kType>& stored) const {
    auto* to = &at<typename Stored<kType>::Element>(m, row, col);
    if (!is_whole(m)) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (column(i) < m.cols) to[column(i) - col] = stored.element(i);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kType == kF32) {
        reinterpret_cast<uint2*>(to)[4 * i] = {stored.words[2 * i], stored.words[2 * i + 1]};
      } else {
        reinterpret_cast<uint32_t*>(to)[4 * i] = stored.words[i];
      }
    }
  }

  // The matrix holds any float type.
  DEVICE Octet read_any(const Matrix& m) const {
    if (m.dtype == kF32) return read(m);
    const Stored<kBf16> bits = fetch<kBf16>(m);
    if (m.dtype == kBf16) return bits.widened();
    return Stored<kF16>{{bits.words[0], bits.words[1], bits.words[2], bits.words[3]}}.widened();
  }

 private:
  DEVICE bool is_whole(const Matrix& m) const { return m.aligned && column(7) < m.cols; }
};

// Spreads a matrix's adjacent octets over the grid.
template <class Visit>
DEVICE void for_each_octet(const Matrix& m, Visit visit) {
  for_each_element(m.rows, (m.cols + 7) / 8, [&](uint32_t row, uint32_t octet) {
    visit(Ragged(row, 8 * octet, min(m.cols - 8 * octet, 8u)));
  });
}

// The same for its spaced octets.
template <class Visit>
DEVICE void for_each_spaced_octet(const Matrix& m, Visit visit) {
  for_each_element(m.rows, (m.cols + 31) / 32 * 4, [&](uint32_t row, uint32_t octet) {
    visit(Spaced(row, octet / 4 * 32 + octet % 4 * 2));
  });
}
