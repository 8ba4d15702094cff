//! Arguments of the ops that visit each weight once. All matrices have the weights' shape and
//! are f32, except where noted.

use super::check::{Checker, Extent, Operand};
use crate::error::require;
use crate::{DType, Result, Threshold, View, ViewMut};

/// How a parameter, the *spread*, gives a weight's variance. The discriminants are shared with the
/// kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Variance {
    /// exp(`log_sigma2`), as in Sparse VD.
    Free = 0,
    /// softplus(`rho`)², as in mean-field networks.
    Softplus = 1,
    /// exp(`log_alpha`)·θ², as in variational dropout, with α held to at most 1. Past that limit,
    /// only a gradient that leads back gets through.
    Tied = 2,
}

/// A prior, with the formula for a weight's KL divergence from it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prior {
    /// Log-uniform, by Molchanov's fit.
    LogUniform,
    /// Log-uniform, by Kingma's cubic. It needs a tied variance.
    Cubic,
    /// Log-uniform, by Kingma's bound. It needs a tied variance.
    Bound,
    /// N(0, `scale`²), or around a [`Divergence::centre`], exactly. It needs a variance that is not tied.
    Gaussian {
        /// The standard deviation: 1e-12 to 1e12.
        scale: f32,
    },
}

impl Prior {
    pub(crate) fn check(self, variance: Variance) -> Result<()> {
        let fits = match self {
            Self::LogUniform => true,
            Self::Cubic | Self::Bound => variance == Variance::Tied,
            Self::Gaussian { scale } => {
                require!(
                    (1e-12..=1e12).contains(&scale),
                    "a prior's scale must be 1e-12 to 1e12, not {scale}"
                );
                variance != Variance::Tied
            }
        };
        require!(fits, "the prior {self:?} does not go with the variance {variance:?}");
        Ok(())
    }
}

/// The distribution of a layer's weights: independent Gaussians.
#[derive(Clone, Copy, Debug)]
pub struct Posterior<'a> {
    /// The means.
    pub theta: View<'a>,
    /// What sets the variances. A tied one may also be 1×1, or have one value for each row.
    pub spread: View<'a>,
    /// How it sets them.
    pub variance: Variance,
}

impl<'a> Posterior<'a> {
    /// Sparse VD's.
    pub fn free(theta: View<'a>, log_sigma2: View<'a>) -> Self {
        Self { theta, spread: log_sigma2, variance: Variance::Free }
    }

    fn check(&self, check: &Checker, mask: Option<Threshold>) -> Result<Operand> {
        let theta = check.f32("theta", self.theta.layout())?;
        let spread = check.f32("spread", self.spread.layout())?;
        let tied = self.variance == Variance::Tied;
        require!(!tied || mask.is_none(), "{}: a tied variance takes no mask", check.op);
        if tied && spread.cols().size() == 1 {
            spread.divides(theta)
        } else {
            spread.is_like(theta)
        }?;
        Ok(theta)
    }
}

/// What the products read in place of a [`Posterior`].
#[derive(Debug)]
pub struct Operands<'a> {
    /// Receives `theta`, with zeros for pruned weights, in the precision's type.
    pub w: ViewMut<'a>,
    /// Receives the variances, in the type of the precision's [noise](crate::Precision::of_noise).
    pub s: ViewMut<'a>,
}

impl Operands<'_> {
    pub(super) fn check(&self, check: &Checker, theta: Operand) -> Result<()> {
        check.output("w", self.w.layout())?.is_like(theta)?;
        check.noise_output("s", self.s.layout())?.is_like(theta)?;
        Ok(())
    }
}

/// Makes the products' operands from the parameters.
#[derive(Debug)]
pub struct Prepare<'a> {
    /// The parameters.
    pub posterior: Posterior<'a>,
    /// Which weights to prune; `None` keeps all.
    pub mask: Option<Threshold>,
    /// The results.
    pub operands: Operands<'a>,
}

impl Prepare<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        self.operands.check(check, self.posterior.check(check, self.mask)?)
    }
}

