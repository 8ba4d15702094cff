//! The ops that steer the sparsity.

use super::Matrix;
use super::formulas::{is_pruned, log_alpha};
use crate::ops::{CountKept, PruneGroups};

pub(super) fn count_kept(op: CountKept<'_>) {
    let theta = Matrix::read(op.theta);
    let log_sigma2 = Matrix::read(op.log_sigma2);
    let counts = Matrix::from_fn(op.counts.shape(), |_, which| {
        let mask = Some(op.thresholds[which]);
        let weights = theta.values().iter().zip(log_sigma2.values());
        weights.filter(|&(&theta, &spread)| !is_pruned(theta, spread, mask)).count() as f64
    });
    counts.keep(op.counts, true);
}

pub(super) fn prune_groups(mut op: PruneGroups<'_>) {
    let log_sigma2 = Matrix::read(op.log_sigma2);
    let [rows, cols] = log_sigma2.shape();
    for row in 0..rows {
        let theta = op.theta.row::<f32>(row);
        for group in 0..cols / PruneGroups::SIZE {
            let mut members = PruneGroups::members(group, op.stride);
            let doubt = |col: usize| log_alpha(theta[col].into(), log_sigma2[[row, col]]);
            members.sort_by(|&a, &b| doubt(a).total_cmp(&doubt(b)));
            for &col in members.iter().rev().take(op.pruned) {
                theta[col] = 0.0;
            }
        }
    }
}
