//! The dropout family, as choices of one layer.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::require;
use crate::ops::{Prior, Variance, check_rate};

/// Where a layer's noise comes from, and what holds it in check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "kebab-case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Method {
    /// Sparse Variational Dropout (Molchanov et al., 2017): a free variance for each weight, under
    /// a log-uniform prior. It alone prunes.
    #[default]
    SparseVd,
    /// Plain weights, with no noise.
    Dense,
    /// Each input is dropped at this rate.
    BinaryDropout {
        /// 0 to 0.999.
        rate: f32,
    },
    /// Each input is multiplied by N(1, rate/(1 − rate)).
    GaussianDropout {
        /// 0 to 0.999.
        rate: f32,
    },
    /// Gaussian dropout that learns its α, which is held to at most 1 (Kingma et al., 2015).
    VariationalDropout {
        /// Where the noise goes.
        #[serde(default)]
        noise: Correlation,
        /// What has an α of its own.
        #[serde(default)]
        alpha: Sharing,
        /// The formula for the KL divergence.
        #[serde(default)]
        kl: Approximation,
    },
    /// Weights and biases with softplus scales, under a Gaussian prior.
    MeanField {
        /// The prior's standard deviation.
        prior_scale: f32,
    },
}

/// Declares a plain choice that files and the command line both name.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($body:tt)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($body)+ }
    };
}

choice! {
    /// Where variational dropout puts its noise.
    Correlation {
        /// Type B: on each weight
        #[default]
        Independent,
        /// Type A: on each input, and so on all of its weights together
        Correlated,
    }
}

choice! {
    /// What has an α of its own in variational dropout.
    Sharing {
        /// The whole layer
        Layer,
        /// Each input under correlated noise, and else each output; in a convolution, each channel
        #[default]
        Unit,
        /// Each weight, under independent noise only
        Weight,
    }
}

choice! {
    /// A formula for the KL divergence from the log-uniform prior.
    Approximation {
        /// Kingma's cubic
        #[default]
        Cubic,
        /// Kingma's lower bound on the negative KL
        Bound,
        /// Molchanov's fit
        Molchanov,
    }
}

impl Method {
    /// Its name in files and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::SparseVd => "sparse-vd",
            Self::Dense => "dense",
            Self::BinaryDropout { .. } => "binary-dropout",
            Self::GaussianDropout { .. } => "gaussian-dropout",
            Self::VariationalDropout { .. } => "variational-dropout",
            Self::MeanField { .. } => "mean-field",
        }
    }

    /// The form of its spread and its prior, if it has a spread.
    pub(crate) fn family(self) -> Option<(Variance, Prior)> {
        match self {
            Self::SparseVd => Some((Variance::Free, Prior::LogUniform)),
            Self::MeanField { prior_scale } => {
                Some((Variance::Softplus, Prior::Gaussian { scale: prior_scale }))
            }
            Self::VariationalDropout { kl: Approximation::Cubic, .. } => {
                Some((Variance::Tied, Prior::Cubic))
            }
            Self::VariationalDropout { kl: Approximation::Bound, .. } => {
                Some((Variance::Tied, Prior::Bound))
            }
            Self::VariationalDropout { .. } => Some((Variance::Tied, Prior::LogUniform)),
            Self::Dense | Self::BinaryDropout { .. } | Self::GaussianDropout { .. } => None,
        }
    }

    /// Whether the noise multiplies the inputs.
    pub(crate) fn drops_units(self) -> bool {
        matches!(
            self,
            Self::BinaryDropout { .. }
                | Self::GaussianDropout { .. }
                | Self::VariationalDropout { noise: Correlation::Correlated, .. }
        )
    }

    /// The form of the weights' variance, if they have one.
    pub(crate) fn variance(self) -> Option<Variance> {
        self.family().filter(|_| !self.drops_units()).map(|(variance, _)| variance)
    }

    pub(crate) fn check(self) -> Result<()> {
        if let Self::BinaryDropout { rate } | Self::GaussianDropout { rate } = self {
            check_rate(rate)?;
        }
        require!(
            !matches!(
                self,
                Self::VariationalDropout {
                    noise: Correlation::Correlated,
                    alpha: Sharing::Weight,
                    ..
                }
            ),
            "correlated noise lies on the inputs, so it has an alpha for the layer or for each unit, not for each weight"
        );
        self.family().map_or(Ok(()), |(variance, prior)| prior.check(variance))
    }
}
