//! The vector type of the element-wise code, and moving values in and out of it.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use crate::{View, ViewMut};

/// Sixteen lanes at every SIMD level. Narrower registers hold it in parts, whose independent
/// instructions overlap.
pub(super) type Lanes<S> = f32x16<S>;
pub(super) const LANES: usize = 16;

/// One hardware register of f32, in which the products sum.
pub(super) trait Register<S: Simd>: SimdFloat<S, Element = f32> {}
impl<S: Simd, V: SimdFloat<S, Element = f32>> Register<S> for V {}

/// Every row or column of a matrix.
pub(super) const ALL: std::ops::Range<usize> = 0..usize::MAX;

/// The values from `at` on, with zeros past the end.
#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, values: &[f32], at: usize) -> Lanes<S> {
    match values[at..].first_chunk::<LANES>() {
        Some(full) => Lanes::load_array_ref(simd, full),
        None => load_short(simd, &values[at..]),
    }
}

#[inline(always)]
fn load_short<S: Simd>(simd: S, values: &[f32]) -> Lanes<S> {
    // A wide load of values that were just copied in pieces waits for all of those stores.
    #[cfg(target_arch = "x86_64")]
    if simd.level().as_avx512().is_some() {
        let inside = first_lanes(values.len());
        // SAFETY: the CPU has AVX-512, and only lanes inside `values` are read.
        let lanes = unsafe { std::arch::x86_64::_mm512_maskz_loadu_ps(inside, values.as_ptr()) };
        return Lanes::load_array(simd, bytemuck::cast(lanes));
    }
    #[cfg(target_arch = "x86_64")]
    if simd.level().as_avx2().is_some() {
        use fearless_simd::i32x16;
        use std::arch::x86_64::{__m256, __m256i, _mm256_maskload_ps};
        let inside = i32x16::from_fn(simd, |lane| lane as i32) - values.len() as i32;
        let [low, high]: [__m256i; 2] = bytemuck::cast(inside.to_array());
        let start = values.as_ptr();
        // SAFETY: the CPU has AVX2, and only lanes inside `values` are negative, and so read.
        let halves: [__m256; 2] = unsafe {
            [_mm256_maskload_ps(start, low), _mm256_maskload_ps(start.wrapping_add(8), high)]
        };
        return Lanes::load_array(simd, bytemuck::cast(halves));
    }
    let mut padded = [0.0; LANES];
    copy_short(values, &mut padded);
    Lanes::load_array(simd, padded)
}

/// A register of every first or second value, from the start of a slice.
#[inline(always)]
pub(super) fn strided<S: Simd, V: Register<S>, const STRIDE: usize>(simd: S, values: &[f32]) -> V {
    let first = V::from_slice(simd, &values[..V::LEN]);
    match STRIDE {
        1 => first,
        _ => first.deinterleave(V::from_slice(simd, &values[V::LEN..2 * V::LEN])).0,
    }
}

/// Stores as many lanes as fit from `at` on.
#[inline(always)]
pub(super) fn store<S: Simd>(lanes: Lanes<S>, values: &mut [f32], at: usize) {
    match values[at..].first_chunk_mut::<LANES>() {
        Some(full) => lanes.store_array(full),
        None => store_short(lanes, &mut values[at..]),
    }
}

#[inline(always)]
fn store_short<S: Simd>(lanes: Lanes<S>, values: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if lanes.simd.level().as_avx512().is_some() {
        let (inside, lanes) = (first_lanes(values.len()), bytemuck::cast(lanes.to_array()));
        // SAFETY: the CPU has AVX-512, and only lanes inside `values` are written.
        return unsafe {
            std::arch::x86_64::_mm512_mask_storeu_ps(values.as_mut_ptr(), inside, lanes)
        };
    }
    copy_short(&lanes.to_array(), values);
}

/// A mask of fewer than 16 lanes.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_lanes(count: usize) -> u16 {
    (1 << count) - 1
}

