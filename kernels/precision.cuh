// The ways to multiply on tensor cores. `OfNoise` is that of the second product, whose computed
// operands come from `square` and `multiply`.
//
// `Raw` is four registers as they come from shared memory: 16 outputs by 32 bytes of depth. That is
// one left operand of an mma, or two right operands of 8 columns each, one after the other.
#pragma once

#include "matrix.cuh"

struct Raw {
  uint32_t r[4];
};

struct Bf16 {
  using Element = uint16_t;
  static constexpr DType kType = kBf16;
  static constexpr bool kIsSplit = false;
  using OfNoise = Bf16;
  using Fragment = Raw;

  static DEVICE uint32_t multiply(uint32_t a, uint32_t b) { return ptx::multiply_bf16(a, b); }
  static DEVICE uint32_t square(uint32_t a) { return multiply(a, a); }
  static DEVICE float total(uint32_t pair) { return unpack(kBf16, pair).x + unpack(kBf16, pair).y; }
  static DEVICE Fragment convert(const Raw& raw) { return raw; }

  static DEVICE void mma(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
    ptx::mma_bf16(sum, a.r, b.r[2 * half], b.r[2 * half + 1]);
  }
};

// A square of f16 overflows past 255, and a variance underflows, so the second product is in bf16.
struct F16 : Bf16 {
  static constexpr DType kType = kF16;

  static DEVICE uint32_t times(float2 a, float2 b) { return pack(kBf16, a.x * b.x, a.y * b.y); }
  static DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    return times(unpack(kF16, a), unpack(kBf16, b));
  }
  static DEVICE uint32_t square(uint32_t a) { return times(unpack(kF16, a), unpack(kF16, a)); }
  static DEVICE float total(uint32_t pair) { return unpack(kF16, pair).x + unpack(kF16, pair).y; }

  static DEVICE void mma(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
    ptx::mma_f16(sum, a.r, b.r[2 * half], b.r[2 * half + 1]);
  }
};

struct Tf32 {
  using Element = uint32_t;
  static constexpr DType kType = kF32;
  static constexpr bool kIsSplit = false;
  using OfNoise = Tf32;
  using Fragment = Raw;

  static DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    return __float_as_uint(__fmul_rn(__uint_as_float(a), __uint_as_float(b)));
  }
  static DEVICE uint32_t square(uint32_t a) { return multiply(a, a); }
  static DEVICE float total(uint32_t value) { return __uint_as_float(value); }

  // Left alone, the tensor cores would drop the low 13 bits, and so shrink every variance. Half a
  // unit more makes that round. It is added as a float, so that a NaN stays one.
  static DEVICE Fragment convert(const Raw& raw) {
    Fragment rounded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float leading = __uint_as_float(raw.r[i] & 0xff800000u);
      rounded.r[i] = __float_as_uint(fmaf(leading, 0x1p-11f, __uint_as_float(raw.r[i])));
    }
    return rounded;
  }

  static DEVICE void mma(float (&sum)[4], const Fragment& a, const Fragment& b, int half) {
    ptx::mma_tf32(sum, a.r, b.r[2 * half], b.r[2 * half + 1]);
  }
};

// Splits each value into two tf32 parts, and adds the three products that matter.
struct F32 : Tf32 {
  static constexpr bool kIsSplit = true;
  using OfNoise = F32;
  struct Fragment {
    Raw high, low;
  };

  // The tensor cores drop the low 13 bits by themselves.
  static DEVICE Fragment convert(const Raw& raw) {
    Raw rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float high = __uint_as_float(raw.r[i] & 0xffffe000u);
      rest.r[i] = __float_as_uint(__uint_as_float(raw.r[i]) - high);
    }
    return {raw, rest};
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
