//! Arguments of the ops that apply any activation by itself. A [fusable](Activation::is_fusable) one
//! is cheaper inside a product.
//!
//! Values and their gradients may be f32 or of the precision's type.

use super::check::Checker;
use crate::{Activation, Result, View, ViewMut};

/// `y = activation(x)`
#[derive(Debug)]
pub struct Activate<'a> {
    /// The function.
    pub activation: Activation,
    /// The input.
    pub x: View<'a>,
    /// The output.
    pub y: ViewMut<'a>,
}

impl Activate<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let x = check.output("x", self.x.layout())?;
        check.output("y", self.y.layout())?.is_like(x).map(drop)
    }
}

/// `dx = g ⊙ activation′(x)`
#[derive(Debug)]
pub struct ActivateBackward<'a> {
    /// What [`Activate`] was given.
    pub activation: Activation,
    /// What [`Activate`] was given.
    pub x: View<'a>,
    /// The gradient of the output.
    pub g: View<'a>,
    /// The gradient of the input.
    pub dx: ViewMut<'a>,
}

impl ActivateBackward<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let x = check.output("x", self.x.layout())?;
        check.output("g", self.g.layout())?.is_like(x)?;
        check.output("dx", self.dx.layout())?.is_like(x).map(drop)
    }
}
