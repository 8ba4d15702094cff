//! Many samples of a network's outputs, with the work that they share done once.

use super::chain::{self, Slot};
use super::moments::OutputMoments;
use super::{Layer, Snapshot, Trace};
use crate::ops::SampleOutputs;
use crate::{
    Activation, DType, Device, Draw, Estimator, Noise, Precision, Result, Spec, Tensor, View,
};

/// Samples from the real posterior, in f32. A pass can hold several *copies* of a small batch, each
/// with noise of its own.
pub(crate) struct Sampler {
    device: Device,
    layers: Vec<Layer>,
    slots: Vec<Slot>,
    /// The layers before this one have no noise, and so run once for each batch.
    first_noisy: usize,
    copies: usize,
    /// Their output, once for each copy.
    repeated: Tensor,
}

/// LRT would let each position of a convolution meet weights of its own.
fn needs_weight_draws(spec: &Spec) -> bool {
    spec.method.meaning().weight_variance().is_some() && !OutputMoments::describe(spec)
}

impl Sampler {
    /// For batches of up to `batch_size` examples, with room for up to `copies` of each.
    pub(crate) fn new(
        device: &Device,
        model: &Snapshot,
        batch_size: usize,
        copies: usize,
    ) -> Result<Self> {
        let device = device.with_precision(Precision::F32)?;
        let specs = model.specs();
        let first_noisy = specs.iter().take_while(|spec| !spec.method.meaning().is_noisy()).count();
        // All rows of a pass share its draw of the weights.
        let is_copying_useless = first_noisy == specs.len() || specs.iter().any(needs_weight_draws);
        let copies = if is_copying_useless { 1 } else { copies };
        let rows = batch_size * copies;

        let mut layers = Vec::new();
        let mut slots = Vec::new();
        for (index, (spec, parameters)) in model.layers.iter().enumerate() {
            let layer = Layer::new(&device, *spec, parameters)?;
            // The first noisy layer's moments serve every sample. A later layer needs its own only
            // so that its rows do not share one sample of the bias.
            let wants_moments = index == first_noisy || spec.shapes().bias_spread.is_some();
            let has_moments = wants_moments && OutputMoments::describe(spec);
            let estimator =
                if needs_weight_draws(spec) { Estimator::Shared } else { Estimator::Lrt };
            slots.push(Slot {
                output: device.zeros(DType::F32, [rows, spec.outputs()])?,
                trace: Trace::new(&layer, index, estimator, if has_moments { 0 } else { rows })?,
                moments: has_moments
                    .then(|| OutputMoments::new(&layer, index, rows))
                    .transpose()?,
            });
            layers.push(layer);
        }
        let repeated_shape = if copies > 1 { [rows, specs[first_noisy].inputs()] } else { [0, 0] };
        let repeated = device.zeros(DType::F32, repeated_shape)?;
        Ok(Self { device, layers, slots, first_noisy, copies, repeated })
    }

    /// Makes `samples` outputs for each row of `x`, or one if the network has no noise. `visit` gets
    /// each pass's rows, which go round those of `x`. `draw` names a pass's noise by its number.
    pub(crate) fn sample(
        &mut self,
        x: View<'_>,
        samples: usize,
        draw: impl Fn(u32) -> Draw,
        mut visit: impl FnMut(&[f32]),
    ) -> Result<()> {
        let batch = x.height();
        let (plain_layers, layers) = self.layers.split_at_mut(self.first_noisy);
        let (plain_slots, slots) = self.slots.split_at_mut(self.first_noisy);
        let mut x = chain::forward(plain_layers, plain_slots, x, None)?;
        if layers.is_empty() {
            visit(&self.device.read(x)?);
            return Ok(());
        }

        if let Some(moments) = &mut slots[0].moments {
            moments.measure(&mut layers[0], x)?;
        } else if self.copies > 1 {
            // With no variance, this op only repeats its rows.
            self.device.sample_outputs(SampleOutputs {
                mean: x,
                variance: None,
                noise: Noise::default(),
                activation: Activation::Identity,
                y: self.repeated.view_mut(),
            })?;
            x = self.repeated.view();
        }
        for (number, done) in (0..).zip((0..samples).step_by(self.copies)) {
            let rows = batch * self.copies.min(samples - done);
            self.device.graph(|| run_noisy_layers(layers, slots, x, rows, draw(number)))?;
            visit(&slots[slots.len() - 1].output.rows_to_vec(rows)?);
        }
        Ok(())
    }
}

/// One pass of `rows` samples. If the first layer has moments, they have been measured on `x`.
fn run_noisy_layers(
    layers: &mut [Layer],
    slots: &mut [Slot],
    x: View<'_>,
    rows: usize,
    draw: Draw,
) -> Result<()> {
    let [Slot { moments: Some(moments), output, .. }, later_slots @ ..] = slots else {
        return chain::forward(layers, slots, x.rows(0..rows), Some(draw)).map(drop);
    };
    moments.sample(&layers[0], draw, output.view_mut().rows(0..rows))?;
    chain::forward(&mut layers[1..], later_slots, output.view().rows(0..rows), Some(draw)).map(drop)
}
