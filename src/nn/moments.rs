//! What an optimiser hands a layer for its step.

use crate::ops::Parameter;
use crate::{DType, Device, Result, Rule, Step, Tensor};

/// The optimiser's state for one tensor.
#[derive(Debug)]
pub(crate) struct Moments {
    pub first: Tensor,
    second: Option<Tensor>,
}

impl Moments {
    pub(crate) fn new(device: &Device, shape: [usize; 2], rule: Rule) -> Result<Self> {
        let zeros = || device.zeros(DType::F32, shape);
        Ok(Self { first: zeros()?, second: rule.is_adam().then(zeros).transpose()? })
    }

    pub(crate) fn of<'a>(&'a mut self, value: &'a mut Tensor) -> Parameter<'a> {
        Parameter {
            value: value.view_mut(),
            first_moment: self.first.view_mut(),
            second_moment: self.second.as_mut().map(Tensor::view_mut),
        }
    }

    /// The first moment, or with 1 the second.
    pub(crate) fn get(&mut self, which: usize) -> Option<&mut Tensor> {
        if which == 0 { Some(&mut self.first) } else { self.second.as_mut() }
    }
}

/// A checked step.
#[derive(Clone, Copy)]
pub(crate) struct Stepping {
    pub step: Step,
    pub kl_weight: f32,
    pub weight_decay: f32,
}
