// The optimiser's step, on a lane's share of any tensor, and of Sparse VD's weights.
#pragma once

#include "octet.cuh"
#include "weights.cuh"

// `factor`, times the value in device memory if there is one.
DEVICE float times_live(float factor, const float* live) {
  return live ? factor * __ldg(live) : factor;
}

// Adam's coefficients for this launch. SGD's are a special case: no second moment, and epsilon 1.
struct Optimiser : Coefficients {
  // The denominator's terms, over the rate. A rate of 0 makes the second infinite.
  float root_factor, floor;

  DEVICE explicit Optimiser(const Step& step) : Coefficients(step.coefficients) {
    if (const LiveStep& live = step.live; live.steps) {
      const float count = live.count + __ldg(live.steps);
      const float correction = ptx::square_root(-expm1f(count * live.log_beta2));
      rate *= __ldg(live.rate) * correction * ptx::reciprocal(-expm1f(count * live.log_beta1));
      epsilon *= correction;
    }
    root_factor = ptx::min_or_nan(ptx::reciprocal(rate), 1e38f);
    floor = epsilon * ptx::reciprocal(rate);
  }

  DEVICE void advance(float gradient, float& value, float& first, float& second) const {
    first = flush(fmaf(decay1, first, gain1 * gradient));
    second = flush(fmaf(gain2 * gradient, gradient, decay2 * second));
    const float pace = ptx::reciprocal(fmaf(ptx::square_root(second), root_factor, floor));
    value = flush(fmaf(-first, pace, value));
  }

  // One element of a vector.
  DEVICE void advance(const Parameter& p, uint32_t col, float gradient) const {
    float value = at(p.value, 0, col);
    float first = at(p.first_moment, 0, col);
    float second = present(p.second_moment) ? at(p.second_moment, 0, col) : 0.0f;
    advance(gradient, value, first, second);
    at(p.value, 0, col) = value;
    at(p.first_moment, 0, col) = first;
    if (present(p.second_moment)) at(p.second_moment, 0, col) = second;
  }

 private:
  static DEVICE float flush(float value) { return fabsf(value) < 1e-30f ? 0.0f : value; }
};

DEVICE bool is_aligned(const Parameter& p) {
  return all_aligned(p.value, p.first_moment, p.second_moment);
}

DEVICE bool is_aligned(const PosteriorStep& p) {
  return all_aligned(p.theta, p.log_sigma2, p.w, p.s);
}

DEVICE void prefetch_state(const Parameter& p, uint32_t row, uint32_t col) {
  ptx::prefetch_line(&at(p.value, row, col));
  ptx::prefetch_line(&at(p.first_moment, row, col));
  if (present(p.second_moment)) ptx::prefetch_line(&at(p.second_moment, row, col));
}

// Values of a parameter, with their moments.
template <int kWidth>
struct State {
  Floats<kWidth> value, first, second;

  template <class Place>
  static DEVICE State read(const Parameter& p, const Place& place) {
    return {place.read(p.value), place.read(p.first_moment), place.read_or_zeros(p.second_moment)};
  }

  DEVICE void advance(const Optimiser& optimiser, int i, float gradient) {
    optimiser.advance(gradient, value.values[i], first.values[i], second.values[i]);
  }

  template <class Place>
  DEVICE void write(const Parameter& p, const Place& place) const {
    place.write(p.value, value);
    place.write(p.first_moment, first);
    if (present(p.second_moment)) place.write(p.second_moment, second);
  }
};

// The same for Sparse VD's weights.
template <int kWidth>
struct PosteriorState {
  State<kWidth> theta, log_sigma2;

  template <class Place>
  static DEVICE PosteriorState read(const PosteriorStep& p, const Place& place) {
    return {State<kWidth>::read(p.theta, place), State<kWidth>::read(p.log_sigma2, place)};
  }

  template <class Place>
  DEVICE void write(const PosteriorStep& p, const Place& place) const {
    theta.write(p.theta, place);
    log_sigma2.write(p.log_sigma2, place);
  }
};

// The same after a step, with the next operands.
template <int kWidth>
struct SteppedPosterior : PosteriorState<kWidth> {
  Floats<kWidth> w, s;
};

// The KL's gradients, the optimiser and the next operands.
struct PosteriorOptimiser {
  Optimiser optimiser;
  float kl_weight, cutoff;

  DEVICE explicit PosteriorOptimiser(const PosteriorStep& p)
      : optimiser(p.step),
        kl_weight(times_live(p.kl_weight, p.step.live.kl_weight)),
        cutoff(p.cutoff) {}

  // With `kChain` the gradients are those of the operands, and else those of the parameters.
  template <bool kChain, int kWidth>
  DEVICE SteppedPosterior<kWidth> step(const PosteriorState<kWidth>& state,
                                       const Floats<kWidth>& first,
                                       const Floats<kWidth>& second) const {
    SteppedPosterior<kWidth> next{state};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Weight before(state.theta.value.values[i], state.log_sigma2.value.values[i]);
      const float2 of_data = kChain ? before.chain(cutoff, first.values[i], second.values[i])
                                    : make_float2(first.values[i], second.values[i]);
      const float2 gradients = before.add_kl_gradients(kl_weight, of_data);
      next.theta.advance(optimiser, i, gradients.x);
      next.log_sigma2.advance(optimiser, i, gradients.y);
      const Weight after(next.theta.value.values[i], next.log_sigma2.value.values[i]);
      const float2 operands = after.operands(cutoff);
      next.w.values[i] = operands.x, next.s.values[i] = operands.y;
    }
    return next;
  }
};

// The end of a bias's gradient: it is stored, or else used at once.
template <class Params>
DEVICE void finish_bias(const Params& p, uint32_t output, float db) {
  if (present(p.db)) at(p.db, 0, output) = p.accumulate ? at(p.db, 0, output) + db : db;
  if constexpr (std::is_same_v<Params, BackwardWeightParams>) {
    if (present(p.bias.value)) Optimiser(p.update.step).advance(p.bias, output, db);
  }
}
