// Batches of images as matrices: `Planes` and `Patches`. Neighbouring rows are neighbouring pixels,
// so threads read best along the rows.
#pragma once

#include "octet.cuh"

DEVICE bool present(const Planes& m) { return m.rows != 0; }

DEVICE uint32_t columns(const Matrix& m) { return m.cols; }
DEVICE uint32_t columns(const Patches& m) { return m.planes.cols; }

// The quotient and the remainder.
DEVICE uint2 divide(uint32_t n, const Divisor& d) {
  const uint32_t quotient = uint64_t{n} * d.multiplier >> d.shift;
  return make_uint2(quotient, n - quotient * d.value);
}

// Whether a tap lies on the image, and if so on which pixel.
DEVICE bool find_pixel(const Axis& axis, uint32_t position, uint32_t tap, uint32_t& pixel) {
  const int scaled = int(position) * axis.stride + int(tap) * axis.dilation - axis.padding;
  const uint2 split = divide(scaled, axis.every);
  pixel = split.x;
  return scaled >= 0 && split.y == 0 && pixel < axis.size;
}

// One row of a matrix of images. `find` says whether a column holds a stored value, and where.
template <class M>
struct ImageRow;

template <>
struct ImageRow<Planes> {
  const Planes& m;
  char* image;
  uint32_t position;
  bool inside;

  DEVICE ImageRow(const Planes& planes, uint32_t row) : m(planes), inside(row < planes.rows) {
    const uint2 place = divide(row, m.positions);
    image = m.data + place.x * m.pitch, position = place.y;
  }

  template <class T>
  DEVICE T& element(uint32_t index) const {
    return reinterpret_cast<T*>(image)[index];
  }

  DEVICE bool find(uint32_t col, uint32_t& index) const {
    index = col * m.channel_pitch + position * m.pixel_pitch;
    return inside && col < m.cols;
  }
};

template <>
struct ImageRow<Patches> : ImageRow<Planes> {
  const Patches& patches;
  uint2 corner;

  DEVICE ImageRow(const Patches& p, uint32_t row)
      : ImageRow<Planes>(p.planes, row), patches(p), corner(divide(position, p.width)) {}

  DEVICE bool find(uint32_t col, uint32_t& index) const {
    const uint2 channel = divide(col, patches.taps), tap = divide(channel.y, patches.tap_width);
    uint32_t y, x;
    const bool found =
        find_pixel(patches.y, corner.x, tap.x, y) & find_pixel(patches.x, corner.y, tap.y, x);
    index = channel.x * m.channel_pitch + (y * patches.x.size + x) * m.pixel_pitch;
    return found & inside & (col < m.cols);
  }
};

template <int kWidth>
template <DType kType>
DEVICE Stored<kType, kWidth> Ragged<kWidth>::fetch(const Planes& m) const {
  const ImageRow<Planes> from(m, row);
  return Stored<kType, kWidth>::gather([&](int i) -> uint32_t {
    uint32_t index;
    return from.find(col + i, index) ? from.element<typename Stored<kType>::Element>(index) : 0;
  });
}

template <int kWidth>
template <DType kType>
DEVICE void Ragged<kWidth>::put(const Planes& m, const Stored<kType, kWidth>& stored) const {
  const ImageRow<Planes> to(m, row);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (uint32_t index; to.find(col + i, index))
      to.element<typename Stored<kType>::Element>(index) = stored.element(i);
  }
}
