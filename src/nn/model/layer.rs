//! A layer that owns its tensors.

use super::{OptimizerState, Stepping};
use crate::error::require;
use crate::nn::backward::AtProduct;
use crate::nn::stages::operands::Prepared;
use crate::nn::stages::{Stages, Target, larger};
use crate::nn::step::NextOperands;
use crate::nn::{Backward, Draw, Estimator, LayerStep, Parameters, Pass, Pruning, Sampling, Spec};
use crate::ops::{BackwardUpdate, ImageLayout, Kl, Parameter, PosteriorStep, PruneGroups};
use crate::{Activation, DType, Device, Error, Result, Tensor, Threshold, View, ViewMut};

/// A layer's KL divergence and sparsity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerSummary {
    /// The number of weights.
    pub weights: u64,
    /// How many of them are not pruned.
    pub kept: u64,
    /// The KL divergence from the prior, summed over the layer.
    pub kl: f64,
}

impl LayerSummary {
    /// The fraction of the weights that is pruned.
    pub fn sparsity(&self) -> f64 {
        1.0 - self.kept as f64 / self.weights as f64
    }
}

/// Room for one layer's passes, under one estimator, for batches of up to a given size.
#[derive(Debug)]
pub struct Trace {
    saved: Tensor,
    scratch: Tensor,
    estimator: Estimator,
    index: usize,
    latest: Option<LatestPass>,
}

/// What a backward pass must repeat of its forward pass.
#[derive(Clone, Copy, Debug)]
struct LatestPass {
    rows: usize,
    sampling: Option<Sampling>,
}

impl Trace {
    /// `index` is the layer's place in its model, which sets its noise apart from the others'.
    pub fn new(
        layer: &Layer,
        index: usize,
        estimator: Estimator,
        batch_size: usize,
    ) -> Result<Self> {
        let device = &layer.device;
        let [sample, mean] = [Some(estimator), None].map(|estimator| {
            Stages::new(&layer.spec, Target::of(device), estimator).with_kept_operands()
        });
        let saved = larger(sample.saved_size(), mean.saved_size());
        let scratch = larger(sample.scratch_size(), mean.scratch_size());
        Ok(Self {
            saved: device.zeros(DType::U8, saved.shape(batch_size))?,
            scratch: device.zeros(DType::U8, scratch.shape(batch_size))?,
            estimator,
            index,
            latest: None,
        })
    }
}

/// A linear or convolution layer of any [`Method`](crate::Method), on a device.
#[derive(Debug)]
pub struct Layer {
    device: Device,
    spec: Spec,
    parameters: Parameters<Tensor>,
    /// Kept between passes: each step makes them anew, while it has the weights at hand.
    operands: Prepared<Tensor>,
    /// The threshold that they were made with.
    pruned_at: Option<Threshold>,
}

/// The arguments of [`Layer::backward`], but for the trace.
pub(super) struct LayerBackward<'a> {
    pub x: View<'a>,
    pub input_activation: Activation,
    pub g: View<'a>,
    pub dx: Option<ViewMut<'a>>,
    pub gradients: Option<&'a mut Parameters<Tensor>>,
}

fn with_state<'a>(
    parameters: &'a mut Parameters<Tensor>,
    state: &'a mut Parameters<OptimizerState>,
) -> Parameters<Parameter<'a>> {
    state.as_mut().zip(parameters.as_mut()).map(|(state, value)| state.with_value(value))
}

impl Layer {
    /// Puts parameters on a device.
    pub fn new(device: &Device, spec: Spec, parameters: &Parameters) -> Result<Self> {
        require!(
            device.layout() == ImageLayout::ChannelsFirst,
            "a `Layer` has its channels first; only a `Pass` takes them last"
        );
        parameters.check(&spec)?;
        let parameters = parameters
            .as_ref()
            .zip(spec.shapes())
            .try_map(|(values, shape)| device.tensor(values, shape))?;
        let operands = Prepared::needed(&spec, device.precision(), true)
            .map(|dtype| device.zeros(dtype, spec.weights()));
        let operands = Prepared { w: operands.w.transpose()?, s: operands.s.transpose()? };
        let pruned_at = spec.mask(false);
        let mut layer = Self { device: device.clone(), spec, parameters, operands, pruned_at };
        layer.prepare()?;
        Ok(layer)
    }

