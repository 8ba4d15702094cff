// Building a batch, scoring it, and filling a matrix with noise.
//
// Blocks have 256 threads. The losses give each row to one warp or one block, and write its loss
// and error to that row of `scores`, so nothing is summed across blocks.

#include "activation.cuh"
#include "philox.cuh"

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }

KERNEL fill_noise(const NoiseParams p) {
  const Philox philox(p.noise);
  for_each_spaced_octet(p.out, [&](const Spaced& place) {
    const uint32_t row = p.noise.row_offset + place.row;
    place.write_any(p.out, p.distribution == kSign ? philox.signs(row, place.col)
                                                   : normals(philox.spaced(row, 0, place.col)));
  });
}

KERNEL sample_weights(const SampleWeightsParams p) {
  const Philox philox(p.noise);
  for_each_spaced_octet(p.out, [&](const Spaced& place) {
    const Octet mean = present(p.w) ? place.read_any(p.w) : Octet{};
    const Octet variance = place.read_any(p.s);
    const Draw sample = draw(variance, philox.spaced(p.noise.row_offset + place.row, 0, place.col));
    place.write_any(p.out, mean + sample.noise);
    place.write_any(p.weight_r, sample.r);
  });
}

KERNEL sample_outputs(const SampleOutputsParams p) {
  const Philox philox(p.noise);
  for_each_spaced_octet(p.y, [&](const Spaced& place) {
    const Spaced of_moments(place.row % p.mean.rows, place.col);
    Octet y = of_moments.read_any(p.mean);
    if (present(p.variance)) {
      const Octet variance = of_moments.read_any(p.variance);
      y = y + draw(variance, philox.spaced(p.noise.row_offset + place.row, 0, place.col)).noise;
    }
    activate(p.activation, y);
    place.write_any(p.y, y);
  });
}

KERNEL gather(const GatherParams p) {
  for_each_element(p.out.rows, p.out.cols, [&](uint32_t row, uint32_t col) {
    const uint32_t index = at<uint32_t>(p.indices, row, 0);
    float raw = not_a_number();
    if (index < p.source.rows) {
      raw = p.source.dtype == kU8 ? float(at<uint8_t>(p.source, index, col))
                                  : at(p.source, index, col);
    }
    store(p.out, row, col, (raw - at(p.offset, 0, col)) * at(p.scale, 0, col));
  });
}

KERNEL cross_entropy(const ScoreParams p) {
  const uint32_t classes = p.outputs.cols, lane = threadIdx.x % 32;
  for_each_element<32>(p.outputs.rows, 1, [&](uint32_t row, uint32_t) {
    const uint32_t label = at<uint32_t>(p.targets, row, 0);
    const float* logits = &at(p.outputs, row, 0);
    float largest = logits[0];
    for (uint32_t j = lane; j < classes; j += 32) largest = fmaxf(largest, logits[j]);
    largest = reduce_lanes(largest, [](float a, float b) { return fmaxf(a, b); });

    float sum = 0.0f;
    uint32_t best = classes;
    for (uint32_t j = lane; j < classes; j += 32) {
      sum += expf(logits[j] - largest);
      if (logits[j] == largest) best = min(best, j);
    }
    sum = sum_lanes(sum);
    best = reduce_lanes(best, [](uint32_t a, uint32_t b) { return min(a, b); });

    for (uint32_t j = lane; j < p.gradient.cols; j += 32) {
      store(p.gradient, row, j, p.factor * (expf(logits[j] - largest) / sum - (j == label)));
    }
    const float own = label < classes ? logits[label] : not_a_number();
    if (lane < 2) at(p.scores, row, lane) = lane == 0 ? logf(sum) + (largest - own) : best != label;
  });
}

// One output's loss and error, and the gradients of its loss.
struct Term {
  float loss, error, gradient, noise_gradient = 0.0f;
};

// `term(output, target, log_variance)` scores one output. `kTeam` threads share a row.
template <int kTeam, class Score>
DEVICE void score_each_in_teams(const ScoreParams& p, Score term) {
  const bool aligned = all_aligned(p.outputs, p.targets, p.log_variance, p.gradient, p.shares);
  const uint32_t member = threadIdx.x % kTeam;
  for_each_element<kTeam>(p.outputs.rows, 1, [&](uint32_t row, uint32_t) {
    float loss = 0.0f, error = 0.0f;
    for (uint32_t col = 8 * member; col < p.outputs.cols; col += 8 * kTeam) {
      const Ragged<8> octet(row, col, min(p.outputs.cols - col, 8u));
      Octet outputs, targets, log_variances, gradients, shares;
      at_place(aligned, octet, [&](auto place) {
        outputs = place.read(p.outputs);
        targets = place.read(p.targets);
        place.row = 0;
        log_variances = place.read_or_zeros(p.log_variance);
      });
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Term own = term(outputs.values[i], targets.values[i], log_variances.values[i]);
        loss += i < octet.count ? own.loss : 0.0f;
        error += i < octet.count ? own.error : 0.0f;
        gradients.values[i] = p.factor * own.gradient;
        shares.values[i] = p.factor * own.noise_gradient;
      }
      at_place(aligned, octet, [&](auto place) {
        if (present(p.gradient)) place.write_any(p.gradient, gradients);
        if (present(p.shares)) place.write(p.shares, shares);
      });
    }
    const float total =
        kTeam == 32 ? sum_both_over_warp(loss, error) : sum_both_over_block(loss, error);
    if (member < 2) at(p.scores, row, member) = total;
  });
}

template <class Score>
DEVICE void score_each(const ScoreParams& p, Score term) {
  if (p.block_per_row) return score_each_in_teams<kBlockThreads>(p, term);
  score_each_in_teams<32>(p, term);
}

KERNEL squared_error(const ScoreParams p) {
  score_each(p, [&](float y, float target, float log_variance) {
    constexpr float kLogTwoPi = 1.8378771f;
    const float residual = y - target, square = residual * residual;
    const float precision = exponential(-log_variance);
    const float constant = present(p.log_variance) ? kLogTwoPi : 0.0f;
    return Term{0.5f * (square * precision + log_variance + constant), square, residual * precision,
                0.5f * (1.0f - square * precision)};
  });
}

KERNEL bernoulli(const ScoreParams p) {
  score_each(p, [&, share = 1.0f / p.outputs.cols](float logit, float target, float) {
    const float small = exponential(-fabsf(logit));
    const float probability = (logit < 0.0f ? small : 1.0f) * ptx::reciprocal(1.0f + small);
    const bool wrong = (logit > 0.0f) != (target > 0.5f);
    return Term{fmaxf(logit, 0.0f) - logit * target + log_one_plus(small), wrong ? share : 0.0f,
                probability - target};
  });
}
