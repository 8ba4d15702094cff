//! From `train`'s flags to a run's settings.

use std::fmt::Debug;

use sparse_vd::nn::Snapshot;
use sparse_vd::tuning::{Open, Plan};
use sparse_vd::{Dataset, Device, Method, Sequential, TrainConfig, Trainer};

use crate::Outcome;
use crate::args::{MethodName, Train};
use crate::network::misuse;
use crate::splits::Parts;

impl Train {
    fn config(&self, train: &Dataset) -> TrainConfig {
        let mut default = TrainConfig::default();
        default.batch_size = self.batch_size.map_or(default.batch_size, |size| size as usize);
        if train.columns().is_some() {
            default = default.for_examples(train.examples());
        }
        default.epochs = self.epochs.unwrap_or(default.epochs);
        let sparse_vd = self.network.method.is_none_or(|method| method == MethodName::SparseVd);
        if let Some(architecture) = self.network.model.as_ref().filter(|_| sparse_vd) {
            default = default.for_architecture(architecture, train.examples());
        }
        default.warm_up.ramp.fraction = self.warm_up.unwrap_or(default.warm_up.ramp.fraction);
        TrainConfig {
            learning_rate: self.lr.unwrap_or(default.learning_rate),
            schedule: self.schedule.unwrap_or(default.schedule),
            estimator: self.estimator.unwrap_or(default.estimator),
            kl_weight: self.kl_weight.unwrap_or(default.kl_weight),
            weight_decay: self.weight_decay.unwrap_or(default.weight_decay),
            compact: !self.no_compact,
            seed: self.seed.unwrap_or(default.seed),
            ..default
        }
    }

    /// What the flags leave to a search on a table.
    fn open(&self, method: Method) -> Open {
        let prior_is_set = match method {
            Method::Dense => self.weight_decay.is_some(),
            Method::BinaryDropout { .. } | Method::GaussianDropout { .. } => {
                self.network.rate.is_some()
            }
            _ => self.kl_weight.is_some() || self.network.prior_scale.is_some(),
        };
        Open {
            network: self.network.model.is_none(),
            length: self.epochs.is_none(),
            learning_rate: self.lr.is_none(),
            prior: !prior_is_set,
        }
    }

    /// A new run, from a trained model or from nothing.
    pub fn plan(
        &self,
        device: &Device,
        mut trained: Option<Snapshot>,
        parts: &Parts,
    ) -> Outcome<Plan> {
        let config = self.config(&parts.train);
        let is_new = trained.is_none();
        // A model that does not say what it has seen may have seen these rows.
        trained
            .iter_mut()
            .for_each(|model| _ = model.provenance.get_or_insert_with(|| parts.train.provenance()));
        let start = self.network.build([&parts.train, &parts.test], trained, config.seed)?;
        let method = start.layers[0].0.method;
        let model = Sequential::from_snapshot(device, &start)?;
        let is_table = parts.train.columns().is_some();
        // On images, Sparse VD's prior leaves it calibrated.
        if self.no_tune || !is_table && method == Method::SparseVd {
            return Ok(Plan::as_given(model, config));
        }
        let open = if is_table && is_new { self.open(method) } else { Open::NONE };
        Ok(Plan::choose(model, &parts.train, config, open)?)
    }

    /// A resumed run keeps its settings. Its flags may repeat them, but not change them.
    pub fn check_resumed(&self, trainer: &Trainer<'_>, data: &Dataset) -> Outcome {
        let (config, model) = (trainer.config(), trainer.snapshot()?);
        let (specs, network) = (model.specs(), &self.network);
        let outputs = specs[specs.len() - 1].outputs();
        if network.specs(data.image(), outputs, Some(&specs))? != specs
            || network.likelihood(&model, outputs)? != model.likelihood
        {
            return Err(misuse("--model, --method and their settings cannot change in a resumed run; to train on with others, use --init").into());
        }
        same("estimator", self.estimator, config.estimator)?;
        same("epochs", self.epochs, config.epochs)?;
        same("batch-size", self.batch_size.map(|size| size as usize), config.batch_size)?;
        same("lr", self.lr, config.learning_rate)?;
        same("schedule", self.schedule, config.schedule)?;
        same("kl-weight", self.kl_weight, config.kl_weight)?;
        same("warm-up", self.warm_up, config.warm_up.ramp.fraction)?;
        same("seed", self.seed, config.seed)?;
        same("weight-decay", self.weight_decay, config.weight_decay)?;
        Ok(same("no-compact", self.no_compact.then_some(true), !config.compact)?)
    }
}

pub fn same<T: PartialEq + Debug>(
    flag: &str,
    given: Option<T>,
    kept: T,
) -> Result<(), clap::Error> {
    if given.is_none_or(|given| given == kept) {
        return Ok(());
    }
    Err(misuse(&format!("--{flag} cannot change in a resumed run, where it is {kept:?}")))
}
