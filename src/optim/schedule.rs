//! Schedules of the learning rate and of the KL's weight.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::require;

/// How the learning rate changes over a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RateSchedule {
    /// Falls in a straight line from the first step, to reach zero after the last.
    #[default]
    Linear,
    /// Falls to zero along half a cosine.
    Cosine,
    /// Stays as it starts.
    Constant,
}

impl RateSchedule {
    /// The rate's factor at a step, counted from 0, in a run of `steps`.
    pub fn factor(self, step: u64, steps: u64) -> f64 {
        let done = (step as f64 / steps as f64).min(1.0);
        match self {
            Self::Linear => 1.0 - done,
            Self::Cosine => 0.5 * (1.0 + (std::f64::consts::PI * done).cos()),
            Self::Constant => 1.0,
        }
    }
}

/// A part of a run: a fraction of its steps, but no fewer than a floor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    /// The share of the run.
    pub fraction: f64,
    /// The floor.
    pub min_steps: u64,
}

/// Holds the KL's weight β at 0, then raises it in a straight line to 1.
///
/// Without a warm-up the prior prunes every weight before the data has shaped any. The floors of
/// the default keep that from happening in a short run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WarmUp {
    /// How long β stays 0. By default 2.5% of the run, and at least 200 steps.
    pub hold: Span,
    /// How long it takes to rise. By default 40% of the run, and at least 1,000 steps. A faster
    /// rise ends with more compression and more error.
    pub ramp: Span,
}

impl Default for WarmUp {
    fn default() -> Self {
        Self {
            hold: Span { fraction: 0.025, min_steps: 200 },
            ramp: Span { fraction: 0.4, min_steps: 1000 },
        }
    }
}

impl WarmUp {
    /// β = 1 from the first step.
    pub const NONE: Self = {
        let nothing = Span { fraction: 0.0, min_steps: 0 };
        Self { hold: nothing, ramp: nothing }
    };

    /// β at a step, counted from 0, in a run of `steps`.
    pub fn beta(self, step: u64, steps: u64) -> f64 {
        let length = |span: Span| (span.fraction * steps as f64).max(span.min_steps as f64);
        let elapsed = step as f64 - length(self.hold);
        let ramp = length(self.ramp);
        if elapsed >= ramp { 1.0 } else { (elapsed / ramp).max(0.0) }
    }

    pub(crate) fn check(self) -> Result<()> {
        let valid = [self.hold, self.ramp].iter().all(|span| (0.0..=1.0).contains(&span.fraction));
        require!(valid, "the warm-up's fractions must lie in [0, 1]");
        Ok(())
    }
}
