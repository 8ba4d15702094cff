//! The ops that steer the sparsity, against the reference.

use super::Failure;
use super::passes::weights;
use super::rig::{Rig, Tolerance};
use crate::ops::{CountKept, PruneGroups};
use crate::{DType, Threshold};

pub(super) fn count_kept(rig: &mut Rig, shape: [usize; 2]) -> Result<(), Failure> {
    let [theta, log_sigma2] = weights(rig, shape, 3.5)?;
    let mut thresholds = [Threshold::default(); CountKept::THRESHOLDS];
    for (place, threshold) in (0u8..).zip(&mut thresholds) {
        *threshold = Threshold::new(Threshold::LIMIT - 5.0 * f32::from(place))?;
    }
    let earlier = vec![7u32; CountKept::THRESHOLDS];
    let mut counts = rig.device.tensor(&earlier, [1, earlier.len()])?;
    rig.device.count_kept(CountKept {
        theta: theta.view(),
        log_sigma2: log_sigma2.view(),
        thresholds,
        counts: counts.view_mut(),
    })?;
    // An integer has no NaN for a margin, so the counts are compared as a copy.
    let counts = counts.to_vec::<f64>()?;
    let copy = crate::reference::Matrix::from_fn([1, counts.len()], |_, place| counts[place]);
    let copy = rig.place(DType::F64, &copy)?;
    // Among very many weights, one may lie within rounding of a threshold.
    rig.collect("counts", &copy, Tolerance::Each { relative: 1e-5, floor: 0.0 })
}

pub(super) fn prune_groups(rig: &mut Rig, [rows, cols]: [usize; 2]) -> Result<(), Failure> {
    for (stride, pruned) in [(1, 2), (9, 2), (2, 1), (1, 0)] {
        let cols = cols.min(1300).next_multiple_of(PruneGroups::SIZE * stride);
        let [mut theta, log_sigma2] = weights(rig, [rows.min(40), cols], 3.5)?;
        let log_sigma2 = log_sigma2.view();
        let op = PruneGroups { theta: theta.view_mut(), log_sigma2, stride, pruned };
        rig.device.prune_groups(op)?;
        rig.collect("theta", &theta, Tolerance::Exact)?;
    }
    Ok(())
}
