//! Arguments of the ops that fill a matrix with random values.

use super::check::Checker;
use crate::error::require;
use crate::{Activation, Noise, Result, View, ViewMut};

/// What [`FillNoise`] draws. The discriminants are shared with the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distribution {
    /// The standard normal values that [`Forward`](super::Forward) would draw.
    Normal = 0,
    /// 1 or -1, with equal odds.
    Sign = 1,
}

/// Fills a matrix with independent random values.
#[derive(Debug)]
pub struct FillNoise<'a> {
    /// Names the values.
    pub noise: Noise,
    /// Their distribution.
    pub distribution: Distribution,
    /// Receives them: f32 or the precision's type.
    pub out: ViewMut<'a>,
}

impl<'a> FillNoise<'a> {
    /// Standard normal values.
    pub fn normal(noise: Noise, out: ViewMut<'a>) -> Self {
        Self { noise, distribution: Distribution::Normal, out }
    }

    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        check.noise(self.noise, check.any_output("out", self.out.layout())?.rows(), 1)
    }
}

/// Draws each weight once: `out = w + sqrt(s + 1e-30) ⊙ ε`. All matrices are N×K.
#[derive(Debug)]
pub struct SampleWeights<'a> {
    /// The masked means, in the precision's type; `None` leaves the noise alone, for Flipout.
    pub w: Option<View<'a>>,
    /// The variances, in the type of the precision's [noise](crate::Precision::of_noise).
    pub s: View<'a>,
    /// Names ε, whose rows are the weights'. Shards of a batch pass the same.
    pub noise: Noise,
    /// Receives the sample: f32, or the type of `w` or `s`.
    pub out: ViewMut<'a>,
    /// Receives `∂out/∂s`, or 0 where `s` is 0: f32 or the type of `s`.
    pub weight_r: ViewMut<'a>,
}

impl SampleWeights<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let s = check.noise_input("s", self.s.layout())?;
        if let Some(w) = &self.w {
            check.input("w", w.layout())?.is_like(s)?;
        }
        check.any_output("out", self.out.layout())?.is_like(s)?;
        check.noise_output("weight_r", self.weight_r.layout())?.is_like(s)?;
        check.noise(self.noise, s.rows(), 1)
    }
}

/// Samples of a layer's outputs from their moments: `y = activation(mean + sqrt(variance + 1e-30) ⊙ ξ)`.
/// Row i of `y` takes row i mod B of the moments, so one call can make many samples. All are f32.
#[derive(Debug)]
pub struct SampleOutputs<'a> {
    /// B×N.
    pub mean: View<'a>,
    /// B×N. Without it the rows are only repeated.
    pub variance: Option<View<'a>>,
    /// Names ξ, whose rows and columns are those of `y`.
    pub noise: Noise,
    /// Applied last.
    pub activation: Activation,
    /// A multiple of B rows, and N columns.
    pub y: ViewMut<'a>,
}

impl SampleOutputs<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        check.fusable(self.activation)?;
        let mean = check.f32("mean", self.mean.layout())?;
        if let Some(variance) = &self.variance {
            check.f32("variance", variance.layout())?.is_like(mean)?;
        }
        let y = check.f32("y", self.y.layout())?.has_cols(mean.cols())?;
        let rows = self.y.shape()[0];
        let batch = self.mean.shape()[0];
        require!(
            rows.is_multiple_of(batch),
            "{}: the {rows} rows of `y` are no multiple of the {batch} of `mean`",
            check.op
        );
        check.noise(self.noise, y.rows(), 1)
    }
}
