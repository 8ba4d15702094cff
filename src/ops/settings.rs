//! The small value types that ops are configured with.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{DType, Error, Result};

/// How the matrix products are computed. Sums, parameters and optimiser state are always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// As accurate as f32 arithmetic
    #[default]
    F32,
    /// f32 operands, rounded to 11 significant bits for the tensor cores
    Tf32,
    /// bf16 operands and activations, with 8 significant bits
    Bf16,
    /// f16 means and activations, with 11 significant bits; the variance products stay in bf16
    F16,
}

impl Precision {
    /// Every precision.
    pub const ALL: [Self; 4] = [Self::F32, Self::Tf32, Self::Bf16, Self::F16];

    /// The element type of the first product's operands: `x`, `w` and `g`.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::Tf32 => DType::F32,
            Self::Bf16 => DType::Bf16,
            Self::F16 => DType::F16,
        }
    }

    /// The precision of the second product, which carries the noise. Variances and squared inputs
    /// leave the range of f16.
    pub fn of_noise(self) -> Self {
        if self == Self::F16 { Self::Bf16 } else { self }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A function applied to each of a layer's outputs. The discriminants are shared with the kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Activation {
    /// y
    #[default]
    Identity = 0,
    /// max(y, 0)
    Relu = 1,
    /// tanh y
    Tanh = 2,
    /// y times the standard normal distribution function of y
    Gelu = 3,
}

impl Activation {
    /// Whether the products can apply it, and its derivative, in their epilogues. That takes two
    /// things. Its derivative must follow from its output, as its input is never stored. And it must
    /// never fall, so that it gives the same before max pooling as after.
    ///
    /// Any other runs as an op of its own: [`Activate`](super::Activate).
    pub fn is_fusable(self) -> bool {
        match self {
            Self::Identity | Self::Relu | Self::Tanh => true,
            Self::Gelu => false,
        }
    }
}

/// The `log_alpha` from which a weight is pruned. The default is 3, a dropout rate of 0.95.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f32", into = "f32")]
pub struct Threshold(f32);

impl Threshold {
    /// The largest size of a threshold.
    pub const LIMIT: f32 = 40.0;

    /// It prunes nothing but zeros.
    pub const HIGHEST: Self = Self(Self::LIMIT);

    /// The nearest threshold to a number.
    #[cfg(feature = "models")]
    pub(crate) fn clamped(log_alpha: f32) -> Self {
        Self(log_alpha.clamp(-Self::LIMIT, Self::LIMIT))
    }

    /// A threshold between -40 and 40.
    pub fn new(log_alpha: f32) -> Result<Self> {
        require!(
            log_alpha.abs() <= Self::LIMIT,
            "the threshold must lie in [-40, 40], not {log_alpha}"
        );
        Ok(Self(log_alpha))
    }

    /// The threshold's value.
    pub fn log_alpha(self) -> f32 {
        self.0
    }

    /// A weight is pruned where `|theta| <= cutoff * sigma`, which no mask makes impossible.
    pub(crate) fn cutoff(mask: Option<Self>) -> f32 {
        mask.map_or(-1.0, |threshold| (-0.5 * f64::from(threshold.0)).exp() as f32)
    }
}

impl Default for Threshold {
    fn default() -> Self {
        Self(3.0)
    }
}

impl TryFrom<f32> for Threshold {
    type Error = Error;

    fn try_from(log_alpha: f32) -> Result<Self> {
        Self::new(log_alpha)
    }
}

impl From<Threshold> for f32 {
    fn from(threshold: Threshold) -> Self {
        threshold.0
    }
}

/// How gradients become parameter changes. Both rules follow PyTorch's definitions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Rule {
    /// Adam, with bias correction.
    Adam {
        /// The decay of the gradient's running mean.
        beta1: f64,
        /// The decay of the squared gradient's running mean.
        beta2: f64,
        /// Added to the denominator.
        epsilon: f64,
    },
    /// Stochastic gradient descent.
    Sgd {
        /// The decay of the velocity; 0 for plain descent.
        momentum: f64,
    },
}

impl Rule {
    /// Adam with its usual settings.
    pub const ADAM: Self = Self::Adam { beta1: 0.9, beta2: 0.999, epsilon: 1e-8 };

    /// Whether the rule keeps a second moment.
    pub fn is_adam(self) -> bool {
        matches!(self, Self::Adam { .. })
    }

    pub(crate) fn check(self) -> Result<()> {
        let decay = |value: f64| (0.0..1.0).contains(&value);
        let valid = match self {
            Self::Adam { beta1, beta2, epsilon } => {
                decay(beta1) && decay(beta2) && (1e-12..=1.0).contains(&epsilon)
            }
            Self::Sgd { momentum } => decay(momentum),
        };
        require!(valid, "{self:?}: decays must lie in [0, 1), and epsilon in [1e-12, 1]");
        Ok(())
    }
}

/// One application of a [`Rule`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    /// The rule.
    pub rule: Rule,
    /// The learning rate.
    pub learning_rate: f64,
    /// How many steps came before this one.
    pub index: u64,
}

/// A [`Step`] with its bias correction folded in, as the fast back ends apply it:
/// `m = decay1·m + gain1·g`, `v = decay2·v + gain2·g²`, `value -= rate·m / (√v + epsilon)`.
/// SGD has no `v` and no denominator.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Coefficients {
    pub decay1: f32,
    pub gain1: f32,
    pub decay2: f32,
    pub gain2: f32,
    pub rate: f32,
    pub epsilon: f32,
}

impl Step {
    pub(crate) fn check(self) -> Result<()> {
        let rate = self.learning_rate;
        require!(rate.is_finite() && rate >= 0.0, "the learning rate cannot be {rate}");
        self.rule.check()
    }

    pub(crate) fn coefficients(self) -> Coefficients {
        match self.rule {
            Rule::Adam { beta1, beta2, epsilon } => {
                let count = self.index as f64 + 1.0;
                let correction = (1.0 - beta2.powf(count)).sqrt();
                Coefficients {
                    decay1: beta1 as f32,
                    gain1: (1.0 - beta1) as f32,
                    decay2: beta2 as f32,
                    gain2: (1.0 - beta2) as f32,
                    rate: (self.learning_rate * correction / (1.0 - beta1.powf(count))) as f32,
                    epsilon: (epsilon * correction) as f32,
                }
            }
            Rule::Sgd { momentum } => Coefficients {
                decay1: momentum as f32,
                gain1: 1.0,
                rate: self.learning_rate as f32,
                ..Coefficients::default()
            },
        }
    }
}
