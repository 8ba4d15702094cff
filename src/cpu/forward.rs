//! The fused forward pass. Each tile gets both of its sums, and then its epilogue, while it is in
//! the cache. It computes yᵀ = w·xᵀ, so that the weights, the larger operand, need no packing.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::dense::STRIP;
use super::gemm::{Left, multiply, multiply_onto};
use super::lanes::{ALL, LANES, dot, load, store};
use super::math::{activate, draw};
use super::pack::{Right, Source};
use super::pruning::MeanWeights;
use super::scratch::{PATCHES, SHARED, SUMS, Scratch};
use super::tiling::{NOISE_WORK, TILE};
use super::transpose::transpose;
use super::{Cpu, noise, per_example, sparse};
use crate::ops::{Flipout, Forward, PerExample, Sample};
use crate::tensor::Tile;
use crate::{Activation, Noise, Result, View, ViewMut};

/// The depth of the weights that are pruned at a time.
const PRUNED_AT_ONCE: usize = 256;
/// Up to this many examples meet each row of the weights one by one.
const FEW_ROWS: usize = 4;
/// Stored weights do so only if their rows are this long.
const LONG_ROW: usize = 256;
/// A mean of fewer examples than this does not repay looking for zeros, unless nearly all are.
const ROWS_TO_SKIP_ZEROS: usize = 32;
const NEARLY_EMPTY: f32 = 0.05;

/// The inputs of the noise.
#[derive(Clone, Copy)]
enum Term<'a> {
    Lrt { s: View<'a>, noise: Noise },
    Flipout { flips: Flipout<'a>, flipped_x: View<'a> },
    PerExample(PerExample<'a>),
}

struct Layer<'a> {
    x: View<'a>,
    w: MeanWeights<'a>,
    is_sparse: bool,
    bias: Option<View<'a>>,
    term: Option<Term<'a>>,
    activation: Activation,
}

impl Cpu {
    /// A linear layer's. `weights` take the place of the op's `w`.
    pub(super) fn multiply_forward(&self, weights: MeanWeights<'_>, op: Forward<'_>) -> Result<()> {
        let ([batch, outputs], mut work) = (op.y.shape(), op.x.shape()[1]);
        let (mut shared, mut r) = (Scratch::take(&SHARED), None);
        let term = match op.sample {
            None => None,
            Some(Sample::Lrt { s, noise, r: saved }) => {
                r = saved;
                Some(Term::Lrt { s, noise })
            }
            Some(Sample::Flipout(flips)) => {
                let [flipped] = shared.matrices(op.x.shape())?;
                Some(Term::Flipout {
                    flips,
                    flipped_x: self.run_times(op.x, flips.input_signs, flipped)?,
                })
            }
            Some(Sample::PerExample(each)) => {
                work *= NOISE_WORK;
                Some(Term::PerExample(each))
            }
        };
        let (threads, [height, width]) =
            self.product_tiling([outputs, batch], work, [[STRIP, LANES], TILE]);
        let is_small_mean = term.is_none() && batch < ROWS_TO_SKIP_ZEROS;
        let is_sparse = sparse::pays_at(op.x.width(), || match weights.density() {
            density if is_small_mean && density > NEARLY_EMPTY => 1.0,
            density => density,
        });
        let layer = Layer {
            x: op.x,
            w: weights,
            is_sparse,
            bias: op.bias,
            term,
            activation: op.activation,
        };
        let mut r = r.map(|r| r.tiles([width, height]));
        let tiles = op.y.tiles([width, height]).map(|y| (y, r.as_mut().and_then(Iterator::next)));
        self.pool.run(
            threads,
            tiles,
            |(y, r)| dispatch!(self.level, simd => layer.tile(simd, y, r)),
        )
    }
}

