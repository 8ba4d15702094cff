//! Arguments of the pooling ops. Images and their gradients may be f32 or of the precision's type.

use super::check::{Checker, Extent, Operand};
use super::geometry::Pooling;
use crate::{Result, View, ViewMut};

fn check_pooling(check: &Checker, pooling: Pooling, x: Operand, y: Operand) -> Result<()> {
    check.channels_first("pooling")?;
    pooling.check()?;
    x.has_cols(Extent::fixed(pooling.input.iter().product()))?;
    y.is(x.rows(), Extent::fixed(pooling.output().iter().product())).map(drop)
}

/// The largest value in each window. The first wins a tie, and a NaN beats any number.
#[derive(Debug)]
pub struct MaxPool<'a> {
    /// The windows.
    pub pooling: Pooling,
    /// The input images.
    pub x: View<'a>,
    /// The output images.
    pub y: ViewMut<'a>,
}

impl MaxPool<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let x = check.output("x", self.x.layout())?;
        let y = check.output("y", self.y.layout())?;
        check_pooling(check, self.pooling, x, y)
    }
}

/// Sends each window's gradient to its winner, which it finds again.
#[derive(Debug)]
pub struct MaxPoolBackward<'a> {
    /// What [`MaxPool`] was given.
    pub pooling: Pooling,
    /// What [`MaxPool`] was given.
    pub x: View<'a>,
    /// The gradient of the output.
    pub g: View<'a>,
    /// The gradient of the input.
    pub dx: ViewMut<'a>,
}

impl MaxPoolBackward<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let x = check.output("x", self.x.layout())?;
        let g = check.output("g", self.g.layout())?;
        check.output("dx", self.dx.layout())?.is_like(x)?;
        check_pooling(check, self.pooling, x, g)
    }
}

/// The mean of each window, in which padding counts as zeros. It takes no dilation.
#[derive(Debug)]
pub struct AveragePool<'a> {
    /// The windows.
    pub pooling: Pooling,
    /// The input images.
    pub x: View<'a>,
    /// The output images.
    pub y: ViewMut<'a>,
}

impl AveragePool<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        self.pooling.check_for_averaging()?;
        let x = check.output("x", self.x.layout())?;
        check_pooling(check, self.pooling, x, check.output("y", self.y.layout())?)
    }
}

/// Shares each window's gradient out among its taps.
#[derive(Debug)]
pub struct AveragePoolBackward<'a> {
    /// What [`AveragePool`] was given.
    pub pooling: Pooling,
    /// The gradient of the output.
    pub g: View<'a>,
    /// The gradient of the input.
    pub dx: ViewMut<'a>,
}

impl AveragePoolBackward<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        self.pooling.check_for_averaging()?;
        let dx = check.output("dx", self.dx.layout())?;
        check_pooling(check, self.pooling, dx, check.output("g", self.g.layout())?)
    }
}
