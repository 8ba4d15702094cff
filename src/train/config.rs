//! The settings of a run.

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::nn::{Architecture, Estimator};
use crate::optim::{MAX_KL_WEIGHT, RateSchedule, Sparsity, WarmUp};
use crate::{Result, Rule};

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
    /// What Sparse VD is to end with; by default, whatever the KL leaves. The run then sets the
    /// layers' thresholds. [`with_sparsity`](Self::with_sparsity) also gives the warm-up that suits it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sparsity: Option<Sparsity>,
    /// For layers whose weights have no prior; 0 by default.
    pub weight_decay: f64,
    /// Whether Sparse VD's dead units leave the run, which makes it faster. On by default. The
    /// trained model has its original shape either way.
    pub compact: bool,
    /// Fixes the noise and the order of the examples.
    pub seed: u64,
    /// Whether [`Trainer::fit`](super::Trainer::fit) chooses a learned noise on unseen rows, as it does by default.
    pub calibrate: bool,
    /// Whether the run goes on once a layer is pruned to nothing, and then predicts a constant. By
    /// default that is [`Error::Collapsed`](crate::Error::Collapsed).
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
            sparsity: None,
            weight_decay: 0.0,
            compact: true,
            seed: 0,
            calibrate: true,
            may_collapse: false,
        }
    }
}

impl TrainConfig {
    /// Trains to this sparsity. β then rises over at most a tenth of the run, so that the KL has
    /// sorted the weights by the time that most of them go.
    pub fn with_sparsity(mut self, sparsity: Sparsity) -> Self {
        self.sparsity = Some(sparsity);
        self.warm_up.ramp.fraction = self.warm_up.ramp.fraction.min(0.1);
        self
    }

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
            self.learning_rate = 5e-4;
            self.warm_up.ramp.fraction = 0.075;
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