impl Layer<'_> {
    fn left<'a>(&self, w: View<'a>) -> Left<'a> {
        if self.is_sparse { Left::sparse(w) } else { Left::dense(w) }
    }

    /// A tile's means, from blocks of its weights that are pruned into the cache.
    #[inline(always)]
    fn prune_and_multiply<S: Simd>(
        &self,
        simd: S,
        y: &Tile<'_>,
        mut means: ViewMut<'_>,
    ) -> Result<()> {
        let mut room = Scratch::take(&PATCHES);
        let x = self.x.rows(y.rows.clone());
        let depth = x.width();
        if self.x.height() <= FEW_ROWS {
            // Each weight meets so few examples that packing them would not pay.
            for (index, output) in y.cols.clone().enumerate() {
                let w = self.w.block(simd, output..output + 1, ALL, &mut room)?.row(0);
                let sums = means.row::<f32>(index);
                sums.fill(0.0);
                for (example, sum) in sums.iter_mut().enumerate().take(x.height()) {
                    *sum = dot(simd, w, x.row(example));
                }
            }
            return Ok(());
        }
        for start in (0..depth.max(1)).step_by(PRUNED_AT_ONCE) {
            let terms = start..start + PRUNED_AT_ONCE;
            let w = self.w.block(simd, y.cols.clone(), terms.clone(), &mut room)?;
            let x = Right { matrix: x.block(ALL, terms), transposed: true, squared: false };
            multiply_onto(simd, self.left(w), Source::Matrix(x), means.reborrow(), start > 0)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn tile<S: Simd>(&self, simd: S, y: Tile<'_>, r: Option<Tile<'_>>) -> Result<()> {
        let [batch, outputs] = y.out.shape();
        let padded = batch.next_multiple_of(LANES);
        let mut scratch = Scratch::take(&SUMS);
        let [mut means, mut seconds, mut randoms] = scratch.matrices([outputs, padded])?;
        let product = |weights: Left<'_>, x: View<'_>, squared, out| {
            let x = Right { matrix: x.rows(y.rows.clone()), transposed: true, squared };
            multiply(simd, weights.rows(y.cols.clone()), x, out)
        };
        let goes_row_by_row =
            self.term.is_none() && self.x.height() <= FEW_ROWS && self.x.width() >= LONG_ROW;
        match self.w {
            MeanWeights::Prepared(w) if !goes_row_by_row => {
                product(self.left(w), self.x, false, means.reborrow())?
            }
            _ => self.prune_and_multiply(simd, &y, means.reborrow())?,
        }
        let second = match self.term {
            None => Second::Unused,
            Some(Term::Lrt { s, noise }) => {
                product(Left::dense(s), self.x, true, seconds.reborrow())?;
                noise::fill_transposed::<S, true>(
                    simd,
                    noise,
                    [y.rows.start, 0],
                    y.cols.clone(),
                    &mut randoms,
                );
                Second::Variance
            }
            Some(Term::Flipout { flips, flipped_x }) => {
                product(Left::dense(flips.delta), flipped_x, false, seconds.reborrow())?;
                transpose::<S, false>(
                    simd,
                    y.of(flips.output_signs),
                    randoms.reborrow().block(ALL, 0..batch),
                );
                Second::Signed
            }
            Some(Term::PerExample(each)) => {
                per_example::forward(
                    simd,
                    each,
                    self.x,
                    [y.rows.clone(), y.cols.clone()],
                    &mut seconds,
                )?;
                Second::Noise
            }
        };
        let bias = self.bias.map(|bias| &bias.row(0)[y.cols]);
        finish(simd, second, bias, self.activation, [&mut means, &mut seconds, &mut randoms]);
        transpose::<S, false>(simd, means.view().block(ALL, 0..batch), y.out);
        if let Some(r) = r {
            transpose::<S, false>(simd, seconds.view().block(ALL, 0..batch), r.out);
        }
        Ok(())
    }
}

/// What a tile's second sums hold.
#[derive(Clone, Copy)]
pub(super) enum Second {
    Unused,
    /// They scale the random values, and are replaced by `r`.
    Variance,
    /// Noise, but for the random signs.
    Signed,
    Noise,
}

/// The epilogue, on matrices with a row for each output and whole vectors in each row. It leaves
/// the outputs in `means`.
#[inline(always)]
pub(super) fn finish<S: Simd>(
    simd: S,
    second: Second,
    bias: Option<&[f32]>,
    activation: Activation,
    [means, seconds, randoms]: [&mut ViewMut<'_>; 3],
) {
    let [outputs, padded] = means.shape();
    for i in 0..outputs {
        let bias = bias.map_or(0.0, |bias| bias[i]);
        let (means, seconds, randoms) = (means.row(i), seconds.row(i), randoms.row(i));
        for at in (0..padded).step_by(LANES) {
            let mut value = load(simd, means, at) + bias;
            match second {
                Second::Unused => {}
                Second::Variance => {
                    let [noise, r] = draw(load(simd, seconds, at), load(simd, randoms, at));
                    value += noise;
                    store(r, seconds, at);
                }
                Second::Signed => value += load(simd, seconds, at) * load(simd, randoms, at),
                Second::Noise => value += load(simd, seconds, at),
            }
            store(activate(activation, value), means, at);
        }
    }
}
