//! Making a model as sure as its outputs on unseen rows warrant.

use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};

use super::mixture::log_add;
use super::monte_carlo;
use crate::data::Targets;
use crate::nn::{Likelihood, SPREAD_LIMIT, Snapshot, TargetScaling};
use crate::ops::Variance;
use crate::train::encode;
use crate::{Dataset, Device, Loss, Result, Sequential};

/// The samples of a noisy network that each unseen row gets.
const SAMPLES: u32 = 32;
/// Fewer are taken where their outputs would pass this many values.
const MOST_VALUES: usize = 1 << 22;
/// The deviations of the prior on the log of a temperature, below and above 1. A few rows with no
/// error among them are weak evidence for sharpening.
const SHARPENING: f64 = 0.4;
const SOFTENING: f64 = 1.5;
/// The noise is at least this share of the model's variance, which keeps a mixture of samples smooth.
const LEAST_NOISE: f64 = 0.1;

/// A correction to how sure a model is. It changes no predicted value or, without noise, class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Calibration {
    /// A classifier's logits are divided by this.
    Temperature(f64),
    /// A regression's noise gets these log variances, in the outputs' units.
    Noise(Vec<f32>),
}

impl Calibration {
    /// A temperature goes into the last layer's parameters.
    pub fn apply(&self, model: &mut Snapshot) {
        match (self, &mut model.likelihood, model.layers.last_mut()) {
            (Self::Noise(chosen), Likelihood::Gaussian { log_variance, .. }, _) => {
                log_variance.clone_from(chosen);
            }
            (&Self::Temperature(temperature), _, Some((spec, parameters))) => {
                for mean in parameters.theta.iter_mut().chain(parameters.bias.iter_mut().flatten())
                {
                    *mean /= temperature as f32;
                }
                for spread in
                    parameters.spread.iter_mut().chain(&mut parameters.bias_spread).flatten()
                {
                    let before = f64::from(*spread);
                    let after = match spec.method.meaning().weight_variance() {
                        Some(Variance::Free) => before - 2.0 * temperature.ln(),
                        Some(Variance::Softplus) => {
                            (before.exp().ln_1p() / temperature).exp_m1().ln()
                        }
                        _ => before,
                    };
                    *spread = (after as f32).clamp(-SPREAD_LIMIT, SPREAD_LIMIT);
                }
            }
            _ => {}
        }
    }

    pub(crate) fn temperature(&self) -> f64 {
        if let Self::Temperature(temperature) = self { *temperature } else { 1.0 }
    }
}

/// One prediction for an unseen row, in the outputs' units.
#[derive(Clone)]
struct Trial {
    /// One for each output; a class is one-hot.
    target: Vec<f32>,
    /// Each sample's logits, or a regression's means.
    outputs: Vec<f32>,
    /// A regression's model variances.
    variances: Vec<f64>,
}

/// Predictions for unseen rows.
#[derive(Clone)]
pub(crate) struct Trials {
    likelihood: Likelihood,
    width: usize,
    rows: usize,
    trials: Vec<Trial>,
}

/// Each row's target, as a `Trial` has it.
pub(super) fn targets_of(model: &Snapshot, data: &Dataset) -> Result<Vec<Vec<f32>>> {
    let scaling = model.preprocessing.as_ref().and_then(|ends| ends.targets.as_ref());
    target_rows(data, &model.likelihood, model.outputs(), scaling)
}

pub(super) fn target_rows(
    data: &Dataset,
    likelihood: &Likelihood,
    width: usize,
    scaling: Option<&TargetScaling>,
) -> Result<Vec<Vec<f32>>> {
    let one_hot = |label: u32| (0..width).map(|class| f32::from(class == label as usize)).collect();
    Ok(match encode(data, likelihood, width, scaling)? {
        Targets::Labels(labels) => labels.into_iter().map(one_hot).collect(),
        Targets::Values(values) => values.chunks(width).map(Vec::from).collect(),
        Targets::Unknown => Vec::new(),
    })
}

impl Trials {
    pub(crate) fn new(model: &Snapshot) -> Self {
        Self::of(&model.likelihood, model.outputs())
    }

    pub(super) fn of(likelihood: &Likelihood, width: usize) -> Self {
        Self { likelihood: likelihood.clone(), width, rows: 0, trials: Vec::new() }
    }

    /// Adds a network's predictions. Sparse VD predicts both by its pruned mean and by samples, so
    /// both count.
    pub(crate) fn add_network(
        &mut self,
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
    ) -> Result<()> {
        let targets = targets_of(model, data)?;
        if model.layers.iter().any(|(spec, _)| spec.method.meaning().prunes) {
            let means = Sequential::from_snapshot(device, model)?.outputs_on(data)?;
            for (target, mean) in targets.iter().zip(means.chunks(self.width)) {
                self.add_samples(target.clone(), mean.into());
            }
        }
        let samples = (MOST_VALUES / (data.examples() * self.width)).clamp(4, SAMPLES as usize);
        let mut of_rows = vec![Vec::new(); data.examples()];
        monte_carlo::sample(device, model, data, samples, 0, |rows, outputs| {
            for (row, sample) in rows.cycle().zip(outputs.chunks(self.width)) {
                of_rows[row].extend(sample);
            }
        })?;
        targets
            .into_iter()
            .zip(of_rows)
            .for_each(|(target, samples)| self.add_samples(target, samples));
        self.rows += data.examples();
        Ok(())
    }

