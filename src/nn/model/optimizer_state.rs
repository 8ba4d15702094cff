//! What an optimiser hands a layer for its step.

use crate::ops::Parameter;
use crate::{DType, Device, Result, Rule, Step, Tensor};

/// A running average that an optimiser keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Moment {
    /// Of the gradient.
    First,
    /// Of its square.
    Second,
}

impl Moment {
    /// Those that a rule keeps.
    pub(crate) fn of(rule: Rule) -> &'static [Self] {
        if rule.is_adam() { &[Self::First, Self::Second] } else { &[Self::First] }
    }
}

/// The optimiser's state for one tensor.
#[derive(Debug)]
pub(crate) struct OptimizerState {
    first: Tensor,
    second: Option<Tensor>,
}

impl OptimizerState {
    pub(crate) fn new(device: &Device, shape: [usize; 2], rule: Rule) -> Result<Self> {
        let zeros = || device.zeros(DType::F32, shape);
        Ok(Self { first: zeros()?, second: rule.is_adam().then(zeros).transpose()? })
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        self.first.shape()
    }

    /// Joins it to its tensor, as the ops take the two.
    pub(crate) fn with_value<'a>(&'a mut self, value: &'a mut Tensor) -> Parameter<'a> {
        Parameter {
            value: value.view_mut(),
            first_moment: self.first.view_mut(),
            second_moment: self.second.as_mut().map(Tensor::view_mut),
        }
    }

    /// One of the moments that its rule [keeps](Moment::of).
    pub(crate) fn moment(&mut self, moment: Moment) -> &mut Tensor {
        match moment {
            Moment::First => &mut self.first,
            Moment::Second => self.second.as_mut().expect("the rule keeps a second moment"),
        }
    }
}

/// A checked step.
#[derive(Clone, Copy)]
pub(crate) struct Stepping {
    pub step: Step,
    pub kl_weight: f32,
    pub weight_decay: f32,
}
