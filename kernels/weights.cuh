// The maths of one weight: its mask and its KL divergence.
//
// With z = |theta| / sigma, Molchanov's fit is k1 * odds / (1 + odds) + log(1 + z^2) / 2, where
// odds = exp(2 k3 log z - k2). In this form it needs no epsilon and no clip on log alpha.
#pragma once

#include "math.cuh"

constexpr float kK1 = 0.63576f, kK2 = 1.87320f, kK3 = 1.48695f;
// Past this z, the sigmoid is 1 and log(1 + z^2) is log z^2 in f32.
constexpr float kZLimit = 4096.0f;

struct Weight {
  float theta, log_sigma2, sigma;

  DEVICE Weight(float mean, float log_variance)
      : theta(mean), log_sigma2(log_variance), sigma(ptx::exp2(0.5f * kLog2OfE * log_variance)) {}

  // A NaN is never pruned, so that it reaches the loss.
  DEVICE bool pruned(float cutoff) const { return fabsf(theta) <= cutoff * sigma; }

  // From (dw, ds) to the parameters' gradients.
  DEVICE float2 chain(float cutoff, float dw, float ds) const {
    return make_float2(pruned(cutoff) ? 0.0f : dw, sigma * sigma * ds);
  }

  // (w, s)
  DEVICE float2 operands(float cutoff) const {
    return make_float2(pruned(cutoff) ? 0.0f : theta, sigma * sigma);
  }

  DEVICE float kl() const {
    const float z = ratio();
    const float odds = odds_over_z(z) * z;
    const float near = scaled_logarithm(0.5f, fmaf(z, z, 1.0f), z * z);
    const float far = fmaf(-0.5f, log_sigma2, logarithm(fabsf(theta)));
    return fmaf(kK1 * odds, ptx::reciprocal(1.0f + odds), z >= kZLimit ? far : near);
  }

  // Adds `weight` times the KL's gradients to `gradients`.
  DEVICE float2 add_kl_gradients(float weight, float2 gradients) const {
    const float z = ratio();
    const float p = odds_over_z(z);
    const float a = fmaf(p, z, 1.0f) * fmaf(p, z, 1.0f);
    const float b = fmaf(z, z, 1.0f);
    const float twice_h = fmaf(2.0f * kK1 * kK3 * p, b, z * a) * ptx::reciprocal(a * b);
    const float near = copysignf(twice_h * inverse_sigma(), theta);
    const float far = ptx::reciprocal(theta);
    return make_float2(fmaf(weight, z >= kZLimit ? far : near, gradients.x),
                       fmaf(-0.5f * weight, twice_h * z, gradients.y));
  }

 private:
  // It stays finite, so that z is 0 for a zero weight of any variance.
  DEVICE float inverse_sigma() const { return ptx::min_or_nan(ptx::reciprocal(sigma), 1e38f); }

  DEVICE float ratio() const { return ptx::min_or_nan(fabsf(theta) * inverse_sigma(), kZLimit); }

  static DEVICE float odds_over_z(float z) {
    return ptx::exp2(fmaf(2.0f * kK3 - 1.0f, ptx::log2(z), -kK2 * kLog2OfE));
  }
};