/// The backward pass of [`Prepare`], in place.
#[derive(Debug)]
pub struct PrepareBackward<'a> {
    /// The parameters.
    pub posterior: Posterior<'a>,
    /// The mask that [`Prepare`] was given.
    pub mask: Option<Threshold>,
    /// Holds `dw` before the op, and the gradient of `theta` after it.
    pub d_theta: ViewMut<'a>,
    /// Holds `ds` before the op, and the gradient of the spread after it. For a spread that weights
    /// share, that is each weight's share, for [`Sum`](super::Sum).
    pub d_spread: ViewMut<'a>,
}

impl PrepareBackward<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let theta = self.posterior.check(check, self.mask)?;
        check.f32("d_theta", self.d_theta.layout())?.is_like(theta)?;
        check.f32("d_spread", self.d_spread.layout())?.is_like(theta).map(drop)
    }
}

/// A posterior's KL divergence from a prior.
///
/// With a tied variance it depends on the spread alone. `theta` is then not read, and may be the
/// spread again.
#[derive(Clone, Copy, Debug)]
pub struct Divergence<'a> {
    /// The parameters, with a spread for each weight.
    pub posterior: Posterior<'a>,
    /// The prior.
    pub prior: Prior,
    /// A Gaussian prior's mean for each weight; `None` is zero.
    pub centre: Option<View<'a>>,
    /// Multiplies the KL: its weight in a loss, or the number of weights that share each spread.
    pub factor: f32,
}

impl Divergence<'_> {
    fn check(&self, check: &Checker) -> Result<Operand> {
        self.prior.check(self.posterior.variance)?;
        let theta = check.f32("theta", self.posterior.theta.layout())?;
        if let Some(centre) = &self.centre {
            let is_gaussian = matches!(self.prior, Prior::Gaussian { .. });
            require!(is_gaussian, "{}: only a Gaussian prior has a `centre`", check.op);
            check.f32("centre", centre.layout())?.is_like(theta)?;
        }
        check.f32("spread", self.posterior.spread.layout())?.is_like(theta)
    }
}

/// Sums the KL divergence, and counts the kept weights. The order of the sum depends on the shape
/// alone.
#[derive(Debug)]
pub struct Kl<'a> {
    /// What to sum.
    pub divergence: Divergence<'a>,
    /// Decides which weights count as kept; `None` keeps all. It does not change the KL.
    pub mask: Option<Threshold>,
    /// Scratch space: f64, of shape [`Kl::WORKSPACE`].
    pub workspace: ViewMut<'a>,
    /// Receives the KL and the number of kept weights: f64, 1×2.
    pub totals: ViewMut<'a>,
}

impl Kl<'_> {
    /// The shape of `workspace`, for weights of any shape.
    pub const WORKSPACE: [usize; 2] = [1024, 2];

    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        self.divergence.check(check)?;
        self.divergence.posterior.check(check, self.mask)?;
        let is_centred = self.divergence.centre.is_some();
        require!(!is_centred || self.mask.is_none(), "{}: a `centre` takes no mask", check.op);
        let [parts, pair] = Self::WORKSPACE.map(Extent::fixed);
        check.typed("workspace", self.workspace.layout(), &[DType::F64])?.is(parts, pair)?;
        check.typed("totals", self.totals.layout(), &[DType::F64])?.is_vector(pair)?;
        Ok(())
    }
}

/// The gradients of a KL divergence.
#[derive(Debug)]
pub struct KlBackward<'a> {
    /// What to differentiate.
    pub divergence: Divergence<'a>,
    /// The gradient of `theta`; `None` exactly if the variance is tied.
    pub d_theta: Option<ViewMut<'a>>,
    /// The gradient of the spread.
    pub d_spread: ViewMut<'a>,
    /// Whether to add to the gradients instead of replacing them.
    pub accumulate: bool,
}

impl KlBackward<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let spread = self.divergence.check(check)?;
        require!(
            self.d_theta.is_none() == (self.divergence.posterior.variance == Variance::Tied),
            "{}: `d_theta` is needed unless the variance is tied",
            check.op
        );
        if let Some(d_theta) = &self.d_theta {
            check.f32("d_theta", d_theta.layout())?.is_like(spread)?;
        }
        check.f32("d_spread", self.d_spread.layout())?.is_like(spread).map(drop)
    }
}
