//! A plain network's parameters as one vector: each layer's weights and then its bias, as in
//! PyTorch's `parameters_to_vector`.

use crate::Result;
use crate::nn::{Method, Snapshot, Spec};

impl Spec {
    /// The number of its weights and biases.
    pub(super) fn flat_len(&self) -> usize {
        let [outputs, depth] = self.weights();
        outputs * (depth + usize::from(self.bias))
    }
}

impl Snapshot {
    /// The point estimate: dense layers with the weights of the pruned mean.
    pub fn point_estimate(&self) -> Result<Self> {
        self.check()?;
        let specs = self.specs().into_iter().map(|spec| Spec { method: Method::Dense, ..spec });
        self.clone().restart(&Vec::from_iter(specs))
    }

    /// Each layer's weights and then its bias, as one vector.
    pub fn flat(&self) -> Vec<f32> {
        let parts = self
            .layers
            .iter()
            .flat_map(|(_, layer)| layer.theta.iter().chain(layer.bias.iter().flatten()));
        parts.copied().collect()
    }

    pub(super) fn set_flat(&mut self, values: impl IntoIterator<Item = f32>) {
        let parts = self
            .layers
            .iter_mut()
            .flat_map(|(_, layer)| layer.theta.iter_mut().chain(layer.bias.iter_mut().flatten()));
        parts.zip(values).for_each(|(parameter, value)| *parameter = value);
    }
}
