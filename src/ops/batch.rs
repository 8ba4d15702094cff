//! Arguments of the ops that build a batch and score it.

use super::check::{Checker, Extent};
use crate::error::require;
use crate::{DType, Result, View, ViewMut};

/// `out[i] = (source[indices[i]] − offset) ⊙ scale`.
///
/// The indices stay on the device, so one past the source's end gives a row of NaN, not an error.
#[derive(Debug)]
pub struct Gather<'a> {
    /// The data set, one example a row: u8 or f32.
    pub source: View<'a>,
    /// Row numbers: u32, B×1.
    pub indices: View<'a>,
    /// Subtracted from each row: f32, 1×K.
    pub offset: View<'a>,
    /// Multiplies each row: f32, 1×K.
    pub scale: View<'a>,
    /// The batch, B×K: f32 or the precision's type.
    pub out: ViewMut<'a>,
}

impl Gather<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let source = check.typed("source", self.source.layout(), &[DType::U8, DType::F32])?;
        let indices = check.typed("indices", self.indices.layout(), &[DType::U32])?;
        indices.has_cols(Extent::fixed(1))?;
        check.f32("offset", self.offset.layout())?.is_vector(source.cols())?;
        check.f32("scale", self.scale.layout())?.is_vector(source.cols())?;
        check.output("out", self.out.layout())?.is(indices.rows(), source.cols())?;
        Ok(())
    }
}

/// A negative log-likelihood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// Softmax cross-entropy. Targets are u32 labels, B×1; one out of range gives a NaN loss.
    /// The error is 1 unless the first largest output is the label's, and then 0.
    CrossEntropy,
    /// Half the squared distance from f32 targets, B×N. The error is the squared distance.
    SquaredError,
    /// Independent logits of f32 targets from 0 to 1, B×N. The error is the share of outputs whose
    /// sign does not say whether their target is above ½.
    Bernoulli,
}

/// Makes [`Loss::SquaredError`] a whole Gaussian likelihood, with its constant.
#[derive(Debug)]
pub struct OutputNoise<'a> {
    /// The logarithm of each output's variance: f32, 1×N.
    pub log_variance: View<'a>,
    /// Receives each value's share of that parameter's gradient, with the factor of
    /// [`Score::gradient`]: f32, B×N, for [`Sum`](super::Sum).
    pub shares: Option<ViewMut<'a>>,
}

/// Scores each row of a batch, and leaves the results on the device.
#[derive(Debug)]
pub struct Score<'a> {
    /// Which loss.
    pub loss: Loss,
    /// The model's outputs: f32, B×N.
    pub outputs: View<'a>,
    /// What they should be.
    pub targets: View<'a>,
    /// Receives each row's loss and error: f32, B×2.
    pub scores: ViewMut<'a>,
    /// A factor (1/B for the mean loss), and where to write that multiple of the loss's gradient:
    /// B×N, f32 or the precision's type.
    pub gradient: Option<(f32, ViewMut<'a>)>,
    /// For a Gaussian likelihood.
    pub noise: Option<OutputNoise<'a>>,
}

impl Score<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let outputs = check.f32("outputs", self.outputs.layout())?;
        require!(outputs.cols().size() > 0, "{}: `outputs` has no columns", check.op);
        let (dtype, cols) = match self.loss {
            Loss::CrossEntropy => (DType::U32, Extent::fixed(1)),
            Loss::SquaredError | Loss::Bernoulli => (DType::F32, outputs.cols()),
        };
        check.typed("targets", self.targets.layout(), &[dtype])?.is(outputs.rows(), cols)?;
        check.f32("scores", self.scores.layout())?.is(outputs.rows(), Extent::fixed(2))?;
        if let Some((_, gradient)) = &self.gradient {
            check.output("gradient", gradient.layout())?.is_like(outputs)?;
        }
        if let Some(OutputNoise { log_variance, shares }) = &self.noise {
            require!(
                self.loss == Loss::SquaredError,
                "{}: {:?} takes no noise",
                check.op,
                self.loss
            );
            check.f32("log_variance", log_variance.layout())?.is_vector(outputs.cols())?;
            if let Some(shares) = shares {
                require!(self.gradient.is_some(), "{}: `shares` needs `gradient`", check.op);
                check.f32("shares", shares.layout())?.is_like(outputs)?;
            }
        }
        Ok(())
    }
}
