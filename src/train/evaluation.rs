//! Running a network without noise over a data set, whether it is trained or pruned.

use std::ops::Range;

use super::scoreboard::{BatchScores, Scoreboard};
use super::{Ends, Feed, Scores};
use crate::nn::{Estimator, Layer, Likelihood, Sequential, Tape, TargetScaling, rows_at_once};
use crate::ops::{Convert, OutputNoise, Score};
use crate::{DType, Dataset, Result, Tensor, View, ViewMut};

/// The most examples that go through a network at a time.
pub(crate) const EVALUATION_BATCH: usize = 512;

/// A network that gives one output for each input.
pub(crate) trait MeanNetwork {
    fn ends(&self) -> Ends<'_>;

    /// The most rows that `run` takes.
    fn batch_size(&self) -> usize;

    /// `x` is preprocessed, and `y` is f32.
    fn run(&mut self, x: View<'_>, y: ViewMut<'_>) -> Result<()>;
}

/// Visits each batch's examples, and their outputs.
fn for_each_batch(
    network: &mut impl MeanNetwork,
    mut feed: Feed,
    mut visit: impl FnMut(Range<usize>, View<'_>) -> Result<()>,
) -> Result<()> {
    let ends = network.ends();
    let mut outputs = ends.device.zeros(DType::F32, [feed.batch_size(), ends.outputs])?;
    for examples in feed.batches() {
        let mut y = outputs.view_mut().rows(0..examples.len());
        network.run(feed.batch(examples.clone())?, y.reborrow())?;
        visit(examples, y.view())?;
    }
    Ok(())
}

/// The outputs on raw examples, row by row, in the outputs' own units.
pub(crate) fn outputs_on(network: &mut impl MeanNetwork, data: &Dataset) -> Result<Vec<f32>> {
    let feed = Feed::new(network.ends(), data, network.batch_size())?;
    let device = network.ends().device.clone();
    let mut outputs = Vec::new();
    for_each_batch(network, feed, |_, y| {
        outputs.extend(device.read(y)?);
        Ok(())
    })?;
    Ok(outputs)
}

/// The mean scores on raw examples.
pub(crate) fn evaluate(network: &mut impl MeanNetwork, data: &Dataset) -> Result<Scores> {
    let ends = network.ends();
    let feed = Feed::new(ends, data, network.batch_size())?;
    let mut scoreboard = Scoreboard::new(ends, data)?;
    scoreboard.set_order(&Vec::from_iter(0..data.examples() as u32))?;
    let device = ends.device.clone();
    let loss = ends.likelihood.loss();
    let log_variance = ends.likelihood.log_variance_on(&device)?;
    for_each_batch(network, feed, |examples, outputs| {
        let BatchScores { targets, scores } = scoreboard.batch(examples);
        let log_variance = log_variance.as_ref().map(Tensor::view);
        let noise = log_variance.map(|log_variance| OutputNoise { log_variance, shares: None });
        device.score(Score { loss, outputs, targets, scores, gradient: None, noise })
    })?;
    scoreboard.mean(0..data.examples())
}

/// A trainable model's pruned mean.
struct TrainedMean<'a> {
    model: &'a mut Sequential,
    /// With a learned noise as it is now.
    likelihood: Likelihood,
    tape: Tape,
    batch_size: usize,
}

impl<'a> TrainedMean<'a> {
    fn new(model: &'a mut Sequential, data: &Dataset) -> Result<Self> {
        let specs = model.layers().iter().map(Layer::spec);
        let batch_size = rows_at_once(specs, EVALUATION_BATCH).min(data.examples());
        let tape = Tape::new(model, Estimator::Lrt, batch_size)?;
        Ok(Self { likelihood: model.likelihood()?, model, tape, batch_size })
    }
}

impl MeanNetwork for TrainedMean<'_> {
    fn ends(&self) -> Ends<'_> {
        Ends { likelihood: &self.likelihood, ..self.model.ends() }
    }

    fn batch_size(&self) -> usize {
        self.batch_size
    }

    fn run(&mut self, x: View<'_>, y: ViewMut<'_>) -> Result<()> {
        self.tape.mean(self.model, x)?;
        self.model.device().convert(Convert { from: self.tape.outputs(), to: y })
    }
}

impl Sequential {
    /// Scores the pruned mean network on raw examples.
    pub fn evaluate(&mut self, data: &Dataset) -> Result<Scores> {
        evaluate(&mut TrainedMean::new(self, data)?, data)
    }

    /// The pruned mean network's outputs on raw examples, row by row: logits, or values in the
    /// targets' units. [`Model::predict`](crate::uncertainty::Model::predict) adds their uncertainty.
    pub fn predict(&mut self, data: &Dataset) -> Result<Vec<f32>> {
        let mut outputs = self.outputs_on(data)?;
        let scaling = self.preprocessing().and_then(|preprocessing| preprocessing.targets.as_ref());
        if let Some(TargetScaling { mean, deviation }) = scaling {
            for (output, mean) in outputs.iter_mut().zip(mean.iter().cycle()) {
                *output = (f64::from(*output) * deviation + mean) as f32;
            }
        }
        Ok(outputs)
    }

    pub(crate) fn outputs_on(&mut self, data: &Dataset) -> Result<Vec<f32>> {
        outputs_on(&mut TrainedMean::new(self, data)?, data)
    }
}
