// Noise as a pure function of a key, a draw, a row and a column. src/noise.rs
// describes the layout.
#pragma once

#include "matrix.cuh"

DEVICE uint4 philox(const Noise& noise, uint32_t call, uint32_t row, uint32_t example) {
  const uint64_t salt = noise.salt ? __ldg(noise.salt) : 0;
  uint32_t key0 = noise.key[0] ^ uint32_t(salt), key1 = noise.key[1] ^ uint32_t(salt >> 32);
  uint4 counter = make_uint4(call, row, example, noise.draw);
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53u} * counter.x, b = uint64_t{0xCD9E8D57u} * counter.z;
    counter = make_uint4(uint32_t(b >> 32) ^ counter.y ^ key0, uint32_t(b),
                         uint32_t(a >> 32) ^ counter.w ^ key1, uint32_t(a));
    key0 += 0x9E3779B9u, key1 += 0xBB67AE85u;
  }
  return counter;
}

DEVICE float uniform(uint32_t bits) { return fmaf(float(bits), 0x1p-16f, 0x1p-17f); }

// The hardware's logarithm has an absolute error of 4e-7, too much for a result near 0.
DEVICE float minus_log(float u) {
  const float d = 1.0f - u;
  return d < 0.03f ? d * fmaf(d, fmaf(d, fmaf(d, 0.25f, 1.0f / 3), 0.5f), 1.0f) : -__logf(u);
}

// The words of the octet that starts at `col`, which is 0, 2, 4 or 6 past a multiple of 32.
// The caller adds `row_offset` to whichever of `row` and `example` counts the batch.
DEVICE uint4 octet_words(const Noise& noise, uint32_t row, uint32_t example, uint32_t col) {
  return philox(noise, col / 32 * 4 + col % 8 / 2, row, example);
}

DEVICE Octet normals(const Noise& noise, uint32_t row, uint32_t example, uint32_t col) {
  const uint4 output = octet_words(noise, row, example, col);
  const uint32_t words[4] = {output.x, output.y, output.z, output.w};
  Octet xi;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float squared = 2.0f * minus_log(uniform(words[i] >> 16));
    // The hardware's sine is most accurate on [-pi, pi], and half a turn only changes the sign.
    const float radius = -squared * rsqrtf(squared);
    const float angle = 6.2831853f * (uniform(words[i] & 0xffff) - 0.5f);
    xi.values[2 * i] = radius * __cosf(angle);
    xi.values[2 * i + 1] = radius * __sinf(angle);
  }
  return xi;
}

DEVICE Octet signs(const Noise& noise, uint32_t row, uint32_t col) {
  const uint4 words = philox(noise, col / 128, row, 0);
  const uint32_t word = col & 64 ? (col & 32 ? words.w : words.z) : (col & 32 ? words.y : words.x);
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    octet.values[i] = word >> Octet::column(col % 32, i) & 1 ? -1.0f : 1.0f;
  return octet;
}

// Zero-mean normal values, and their derivatives with respect to their variances.
struct Draw {
  Octet noise, r;
};

DEVICE Draw draw(const Octet& variance, const Octet& xi) {
  constexpr float kVarianceFloor = 1e-30f;
  Draw result;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float floored = variance.values[i] + kVarianceFloor;
    const float xi_over_deviation = xi.values[i] * rsqrtf(floored);
    result.noise.values[i] = floored * xi_over_deviation;
    result.r.values[i] = variance.values[i] == 0.0f ? 0.0f : 0.5f * xi_over_deviation;
  }
  return result;
}
