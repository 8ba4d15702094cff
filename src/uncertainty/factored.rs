//! The Gauss-Newton matrix of linear layers, without the Jacobian.
//!
//! A weight's gradient is its unit's `g` times its input `x`. So for each example, an entry of the
//! matrix is Σ g·g′ over the directions, which all weights of two units share, times x·x′. That
//! takes the directions out of the work for each entry. Examples run along the vectors.

use std::ops::Range;

use faer::MatMut;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f64x8};

/// The examples that are summed at once.
pub(super) const EXAMPLES: usize = 64;
const VECTORS: usize = EXAMPLES / 8;

/// The units whose columns are summed together, with their `g` in the L1 cache.
const UNITS: usize = 6;

/// One value of each example.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Across([f64; EXAMPLES]);

impl Across {
    #[inline(always)]
    fn vector<S: Simd>(&self, simd: S, k: usize) -> f64x8<S> {
        f64x8::from_slice(simd, &self.0[8 * k..8 * k + 8])
    }
}

/// The factors of a batch, for a subnetwork that lies in linear layers.
pub(super) struct Factors {
    /// The runs of the subnetwork that share a unit.
    units: Vec<Range<usize>>,
    directions: usize,
    /// For each `EXAMPLES`: each unit's `g` in each direction, and each weight's `x`.
    blocks: Vec<[Vec<Across>; 2]>,
}

impl Factors {
    /// `None` if the plain product should be faster, as it is with few directions or weights a unit.
    pub(super) fn new(units: Vec<Range<usize>>, directions: usize, batch: usize) -> Option<Self> {
        let ([count, size], blocks) =
            ([units.len(), units.last()?.end].map(|n| n as f64), batch.div_ceil(EXAMPLES));
        // Cycles with AVX-512, twice over.
        let factored = (8.0 * directions as f64 * count + 4.0 * size) * count + 7.0 * size * size;
        let plain = (batch * directions) as f64 * size * size / 13.0;
        let zeros = |len| vec![Across([0.0; EXAMPLES]); len];
        (blocks as f64 * factored < plain).then(|| Self {
            blocks: vec![[zeros(units.len() * directions), zeros(size as usize)]; blocks],
            units,
            directions,
        })
    }

    /// Sets one direction of a layer whose weights start at `first`. `ends` has each one's column of
    /// `g` and of `x`, whose rows are `widths` long. A bias's input is past the last.
    pub(super) fn set(
        &mut self,
        direction: usize,
        first: usize,
        ends: &[[usize; 2]],
        [g, x]: [&[f32]; 2],
        widths: [usize; 2],
    ) {
        let own = [first, first + ends.len()]
            .map(|bound| self.units.partition_point(|unit| unit.start < bound));
        for (block, [gs, xs]) in self.blocks.iter_mut().enumerate() {
            // A short batch ends in zeros.
            let column = |all: &[f32], width: usize, col: usize| {
                Across(std::array::from_fn(|n| {
                    all.get((block * EXAMPLES + n) * width + col).map_or(0.0, |&own| own.into())
                }))
            };
            for unit in own[0]..own[1] {
                gs[unit * self.directions + direction] =
                    column(g, widths[0], ends[self.units[unit].start - first][0]);
            }
            for (out, &[_, input]) in xs[first..].iter_mut().zip(ends).filter(|_| direction == 0) {
                *out = if input < widths[1] {
                    column(x, widths[1], input)
                } else {
                    Across([1.0; EXAMPLES])
                };
            }
        }
    }

    /// Ranges of columns that can be summed apart.
    pub(super) fn pieces(&self) -> Vec<Range<usize>> {
        self.units.chunks(UNITS).map(|own| own[0].start..own[own.len() - 1].end).collect()
    }

    /// Adds the batch to the lower triangle in the columns of one of the pieces.
    pub(super) fn add(&self, piece: usize, columns: MatMut<'_, f64>) {
        dispatch!(Level::new(), simd => self.add_in(simd, piece * UNITS, columns));
    }

    #[inline(always)]
    fn add_in<S: Simd>(&self, simd: S, first: usize, mut columns: MatMut<'_, f64>) {
        let (zero, start) = (f64x8::splat(simd, 0.0), self.units[first].start);
        for [gs, xs] in &self.blocks {
            let units = || self.units.iter().zip(gs.chunks_exact(self.directions)).skip(first);
            for (count, (rows, row_g)) in (1..).zip(units()) {
                for (cols, col_g) in units().take(UNITS.min(count)) {
                    let mut shared = [zero; VECTORS];
                    for (a, b) in row_g.iter().zip(col_g) {
                        for (k, sum) in shared.iter_mut().enumerate() {
                            *sum = a.vector(simd, k).mul_add(b.vector(simd, k), *sum);
                        }
                    }
                    for col in cols.clone() {
                        let mut scaled = shared;
                        for (k, own) in scaled.iter_mut().enumerate() {
                            *own *= xs[col].vector(simd, k);
                        }
                        for row in rows.start.max(col)..rows.end {
                            let mut sums = [zero; 2];
                            for (k, own) in scaled.iter().enumerate() {
                                sums[k % 2] = own.mul_add(xs[row].vector(simd, k), sums[k % 2]);
                            }
                            columns[(row, col - start)] += (sums[0] + sums[1]).reduce_sum();
                        }
                    }
                }
            }
        }
    }
}
