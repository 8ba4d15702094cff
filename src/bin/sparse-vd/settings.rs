//! From `train`'s flags to a run's settings.

use std::fmt::Debug;
use std::path::PathBuf;

use clap::{Args, value_parser};
use sparse_vd::nn::{Regulariser, Snapshot};
use sparse_vd::optim::{RateSchedule, Sparsity};
use sparse_vd::tuning::{Open, Plan};
use sparse_vd::{Dataset, Device, Estimator, Method, Sequential, TrainConfig, Trainer};

use crate::network::Network;
use crate::outcome::{Outcome, misuse};
use crate::splits::{Parts, Splits};
use crate::values::{fraction, kl_weight, not_negative, pattern, positive, sparsity};

#[derive(Debug, Args)]
pub struct Train {
    #[command(flatten)]
    pub splits: Splits,
    #[command(flatten)]
    pub network: Network,
    /// Start from this trained model's weights, architecture and preprocessing
    #[arg(long, value_name = "FILE", conflicts_with = "resume")]
    pub init: Option<PathBuf>,
    /// How the noise is sampled [default: lrt]
    #[arg(long, ignore_case = true)]
    pub estimator: Option<Estimator>,
    /// Passes over the data; the schedules stretch to fit [default: 200; for a table, within
    /// 6,000 to 120,000 steps]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    pub epochs: Option<u64>,
    /// Examples per step [default: 100]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub batch_size: Option<u32>,
    /// Adam's learning rate at the first step [default: 0.002; for a long run of lenet-5, 0.0005]
    #[arg(long, value_parser = positive)]
    pub lr: Option<f64>,
    /// How the learning rate changes [default: linear]
    #[arg(long)]
    pub schedule: Option<RateSchedule>,
    /// End with this fraction of the weights pruned, such as 0.99
    #[arg(long, value_name = "FRACTION", value_parser = sparsity)]
    pub sparsity: Option<Sparsity>,
    /// End with two of each four weights pruned, as sparse tensor cores need
    #[arg(long, value_parser = pattern(), conflicts_with = "sparsity")]
    pub pattern: Option<Sparsity>,
    /// The KL's weight after its warm-up; more prunes harder [default: 1]
    #[arg(long, value_parser = kl_weight)]
    pub kl_weight: Option<f64>,
    /// The share of the run over which the KL's weight rises; less prunes harder [default: 0.4;
    /// with --sparsity, 0.1; for a long run of lenet-5, 0.075]
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    pub warm_up: Option<f64>,
    /// For the methods whose weights have no prior [default: 0]
    #[arg(long, value_parser = kl_weight)]
    pub weight_decay: Option<f64>,
    /// Take the defaults as they stand, and do not calibrate the model. Otherwise a table's network,
    /// epochs, rate and prior, where no flag sets them, are chosen on rows that trial runs leave out
    #[arg(long)]
    pub no_tune: bool,
    /// Keep dead units in the run, so that every step costs the same
    #[arg(long)]
    pub no_compact: bool,
    /// Fixes the initial weights, the noise and the order of the examples [default: 0]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Save the model here once the run succeeds, and checkpoints in FILE.checkpoint until then
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Continue a stopped run, given its checkpoint or its --out file
    #[arg(long, value_name = "FILE")]
    pub resume: Option<PathBuf>,
    /// The least time between checkpoints, which are made at the ends of epochs
    #[arg(long, value_name = "SECONDS", default_value_t = 2.0, value_parser = not_negative)]
    pub checkpoint_every: f64,
}

impl Train {
    fn config(&self, train: &Dataset) -> TrainConfig {
        let mut default = TrainConfig::default();
        default.batch_size = self.batch_size.map_or(default.batch_size, |size| size as usize);
        if train.columns().is_some() {
            default = default.for_examples(train.examples());
        }
        default.epochs = self.epochs.unwrap_or(default.epochs);
        let prunes = self.network.method.unwrap_or_default().meaning().prunes;
        if let Some(architecture) = self.network.model.as_ref().filter(|_| prunes) {
            default = default.for_architecture(architecture, train.examples());
        }
        if let Some(sparsity) = self.sparsity.or(self.pattern) {
            default = default.with_sparsity(sparsity);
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
        let prior_is_set = match method.meaning().regulariser() {
            Regulariser::WeightDecay => self.weight_decay.is_some(),
            Regulariser::DropoutRate => self.network.rate.is_some(),
            Regulariser::KlWeight => self.kl_weight.is_some() || self.network.prior_scale.is_some(),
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
        if let Some(model) = &mut trained {
            model.provenance.get_or_insert_with(|| parts.train.provenance());
        }
        let start = self.network.build(parts, trained, config.seed)?;
        let method = start.specs()[0].method;
        let model = Sequential::from_snapshot(device, &start)?;
        let is_table = parts.train.columns().is_some();
        // On images, Sparse VD's prior leaves it calibrated.
        if self.no_tune || !is_table && method.meaning().prunes {
            return Ok(Plan::as_given(model, config));
        }
        let open = if is_table && is_new { self.open(method) } else { Open::NONE };
        Ok(Plan::choose(model, &parts.train, config, open)?)
    }

    /// A resumed run keeps its settings. Its flags may repeat them, but not change them.
    pub fn check_resumed(&self, trainer: &Trainer<'_>, data: &Dataset) -> Outcome {
        let config = trainer.config();
        let model = trainer.snapshot()?;
        let specs = model.specs();
        let network = &self.network;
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
        same("sparsity", self.sparsity.map(Some), config.sparsity)?;
        same("pattern", self.pattern.map(Some), config.sparsity)?;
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
