//! A pruned model on a device.

use super::{Program, Pruned};
use crate::error::require;
use crate::tensor::ALIGNMENT;
use crate::train::evaluation::{EVALUATION_BATCH, MeanNetwork, evaluate};
use crate::train::{Ends, Scores};
use crate::{DType, Dataset, Device, Precision, Result, Tensor, View, ViewMut};

/// A batch goes through in parts that need no more scratch space than this, or else one example.
const SCRATCH_BYTES: usize = 1 << 26;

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
        let device = device.with_precision(Precision::F32)?;
        let (program, packed) = model.compile();
        let packed = device.tensor(&packed, [packed.len() / ALIGNMENT, ALIGNMENT])?;
        let scratch = device.zeros(DType::U8, [0, ALIGNMENT])?;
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
        let batch = x.shape()[0];
        let size = self.program.scratch_size(x.layout().location);
        require!(y.shape()[0] == batch, "`y` needs a row for each of the {batch} examples");
        if size.per_example == 0 {
            return self.program.run(&self.device, self.packed.view(), None, x, y);
        }
        let rows = (SCRATCH_BYTES / ALIGNMENT / size.per_example).min(batch).max(1);
        if self.scratch.shape()[0] < size.shape(rows)[0] {
            self.scratch = self.device.zeros(DType::U8, size.shape(rows))?;
        }
        (0..batch).step_by(rows).try_for_each(|start| {
            let x = x.rows(start..start + rows);
            let y = y.reborrow().rows(start..start + rows);
            self.program.run(&self.device, self.packed.view(), Some(self.scratch.view_mut()), x, y)
        })
    }

    /// Scores it on raw examples.
    pub fn evaluate(&mut self, data: &Dataset) -> Result<Scores> {
        evaluate(self, data)
    }
}

impl MeanNetwork for Compact {
    fn ends(&self) -> Ends<'_> {
        Ends {
            device: &self.device,
            inputs: self.model.features(),
            outputs: self.model.outputs(),
            preprocessing: self.model.preprocessing(),
            likelihood: self.model.likelihood(),
        }
    }

    fn batch_size(&self) -> usize {
        EVALUATION_BATCH
    }

    fn run(&mut self, x: View<'_>, y: ViewMut<'_>) -> Result<()> {
        self.forward(x, y)
    }
}
