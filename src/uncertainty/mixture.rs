//! The predictive distribution's moments, gathered one sample at a time.

use std::f64::consts::TAU;

use super::Prediction;
use crate::data::Targets;
use crate::error::require;
use crate::memory::try_zeroed;
use crate::nn::{Likelihood, Preprocessing, TargetScaling};
use crate::train::encode;
use crate::{Dataset, Loss, Result};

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

/// Of one output.
#[derive(Clone, Copy, Default)]
struct Moments {
    mean: f64,
    model_variance: f64,
    noise_variance: f64,
}

impl Moments {
    fn of_event(probability: f64) -> Self {
        let noise_variance = probability * (1.0 - probability);
        Self { mean: probability, model_variance: 0.0, noise_variance }
    }
}

/// One part of an example's mixture.
#[derive(Clone, Default)]
struct Component {
    /// One for each output.
    moments: Vec<Moments>,
    /// The entropy that is left if the weights are known.
    entropy: f64,
    log_likelihood: f64,
}

/// Gathers samples of a network's outputs into a [`Prediction`], in constant memory.
#[derive(Clone)]
pub struct Mixture {
    /// Until the end, all but the means are sums.
    sums: Prediction,
    counts: Vec<u32>,
    scaling: TargetScaling,
    /// A regression's noise, in the outputs' units.
    noise: Vec<f64>,
    next: Component,
}

impl Mixture {
    /// An empty one, for a network of any framework. The targets are in the outputs' units.
    pub fn new(
        examples: usize,
        outputs: usize,
        likelihood: &Likelihood,
        targets: Targets,
    ) -> Result<Self> {
        require!(outputs > 0, "a prediction needs an output");
        likelihood.check(outputs)?;
        Self::for_data(&Dataset::of_targets(examples, targets)?, outputs, likelihood, None)
    }

    /// The outputs of one example.
    pub fn outputs(&self) -> usize {
        self.sums.outputs
    }

    #[cfg(feature = "laplace")]
    pub(super) fn loss(&self) -> Loss {
        self.sums.loss
    }

    pub(super) fn check_values(&self, values: usize) -> Result<()> {
        let expected = self.sums.mean.len();
        require!(values == expected, "a sample has {values} values, but the examples {expected}");
        Ok(())
    }

    /// Adds one sample of the raw outputs, with a row for each example.
    pub fn add_sample(&mut self, outputs: &[f32]) -> Result<()> {
        self.check_values(outputs.len())?;
        self.add_rows(0..self.counts.len(), outputs);
        Ok(())
    }

    pub(super) fn for_data(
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
            .and_then(|ends| ends.targets.clone())
            .unwrap_or(TargetScaling { mean: vec![0.0; outputs], deviation: 1.0 });
        let next = Component { moments: vec![Moments::default(); outputs], ..Component::default() };
        Ok(Self { sums, counts: vec![0; examples], scaling, noise: likelihood.variances(), next })
    }

