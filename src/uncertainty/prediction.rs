//! A predictive distribution for each example.

use std::f64::consts::SQRT_2;

use super::bisect;
use crate::data::Targets;
use crate::error::require;
use crate::{Loss, Result};

/// What a model believes about each example. Matrices have a row for each example and a column for
/// each output. Values are in the targets' units, and entropies in nats.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// What the outputs are.
    pub loss: Loss,
    /// The columns of the matrices.
    pub outputs: usize,
    /// A matrix of expected values, or of probabilities.
    pub mean: Vec<f64>,
    /// A matrix: the variance that comes from not knowing the weights.
    pub model_variance: Vec<f64>,
    /// A matrix: the variance that would remain if they were known.
    pub noise_variance: Vec<f64>,
    /// Of each example's prediction. For a regression, that of a Gaussian with its variance.
    pub entropy: Vec<f64>,
    /// The part of the entropy that comes from not knowing the weights.
    pub mutual_information: Vec<f64>,
    /// Of each example's target, under the whole mixture. It is empty if the targets are unknown.
    pub log_likelihood: Vec<f64>,
    pub(super) targets: Targets,
    /// What the target values count from.
    pub(super) origin: f64,
}

impl Prediction {
    /// The number of examples.
    pub fn examples(&self) -> usize {
        self.entropy.len()
    }

    /// An example's most probable class, and its probability. One Bernoulli output serves two.
    pub fn class(&self, example: usize) -> (usize, f64) {
        let row = &self.mean[example * self.outputs..][..self.outputs];
        if let (Loss::Bernoulli, &[second]) = (self.loss, row) {
            return if second > 0.5 { (1, second) } else { (0, 1.0 - second) };
        }
        // The first wins a tie.
        let best =
            (0..row.len()).fold(0, |best, next| if row[next] > row[best] { next } else { best });
        (best, row[best])
    }

    /// A matrix of central intervals that hold this share of a Gaussian with the same moments. They
    /// bound a regression's target, or else the probability itself.
    pub fn intervals(&self, level: f64) -> Result<Vec<[f64; 2]>> {
        require!(
            level > 0.0 && level < 1.0,
            "an interval's level must lie between 0 and 1, not {level}"
        );
        let z = bisect([0.0, 10.0], |z| libm::erf(z / SQRT_2) - level);
        let interval = |((mean, model), noise): ((&f64, &f64), &f64)| {
            if self.loss == Loss::SquaredError {
                [-z, z].map(|z| mean + z * (model + noise).sqrt())
            } else {
                [-z, z].map(|z| (mean + z * model.sqrt()).clamp(0.0, 1.0))
            }
        };
        Ok(self
            .mean
            .iter()
            .zip(&self.model_variance)
            .zip(&self.noise_variance)
            .map(interval)
            .collect())
    }
}
