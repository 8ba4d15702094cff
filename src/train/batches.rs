//! A data set on a device, from which batches are built without the host.

use std::ops::Range;

use super::Feed;
use crate::data::{Dataset, Targets};
use crate::error::require;
use crate::nn::{
    Draw, Estimator, Layer, Likelihood, Preprocessing, Sequential, Tape, TargetScaling,
    rows_at_once,
};
use crate::{DType, Device, Result, Tensor, View, ViewMut};

/// Mean scores over some examples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scores {
    /// The negative log-likelihood, in the targets' own units.
    pub nll: f64,
    /// The fraction misclassified; for regression, the mean squared distance.
    pub error: f64,
}

/// What data must fit: a model's two ends.
#[derive(Clone, Copy)]
pub(crate) struct Ends<'a> {
    pub device: &'a Device,
    /// Of the input and of the output.
    pub widths: [usize; 2],
    pub preprocessing: Option<&'a Preprocessing>,
    pub likelihood: &'a Likelihood,
}

/// Holds the examples, their current order, the current batch and the scores so far. Positions
/// count along that order.
#[derive(Debug)]
pub(crate) struct Batches<'a> {
    pub data: &'a Dataset,
    /// As the likelihood takes them, in the data set's order.
    encoded: Targets,
    /// What one unit of an output is in the targets' units.
    deviation: f64,
    feed: Feed,
    /// Kept in the current order, so that a batch's targets are a slice.
    targets: Tensor,
    scores: Tensor,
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

impl<'a> Batches<'a> {
    /// The model takes the features in `columns`, or else all.
    pub(crate) fn new(
        model: Ends<'_>,
        data: &'a Dataset,
        columns: Option<&[usize]>,
        batch_size: usize,
    ) -> Result<Self> {
        let Ends { device, widths: [inputs, outputs], .. } = model;
        let (examples, feed) = (
            data.examples(),
            Feed::new(device, inputs, model.preprocessing, data, columns, batch_size)?,
        );
        let scaling = model.preprocessing.and_then(|own| own.targets.as_ref());
        let encoded = encode(data, model.likelihood, outputs, scaling)?;
        Ok(Self {
            data,
            feed,
            targets: match encoded {
                Targets::Labels(_) => device.zeros(DType::U32, [examples, 1])?,
                _ => device.zeros(DType::F32, [examples, outputs])?,
            },
            encoded,
            deviation: scaling.map_or(1.0, |scaling| scaling.deviation),
            scores: device.zeros(DType::F32, [examples, 2])?,
        })
    }

    pub(crate) fn in_order(model: Ends<'_>, data: &'a Dataset, batch_size: usize) -> Result<Self> {
        let mut batches = Self::new(model, data, None, batch_size)?;
        batches.set_order(&Vec::from_iter(0..data.examples() as u32)).map(|()| batches)
    }

    pub(crate) fn set_order(&mut self, order: &[u32]) -> Result<()> {
        self.feed.order.write(order)?;
        match &self.encoded {
            Targets::Labels(labels) => self.targets.write(&self.data.rows_of(labels, order)),
            Targets::Values(values) => self.targets.write(&self.data.rows_of(values, order)),
            Targets::Unknown => Ok(()),
        }
    }

    /// Builds a batch. Returns its input, its targets, and room for its scores.
    pub(crate) fn batch(
        &mut self,
        positions: Range<usize>,
    ) -> Result<(View<'_>, View<'_>, ViewMut<'_>)> {
        Ok((
            self.feed.batch(positions.clone())?,
            self.targets.view().rows(positions.clone()),
            self.scores.view_mut().rows(positions),
        ))
    }

    /// Scores a batch on the mean network's outputs, or on a sample's. Returns its input.
    pub(crate) fn run(
        &mut self,
        model: &mut Sequential,
        tape: &mut Tape,
        positions: Range<usize>,
        draw: Option<Draw>,
    ) -> Result<View<'_>> {
        let (x, targets, scores) = self.batch(positions)?;
        tape.forward(model, x, draw)?;
        tape.score(model, targets, scores).map(|()| x)
    }

    /// Waits for the device, and averages the scores at these positions, in the outputs' units.
    pub(crate) fn mean_score(&self, positions: Range<usize>) -> Result<Scores> {
        let all = self.scores.to_vec::<f64>()?;
        let pairs = &all.as_chunks::<2>().0[positions];
        let mean =
            |j: usize| pairs.iter().map(|pair| pair[j]).sum::<f64>() / pairs.len().max(1) as f64;
        Ok(Scores { nll: mean(0), error: mean(1) })
    }

    /// The same in the targets' units.
    pub(crate) fn scores(&self, positions: Range<usize>) -> Result<Scores> {
        let Scores { nll, error } = self.mean_score(positions)?;
        let nll = nll + self.targets.shape()[1] as f64 * self.deviation.ln();
        Ok(Scores { nll, error: error * self.deviation * self.deviation })
    }
}

impl Sequential {
    pub(crate) fn ends(&self) -> Ends<'_> {
        Ends {
            device: self.device(),
            widths: [self.inputs(), self.outputs()],
            preprocessing: self.preprocessing(),
            likelihood: &self.likelihood,
        }
    }

    /// Scores the pruned mean network on raw examples.
    pub fn evaluate(&mut self, data: &Dataset) -> Result<Scores> {
        let batch = self.evaluation_batch();
        let (mut batches, mut tape) =
            (Batches::in_order(self.ends(), data, batch)?, self.mean_tape(data)?);
        for start in (0..data.examples()).step_by(batch) {
            batches.run(self, &mut tape, start..start + batch, None)?;
        }
        batches.scores(0..data.examples())
    }

    /// The pruned mean network's outputs on raw examples, row by row: logits, or values in the
    /// targets' units. [`Model::predict`](crate::uncertainty::Model::predict) adds their uncertainty.
    pub fn predict(&mut self, data: &Dataset) -> Result<Vec<f32>> {
        let mut outputs = self.outputs_on(data)?;
        if let Some(TargetScaling { mean, deviation }) =
            self.preprocessing().and_then(|own| own.targets.as_ref())
        {
            outputs
                .iter_mut()
                .zip(mean.iter().cycle())
                .for_each(|(y, mean)| *y = (f64::from(*y) * deviation + mean) as f32);
        }
        Ok(outputs)
    }

    pub(crate) fn outputs_on(&mut self, data: &Dataset) -> Result<Vec<f32>> {
        let batch = self.evaluation_batch();
        let mut feed =
            Feed::new(self.device(), self.inputs(), self.preprocessing(), data, None, batch)?;
        let (mut tape, mut outputs) = (self.mean_tape(data)?, Vec::new());
        for start in (0..data.examples()).step_by(batch) {
            tape.mean(self, feed.batch(start..start + batch)?)?;
            outputs.extend(tape.outputs_to_vec()?);
        }
        Ok(outputs)
    }

    fn evaluation_batch(&self) -> usize {
        rows_at_once(self.layers.iter().map(Layer::spec), 512)
    }

    fn mean_tape(&self, data: &Dataset) -> Result<Tape> {
        Tape::new(self, Estimator::Lrt, self.evaluation_batch().min(data.examples()))
    }
}
