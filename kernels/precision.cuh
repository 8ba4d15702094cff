// The ways to multiply on tensor cores. `OfNoise` is that of the second product, whose computed
// operands come from `square` and `multiply`.
//
// `Raw` is four registers as they come from shared memory: 16 rows by 32 bytes of depth, in the
// order (rows 0-7, first half), (rows 8-15, first half), (rows 0-7, second half), (rows 8-15,
// second half). That is one left operand of an mma, or two right operands of 8 columns each.
#pragma once

#include "matrix.cuh"

struct Raw {
  uint32_t r[4];
};

struct Bf16 {
  using Element = uint16_t;
  using OfNoise = Bf16;
  using Fragment = Raw;

  static DEVICE uint32_t multiply(uint32_t a, uint32_t b) { return ptx::multiply_bf16(a, b); }
  static DEVICE uint32_t square(uint32_t a) { return multiply(a, a); }
  static DEVICE float total(uint32_t pair) { return unpack(kBf16, pair).x + unpack(kBf16, pair).y; }
  static DEVICE Fragment convert(const Raw& raw) { return raw; }

  static DEVICE void mma(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
    ptx::mma_bf16(sum, a.r, b.r[half], b.r[half + 2]);
  }
};

// A square of f16 overflows past 255, and a variance underflows, so the second product is in bf16.
struct F16 : Bf16 {
  static DEVICE uint32_t times(float2 a, float2 b) { return pack(kBf16, a.x * b.x, a.y * b.y); }
  static DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    return times(unpack(kF16, a), unpack(kBf16, b));
  }
  static DEVICE uint32_t square(uint32_t a) { return times(unpack(kF16, a), unpack(kF16, a)); }
  static DEVICE float total(uint32_t pair) { return unpack(kF16, pair).x + unpack(kF16, pair).y; }

  static DEVICE void mma(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
    ptx::mma_f16(sum, a.r, b.r[half], b.r[half + 2]);
  }
};

struct Tf32 {
  using Element = uint32_t;
  using OfNoise = Tf32;
  using Fragment = Raw;

  static DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    return __float_as_uint(__fmul_rn(__uint_as_float(a), __uint_as_float(b)));
  }
  static DEVICE uint32_t square(uint32_t a) { return multiply(a, a); }
  static DEVICE float total(uint32_t value) { return __uint_as_float(value); }

  // Left alone, the tensor cores would truncate, and so shrink every variance.
  static DEVICE Fragment convert(const Raw& raw) {
    Fragment rounded;
#pragma unroll
    for (int i = 0; i < 4; ++i) rounded.r[i] = ptx::round_to_tf32(__uint_as_float(raw.r[i]));
    return rounded;
  }

  static DEVICE void mma(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
    ptx::mma_tf32(sum, a.r, b.r[half], b.r[half + 2]);
  }
};

// Splits each value into two tf32 parts, and adds the three products that matter.
struct F32 : Tf32 {
  using OfNoise = F32;
  struct Fragment {
    Raw high, low;
  };

  static DEVICE Fragment convert(const Raw& raw) {
    const Raw high = Tf32::convert(raw);
    Raw rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rest.r[i] = __float_as_uint(__uint_as_float(raw.r[i]) - __uint_as_float(high.r[i]));
    }
    return {high, Tf32::convert(rest)};
  }

  // Tensor cores round their sums toward zero, a bias that grows with the depth. The running sum
  // therefore stays outside them (Ootomo and Yokota, 2022).
  static DEVICE void mma(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
    float part[4] = {};
    Tf32::mma(part, a.low, b.high, half);
    Tf32::mma(part, a.high, b.low, half);
    Tf32::mma(part, a.high, b.high, half);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += part[i];
  }
};
