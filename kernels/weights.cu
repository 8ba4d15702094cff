// The passes that visit each weight once: operands, KL, sparsity and optimiser.
//
// Blocks have 256 threads, and a thread takes every octet or quad a whole grid apart. It starts all
// of its loads before it uses any. Sums of floats run in an order that the shape alone decides,
// with no atomics. Each form of variance, and each prior with it, has kernels of its own.

#include "families.cuh"
#include "optimiser.cuh"

// An octet of a posterior, and of the two matrices that a pass adds to or changes.
template <Variance kVariance>
struct Weights {
  Octet theta, spread, first = {}, second = {};

  DEVICE Weights(const PosteriorParams& p, const Ragged<8>& octet, bool reads_outputs) {
    at_place(is_aligned(p), octet, [&](auto place) {
      theta = place.read(p.theta);
      if (kVariance == kTied && p.spread.cols == 1) {
        const float shared = at(p.spread, p.spread.rows == 1 ? 0 : place.row, 0);
        spread = theta.zip(theta, [=](float, float) { return shared; });
      } else {
        spread = place.read(p.spread);
      }
      if (reads_outputs) first = place.read_or_zeros(p.first), second = place.read(p.second);
    });
  }

  static DEVICE bool is_aligned(const PosteriorParams& p) {
    return all_aligned(p.theta, p.first, p.second) && (p.spread.aligned || p.spread.cols == 1);
  }

  // A Gaussian prior's KL depends on each mean's distance from the prior's own.
  template <Prior kPrior>
  DEVICE void count_from_centre(const PosteriorParams& p, const Ragged<8>& octet) {
    if (kPrior != kGaussian || !present(p.centre)) return;
    at_place(p.centre.aligned, octet, [&](auto place) {
      theta =
          theta.zip(place.read(p.centre), [](float mean, float centre) { return mean - centre; });
    });
  }

  DEVICE AnyWeight<kVariance> operator[](int i) const {
    return {theta.values[i], spread.values[i]};
  }

  // Replaces each weight's `first` and `second` with `change(weight, first, second)`.
  template <class Change>
  DEVICE void change_outputs(Change change) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 changed = change((*this)[i], first.values[i], second.values[i]);
      first.values[i] = changed.x, second.values[i] = changed.y;
    }
  }

  DEVICE void write_gradients(const PosteriorParams& p, const Ragged<8>& octet) const {
    at_place(is_aligned(p), octet, [&](auto place) {
      if (present(p.first)) place.write(p.first, first);
      place.write(p.second, second);
    });
  }
};

template <Variance kVariance>
DEVICE void prepare(const PosteriorParams& p) {
  for_each_run<8>(p.theta, [&](const Ragged<8>& octet) {
    Weights<kVariance> weights(p, octet, false);
    weights.change_outputs([&](auto weight, float, float) { return weight.operands(p.cutoff); });
    at_place(weights.is_aligned(p), octet, [&](auto place) {
      place.write_any(p.first, weights.first);
      place.write_any(p.second, weights.second);
    });
  });
}

template <Variance kVariance>
DEVICE void prepare_backward(const PosteriorParams& p) {
  for_each_run<8>(p.theta, [&](const Ragged<8>& octet) {
    Weights<kVariance> weights(p, octet, true);
    weights.change_outputs(
        [&](auto weight, float dw, float ds) { return weight.chain(p.cutoff, dw, ds); });
    weights.write_gradients(p, octet);
  });
}

template <Variance kVariance, Prior kPrior>
DEVICE void kl_backward(const PosteriorParams& p) {
  for_each_run<8>(p.theta, [&](const Ragged<8>& octet) {
    Weights<kVariance> weights(p, octet, p.accumulate);
    weights.template count_from_centre<kPrior>(p, octet);
    const float factor = times_live(p.factor, p.live_factor);
    weights.change_outputs([&](auto weight, float d_theta, float d_spread) {
      const float2 own = weight.template kl_gradients<kPrior>(p.prior_precision, factor);
      return make_float2(d_theta + own.x, d_spread + own.y);
    });
    weights.write_gradients(p, octet);
  });
}

// Sums both values over the block, into one row of `out`.
DEVICE void write_block_sums(double kl, double kept, const Matrix& out, uint32_t row) {
  const double total = sum_both_over_block(kl, kept);
  if (threadIdx.x < 2) at<double>(out, row, threadIdx.x) = total;
}

// The first stage: one row of `parts` per block.
template <Variance kVariance, Prior kPrior>
DEVICE void kl_parts(const KlParams& params) {
  const PosteriorParams& p = params.posterior;
  double kl = 0.0;
  uint64_t kept = 0;
  for_each_run<8>(p.theta, [&](const Ragged<8>& octet) {
    Weights<kVariance> weights(p, octet, false);
    weights.template count_from_centre<kPrior>(p, octet);
    float octet_kl = 0.0f;
    uint32_t octet_kept = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float term = weights[i].template kl<kPrior>(p.prior_precision, p.log_prior_scale);
      octet_kl += i < octet.count ? term : 0.0f;
      octet_kept += (i < octet.count) & !weights[i].free.pruned(p.cutoff);
    }
    kl += octet_kl, kept += octet_kept;
  });
  write_block_sums(kl * p.factor, double(kept), params.parts, blockIdx.x);
}

