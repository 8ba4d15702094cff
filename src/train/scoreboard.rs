//! A data set's targets on a device, and each example's latest scores.

use std::ops::Range;

use super::Ends;
use crate::data::{Dataset, Targets};
use crate::error::require;
use crate::nn::{Likelihood, TargetScaling};
use crate::{DType, Result, Tensor, View, ViewMut};

/// Mean scores over some examples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scores {
    /// The negative log-likelihood, in the targets' own units.
    pub nll: f64,
    /// The fraction misclassified; for regression, the mean squared distance.
    pub error: f64,
}

/// A data set's targets as a likelihood takes them: labels, or a row of values for each example.
pub(crate) fn encode(
    data: &Dataset,
    likelihood: &Likelihood,
    outputs: usize,
    scaling: Option<&TargetScaling>,
) -> Result<Targets> {
    let wanted = data.outputs();
    let values = match data.targets() {
        Targets::Labels(labels) => {
            let classes =
                if *likelihood == Likelihood::Bernoulli { outputs.max(2) } else { outputs };
            require!(
                !matches!(likelihood, Likelihood::Gaussian { .. }),
                "the data has class labels, but the model is a regression"
            );
            require!(
                wanted <= classes,
                "the data has label {}, but the model has {classes} classes",
                wanted - 1
            );
            if *likelihood == Likelihood::Categorical {
                return Ok(data.targets().clone());
            }
            let one_hot = |&label: &u32| {
                (classes - outputs..classes).map(move |class| f32::from(class == label as usize))
            };
            return Ok(Targets::Values(labels.iter().flat_map(one_hot).collect()));
        }
        Targets::Values(values) => values,
        Targets::Unknown => return Err(crate::Error::Invalid("the data has no targets".into())),
    };
    require!(
        *likelihood != Likelihood::Categorical,
        "the data has target values, but the model is a classifier"
    );
    require!(
        wanted == outputs,
        "the data has {wanted} targets, but the model has {outputs} outputs"
    );
    require!(
        *likelihood != Likelihood::Bernoulli
            || values.iter().all(|value| (0.0..=1.0).contains(value)),
        "a Bernoulli likelihood needs targets from 0 to 1"
    );
    let unscaled = TargetScaling { mean: vec![0.0], deviation: 1.0 };
    let TargetScaling { mean, deviation } = scaling.unwrap_or(&unscaled);
    let origin = data.target_origin();
    Ok(Targets::Values(
        values
            .iter()
            .zip(mean.iter().cycle())
            .map(|(&value, mean)| ((f64::from(value) + (origin - mean)) / deviation) as f32)
            .collect(),
    ))
}

/// Positions count along the current order of the examples.
#[derive(Debug)]
pub(crate) struct Scoreboard<'a> {
    data: &'a Dataset,
    /// As the likelihood takes them, in the data set's order.
    encoded: Targets,
    /// What one unit of an output is in the targets' units.
    deviation: f64,
    /// Kept in the current order, so that a batch's targets are a slice.
    targets: Tensor,
    scores: Tensor,
}

/// A batch's part of a [`Scoreboard`].
pub(super) struct BatchScores<'a> {
    pub targets: View<'a>,
    pub scores: ViewMut<'a>,
}

impl<'a> Scoreboard<'a> {
    /// It needs an order before its first batch.
    pub(super) fn new(model: Ends<'_>, data: &'a Dataset) -> Result<Self> {
        let examples = data.examples();
        let scaling = model.preprocessing.and_then(|preprocessing| preprocessing.targets.as_ref());
        let encoded = encode(data, model.likelihood, model.outputs, scaling)?;
        Ok(Self {
            data,
            targets: match encoded {
                Targets::Labels(_) => model.device.zeros(DType::U32, [examples, 1])?,
                _ => model.device.zeros(DType::F32, [examples, model.outputs])?,
            },
            encoded,
            deviation: scaling.map_or(1.0, |scaling| scaling.deviation),
            scores: model.device.zeros(DType::F32, [examples, 2])?,
        })
    }

    pub(super) fn set_order(&mut self, order: &[u32]) -> Result<()> {
        match &self.encoded {
            Targets::Labels(labels) => self.targets.write(&self.data.rows_of(labels, order)),
            Targets::Values(values) => self.targets.write(&self.data.rows_of(values, order)),
            Targets::Unknown => Ok(()),
        }
    }

    pub(super) fn batch(&mut self, positions: Range<usize>) -> BatchScores<'_> {
        BatchScores {
            targets: self.targets.view().rows(positions.clone()),
            scores: self.scores.view_mut().rows(positions),
        }
    }

    /// Waits for the device, and averages the scores at these positions, in the outputs' units.
    pub(crate) fn mean_in_output_units(&self, positions: Range<usize>) -> Result<Scores> {
        let scores = self.scores.to_vec::<f64>()?;
        let (rows, _) = scores.as_chunks::<2>();
        let rows = &rows[positions];
        let count = rows.len().max(1) as f64;
        Ok(Scores {
            nll: rows.iter().map(|[nll, _]| nll).sum::<f64>() / count,
            error: rows.iter().map(|[_, error]| error).sum::<f64>() / count,
        })
    }

    /// The same in the targets' units.
    pub(crate) fn mean(&self, positions: Range<usize>) -> Result<Scores> {
        let Scores { nll, error } = self.mean_in_output_units(positions)?;
        Ok(Scores {
            nll: nll + self.targets.view().width() as f64 * self.deviation.ln(),
            error: error * self.deviation * self.deviation,
        })
    }
}
