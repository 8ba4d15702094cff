//! Pruned models, which are small and fast.
//!
//! ```
//! use sparse_vd::sparse::{Compact, Pruned};
//! use sparse_vd::{Dataset, Device, Sequential, Split, TrainConfig, Trainer};
//!
//! let (device, data) = (Device::cpu()?, Dataset::digits(Split::Train)?);
//! let mut model = Trainer::new(Sequential::mlp(&device, &[64, 40, 10], 0)?, &data, TrainConfig::default())?.fit()?;
//! let pruned = Pruned::new(&model.snapshot()?)?;
//! assert!(pruned.summary().compression() > 5.0);
//! assert_eq!(Compact::new(&device, pruned)?.evaluate(&data)?.error, model.evaluate(&data)?.error);
//! # Ok::<(), sparse_vd::Error>(())
//! ```

mod compact;
mod cost;
mod file;
#[cfg(feature = "onnx")]
mod onnx;
mod program;
mod prune;
mod threshold;

pub use compact::Compact;
pub use cost::{is_best_sparse_on_a_cpu, most_sparse_sites_on_a_gpu};
pub use program::Program;
pub use threshold::{LogAlphas, SweepPoint, sweep};

use crate::error::require;
use crate::nn::{LayerSummary, Likelihood, Preprocessing, Provenance, Spec, Summary, check_chain};
use crate::{MAX_DIMENSION, Result};

/// A layer's weights.
#[derive(Clone, Debug, PartialEq)]
pub enum Weights {
    /// All of them, row by row.
    Dense(Vec<f32>),
    /// Compressed sparse rows.
    Sparse {
        /// Where each row starts, and where the last one ends.
        offsets: Vec<u32>,
        /// Each weight's column, rising within its row.
        columns: Vec<u32>,
        /// Each weight's value.
        values: Vec<f32>,
    },
}

/// What is left of a layer.
#[derive(Clone, Debug, PartialEq)]
pub struct PrunedLayer {
    /// Its shape, without its dead units. The method is dense.
    pub spec: Spec,
    /// The shape of the weights that it had.
    pub original: [usize; 2],
    /// Its weights.
    pub weights: Weights,
    /// Its bias, with the constant units before it folded in.
    pub bias: Vec<f32>,
}

impl PrunedLayer {
    fn values(&self) -> &[f32] {
        let (Weights::Dense(values) | Weights::Sparse { values, .. }) = &self.weights;
        values
    }

    /// All of its weights, row by row.
    pub fn dense(&self) -> Result<Vec<f32>> {
        let Weights::Sparse { offsets, columns, values } = &self.weights else {
            return Ok(self.values().into());
        };
        let [outputs, depth] = self.spec.weights();
        let mut dense = crate::memory::try_zeroed(outputs * depth)?;
        for (row, &[start, end]) in dense.chunks_mut(depth).zip(offsets.array_windows()) {
            for at in start as usize..end as usize {
                row[columns[at] as usize] = values[at];
            }
        }
        Ok(dense)
    }

    fn check(&self) -> Result<()> {
        let [outputs, depth] = self.spec.weights();
        let values = self.values();
        require!(
            self.bias.len() == outputs,
            "it has {outputs} outputs, but {} biases",
            self.bias.len()
        );
        require!(
            values.iter().chain(&self.bias).all(|value| value.is_finite()),
            "a weight or a bias is not finite"
        );
        let [original_outputs, original_depth] = self.original;
        require!(
            original_outputs
                .checked_mul(original_depth)
                .is_some_and(|count| count >= outputs * depth),
            "it is larger than it was before pruning"
        );
        let Weights::Sparse { offsets, columns, .. } = &self.weights else {
            return crate::tensor::check_length("weight", values.len(), [outputs, depth]);
        };
        require!(
            columns.len() == values.len() && values.len() <= MAX_DIMENSION,
            "it has {} columns for {} weights",
            columns.len(),
            values.len()
        );
        require!(
            offsets.len() == outputs + 1
                && offsets.is_sorted()
                && offsets[0] == 0
                && offsets[outputs] as usize == values.len(),
            "its {} offsets do not rise from 0 to its {} weights over its {outputs} rows",
            offsets.len(),
            values.len()
        );
        for (row, &[start, end]) in offsets.array_windows().enumerate() {
            let of_row = &columns[start as usize..end as usize];
            require!(
                of_row.is_sorted_by(|a, b| a < b),
                "the columns of row {row} are out of order"
            );
            require!(
                of_row.last().is_none_or(|&last| (last as usize) < depth),
                "a column of row {row} is out of range: there are {depth}"
            );
        }
        Ok(())
    }
}

