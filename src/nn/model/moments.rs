//! The mean and the variance of a linear layer's product, from which many samples are cheap.

use super::Layer;
use crate::nn::stages::bias::NoisyBias;
use crate::nn::{Moments, ProductMoments, Tail};
use crate::ops::{Operands, Prepare, SampleOutputs};
use crate::tensor::{Cutter, WorkspaceSize};
use crate::{DType, Draw, Purpose, Result, Spec, Tensor, View, ViewMut};

/// Unlike a training pass, it gives each row its own sample of a noisy bias. It works in f32.
#[derive(Debug)]
pub(super) struct OutputMoments {
    /// The layer's place in its model, which sets its noise apart from the others'.
    index: usize,
    noisy_bias: Option<Moments<Tensor>>,
    squared_input: Tensor,
    product: Moments<Tensor>,
    /// The rows that have been measured.
    rows: usize,
    tail: Tail,
    tail_workspace: Tensor,
}

impl OutputMoments {
    /// Whether a layer's outputs are independent and normal before its activation. A convolution's
    /// are not: its positions share each weight.
    pub(super) fn describe(spec: &Spec) -> bool {
        spec.convolution().is_none() && spec.method.meaning().weight_variance().is_some()
    }

    /// For a layer that they [`describe`](Self::describe), and up to `rows` samples at a time.
    pub(super) fn new(layer: &Layer, index: usize, rows: usize) -> Result<Self> {
        let device = layer.device();
        let spec = layer.spec();
        let normal = |shape| -> Result<Moments<Tensor>> {
            let mean = device.zeros(DType::F32, shape)?;
            Ok(Moments { mean, variance: device.zeros(DType::F32, shape)? })
        };
        let mut noisy_bias = None;
        if let Some(stage) = NoisyBias::of(spec) {
            let bias = noisy_bias.insert(normal([1, spec.out_channels()])?);
            device.prepare(Prepare {
                posterior: stage.posterior(layer.views()),
                mask: None,
                operands: Operands { w: bias.mean.view_mut(), s: bias.variance.view_mut() },
            })?;
        }
        let tail = Tail::of(spec, device.precision());
        let tail_size = WorkspaceSize::of(|batch, take| _ = tail.cut(batch, take));
        Ok(Self {
            index,
            noisy_bias,
            squared_input: device.zeros(DType::F32, [rows, spec.inputs()])?,
            product: normal([rows, spec.product_outputs()])?,
            rows: 0,
            tail,
            tail_workspace: device.zeros(DType::U8, tail_size.shape(rows))?,
        })
    }

    pub(super) fn measure(&mut self, layer: &mut Layer, x: View<'_>) -> Result<()> {
        layer.prepare_for(true)?;
        self.rows = x.height();
        let operands = layer.operands().or_theta(layer.views().theta);
        let noisy_bias = self.noisy_bias.as_ref();
        let op = ProductMoments {
            x,
            weights: Moments { mean: operands.w, variance: operands.s },
            bias: Moments {
                mean: noisy_bias.map(|bias| bias.mean.view()).or(layer.views().bias),
                variance: noisy_bias.map(|bias| bias.variance.view()),
            },
            squares: self.squared_input.view_mut().rows(0..self.rows),
            product: Moments {
                mean: self.product.mean.view_mut().rows(0..self.rows),
                variance: self.product.variance.view_mut().rows(0..self.rows),
            },
        };
        op.measure(layer.device())
    }

    /// Fills `y` with the layer's outputs. Its rows go round the measured ones, each with fresh noise.
    pub(super) fn sample(&mut self, layer: &Layer, draw: Draw, y: ViewMut<'_>) -> Result<()> {
        let shape = self.tail_workspace.shape();
        let mut cutter = Cutter::writing(self.tail_workspace.view_mut(), "workspace", shape)?;
        let buffers = self.tail.cut(y.height(), &mut |dtype, shape| cutter.take(dtype, shape));
        self.tail.forward(layer.device(), buffers, y, |output| {
            layer.device().sample_outputs(SampleOutputs {
                mean: self.product.mean.view().rows(0..self.rows),
                variance: Some(self.product.variance.view().rows(0..self.rows)),
                noise: draw.noise(Purpose::Prediction, self.index),
                activation: self.tail.fused_activation,
                y: output,
            })
        })
    }
}
