//! The training loop.

mod batches;
mod checkpoint;
mod compaction;
mod config;
mod ends;
pub(crate) mod evaluation;
mod feed;
mod scoreboard;
mod state;
mod steering;

pub(crate) use batches::Batches;
pub use checkpoint::Checkpoint;
pub use config::TrainConfig;
pub(crate) use ends::Ends;
pub(crate) use feed::Feed;
pub use scoreboard::Scores;
pub(crate) use scoreboard::encode;

use compaction::Compaction;

use crate::data::{Dataset, shuffle};
use crate::error::require;
use crate::nn::{Draw, Likelihood, Preprocessing, Provenance, Sequential, Summary, Tape};
use crate::optim::{Optimizer, Rates, Sparsity};
use crate::{Error, Purpose, Result};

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
/// On a GPU each step is one CUDA graph, and the host waits for it only between epochs, and
/// to set the threshold for a chosen sparsity.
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
        // Taking inputs out would break a pattern's groups apart.
        let compacts = config.compact && config.sparsity != Some(Sparsity::TwoOfFour);
        let compaction =
            Compaction::new(specs, model.preprocessing().cloned()).filter(|_| compacts);
        let provenance = data.provenance();
        let trainer =
            Self { model, optimizer, config, batches, tape, compaction, provenance, seen: None };
        // The step is a 32-bit word of the noise counter.
        require!(
            trainer.total_steps() <= 1 << 32,
            "a run can take at most 2^32 steps; use fewer epochs"
        );
        trainer.check_sparsity()?;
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
        let step = self.steps();
        if step == 0 {
            self.check_zeros()?;
            self.steer()?;
        }
        let steps = self.total_steps();
        let examples = self.batches.data.examples();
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

        let beta = self.config.kl_weight * self.config.warm_up.beta(step, steps) * self.kl_factor();
        let rates = Rates {
            learning_rate: self.config.learning_rate * self.config.schedule.factor(step, steps),
            kl_weight: beta / examples as f64,
        };
        self.model.device().clone().graph(|| {
            let x = self.batches.run(&mut self.model, &mut self.tape, start..end, Some(draw))?;
            self.optimizer.backward_and_step(&mut self.model, &mut self.tape, x, None, rates)
        })?;
        self.steer()?;
        self.seen = Some(first_seen..end);
        Ok(end == examples)
    }

    fn end_epoch(&mut self) -> Result<Report> {
        let report = self.report()?;
        self.compact()?;
        Ok(report)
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
        if let Some(compaction) = &mut self.compaction {
            compaction.progress.kept = next;
        }
        self.set_state(state)
    }

    /// Waits for the device, and measures the run. It fails with [`Error::Diverged`] or
    /// [`Error::Collapsed`] if there is no point in going on.
    pub fn report(&self) -> Result<Report> {
        let step = self.steps();
        let mut summary = self.model.summary()?;
        for (layer, spec) in summary
            .layers
            .iter_mut()
            .zip(self.compaction.iter().flat_map(|compaction| &compaction.specs))
        {
            layer.weights = spec.weight_count() as u64;
        }
        let scores = self.batches.scoreboard.mean(self.seen.clone().unwrap_or_default())?;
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
        let layers = self.model.layers();
        let outputs = layers.iter().map(|layer| layer.spec().out_channels());
        std::iter::once(layers[0].spec().in_channels()).chain(outputs).collect()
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
