// The passes over a layer's units: dropout, activations, pooling, sums and conversion.
//
// Blocks have 256 threads. Every output is written by one thread, so nothing needs an atomic.

#include "activation.cuh"
#include "families.cuh"
#include "images.cuh"
#include "philox.cuh"

// Serves both directions: the backward pass is the same product, on the gradient.
KERNEL dropout(const DropoutParams p) {
  const Philox philox(p.noise);
  for_each_spaced_octet(p.out, [&](const Spaced& place) {
    const Octet values = place.read_any(p.values), x = place.read_any(p.x);
    const Words words = philox.spaced(p.noise.row_offset + place.row, 0, place.col);
    Octet mask, shares;
    if (p.binary) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t bits = i % 2 ? words.values[i / 2] & 0xffff : words.values[i / 2] >> 16;
        mask.values[i] = bits < p.dropped ? 0.0f : p.scale;
      }
    } else {
      mask = normals(words);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float log_alpha = 0.0f, deviation = p.scale;
        if (present(p.log_alpha) && place.column(i) < p.out.cols) {
          log_alpha = at(p.log_alpha, 0, place.column(i) / (p.out.cols / p.log_alpha.cols));
          deviation = expf(0.5f * hold(log_alpha));
        }
        const float noise = deviation * mask.values[i];
        shares.values[i] = gate(log_alpha, 0.5f * noise * values.values[i] * x.values[i]);
        mask.values[i] = 1.0f + noise;
      }
      if (present(p.shares)) place.write(p.shares, shares);
    }
    Octet out = values * mask;
    activate_backward(p.input_activation, x, out);
    place.write_any(p.out, out);
  });
}

// Serves both directions: with a gradient, it is the backward pass.
KERNEL activate_alone(const ActivateParams p) {
  for_each_spaced_octet(p.out, [&](const Spaced& place) {
    const Octet x = place.read_any(p.x);
    Octet out = x, gradient = place.read_any(p.g);
    if (p.activation == kGelu) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float value = x.values[i], cdf = normcdff(value);
        out.values[i] = value * cdf;
        gradient.values[i] *= fmaf(value, 0.39894228f * expf(-0.5f * value * value), cdf);
      }
    } else {
      activate(p.activation, out);
      activate_backward(p.activation, out, gradient);
    }
    if (present(p.g)) out = gradient;
    place.write_any(p.out, out);
  });
}

struct Winner {
  float value;
  uint32_t col;
};

// Visits the columns that one window covers. `plane` is the channel's first column.
template <class Visit>
DEVICE void for_each_covered(const PoolParams& p, uint32_t plane, uint32_t y, uint32_t x,
                             Visit visit) {
  for (uint32_t i = 0, down, across; i < p.kernel_size[0]; ++i) {
    if (!find_pixel(p.y_axis, y, i, down)) continue;
#pragma unroll 1
    for (uint32_t j = 0; j < p.kernel_size[1]; ++j) {
      if (find_pixel(p.x_axis, x, j, across)) visit(plane + down * p.x_axis.size + across);
    }
  }
}

// The largest value of one window.
DEVICE Winner find_winner(const PoolParams& p, uint32_t row, uint32_t plane, uint32_t y,
                          uint32_t x) {
  Winner best{__uint_as_float(0xff800000u), ~0u};
  for_each_covered(p, plane, y, x, [&](uint32_t col) {
    const float value = load(p.x, row, col);
    if (best.col == ~0u || value > best.value || value != value) best = {value, col};
  });
  return best;
}

// Stores `pool(row, plane, y, x)` for each window.
template <class Pool>
DEVICE void pool_each_window(const PoolParams& p, Pool pool) {
  const uint32_t positions = p.output[0] * p.output[1], pixels = p.y_axis.size * p.x_axis.size;
  for_each_element(p.out.rows, p.out.cols, [&](uint32_t row, uint32_t col) {
    const uint32_t position = col % positions;
    store(p.out, row, col,
          pool(row, col / positions * pixels, position / p.output[1], position % p.output[1]));
  });
}

