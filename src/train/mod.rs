//! The training loop.

mod batches;
mod checkpoint;
mod compaction;
mod feed;
mod state;

use serde::{Deserialize, Serialize};

pub use batches::Scores;
pub(crate) use batches::{Batches, Ends, encode};
pub use checkpoint::Checkpoint;
pub(crate) use feed::Feed;

use compaction::Compaction;

use crate::data::{Dataset, shuffle};
use crate::error::require;
use crate::nn::{
    Architecture, Draw, Estimator, Likelihood, Preprocessing, Provenance, Sequential, Summary, Tape,
};
use crate::optim::{MAX_KL_WEIGHT, Optimizer, RateSchedule, Rates, WarmUp};
use crate::{Error, Purpose, Result, Rule};

/// The settings of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainConfig {
    /// Passes over the data; 200 by default. The schedules stretch to fit.
    pub epochs: u64,
    /// Examples per step; 100 by default. An epoch's last batch may be shorter.
    pub batch_size: usize,
    /// The learning rate at the first step; 0.002 by default.
    pub learning_rate: f64,
    /// How the rate changes from there.
    pub schedule: RateSchedule,
    /// The local reparameterisation trick by default.
    pub estimator: Estimator,
    /// Adam by default.
    pub rule: Rule,
    /// β after the warm-up. The default, 1, makes the loss the negative evidence lower bound.
    pub kl_weight: f64,
    /// How β gets there.
    pub warm_up: WarmUp,
    /// For layers whose weights have no prior; 0 by default.
    pub weight_decay: f64,
    /// Whether Sparse VD's dead units leave the run, which makes it faster. On by default. The
    /// trained model has its original shape either way.
    pub compact: bool,
    /// Fixes the noise and the order of the examples.
    pub seed: u64,
    /// Whether [`Trainer::fit`] chooses a learned noise on unseen rows, as it does by default.
    pub calibrate: bool,
    /// Whether the run goes on once a layer is pruned to nothing, and then predicts a constant. By
    /// default that is [`Error::Collapsed`].
    pub may_collapse: bool,
}

impl Default for TrainConfig {
    fn default() -> Self {
        Self {
            epochs: 200,
            batch_size: 100,
            learning_rate: 2e-3,
            schedule: RateSchedule::default(),
            estimator: Estimator::default(),
            rule: Rule::ADAM,
            kl_weight: 1.0,
            warm_up: WarmUp::default(),
            weight_decay: 0.0,
            compact: true,
            seed: 0,
            calibrate: true,
            may_collapse: false,
        }
    }
}

impl TrainConfig {
    /// Sets the epochs to suit a table of any size: 200, or as many as make the run at least 6,000
    /// and at most 120,000 steps long.
    pub fn for_examples(self, examples: usize) -> Self {
        let steps = examples.div_ceil(self.batch_size.max(1)).max(1) as u64;
        Self { epochs: 200.clamp(6000u64.div_ceil(steps), 120_000u64.div_ceil(steps)), ..self }
    }

    /// Gives Sparse VD's LeNet-5 a learning rate of 0.0005 and a warm-up of 7.5%, in a run of at least
    /// 100,000 steps. That was validated only there, so other runs and networks stay as they are.
    pub fn for_architecture(mut self, architecture: &Architecture, examples: usize) -> Self {
        let steps = (examples.div_ceil(self.batch_size.max(1)) as u64).saturating_mul(self.epochs);
        if *architecture == Architecture::lenet_5() && steps >= 100_000 {
            (self.learning_rate, self.warm_up.ramp.fraction) = (5e-4, 0.075);
        }
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { learning_rate, kl_weight, .. } = *self;
        require!(
            self.epochs > 0 && self.batch_size > 0,
            "the epochs and the batch size must be at least 1"
        );
        require!(
            learning_rate.is_finite() && learning_rate > 0.0,
            "the learning rate must be positive, not {learning_rate}"
        );
        require!(
            (0.0..=MAX_KL_WEIGHT).contains(&kl_weight),
            "the KL weight must be 0 to {MAX_KL_WEIGHT}, not {kl_weight}"
        );
        self.warm_up.check()
    }
}