    /// Adds a network's raw outputs for one example. A regression's may have `variances` of their own.
    pub(super) fn add<T: Copy + Into<f64>>(
        &mut self,
        example: usize,
        outputs: &[T],
        variances: Option<&[f64]>,
    ) {
        let Component { moments, .. } = &mut self.next;
        let width = self.sums.outputs;
        let outputs = outputs.iter().map(|&output| output.into());
        let target = |column: usize| match &self.sums.targets {
            Targets::Values(values) => {
                f64::from(values[example * width + column]) + self.sums.origin
            }
            _ => 0.0,
        };
        let mut entropy = 0.0;
        let mut log_likelihood = 0.0;
        match self.sums.loss {
            Loss::CrossEntropy => {
                let top = outputs.clone().fold(f64::NEG_INFINITY, f64::max);
                // Until the total is known, each mean holds its odds against the top class.
                let mut total = 0.0;
                for (class, logit) in moments.iter_mut().zip(outputs.clone()) {
                    class.mean = (logit - top).exp();
                    total += class.mean;
                }
                let share = f64::recip(total);
                let log_total = f64::ln(total);
                if let Targets::Labels(labels) = &self.sums.targets
                    && let Some(logit) = outputs.clone().nth(labels[example] as usize)
                {
                    log_likelihood = logit - top - log_total;
                }
                for (class, logit) in moments.iter_mut().zip(outputs) {
                    *class = Moments::of_event(class.mean * share);
                    entropy += class.mean * (log_total - (logit - top));
                }
            }
            Loss::Bernoulli => {
                for (column, (event, logit)) in moments.iter_mut().zip(outputs).enumerate() {
                    let log_total = log_add(0.0, logit);
                    *event = Moments::of_event((1.0 + (-logit).exp()).recip());
                    entropy += log_total - event.mean * logit;
                    log_likelihood += target(column) * logit - log_total;
                }
            }
            Loss::SquaredError => {
                let TargetScaling { mean, deviation } = &self.scaling;
                for (column, (value, output)) in moments.iter_mut().zip(outputs).enumerate() {
                    let model_variance = variances.map_or(0.0, |variances| variances[column]);
                    *value = Moments {
                        mean: output * deviation + mean[column],
                        model_variance: model_variance * deviation * deviation,
                        noise_variance: self.noise[column] * deviation * deviation,
                    };
                    let variance = value.model_variance + value.noise_variance;
                    let square = (target(column) - value.mean).powi(2);
                    entropy += gaussian_entropy(value.noise_variance);
                    log_likelihood -= 0.5 * (square / variance + (TAU * variance).ln());
                }
            }
        }
        self.next.entropy = entropy;
        self.next.log_likelihood = log_likelihood;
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
            for (moments, at) in self.next.moments.iter_mut().zip(example * part.outputs..) {
                *moments = Moments {
                    mean: part.mean[at],
                    model_variance: part.model_variance[at],
                    noise_variance: part.noise_variance[at],
                };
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
        let sums = &mut self.sums;
        let share = f64::from(self.counts[example]).recip();
        for (next, at) in self.next.moments.iter().zip(example * sums.outputs..) {
            let step = next.mean - sums.mean[at];
            sums.mean[at] += step * share;
            sums.model_variance[at] += next.model_variance + step * (next.mean - sums.mean[at]);
            sums.noise_variance[at] += next.noise_variance;
        }
        sums.entropy[example] += self.next.entropy;
        if let Some(sum) = sums.log_likelihood.get_mut(example) {
            *sum = log_add(*sum, self.next.log_likelihood);
        }
    }

    /// The prediction. It fails if an output was not finite.
    pub fn finish(self) -> Result<Prediction> {
        let mut prediction = self.sums;
        for (example, count) in self.counts.into_iter().map(f64::from).enumerate() {
            let mut entropy = 0.0;
            for at in example * prediction.outputs..(example + 1) * prediction.outputs {
                prediction.model_variance[at] /= count;
                prediction.noise_variance[at] /= count;
                let mean = prediction.mean[at];
                let variance = prediction.model_variance[at] + prediction.noise_variance[at];
                require!(
                    (mean + variance).is_finite(),
                    "the outputs for example {} overflow: its features lie far outside those of training",
                    example + 1
                );
                entropy += match prediction.loss {
                    Loss::CrossEntropy => entropy_term(mean),
                    Loss::Bernoulli => entropy_term(mean) + entropy_term(1.0 - mean),
                    Loss::SquaredError => gaussian_entropy(variance),
                };
            }
            let certain = prediction.model_variance[example * prediction.outputs..]
                [..prediction.outputs]
                .iter()
                .all(|&variance| variance == 0.0);
            prediction.mutual_information[example] = if certain {
                0.0
            } else {
                (entropy - prediction.entropy[example] / count).max(0.0)
            };
            prediction.entropy[example] = entropy;
            if let Some(sum) = prediction.log_likelihood.get_mut(example) {
                *sum -= count.ln();
            }
        }
        Ok(prediction)
    }
}