    fn add_samples(&mut self, target: Vec<f32>, samples: Vec<f32>) {
        if self.likelihood.loss() != Loss::SquaredError {
            return self.trials.push(Trial { target, outputs: samples, variances: Vec::new() });
        }
        let count = (samples.len() / self.width) as f64;
        let column =
            |output: usize| samples[output..].iter().step_by(self.width).map(|&y| f64::from(y));
        let means =
            Vec::from_iter((0..self.width).map(|output| column(output).sum::<f64>() / count));
        let variance = |output: usize| {
            column(output).map(|y| (y - means[output]).powi(2)).sum::<f64>() / count
        };
        let variances = (0..self.width).map(variance).collect();
        self.trials.push(Trial {
            target,
            outputs: means.iter().map(|&mean| mean as f32).collect(),
            variances,
        });
    }

    /// Adds one row's logits, or its means with their variances.
    #[cfg(feature = "laplace")]
    pub(super) fn add_row(&mut self, target: Vec<f32>, outputs: Vec<f32>, variances: Vec<f64>) {
        self.trials.push(Trial { target, outputs, variances });
        self.rows += 1;
    }

    #[cfg(feature = "laplace")]
    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    /// The calibration that changes nothing.
    pub(crate) fn as_it_is(&self) -> Calibration {
        match &self.likelihood {
            Likelihood::Gaussian { log_variance, .. } => Calibration::Noise(log_variance.clone()),
            _ => Calibration::Temperature(1.0),
        }
    }

    /// The one under which these rows are most probable. A fixed noise stays.
    pub(crate) fn calibration(&self) -> Calibration {
        match self.likelihood {
            Likelihood::Gaussian { learned: false, .. } => self.as_it_is(),
            Likelihood::Gaussian { .. } => Calibration::Noise(
                (0..self.width).map(|output| self.log_noise(output) as f32).collect(),
            ),
            _ => Calibration::Temperature(self.log_temperature().exp()),
        }
    }

    fn log_noise(&self, output: usize) -> f64 {
        let mean_variance = mean(self.trials.iter().map(|trial| trial.variances[output]));
        let mean_square = mean(self.trials.iter().map(|trial| trial.square(output)));
        let limit = f64::from(SPREAD_LIMIT) - 1.0;
        let least =
            (LEAST_NOISE * mean_variance).max(1e-3 * mean_square).ln().clamp(-limit / 2.0, limit);
        let most = (4.0 * mean_square).ln().clamp(least, limit);
        let nll = |log_noise: f64| {
            mean(self.trials.iter().map(|trial| trial.gaussian_nll(output, log_noise.exp())))
        };
        // An estimate from few rows is wrong as often as not, and too little noise costs more.
        minimise([least, most], nll) + (2.0 / self.rows as f64).ln_1p()
    }

    fn log_temperature(&self) -> f64 {
        minimise([-3.0, 6.0], |log_temperature| {
            let deviation = if log_temperature < 0.0 { SHARPENING } else { SOFTENING };
            let prior = 0.5 * (log_temperature / deviation).powi(2) / self.rows as f64;
            prior + mean(self.nlls(&Calibration::Temperature(log_temperature.exp())))
        })
    }

    /// Each trial's negative log-likelihood.
    pub(crate) fn nlls(&self, calibration: &Calibration) -> impl ExactSizeIterator<Item = f64> {
        self.trials.iter().map(move |trial| match calibration {
            Calibration::Temperature(temperature) => {
                trial.class_nll(self.likelihood.loss(), *temperature)
            }
            Calibration::Noise(log_variances) => (log_variances.iter().enumerate())
                .map(|(output, &log_noise)| trial.gaussian_nll(output, f64::from(log_noise).exp()))
                .sum(),
        })
    }
}

impl Trial {
    fn square(&self, output: usize) -> f64 {
        f64::from(self.target[output] - self.outputs[output]).powi(2)
    }

    fn gaussian_nll(&self, output: usize, noise: f64) -> f64 {
        let variance = noise + self.variances[output];
        0.5 * (self.square(output) / variance + (TAU * variance).ln())
    }

    fn class_nll(&self, loss: Loss, temperature: f64) -> f64 {
        let log_likelihood = |sample: &[f32]| {
            let logits = || sample.iter().map(|&logit| f64::from(logit) / temperature);
            let chosen: f64 =
                logits().zip(&self.target).map(|(logit, &share)| logit * f64::from(share)).sum();
            if loss == Loss::Bernoulli {
                return chosen - logits().map(|logit| log_add(0.0, logit)).sum::<f64>();
            }
            let top = logits().fold(f64::NEG_INFINITY, f64::max);
            chosen - top - logits().map(|logit| (logit - top).exp()).sum::<f64>().ln()
        };
        let samples = self.outputs.chunks(self.target.len());
        (samples.len() as f64).ln() - samples.map(log_likelihood).fold(f64::NEG_INFINITY, log_add)
    }
}

pub(crate) fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// Golden-section search, to a thousandth of the range.
fn minimise([mut low, mut high]: [f64; 2], function: impl Fn(f64) -> f64) -> f64 {
    const INNER: f64 = 0.381_966;
    let mut best = low + INNER * (high - low);
    let mut least = function(best);
    for _ in 0..15 {
        let far_end = if high - best > best - low { high } else { low };
        let mut other = best + INNER * (far_end - best);
        let value = function(other);
        if value < least {
            (best, other, least) = (other, best, value);
        }
        *if other < best { &mut low } else { &mut high } = other;
    }
    best
}
