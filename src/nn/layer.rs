//! A layer that owns its tensors.

use super::workspace::Plan;
use super::{
    Backward, Draw, Estimator, LayerStep, Method, Moments, Parameters, Pass, Pruning, Sampling,
    Spec, Stepping,
};
use crate::error::require;
use crate::ops::{BackwardUpdate, Kl, Operands, PosteriorStep};
use crate::{Activation, DType, Device, Error, Purpose, Result, Tensor, Threshold, View, ViewMut};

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
    /// The latest forward pass's rows and noise.
    latest: Option<(usize, Option<Sampling>)>,
}

impl Trace {
    /// `index` is the layer's place in its model, which sets its noise apart from the others'.
    pub fn new(
        layer: &Layer,
        index: usize,
        estimator: Estimator,
        batch_size: usize,
    ) -> Result<Self> {
        let [saved, scratch] = layer
            .plan(estimator)
            .sizes()
            .map(|size| layer.device.zeros(DType::U8, size.shape(batch_size)));
        Ok(Self { saved: saved?, scratch: scratch?, estimator, index, latest: None })
    }
}

/// A linear or convolution layer of any [`Method`], on a device.
#[derive(Debug)]
pub struct Layer {
    device: Device,
    spec: Spec,
    parameters: Parameters<Tensor>,
    /// `w` and `s`, where they are not the parameters as they are.
    operands: [Option<Tensor>; 2],
    /// The mask that `w` was made with.
    mask: Option<Threshold>,
}

fn views_mut(operands: &mut [Option<Tensor>; 2]) -> [Option<ViewMut<'_>>; 2] {
    operands.each_mut().map(|operand| operand.as_mut().map(Tensor::view_mut))
}

impl Layer {
    /// Puts parameters on a device.
    pub fn new(device: &Device, spec: Spec, parameters: &Parameters) -> Result<Self> {
        parameters.check(&spec)?;
        let parameters = parameters
            .as_ref()
            .zip(spec.shapes())
            .try_map(|(values, shape)| device.tensor(values, shape))?;
        let mut layer =
            Self { device: device.clone(), spec, parameters, operands: [None, None], mask: None };
        let (made, precision) = (layer.plan(Estimator::Lrt).makes_operands(), device.precision());
        for (index, precision) in [precision, precision.of_noise()].into_iter().enumerate() {
            layer.operands[index] =
                made[index].then(|| device.zeros(precision.dtype(), spec.weights())).transpose()?;
        }
        layer.prepare(spec.mask(false)).map(|()| layer)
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
        self.parameters.as_mut().zip(values.as_ref()).try_map(|(own, values)| own.write(values))?;
        self.prepare(self.mask)
    }

    /// Measures the KL divergence and the sparsity. It waits for the device.
    pub fn summary(&self) -> Result<LayerSummary> {
        let mut workspace = self.device.zeros(DType::F64, Kl::WORKSPACE)?;
        let mut totals = self.device.zeros(DType::F64, self.spec.kl_totals())?;
        self.spec.kl(&self.device, self.views(), workspace.view_mut(), totals.view_mut())?;
        let (totals, weights) =
            (totals.to_vec::<f64>()?, self.spec.weights().iter().product::<usize>() as u64);
        let kept = if self.spec.method == Method::SparseVd { totals[1] as u64 } else { weights };
        Ok(LayerSummary {
            weights,
            kept,
            kl: totals.iter().step_by(2).fold(0.0, |sum, kl| sum + kl),
        })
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
        if self.mask != self.spec.mask(draw.is_some()) {
            self.prepare(self.spec.mask(draw.is_some()))?;
        }
        let sampling = draw.map(|draw| Sampling {
            estimator: trace.estimator,
            draw,
            layer: trace.index,
            salt: 0,
        });
        trace.latest = Some((x.shape()[0], sampling));
        self.pass(x, trace.latest)?.forward(trace.saved.view_mut(), y)
    }

