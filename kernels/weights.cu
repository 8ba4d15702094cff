// The passes that visit each weight once: operands, KL and optimiser.
//
// Blocks have 256 threads, and a thread takes every element a whole grid apart. Sums run in an
// order that the shape alone decides, with no atomics.

#include "families.cuh"

template <class Visit>
DEVICE void for_each_weight(const PosteriorParams& p, Visit visit) {
  for_each_element(p.theta.rows, p.theta.cols,
                   [&](uint32_t row, uint32_t col) { visit(AnyWeight(p, row, col), row, col); });
}

KERNEL prepare(const PosteriorParams p) {
  for_each_weight(p, [&](const AnyWeight& weight, uint32_t row, uint32_t col) {
    const float2 operands = weight.operands();
    store(p.first, row, col, operands.x);
    store(p.second, row, col, operands.y);
  });
}

KERNEL prepare_backward(const PosteriorParams p) {
  for_each_weight(p, [&](const AnyWeight& weight, uint32_t row, uint32_t col) {
    const float2 gradients = weight.chain(at(p.first, row, col), at(p.second, row, col));
    at(p.first, row, col) = gradients.x;
    at(p.second, row, col) = gradients.y;
  });
}

KERNEL kl_backward(const PosteriorParams p) {
  for_each_weight(p, [&](const AnyWeight& weight, uint32_t row, uint32_t col) {
    const float2 gradients = weight.kl_gradients();
    const auto keep = [&](float& to, float value) { to = p.accumulate ? to + value : value; };
    if (present(p.first)) keep(at(p.first, row, col), gradients.x);
    keep(at(p.second, row, col), gradients.y);
  });
}

// Sums both values over the block, into one row of `out`.
DEVICE void write_block_sums(double kl, double kept, const Matrix& out, uint32_t row) {
  constexpr int kWarps = kBlockThreads / 32;
  __shared__ double warps[2][kWarps];
  kl = sum_lanes(kl), kept = sum_lanes(kept);
  if (threadIdx.x % 32 == 0) warps[0][threadIdx.x / 32] = kl, warps[1][threadIdx.x / 32] = kept;
  __syncthreads();
  if (threadIdx.x < 2) {
    double total = 0.0;
    for (int warp = 0; warp < kWarps; ++warp) total += warps[threadIdx.x][warp];
    at<double>(out, row, threadIdx.x) = total;
  }
}

// The first stage: one row of `parts` per block.
KERNEL kl_parts(const KlParams params) {
  const PosteriorParams& p = params.posterior;
  double kl = 0.0;
  uint64_t kept = 0;
  for_each_weight(p, [&](const AnyWeight& weight, uint32_t, uint32_t) {
    kl += weight.kl();
    kept += !weight.free.pruned(p.cutoff);
  });
  write_block_sums(kl * p.factor, double(kept), params.parts, blockIdx.x);
}

// The second stage, in one block.
KERNEL kl_totals(const KlParams p) {
  double kl = 0.0, kept = 0.0;
  for (uint32_t row = threadIdx.x; row < p.parts.rows; row += kBlockThreads) {
    kl += at<double>(p.parts, row, 0), kept += at<double>(p.parts, row, 1);
  }
  write_block_sums(kl, kept, p.totals, 0);
}

KERNEL update(const UpdateParams p) {
  for_each_element(p.parameter.value.rows, p.parameter.value.cols, [&](uint32_t row, uint32_t col) {
    State<Single> state(p.parameter, row, col);
    float& value = state.value.values[0];
    state.step(p.step, p.parameter, 0, fmaf(p.weight_decay, value, at(p.gradient, row, col)));
    if (value > p.ceiling) value = p.ceiling;
    state.write(p.parameter, row, col);
  });
}

KERNEL update_posterior(const UpdatePosteriorParams p) {
  for_each_element(p.d_theta.rows, p.d_theta.cols, [&](uint32_t row, uint32_t col) {
    step_posterior<false>(p.update, row, col, Single{at(p.d_theta, row, col)},
                          Single{at(p.d_log_sigma2, row, col)});
  });
}
