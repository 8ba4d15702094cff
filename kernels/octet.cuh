// Eight or four values of one row, and the three ways in which they can lie in a matrix.
//
// Code that is written once for any such place gets 16-byte accesses from `Whole`, and any shape
// and alignment from `Ragged`. A lane takes an octet where 16 bytes hold that many, or where it
// draws noise. It takes a quad of f32, so that each access of its warp covers whole sectors.
#pragma once

#include "matrix.cuh"

template <int kWidth>
struct Floats {
  float values[kWidth];

  template <class Combine>
  DEVICE Floats zip(Floats other, Combine combine) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) other.values[i] = combine(values[i], other.values[i]);
    return other;
  }

  DEVICE Floats operator+(const Floats& other) const {
    return zip(other, [](float a, float b) { return a + b; });
  }
  DEVICE Floats operator*(const Floats& other) const {
    return zip(other, [](float a, float b) { return a * b; });
  }
  DEVICE Floats operator*(float factor) const {
    return zip(*this, [=](float a, float) { return a * factor; });
  }
};

using Octet = Floats<8>;
using Quad = Floats<4>;

// Values as they are stored. Nothing waits for their load until they are widened.
template <DType kType, int kWidth = 8>
struct Stored {
  static constexpr int kPerWord = kType == kF32 ? 1 : 2, kWords = kWidth / kPerWord;
  using Element = std::conditional_t<kType == kF32, uint32_t, uint16_t>;
  uint32_t words[kWords];

  static DEVICE Stored of(const Floats<kWidth>& floats) {
    Stored stored;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const float* own = &floats.values[kPerWord * i];
      stored.words[i] = kType == kF32 ? __float_as_uint(own[0]) : pack(kType, own[0], own[1]);
    }
    return stored;
  }

  // `element(i)` gives the bits of value `i`.
  template <class Read>
  static DEVICE Stored gather(Read element) {
    Stored stored = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      stored.words[i / kPerWord] |= uint32_t{element(i)} << i % kPerWord * 16;
    return stored;
  }

  DEVICE Element element(int i) const { return words[i / kPerWord] >> i % kPerWord * 16; }

  DEVICE Floats<kWidth> widened() const {
    Floats<kWidth> floats;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const uint32_t word = words[i / kPerWord];
      const float2 pair = unpack(kType, word);
      floats.values[i] = kType == kF32 ? __uint_as_float(word) : i % 2 ? pair.y : pair.x;
    }
    return floats;
  }
};

// What a place offers on top of its own `fetch` and `put`.
template <class Place, int kWidth>
struct Access {
  using Values = Floats<kWidth>;

  template <class M>
  DEVICE Values read(const M& m) const {
    return place().template fetch<kF32>(m).widened();
  }

  DEVICE Values read_or_zeros(const Matrix& m) const { return present(m) ? read(m) : Values{}; }

  // The matrix holds f32 or `kType`.
  template <DType kType = kF32, class M>
  DEVICE void write(const M& m, const Values& values) const {
    if (kType == kF32 || m.dtype == kF32) {
      place().put(m, Stored<kF32, kWidth>::of(values));
    } else {
      place().put(m, Stored<kType, kWidth>::of(values));
    }
  }

  // The matrix holds any float type.
  DEVICE void write_any(const Matrix& m, const Values& values) const {
    if (m.dtype == kF16) return write<kF16>(m, values);
    write<kBf16>(m, values);
  }

 private:
  DEVICE const Place& place() const { return static_cast<const Place&>(*this); }
};

// The first `count` of `kWidth` adjacent columns. The others read as zero, and are not written.
template <int kWidth>
struct Ragged : Access<Ragged<kWidth>, kWidth> {
  uint32_t row, col, count;

  DEVICE Ragged(uint32_t own_row, uint32_t first_col, uint32_t columns)
      : row(own_row), col(first_col), count(columns) {}

  template <DType kType>
  DEVICE Stored<kType, kWidth> fetch(const Matrix& m) const {
    const auto* from = &at<typename Stored<kType>::Element>(m, row, col);
    return Stored<kType, kWidth>::gather([&](int i) { return i < count ? uint32_t{from[i]} : 0u; });
  }

  template <DType kType>
  DEVICE void put(const Matrix& m, const Stored<kType, kWidth>& stored) const {
    auto* to = &at<typename Stored<kType>::Element>(m, row, col);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) to[i] = stored.element(i);
    }
  }

  // Both are in images.cuh.
  template <DType kType>
  DEVICE Stored<kType, kWidth> fetch(const Planes& m) const;
  template <DType kType>
  DEVICE void put(const Planes& m, const Stored<kType, kWidth>& stored) const;
};

// `kWidth` adjacent columns from a multiple of that on, all inside a matrix with aligned rows.
template <int kWidth>
struct Whole : Access<Whole<kWidth>, kWidth> {
  uint32_t row, col;

  DEVICE Whole(uint32_t own_row, uint32_t first_col) : row(own_row), col(first_col) {}

  template <DType kType, class M>
  DEVICE Stored<kType, kWidth> fetch(const M& m) const {
    Stored<kType, kWidth> stored;
    ptx::load_global(stored.words, address<kType>(m));
    return stored;
  }

  template <DType kType, class M>
  DEVICE void put(const M& m, const Stored<kType, kWidth>& stored) const {
    ptx::store_global(address<kType>(m), stored.words);
  }

 private:
  template <DType kType>
  DEVICE uint64_t address(const Matrix& m) const {
    const uint32_t in_row = col * sizeof(typename Stored<kType>::Element);
    return ptx::add_product(reinterpret_cast<uint64_t>(m.data) + in_row, row, m.pitch);
  }

  // It is in images.cuh.
  template <DType kType>
  DEVICE uint64_t address(const Planes& m) const;
};

// Calls `visit` with the faster place that serves. `aligned` speaks for every matrix that it uses.
template <int kWidth, class Visit>
DEVICE void at_place(bool aligned, const Ragged<kWidth>& place, Visit visit) {
  if (__builtin_expect(aligned && place.count == kWidth, true)) {
    visit(Whole<kWidth>(place.row, place.col));
  } else {
    visit(place);
  }
}

// Four pairs of columns, eight columns apart, from 0, 2, 4 or 6 past a multiple of 32 on. One
// Philox call makes the noise of exactly these. Columns past the edge read as zero, and are not
// written.
struct Spaced : Access<Spaced, 8> {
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

// Spreads a matrix's runs of `kWidth` adjacent columns over the grid.
template <int kWidth, class Visit>
DEVICE void for_each_run(const Matrix& m, Visit visit) {
  for_each_element(m.rows, (m.cols + kWidth - 1) / kWidth, [&](uint32_t row, uint32_t run) {
    visit(Ragged<kWidth>(row, kWidth * run, min(m.cols - kWidth * run, uint32_t{kWidth})));
  });
}

// The same for its spaced octets.
template <class Visit>
DEVICE void for_each_spaced_octet(const Matrix& m, Visit visit) {
  for_each_element(m.rows, (m.cols + 31) / 32 * 4, [&](uint32_t row, uint32_t octet) {
    visit(Spaced(row, octet / 4 * 32 + octet % 4 * 2));
  });
}
