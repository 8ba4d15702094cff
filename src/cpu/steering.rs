//! The passes that steer the sparsity: counting kept weights, and pruning groups.

use std::sync::atomic::{AtomicU32, Ordering};

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Cpu;
use super::lanes::{Lanes, for_lanes, load, past_end, store};
use super::math::zero_where;
use super::tiling::{ROW, pieces};
use super::weights::Weights;
use crate::Result;
use crate::ops::{CountKept, PruneGroups};

/// What each weight costs, in multiply-adds.
const WORK: usize = 32;

type Counts = [u32; CountKept::THRESHOLDS];

/// Adds the kept weights of up to [`ROW`] columns.
#[inline(always)]
fn count<S: Simd>(
    simd: S,
    posterior: [&[f32]; 2],
    cutoffs: [f32; CountKept::THRESHOLDS],
    counts: &mut Counts,
) {
    let len = posterior[0].len();
    let mut sizes = [0.0; ROW];
    let mut sigmas = [0.0; ROW];
    for_lanes!(at in len => {
        let weights = Weights::load(simd, posterior, at);
        // Every threshold prunes a zero.
        store(zero_where(past_end(simd, len, at), weights.theta.abs()), &mut sizes, at);
        store(weights.sigma, &mut sigmas, at);
    });
    let one = Lanes::splat(simd, 1.0);
    for (cutoff, count) in cutoffs.into_iter().zip(counts) {
        let mut kept = Lanes::splat(simd, 0.0);
        for_lanes!(at in len => {
            let weights = Weights { theta: load(simd, &sizes, at), sigma: load(simd, &sigmas, at) };
            kept += zero_where(weights.pruned(cutoff), one);
        });
        *count += kept.reduce_sum() as u32;
    }
}

/// |θ|/σ, which falls as log α rises.
#[inline(always)]
fn certainties<S: Simd>(simd: S, posterior: [&[f32]; 2], out: &mut [f32]) {
    for_lanes!(at in out.len() => {
        let weights = Weights::load(simd, posterior, at);
        store(weights.theta.abs() / weights.sigma, out, at);
    });
}

fn prune_row(theta: &mut [f32], certainties: &[f32], stride: usize, pruned: usize) {
    let run = PruneGroups::SIZE * stride;
    for (theta, certainties) in theta.chunks_mut(run).zip(certainties.chunks(run)) {
        for first in 0..stride {
            let own = [0, 1, 2, 3].map(|member| certainties[first + member * stride]);
            for (member, &certainty) in own.iter().enumerate() {
                let earlier = own[..member].iter().filter(|&&other| other < certainty);
                let later = own[member + 1..].iter().filter(|&&other| other <= certainty);
                let stays = earlier.count() + later.count() >= pruned || certainty.is_nan();
                let mean = &mut theta[first + member * stride];
                *mean = if stays { *mean } else { 0.0 };
            }
        }
    }
}

impl Cpu {
    pub(super) fn run_count_kept(&self, mut op: CountKept<'_>) -> Result<()> {
        let CountKept { theta, log_sigma2, .. } = op;
        let cutoffs = op.cutoffs();
        let (threads, [height, _]) = self.row_tiling(theta.shape(), WORK);
        let totals = cutoffs.map(|_| AtomicU32::new(0));
        self.pool.run(threads, pieces(0..theta.height(), height), |rows| {
            let mut counts = Counts::default();
            for row in rows {
                let parts = theta.row(row).chunks(ROW).zip(log_sigma2.row(row).chunks(ROW));
                for (means, spreads) in parts {
                    dispatch!(self.level, simd => count(simd, [means, spreads], cutoffs, &mut counts));
                }
            }
            for (total, count) in totals.iter().zip(counts) {
                total.fetch_add(count, Ordering::Relaxed);
            }
            Ok(())
        })?;
        for (count, total) in op.counts.row::<u32>(0).iter_mut().zip(totals) {
            *count = count.wrapping_add(total.into_inner());
        }
        Ok(())
    }

    pub(super) fn run_prune_groups(&self, op: PruneGroups<'_>) -> Result<()> {
        let PruneGroups { theta, log_sigma2, stride, pruned } = op;
        let (threads, [height, _]) = self.row_tiling(theta.shape(), WORK);
        self.pool.run(threads, theta.tiles([height, usize::MAX]), |mut tile| {
            let mut of_row = vec![0.0; log_sigma2.width()];
            for (in_tile, row) in tile.rows.enumerate() {
                let means = tile.out.row::<f32>(in_tile);
                let spreads = log_sigma2.row(row);
                dispatch!(self.level, simd => certainties(simd, [means, spreads], &mut of_row));
                prune_row(means, &of_row, stride, pruned);
            }
            Ok(())
        })
    }
}
