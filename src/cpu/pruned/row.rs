//! One output's weights, and their sum over spans of the input.

use fearless_simd::prelude::*;

use crate::cpu::lanes::Register;
use crate::ops::SparseLayer;

/// A layer's weights, whose offsets nobody has checked.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    offsets: &'a [u32],
    columns: &'a [u32],
    values: &'a [f32],
    bias: &'a [f32],
    last_column: u32,
}

impl<'a> Rows<'a> {
    pub(super) fn of(layer: &SparseLayer<'a>) -> Self {
        let [_, depth] = layer.convolution.weights();
        Self {
            offsets: layer.offsets.row(0),
            columns: layer.columns.row(0),
            values: layer.values.row(0),
            bias: layer.bias.row(0),
            last_column: depth as u32 - 1,
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, output: usize) -> Row<'a> {
        let end = self.values.len().min(self.offsets[output + 1] as usize);
        let start = end.min(self.offsets[output] as usize);
        Row {
            indices: &self.columns[start..end],
            values: &self.values[start..end],
            last: self.last_column,
            bias: self.bias[output],
        }
    }
}

/// Where the span that each index names starts.
///
/// # Safety
/// If `reaches(last, len)`, then `len` values must be readable at `start(index)` for every index up
/// to `last`.
pub(super) unsafe trait Spans: Copy {
    fn reaches(self, last: u32, len: usize) -> bool;

    /// # Safety
    /// It must reach this index.
    unsafe fn start(self, index: u32) -> *const f32;
}

/// Spans at equal distances.
#[derive(Clone, Copy)]
pub(super) struct Spaced<'a> {
    pub(super) values: &'a [f32],
    pub(super) pitch: usize,
}

// SAFETY: the last span lies furthest in.
unsafe impl Spans for Spaced<'_> {
    #[inline(always)]
    fn reaches(self, last: u32, len: usize) -> bool {
        last as usize * self.pitch + len <= self.values.len()
    }

    #[inline(always)]
    unsafe fn start(self, index: u32) -> *const f32 {
        self.values.as_ptr().wrapping_add(index as usize * self.pitch)
    }
}

/// Each index's distance from the first span.
#[derive(Clone, Copy)]
pub(super) struct Distances<'a> {
    of_index: &'a [u32],
    furthest: usize,
}

impl<'a> Distances<'a> {
    pub(super) fn new(of_index: &'a [u32]) -> Self {
        Self { of_index, furthest: of_index.iter().copied().max().unwrap_or(0) as usize }
    }
}

/// Spans at listed distances.
#[derive(Clone, Copy)]
pub(super) struct Listed<'a> {
    pub(super) values: &'a [f32],
    pub(super) distances: Distances<'a>,
}

// SAFETY: no distance is more than `furthest`.
unsafe impl Spans for Listed<'_> {
    #[inline(always)]
    fn reaches(self, last: u32, len: usize) -> bool {
        (last as usize) < self.distances.of_index.len()
            && self.distances.furthest + len <= self.values.len()
    }

    #[inline(always)]
    unsafe fn start(self, index: u32) -> *const f32 {
        // SAFETY: the caller's promise.
        let distance = unsafe { *self.distances.of_index.get_unchecked(index as usize) };
        self.values.as_ptr().wrapping_add(distance as usize)
    }
}

/// One output's weights.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub(super) indices: &'a [u32],
    pub(super) values: &'a [f32],
    /// A greater index counts as this one.
    pub(super) last: u32,
    pub(super) bias: f32,
}

impl Row<'_> {
    /// Sums `N` vectors, in `APART` sets so that the additions overlap, and returns their length.
    #[inline(always)]
    pub(super) fn sum<S: Simd, V: Register<S>, const N: usize, const APART: usize>(
        self,
        simd: S,
        spans: impl Spans,
        out: &mut [f32],
    ) -> usize {
        assert!(spans.reaches(self.last, N * V::LEN));
        let mut sets = [[V::splat(simd, 0.0); N]; APART];
        sets[0] = [V::splat(simd, self.bias); N];
        // SAFETY: the assertion above covers every index up to the last.
        let span = |index: u32| unsafe {
            std::slice::from_raw_parts(spans.start(index.min(self.last)), N * V::LEN)
        };
        let (indices, more_indices) = self.indices.as_chunks::<APART>();
        let (values, more_values) = self.values.as_chunks::<APART>();
        for (indices, values) in indices.iter().zip(values) {
            for set in 0..APART {
                add_scaled(simd, &mut sets[set], span(indices[set]), values[set]);
            }
        }
        for (&index, &value) in more_indices.iter().zip(more_values) {
            add_scaled(simd, &mut sets[0], span(index), value);
        }
        for (j, out) in out[..N * V::LEN].chunks_exact_mut(V::LEN).enumerate() {
            let mut total = sets[0][j];
            for set in &sets[1..] {
                total += set[j];
            }
            total.store_slice(out);
        }
        N * V::LEN
    }
}

#[inline(always)]
fn add_scaled<S: Simd, V: Register<S>>(simd: S, sums: &mut [V], values: &[f32], factor: f32) {
    for (sum, values) in sums.iter_mut().zip(values.chunks_exact(V::LEN)) {
        *sum = V::from_slice(simd, values).mul_add(V::splat(simd, factor), *sum);
    }
}
