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

/// The factors of [`EXAMPLES`] examples.
#[derive(Clone)]
struct Block {
    /// Each unit's `g`, in each direction.
    gs: Vec<Across>,
    /// Each weight's `x`.
    xs: Vec<Across>,
}

/// Where a parameter of a linear layer lies.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub output: usize,
    /// A bias's is past the last.
    pub input: usize,
}

/// A subnetwork's parameters in one layer.
pub(super) struct Picks {
    /// The place of the first of them in the subnetwork.
    pub first: usize,
    /// Each one's place in the layer.
    pub places: Vec<usize>,
    pub links: Vec<Link>,
    pub inputs: usize,
    pub outputs: usize,
}

/// The factors of a batch, for a subnetwork that lies in linear layers.
pub(super) struct Factors {
    /// The runs of the subnetwork that share a unit.
    units: Vec<Range<usize>>,
    directions: usize,
    blocks: Vec<Block>,
}

impl Factors {
    /// `None` if the plain product should be faster, as it is with few directions or weights a unit.
    pub(super) fn new(units: Vec<Range<usize>>, directions: usize, batch: usize) -> Option<Self> {
        let count = units.len() as f64;
        let size = units.last()?.end as f64;
        let blocks = batch.div_ceil(EXAMPLES);
        // Cycles with AVX-512, twice over.
        let factored = (8.0 * directions as f64 * count + 4.0 * size) * count + 7.0 * size * size;
        let plain = (batch * directions) as f64 * size * size / 13.0;
        let zeros = |len| vec![Across([0.0; EXAMPLES]); len];
        (blocks as f64 * factored < plain).then(|| Self {
            blocks: vec![
                Block { gs: zeros(units.len() * directions), xs: zeros(size as usize) };
                blocks
            ],
            units,
            directions,
        })
    }

    /// Sets one direction of a layer, from its input and the gradient at its product.
    pub(super) fn set(&mut self, direction: usize, picks: &Picks, x: &[f32], g: &[f32]) {
        let units_before = |place: usize| self.units.partition_point(|unit| unit.start < place);
        let units = units_before(picks.first)..units_before(picks.first + picks.links.len());
        for (block, Block { gs, xs }) in self.blocks.iter_mut().enumerate() {
            // A short batch ends in zeros.
            let column = |matrix: &[f32], width: usize, col: usize| {
                Across(std::array::from_fn(|example| {
                    let value = matrix.get((block * EXAMPLES + example) * width + col);
                    value.map_or(0.0, |&value| value.into())
                }))
            };
            for unit in units.clone() {
                let output = picks.links[self.units[unit].start - picks.first].output;
                gs[unit * self.directions + direction] = column(g, picks.outputs, output);
            }
            if direction > 0 {
                continue;
            }
            for (factor, link) in xs[picks.first..].iter_mut().zip(&picks.links) {
                let is_bias = link.input == picks.inputs;
                *factor = if is_bias {
                    Across([1.0; EXAMPLES])
                } else {
                    column(x, picks.inputs, link.input)
                };
            }
        }
    }

    /// Ranges of columns that can be summed apart.
    pub(super) fn pieces(&self) -> Vec<Range<usize>> {
        self.units.chunks(UNITS).map(|units| units[0].start..units[units.len() - 1].end).collect()
    }

    /// Adds the batch to the lower triangle in the columns of one of the pieces.
    pub(super) fn add(&self, piece: usize, columns: MatMut<'_, f64>) {
        dispatch!(Level::new(), simd => self.add_in(simd, piece * UNITS, columns));
    }

    #[inline(always)]
    fn add_in<S: Simd>(&self, simd: S, first: usize, mut columns: MatMut<'_, f64>) {
        let zero = f64x8::splat(simd, 0.0);
        let start = self.units[first].start;
        for Block { gs, xs } in &self.blocks {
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
                        for (k, factor) in scaled.iter_mut().enumerate() {
                            *factor *= xs[col].vector(simd, k);
                        }
                        for row in rows.start.max(col)..rows.end {
                            let mut sums = [zero; 2];
                            for (k, factor) in scaled.iter().enumerate() {
                                sums[k % 2] = factor.mul_add(xs[row].vector(simd, k), sums[k % 2]);
                            }
                            columns[(row, col - start)] += (sums[0] + sums[1]).reduce_sum();
                        }
                    }
                }
            }
        }
    }
}