    /// The device that holds the layer.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What the layer is.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Changes which weights count as pruned. The parameters stay as they are.
    pub fn set_pruning(&mut self, pruning: Pruning) {
        self.spec.pruning = pruning;
    }

    /// The parameters, on the device.
    pub fn views(&self) -> Parameters<View<'_>> {
        self.parameters.as_ref().map(Tensor::view)
    }

    /// Copies the parameters to the host.
    pub fn parameters(&self) -> Result<Parameters> {
        self.parameters.as_ref().try_map(Tensor::to_vec)
    }

    /// Replaces the parameters, whatever their values.
    pub(crate) fn write(&mut self, values: &Parameters) -> Result<()> {
        for (tensor, values) in self.parameters.as_mut().zip(values.as_ref()) {
            tensor.write(values)?;
        }
        self.prepare()
    }

    /// Prunes this many of each four weights that differ only in their input channel.
    pub(crate) fn prune_groups(&mut self, pruned: usize) -> Result<()> {
        let Parameters { theta, spread: Some(log_sigma2), .. } = &mut self.parameters else {
            return Ok(());
        };
        self.device.prune_groups(PruneGroups {
            theta: theta.view_mut(),
            log_sigma2: log_sigma2.view(),
            stride: self.spec.as_convolution().window.taps(),
            pruned,
        })?;
        self.prepare()
    }

    /// Measures the KL divergence and the sparsity. It waits for the device.
    pub fn summary(&self) -> Result<LayerSummary> {
        let mut workspace = self.device.zeros(DType::F64, Kl::WORKSPACE)?;
        let mut totals = self.device.zeros(DType::F64, self.spec.kl_totals())?;
        self.spec.kl(&self.device, self.views(), workspace.view_mut(), totals.view_mut())?;
        let totals = totals.to_vec::<f64>()?;
        let (rows, _) = totals.as_chunks::<2>();
        let weights = self.spec.weight_count() as u64;
        let kept = match rows.first() {
            Some(&[_, kept]) if self.spec.method.meaning().prunes => kept as u64,
            _ => weights,
        };
        Ok(LayerSummary { weights, kept, kl: rows.iter().fold(0.0, |sum, [kl, _]| sum + kl) })
    }

    /// Zeroed room for this layer's gradients.
    pub fn gradients(&self) -> Result<Parameters<Tensor>> {
        self.spec.shapes().try_map(|shape| self.device.zeros(DType::F32, shape))
    }

    /// A sample of the output, or with no `draw` the output of the pruned mean weights. The trace
    /// sets the estimator, and keeps what `backward` needs.
    pub fn forward(
        &mut self,
        x: View<'_>,
        draw: Option<Draw>,
        trace: &mut Trace,
        y: ViewMut<'_>,
    ) -> Result<()> {
        self.prepare_for(draw.is_some())?;
        let sampling = draw.map(|draw| Sampling {
            estimator: trace.estimator,
            draw,
            layer: trace.index,
            salt: 0,
        });
        trace.latest = Some(LatestPass { rows: x.height(), sampling });
        self.pass(x, sampling)?.forward(trace.saved.view_mut(), y)
    }

    /// The gradients of the trace's latest pass. `input_activation` and `g` are as in [`Backward`].
    pub fn backward(
        &self,
        (x, input_activation): (View<'_>, Activation),
        g: View<'_>,
        trace: &mut Trace,
        mut dx: Option<ViewMut<'_>>,
        gradients: Option<&mut Parameters<Tensor>>,
    ) -> Result<()> {
        let dx = dx.as_mut().map(ViewMut::reborrow);
        self.run_backward(trace, LayerBackward { x, input_activation, g, dx, gradients }).map(drop)
    }

    pub(super) fn run_backward<'a>(
        &self,
        trace: &'a mut Trace,
        op: LayerBackward<'a>,
    ) -> Result<AtProduct<'a>> {
        let Some(latest) = trace.latest else {
            return Err(Error::Invalid("a backward pass needs a forward pass first".into()));
        };
        require!(op.x.height() == latest.rows, "`x` is not the input of the forward pass");
        require!(
            self.pruned_at == self.spec.mask(latest.sampling.is_some()),
            "since the forward pass, another pass or a new threshold has pruned the layer otherwise; run the forward pass again"
        );
        self.pass(op.x, latest.sampling)?.run_backward(Backward {
            saved: trace.saved.view(),
            scratch: trace.scratch.view_mut(),
            g: op.g,
            input_activation: op.input_activation,
            dx: op.dx,
            gradients: op.gradients.map(|gradients| gradients.as_mut().map(Tensor::view_mut)),
        })
    }

    /// The gradients of `theta` and the bias in a pass of the mean, from some rows of the layer's
    /// input and of the gradient at its product.
    #[cfg(feature = "laplace")]
    pub(crate) fn mean_gradients(
        &self,
        x: View<'_>,
        g: View<'_>,
        gradients: &mut Parameters<Tensor>,
    ) -> Result<()> {
        self.device.backward_weight(crate::ops::BackwardWeight {
            convolution: self.spec.convolution(),
            g,
            x,
            s: self.operands().or_theta(self.views().theta).s,
            sampled: crate::ops::Sampled::Mean,
            dw: gradients.theta.view_mut(),
            ds: None,
            db: gradients.bias.as_mut().map(Tensor::view_mut),
            accumulate: false,
        })
    }

    /// Whether [`backward_update`](Self::backward_update) can serve it.
    pub(super) fn steps_within_its_backward_pass(&self) -> bool {
        self.spec.method.meaning().steps_in_one_pass() && self.spec.convolution().is_none()
    }

    /// The weights' gradients and their step in one op, so that the gradients never reach memory.
    pub(super) fn backward_update(
        &mut self,
        x: View<'_>,
        AtProduct { g, sampled }: AtProduct<'_>,
        state: &mut Parameters<OptimizerState>,
        stepping: Stepping,
    ) -> Result<()> {
        let parameters = with_state(&mut self.parameters, state);
        let update = PosteriorStep {
            theta: parameters.theta,
            log_sigma2: parameters.spread.expect("a layer that fuses its update has a spread"),
            kl_weight: stepping.kl_weight,
            mask: self.pruned_at,
            step: stepping.step,
            operands: self.operands.as_mut().map(Tensor::view_mut).both(),
        };
        self.device.backward_update(BackwardUpdate { g, x, sampled, update, bias: parameters.bias })
    }

    /// One step along stored gradients.
    pub(crate) fn step(
        &mut self,
        gradients: &mut Parameters<Tensor>,
        state: &mut Parameters<OptimizerState>,
        Stepping { step, kl_weight, weight_decay }: Stepping,
    ) -> Result<()> {
        let op = LayerStep {
            parameters: with_state(&mut self.parameters, state),
            gradients: gradients.as_mut().map(Tensor::view_mut),
            kl_weight,
            weight_decay,
            step,
        };
        let room = self.operands.as_mut().map(Tensor::view_mut);
        self.spec.step_and_prepare(&self.device, op, NextOperands { room, pruning: self.pruned_at })
    }

    fn pass<'a>(&'a self, x: View<'a>, sampling: Option<Sampling>) -> Result<Pass<'a>> {
        let pass = Pass::new(&self.device, &self.spec, self.views(), x, sampling)?;
        Ok(pass.with_operands(self.operands()))
    }

    pub(super) fn operands(&self) -> Prepared<View<'_>> {
        let Prepared { w, s } = &self.operands;
        Prepared { w: w.as_ref().map(Tensor::view), s: s.as_ref().map(Tensor::view) }
    }

    /// Makes the operands again if this kind of pass prunes otherwise than the last.
    pub(super) fn prepare_for(&mut self, is_sampled: bool) -> Result<()> {
        let wanted = self.spec.mask(is_sampled);
        if self.pruned_at != wanted {
            self.pruned_at = wanted;
            self.prepare()?;
        }
        Ok(())
    }

    fn prepare(&mut self) -> Result<()> {
        let parameters = self.parameters.as_ref().map(Tensor::view);
        let room = self.operands.as_mut().map(Tensor::view_mut);
        room.fill(&self.device, &self.spec, parameters, self.pruned_at)
    }
}
