//! Parameters and optimiser state from the middle of a run.

use super::Failure;
use super::passes::{normals, weights};
use super::rig::{Rig, Slot, Tolerance};
use crate::ops::{Operands, Parameter, PosteriorStep};
use crate::{DType, Result, Rule, Step, Threshold};

pub(super) struct State {
    value: Slot,
    first: Slot,
    second: Option<Slot>,
}

impl State {
    pub(super) fn new(rig: &mut Rig, value: Slot, rule: Rule) -> Result<Self> {
        let shape = value.view().shape();
        let squares = rig.normals(shape, 1.0).map(f64::exp);
        let second = rule.is_adam().then(|| rig.place(DType::F32, &squares)).transpose()?;
        Ok(Self { value, first: normals(rig, shape)?, second })
    }

    pub(super) fn parameter(&mut self) -> Parameter<'_> {
        let first_moment = self.first.view_mut();
        let second_moment = self.second.as_mut().map(Slot::view_mut);
        Parameter { value: self.value.view_mut(), first_moment, second_moment }
    }

    pub(super) fn collect(
        &self,
        rig: &mut Rig,
        name: &'static str,
        tolerance: Tolerance,
    ) -> Result<(), Failure> {
        rig.collect(name, &self.value, tolerance)?;
        rig.collect("first_moment", &self.first, tolerance)?;
        self.second.iter().try_for_each(|second| rig.collect("second_moment", second, tolerance))
    }
}

pub(super) struct LayerState {
    theta: State,
    log_sigma2: State,
    w: Slot,
    pub s: Slot,
    rule: Rule,
}

impl LayerState {
    pub(super) fn new(rig: &mut Rig, shape: [usize; 2], rule: Rule) -> Result<Self> {
        let [theta, log_sigma2] = weights(rig, shape, 1.0)?;
        let theta = State::new(rig, theta, rule)?;
        let log_sigma2 = State::new(rig, log_sigma2, rule)?;
        Ok(Self {
            theta,
            log_sigma2,
            w: rig.blank(rig.dtype(), shape)?,
            s: rig.blank(rig.noise_dtype(), shape)?,
            rule,
        })
    }

    pub(super) fn step(&mut self, mask: Option<Threshold>) -> PosteriorStep<'_> {
        // Among many weights, one that the step leaves on the threshold could fall either way.
        let mask = mask.filter(|_| self.w.view().shape().iter().product::<usize>() < 5000);
        PosteriorStep {
            theta: self.theta.parameter(),
            log_sigma2: self.log_sigma2.parameter(),
            kl_weight: 0.5,
            mask,
            step: Step { rule: self.rule, learning_rate: 0.05, index: 700 },
            operands: Some(Operands { w: self.w.view_mut(), s: self.s.view_mut() }),
        }
    }

    pub(super) fn collect(&self, rig: &mut Rig, tolerance: Tolerance) -> Result<(), Failure> {
        self.theta.collect(rig, "theta", tolerance)?;
        self.log_sigma2.collect(rig, "log_sigma2", tolerance)?;
        rig.collect("w", &self.w, tolerance)?;
        rig.collect("s", &self.s, tolerance)
    }
}
