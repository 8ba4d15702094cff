// The maths of one weight: its mask, its KL divergence and its optimiser step.
//
// With z = |theta| / sigma, Molchanov's fit is k1 * odds / (1 + odds) + log(1 + z^2) / 2, where
// odds = exp(2 k3 log z - k2). In this form it needs no epsilon and no clip on log alpha.
#pragma once

#include <type_traits>

#include "matrix.cuh"

constexpr float kK1 = 0.63576f, kK2 = 1.87320f, kK3 = 1.48695f;
// Past this z, the sigmoid is 1 and log(1 + z^2) is log z^2 in f32.
constexpr float kZLimit = 4096.0f;
constexpr float kFlushBelow = 1e-30f;

struct Weight {
  float theta, log_sigma2, sigma;

  DEVICE Weight(float mean, float log_variance)
      : theta(mean), log_sigma2(log_variance), sigma(expf(0.5f * log_variance)) {}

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
    const float z = ratio(), odds = odds_over_z(z) * z;
    const float tail = z >= kZLimit ? logf(fabsf(theta)) - 0.5f * log_sigma2 : 0.5f * log1pf(z * z);
    return kK1 * odds / (1.0f + odds) + tail;
  }

  // Adds `weight` times the KL's gradients to `gradients`.
  DEVICE float2 add_kl_gradients(float weight, float2 gradients) const {
    const float z = ratio(), p = odds_over_z(z);
    const float a = fmaf(p, z, 1.0f) * fmaf(p, z, 1.0f), b = fmaf(z, z, 1.0f);
    const float h = weight * __fdividef(fmaf(kK1 * kK3 * p, b, 0.5f * z * a), a * b);
    const float d_theta =
        z >= kZLimit ? __fdividef(weight, theta) : copysignf(__fdividef(2.0f * h, sigma), theta);
    return make_float2(gradients.x + d_theta, fmaf(-h, z, gradients.y));
  }

 private:
  DEVICE float ratio() const {
    const float z = theta == 0.0f ? 0.0f : __fdividef(fabsf(theta), sigma);
    return z > kZLimit ? kZLimit : z;
  }

  static DEVICE float odds_over_z(float z) {
    return __expf(fmaf(2.0f * kK3 - 1.0f, __logf(z), -kK2));
  }
};

DEVICE float flush(float value) { return fabsf(value) < kFlushBelow ? 0.0f : value; }

// Takes a step of Adam, or of SGD if `p` has no second moment, on one element's values.
DEVICE void advance(const Coefficients& c, const Parameter& p, float gradient, float& value,
                    float& first, float& second) {
  float direction = first = flush(fmaf(c.decay1, first, c.gain1 * gradient));
  if (present(p.second_moment)) {
    second = flush(fmaf(c.gain2 * gradient, gradient, c.decay2 * second));
    direction = __fdividef(direction, sqrtf(second) + c.epsilon);
  }
  value = flush(fmaf(-c.rate, direction, value));
}

// One element, with the interface of an octet.
struct Single {
  float values[1];

  template <bool kOnlyF32 = false>
  static DEVICE Single read(const Matrix& m, uint32_t row, uint32_t col) {
    return {load<kOnlyF32>(m, row, col)};
  }

  template <bool kOnlyF32 = false>
  DEVICE void write(const Matrix& m, uint32_t row, uint32_t col) const {
    store<kOnlyF32>(m, row, col, values[0]);
  }
};

// A `Single` or an `Octet` of a parameter. All loads start before the first store.
template <class Values>
struct State {
  Values value, first, second;

  DEVICE State(const Parameter& p, uint32_t row, uint32_t col)
      : value(Values::template read<true>(p.value, row, col)),
        first(Values::template read<true>(p.first_moment, row, col)),
        second(present(p.second_moment) ? Values::template read<true>(p.second_moment, row, col)
                                        : Values{}) {}

  DEVICE void step(const Coefficients& c, const Parameter& p, int i, float gradient) {
    advance(c, p, gradient, value.values[i], first.values[i], second.values[i]);
  }

  DEVICE void write(const Parameter& p, uint32_t row, uint32_t col) const {
    value.template write<true>(p.value, row, col);
    first.template write<true>(p.first_moment, row, col);
    if (present(p.second_moment)) second.template write<true>(p.second_moment, row, col);
  }
};

DEVICE void step_element(const Coefficients& c, const Parameter& p, uint32_t row, uint32_t col,
                         float gradient) {
  State<Single> state(p, row, col);
  state.step(c, p, 0, gradient);
  state.write(p, row, col);
}

// The KL's gradients, the optimiser and the next operands. With `kChain` the gradients are those of
// the operands, and else those of the parameters.
template <bool kChain, class Values>
DEVICE void step_posterior(const PosteriorStep& p, uint32_t row, uint32_t col, const Values& dw,
                           const Values& ds) {
  State<Values> theta(p.theta, row, col), log_sigma2(p.log_sigma2, row, col);
  Values w, s;
#pragma unroll
  for (int i = 0; i < int(sizeof(Values) / sizeof(float)); ++i) {
    const Weight before(theta.value.values[i], log_sigma2.value.values[i]);
    const float2 gradients = before.add_kl_gradients(
        p.kl_weight, kChain ? before.chain(p.cutoff, dw.values[i], ds.values[i])
                            : make_float2(dw.values[i], ds.values[i]));
    theta.step(p.step, p.theta, i, gradients.x);
    log_sigma2.step(p.step, p.log_sigma2, i, gradients.y);
    const float2 operands =
        Weight(theta.value.values[i], log_sigma2.value.values[i]).operands(p.cutoff);
    w.values[i] = operands.x, s.values[i] = operands.y;
  }
  theta.write(p.theta, row, col);
  log_sigma2.write(p.log_sigma2, row, col);
  if (!present(p.w)) return;
  w.write(p.w, row, col);
  s.write(p.s, row, col);
}

// The end of a weight gradient: it is stored, or else used at once.
template <class Params>
DEVICE void finish_weights(const Params& p, uint32_t row, uint32_t col, const Octet& dw,
                           const Octet& ds) {
  if constexpr (std::is_same_v<Params, BackwardWeightParams>) {
    if (!present(p.dw)) return step_posterior<true>(p.update, row, col, dw, ds);
  }
  const auto keep = [&](const Octet& values, const Matrix& m) {
    (p.accumulate ? values + Octet::read<true>(m, row, col) : values)
        .template write<true>(m, row, col);
  };
  keep(dw, p.dw);
  if (present(p.ds)) keep(ds, p.ds);
}

template <class Params>
DEVICE void finish_bias(const Params& p, uint32_t output, float db) {
  if (present(p.db)) at(p.db, 0, output) = p.accumulate ? at(p.db, 0, output) + db : db;
  if constexpr (std::is_same_v<Params, BackwardWeightParams>) {
    if (present(p.bias.value)) step_element(p.update.step, p.bias, 0, output, db);
  }
}
