//! The predictive distribution's moments, gathered one sample at a time.

use std::f64::consts::{SQRT_2, TAU};

use super::bisect;
use crate::data::Targets;
use crate::error::require;
use crate::memory::try_zeroed;
use crate::nn::{Likelihood, Preprocessing, TargetScaling};
use crate::train::encode;
use crate::{Dataset, Loss, Result};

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
        match self.mean[example * self.outputs..][..self.outputs] {
            [p] if self.loss == Loss::Bernoulli => {
                if p > 0.5 {
                    (1, p)
                } else {
                    (0, 1.0 - p)
                }
            }
            ref row => row
                .iter()
                .copied()
                .enumerate()
                .fold((0, row[0]), |best, next| if next.1 > best.1 { next } else { best }),
        }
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

/// `ln(e^a + e^b)`
pub(super) fn log_add(a: f64, b: f64) -> f64 {
    if a.max(b) == f64::NEG_INFINITY { a } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}

fn entropy_term(p: f64) -> f64 {
    if p > 0.0 { -p * p.ln() } else { 0.0 }
}

fn gaussian_entropy(variance: f64) -> f64 {
    0.5 * (1.0 + (TAU * variance).ln())
}

/// One part of an example's mixture.
#[derive(Clone, Default)]
struct Component {
    /// For each output: the mean, the model's variance and the noise's.
    moments: Vec<[f64; 3]>,
    /// The entropy that is left if the weights are known.
    entropy: f64,
    log_likelihood: f64,
}

/// An equal mixture for each example, in constant memory.
pub(super) struct Mixture {
    /// Until the end, all but the means are sums.
    sums: Prediction,
    counts: Vec<u32>,
    scaling: TargetScaling,
    /// A regression's noise, in the outputs' units.
    noise: Vec<f64>,
    next: Component,
}

impl Mixture {
    pub(super) fn new(
        data: &Dataset,
        outputs: usize,
        likelihood: &Likelihood,
        preprocessing: Option<&Preprocessing>,
    ) -> Result<Self> {
        let examples = data.examples();
        let origin = data.target_origin();
        let targets = if *data.targets() == Targets::Unknown {
            Targets::Unknown
        } else {
            encode(
                data,
                likelihood,
                outputs,
                Some(&TargetScaling { mean: vec![origin], deviation: 1.0 }),
            )?
        };
        let matrix = || try_zeroed(examples.saturating_mul(outputs));
        let sums = Prediction {
            loss: likelihood.loss(),
            outputs,
            mean: matrix()?,
            model_variance: matrix()?,
            noise_variance: matrix()?,
            entropy: vec![0.0; examples],
            mutual_information: vec![0.0; examples],
            log_likelihood: vec![
                f64::NEG_INFINITY;
                if targets == Targets::Unknown { 0 } else { examples }
            ],
            targets,
            origin,
        };
        let scaling = preprocessing
            .and_then(|own| own.targets.clone())
            .unwrap_or(TargetScaling { mean: vec![0.0; outputs], deviation: 1.0 });
        let next = Component { moments: vec![[0.0; 3]; outputs], ..Component::default() };
        Ok(Self { sums, counts: vec![0; examples], scaling, noise: likelihood.variances(), next })
    }

