//! Saving a run, and taking it up again.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::compaction::Progress;
use super::state::{MomentValues, State};
use super::{TrainConfig, Trainer};
use crate::io::ModelFile;
use crate::nn::Moment;
use crate::{Dataset, Device, Error, Precision, Result, Sequential};

#[derive(Debug, Serialize, Deserialize)]
struct Run {
    config: TrainConfig,
    step: u64,
    precision: Precision,
    data_checksum: u32,
    notes: serde_json::Value,
    compaction: Option<Progress>,
}

/// The name in a checkpoint of a tensor's moment.
fn moment_name(tensor: &str, moment: Moment) -> String {
    match moment {
        Moment::First => format!("optimizer.{tensor}.first_moment"),
        Moment::Second => format!("optimizer.{tensor}.second_moment"),
    }
}

/// A model file that also holds a run's settings, position and optimiser state.
#[derive(Debug)]
pub struct Checkpoint {
    file: ModelFile,
    run: Run,
}

impl Checkpoint {
    /// Reads what [`Trainer::save_checkpoint`] wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let file = ModelFile::read(path.as_ref())?;
        let finished = || file.problem("this is a finished model, not a checkpoint");
        let run = Run::deserialize(file.metadata.training.as_ref().ok_or_else(finished)?);
        Ok(Self { run: run.map_err(|error| file.problem(error))?, file })
    }

    /// The run's settings.
    pub fn config(&self) -> &TrainConfig {
        &self.run.config
    }

    /// The precision that the run used.
    pub fn precision(&self) -> Precision {
        self.run.precision
    }

    /// What its model does to raw examples.
    pub fn preprocessing(&self) -> Option<&crate::nn::Preprocessing> {
        self.file.metadata.preprocessing.as_ref()
    }

    /// What the caller stored with it.
    pub fn notes(&self) -> &serde_json::Value {
        &self.run.notes
    }

    /// Continues the run on its own data. On the same kind of device, at the same precision, it
    /// gives the bits of a run that was never stopped.
    pub fn resume<'a>(mut self, device: &Device, data: &'a Dataset) -> Result<Trainer<'a>> {
        if data.checksum() != self.run.data_checksum {
            return Err(self.file.problem("this run was started on other data"));
        }
        let model = self.file.take_model()?;
        let mut trainer =
            Trainer::new(Sequential::from_snapshot(device, &model)?, data, self.run.config)?;
        if self.run.step > trainer.total_steps() {
            return Err(self.file.problem("its step lies past the end of its run"));
        }
        trainer.optimizer.steps = self.run.step;
        trainer.compaction = trainer.compaction.filter(|_| self.run.compaction.is_some());
        if let Some((compaction, progress)) = trainer.compaction.as_mut().zip(self.run.compaction) {
            if !(progress.kept.fits(&compaction.specs) && progress.alive.fits(&compaction.specs)) {
                return Err(self.file.problem("its live units do not fit its model"));
            }
            compaction.progress = progress;
        }
        let mut moments = Vec::new();
        for &moment in Moment::of(trainer.config.rule) {
            let mut take = |name: String, shape: [usize; 2]| {
                self.file.take(&moment_name(&name, moment), &shape)
            };
            let layers = model.layers.iter().enumerate().map(|(index, (spec, _))| {
                spec.names()
                    .zip(spec.shapes())
                    .try_map(|(name, shape)| take(format!("{index}.{name}"), shape))
            });
            let layers = layers.collect::<Result<_>>()?;
            let noise = trainer
                .model
                .learns_noise()
                .then(|| take("likelihood".into(), [1, trainer.model.outputs()]));
            moments.push(MomentValues { moment, layers, noise: noise.transpose()? });
        }
        trainer.set_state(State { model, moments })?;
        Ok(trainer)
    }
}

impl Trainer<'_> {
    /// Atomically saves the run as it stands, with any `notes` of the caller's. A run that has
    /// diverged or collapsed is not saved.
    pub fn save_checkpoint(
        &mut self,
        path: impl AsRef<Path>,
        notes: serde_json::Value,
    ) -> Result<()> {
        let run = Run {
            config: self.config.clone(),
            step: self.report()?.step,
            precision: self.model.device().precision(),
            data_checksum: self.provenance.checksum,
            notes,
            compaction: self.compaction.as_ref().map(|compaction| compaction.progress.clone()),
        };
        let State { model, moments } = self.state()?;
        let specs = model.specs();
        let mut file = ModelFile::of(model, path.as_ref())?;
        file.metadata.training =
            Some(serde_json::to_value(run).map_err(|error| Error::file(path.as_ref(), error))?);
        for MomentValues { moment, layers, noise } in moments {
            for (index, (spec, layer)) in specs.iter().zip(layers).enumerate() {
                for ((name, shape), values) in spec.names().zip(spec.shapes()).zip(layer) {
                    file.insert(moment_name(&format!("{index}.{name}"), moment), &shape, values);
                }
            }
            if let Some(values) = noise {
                file.insert(moment_name("likelihood", moment), &[1, values.len()], values);
            }
        }
        file.write()
    }
}