/// A model without its pruned weights and dead units, in host memory. It takes the original input,
/// and holds nothing for training. Every one has passed its checks.
#[derive(Clone, Debug, PartialEq)]
pub struct Pruned {
    features: usize,
    inputs: Vec<u32>,
    layers: Vec<PrunedLayer>,
    preprocessing: Option<Preprocessing>,
    likelihood: Likelihood,
    provenance: Option<Provenance>,
}

impl Pruned {
    fn checked(self) -> Result<Self> {
        check_chain(self.layers.iter().map(|layer| &layer.spec))?;
        for (index, layer) in self.layers.iter().enumerate() {
            layer
                .check()
                .map_err(|error| crate::Error::Invalid(format!("layer {index}: {error}")))?;
        }
        let features = self.features;
        let inputs = &self.inputs;
        require!(
            inputs.len() == self.layers[0].spec.inputs()
                && inputs.is_sorted_by(|a, b| a < b)
                && (inputs[inputs.len() - 1] as usize) < features
                && features <= MAX_DIMENSION,
            "its inputs are not {} rising indices below {features}",
            self.layers[0].spec.inputs()
        );
        self.preprocessing.iter().try_for_each(|ends| ends.check(features, self.outputs()))?;
        self.likelihood.check(self.outputs()).map(|()| self)
    }

    /// The width of the input, as it was before pruning.
    pub fn features(&self) -> usize {
        self.features
    }

    /// The features that it reads.
    pub fn inputs(&self) -> &[u32] {
        &self.inputs
    }

    /// The width of the output.
    pub fn outputs(&self) -> usize {
        self.layers[self.layers.len() - 1].spec.outputs()
    }

    /// The layers, from the input on.
    pub fn layers(&self) -> &[PrunedLayer] {
        &self.layers
    }

    /// What is done to raw examples, over all features.
    pub fn preprocessing(&self) -> Option<&Preprocessing> {
        self.preprocessing.as_ref()
    }

    /// The same layers between other ends.
    pub fn with_ends(
        self,
        preprocessing: Option<Preprocessing>,
        likelihood: Likelihood,
    ) -> Result<Self> {
        Self { preprocessing, likelihood, ..self }.checked()
    }

    /// The same convolutions on images of another height and width, with the default likelihood.
    pub fn on_image(&self, image: [usize; 2]) -> Result<Self> {
        require!(
            self.preprocessing.is_none()
                && self.layers.iter().all(|layer| layer.spec.convolution().is_some()),
            "only convolutions with no preprocessing take images of another size"
        );
        let [channels, height, width] = self.layers[0].spec.input();
        let old_pixels = height * width;
        let pixels = image[0].saturating_mul(image[1]);
        let features = (self.features / old_pixels).saturating_mul(pixels);
        require!(features <= MAX_DIMENSION, "an image of {features} values is too large");
        let mut inputs = Vec::with_capacity(channels * pixels);
        for channel in self.inputs.chunks(old_pixels) {
            let first = channel[0] as usize;
            require!(
                first.is_multiple_of(old_pixels)
                    && channel[old_pixels - 1] as usize == first + old_pixels - 1,
                "its inputs are not whole channels"
            );
            let first = first / old_pixels * pixels;
            inputs.extend(first as u32..(first + pixels) as u32);
        }
        let mut layers = self.layers.clone();
        let mut sides = image;
        for layer in &mut layers {
            layer.spec = layer.spec.on_image(sides);
            layer.spec.check()?;
            let [_, height, width] = layer.spec.output();
            sides = [height, width];
        }
        let likelihood = Likelihood::default();
        Self { features, inputs, layers, preprocessing: None, likelihood, provenance: None }
            .checked()
    }

    /// What it was trained on, if that is known.
    pub fn provenance(&self) -> Option<&Provenance> {
        self.provenance.as_ref()
    }

    /// What the outputs mean.
    pub fn likelihood(&self) -> &Likelihood {
        &self.likelihood
    }

    /// Each layer's weights that are not zero, against its original size. There is no KL.
    pub fn summary(&self) -> Summary {
        let summary = |layer: &PrunedLayer| LayerSummary {
            weights: layer.original.iter().product::<usize>() as u64,
            kept: layer.values().iter().filter(|&&value| value != 0.0).count() as u64,
            kl: 0.0,
        };
        Summary { layers: self.layers.iter().map(summary).collect() }
    }
}
