//! A data set on a device, from which batches are built without the host.

use std::ops::Range;

use crate::data::{Dataset, Features, Targets};
use crate::error::require;
use crate::nn::{Draw, Estimator, Likelihood, Preprocessing, Sequential, Tape, TargetScaling};
use crate::ops::Gather;
use crate::{DType, Result, Tensor, View};

/// Mean scores over some examples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scores {
    /// The negative log-likelihood, in the targets' own units.
    pub nll: f64,
    /// The fraction misclassified; for regression, the mean squared distance.
    pub error: f64,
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
    tape: Tape,
    features: Tensor,
    offset: Tensor,
    scale: Tensor,
    order: Tensor,
    /// Kept in the current order, so that a batch's targets are a slice.
    targets: Tensor,
    scores: Tensor,
    x: Tensor,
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
    let Some(TargetScaling { mean, deviation }) = scaling else {
        return Ok(data.targets().clone());
    };
    Ok(Targets::Values(
        values
            .iter()
            .zip(mean.iter().cycle())
            .map(|(&value, mean)| ((f64::from(value) - mean) / deviation) as f32)
            .collect(),
    ))
}

impl<'a> Batches<'a> {
    /// The model takes the features in `columns`, or else all.
    pub(crate) fn new(
        model: &Sequential,
        data: &'a Dataset,
        columns: Option<&[usize]>,
        estimator: Estimator,
        batch_size: usize,
    ) -> Result<Self> {
        let (device, examples, inputs) =
            (model.device(), data.examples(), columns.map_or(data.inputs(), <[_]>::len));
        require!(
            inputs == model.inputs(),
            "the data has {inputs} features, but the model takes {}",
            model.inputs()
        );
        let identity = Preprocessing::identity(inputs);
        let preprocessing = model.preprocessing().unwrap_or(&identity);
        let encoded =
            encode(data, &model.likelihood, model.outputs(), preprocessing.targets.as_ref())?;
        let batch_size = batch_size.min(examples);
        Ok(Self {
            data,
            tape: Tape::new(model, estimator, batch_size)?,
            features: match data.features() {
                Features::U8(values) => {
                    device.tensor(&data.columns_of(values, columns), [examples, inputs])?
                }
                Features::F32(values) => {
                    device.tensor(&data.columns_of(values, columns), [examples, inputs])?
                }
            },
            offset: device.tensor(&preprocessing.offset, [1, inputs])?,
            scale: device.tensor(&preprocessing.scale, [1, inputs])?,
            order: device.zeros(DType::U32, [examples, 1])?,
            targets: match encoded {
                Targets::Labels(_) => device.zeros(DType::U32, [examples, 1])?,
                Targets::Values(_) => device.zeros(DType::F32, [examples, model.outputs()])?,
            },
            encoded,
            deviation: preprocessing.targets.as_ref().map_or(1.0, |scaling| scaling.deviation),
            scores: device.zeros(DType::F32, [examples, 2])?,
            x: device.zeros(device.precision().dtype(), [batch_size, inputs])?,
        })
    }

    pub(crate) fn set_order(&mut self, order: &[u32]) -> Result<()> {
        self.order.write(order)?;
        match &self.encoded {
            Targets::Labels(labels) => self.targets.write(&self.data.rows_of(labels, order)),
            Targets::Values(values) => self.targets.write(&self.data.rows_of(values, order)),
        }
    }

    /// Scores a batch: the mean network's outputs, or a sample's. Returns the tape and its input.
    pub(crate) fn run(
        &mut self,
        model: &mut Sequential,
        positions: Range<usize>,
        draw: Option<Draw>,
    ) -> Result<(&mut Tape, View<'_>)> {
        let indices = self.order.view().rows(positions.clone());
        let rows = 0..indices.shape()[0];
        let (source, offset, scale) = (self.features.view(), self.offset.view(), self.scale.view());
        let out = self.x.view_mut().rows(rows.clone());
        model.device().gather(Gather { source, indices, offset, scale, out })?;
        let x = self.x.view().rows(rows);
        match draw {
            Some(draw) => self.tape.sample(model, x, draw)?,
            None => self.tape.mean(model, x)?,
        }
        let targets = self.targets.view().rows(positions.clone());
        self.tape.score(model, targets, self.scores.view_mut().rows(positions))?;
        Ok((&mut self.tape, x))
    }

    /// Waits for the device, and averages the scores at these positions.
    pub(crate) fn scores(&self, positions: Range<usize>) -> Result<Scores> {
        let all = self.scores.to_vec::<f64>()?;
        let pairs = &all.as_chunks::<2>().0[positions];
        let mean =
            |j: usize| pairs.iter().map(|pair| pair[j]).sum::<f64>() / pairs.len().max(1) as f64;
        let nll = mean(0) + self.targets.shape()[1] as f64 * self.deviation.ln();
        Ok(Scores { nll, error: mean(1) * self.deviation * self.deviation })
    }
}

/// The rows that go through a model at a time when nothing is trained.
const EVALUATION_BATCH: usize = 512;

impl Sequential {
    /// Scores the pruned mean network on raw examples.
    pub fn evaluate(&mut self, data: &Dataset) -> Result<Scores> {
        self.run_mean(data, |_| Ok(()))?.scores(0..data.examples())
    }

    /// The pruned mean network's outputs on raw examples, row by row.
    pub fn predict(&mut self, data: &Dataset) -> Result<Vec<f32>> {
        let mut outputs = Vec::new();
        self.run_mean(data, |tape| tape.outputs_to_vec().map(|batch| outputs.extend(batch)))?;
        Ok(outputs)
    }

    fn run_mean<'a>(
        &mut self,
        data: &'a Dataset,
        mut visit: impl FnMut(&Tape) -> Result<()>,
    ) -> Result<Batches<'a>> {
        let mut batches = Batches::new(self, data, None, Estimator::Lrt, EVALUATION_BATCH)?;
        batches.set_order(&(0..data.examples() as u32).collect::<Vec<_>>())?;
        for start in (0..data.examples()).step_by(EVALUATION_BATCH) {
            visit(batches.run(self, start..start + EVALUATION_BATCH, None)?.0)?;
        }
        Ok(batches)
    }
}