/// Copies the common prefix, of fewer than 16 values, without a call that would spill registers.
#[inline(always)]
fn copy_short(from: &[f32], to: &mut [f32]) {
    let (len, mut at) = (from.len().min(to.len()), 0);
    for size in [8, 4, 2, 1] {
        if len & size != 0 {
            to[at..at + size].copy_from_slice(&from[at..at + size]);
            at += size;
        }
    }
}

/// Writes a product's sums to the start of `out`, or adds them to it, as far as it reaches.
#[inline(always)]
pub(super) fn store_sums<S: Simd, V: Register<S>>(
    simd: S,
    sums: &[V],
    out: &mut [f32],
    accumulate: bool,
) {
    for (j, &sum) in sums.iter().enumerate() {
        if let Some(whole) = out.get_mut(j * V::LEN..(j + 1) * V::LEN) {
            if accumulate { sum + V::from_slice(simd, whole) } else { sum }.store_slice(whole);
        } else if let Some(part) = out.get_mut(j * V::LEN..) {
            let before = V::from_slice(simd, &load(simd, part, 0).as_slice()[..V::LEN]);
            copy_short(if accumulate { sum + before } else { sum }.as_slice(), part);
        }
    }
}

/// Evaluates the body with `$at` at the start of each vector in a row of `$len` values. The
/// ragged end gets its own copy of the body, so that the main loop has no branches.
macro_rules! for_lanes {
    ($at:ident in $len:expr => $body:block) => {{
        let (len, mut $at): (usize, usize) = ($len, 0);
        while len - $at >= $crate::cpu::lanes::LANES {
            $body
            $at += $crate::cpu::lanes::LANES;
        }
        if $at < len $body
    }};
}
pub(super) use for_lanes;

/// `out = a ⊙ b`, or `out ⊙ b` with no `a`, over the columns of `b`.
#[inline(always)]
pub(super) fn times<S: Simd>(simd: S, a: Option<View<'_>>, b: View<'_>, out: &mut ViewMut<'_>) {
    for i in 0..b.shape()[0] {
        let (a, b, out) = (a.map(|a| a.row(i)), b.row(i), out.row(i));
        for_lanes!(at in b.len() => {
            store(load(simd, a.unwrap_or(out), at) * load(simd, b, at), out, at);
        });
    }
}

/// `out += values`, over the columns of `values`.
#[inline(always)]
pub(super) fn add<S: Simd>(simd: S, values: &[f32], out: &mut [f32]) {
    let out = &mut out[..values.len()];
    for_lanes!(at in values.len() => { store(load(simd, out, at) + load(simd, values, at), out, at) });
}

/// Copies a matrix, or adds it to what is there.
#[inline(always)]
pub(super) fn keep<S: Simd>(simd: S, values: View<'_>, out: &mut ViewMut<'_>, accumulate: bool) {
    for i in 0..values.shape()[0] {
        if accumulate {
            add(simd, values.row(i), out.row(i))
        } else {
            out.row::<f32>(i).copy_from_slice(values.row(i))
        }
    }
}

#[inline(always)]
pub(super) fn total<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sum = Lanes::splat(simd, 0.0);
    for_lanes!(at in values.len() => { sum += load(simd, values, at) });
    sum.reduce_sum()
}

#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let right = &right[..left.len()];
    // Two sums in turn let their additions overlap.
    let mut sums = [Lanes::splat(simd, 0.0); 2];
    for_lanes!(at in left.len() => {
        sums = [sums[1], load(simd, left, at).mul_add(load(simd, right, at), sums[0])];
    });
    (sums[0] + sums[1]).reduce_sum()
}

/// The lanes from `at` on that lie past the end of a row.
#[inline(always)]
pub(super) fn past_end<S: Simd>(simd: S, len: usize, at: usize) -> fearless_simd::mask32x16<S> {
    Lanes::from_fn(simd, |lane| lane as f32).simd_ge((len - at).min(LANES) as f32)
}

/// Asks for a cache line ahead of its use. Any address is allowed.
#[inline(always)]
pub(super) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}