/// How a run stands.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// The steps taken.
    pub step: u64,
    /// The epoch of the latest step, counted from 1.
    pub epoch: u64,
    /// The noisy network's scores on that epoch's batches.
    pub scores: Scores,
    /// The model's KL divergence and sparsity.
    pub summary: Summary,
}

/// Fits a model to a data set, which it keeps on the model's device.
///
/// The loss is the batch's mean negative log-likelihood plus β·KL/N, for N training examples.
/// On a GPU each step is one CUDA graph, and the host waits for it only between epochs.
#[derive(Debug)]
pub struct Trainer<'a> {
    pub(crate) model: Sequential,
    optimizer: Optimizer,
    config: TrainConfig,
    batches: Batches<'a>,
    tape: Tape,
    compaction: Option<Compaction>,
    provenance: Provenance,
    /// The positions of the current epoch that have been trained on; `None` before its shuffle.
    seen: Option<std::ops::Range<usize>>,
}

impl Sequential {
    /// Gives it the likelihood and the preprocessing that [`Trainer::new`] describes.
    pub(crate) fn suit(&mut self, data: &Dataset) -> Result<()> {
        let fits = self.outputs() == data.outputs();
        if self.likelihood == Likelihood::Categorical && fits {
            self.set_likelihood(data.likelihood())?;
        }
        if self.preprocessing().is_none() && self.inputs() == data.inputs() {
            let targets = data.target_scaling().filter(|_| fits && self.learns_noise());
            self.set_preprocessing(Preprocessing { targets, ..data.preprocessing() })?;
        }
        Ok(())
    }
}

impl<'a> Trainer<'a> {
    /// Starts a run. A categorical model of target values gets [`Dataset::likelihood`]. One that has
    /// no preprocessing gets [`Dataset::preprocessing`], and standardised targets if it learns its
    /// noise.
    pub fn new(mut model: Sequential, data: &'a Dataset, config: TrainConfig) -> Result<Self> {
        config.check()?;
        model.suit(data)?;
        let batches = Batches::new(model.ends(), data, None, config.batch_size)?;
        let tape = Tape::new(&model, config.estimator, config.batch_size.min(data.examples()))?;
        let optimizer =
            Optimizer::new(&model, config.rule)?.with_weight_decay(config.weight_decay)?;
        let specs = model.layers().iter().map(|layer| *layer.spec()).collect();
        let compaction =
            Compaction::new(specs, model.preprocessing().cloned()).filter(|_| config.compact);
        let provenance = data.provenance();
        let trainer =
            Self { model, optimizer, config, batches, tape, compaction, provenance, seen: None };
        // The step is a 32-bit word of the noise counter.
        require!(
            trainer.total_steps() <= 1 << 32,
            "a run can take at most 2^32 steps; use fewer epochs"
        );
        Ok(trainer)
    }

    /// Takes the remaining steps, with no report for most of the epochs that are too short to bear one.
    pub(crate) fn run_to_the_end(&mut self) -> Result<()> {
        let has_long_epochs = self.steps_per_epoch() > 10;
        while !self.is_finished() {
            if self.advance()?
                && (has_long_epochs || self.is_finished() || self.is_due_for_review())
            {
                self.end_epoch()?;
            }
        }
        Ok(())
    }

    /// Takes one step. The last of an epoch returns that epoch's [`report`](Self::report).
    pub fn step(&mut self) -> Result<Option<Report>> {
        self.advance()?.then(|| self.end_epoch()).transpose()
    }

    /// Takes one step, and returns whether it has ended an epoch.
    fn advance(&mut self) -> Result<bool> {
        require!(!self.is_finished(), "the run has taken all of its steps");
        let (step, steps, examples) =
            (self.steps(), self.total_steps(), self.batches.data.examples());
        let TrainConfig { batch_size, seed, .. } = self.config;
        let start = (step % self.steps_per_epoch()) as usize * batch_size;
        let end = start.saturating_add(batch_size).min(examples);
        let first_seen = match &self.seen {
            Some(seen) if start > 0 => seen.start,
            _ => {
                let mut order = vec![0; examples];
                shuffle(&mut order, Purpose::Shuffle.key(seed, step / self.steps_per_epoch()));
                self.batches.set_order(&order)?;
                start
            }
        };
        let draw = Draw { seed, index: step as u32, row_offset: 0 };

        let beta = self.config.kl_weight * self.config.warm_up.beta(step, steps);
        let rates = Rates {
            learning_rate: self.config.learning_rate * self.config.schedule.factor(step, steps),
            kl_weight: beta / examples as f64,
        };
        self.model.device().clone().graph(|| {
            let x = self.batches.run(&mut self.model, &mut self.tape, start..end, Some(draw))?;
            self.optimizer.backward_and_step(&mut self.model, &mut self.tape, x, None, rates)
        })?;
        self.seen = Some(first_seen..end);
        Ok(end == examples)
    }

