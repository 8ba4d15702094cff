//! What a model's outputs say about its targets.

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::nn::SPREAD_LIMIT;
use crate::{Device, Loss, Result, Tensor};

/// The distribution of a target, given a model's outputs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Likelihood {
    /// The outputs are the logits of one class out of many.
    #[default]
    Categorical,
    /// Each output is the logit of a target of its own, from 0 to 1. One output can also serve two
    /// classes, and several outputs as many classes, each against the rest.
    Bernoulli,
    /// Each output is the mean of a normal target.
    Gaussian {
        /// One for each output, in the units of the outputs: those of standardised targets.
        log_variance: Vec<f32>,
        /// Whether training changes them.
        learned: bool,
    },
}

impl Likelihood {
    /// Gaussian, with noise that is learned and starts at a third of the targets' deviation.
    pub fn learned_noise(outputs: usize) -> Self {
        Self::Gaussian { log_variance: vec![-2.2; outputs], learned: true }
    }

    /// The loss that the `score` op computes for it.
    pub fn loss(&self) -> Loss {
        match self {
            Self::Categorical => Loss::CrossEntropy,
            Self::Bernoulli => Loss::Bernoulli,
            Self::Gaussian { .. } => Loss::SquaredError,
        }
    }

    /// The variances of a Gaussian's noise, in the outputs' units. The others have none.
    pub(crate) fn variances(&self) -> Vec<f64> {
        let Self::Gaussian { log_variance, .. } = self else { return Vec::new() };
        log_variance.iter().map(|&value| f64::from(value).exp()).collect()
    }

    /// A Gaussian's log variances, as a row on a device.
    pub(crate) fn log_variance_on(&self, device: &Device) -> Result<Option<Tensor>> {
        let Self::Gaussian { log_variance, .. } = self else { return Ok(None) };
        device.tensor(log_variance, [1, log_variance.len()]).map(Some)
    }

    pub(crate) fn check(&self, outputs: usize) -> Result<()> {
        let Self::Gaussian { log_variance, .. } = self else { return Ok(()) };
        require!(
            log_variance.len() == outputs
                && log_variance.iter().all(|value| value.abs() <= SPREAD_LIMIT),
            "a Gaussian likelihood needs {outputs} log variances in [-{SPREAD_LIMIT}, {SPREAD_LIMIT}]"
        );
        Ok(())
    }
}
