//! A run's model and optimiser in host memory, at the size that the run started with.

use super::{Batches, Trainer};
use crate::nn::{Parameters, Sequential, Snapshot, Tape};
use crate::optim::Optimizer;
use crate::{Result, Tensor};

/// One of the optimiser's moments.
pub(super) struct Moment {
    pub layers: Vec<Parameters>,
    /// The likelihood's, if it learns its noise.
    pub noise: Option<Vec<f32>>,
}

pub(super) struct State {
    pub model: Snapshot,
    /// The first, and for Adam the second.
    pub moments: Vec<Moment>,
}

impl Trainer<'_> {
    /// The model as it stands, at the size that it started with.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let provenance = Some(self.provenance.clone());
        let model = Snapshot { provenance, ..self.model.snapshot()? };
        Ok(if let Some(compaction) = &self.compaction {
            compaction.expand_model(model)
        } else {
            model
        })
    }

    pub(super) fn state(&mut self) -> Result<State> {
        let mut moments = Vec::new();
        for which in 0..1 + usize::from(self.config.rule.is_adam()) {
            let read = |moment: Option<&mut Tensor>| {
                moment.map_or(Ok(Vec::new()), |moment| moment.to_vec())
            };
            let layers = self
                .optimizer
                .layers
                .iter_mut()
                .map(|all| all.as_mut().try_map(|own| read(own.get(which))));
            let layers = layers.collect::<Result<Vec<_>>>()?;
            moments.push(Moment {
                layers: if let Some(compaction) = &self.compaction {
                    compaction.expand(layers)
                } else {
                    layers
                },
                noise: self.optimizer.noise.as_mut().map(|own| read(own.get(which))).transpose()?,
            });
        }
        Ok(State { model: self.snapshot()?, moments })
    }

    /// Rebuilds the run from a state, with the units that its compaction keeps.
    pub(super) fn set_state(&mut self, State { mut model, mut moments }: State) -> Result<()> {
        let (device, config) = (self.model.device().clone(), &self.config);
        if let Some(compaction) = &self.compaction {
            model = compaction.shrink_model(model);
            moments.iter_mut().for_each(|moment| {
                moment.layers = compaction.shrink(std::mem::take(&mut moment.layers))
            });
        }
        let model = Sequential::from_snapshot(&device, &model)?;
        let mut optimizer =
            Optimizer::new(&model, config.rule)?.with_weight_decay(config.weight_decay)?;
        optimizer.steps = self.optimizer.steps;
        for (which, Moment { layers, noise }) in moments.into_iter().enumerate() {
            let pairs = optimizer
                .layers
                .iter_mut()
                .zip(layers)
                .flat_map(|(own, values)| own.as_mut().zip(values));
            for (own, values) in pairs.chain(optimizer.noise.as_mut().zip(noise)) {
                own.get(which).map_or(Ok(()), |moment| moment.write(&values))?;
            }
        }
        let features = self
            .compaction
            .as_ref()
            .map(|compaction| compaction.features())
            .filter(|kept| kept.len() < self.batches.data.inputs());
        self.batches =
            Batches::new(model.ends(), self.batches.data, features.as_deref(), config.batch_size)?;
        self.tape = Tape::new(
            &model,
            config.estimator,
            config.batch_size.min(self.batches.data.examples()),
        )?;
        (self.model, self.optimizer, self.seen) = (model, optimizer, None);
        Ok(())
    }
}
