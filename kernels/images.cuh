// Batches of images as matrices: `Planes`, `KernelTaps` and `Patches`.
//
// A row of such a matrix names a `Position`, and a row with a column names a `Spot` in memory. The
// two matrices of a product's side differ only in their pitches, so one spot serves both.
#pragma once

#include "octet.cuh"

DEVICE bool present(const Planes& m) { return m.rows != 0; }

DEVICE const Planes& planes_of(const Planes& m) { return m; }
DEVICE const Planes& planes_of(const Patches& m) { return m.planes; }

DEVICE uint32_t columns(const Matrix& m) { return m.cols; }
DEVICE uint32_t columns(const Patches& m) { return m.planes.cols; }

struct Division {
  uint32_t quotient, remainder;
};

DEVICE Division divide(uint32_t n, const Divisor& d) {
  const uint32_t quotient = ptx::add_product(0, n, d.multiplier) >> d.shift;
  return {quotient, n + quotient * d.negated};
}

// Whether a tap lies on the image, and if so on which pixel.
DEVICE bool find_pixel(const Axis& axis, uint32_t position, uint32_t tap, uint32_t& pixel) {
  pixel = position * axis.stride + (tap * axis.dilation - axis.padding);
  return pixel < axis.size;
}

struct Position {
  uint32_t image, y, x;
};

DEVICE Position position_of(const Planes& m, uint32_t row) {
  const auto [image, position] = divide(row, m.positions);
  const auto [y, x] = divide(position, m.width);
  return {image, y, x};
}

DEVICE Position position_of(const KernelTaps& m, uint32_t row) {
  const auto [tap, output] = divide(row, m.positions);
  const auto [y, x] = divide(tap, m.width);
  return {output, y, x};
}

DEVICE Position position_of(const Patches& m, uint32_t row) { return position_of(m.planes, row); }

// What a column of patches names.
struct Tap {
  uint32_t y, x, channel;
};

DEVICE Tap tap_of(const Patches& m, uint32_t col, bool tap_by_tap) {
  const auto [run, within] = divide(col, m.run);
  const auto [y, x] = divide(tap_by_tap ? run : within, m.tap_width);
  return {y, x, tap_by_tap ? within : run};
}

// A place in one image. It is not `inside` in the padding, or past the matrix's last column.
struct Spot {
  uint32_t y, x, channel;
  bool inside;
};

DEVICE Spot spot_of(const Planes& m, const Position& position, uint32_t col) {
  return {position.y, position.x, col, col < m.cols};
}

DEVICE Spot spot_of(const Patches& m, const Position& position, const Tap& tap) {
  Spot spot{0, 0, tap.channel};
  spot.inside =
      find_pixel(m.y, position.y, tap.y, spot.y) & find_pixel(m.x, position.x, tap.x, spot.x);
  return spot;
}

DEVICE Spot spot_of(const Patches& m, const Position& position, uint32_t col) {
  Spot spot = spot_of(m, position, tap_of(m, col, m.tap_by_tap));
  spot.inside &= col < m.planes.cols;
  return spot;
}

template <class T>
DEVICE T& at(const Planes& m, uint32_t image, const Spot& spot) {
  const uint32_t offset = spot.y * m.y_pitch + spot.x * m.x_pitch + spot.channel * m.channel_pitch;
  return *reinterpret_cast<T*>(m.data + image * m.pitch + offset);
}

// Where the first channel of a pixel would lie, even above or left of the image.
DEVICE uint64_t corner_address(const Planes& m, uint32_t image, const Spot& spot) {
  const int64_t offset =
      int64_t{int32_t(spot.y)} * m.y_pitch + int64_t{int32_t(spot.x)} * m.x_pitch;
  return reinterpret_cast<uint64_t>(m.data) + image * m.pitch + offset;
}

// As `at`, where the channels are adjacent and the pitch has 32 bits, as with pieces of 16 bytes.
DEVICE uint64_t address_of(const Planes& m, uint32_t image, uint32_t y, uint32_t x,
                           uint32_t channel_offset) {
  const uint64_t start = ptx::add_product(reinterpret_cast<uint64_t>(m.data), image, m.pitch);
  return start + (y * m.y_pitch + (x * m.x_pitch + channel_offset));
}

template <int kWidth>
template <DType kType>
DEVICE Stored<kType, kWidth> Ragged<kWidth>::fetch(const Planes& m) const {
  const Position position = position_of(m, row);
  const char* next = &at<char>(m, position.image, spot_of(m, position, col));
  return Stored<kType, kWidth>::gather([&](int i) -> uint32_t {
    using Element = typename Stored<kType>::Element;
    const auto* const from = reinterpret_cast<const Element*>(next);
    next += m.channel_pitch;
    return i < count ? *from : 0;
  });
}

template <int kWidth>
template <DType kType>
DEVICE void Ragged<kWidth>::put(const Planes& m, const Stored<kType, kWidth>& stored) const {
  using Element = typename Stored<kType>::Element;
  const Position position = position_of(m, row);
  char* to = &at<char>(m, position.image, spot_of(m, position, col));
#pragma unroll
  for (int i = 0; i < kWidth; ++i, to += m.channel_pitch) {
    if (i < count) *reinterpret_cast<Element*>(to) = stored.element(i);
  }
}

template <int kWidth>
template <DType kType>
DEVICE uint64_t Whole<kWidth>::address(const Planes& m) const {
  const auto [image, y, x] = position_of(m, row);
  return address_of(m, image, y, x, col * sizeof(typename Stored<kType>::Element));
}
