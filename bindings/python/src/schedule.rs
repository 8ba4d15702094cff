//! The KL's warm-up, and training to a chosen sparsity.

use pyo3::prelude::*;
use sparse_vd::ops::{CountKept, PruneGroups};
use sparse_vd::optim::{Review, Sparsity, SparsitySchedule, WarmUp};
use sparse_vd::{DType, Threshold};

use crate::Result;
use crate::memory::{Flat, Matrix};
use crate::place::Place;

type Thresholds = [f32; CountKept::THRESHOLDS];

/// The trainer's β after this many steps.
#[pyfunction]
pub fn warm_up(step: u64, steps: u64) -> f64 {
    WarmUp::default().beta(step, steps)
}

/// A [`SparsitySchedule`] for a trained model.
#[pyclass(frozen)]
pub struct Schedule {
    schedule: SparsitySchedule,
    weights: u64,
}

#[pymethods]
impl Schedule {
    /// With no `sparsity` it is the pattern 2:4.
    #[new]
    fn new(sparsity: Option<f64>, steps: u64, weights: u64) -> Result<Self> {
        let target = sparsity.map_or(Sparsity::TwoOfFour, Sparsity::Fraction);
        target.check(weights)?;
        Ok(Self { schedule: SparsitySchedule::for_fine_tuning(target, steps), weights })
    }

    fn check_width(&self, layer: &str, channels: usize) -> Result<()> {
        Ok(self.schedule.target.check_width(layer, channels)?)
    }

    fn check_zeros(&self, not_zero: u64) -> Result<()> {
        Ok(self.schedule.target.check_zeros(self.weights, not_zero)?)
    }

    /// What multiplies the KL's full weight.
    fn kl_factor(&self, step: u64, threshold: f32) -> Result<f64> {
        let warm_up = Sparsity::FINE_TUNING_WARM_UP.beta(step, self.schedule.steps);
        Ok(warm_up * self.schedule.kl_factor(step, Threshold::new(threshold)?))
    }

    fn is_due(&self, step: u64) -> bool {
        self.schedule.review(step) != Review::Skip
    }

    fn pruned_of_each_group(&self, step: u64) -> usize {
        if let Review::Groups(pruned) = self.schedule.review(step) { pruned } else { 0 }
    }

    /// `count` takes a list of thresholds, and returns the model's kept weights under each.
    fn threshold(&self, step: u64, current: f32, count: &Bound<'_, PyAny>) -> PyResult<f32> {
        let current = Threshold::new(current).map_err(crate::Failure::from)?;
        let count = |thresholds: [Threshold; _]| {
            count.call1((thresholds.map(Threshold::log_alpha),))?.extract()
        };
        self.schedule.threshold(step, self.weights, current, count).map(Threshold::log_alpha)
    }
}

/// As [`CountKept`].
///
/// # Safety
/// The [package's promise](crate).
#[pyfunction]
pub unsafe fn count_kept(
    py: Python<'_>,
    place: Place,
    theta: Matrix,
    log_sigma2: Matrix,
    thresholds: Thresholds,
    counts: Flat,
) -> Result<()> {
    let mut checked = [Threshold::default(); _];
    for (threshold, log_alpha) in checked.iter_mut().zip(thresholds) {
        *threshold = Threshold::new(log_alpha)?;
    }
    // SAFETY: the caller's promise.
    py.detach(|| unsafe {
        let device = place.device(None)?;
        Ok(device.count_kept(CountKept {
            theta: theta.view(&device, DType::F32)?,
            log_sigma2: log_sigma2.view(&device, DType::F32)?,
            thresholds: checked,
            counts: counts.shaped([1, counts.len])?.view_mut(&device, DType::U32)?,
        })?)
    })
}

/// As [`PruneGroups`].
///
/// # Safety
/// The [package's promise](crate).
#[pyfunction]
pub unsafe fn prune_groups(
    py: Python<'_>,
    place: Place,
    theta: Matrix,
    log_sigma2: Matrix,
    stride: usize,
    pruned: usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    py.detach(|| unsafe {
        let device = place.device(None)?;
        Ok(device.prune_groups(PruneGroups {
            theta: theta.view_mut(&device, DType::F32)?,
            log_sigma2: log_sigma2.view(&device, DType::F32)?,
            stride,
            pruned,
        })?)
    })
}