    /// Adds a network's raw outputs for one example. A regression's may have `variances` of their own.
    pub(super) fn add<T: Copy + Into<f64>>(
        &mut self,
        example: usize,
        outputs: &[T],
        variances: Option<&[f64]>,
    ) {
        let (Component { moments, .. }, width) = (&mut self.next, self.sums.outputs);
        let outputs = outputs.iter().map(|&y| y.into());
        let value = |j: usize| {
            if let Targets::Values(all) = &self.sums.targets {
                f64::from(all[example * width + j]) + self.sums.origin
            } else {
                0.0
            }
        };
        let (mut entropy, mut log_likelihood) = (0.0, 0.0);
        match self.sums.loss {
            Loss::CrossEntropy => {
                let (top, mut total) = (outputs.clone().fold(f64::NEG_INFINITY, f64::max), 0.0);
                for (own, y) in moments.iter_mut().zip(outputs) {
                    *own = [(y - top).exp(), y - top, 0.0];
                    total += own[0];
                }
                let (share, log_total) = (f64::recip(total), f64::ln(total));
                if let Targets::Labels(labels) = &self.sums.targets {
                    log_likelihood = moments[labels[example] as usize][1] - log_total;
                }
                for own in moments {
                    let p = own[0] * share;
                    entropy += p * (log_total - own[1]);
                    *own = [p, 0.0, p * (1.0 - p)];
                }
            }
            Loss::Bernoulli => {
                for (j, (own, y)) in moments.iter_mut().zip(outputs).enumerate() {
                    let (log_total, p) = (log_add(0.0, y), (1.0 + (-y).exp()).recip());
                    *own = [p, 0.0, p * (1.0 - p)];
                    entropy += log_total - p * y;
                    log_likelihood += value(j) * y - log_total;
                }
            }
            Loss::SquaredError => {
                let TargetScaling { mean, deviation } = &self.scaling;
                for (j, (own, y)) in moments.iter_mut().zip(outputs).enumerate() {
                    let [model, noise] = [variances.map_or(0.0, |all| all[j]), self.noise[j]]
                        .map(|variance| variance * deviation * deviation);
                    *own = [y * deviation + mean[j], model, noise];
                    entropy += gaussian_entropy(noise);
                    log_likelihood -= 0.5
                        * ((value(j) - own[0]).powi(2) / (model + noise)
                            + (TAU * (model + noise)).ln());
                }
            }
        }
        (self.next.entropy, self.next.log_likelihood) = (entropy, log_likelihood);
        self.add_next(example);
    }

    /// Adds rows of raw outputs, which go round the examples in `examples` as often as it takes.
    pub(super) fn add_rows(&mut self, examples: std::ops::Range<usize>, outputs: &[f32]) {
        outputs
            .chunks(self.sums.outputs)
            .zip(examples.cycle())
            .for_each(|(row, example)| self.add(example, row, None));
    }

    /// Adds a whole prediction for the same data, as one part.
    pub(super) fn add_prediction(&mut self, part: &Prediction) {
        for example in 0..part.examples() {
            for (own, at) in self.next.moments.iter_mut().zip(example * part.outputs..) {
                *own = [part.mean[at], part.model_variance[at], part.noise_variance[at]];
            }
            self.next.entropy = part.entropy[example] - part.mutual_information[example];
            self.next.log_likelihood =
                part.log_likelihood.get(example).copied().unwrap_or_default();
            self.add_next(example);
        }
    }

    /// Welford's update.
    fn add_next(&mut self, example: usize) {
        self.counts[example] += 1;
        let (sums, share) = (&mut self.sums, f64::from(self.counts[example]).recip());
        for (&[mean, model, noise], at) in self.next.moments.iter().zip(example * sums.outputs..) {
            let step = mean - sums.mean[at];
            sums.mean[at] += step * share;
            sums.model_variance[at] += model + step * (mean - sums.mean[at]);
            sums.noise_variance[at] += noise;
        }
        sums.entropy[example] += self.next.entropy;
        if let Some(sum) = sums.log_likelihood.get_mut(example) {
            *sum = log_add(*sum, self.next.log_likelihood);
        }
    }

    pub(super) fn finish(self) -> Result<Prediction> {
        let mut all = self.sums;
        for (example, count) in self.counts.into_iter().map(f64::from).enumerate() {
            let mut entropy = 0.0;
            for at in example * all.outputs..(example + 1) * all.outputs {
                all.model_variance[at] /= count;
                all.noise_variance[at] /= count;
                let (mean, variance) =
                    (all.mean[at], all.model_variance[at] + all.noise_variance[at]);
                require!(
                    (mean + variance).is_finite(),
                    "the outputs for example {} overflow: its features lie far outside those of training",
                    example + 1
                );
                entropy += match all.loss {
                    Loss::CrossEntropy => entropy_term(mean),
                    Loss::Bernoulli => entropy_term(mean) + entropy_term(1.0 - mean),
                    Loss::SquaredError => gaussian_entropy(variance),
                };
            }
            let certain = all.model_variance[example * all.outputs..][..all.outputs]
                .iter()
                .all(|&variance| variance == 0.0);
            all.mutual_information[example] =
                if certain { 0.0 } else { (entropy - all.entropy[example] / count).max(0.0) };
            all.entropy[example] = entropy;
            all.log_likelihood.get_mut(example).into_iter().for_each(|sum| *sum -= count.ln());
        }
        Ok(all)
    }
}
