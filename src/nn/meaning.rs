//! What each method means. The rest of the crate asks this, and never which method a layer has.

use super::{Approximation, Correlation, Method, Sharing};
use crate::ops::{Prior, Variance};

/// A [`Method`], taken apart into what the layers and the optimisers act on.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Meaning {
    /// Where the noise is.
    pub noise: NoiseSource,
    /// The learned parameter that sets its size, if there is one.
    pub spread: Option<Spread>,
    /// Whether a weight leaves the mean once its noise drowns it.
    pub prunes: bool,
}

/// Where a layer's noise is.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum NoiseSource {
    /// It has none.
    None,
    /// Each input is dropped.
    BinaryMask {
        /// With this probability.
        rate: f32,
    },
    /// Each input is multiplied by a normal factor.
    GaussianMask {
        /// The binary mask's rate that has the same variance.
        rate: f32,
    },
    /// Each input is multiplied by a normal factor, whose variance the spread sets.
    LearnedMask,
    /// Each weight is normal, with a variance that the spread sets.
    Weights,
}

/// The learned parameter that sets the size of a layer's noise.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Spread {
    /// How a variance follows from it.
    pub variance: Variance,
    /// What the KL divergence is measured from.
    pub prior: Prior,
    /// What has a value of its own.
    pub sharing: Sharing,
    /// Whether the bias has noise and a spread too.
    pub covers_bias: bool,
    /// Its tensor's name in a file.
    pub name: &'static str,
    /// The value that it starts from.
    pub initial: f32,
    /// The optimiser holds it to at most this.
    pub ceiling: f32,
}

/// The setting that trades a method's fit against its simplicity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Regulariser {
    /// The optimiser's weight decay.
    WeightDecay,
    /// The method's own rate.
    DropoutRate,
    /// The KL divergence's weight in the loss.
    KlWeight,
}

impl Method {
    /// What it means.
    pub fn meaning(self) -> Meaning {
        let fixed = |noise| Meaning { noise, spread: None, prunes: false };
        match self {
            Self::Dense => fixed(NoiseSource::None),
            Self::BinaryDropout { rate } => fixed(NoiseSource::BinaryMask { rate }),
            Self::GaussianDropout { rate } => fixed(NoiseSource::GaussianMask { rate }),
            Self::SparseVd => Meaning {
                noise: NoiseSource::Weights,
                spread: Some(Spread {
                    variance: Variance::Free,
                    prior: Prior::LogUniform,
                    sharing: Sharing::Weight,
                    covers_bias: false,
                    name: "log_sigma2",
                    // A deviation of e^-5.
                    initial: -10.0,
                    ceiling: f32::INFINITY,
                }),
                prunes: true,
            },
            Self::MeanField { prior_scale } => Meaning {
                noise: NoiseSource::Weights,
                spread: Some(Spread {
                    variance: Variance::Softplus,
                    prior: Prior::Gaussian { scale: prior_scale },
                    sharing: Sharing::Weight,
                    covers_bias: true,
                    name: "rho",
                    // A deviation of e^-5.
                    initial: -5.0,
                    ceiling: f32::INFINITY,
                }),
                prunes: false,
            },
            Self::VariationalDropout { noise, alpha, kl } => Meaning {
                noise: match noise {
                    Correlation::Independent => NoiseSource::Weights,
                    Correlation::Correlated => NoiseSource::LearnedMask,
                },
                spread: Some(Spread {
                    variance: Variance::Tied,
                    prior: match kl {
                        Approximation::Cubic => Prior::Cubic,
                        Approximation::Bound => Prior::Bound,
                        Approximation::Molchanov => Prior::LogUniform,
                    },
                    sharing: alpha,
                    covers_bias: false,
                    name: "log_alpha",
                    // A dropout rate of 0.12, which may rise to 0.5.
                    initial: -2.0,
                    ceiling: 0.0,
                }),
                prunes: false,
            },
        }
    }
}

impl Meaning {
    /// Whether a sample can differ from the mean.
    pub fn is_noisy(self) -> bool {
        self.noise != NoiseSource::None
    }

    /// Whether the noise multiplies the inputs.
    pub fn masks_inputs(self) -> bool {
        !matches!(self.noise, NoiseSource::None | NoiseSource::Weights)
    }

    /// The form of the weights' variance, if the noise is on the weights.
    pub fn weight_variance(self) -> Option<Variance> {
        let spread = self.spread.filter(|_| self.noise == NoiseSource::Weights)?;
        Some(spread.variance)
    }

    /// The rate of a mask that is not learned.
    pub fn dropout_rate(self) -> Option<f32> {
        match self.noise {
            NoiseSource::BinaryMask { rate } | NoiseSource::GaussianMask { rate } => Some(rate),
            _ => None,
        }
    }

    /// What holds the method in check.
    pub fn regulariser(self) -> Regulariser {
        if self.spread.is_some() {
            Regulariser::KlWeight
        } else if self.is_noisy() {
            Regulariser::DropoutRate
        } else {
            Regulariser::WeightDecay
        }
    }

    /// Whether one op can add the KL's gradient and take the optimiser's step, as for Sparse VD.
    pub(super) fn steps_in_one_pass(self) -> bool {
        self.spread.is_some_and(|spread| {
            spread.variance == Variance::Free && spread.prior == Prior::LogUniform
        })
    }
}
