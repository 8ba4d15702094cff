//! How good, and how honest, a prediction is.

use serde::Serialize;

use super::Prediction;
use crate::data::Targets;
use crate::error::require;
use crate::{Loss, Result};

/// The equal ranges of confidence in a reliability diagram.
const BINS: usize = 15;

/// One point of a reliability diagram.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Bin {
    /// The mean confidence of its decisions, or the level of its intervals.
    pub expected: f64,
    /// The share of them that was right.
    pub observed: f64,
    /// How many there are.
    pub count: usize,
}

/// A prediction's scores. Those of the other task are `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Metrics {
    /// The mean negative log-likelihood.
    pub nll: f64,
    /// The share of wrong decisions. Each Bernoulli output is a decision.
    #[serde(rename = "test_error", skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
    /// The mean squared distance of the probabilities from the truth.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub brier: Option<f64>,
    /// The expected calibration error, over 15 equal ranges of confidence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ece: Option<f64>,
    /// The root of the mean squared error, in the targets' units.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rmse: Option<f64>,
    /// The share of the targets that lies in its [interval](Prediction::intervals).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub coverage: Option<f64>,
    /// The reliability diagram, without its empty bins.
    #[serde(skip)]
    pub reliability: Vec<Bin>,
}

impl Prediction {
    /// Scores it against the targets of its data, with intervals at this level.
    pub fn metrics(&self, level: f64) -> Result<Metrics> {
        require!(self.targets != Targets::Unknown, "the data has no targets to score against");
        let examples = self.examples() as f64;
        let cells = self.mean.len();
        let truth = |at: usize| match &self.targets {
            Targets::Labels(labels) => {
                f64::from(labels[at / self.outputs] as usize == at % self.outputs)
            }
            Targets::Values(values) => f64::from(values[at]) + self.origin,
            Targets::Unknown => f64::NAN,
        };
        let squares: f64 =
            self.mean.iter().enumerate().map(|(at, mean)| (mean - truth(at)).powi(2)).sum();
        let nll = -self.log_likelihood.iter().sum::<f64>() / examples;
        if self.loss == Loss::SquaredError {
            let bin = |level: f64| {
                let inside = self
                    .intervals(level)?
                    .into_iter()
                    .enumerate()
                    .filter(|&(at, [low, high])| (low..=high).contains(&truth(at)));
                Ok(Bin {
                    expected: level,
                    observed: inside.count() as f64 / cells as f64,
                    count: cells,
                })
            };
            let reliability =
                (1..BINS).map(|step| bin(step as f64 / BINS as f64)).collect::<Result<_>>()?;
            return Ok(Metrics {
                nll,
                rmse: Some((squares / cells as f64).sqrt()),
                coverage: Some(bin(level)?.observed),
                reliability,
                ..Metrics::default()
            });
        }
        let decision = |index: usize| {
            if self.loss == Loss::Bernoulli {
                let p = self.mean[index];
                return (p.max(1.0 - p), (p > 0.5) == (truth(index) > 0.5));
            }
            let (class, confidence) = self.class(index);
            (confidence, truth(index * self.outputs + class) == 1.0)
        };
        let count = if self.loss == Loss::Bernoulli { cells } else { self.examples() };
        let mut bins = [Bin::default(); BINS];
        for (confidence, right) in (0..count).map(decision) {
            let bin = &mut bins[((confidence * BINS as f64) as usize).min(BINS - 1)];
            *bin = Bin {
                expected: bin.expected + confidence,
                observed: bin.observed + f64::from(right),
                count: bin.count + 1,
            };
        }
        let mean = |term: fn(&Bin) -> f64| Some(bins.iter().map(term).sum::<f64>() / count as f64);
        let average = |bin: &Bin| Bin {
            expected: bin.expected / bin.count as f64,
            observed: bin.observed / bin.count as f64,
            ..*bin
        };
        Ok(Metrics {
            nll,
            error: mean(|bin| bin.count as f64 - bin.observed),
            brier: Some(squares / examples),
            ece: mean(|bin| (bin.expected - bin.observed).abs()),
            reliability: bins.iter().filter(|bin| bin.count > 0).map(average).collect(),
            ..Metrics::default()
        })
    }
}