    /// The gradients of the trace's latest pass, whose input `x` came out of `input_activation`.
    /// `g` is as in [`Backward`].
    pub fn backward(
        &self,
        (x, input_activation): (View<'_>, Activation),
        g: View<'_>,
        trace: &mut Trace,
        dx: Option<ViewMut<'_>>,
        gradients: Option<&mut Parameters<Tensor>>,
    ) -> Result<()> {
        let (saved, scratch, gradients) = (
            trace.saved.view(),
            trace.scratch.view_mut(),
            gradients.map(|all| all.as_mut().map(Tensor::view_mut)),
        );
        self.pass(x, trace.latest)?.backward(Backward {
            saved,
            scratch,
            g,
            input_activation,
            dx,
            gradients,
        })
    }

    /// Whether `backward_update` can serve it.
    pub(crate) fn fuses_update(&self) -> bool {
        self.spec.method == Method::SparseVd && self.spec.convolution().is_none()
    }

    /// The weights' gradients and their step, in one pass.
    pub(crate) fn backward_update(
        &mut self,
        [x, g]: [View<'_>; 2],
        trace: &Trace,
        moments: &mut Parameters<Moments>,
        how: Stepping,
    ) -> Result<()> {
        let pass = self.pass(x, trace.latest)?;
        let (sampled, _) =
            pass.saved(trace.saved.view())?.kept.sampled(pass.noise(Purpose::Weight));
        let all = moments
            .as_mut()
            .zip(self.parameters.as_mut())
            .map(|(moments, value)| moments.of(value));
        let (Some(log_sigma2), [Some(w), Some(s)]) = (all.spread, views_mut(&mut self.operands))
        else {
            return Err(Error::Invalid("only Sparse VD has a fused update".into()));
        };
        let operands = Some(Operands { w, s });
        let update = PosteriorStep {
            theta: all.theta,
            log_sigma2,
            kl_weight: how.kl_weight,
            mask: self.mask,
            step: how.step,
            operands,
        };
        self.device.backward_update(BackwardUpdate { g, x, sampled, update, bias: all.bias })
    }

    pub(crate) fn step(
        &mut self,
        gradients: &mut Parameters<Tensor>,
        moments: &mut Parameters<Moments>,
        how: Stepping,
    ) -> Result<()> {
        let Stepping { step, kl_weight, weight_decay } = how;
        let parameters = moments
            .as_mut()
            .zip(self.parameters.as_mut())
            .map(|(moments, value)| moments.of(value));
        let op = LayerStep {
            parameters,
            gradients: gradients.as_mut().map(Tensor::view_mut),
            kl_weight,
            weight_decay,
            step,
        };
        self.spec.step_preparing(&self.device, op, self.mask, views_mut(&mut self.operands))
    }

    fn plan(&self, estimator: Estimator) -> Plan<'_> {
        Plan {
            spec: &self.spec,
            precision: self.device.precision(),
            estimator: Some(estimator),
            prepared: true,
        }
    }

    fn pass<'a>(
        &'a self,
        x: View<'a>,
        latest: Option<(usize, Option<Sampling>)>,
    ) -> Result<Pass<'a>> {
        let (rows, sampling) = latest
            .ok_or_else(|| Error::Invalid("a backward pass needs a forward pass first".into()))?;
        require!(x.shape()[0] == rows, "`x` is not the input of the forward pass");
        let prepared =
            Some(self.operands.each_ref().map(|operand| operand.as_ref().map(Tensor::view)));
        Ok(Pass { prepared, ..Pass::new(&self.device, &self.spec, self.views(), x, sampling)? })
    }

    fn prepare(&mut self, mask: Option<Threshold>) -> Result<()> {
        let parameters = self.parameters.as_ref().map(Tensor::view);
        self.spec.prepare(&self.device, parameters, mask, views_mut(&mut self.operands))?;
        self.mask = mask;
        Ok(())
    }
}
