//! The gradient of a spread that serves many values: the sum of a share from each of them.

use crate::ops::Sum;
use crate::tensor::Take;
use crate::{DType, Device, Result, View, ViewMut};

pub(in crate::nn) struct Shares<V> {
    /// One for each value that the spread serves.
    pub each: V,
    row_sums: V,
}

impl<V> Shares<V> {
    pub(super) fn cut([rows, cols]: [usize; 2], take: Take<'_, V>) -> Self {
        Self { each: take(DType::F32, [rows, cols]), row_sums: take(DType::F32, [rows, 1]) }
    }
}

impl Shares<ViewMut<'_>> {
    /// Adds them up to the shape of `d_spread`.
    pub(super) fn sum_into(mut self, device: &Device, d_spread: ViewMut<'_>) -> Result<()> {
        let sum =
            |values: View<'_>, out: ViewMut<'_>| device.sum(Sum { values, factors: None, out });
        if d_spread.shape() != [1, 1] {
            return sum(self.each.view(), d_spread);
        }
        // A lone sum would leave all but one thread idle.
        sum(self.each.view(), self.row_sums.reborrow())?;
        sum(self.row_sums.view(), d_spread)
    }
}
