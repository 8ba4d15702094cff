// Pruned layers in compressed sparse rows, in f32.
//
// Blocks have 256 threads. Activations have a row for each value, with the examples side by side.
// A warp makes one output for `side` examples, and its remaining lanes share out the weights.
//
// `sparse_network` takes a few examples through every layer in shared memory. A network too large
// for that runs `sparse_pick` and then `sparse_layer` for each layer, through global memory.

#include "activation.cuh"

// Whether a tap lies on the image, and if so on which pixel.
DEVICE bool find_pixel(const Slide& s, uint32_t position, uint32_t tap, uint32_t& pixel) {
  pixel = position * s.stride + tap * s.dilation - s.padding;
  return pixel < s.size;
}

DEVICE float picked(const SparseParams& p, uint32_t example, uint32_t j) {
  return at(p.x, example, present(p.inputs) ? min(at<uint32_t>(p.inputs, 0, j), p.x.cols - 1) : j);
}

// One channel at one position. `read(value)` gives this lane's example's. The whole warp calls it.
template <class Read>
DEVICE float convolve(const SparseLayer& l, uint32_t side, uint32_t n, uint32_t y, uint32_t x,
                      Read read) {
  const uint32_t taps = l.y.taps * l.x.taps, first = n / l.group_outputs * l.group_inputs;
  const uint32_t end = min(l.offsets[n + 1], l.count);
  float sum = 0.0f;
#pragma unroll 2
  for (uint32_t i = min(l.offsets[n], end) + threadIdx.x % 32 / side; i < end; i += 32 / side) {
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
  Octet best = {__uint_as_float(0xff800000u)};
#pragma unroll 1
  for (uint32_t tap = 0, y, x; tap < l.pool_y.taps * l.pool_x.taps; ++tap) {
    if (!find_pixel(l.pool_y, position / l.pool_x.output, tap / l.pool_x.taps, y) ||
        !find_pixel(l.pool_x, position % l.pool_x.output, tap % l.pool_x.taps, x))
      continue;
    const float value = convolve(l, side, index / positions, y, x, read);
    if (value > best.values[0] || value != value) best.values[0] = value;
  }
  activate(l.activation, best);
  return best.values[0];
}

KERNEL sparse_network(const SparseParams p, const SparseLayers layers) {
  extern __shared__ float memory[];
  // An odd pitch spreads a column over the banks.
  const uint32_t pitch = p.side | 1, lane = threadIdx.x % 32, own = lane % p.side;
  for (uint32_t first = blockIdx.x * p.side; first < p.x.rows; first += gridDim.x * p.side) {
    for (uint32_t i = threadIdx.x; i < p.picked * p.side; i += kBlockThreads) {
      memory[i % p.picked * pitch + i / p.picked] =
          picked(p, min(first + i / p.picked, p.x.rows - 1), i % p.picked);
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

DEVICE void write_staged(const SparseParams& p, uint32_t example, uint32_t j, float value) {
  (p.to ? p.to[uint64_t{j} * p.x.rows + example] : at(p.y, example, j)) = value;
}

KERNEL sparse_pick(const SparseParams p) {
  for_each_element(p.x.rows, p.picked, [&](uint32_t example, uint32_t j) {
    write_staged(p, example, j, picked(p, example, j));
  });
}

// Asking for only four blocks keeps ptxas from spilling to fit eight.
extern "C" __global__ __launch_bounds__(kBlockThreads,
                                        4) void sparse_layer(const SparseParams p,
                                                             const SparseLayers layers) {
  const uint32_t lane = threadIdx.x % 32, own = lane % p.side;
  for_each_element<32>(
      (p.x.rows + p.side - 1) / p.side, layers.all[0].outputs, [&](uint32_t tile, uint32_t j) {
        const uint32_t example = tile * p.side + own;
        const float* const column = p.from + min(example, p.x.rows - 1);
        const float value = output(layers.all[0], p.side, j,
                                   [&](uint32_t k) { return column[uint64_t{k} * p.x.rows]; });
        if (lane == own && example < p.x.rows) write_staged(p, example, j, value);
      });
}
