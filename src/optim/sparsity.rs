//! Training to a chosen sparsity.

use serde::{Deserialize, Serialize};

use super::threshold_search::{CountsKept, Search};
use super::{Span, WarmUp};
use crate::error::require;
use crate::ops::PruneGroups;
use crate::{Result, Threshold};

/// The share of a run over which the sparsity rises.
const RAMP: f64 = 0.7;
/// The threshold is set at least this many steps apart, and at most so many times in a run.
const INTERVAL: u64 = 20;
const MOST_REVIEWS: u64 = 1000;

/// What a run is to end with.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sparsity {
    /// This fraction of all of Sparse VD's weights is pruned, under one threshold.
    Fraction(f64),
    /// Two of each four weights along the input channels are, as sparse tensor cores need.
    TwoOfFour,
}

impl Sparsity {
    /// The KL's weight for a network that has been trained already.
    pub const FINE_TUNING_KL_WEIGHT: f64 = 0.1;

    /// How it gets there.
    pub const FINE_TUNING_WARM_UP: WarmUp =
        WarmUp { ramp: Span { fraction: 0.1, min_steps: 0 }, ..WarmUp::NONE };

    /// Such a network's `log_sigma2` starts this far below the log of its layer's mean θ².
    pub const FINE_TUNING_SPREAD: f64 = -6.0;

    /// The learning rate of its spreads, which have far further to go than its weights.
    pub const FINE_TUNING_SPREAD_RATE: f64 = 0.03;

    /// Fails unless it leaves some of this many weights.
    pub fn check(self, weights: u64) -> Result<()> {
        let fraction = self.fraction();
        require!(
            (0.0..1.0).contains(&fraction),
            "a sparsity is a fraction from 0 to below 1, such as 0.9, not {fraction}"
        );
        require!(weights > 0, "only Sparse VD prunes, and this model has no such weights");
        require!(
            kept_of(weights, fraction) > 0,
            "a sparsity of {fraction} leaves none of the {weights} weights"
        );
        Ok(())
    }

    /// Fails if more of a model's weights are zero already. The mask keeps every gradient from them.
    pub fn check_zeros(self, weights: u64, not_zero: u64) -> Result<()> {
        let zeros = 1.0 - not_zero as f64 / weights as f64;
        require!(
            self == Self::TwoOfFour || zeros <= self.fraction() + 1e-3,
            "{zeros:.4} of the weights are zero already, and cannot come back; ask for at least that sparsity"
        );
        Ok(())
    }

    /// Fails unless it suits a layer with this many input channels to a group.
    pub fn check_width(self, layer: &str, channels: usize) -> Result<()> {
        require!(
            self != Self::TwoOfFour || channels.is_multiple_of(PruneGroups::SIZE),
            "the pattern 2:4 needs a multiple of 4 inputs, but {layer} has {channels}"
        );
        Ok(())
    }

    /// The fraction of the weights that it prunes.
    pub fn fraction(self) -> f64 {
        match self {
            Self::Fraction(fraction) => fraction,
            Self::TwoOfFour => 0.5,
        }
    }
}

fn kept_of(weights: u64, sparsity: f64) -> u64 {
    ((1.0 - sparsity) * weights as f64).round() as u64
}

/// What is to be done to the weights between two steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Review {
    /// Nothing.
    Skip,
    /// Give every layer the [`threshold`](SparsitySchedule::threshold).
    Threshold,
    /// Do that, and have [`PruneGroups`] prune this many of each group.
    Groups(usize),
}

/// Takes a run to a [`Sparsity`]. Its whole state is the step and the threshold.
///
/// The sparsity rises along a cubic, and then stays. It is held there by the threshold, while the
/// KL sorts the weights into those that matter and those that do not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SparsitySchedule {
    /// Where it ends.
    pub target: Sparsity,
    /// The steps in the run.
    pub steps: u64,
    /// The share of its weight that the KL keeps once the sparsity has stopped rising. Less lets
    /// the survivors fit the data more closely.
    pub settled_kl: f64,
}

impl SparsitySchedule {
    /// For a long run, which starts from nothing.
    pub fn for_training(target: Sparsity, steps: u64) -> Self {
        Self { target, steps, settled_kl: 0.5 }
    }

    /// For a short run, which starts from a trained network.
    pub fn for_fine_tuning(target: Sparsity, steps: u64) -> Self {
        Self { target, steps, settled_kl: 0.1 }
    }

    fn progress(self, step: u64) -> f64 {
        (step as f64 / (RAMP * self.steps as f64)).min(1.0)
    }

    /// The least sparsity after this many steps.
    pub fn planned(self, step: u64) -> f64 {
        self.target.fraction() * (1.0 - (1.0 - self.progress(step)).powi(3))
    }

    /// What is due after this many steps.
    pub fn review(self, step: u64) -> Review {
        let interval = INTERVAL.min(self.steps / 20).max(self.steps / MOST_REVIEWS).max(1);
        match self.target {
            // An optimiser's momentum moves the zeros at every step.
            Sparsity::TwoOfFour => Review::Groups(self.pruned_of_each_group(step)),
            _ if step.is_multiple_of(interval) || step >= self.steps => Review::Threshold,
            _ => Review::Skip,
        }
    }

    fn pruned_of_each_group(self, step: u64) -> usize {
        (self.planned(step) * PruneGroups::SIZE as f64).round() as usize
    }

    /// The factor of the KL's weight in the step after this many, under the current threshold.
    pub fn kl_factor(self, step: u64, threshold: Threshold) -> f64 {
        // A weight that the KL has driven to zero never returns, so it stops once it has done enough.
        let has_done_enough = match self.target {
            Sparsity::Fraction(_) => threshold.log_alpha() > Threshold::default().log_alpha(),
            Sparsity::TwoOfFour => 2 * self.pruned_of_each_group(step) >= PruneGroups::SIZE,
        };
        match self.progress(step) {
            _ if has_done_enough => 0.0,
            ..1.0 => 1.0,
            _ => self.settled_kl,
        }
    }

    /// The threshold for a model of this many `weights`, after this many steps.
    ///
    /// It is the usual one while that prunes more than is planned and less than the target.
    /// `count` gives the model's kept weights under some thresholds, and is called a few times.
    pub fn threshold<E>(
        self,
        step: u64,
        weights: u64,
        current: Threshold,
        count: impl CountsKept<E>,
    ) -> Result<Threshold, E> {
        if self.target == Sparsity::TwoOfFour {
            return Ok(Threshold::HIGHEST);
        }
        let search = Search::start(weights, current, count)?;
        let fewest = kept_of(weights, self.target.fraction());
        let most = kept_of(weights, self.planned(step));
        let wanted = search.kept_as_usual().clamp(fewest, most);
        search.find(wanted)
    }
}
