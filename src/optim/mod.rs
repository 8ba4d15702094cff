//! Optimisers and their schedules.

mod schedule;
mod sparsity;
mod threshold_search;

pub use schedule::{RateSchedule, Span, WarmUp};
pub use sparsity::{Review, Sparsity, SparsitySchedule};
pub use threshold_search::CountsKept;

use crate::error::require;
use crate::nn::{OptimizerState, Parameters, Stepping};
use crate::ops::Update;
use crate::{Result, Rule, Sequential, Step, Tape, View, ViewMut};

/// The largest factor of the KL. Far larger ones overflow Adam's moments, and prune nothing.
pub const MAX_KL_WEIGHT: f64 = 1e6;

/// A likelihood's log variance has far further to travel than a weight, so its steps are this much
/// longer.
const NOISE_PACE: f64 = 5.0;

/// What changes from one step to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// The learning rate.
    pub learning_rate: f64,
    /// The KL's factor beside the mean loss: β divided by the size of the whole training set.
    pub kl_weight: f64,
}

/// Adam or SGD on the evidence lower bound. It adds the KL's gradients itself.
#[derive(Debug)]
pub struct Optimizer {
    rule: Rule,
    weight_decay: f32,
    pub(crate) steps: u64,
    pub(crate) layers: Vec<Parameters<OptimizerState>>,
    pub(crate) noise: Option<OptimizerState>,
}

impl Optimizer {
    /// Zeroed state for a model.
    pub fn new(model: &Sequential, rule: Rule) -> Result<Self> {
        rule.check()?;
        let state = |shape| OptimizerState::new(model.device(), shape, rule);
        let layers = model.layers.iter().map(|layer| layer.spec().shapes().try_map(state));
        let layers = layers.collect::<Result<_>>()?;
        let noise = model.learns_noise().then(|| state([1, model.outputs()])).transpose()?;
        Ok(Self { rule, weight_decay: 0.0, steps: 0, layers, noise })
    }

    /// Adds this multiple of each weight and bias to its gradient, unless its layer is of Sparse VD or
    /// mean field, which have priors.
    pub fn with_weight_decay(self, weight_decay: f64) -> Result<Self> {
        require!(
            (0.0..=MAX_KL_WEIGHT).contains(&weight_decay),
            "the weight decay must be 0 to {MAX_KL_WEIGHT}, not {weight_decay}"
        );
        Ok(Self { weight_decay: weight_decay as f32, ..self })
    }

    /// The number of steps taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Steps a model along the gradients on a tape, which it uses up.
    pub fn step(&mut self, model: &mut Sequential, tape: &mut Tape, rates: Rates) -> Result<()> {
        let stepping = self.next_step(model, rates)?;
        let gradients = tape.spend_gradients(model)?;
        let layers = model.layers.iter_mut().zip(&mut self.layers);
        for ((layer, state), gradients) in layers.zip(gradients) {
            layer.step(gradients, state, stepping)?;
        }
        self.finish(model, tape, stepping.step)
    }

    /// [`Tape::backward`] and [`step`](Self::step) in one. A linear layer of Sparse VD never stores
    /// its weights' gradients.
    pub fn backward_and_step(
        &mut self,
        model: &mut Sequential,
        tape: &mut Tape,
        x: View<'_>,
        dx: Option<ViewMut<'_>>,
        rates: Rates,
    ) -> Result<()> {
        let stepping = self.next_step(model, rates)?;
        tape.backward_and_step(model, x, dx, &mut self.layers, stepping)?;
        self.finish(model, tape, stepping.step)
    }

    /// Checks everything that could stop a step half way.
    fn next_step(&self, model: &Sequential, rates: Rates) -> Result<Stepping> {
        let Rates { learning_rate, kl_weight } = rates;
        require!((0.0..=MAX_KL_WEIGHT).contains(&kl_weight), "the KL weight cannot be {kl_weight}");
        let shapes = self.layers.iter().map(|layer| layer.as_ref().map(OptimizerState::shape));
        require!(
            shapes.eq(model.layers.iter().map(|layer| layer.spec().shapes()))
                && self.noise.is_some() == model.learns_noise(),
            "the optimiser was made for another model"
        );
        let step = Step { rule: self.rule, learning_rate, index: self.steps };
        step.check()?;
        Ok(Stepping { step, kl_weight: kl_weight as f32, weight_decay: self.weight_decay })
    }

    /// Steps the likelihood's noise, and counts the step.
    fn finish(&mut self, model: &mut Sequential, tape: &Tape, step: Step) -> Result<()> {
        let device = model.device().clone();
        if let Some(state) = &mut self.noise
            && let Some(log_variance) = &mut model.log_variance
            && let Some(gradient) = tape.noise_gradient()
        {
            let step = Step { learning_rate: NOISE_PACE * step.learning_rate, ..step };
            device.update(Update::plain(state.with_value(log_variance), gradient, step))?;
        }
        self.steps += 1;
        model.provenance = None;
        Ok(())
    }
}
