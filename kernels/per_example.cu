// The three products with a sample of the weights for each example.
//
// No operand is shared between examples, so tensor cores cannot help, and the time goes into
// making B x N x K normal values. They exist only in registers, and each kernel makes them again.
//
// Blocks have 256 threads. A warp covers 32 columns of the weights with each of its eight teams of
// four lanes, one octet a lane. The teams take different examples, or in backward_input different
// rows.

#include "activation.cuh"
#include "optimiser.cuh"
#include "philox.cuh"

DEVICE uint32_t team() { return threadIdx.x % 32 / 4; }

// This lane's first column in a span of 32.
DEVICE uint32_t octet_col(uint32_t span) { return span * 32 + threadIdx.x % 4 * 2; }

struct WeightNoise {
  Philox philox;
  uint32_t first_example;

  DEVICE explicit WeightNoise(const Noise& noise)
      : philox(noise), first_example(noise.row_offset) {}

  // Each weight's noise in one example, and its derivative with respect to the variance.
  DEVICE Draw of(const Octet& s, uint32_t example, const Spaced& weights) const {
    return draw(s, philox.spaced(weights.row, first_example + example, weights.col));
  }

  // One example's weights.
  DEVICE Octet sample(const Matrix& w, const Matrix& s, uint32_t example,
                      const Spaced& weights) const {
    return weights.read_any(w) + of(weights.read_any(s), example, weights).noise;
  }
};

DEVICE float sum_teams(float value) { return sum_lanes<32, 4>(value); }

DEVICE Octet sum_teams(Octet octet) {
#pragma unroll
  for (float& value : octet.values) value = sum_teams(value);
  return octet;
}

// A warp makes one output for eight examples.
KERNEL forward(const ForwardParams p) {
  const WeightNoise noise(p.noise);
  for_each_element<32>(p.w.rows, (p.x.rows + 7) / 8, [&](uint32_t n, uint32_t group) {
    const uint32_t b = group * 8 + team();
    Octet sums = {};
    for (uint32_t col = octet_col(0); b < p.x.rows && col < p.x.cols; col += 32) {
      sums = sums + Spaced(b, col).read_any(p.x) * noise.sample(p.w, p.s, b, Spaced(n, col));
    }
    float sum = 0.0f;
#pragma unroll
    for (const float value : sums.values) sum += value;
    Octet y = {sum_lanes<4>(sum) + (present(p.bias) ? at(p.bias, 0, n) : 0.0f)};
    activate(p.activation, y);
    if (b < p.x.rows && threadIdx.x % 4 == 0) store(p.y, b, n, y.values[0]);
  });
}

// A warp makes 32 columns of one example's gradient.
KERNEL backward_input(const BackwardInputParams p) {
  const WeightNoise noise(p.noise);
  for_each_element<32>(p.x.rows, (p.x.cols + 31) / 32, [&](uint32_t b, uint32_t span) {
    const uint32_t col = octet_col(span);
    Octet dx = {};
    for (uint32_t n = team(); n < p.w.rows; n += 8) {
      dx = dx + noise.sample(p.w, p.s, b, Spaced(n, col)) * load(p.g, b, n);
    }
    dx = sum_teams(dx);
    if (team() != 0) return;
    activate_backward(p.input_activation, Spaced(b, col).read_any(p.x), dx);
    Spaced(b, col).write_any(p.dx, dx);
  });
}

// The gradients are stored, or else used at once.
DEVICE void finish_weights(const BackwardWeightParams& p, const Spaced& place, const Octet& dw,
                           const Octet& ds) {
  if (present(p.dw)) {
    place.write(p.dw, p.accumulate ? dw + place.read(p.dw) : dw);
    place.write(p.ds, p.accumulate ? ds + place.read(p.ds) : ds);
    return;
  }
  const auto state = PosteriorState<8>::read(p.update, place);
  const auto next = PosteriorOptimiser(p.update).step<true>(state, dw, ds);
  next.write(p.update, place);
  place.write_any(p.update.w, next.w);
  place.write_any(p.update.s, next.s);
}

// A warp makes 32 columns of one row of both gradients.
KERNEL backward_weight(const BackwardWeightParams p) {
  const WeightNoise noise(p.noise);
  for_each_element<32>(p.g.cols, max((p.x.cols + 31) / 32, 1u), [&](uint32_t n, uint32_t span) {
    const uint32_t col = octet_col(span);
    const Spaced weights(n, col);
    const Octet s = weights.read_any(p.s);
    Octet dw = {}, ds = {};
    float db = 0.0f;
    for (uint32_t b = team(); b < p.x.rows; b += 8) {
      const float g = load(p.g, b, n);
      const Octet gradient = Spaced(b, col).read_any(p.x) * g;
      db += g, dw = dw + gradient;
      ds = ds + gradient * noise.of(s, b, weights).r;
    }
    db = sum_teams(db), dw = sum_teams(dw), ds = sum_teams(ds);
    // Every team has read the variances by now, and the update may replace them.
    __syncwarp();
    if (team() != 0) return;
    finish_weights(p, weights, dw, ds);
    if (col == 0) finish_bias(p, n, db);
  });
}
