//! A run's model and optimiser in host memory, at the size that the run started with.

use super::{Batches, Trainer};
use crate::Result;
use crate::nn::{Moment, OptimizerState, Parameters, Sequential, Snapshot, Tape};
use crate::optim::Optimizer;

/// One of the optimiser's moments, for every tensor.
pub(super) struct MomentValues {
    pub moment: Moment,
    pub layers: Vec<Parameters>,
    /// The likelihood's, if it learns its noise.
    pub noise: Option<Vec<f32>>,
}

pub(super) struct State {
    pub model: Snapshot,
    pub moments: Vec<MomentValues>,
}

impl Trainer<'_> {
    /// The model as it stands, at the size that it started with.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let provenance = Some(self.provenance.clone());
        let model = Snapshot { provenance, ..self.model.snapshot()? };
        Ok(match &self.compaction {
            Some(compaction) => compaction.expand_model(model),
            None => model,
        })
    }

    pub(super) fn state(&mut self) -> Result<State> {
        let mut moments = Vec::new();
        for &moment in Moment::of(self.config.rule) {
            let read = |state: &mut OptimizerState| state.moment(moment).to_vec();
            let layers = self.optimizer.layers.iter_mut().map(|layer| layer.as_mut().try_map(read));
            let mut layers = layers.collect::<Result<Vec<_>>>()?;
            if let Some(compaction) = &self.compaction {
                layers = compaction.expand(layers);
            }
            let noise = self.optimizer.noise.as_mut().map(read).transpose()?;
            moments.push(MomentValues { moment, layers, noise });
        }
        Ok(State { model: self.snapshot()?, moments })
    }

    /// Rebuilds the run from a state, with the units that its compaction keeps.
    pub(super) fn set_state(&mut self, State { mut model, mut moments }: State) -> Result<()> {
        let config = &self.config;
        let data = self.batches.data;
        let mut features = None;
        if let Some(compaction) = &self.compaction {
            model = compaction.shrink_model(model);
            for values in &mut moments {
                values.layers = compaction.shrink(std::mem::take(&mut values.layers));
            }
            features = Some(compaction.features()).filter(|kept| kept.len() < data.inputs());
        }
        let model = Sequential::from_snapshot(self.model.device(), &model)?;

        let mut optimizer =
            Optimizer::new(&model, config.rule)?.with_weight_decay(config.weight_decay)?;
        optimizer.steps = self.optimizer.steps;
        for MomentValues { moment, layers, noise } in moments {
            let layers = optimizer.layers.iter_mut().zip(layers);
            let tensors = layers.flat_map(|(states, values)| states.as_mut().zip(values));
            for (state, values) in tensors.chain(optimizer.noise.as_mut().zip(noise)) {
                state.moment(moment).write(&values)?;
            }
        }

        self.batches = Batches::new(model.ends(), data, features.as_deref(), config.batch_size)?;
        self.tape = Tape::new(&model, config.estimator, config.batch_size.min(data.examples()))?;
        self.model = model;
        self.optimizer = optimizer;
        self.seen = None;
        Ok(())
    }
}