#define VARIANCE(name, kVariance)                                           \
  KERNEL prepare_##name(const PosteriorParams p) { prepare<kVariance>(p); } \
  KERNEL prepare_backward_##name(const PosteriorParams p) { prepare_backward<kVariance>(p); }

VARIANCE(free, kFree)
VARIANCE(softplus, kSoftplus)
VARIANCE(tied, kTied)

#define DIVERGENCE(name, kVariance, kPrior)                                    \
  KERNEL kl_parts_##name(const KlParams p) { kl_parts<kVariance, kPrior>(p); } \
  KERNEL kl_backward_##name(const PosteriorParams p) { kl_backward<kVariance, kPrior>(p); }

DIVERGENCE(free_log_uniform, kFree, kLogUniform)
DIVERGENCE(free_gaussian, kFree, kGaussian)
DIVERGENCE(softplus_log_uniform, kSoftplus, kLogUniform)
DIVERGENCE(softplus_gaussian, kSoftplus, kGaussian)
DIVERGENCE(tied_log_uniform, kTied, kLogUniform)
DIVERGENCE(tied_cubic, kTied, kCubic)
DIVERGENCE(tied_bound, kTied, kBound)

// The second stage, in one block.
KERNEL kl_totals(const KlParams p) {
  double kl = 0.0, kept = 0.0;
  for (uint32_t row = threadIdx.x; row < p.parts.rows; row += kBlockThreads) {
    kl += at<double>(p.parts, row, 0), kept += at<double>(p.parts, row, 1);
  }
  write_block_sums(kl, kept, p.totals, 0);
}

KERNEL count_kept(const CountKeptParams p) {
  constexpr int kThresholds = sizeof(p.cutoffs) / sizeof(float);
  const bool aligned = all_aligned(p.theta, p.log_sigma2);
  uint32_t kept[kThresholds] = {};
  for_each_run<8>(p.theta, [&](const Ragged<8>& octet) {
    // Columns past the edge read as zeros, which every threshold prunes.
    Octet theta, log_sigma2;
    at_place(aligned, octet, [&](auto place) {
      theta = place.read(p.theta);
      log_sigma2 = place.read(p.log_sigma2);
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Weight weight(theta.values[i], log_sigma2.values[i]);
#pragma unroll
      for (int k = 0; k < kThresholds; ++k) kept[k] += !weight.pruned(p.cutoffs[k]);
    }
  });
#pragma unroll
  for (int k = 0; k < kThresholds; k += 2) {
    const uint32_t total = sum_both_over_block(kept[k], kept[k + 1]);
    if (threadIdx.x < 2) atomicAdd(&at<uint32_t>(p.counts, 0, k + threadIdx.x), total);
  }
}

// A thread takes a group. A row has as many groups as quads.
KERNEL prune_groups(const PruneGroupsParams p) {
  for_each_run<4>(p.theta, [&](const Ragged<4>& quad) {
    const uint32_t group = quad.col / 4;
    const uint32_t first = group / p.stride * 4 * p.stride + group % p.stride;
    float certainty[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t col = first + i * p.stride;
      const Weight weight(at(p.theta, quad.row, col), at(p.log_sigma2, quad.row, col));
      certainty[i] = fabsf(weight.theta) * ptx::reciprocal(weight.sigma);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t weaker = 0;
#pragma unroll
      for (int other = 0; other < 4; ++other) {
        if (other < i) weaker += certainty[other] < certainty[i];
        if (other > i) weaker += certainty[other] <= certainty[i];
      }
      // A NaN stays, so that it reaches the loss.
      const bool goes = weaker < p.pruned && certainty[i] >= 0.0f;
      if (goes) at(p.theta, quad.row, first + i * p.stride) = 0.0f;
    }
  });
}

KERNEL update(const UpdateParams p) {
  const bool aligned = all_aligned(p.parameter, p.gradient);
  for_each_run<4>(p.gradient, [&](const Ragged<4>& quad) {
    State<4> state;
    Quad gradient;
    at_place(aligned, quad, [&](auto place) {
      state = State<4>::read(p.parameter, place);
      gradient = place.read(p.gradient);
    });
    const Optimiser optimiser(p.step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& value = state.value.values[i];
      state.advance(optimiser, i, fmaf(p.weight_decay, value, gradient.values[i]));
      value = ptx::min_or_nan(value, p.ceiling);
    }
    at_place(aligned, quad, [&](auto place) { state.write(p.parameter, place); });
  });
}

KERNEL update_posterior(const UpdatePosteriorParams p) {
  const bool aligned = all_aligned(p.update, p.d_theta, p.d_log_sigma2);
  for_each_run<8>(p.d_theta, [&](const Ragged<8>& octet) {
    PosteriorState<8> state;
    Octet d_theta, d_log_sigma2;
    at_place(aligned, octet, [&](auto place) {
      state = PosteriorState<8>::read(p.update, place);
      d_theta = place.read(p.d_theta);
      d_log_sigma2 = place.read(p.d_log_sigma2);
    });
    const auto next = PosteriorOptimiser(p.update).step<false>(state, d_theta, d_log_sigma2);
    at_place(aligned, octet, [&](auto place) {
      next.write(p.update, place);
      if (!present(p.update.w)) return;
      place.write_any(p.update.w, next.w);
      place.write_any(p.update.s, next.s);
    });
  });
}
