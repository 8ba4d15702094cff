// Building a batch, scoring it, and filling a matrix with noise.
//
// Blocks have 256 threads. The losses give each row to one warp, and write its loss and error to
// that row of `scores`, so nothing is summed across warps.

#include "activation.cuh"
#include "philox.cuh"

DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }

KERNEL fill_noise(const NoiseParams p) {
  for_each_octet(p.out, [&](uint32_t row, uint32_t col) {
    const uint32_t place = p.noise.row_offset + row;
    const Octet values =
        p.distribution == kSign ? signs(p.noise, place, col) : normals(p.noise, place, 0, col);
    values.write(p.out, row, col);
  });
}

KERNEL sample_weights(const SampleWeightsParams p) {
  for_each_octet(p.out, [&](uint32_t row, uint32_t col) {
    const Octet mean = present(p.w) ? Octet::read(p.w, row, col) : Octet{};
    const Draw sample =
        draw(Octet::read(p.s, row, col), normals(p.noise, p.noise.row_offset + row, 0, col));
    (mean + sample.noise).write(p.out, row, col);
    sample.r.write(p.weight_r, row, col);
  });
}

KERNEL sample_outputs(const SampleOutputsParams p) {
  for_each_octet(p.y, [&](uint32_t row, uint32_t col) {
    Octet y = Octet::read(p.mean, row % p.mean.rows, col);
    if (present(p.variance)) {
      const Octet variance = Octet::read(p.variance, row % p.mean.rows, col);
      y = y + draw(variance, normals(p.noise, p.noise.row_offset + row, 0, col)).noise;
    }
    activate(p.activation, y);
    y.write(p.y, row, col);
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

// `score(row, lane)` runs on a whole warp, and returns the row's loss and error.
template <class Score>
DEVICE void score_rows(const ScoreParams& p, Score score) {
  const uint32_t lane = threadIdx.x % 32;
  for_each_element<32>(p.outputs.rows, 1, [&](uint32_t row, uint32_t) {
    const float2 scores = score(row, lane);
    if (lane < 2) at(p.scores, row, lane) = lane == 0 ? scores.x : scores.y;
  });
}

KERNEL cross_entropy(const ScoreParams p) {
  const uint32_t classes = p.outputs.cols;
  score_rows(p, [&](uint32_t row, uint32_t lane) {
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

    const uint32_t label = at<uint32_t>(p.targets, row, 0);
    for (uint32_t j = lane; j < p.gradient.cols; j += 32) {
      store(p.gradient, row, j, p.factor * (expf(logits[j] - largest) / sum - (j == label)));
    }
    const float own = label < classes ? logits[label] : not_a_number();
    return make_float2(logf(sum) + (largest - own), best != label);
  });
}

// `term(output, target, row, col)` returns one output's loss, error and gradient.
template <class Term>
DEVICE void score_each(const ScoreParams& p, Term term) {
  score_rows(p, [&](uint32_t row, uint32_t lane) {
    float loss = 0.0f, error = 0.0f;
    for (uint32_t j = lane; j < p.outputs.cols; j += 32) {
      const float3 own = term(at(p.outputs, row, j), at(p.targets, row, j), row, j);
      loss += own.x, error += own.y;
      if (present(p.gradient)) store(p.gradient, row, j, p.factor * own.z);
    }
    return make_float2(sum_lanes(loss), sum_lanes(error));
  });
}

KERNEL squared_error(const ScoreParams p) {
  score_each(p, [&](float y, float target, uint32_t row, uint32_t col) {
    constexpr float kLogTwoPi = 1.8378771f;
    const float residual = y - target, square = residual * residual;
    if (!present(p.log_variance)) return make_float3(0.5f * square, square, residual);
    const float log_variance = at(p.log_variance, 0, col), precision = expf(-log_variance);
    if (present(p.shares)) at(p.shares, row, col) = 0.5f * p.factor * (1.0f - square * precision);
    return make_float3(0.5f * (square * precision + log_variance + kLogTwoPi), square,
                       residual * precision);
  });
}

KERNEL bernoulli(const ScoreParams p) {
  score_each(p, [&](float logit, float target, uint32_t, uint32_t) {
    const float small = expf(-fabsf(logit)), wrong = (logit > 0.0f) != (target > 0.5f);
    return make_float3(fmaxf(logit, 0.0f) - logit * target + log1pf(small), wrong / p.outputs.cols,
                       (logit < 0.0f ? small : 1.0f) / (1.0f + small) - target);
  });
}
