// Functions without branches, on the hardware's approximate instructions. Those take subnormal
// numbers for zero.
#pragma once

#include "ptx.cuh"

constexpr float kLog2OfE = 1.44269504f, kLogOf2 = 0.69314718f;

DEVICE float exponential(float x) { return ptx::exp2(kLog2OfE * x); }
DEVICE float logarithm(float x) { return kLogOf2 * ptx::log2(x); }

// `scale` times log x, given x - 1 too. The hardware's logarithm has an absolute error of 2e-7, too
// much for a result near 0.
DEVICE float scaled_logarithm(float scale, float x, float excess) {
  const float cubic =
      fmaf(excess, fmaf(excess, fmaf(excess, -scale / 4, scale / 3), -scale / 2), scale);
  const float far = (scale * kLogOf2) * ptx::log2(x);
  return fabsf(excess) < 0.03f ? excess * cubic : far;
}

// log(1 + x) for x from 0 to 1, with a relative error of a few roundings: 2 atanh(x / (2 + x)).
DEVICE float log_one_plus(float x) {
  const float t = x * ptx::reciprocal(2.0f + x);
  float series = 0.0f;
#pragma unroll
  for (int power = 13; power >= 1; power -= 2) series = fmaf(series, t * t, 2.0f / power);
  return t * series;
}
