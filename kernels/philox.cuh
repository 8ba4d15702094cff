// Noise as a pure function of a key, a draw, a row and a column. src/noise.rs
// describes the layout.
#pragma once

#include "math.cuh"
#include "octet.cuh"

// The four words of one call.
struct Words {
  uint32_t values[4];
};

// Make one outside any loop, since it reads the salt. The caller adds `row_offset` to whichever of
// `row` and `example` counts the batch.
struct Philox {
  uint32_t key[2], draw;

  DEVICE explicit Philox(const Noise& noise) : draw(noise.draw) {
    const uint64_t salt = noise.salt ? __ldg(noise.salt) : 0;
    key[0] = noise.key[0] ^ uint32_t(salt), key[1] = noise.key[1] ^ uint32_t(salt >> 32);
  }

  DEVICE Words call(uint32_t index, uint32_t row, uint32_t example) const {
    uint4 counter = make_uint4(index, row, example, draw);
#pragma unroll
    for (uint32_t round = 0; round < 10; ++round) {
      const uint2 a = ptx::multiply_wide(counter.x, 0xD2511F53u);
      const uint2 b = ptx::multiply_wide(counter.z, 0xCD9E8D57u);
      counter = make_uint4(b.y ^ counter.y ^ (key[0] + round * 0x9E3779B9u), b.x,
                           a.y ^ counter.w ^ (key[1] + round * 0xBB67AE85u), a.x);
    }
    return {counter.x, counter.y, counter.z, counter.w};
  }

  // A word for each pair of the spaced octet that starts at `col`.
  DEVICE Words spaced(uint32_t row, uint32_t example, uint32_t col) const {
    return call(col / 32 * 4 + col % 8 / 2, row, example);
  }

  // The same for adjacent columns. The whole warp calls it, and each four lanes cover 32 columns of
  // one row. Each makes the words of a spaced octet, and then they trade.
  DEVICE Words adjacent(uint32_t row, uint32_t example, uint32_t col) const {
    Words words = call(col / 8, row, example);
#pragma unroll
    for (int distance = 1; distance <= 2; ++distance) {
      const bool upper = threadIdx.x & distance;
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        uint32_t& low = words.values[pair * (3 - distance)];
        uint32_t& high = words.values[pair * (3 - distance) + distance];
        const uint32_t traded = __shfl_xor_sync(0xffffffffu, upper ? low : high, distance);
        low = upper ? traded : low;
        high = upper ? high : traded;
      }
    }
    return words;
  }

  DEVICE Octet signs(uint32_t row, uint32_t col) const {
    const Words words = call(col / 128, row, 0);
    const uint32_t word = col & 64 ? (col & 32 ? words.values[3] : words.values[2])
                                   : (col & 32 ? words.values[1] : words.values[0]);
    Octet octet;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      octet.values[i] = word >> Spaced(row, col % 32).column(i) & 1 ? -1.0f : 1.0f;
    return octet;
  }
};

// (bits + 1/2) / 65536 for one half of a word. As a fraction of 128, the bits need no conversion.
template <int kHalf>
DEVICE float uniform(uint32_t word) {
  const uint32_t past_128 = 0x43000000u + (kHalf ? word >> 16 : word & 0xffff);
  return __uint_as_float(past_128) - (128.0f - 0x1p-17f);
}

DEVICE Octet normals(const Words& words, float variance = 1.0f) {
  constexpr float kPi = 3.14159265f;
  Octet xi;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float u = uniform<1>(words.values[i]);
    // The hardware's sine is most accurate on [-pi, pi], and half a turn only changes the sign.
    const float radius = -ptx::square_root(scaled_logarithm(-2.0f * variance, u, u - 1.0f));
    const float angle = fmaf(uniform<0>(words.values[i]), 2.0f * kPi, -kPi);
    xi.values[2 * i] = radius * __cosf(angle);
    xi.values[2 * i + 1] = radius * __sinf(angle);
  }
  return xi;
}

// Zero-mean normal values, and their derivatives with respect to their variances.
struct Draw {
  Octet noise, r;
};

// With twice the variance, and noise of half of it, neither result needs a factor.
DEVICE Draw draw(const Octet& variance, const Words& words) {
  constexpr float kVarianceFloor = 1e-30f;
  const Octet xi = normals(words, 0.5f);
  Draw result;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float doubled = fmaf(2.0f, variance.values[i], 2.0f * kVarianceFloor);
    const float r = xi.values[i] * ptx::reciprocal_root(doubled);
    result.noise.values[i] = doubled * r;
    result.r.values[i] = variance.values[i] == 0.0f ? 0.0f : r;
  }
  return result;
}
