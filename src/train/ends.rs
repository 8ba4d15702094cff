//! What data must fit: a model's two ends.

use crate::Device;
use crate::nn::{Likelihood, Preprocessing, Sequential, Snapshot};

#[derive(Clone, Copy)]
pub(crate) struct Ends<'a> {
    pub device: &'a Device,
    pub inputs: usize,
    pub outputs: usize,
    pub preprocessing: Option<&'a Preprocessing>,
    pub likelihood: &'a Likelihood,
}

impl Sequential {
    /// A noise that is learned is as it was before training.
    pub(crate) fn ends(&self) -> Ends<'_> {
        Ends {
            device: self.device(),
            inputs: self.inputs(),
            outputs: self.outputs(),
            preprocessing: self.preprocessing(),
            likelihood: &self.likelihood,
        }
    }
}

impl Snapshot {
    pub(crate) fn ends_on<'a>(&'a self, device: &'a Device) -> Ends<'a> {
        Ends {
            device,
            inputs: self.inputs(),
            outputs: self.outputs(),
            preprocessing: self.preprocessing.as_ref(),
            likelihood: &self.likelihood,
        }
    }
}
