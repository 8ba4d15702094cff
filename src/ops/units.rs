//! Arguments of the ops on a layer's units: dropout, sums and conversion.
//!
//! Activations and their gradients may be f32 or of the precision's type.

use super::check::{Checker, Extent, Operand};
use crate::error::require;
use crate::{Activation, Noise, Result, View, ViewMut};

/// The largest dropout rate.
pub const MAX_RATE: f32 = 0.999;

/// Random factors of mean 1, one for each value of a batch. They are made again, never stored.
#[derive(Clone, Copy, Debug)]
pub enum Mask<'a> {
    /// 0 with this probability, rounded to a multiple of 2^-16.
    Binary {
        /// 0 to [`MAX_RATE`].
        rate: f32,
    },
    /// N(1, α) with α = rate/(1 − rate).
    Gaussian {
        /// 0 to [`MAX_RATE`].
        rate: f32,
    },
    /// N(1, α), with α held as for [`Variance::Tied`](super::Variance::Tied).
    Learned {
        /// f32, with one row. Each value serves an equal run of columns.
        log_alpha: View<'a>,
    },
}

pub(crate) fn check_rate(rate: f32) -> Result<()> {
    require!(
        (0.0..=MAX_RATE).contains(&rate),
        "a dropout rate must be 0 to {MAX_RATE}, not {rate}"
    );
    Ok(())
}

impl Mask<'_> {
    fn check(&self, check: &Checker, noise: Noise, x: Operand) -> Result<()> {
        match *self {
            Self::Binary { rate } | Self::Gaussian { rate } => check_rate(rate)?,
            Self::Learned { log_alpha } => {
                check.channels_first("a learned mask")?;
                check
                    .f32("log_alpha", log_alpha.layout())?
                    .has_rows(Extent::fixed(1))?
                    .divides(x)?;
            }
        }
        check.noise(noise, x.rows(), 1)
    }

    /// The 16-bit uniform from which a binary mask keeps a value, and the factor of those kept.
    pub(crate) fn binary(rate: f32) -> (u32, f32) {
        let dropped = (rate * 65536.0).round();
        (dropped as u32, 65536.0 / (65536.0 - dropped))
    }

    /// √α
    pub(crate) fn deviation(rate: f32) -> f32 {
        (rate / (1.0 - rate)).sqrt()
    }
}

/// `y = x ⊙ mask`
#[derive(Debug)]
pub struct Dropout<'a> {
    /// The factors' distribution.
    pub mask: Mask<'a>,
    /// Names the factors.
    pub noise: Noise,
    /// The input.
    pub x: View<'a>,
    /// The output.
    pub y: ViewMut<'a>,
}

impl Dropout<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let x = check.output("x", self.x.layout())?;
        check.output("y", self.y.layout())?.is_like(x)?;
        self.mask.check(check, self.noise, x)
    }
}

/// `dx = g ⊙ mask ⊙ activation′`
#[derive(Debug)]
pub struct DropoutBackward<'a> {
    /// What [`Dropout`] was given.
    pub mask: Mask<'a>,
    /// What [`Dropout`] was given.
    pub noise: Noise,
    /// What [`Dropout`] was given.
    pub x: View<'a>,
    /// The activation that produced `x`.
    pub input_activation: Activation,
    /// The gradient of the output.
    pub g: View<'a>,
    /// The gradient of the input.
    pub dx: ViewMut<'a>,
    /// For a learned mask, receives each value's share of the gradient of `log_alpha`: f32, like
    /// `x`, for [`Sum`].
    pub shares: Option<ViewMut<'a>>,
}

impl DropoutBackward<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        check.fusable(self.input_activation)?;
        let x = check.output("x", self.x.layout())?;
        check.output("g", self.g.layout())?.is_like(x)?;
        check.output("dx", self.dx.layout())?.is_like(x)?;
        if let Some(shares) = &self.shares {
            require!(matches!(self.mask, Mask::Learned { .. }), "only a learned mask has `shares`");
            check.f32("shares", shares.layout())?.is_like(x)?;
        }
        self.mask.check(check, self.noise, x)
    }
}

/// Sums a matrix down to the shape of `out`: over its rows if `out` has one, and over equal runs of
/// its columns. All are f32, and the order of the sum depends on the shapes alone.
#[derive(Debug)]
pub struct Sum<'a> {
    /// The terms.
    pub values: View<'a>,
    /// Multiplies each term.
    pub factors: Option<View<'a>>,
    /// The sums.
    pub out: ViewMut<'a>,
}

impl<'a> Sum<'a> {
    /// `out = left ⊙ right`: a sum of one term each, as all three have one shape.
    pub fn product(left: View<'a>, right: View<'a>, out: ViewMut<'a>) -> Self {
        Self { values: left, factors: Some(right), out }
    }

    /// `out = 0`: a sum of no terms.
    pub fn zero(out: ViewMut<'a>) -> Self {
        Self { values: out.without_columns(), factors: None, out }
    }

    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let values = check.f32("values", self.values.layout())?;
        if let Some(factors) = &self.factors {
            check.f32("factors", factors.layout())?.is_like(values)?;
        }
        check.f32("out", self.out.layout())?.divides(values).map(drop)
    }
}

/// Copies a matrix between f32 and the precision's type.
#[derive(Debug)]
pub struct Convert<'a> {
    /// The values.
    pub from: View<'a>,
    /// Receives the nearest.
    pub to: ViewMut<'a>,
}

impl Convert<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let from = check.output("from", self.from.layout())?;
        check.output("to", self.to.layout())?.is_like(from).map(drop)
    }
}