KERNEL max_pool(const PoolParams p) {
  pool_each_window(p, [&](uint32_t row, uint32_t plane, uint32_t y, uint32_t x) {
    return find_winner(p, row, plane, y, x).value;
  });
}

KERNEL average_pool(const PoolParams p) {
  const float share = 1.0f / (p.kernel_size[0] * p.kernel_size[1]);
  pool_each_window(p, [&](uint32_t row, uint32_t plane, uint32_t y, uint32_t x) {
    float sum = 0.0f;
    for_each_covered(p, plane, y, x, [&](uint32_t col) { sum += load(p.x, row, col); });
    return sum * share;
  });
}

// The positions from `x` to before `y` are those whose windows span a pixel.
DEVICE uint2 spanning(const Axis& axis, uint32_t taps, uint32_t positions, uint32_t pixel) {
  const uint32_t padded = pixel + axis.padding, reach = (taps - 1) * axis.dilation;
  return make_uint2(padded > reach ? (padded - reach - 1) / axis.stride + 1 : 0,
                    min(padded / axis.stride + 1, positions));
}

// Each pixel collects `factor` times the gradients of the windows that span it, as far as
// `reaches(row, plane, y, x, col)`.
template <class Reaches>
DEVICE void collect_gradients(const PoolParams& p, float factor, Reaches reaches) {
  const uint32_t pixels = p.y_axis.size * p.x_axis.size;
  for_each_element(p.out.rows, p.out.cols, [&](uint32_t row, uint32_t col) {
    const uint32_t channel = col / pixels, pixel = col % pixels;
    const uint2 down = spanning(p.y_axis, p.kernel_size[0], p.output[0], pixel / p.x_axis.size);
    const uint2 across = spanning(p.x_axis, p.kernel_size[1], p.output[1], pixel % p.x_axis.size);
    float sum = 0.0f;
    for (uint32_t y = down.x; y < down.y; ++y) {
#pragma unroll 1
      for (uint32_t x = across.x; x < across.y; ++x) {
        if (!reaches(row, channel * pixels, y, x, col)) continue;
        sum += load(p.g, row, (channel * p.output[0] + y) * p.output[1] + x);
      }
    }
    store(p.out, row, col, sum * factor);
  });
}

KERNEL max_pool_backward(const PoolParams p) {
  collect_gradients(p, 1.0f,
                    [&](uint32_t row, uint32_t plane, uint32_t y, uint32_t x, uint32_t col) {
                      return find_winner(p, row, plane, y, x).col == col;
                    });
}

// Without dilation, a window covers every pixel that it spans.
KERNEL average_pool_backward(const PoolParams p) {
  collect_gradients(p, 1.0f / (p.kernel_size[0] * p.kernel_size[1]), [](auto...) { return true; });
}

// A warp makes one sum.
KERNEL sum(const SumParams p) {
  const uint32_t height = p.out.rows == 1 ? p.values.rows : 1;
  for_each_element<32>(p.out.rows, p.out.cols, [&](uint32_t row, uint32_t col) {
    const uint32_t run = p.values.cols / p.out.cols, lane = threadIdx.x % 32;
    // The lanes lie along a long run, and else down the rows.
    const bool along = run >= 32 || height == 1;
    double total = 0.0;
    for (uint32_t i = along ? 0 : lane; i < height; i += along ? 1 : 32) {
#pragma unroll 1
      for (uint32_t j = along ? lane : 0; j < run; j += along ? 32 : 1) {
        const float factor = present(p.factors) ? at(p.factors, row + i, col * run + j) : 1.0f;
        total += factor * at(p.values, row + i, col * run + j);
      }
    }
    total = sum_lanes(total);
    if (lane == 0) at(p.out, row, col) = total;
  });
}

KERNEL convert(const SumParams p) {
  for_each_element(p.out.rows, p.out.cols, [&](uint32_t row, uint32_t col) {
    store(p.out, row, col, load(p.values, row, col));
  });
}
