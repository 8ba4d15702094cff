// One pruned layer in compressed sparse rows, in f32, through global memory.
//
// Blocks have 256 threads. `sparse_sites` serves many sites with each weight: a warp decodes 32
// weights of a row at a time, and each lane multiplies them into four sites. Its input is best laid
// out with neighbouring sites adjacent. `sparse_rows` is for a linear layer on a few examples,
// where a weight serves only one: a team of lanes shares out a row.

#include "images.cuh"
#include "occupancy.cuh"
#include "sparse.cuh"

DEVICE float& at(const Strided& m, uint32_t example, uint32_t channel, uint32_t pixel) {
  return m.data[example * m.example_pitch + uint64_t{channel} * m.channel_pitch +
                uint64_t{pixel} * m.pixel_pitch];
}

KERNEL sparse_pick(const SparsePickParams p) {
  for_each_element(p.x.rows, p.picked, [&](uint32_t example, uint32_t j) {
    at(p.to, example, 0, j) = picked(p.x, p.inputs, example, j);
  });
}

// A lane's share of a row's sum. The middle of the row is read four weights at a time.
DEVICE float sum_share(const SparseLayer& l, const Row& row, const float* x, uint32_t lane,
                       uint32_t lanes) {
  const uint64_t inputs = held_address(reinterpret_cast<uint64_t>(x));
  const auto input = [&](uint32_t column) {
    return __ldg(reinterpret_cast<const float*>(inputs) + min(column, l.group_inputs - 1));
  };
  const bool is_aligned =
      (reinterpret_cast<uint64_t>(l.columns) | reinterpret_cast<uint64_t>(l.values)) % 16 == 0;
  const uint32_t middle = is_aligned ? min((row.begin + 3) & ~3u, row.end) : row.end;
  const uint32_t quads = (row.end - middle) / 4;
  const uint4* const columns = reinterpret_cast<const uint4*>(l.columns + middle);
  const float4* const values = reinterpret_cast<const float4*>(l.values + middle);
  float sum = 0.0f;
  const auto add_quad = [&](uint32_t i) {
    const uint4 column = __ldg(columns + i);
    const float4 value = __ldg(values + i);
    sum = fmaf(value.x, input(column.x), fmaf(value.y, input(column.y), sum));
    sum = fmaf(value.z, input(column.z), fmaf(value.w, input(column.w), sum));
  };
  uint32_t quad = lane;
#pragma unroll 1
  for (; quad + lanes < quads; quad += 2 * lanes) add_quad(quad), add_quad(quad + lanes);
  if (quad < quads) add_quad(quad);
#pragma unroll 1
  for (uint32_t i = row.begin + lane; i < row.end - 4 * quads; i += lanes) {
    const uint32_t weight = i < middle ? i : i + 4 * quads;
    sum = fmaf(l.values[weight], input(l.columns[weight]), sum);
  }
  return sum;
}