    fn end_epoch(&mut self) -> Result<Report> {
        let report = self.report()?;
        self.compact().map(|()| report)
    }

    fn is_due_for_review(&self) -> bool {
        let epoch = self.steps() / self.steps_per_epoch();
        epoch.is_multiple_of(compaction::INTERVAL.div_ceil(self.steps_per_epoch()))
    }

    /// At the end of an epoch, lets the units that have stayed dead go.
    fn compact(&mut self) -> Result<()> {
        let due = self.is_due_for_review() && !self.is_finished();
        let Some(compaction) = self.compaction.as_mut().filter(|_| due) else { return Ok(()) };
        let Some(next) = compaction.review(&self.model.snapshot()?) else { return Ok(()) };
        let state = self.state()?;
        state.model.check().map_err(|_| Error::Diverged { step: self.steps() })?;
        self.compaction.iter_mut().for_each(|compaction| compaction.progress.kept = next.clone());
        self.set_state(state)
    }

    /// Waits for the device, and measures the run. It fails with [`Error::Diverged`] or
    /// [`Error::Collapsed`] if there is no point in going on.
    pub fn report(&self) -> Result<Report> {
        let (step, mut summary) = (self.steps(), self.model.summary()?);
        for (layer, spec) in
            summary.layers.iter_mut().zip(self.compaction.iter().flat_map(|own| &own.specs))
        {
            layer.weights = spec.weights().iter().product::<usize>() as u64;
        }
        let scores = self.batches.scores(self.seen.clone().unwrap_or_default())?;
        if !(scores.nll + summary.kl()).is_finite() {
            return Err(Error::Diverged { step });
        }
        if let Some(layer) = summary.layers.iter().position(|layer| layer.kept == 0)
            && !self.config.may_collapse
        {
            return Err(Error::Collapsed { layer, step });
        }
        Ok(Report { step, epoch: step.div_ceil(self.steps_per_epoch()), scores, summary })
    }

    /// The steps taken so far.
    pub fn steps(&self) -> u64 {
        self.optimizer.steps()
    }

    /// The steps in an epoch.
    pub fn steps_per_epoch(&self) -> u64 {
        self.batches.data.examples().div_ceil(self.config.batch_size) as u64
    }

    /// The steps in the whole run.
    pub fn total_steps(&self) -> u64 {
        self.steps_per_epoch().saturating_mul(self.config.epochs)
    }

    /// Whether every step has been taken.
    pub fn is_finished(&self) -> bool {
        self.steps() >= self.total_steps()
    }

    pub(crate) fn data(&self) -> &'a Dataset {
        self.batches.data
    }

    /// The run's settings.
    pub fn config(&self) -> &TrainConfig {
        &self.config
    }

    /// A copy of the model as it stands, at the size that it started with.
    pub fn model(&self) -> Result<Sequential> {
        Sequential::from_snapshot(self.model.device(), &self.snapshot()?)
    }

    /// The units or channels that are still in the run, from the input to the output.
    pub fn live_units(&self) -> Vec<usize> {
        let specs = self.model.layers().iter().map(|layer| layer.spec());
        specs
            .clone()
            .take(1)
            .map(|first| first.input()[0])
            .chain(specs.map(|spec| spec.output()[0]))
            .collect()
    }

    /// Scores the model as it stands on other data. The run is not affected.
    pub fn evaluate(&mut self, data: &Dataset) -> Result<Scores> {
        if self.model.inputs() == self.batches.data.inputs() {
            self.model.evaluate(data)
        } else {
            self.model()?.evaluate(data)
        }
    }
}
