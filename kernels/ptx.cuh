// Every line of inline PTX. Shared memory is addressed by 32-bit offsets in its own window.
#pragma once

#include <stdint.h>

#define DEVICE __device__ __forceinline__

namespace ptx {

// The same as `threadIdx.x`, but read anew. What a rare path computes from it stays in that path,
// and takes no registers from the loop around it.
DEVICE uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// The same value, of which the compiler can assume nothing. So it does not work out addresses from
// it ahead of a loop, and hold them in registers.
DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE uint64_t opaque_address(uint64_t address) {
  asm volatile("" : "+l"(address));
  return address;
}

#define UNARY(name, instruction)                         \
  DEVICE float name(float x) {                           \
    float result;                                        \
    asm(instruction " %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                       \
  }

UNARY(exp2, "ex2.approx.ftz.f32")
UNARY(log2, "lg2.approx.ftz.f32")
UNARY(reciprocal, "rcp.approx.ftz.f32")
UNARY(square_root, "sqrt.approx.ftz.f32")
UNARY(reciprocal_root, "rsqrt.approx.ftz.f32")

#undef UNARY

DEVICE float min_or_nan(float a, float b) {
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
  return least;
}

DEVICE float max_or_nan(float a, float b) {
  float greatest;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(greatest) : "f"(a), "f"(b));
  return greatest;
}

// The low and the high word of a product.
DEVICE uint2 multiply_wide(uint32_t a, uint32_t b) {
  uint64_t product;
  uint2 words;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  asm("mov.b64 {%0, %1}, %2;" : "=r"(words.x), "=r"(words.y) : "l"(product));
  return words;
}

DEVICE uint64_t add_product(uint64_t sum, uint32_t a, uint32_t b) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(sum) : "r"(a), "r"(b));
  return sum;
}

// Two, four or eight words. Written in C++, these would be merged with the narrow accesses of
// another branch.
template <int kWords>
DEVICE void load_global(uint32_t (&r)[kWords], uint64_t from) {
  if constexpr (kWords == 2) {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];"
                 : "=r"(r[0]), "=r"(r[1])
                 : "l"(from)
                 : "memory");
  }
#pragma unroll
  for (int i = 0; i + 4 <= kWords; i += 4) {
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[i]), "=r"(r[i + 1]), "=r"(r[i + 2]), "=r"(r[i + 3])
                 : "l"(from + 4 * i)
                 : "memory");
  }
}

template <int kWords>
DEVICE void store_global(uint64_t to, const uint32_t (&r)[kWords]) {
  if constexpr (kWords == 2) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(r[0]), "r"(r[1]) : "memory");
  }
#pragma unroll
  for (int i = 0; i + 4 <= kWords; i += 4) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to + 4 * i), "r"(r[i]),
                 "r"(r[i + 1]), "r"(r[i + 2]), "r"(r[i + 3])
                 : "memory");
  }
}

DEVICE void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// Starts copying 4, 8 or 16 bytes, of which the first `valid` are read and the rest are zeros.
template <int kBytes>
DEVICE void copy_async(uint32_t to, const void* from, uint32_t valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
               "r"(valid)
               : "memory");
}

// Starts copying 16 bytes, past L1, and brings the rest of their line into L2.
DEVICE void copy_chunk_if(bool wanted, uint32_t to, uint64_t from) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::128B [%1], [%2], 16;\n}" ::"r"(uint32_t{wanted}),
      "r"(to), "l"(from)
      : "memory");
}

// The same, but unless the source is `inside`, it is not read and the chunk is zeros.
DEVICE void copy_or_clear_chunk_if(bool wanted, uint32_t to, uint64_t from, bool inside) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::128B [%1], [%2], 16, %3;\n}" ::"r"(uint32_t{wanted}),
      "r"(to), "l"(from), "r"(inside ? 16 : 0)
      : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's groups of copies are in flight.
template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

DEVICE void store_shared(uint32_t to, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(first), "f"(second) : "memory");
}

DEVICE void store_shared(uint32_t to, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(value) : "memory");
}

DEVICE uint32_t load_shared(uint32_t from) {
  uint32_t value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  return value;
}

// Four words.
DEVICE void load_shared(uint32_t* r, uint32_t from) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(from)
               : "memory");
}

DEVICE void store_shared(uint32_t to, const uint32_t (&r)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

// Loads four matrices of eight 16-byte rows. Lane 8m + i names row i of matrix m.
DEVICE void load_matrices(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&r)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}

DEVICE void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_f16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_tf32(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE uint32_t pack_f16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float widen_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Compute 8.0 has no bf16 multiplication, but adding -0 changes no product.
DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000u));
  return pair;
}

// Everything below needs sm_90a.

DEVICE void init_barrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the phase also wait for copies of this many bytes.
DEVICE void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits until the phase with this parity is complete.
DEVICE void wait_for_barrier(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Orders this thread's writes to shared memory before their use by TMA or wgmma.
DEVICE void fence_for_async_readers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts copying the box with this corner. Its bytes count towards the barrier's phase.
DEVICE void copy_box(uint32_t to, const void* map, uint32_t row, uint32_t col, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(map), "r"(col), "r"(row), "r"(barrier)
      : "memory");
}

// Starts storing a box with this corner. What lies outside the matrix is dropped.
DEVICE void store_box(const void* map, uint32_t row, uint32_t col, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(map),
      "r"(col), "r"(row), "r"(from)
      : "memory");
}

// After this, the shared memory of this thread's stores may be used again.
DEVICE void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

template <int kRegisters>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `kPending` groups of wgmmas are in flight.
template <int kPending>
DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes a wgmma for finished at once. These keep it from moving any use of the
// wgmma's registers past the fence or the wait.
DEVICE void pin(uint32_t (&r)[4]) {
  asm volatile("" : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3])::"memory");
}

#define QUAD(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define QUADS(i) QUAD(i), QUAD(i + 1), QUAD(i + 2), QUAD(i + 3)

DEVICE void pin(float (&sums)[16][4]) {
  asm volatile("" : QUADS(0), QUADS(4), QUADS(8), QUADS(12)::"memory");
}

// Starts sums += a b for 64 rows, 128 columns and a depth of 16. `b` is a descriptor.
template <int kTransposed>
DEVICE void wgmma(float (&sums)[16][4], const uint32_t (&a)[4], uint64_t b) {
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, 1, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "{%64, %65, %66, %67}, %68, add, 1, 1, %69;\n}"
      : QUADS(0), QUADS(4), QUADS(8), QUADS(12)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposed)
      : "memory");
}

#undef QUADS
#undef QUAD

}  // namespace ptx
