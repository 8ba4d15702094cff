// The activations, on the octets of an epilogue. They let a NaN through, so that it reaches the
// loss.
#pragma once

#include "octet.cuh"

DEVICE void activate(Activation activation, Octet& y) {
  if (activation == kRelu) {
#pragma unroll
    for (float& value : y.values) value = ptx::max_or_nan(value, 0.0f);
  } else if (activation == kTanh) {
#pragma unroll
    for (float& value : y.values) value = tanhf(value);
  }
}

// Multiplies by the activation's derivative at the point where its value is `output`.
DEVICE void activate_backward(Activation activation, const Octet& output, Octet& gradient) {
  if (activation == kRelu) {
    gradient = output.zip(gradient, [](float y, float g) { return y <= 0.0f ? 0.0f : g; });
  } else if (activation == kTanh) {
    gradient = output.zip(gradient, [](float y, float g) { return g * fmaf(-y, y, 1.0f); });
  }
}
