// A small pruned network in one launch, in f32. sparse_layer.cu runs larger ones layer by layer.
//
// Blocks have 256 threads, and take a few examples through every layer in shared memory.
// Activations have a row for each value, with the examples side by side. A warp makes one output
// for `side` examples, and its remaining lanes share out the weights.

#include "sparse.cuh"

// One channel at one position. `read(value)` gives this lane's example's. The whole warp calls it.
template <class Read>
DEVICE float convolve(const SparseLayer& l, uint32_t side, uint32_t n, uint32_t y, uint32_t x,
                      Read read) {
  const uint32_t taps = l.y.taps * l.x.taps, first = n / l.group_outputs * l.group_inputs;
  const Row row = row_of(l, n);
  float sum = 0.0f;
#pragma unroll 2
  for (uint32_t i = row.begin + threadIdx.x % 32 / side; i < row.end; i += 32 / side) {
    uint32_t channel = min(l.columns[i], l.group_inputs * taps - 1), tap_y = 0, tap_x = 0, down,
             across;
    if (taps > 1) tap_y = channel % taps / l.x.taps, tap_x = channel % l.x.taps, channel /= taps;
    if (find_pixel(l.y, y, tap_y, down) & find_pixel(l.x, x, tap_x, across)) {
      sum = fmaf(l.values[i], read(((first + channel) * l.y.size + down) * l.x.size + across), sum);
    }
  }
  for (uint32_t distance = 16; distance >= side; distance /= 2)
    sum += __shfl_xor_sync(0xffffffffu, sum, distance);
  return sum + l.bias[n];
}

// One output, after pooling and the activation.
template <class Read>
DEVICE float output(const SparseLayer& l, uint32_t side, uint32_t index, Read read) {
  const uint32_t positions = l.pool_y.output * l.pool_x.output, position = index % positions;
  float best = __uint_as_float(0xff800000u);
#pragma unroll 1
  for (uint32_t tap = 0, y, x; tap < l.pool_y.taps * l.pool_x.taps; ++tap) {
    if (!find_pixel(l.pool_y, position / l.pool_x.output, tap / l.pool_x.taps, y) ||
        !find_pixel(l.pool_x, position % l.pool_x.output, tap % l.pool_x.taps, x))
      continue;
    const float value = convolve(l, side, index / positions, y, x, read);
    if (value > best || value != value) best = value;
  }
  return activated(l, best);
}

KERNEL sparse_network(const SparseNetworkParams p, const SparseLayers layers) {
  extern __shared__ float memory[];
  // An odd pitch spreads a column over the banks.
  const uint32_t pitch = p.side | 1, lane = threadIdx.x % 32, own = lane % p.side;
  for (uint32_t first = blockIdx.x * p.side; first < p.x.rows; first += gridDim.x * p.side) {
    for (uint32_t i = threadIdx.x; i < p.picked * p.side; i += kBlockThreads) {
      memory[i % p.picked * pitch + i / p.picked] =
          picked(p.x, p.inputs, min(first + i / p.picked, p.x.rows - 1), i % p.picked);
    }
    __syncthreads();
#pragma unroll
    for (uint32_t index = 0; index < 4; ++index) {
      if (index >= p.layers) break;
      const uint32_t from = index % 2 * p.second, to = p.second - from;
      for (uint32_t j = threadIdx.x / 32; j < layers.all[index].outputs; j += kBlockThreads / 32) {
        const float value = output(layers.all[index], p.side, j,
                                   [&](uint32_t k) { return memory[(from + k) * pitch + own]; });
        if (lane != own) continue;
        if (index + 1 < p.layers) {
          memory[(to + j) * pitch + own] = value;
        } else if (first + own < p.y.rows) {
          at(p.y, first + own, j) = value;
        }
      }
      __syncthreads();
    }
  }
}
