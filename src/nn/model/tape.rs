//! The buffers of one pass through a model, and the way back through its layers.

use super::chain::{self, Slot};
use super::layer::LayerBackward;
use super::{OptimizerState, Sequential, Stepping, Trace};
use crate::error::require;
use crate::nn::backward::AtProduct;
use crate::nn::{Draw, Estimator, Parameters};
use crate::ops::{OutputNoise, Score, Sum};
use crate::{Activation, DType, Device, Result, Tensor, View, ViewMut};

/// How far the latest pass has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Empty,
    /// There are outputs, but of weights that are gone.
    Stale,
    Forward,
    Scored,
    Differentiated,
}

/// The gradient of the log variances of a likelihood that learns its noise.
#[derive(Debug)]
struct NoiseGradient {
    /// One for each output of each row.
    shares: Tensor,
    sums: Tensor,
}

/// Holds a model's activations and gradients for batches of up to a given size.
///
/// A training step is [`sample`](Self::sample), [`score`](Self::score) and
/// [`Optimizer::backward_and_step`](crate::Optimizer::backward_and_step). To see the gradients,
/// call [`backward`](Self::backward) and [`Optimizer::step`](crate::Optimizer::step) in place of the
/// last. Only the first step allocates, and none waits for the device.
#[derive(Debug)]
pub struct Tape {
    device: Device,
    slots: Vec<Slot>,
    /// Each layer's [`g`](crate::nn::Backward::g), which the next layer or the loss writes.
    output_gradients: Vec<Tensor>,
    /// Each layer's, made when they are first needed.
    parameter_gradients: Vec<Option<Parameters<Tensor>>>,
    noise: Option<NoiseGradient>,
    rows: usize,
    progress: Progress,
}

/// What is left to do at a layer that the gradient has passed.
#[derive(Clone, Copy)]
struct Passed<'a> {
    input: View<'a>,
    at_product: AtProduct<'a>,
}

/// What one layer's backward pass writes, beside the previous layer's `g`.
struct Wanted<'a> {
    /// Whether the pass goes on to the previous layer, if there is one.
    previous_gradient: bool,
    /// For the model's first layer.
    dx: Option<ViewMut<'a>>,
    parameter_gradients: bool,
}

