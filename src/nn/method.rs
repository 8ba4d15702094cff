//! The dropout family, as choices of one layer.

use serde::{Deserialize, Serialize};

use super::NoiseSource;
use crate::Result;
use crate::error::require;
use crate::ops::check_rate;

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
    /// The default rate of binary and of Gaussian dropout.
    pub const DEFAULT_RATE: f32 = 0.5;

    /// The default scale of mean field's prior.
    pub const DEFAULT_PRIOR_SCALE: f32 = 1.0;

    /// Every method, with the settings that it has unless a user gives others. The command line and
    /// the Python package take their names and their defaults from here.
    pub const DEFAULTS: [Self; 6] = [
        Self::SparseVd,
        Self::Dense,
        Self::BinaryDropout { rate: Self::DEFAULT_RATE },
        Self::GaussianDropout { rate: Self::DEFAULT_RATE },
        Self::VariationalDropout {
            noise: Correlation::Independent,
            alpha: Sharing::Unit,
            kl: Approximation::Cubic,
        },
        Self::MeanField { prior_scale: Self::DEFAULT_PRIOR_SCALE },
    ];

    /// The method of this name, with its default settings.
    pub fn named(name: &str) -> Option<Self> {
        Self::DEFAULTS.into_iter().find(|method| method.name() == name)
    }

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

    /// The same method at another dropout rate, if it has one.
    pub fn with_rate(self, rate: f32) -> Self {
        match self {
            Self::BinaryDropout { .. } => Self::BinaryDropout { rate },
            Self::GaussianDropout { .. } => Self::GaussianDropout { rate },
            other => other,
        }
    }

    pub(crate) fn check(self) -> Result<()> {
        let meaning = self.meaning();
        if let Some(rate) = meaning.dropout_rate() {
            check_rate(rate)?;
        }
        let Some(spread) = meaning.spread else { return Ok(()) };
        require!(
            meaning.noise != NoiseSource::LearnedMask || spread.sharing != Sharing::Weight,
            "correlated noise lies on the inputs, so it has an alpha for the layer or for each unit, not for each weight"
        );
        spread.prior.check(spread.variance)
    }
}
