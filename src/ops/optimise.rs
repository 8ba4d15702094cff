//! Arguments of the ops that change parameters. All matrices are f32, except the operands.
//!
//! Values and moments below 1e-30 are stored as 0, because subnormal numbers slow CPUs down.

use super::check::{Checker, Operand};
use super::weights::Operands;
use crate::error::require;
use crate::{Result, Step, Threshold, View, ViewMut};

/// A tensor being optimised, with its optimiser state.
#[derive(Debug)]
pub struct Parameter<'a> {
    /// The values.
    pub value: ViewMut<'a>,
    /// Adam's first moment or SGD's velocity; zeros before the first step.
    pub first_moment: ViewMut<'a>,
    /// Adam's second moment; `None` for SGD.
    pub second_moment: Option<ViewMut<'a>>,
}

impl Parameter<'_> {
    /// The same tensors, for a shorter time.
    pub fn reborrow(&mut self) -> Parameter<'_> {
        let second_moment = self.second_moment.as_mut().map(ViewMut::reborrow);
        Parameter {
            value: self.value.reborrow(),
            first_moment: self.first_moment.reborrow(),
            second_moment,
        }
    }

    pub(super) fn check(&self, check: &Checker, name: &'static str, step: Step) -> Result<Operand> {
        step.check()?;
        let value = check.f32(name, self.value.layout())?;
        check.f32("first_moment", self.first_moment.layout())?.is_like(value)?;
        require!(
            self.second_moment.is_some() == step.rule.is_adam(),
            "{}: `{name}` needs a second moment for Adam, and none for SGD",
            check.op
        );
        if let Some(second) = &self.second_moment {
            check.f32("second_moment", second.layout())?.is_like(value)?;
        }
        Ok(value)
    }
}

/// One optimiser step on an ordinary tensor, such as a bias.
#[derive(Debug)]
pub struct Update<'a> {
    /// What to change.
    pub parameter: Parameter<'a>,
    /// Its gradient.
    pub gradient: View<'a>,
    /// How.
    pub step: Step,
    /// This multiple of the value joins the gradient, as in `torch.optim.Adam`.
    pub weight_decay: f32,
    /// No value ends above this.
    pub ceiling: f32,
}

impl<'a> Update<'a> {
    /// With no weight decay and no ceiling.
    pub fn plain(parameter: Parameter<'a>, gradient: View<'a>, step: Step) -> Self {
        Self { parameter, gradient, step, weight_decay: 0.0, ceiling: f32::INFINITY }
    }

    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let value = self.parameter.check(check, "value", self.step)?;
        check.f32("gradient", self.gradient.layout())?.is_like(value).map(drop)
    }
}

/// Sparse VD's whole update: the KL's gradients, the optimiser's step, and the next operands.
#[derive(Debug)]
pub struct PosteriorStep<'a> {
    /// The means.
    pub theta: Parameter<'a>,
    /// The log variances.
    pub log_sigma2: Parameter<'a>,
    /// The KL's factor in the loss: β divided by the size of the data set.
    pub kl_weight: f32,
    /// The mask of this step's operands and of the next one's.
    pub mask: Option<Threshold>,
    /// The optimiser step.
    pub step: Step,
    /// Receives the next step's operands.
    pub operands: Option<Operands<'a>>,
}

impl PosteriorStep<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<Operand> {
        let theta = self.theta.check(check, "theta", self.step)?;
        self.log_sigma2.check(check, "log_sigma2", self.step)?.is_like(theta)?;
        self.operands.iter().try_for_each(|operands| operands.check(check, theta)).map(|()| theta)
    }
}

/// A [`PosteriorStep`] in one pass, from gradients in memory.
#[derive(Debug)]
pub struct UpdatePosterior<'a> {
    /// The gradient of the means, without the KL's share.
    pub d_theta: View<'a>,
    /// The gradient of the log variances, without the KL's share.
    pub d_log_sigma2: View<'a>,
    /// What to do with them.
    pub update: PosteriorStep<'a>,
}

impl UpdatePosterior<'_> {
    pub(super) fn check(&self, check: &Checker) -> Result<()> {
        let theta = self.update.check(check)?;
        check.f32("d_theta", self.d_theta.layout())?.is_like(theta)?;
        check.f32("d_log_sigma2", self.d_log_sigma2.layout())?.is_like(theta).map(drop)
    }
}