// Neighbouring teams take the same row for each example.
KERNEL sparse_rows(const SparseLayerParams p) {
  const uint32_t lanes = 1 << p.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const uint32_t team =
      blockIdx.x * (kBlockThreads >> p.lanes_log2) + (threadIdx.x >> p.lanes_log2);
  const auto [own_channel, example] = divide(team, p.sites);
  const uint32_t n = min(own_channel, p.channels - 1);
  const float* const x = p.from.data + example * p.from.example_pitch;
  float sum = sum_share(p.layer, row_of(p.layer, n), x, lane, lanes);
#pragma unroll 1
  for (uint32_t distance = lanes / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(0xffffffffu, sum, distance);
  if (lane == 0 && n == own_channel)
    at(p.to, example, n, 0) = activated(p.layer, sum + p.layer.bias[n]);
}

// Three ways to tell whether a tap lies on the image. Each makes two words of a tap, and two of a
// site. With no padding, every tap does.
struct Unpadded {
  static DEVICE uint2 of_tap(const SparseLayer&, uint32_t, uint32_t) { return {1, 0}; }
  static DEVICE uint2 of_no_tap() { return {}; }
  static DEVICE uint2 of_site(const SparseLayer&, uint32_t, uint32_t) { return {}; }
  static DEVICE bool is_inside(const SparseLayer&, uint2, uint2 tap) { return tap.x != 0; }
};

// This one has a bit for each row and each column of the kernel, which must be 31 at most together.
struct ByMask {
  static constexpr uint32_t kAlways = 1u << 31;

  static DEVICE uint2 of_tap(const SparseLayer& l, uint32_t y, uint32_t x) {
    return {1u << y | 1u << (l.y.taps + x), 0};
  }
  static DEVICE uint2 of_no_tap() { return {kAlways, 0}; }

  static DEVICE uint2 of_site(const SparseLayer& l, uint32_t y, uint32_t x) {
    return {kAlways | outside(l.y, y) | outside(l.x, x) << l.y.taps, 0};
  }

  static DEVICE bool is_inside(const SparseLayer&, uint2 site, uint2 tap) {
    return (site.x & tap.x) == 0;
  }

 private:
  static DEVICE uint32_t outside(const Slide& slide, uint32_t position) {
    uint32_t mask = 0, pixel;
#pragma unroll 1
    for (uint32_t tap = 0; tap < slide.taps; ++tap)
      mask |= uint32_t{!find_pixel(slide, position, tap, pixel)} << tap;
    return mask;
  }
};

// This one takes any kernel, and three more instructions.
struct ByBounds {
  static DEVICE uint2 of_tap(const SparseLayer& l, uint32_t y, uint32_t x) {
    return {y * l.y.dilation, x * l.x.dilation};
  }
  static DEVICE uint2 of_no_tap() { return {1u << 31, 0}; }

  static DEVICE uint2 of_site(const SparseLayer& l, uint32_t y, uint32_t x) {
    return {y * l.y.stride - l.y.padding, x * l.x.stride - l.x.padding};
  }

  static DEVICE bool is_inside(const SparseLayer& l, uint2 site, uint2 tap) {
    return (site.x + tap.x < l.y.size) & (site.y + tap.y < l.x.size);
  }
};

// A weight as the lanes that multiply it need it.
struct alignas(16) Decoded {
  float value;
  uint32_t offset;  // in the input, from the first tap of the first channel
  uint2 tap;
};

// A warp's work on a band of sites. The input has its channels first.
template <class Padding>
struct SiteWarp {
  // The weights whose loads a lane has in flight together.
  static constexpr int kAtOnce = 4;

  // The kernel's window at one of the convolution's positions.
  struct Window {
    const float* corner;
    uint2 padding;
  };

  const SparseLayerParams& p;
  const SparseLayer& l;
  // This warp's 32 weights. Those past the row's end serve no tap.
  Decoded* decoded;
  uint32_t first_site;
  Window windows[kSparseSites];
  // A bit for each site: whether the pooling's tap lies on the convolution's output.
  uint32_t pooled;

  // Neighbouring warps take the same sites, so that they share the input in the cache.
  static DEVICE void run(const SparseLayerParams& p) {
    __shared__ Decoded of_warps[kBlockThreads];
    const uint32_t bands = ((p.sites.value - 1) >> p.lanes_log2) / kSparseSites + 1;
    for_each_element<32>(bands, (p.channels + p.run - 1) / p.run, [&](uint32_t band, uint32_t run) {
      const uint32_t lane = threadIdx.x & ((1 << p.lanes_log2) - 1);
      SiteWarp warp{p, p.layer, of_warps + threadIdx.x / 32 * 32,
                    (band * kSparseSites << p.lanes_log2) + lane};
      const uint32_t first = run * p.run, end = min(first + p.run, p.channels);
#pragma unroll 1
      for (uint32_t n = first; n < end; ++n) warp.make_channel(n, n == first);
    });
  }

 private:
  DEVICE uint32_t site(int i) const { return ptx::opaque(first_site) + (i << p.lanes_log2); }

  DEVICE void make_channel(uint32_t n, bool is_first) {
    Octet best = {};
#pragma unroll
    for (int i = 0; i < kSparseSites; ++i) best.values[i] = __uint_as_float(0xff800000u);
    const uint32_t pool_taps = l.pool_y.taps * l.pool_x.taps;
#pragma unroll 1
    for (uint32_t pool_tap = 0; pool_tap < pool_taps; ++pool_tap) {
      if (is_first || pool_taps > 1) place_windows(pool_tap);
      float sums[kSparseSites] = {};
      convolve(sums, n);
#pragma unroll
      for (int i = 0; i < kSparseSites; ++i) {
        if (pooled >> i & 1) best.values[i] = ptx::max_or_nan(best.values[i], sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kSparseSites; ++i) best.values[i] += __ldg(l.bias + n);
    activate(l.activation, best);
    const bool is_first_team = threadIdx.x % 32 >> p.lanes_log2 == 0;
#pragma unroll
    for (int i = 0; i < kSparseSites; ++i) {
      const auto [example, pixel] = divide(site(i), p.positions);
      if (is_first_team && site(i) < p.sites.value) at(p.to, example, n, pixel) = best.values[i];
    }
  }

  DEVICE void place_windows(uint32_t pool_tap) {
    const uint32_t tap_y = pool_tap / l.pool_x.taps, tap_x = pool_tap % l.pool_x.taps;
    pooled = 0;
#pragma unroll
    for (int i = 0; i < kSparseSites; ++i) {
      const auto [example, pixel] = divide(min(site(i), p.sites.value - 1), p.positions);
      const auto [down, across] = divide(pixel, p.width);
      uint32_t y, x;
      const bool found =
          find_pixel(l.pool_y, down, tap_y, y) & find_pixel(l.pool_x, across, tap_x, x);
      if (!found) y = x = 0;
      pooled |= uint32_t{found} << i;
      const int32_t corner =
          (y * l.y.stride - l.y.padding) * l.x.size + (x * l.x.stride - l.x.padding);
      const float* const first = &at(p.from, example, 0, 0) + int64_t{corner} * p.from.pixel_pitch;
      windows[i] = {reinterpret_cast<const float*>(held_address(reinterpret_cast<uint64_t>(first))),
                    Padding::of_site(l, y, x)};
    }
  }

  // One channel's sums at the windows. With fewer than 32 lanes of sites, teams share the weights.
  DEVICE void convolve(float (&sums)[kSparseSites], uint32_t n) const {
    const uint32_t lane = threadIdx.x % 32, teams = 32 >> p.lanes_log2;
    const uint32_t first_channel = divide(n, p.group_outputs).quotient * l.group_inputs;
    const Row row = row_of(l, n);
#pragma unroll 1
    for (uint32_t first = row.begin; first < row.end; first += 32) {
      __syncwarp();
      decoded[lane] = first + lane < row.end ? decode(first + lane, first_channel)
                                             : Decoded{0.0f, 0, Padding::of_no_tap()};
      __syncwarp();
      const uint32_t count = min(row.end - first, 32u);
#pragma unroll 1
      for (uint32_t i = (lane >> p.lanes_log2) * kAtOnce; i < count; i += teams * kAtOnce) {
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) multiply(sums, decoded[i + j]);
      }
    }
#pragma unroll 1
    for (uint32_t distance = 16; distance >> p.lanes_log2 != 0; distance /= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(0xffffffffu, sum, distance);
    }
  }

  DEVICE Decoded decode(uint32_t weight, uint32_t first_channel) const {
    const uint32_t column = min(l.columns[weight], l.group_inputs * p.taps.value - 1);
    const auto [channel, tap] = divide(column, p.taps);
    const auto [y, x] = divide(tap, p.tap_width);
    const uint32_t line = (first_channel + channel) * l.y.size + y * l.y.dilation;
    return {l.values[weight], (line * l.x.size + x * l.x.dilation) * p.from.pixel_pitch,
            Padding::of_tap(l, y, x)};
  }

  DEVICE void multiply(float (&sums)[kSparseSites], const Decoded weight) const {
#pragma unroll
    for (int i = 0; i < kSparseSites; ++i) {
      const Window& window = windows[i];
      const bool inside = Padding::is_inside(l, window.padding, weight.tap);
      if (inside) sums[i] = fmaf(weight.value, __ldg(window.corner + weight.offset), sums[i]);
    }
  }
};

// Asking for only four blocks keeps ptxas from spilling to fit five.
#define SITES(name, Padding)                                                                       \
  extern "C" __global__ __launch_bounds__(kBlockThreads, 4) void name(const SparseLayerParams p) { \
    SiteWarp<Padding>::run(p);                                                                     \
  }

SITES(sparse_sites, Unpadded)
SITES(sparse_sites_masked, ByMask)
SITES(sparse_sites_bounded, ByBounds)
