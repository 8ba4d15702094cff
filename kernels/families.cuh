// One weight under any form of variance and any prior.
#pragma once

#include "weights.cuh"

// A tied log alpha counts as at most 0. Past that, only a gradient that leads back gets through.
DEVICE float hold(float log_alpha) { return log_alpha > 0.0f ? 0.0f : log_alpha; }
DEVICE float gate(float log_alpha, float gradient) {
  return log_alpha > 0.0f && gradient < 0.0f ? 0.0f : gradient;
}

struct AnyWeight {
  const PosteriorParams& p;
  float theta, spread;
  // The same weight with a free variance, and the derivative of its log_sigma2 by the spread. For a
  // tied variance it is the weight divided by its mean.
  Weight free;
  float slope = 1.0f;

  DEVICE AnyWeight(const PosteriorParams& params, uint32_t row, uint32_t col)
      : p(params),
        theta(at(p.theta, row, col)),
        spread(at(p.spread, p.spread.rows == 1 ? 0 : row, p.spread.cols == 1 ? 0 : col)),
        free(tied() ? 1.0f : theta, tied() ? hold(spread) : spread) {
    if (p.variance != kSoftplus) return;
    const float small = expf(-fabsf(spread));
    free.sigma = fmaxf(spread, 0.0f) + log1pf(small);
    free.log_sigma2 = 2.0f * logf(free.sigma);
    slope = 2.0f * (spread < 0.0f ? small : 1.0f) / ((1.0f + small) * free.sigma);
  }

  DEVICE bool tied() const { return p.variance == kTied; }

  // (w, s)
  DEVICE float2 operands() const {
    const float2 own = free.operands(p.cutoff);
    return tied() ? make_float2(theta, own.y * theta * theta) : own;
  }

  // From (dw, ds) to the parameters' gradients.
  DEVICE float2 chain(float dw, float ds) const {
    const float2 own = free.chain(p.cutoff, dw, ds);
    if (!tied()) return make_float2(own.x, own.y * slope);
    return make_float2(fmaf(2.0f * theta, own.y, dw), gate(spread, own.y * theta * theta));
  }

  DEVICE float kl() const {
    if (p.prior == kLogUniform) return free.kl();
    const float s = free.sigma * free.sigma, half_log = 0.5f * free.log_sigma2;
    if (p.prior == kGaussian) {
      const float scale = p.prior_scale;
      return logf(scale) - half_log + 0.5f * (fmaf(theta, theta, s) / (scale * scale) - 1.0f);
    }
    return (p.prior == kCubic ? fmaf(s, fmaf(s, fmaf(s, kC3, kC2), kC1), kC0) : kBoundConstant) -
           half_log;
  }

  // With the factor.
  DEVICE float2 kl_gradients() const {
    const float s = free.sigma * free.sigma;
    float2 own = make_float2(0.0f, -0.5f);
    if (p.prior == kLogUniform) own = free.add_kl_gradients(1.0f, make_float2(0.0f, 0.0f));
    if (p.prior == kCubic) own.y += s * fmaf(s, fmaf(s, 3.0f * kC3, 2.0f * kC2), kC1);
    if (p.prior == kGaussian) {
      const float precision = 1.0f / (p.prior_scale * p.prior_scale);
      own = make_float2(theta * precision, 0.5f * (s * precision - 1.0f));
    }
    const float d_spread = p.factor * own.y * slope;
    return make_float2(p.factor * own.x, tied() ? gate(spread, d_spread) : d_spread);
  }

 private:
  static constexpr float kBoundConstant = 0.63518142f;
  // Kingma's cubic.
  static constexpr float kC0 = 0.672395f, kC1 = -1.16145124f, kC2 = 1.50204118f, kC3 = -0.58629921f;
};
