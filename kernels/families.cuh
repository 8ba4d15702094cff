// One weight under any form of variance and any prior.
#pragma once

#include "weights.cuh"

enum Variance { kFree, kSoftplus, kTied };
enum Prior { kLogUniform, kCubic, kBound, kGaussian };

// A tied log alpha counts as at most 0. Past that, only a gradient that leads back gets through.
DEVICE float hold(float log_alpha) { return ptx::min_or_nan(log_alpha, 0.0f); }
DEVICE float gate(float log_alpha, float gradient) {
  return (log_alpha > 0.0f) & (gradient < 0.0f) ? 0.0f : gradient;
}

template <Variance kVariance>
struct AnyWeight {
  static constexpr bool kIsTied = kVariance == kTied;
  float theta, spread;
  // The same weight with a free variance, and the derivative of its log_sigma2 by the spread. For a
  // tied variance it is the weight divided by its mean.
  Weight free;
  float slope = 1.0f;

  DEVICE AnyWeight(float mean, float own_spread)
      : theta(mean),
        spread(own_spread),
        free(kIsTied ? 1.0f : theta, kIsTied ? hold(spread) : spread) {
    if constexpr (kVariance == kSoftplus) {
      const float small = exponential(-fabsf(spread));
      free.sigma = fmaxf(spread, 0.0f) + log_one_plus(small);
      const float log_sigma = logarithm(free.sigma);
      const float sigmoid_over_sigma =
          (spread < 0.0f ? small : 1.0f) * ptx::reciprocal((1.0f + small) * free.sigma);
      // From here down softplus is the exponential, which soon underflows.
      const bool is_exponential = spread < -20.0f;
      free.log_sigma2 = 2.0f * (is_exponential ? spread : log_sigma);
      slope = 2.0f * (is_exponential ? 1.0f : sigmoid_over_sigma);
    }
  }

  // (w, s)
  DEVICE float2 operands(float cutoff) const {
    const float2 own = free.operands(cutoff);
    return kIsTied ? make_float2(theta, own.y * theta * theta) : own;
  }

  // From (dw, ds) to the parameters' gradients.
  DEVICE float2 chain(float cutoff, float dw, float ds) const {
    const float2 own = free.chain(cutoff, dw, ds);
    if (!kIsTied) return make_float2(own.x, own.y * slope);
    return make_float2(fmaf(2.0f * theta, own.y, dw), gate(spread, own.y * theta * theta));
  }

  // The arguments describe a Gaussian prior.
  template <Prior kPrior>
  DEVICE float kl(float precision, float log_scale) const {
    if (kPrior == kLogUniform) return free.kl();
    const float s = free.sigma * free.sigma;
    const float log_sigma = 0.5f * free.log_sigma2;
    if (kPrior == kGaussian)
      return log_scale - log_sigma + 0.5f * fmaf(fmaf(theta, theta, s), precision, -1.0f);
    const float cubic = fmaf(s, fmaf(s, fmaf(s, kC3, kC2), kC1), kC0);
    return (kPrior == kCubic ? cubic : kBoundConstant) - log_sigma;
  }

  // Times `factor`.
  template <Prior kPrior>
  DEVICE float2 kl_gradients(float precision, float factor) const {
    const float s = free.sigma * free.sigma;
    float2 own = make_float2(0.0f, -0.5f);
    if (kPrior == kLogUniform) own = free.add_kl_gradients(1.0f, make_float2(-0.0f, -0.0f));
    if (kPrior == kCubic) own.y += s * fmaf(s, fmaf(s, 3.0f * kC3, 2.0f * kC2), kC1);
    if (kPrior == kGaussian) own = make_float2(theta * precision, 0.5f * (s * precision - 1.0f));
    const float d_spread = factor * own.y * slope;
    return make_float2(factor * own.x, kIsTied ? gate(spread, d_spread) : d_spread);
  }

 private:
  static constexpr float kBoundConstant = 0.63518142f;
  // Kingma's cubic.
  static constexpr float kC0 = 0.672395f, kC1 = -1.16145124f, kC2 = 1.50204118f, kC3 = -0.58629921f;
};
