//! Arguments of the ops that steer Sparse VD's weights to a chosen sparsity. The weights are f32.

use super::check::{Checker, Extent};
use crate::error::require;
use crate::{DType, Result, Threshold, View, ViewMut};

/// Counts the weights that each of several thresholds keeps, exactly as the back end's mask would.
#[derive(Debug)]
pub struct CountKept<'a> {
    /// The means: at most 2³¹.
    pub theta: View<'a>,
    /// The log variances.
    pub log_sigma2: View<'a>,
    /// In any order.
    pub thresholds: [Threshold; CountKept::THRESHOLDS],
    /// Each threshold's count is added to its entry: one row of u32.
    pub counts: ViewMut<'a>,
}

impl CountKept<'_> {
    /// How many thresholds one pass tries.
    pub const THRESHOLDS: usize = 16;

    pub(crate) fn cutoffs(&self) -> [f32; CountKept::THRESHOLDS] {
        self.thresholds.map(|threshold| Threshold::cutoff(Some(threshold)))
    }

    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let theta = check.f32("theta", self.theta.layout())?;
        check.f32("log_sigma2", self.log_sigma2.layout())?.is_like(theta)?;
        let weights = self.theta.height() * self.theta.width();
        require!(weights <= 1 << 31, "{}: {weights} weights are too many to count", check.op);
        let counts = check.typed("counts", self.counts.layout(), &[DType::U32])?;
        counts.is_vector(Extent::fixed(Self::THRESHOLDS)).map(drop)
    }
}

/// In each group of four weights, sets the means of those with the highest `log_alpha` to zero, which
/// every threshold prunes. Of equal ones, the later goes first.
#[derive(Debug)]
pub struct PruneGroups<'a> {
    /// The means. A row is a whole number of runs, each of four times `stride` weights.
    pub theta: ViewMut<'a>,
    /// The log variances.
    pub log_sigma2: View<'a>,
    /// The columns from one member of a group to the next: 1 in a linear layer, and the window's
    /// taps in a convolution whose channels come first.
    pub stride: usize,
    /// How many of each group go: 0 to 4.
    pub pruned: usize,
}

impl PruneGroups<'_> {
    /// The weights in a group.
    pub const SIZE: usize = 4;

    /// The columns of a row's group of this number.
    pub(crate) fn members(group: usize, stride: usize) -> [usize; PruneGroups::SIZE] {
        let first = group / stride * Self::SIZE * stride + group % stride;
        [first, first + stride, first + 2 * stride, first + 3 * stride]
    }

    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let theta = check.f32("theta", self.theta.layout())?;
        check.f32("log_sigma2", self.log_sigma2.layout())?.is_like(theta)?;
        let cols = self.log_sigma2.width();
        require!(
            self.stride > 0 && cols.is_multiple_of(self.stride.saturating_mul(Self::SIZE)),
            "{}: {cols} columns are not whole groups of 4 at a stride of {}",
            check.op,
            self.stride
        );
        require!(self.pruned <= Self::SIZE, "{}: a group has only 4 weights", check.op);
        Ok(())
    }
}
