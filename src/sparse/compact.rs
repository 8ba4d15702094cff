//! A pruned model on a device.

use super::{Program, Pruned};
use crate::error::require;
use crate::ops::{OutputNoise, Score};
use crate::tensor::ALIGNMENT;
use crate::train::{Batches, Ends, Feed, Scores};
use crate::{DType, Dataset, Device, Likelihood, Precision, Result, Tensor, View, ViewMut};

/// A batch goes through in parts that need no more scratch space than this, or else one example.
const SCRATCH_BYTES: usize = 1 << 26;

/// The rows of a data set that are preprocessed at a time.
const BATCH: usize = 512;

/// Runs a [`Pruned`] model on a device, in f32.
#[derive(Debug)]
pub struct Compact {
    device: Device,
    model: Pruned,
    program: Program,
    packed: Tensor,
    /// It grows to fit the largest batch so far.
    scratch: Tensor,
}

impl Compact {
    /// Puts a pruned model on a device.
    pub fn new(device: &Device, model: Pruned) -> Result<Self> {
        let (device, (program, packed)) = (device.with_precision(Precision::F32)?, model.compile());
        let (packed, scratch) = (
            device.tensor(&packed, [packed.len() / ALIGNMENT, ALIGNMENT])?,
            device.zeros(DType::U8, [0, ALIGNMENT])?,
        );
        Ok(Self { device, model, program, packed, scratch })
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The model.
    pub fn model(&self) -> &Pruned {
        &self.model
    }

    /// `y` receives the outputs of `x`. Both are f32, with one example a row, and `x` has all of the
    /// original features, preprocessed.
    pub fn forward(&mut self, x: View<'_>, mut y: ViewMut<'_>) -> Result<()> {
        let (batch, size) = (x.shape()[0], self.program.scratch_size(x.layout().location));
        require!(y.shape()[0] == batch, "`y` needs a row for each of the {batch} examples");
        if size.per_example == 0 {
            return self.program.run(&self.device, self.packed.view(), None, x, y);
        }
        let rows = (SCRATCH_BYTES / ALIGNMENT / size.per_example).min(batch).max(1);
        if self.scratch.shape()[0] < size.shape(rows)[0] {
            self.scratch = self.device.zeros(DType::U8, size.shape(rows))?;
        }
        (0..batch).step_by(rows).try_for_each(|start| {
            let (x, y) = (x.rows(start..start + rows), y.reborrow().rows(start..start + rows));
            self.program.run(&self.device, self.packed.view(), Some(self.scratch.view_mut()), x, y)
        })
    }

    pub(crate) fn ends(&self) -> Ends<'_> {
        let model = &self.model;
        Ends {
            device: &self.device,
            widths: [model.features, model.outputs()],
            preprocessing: model.preprocessing(),
            likelihood: &model.likelihood,
        }
    }

    pub(crate) fn outputs_on(&mut self, data: &Dataset) -> Result<Vec<f32>> {
        let mut feed = Feed::new(
            &self.device,
            self.model.features,
            self.model.preprocessing(),
            data,
            None,
            BATCH,
        )?;
        let (mut y, mut outputs) =
            (self.device.zeros(DType::F32, [BATCH, self.model.outputs()])?, Vec::new());
        for start in (0..data.examples()).step_by(BATCH) {
            let x = feed.batch(start..start + BATCH)?;
            self.forward(x, y.view_mut().rows(0..x.shape()[0]))?;
            outputs.extend(y.rows_to_vec::<f32>(x.shape()[0])?);
        }
        Ok(outputs)
    }

    /// Scores it on raw examples.
    pub fn evaluate(&mut self, data: &Dataset) -> Result<Scores> {
        let (mut batches, outputs) =
            (Batches::in_order(self.ends(), data, BATCH)?, self.model.outputs());
        let mut y = self.device.zeros(DType::F32, [BATCH, outputs])?;
        let noise = if let Likelihood::Gaussian { log_variance, .. } = &self.model.likelihood {
            Some(self.device.tensor(log_variance, [1, outputs])?)
        } else {
            None
        };
        for start in (0..data.examples()).step_by(BATCH) {
            let (x, targets, scores) = batches.batch(start..start + BATCH)?;
            let mut y = y.view_mut().rows(0..x.shape()[0]);
            self.forward(x, y.reborrow())?;
            let noise =
                noise.as_ref().map(|own| OutputNoise { log_variance: own.view(), shares: None });
            self.device.score(Score {
                loss: self.model.likelihood.loss(),
                outputs: y.view(),
                targets,
                scores,
                gradient: None,
                noise,
            })?;
        }
        batches.scores(0..data.examples())
    }
}
