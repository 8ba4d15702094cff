// Reading pruned layers. Their indices are untrusted, so each is clamped to its range.
#pragma once

#include "activation.cuh"

// Where a row's weights lie.
struct Row {
  uint32_t begin, end;
};

DEVICE Row row_of(const SparseLayer& l, uint32_t n) {
  const uint32_t end = min(l.offsets[n + 1], l.count);
  return {min(l.offsets[n], end), end};
}

// Whether a tap lies on the image, and if so on which pixel.
DEVICE bool find_pixel(const Slide& s, uint32_t position, uint32_t tap, uint32_t& pixel) {
  pixel = position * s.stride + tap * s.dilation - s.padding;
  return pixel < s.size;
}

// The first layer's input number `j`.
DEVICE float picked(const Matrix& x, const Matrix& inputs, uint32_t example, uint32_t j) {
  return at(x, example, present(inputs) ? min(at<uint32_t>(inputs, 0, j), x.cols - 1) : j);
}

DEVICE float activated(const SparseLayer& l, float value) {
  Octet y = {value};
  activate(l.activation, y);
  return y.values[0];
}
