//! The mean of a layer whose weights are pruned as they are multiplied, a block at a time.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Cpu;
use super::lanes::{for_lanes, prefetch, store};
use super::math::zero_where;
use super::scratch::Scratch;
use super::sparse::{density, sampled_density};
use super::weights::Weights;
use crate::ops::{Forward, ForwardMean, Mode, Variance};
use crate::{Result, Threshold, View};

/// The weights of a product's mean.
#[derive(Clone, Copy)]
pub(super) enum MeanWeights<'a> {
    Prepared(View<'a>),
    Unpruned { theta: View<'a>, log_sigma2: View<'a>, cutoff: f32 },
}

impl<'a> MeanWeights<'a> {
    /// An estimate of the share that is not zero.
    pub(super) fn density(self) -> f32 {
        match self {
            Self::Prepared(w) => density(w),
            Self::Unpruned { theta, log_sigma2, cutoff } => {
                sampled_density(theta.shape(), 8, |row, col| {
                    theta.row::<f32>(row)[col].abs()
                        > cutoff * (0.5 * log_sigma2.row::<f32>(row)[col]).exp()
                })
            }
        }
    }

    /// Some of them, which are made in `room` if they are not stored.
    #[inline(always)]
    pub(super) fn block<'b, S: Simd>(
        self,
        simd: S,
        rows: Range<usize>,
        cols: Range<usize>,
        room: &'b mut Scratch,
    ) -> Result<View<'b>>
    where
        'a: 'b,
    {
        let (theta, log_sigma2, cutoff) = match self {
            Self::Prepared(w) => return Ok(w.block(rows, cols)),
            Self::Unpruned { theta, log_sigma2, cutoff } => (theta, log_sigma2, cutoff),
        };
        let theta = theta.block(rows.clone(), cols.clone());
        let log_sigma2 = log_sigma2.block(rows, cols);
        let [mut pruned] = room.matrices(theta.shape())?;
        for row in 0..theta.height() {
            let out = pruned.row::<f32>(row);
            let posterior: [&[f32]; 2] =
                [&theta.row(row)[..out.len()], &log_sigma2.row(row)[..out.len()]];
            for_lanes!(at in out.len() => {
                prefetch(posterior[0].as_ptr().wrapping_add(at + 2 * theta.layout().pitch));
                prefetch(posterior[1].as_ptr().wrapping_add(at + 2 * log_sigma2.layout().pitch));
                let weights = Weights::load(simd, posterior, at);
                store(zero_where(weights.pruned(cutoff), weights.theta), out, at);
            });
        }
        Ok(pruned.into_view())
    }
}

impl Cpu {
    pub(super) fn run_forward_mean(&self, mut op: ForwardMean<'_>, mode: Mode) -> Result<()> {
        let posterior = op.weights.posterior;
        if posterior.variance != Variance::Free
            || posterior.spread.shape() != posterior.theta.shape()
        {
            return op.in_two_passes(self, mode);
        }
        let cutoff = Threshold::cutoff(op.weights.mask);
        let weights =
            MeanWeights::Unpruned { theta: posterior.theta, log_sigma2: posterior.spread, cutoff };
        let ForwardMean { convolution, x, bias, activation, .. } = op;
        let forward = Forward {
            convolution,
            x,
            w: posterior.theta,
            bias,
            sample: None,
            activation,
            y: op.y.reborrow(),
        };
        match convolution {
            None => self.multiply_forward(weights, forward),
            Some(convolution) => {
                match super::convolution::plan_for(convolution, mode.layout, || weights.density()) {
                    Some(plan) => self.convolve_directly(&plan, weights, forward),
                    None => op.in_two_passes(self, mode),
                }
            }
        }
    }
}
