//! A predictive distribution for each example.

use std::f64::consts::{SQRT_2, TAU};

use super::bisect;
use crate::data::Targets;
use crate::error::require;
use crate::train::encode;
use crate::{Dataset, Likelihood, Loss, Result};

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

    /// Adds another batch's examples after its own.
    pub fn extend(&mut self, later: &Self) -> Result<()> {
        require!(
            (self.loss, self.outputs, self.origin) == (later.loss, later.outputs, later.origin),
            "one batch has {} outputs an example, and another {}, or another likelihood",
            self.outputs,
            later.outputs
        );
        match (&mut self.targets, &later.targets) {
            (Targets::Labels(labels), Targets::Labels(more)) => labels.extend(more),
            (Targets::Values(values), Targets::Values(more)) => values.extend(more),
            (targets, more) => {
                require!(*targets == *more, "only some batches have targets");
            }
        }
        self.mean.extend(&later.mean);
        self.model_variance.extend(&later.model_variance);
        self.noise_variance.extend(&later.noise_variance);
        self.entropy.extend(&later.entropy);
        self.mutual_information.extend(&later.mutual_information);
        self.log_likelihood.extend(&later.log_likelihood);
        Ok(())
    }

    /// The same with targets that were not known when it was made.
    ///
    /// The samples are gone, so the log-likelihoods come from the moments. That is exact for classes
    /// and for one event. Otherwise the outputs count as independent, and a regression's as Gaussian.
    pub fn with_targets(mut self, targets: Targets) -> Result<Self> {
        let likelihood = match self.loss {
            Loss::CrossEntropy => Likelihood::Categorical,
            Loss::Bernoulli => Likelihood::Bernoulli,
            Loss::SquaredError => Likelihood::learned_noise(self.outputs),
        };
        let data = Dataset::of_targets(self.examples(), targets)?;
        let targets = encode(&data, &likelihood, self.outputs, None)?;
        if targets == self.targets && self.origin == 0.0 {
            return Ok(self);
        }
        let log = |probability: f64| probability.max(f64::MIN_POSITIVE).ln();
        let term = |at: usize| {
            let mean = self.mean[at];
            match &targets {
                Targets::Labels(labels) => {
                    let is_chosen = labels[at / self.outputs] as usize == at % self.outputs;
                    if is_chosen { log(mean) } else { 0.0 }
                }
                Targets::Values(values) if self.loss == Loss::Bernoulli => {
                    let share = f64::from(values[at]);
                    share * log(mean) + (1.0 - share) * log(1.0 - mean)
                }
                Targets::Values(values) => {
                    let variance = self.model_variance[at] + self.noise_variance[at];
                    let square = (f64::from(values[at]) - mean).powi(2);
                    -0.5 * (square / variance + (TAU * variance).ln())
                }
                Targets::Unknown => f64::NAN,
            }
        };
        let of_example =
            |example: usize| (example * self.outputs..).take(self.outputs).map(term).sum();
        self.log_likelihood = (0..self.examples()).map(of_example).collect();
        Ok(Self { targets, origin: 0.0, ..self })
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