impl Tape {
    /// Makes room for `batch_size` rows.
    pub fn new(model: &Sequential, estimator: Estimator, batch_size: usize) -> Result<Self> {
        let device = model.device().clone();
        let dtype = device.precision().dtype();
        let mut slots = Vec::new();
        let mut output_gradients = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            let shape = [batch_size, layer.spec().outputs()];
            let is_last = index + 1 == model.layers.len();
            slots.push(Slot {
                output: device.zeros(if is_last { DType::F32 } else { dtype }, shape)?,
                trace: Trace::new(layer, index, estimator, batch_size)?,
                moments: None,
            });
            output_gradients.push(device.zeros(dtype, shape)?);
        }
        let mut noise = None;
        if model.learns_noise() {
            let zeros = |rows| device.zeros(DType::F32, [rows, model.outputs()]);
            noise = Some(NoiseGradient { shares: zeros(batch_size)?, sums: zeros(1)? });
        }
        Ok(Self {
            device,
            parameter_gradients: slots.iter().map(|_| None).collect(),
            slots,
            output_gradients,
            noise,
            rows: 0,
            progress: Progress::Empty,
        })
    }

    /// Runs the pruned mean network on `x`, which is preprocessed and of the precision's type.
    pub fn mean(&mut self, model: &mut Sequential, x: View<'_>) -> Result<()> {
        self.forward(model, x, None)
    }

    /// Runs the network with noise.
    pub fn sample(&mut self, model: &mut Sequential, x: View<'_>, draw: Draw) -> Result<()> {
        self.forward(model, x, Some(draw))
    }

    pub(crate) fn forward(
        &mut self,
        model: &mut Sequential,
        x: View<'_>,
        draw: Option<Draw>,
    ) -> Result<()> {
        let rows = x.height();
        let room = self.slots[0].output.view().height();
        require!(rows <= room, "the batch has {rows} rows, but the tape was made for {room}");
        self.check_model(model)?;
        self.rows = 0;
        self.progress = Progress::Empty;
        chain::forward(&mut model.layers, &mut self.slots, x, draw)?;
        self.rows = rows;
        self.progress = Progress::Forward;
        Ok(())
    }

    fn last(&self) -> usize {
        self.slots.len() - 1
    }

    /// The latest outputs, in f32.
    pub fn outputs(&self) -> View<'_> {
        self.slots[self.last()].output.view().rows(0..self.rows)
    }

    /// The latest outputs, row by row. It waits for the device.
    pub fn outputs_to_vec(&self) -> Result<Vec<f32>> {
        self.slots[self.last()].output.rows_to_vec(self.rows)
    }

    /// Writes each row's loss and error under the model's likelihood to `scores` (f32, rows × 2),
    /// and keeps the gradient of the batch's mean loss. [`Loss`](crate::Loss) describes the targets.
    pub fn score(
        &mut self,
        model: &Sequential,
        targets: View<'_>,
        scores: ViewMut<'_>,
    ) -> Result<()> {
        require!(self.progress >= Progress::Forward, "`score` needs a forward pass first");
        self.check_model(model)?;
        let last = self.last();
        let rows = self.rows;
        let g = self.output_gradients[last].view_mut().rows(0..rows);
        let shares = self.noise.as_mut().map(|noise| noise.shares.view_mut().rows(0..rows));
        let log_variance = model.log_variance.as_ref().map(Tensor::view);
        self.device.score(Score {
            loss: model.likelihood.loss(),
            outputs: self.slots[last].output.view().rows(0..rows),
            targets,
            scores,
            gradient: Some((1.0 / rows as f32, g)),
            noise: log_variance.map(|log_variance| OutputNoise { log_variance, shares }),
        })?;
        if let Some(NoiseGradient { shares, sums }) = &mut self.noise {
            let values = shares.view().rows(0..rows);
            self.device.sum(Sum { values, factors: None, out: sums.view_mut() })?;
        }
        self.progress = Progress::Scored;
        Ok(())
    }

    /// Takes the loss's gradient back through the model, and keeps the parameters' gradients. `x`
    /// is the input of the forward pass, and `dx` receives its gradient.
    pub fn backward(
        &mut self,
        model: &Sequential,
        x: View<'_>,
        mut dx: Option<ViewMut<'_>>,
    ) -> Result<()> {
        self.check_scored(model, x)?;
        for index in (0..=self.last()).rev() {
            let dx = dx.as_mut().map(ViewMut::reborrow);
            let wanted = Wanted { previous_gradient: true, dx, parameter_gradients: true };
            self.pass_back(model, index, x, wanted)?;
        }
        self.progress = Progress::Differentiated;
        Ok(())
    }

    /// As `backward`, but each layer takes its step as soon as nothing needs its weights any more.
    pub(crate) fn backward_and_step(
        &mut self,
        model: &mut Sequential,
        x: View<'_>,
        mut dx: Option<ViewMut<'_>>,
        states: &mut [Parameters<OptimizerState>],
        stepping: Stepping,
    ) -> Result<()> {
        self.check_scored(model, x)?;
        self.progress = Progress::Stale;
        for (index, state) in states.iter_mut().enumerate().rev() {
            let is_fused = model.layers[index].steps_within_its_backward_pass();
            let dx = dx.as_mut().map(ViewMut::reborrow);
            let wanted = Wanted { previous_gradient: true, dx, parameter_gradients: !is_fused };
            let passed = self.pass_back(model, index, x, wanted)?;
            let layer = &mut model.layers[index];
            if is_fused {
                layer.backward_update(passed.input, passed.at_product, state, stepping)?;
            } else if let Some(gradients) = &mut self.parameter_gradients[index] {
                layer.step(gradients, state, stepping)?;
            }
        }
        Ok(())
    }

    /// Takes any gradient of the latest outputs, row by row, back as far as the layer `lowest`.
    /// `visit` gets each layer's place, its input, and the gradient before its activation.
    #[cfg(feature = "laplace")]
    pub(crate) fn pull_back(
        &mut self,
        model: &Sequential,
        x: View<'_>,
        direction: &[f32],
        lowest: usize,
        mut visit: impl FnMut(usize, View<'_>, View<'_>) -> Result<()>,
    ) -> Result<()> {
        let last = self.last();
        let mut padded = direction.to_vec();
        padded.resize(self.output_gradients[last].shape().iter().product(), 0.0);
        self.output_gradients[last].write(&padded)?;
        for index in (lowest..=last).rev() {
            let wanted =
                Wanted { previous_gradient: index > lowest, dx: None, parameter_gradients: false };
            let passed = self.pass_back(model, index, x, wanted)?;
            visit(index, passed.input, passed.at_product.g)?;
        }
        Ok(())
    }

    /// The backward pass of the layer at `index`. `x` is the whole model's input.
    fn pass_back<'a>(
        &'a mut self,
        model: &Sequential,
        index: usize,
        x: View<'a>,
        wanted: Wanted<'a>,
    ) -> Result<Passed<'a>> {
        let layer = &model.layers[index];
        let rows = self.rows;
        let (earlier_slots, slots) = self.slots.split_at_mut(index);
        let (earlier_gradients, output_gradients) = self.output_gradients.split_at_mut(index);

        let mut op = LayerBackward {
            x,
            input_activation: Activation::Identity,
            g: output_gradients[0].view().rows(0..rows),
            dx: wanted.dx,
            gradients: None,
        };
        // Any layer but the first takes the previous one's output, and writes that one's `g`.
        if let Some((previous, previous_g)) = earlier_slots.last().zip(earlier_gradients.last_mut())
        {
            op.x = previous.output.view().rows(0..rows);
            op.input_activation = model.layers[index - 1].spec().fused_activation();
            op.dx = wanted.previous_gradient.then(|| previous_g.view_mut().rows(0..rows));
        }
        if wanted.parameter_gradients {
            op.gradients = Some(match &mut self.parameter_gradients[index] {
                Some(gradients) => gradients,
                none => none.insert(layer.gradients()?),
            });
        }
        Ok(Passed { input: op.x, at_product: layer.run_backward(&mut slots[0].trace, op)? })
    }

    /// Each layer's gradients without the KL's share, once `backward` has run on the latest pass.
    pub fn gradients(&self) -> Result<impl Iterator<Item = &Parameters<Tensor>>> {
        self.check_differentiated()?;
        Ok(self.parameter_gradients.iter().flatten())
    }

    /// The same, for a step that uses them up.
    pub(crate) fn spend_gradients(
        &mut self,
        model: &Sequential,
    ) -> Result<impl Iterator<Item = &mut Parameters<Tensor>> + use<'_>> {
        self.check_differentiated()?;
        self.check_model(model)?;
        self.progress = Progress::Stale;
        Ok(self.parameter_gradients.iter_mut().flatten())
    }

    /// The gradient of the likelihood's log variances, if it learns them.
    pub(crate) fn noise_gradient(&self) -> Option<View<'_>> {
        self.noise.as_ref().map(|noise| noise.sums.view())
    }

    fn check_scored(&self, model: &Sequential, x: View<'_>) -> Result<()> {
        require!(self.progress >= Progress::Scored, "`backward` needs `sample` and `score` first");
        require!(x.shape() == [self.rows, model.inputs()], "`x` is not the input that was sampled");
        self.check_model(model)
    }

    fn check_differentiated(&self) -> Result<()> {
        let has_gradients = self.progress == Progress::Differentiated;
        require!(has_gradients, "there are no gradients before `backward`");
        Ok(())
    }

    fn check_model(&self, model: &Sequential) -> Result<()> {
        let widths = self.slots.iter().map(|slot| slot.output.view().width());
        require!(
            widths.eq(model.layers.iter().map(|layer| layer.spec().outputs()))
                && self.noise.is_some() == model.learns_noise(),
            "the tape was made for another model"
        );
        Ok(())
    }
}
