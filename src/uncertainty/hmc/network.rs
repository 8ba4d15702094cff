//! A plain network whose weights are set from a vector.

use crate::nn::Snapshot;
use crate::{Device, Estimator, Precision, Result, Sequential, Tape};

/// The examples that go through the network at a time.
pub(super) const BATCH: usize = 1024;

pub(super) struct Movable {
    host: Snapshot,
    pub model: Sequential,
    pub tape: Tape,
}

impl Movable {
    pub(super) fn new(device: &Device, point: &Snapshot, examples: usize) -> Result<Self> {
        let model = Sequential::from_snapshot(&device.with_precision(Precision::F32)?, point)?;
        let tape = Tape::new(&model, Estimator::Lrt, examples.min(BATCH))?;
        Ok(Self { host: point.clone(), model, tape })
    }

    /// The values are in the order of [`Snapshot::flat`].
    pub(super) fn set(&mut self, values: impl IntoIterator<Item = f32>) -> Result<()> {
        self.host.set_flat(values);
        for (layer, (_, parameters)) in self.model.layers.iter_mut().zip(&self.host.layers) {
            layer.write(parameters)?;
        }
        Ok(())
    }
}
