//! The derivatives of a plain network's outputs by its parameters, example by example.

use std::ops::Range;

use super::factored::EXAMPLES;
use crate::nn::{Snapshot, rows_at_once};
use crate::ops::{BackwardInput, BackwardWeight, Forward, MaxPool, MaxPoolBackward, Sampled};
use crate::train::Feed;
use crate::{Activation, DType, Dataset, Device, Loss, Precision, Result, Spec, Tensor};

/// About this many rows of the Jacobian are made at a time.
const ROWS: usize = 1024;

struct Stage {
    spec: Spec,
    w: Tensor,
    bias: Option<Tensor>,
    /// The output and its gradient, which has been taken back through the activation.
    output: [Tensor; 2],
    /// The same before pooling.
    unpooled: Option<[Tensor; 2]>,
}

/// One layer's part of the gradient of one direction, for a batch.
pub(super) enum Part<'a> {
    /// Each example's gradient is the outer product of its rows of `g` and of `x`, then `g` itself.
    Linear { x: &'a [f32], g: &'a [f32] },
    /// One example's gradient of the weights and then of the bias.
    Convolution { example: usize, gradient: &'a [f32] },
}

/// A network on a data set, one batch at a time.
pub(super) struct Jacobian {
    device: Device,
    feed: Feed,
    stages: Vec<Stage>,
    examples: usize,
    batch: usize,
}

impl Jacobian {
    /// The model's layers are dense.
    pub(super) fn new(device: &Device, model: &Snapshot, data: &Dataset) -> Result<Self> {
        let (device, [inputs, outputs]) = (device.with_precision(Precision::F32)?, model.widths());
        let most = match ROWS / outputs {
            few @ ..EXAMPLES => few.max(1),
            many => many.min(256).next_multiple_of(EXAMPLES),
        };
        let batch = rows_at_once(&model.specs(), most).min(data.examples());
        let pair = |cols| {
            Ok::<_, crate::Error>([
                device.zeros(DType::F32, [batch, cols])?,
                device.zeros(DType::F32, [batch, cols])?,
            ])
        };
        let stages = model.layers.iter().map(|(spec, own)| {
            Ok(Stage {
                spec: *spec,
                w: device.tensor(&own.theta, spec.weights())?,
                bias: own
                    .bias
                    .as_ref()
                    .map(|bias| device.tensor(bias, [1, bias.len()]))
                    .transpose()?,
                output: pair(spec.outputs())?,
                unpooled: spec.pool.map(|_| pair(spec.unpooled().iter().product())).transpose()?,
            })
        });
        let (stages, feed) = (
            stages.collect::<Result<_>>()?,
            Feed::new(&device, inputs, model.preprocessing.as_ref(), data, None, batch)?,
        );
        Ok(Self { device, feed, stages, examples: data.examples(), batch })
    }

    pub(super) fn batches(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Self { examples, batch, .. } = *self;
        (0..examples).step_by(batch).map(move |start| start..examples.min(start + batch))
    }

    /// Returns the outputs of one of the batches.
    pub(super) fn forward(&mut self, examples: Range<usize>) -> Result<Vec<f32>> {
        let (rows, mut x) = (0..examples.len(), self.feed.batch(examples)?);
        for Stage { spec, w, bias, output: [y, _], unpooled } in &mut self.stages {
            let out =
                unpooled.as_mut().map_or(&mut *y, |[own, _]| own).view_mut().rows(rows.clone());
            let (convolution, bias) = (spec.convolution(), bias.as_ref().map(Tensor::view));
            self.device.forward(Forward {
                convolution,
                x,
                w: w.view(),
                bias,
                sample: None,
                activation: spec.activation,
                y: out,
            })?;
            if let Some(([own, _], pooling)) = unpooled.as_ref().zip(spec.pooling()) {
                self.device.max_pool(MaxPool {
                    pooling,
                    x: own.view().rows(rows.clone()),
                    y: y.view_mut().rows(rows.clone()),
                })?;
            }
            x = y.view().rows(rows.clone());
        }
        self.stages[self.stages.len() - 1].output[0].rows_to_vec(rows.len())
    }

    /// Takes each direction, a matrix like the latest outputs, back through the network. `visit` gets
    /// the numbers of the direction and of the layer, for the layers that are `wanted`.
    pub(super) fn backward(
        &mut self,
        directions: &[Vec<f32>],
        wanted: &[bool],
        mut visit: impl FnMut(usize, usize, Part<'_>),
    ) -> Result<()> {
        let (device, last, lowest) = (
            &self.device,
            self.stages.len() - 1,
            wanted.iter().position(|&own| own).unwrap_or(wanted.len()),
        );
        let mut inputs = vec![Vec::new(); wanted.len()];
        for (number, direction) in directions.iter().enumerate() {
            let (outputs, mut padded) = (self.stages[last].spec.outputs(), direction.clone());
            let rows = direction.len() / outputs;
            padded.resize(self.batch * outputs, 0.0);
            self.stages[last].output[1].write(&padded)?;
            for index in (lowest..=last).rev() {
                let (earlier, own) = self.stages.split_at_mut(index);
                let Stage { spec, w, output: [_, g], unpooled, .. } = &mut own[0];
                let (mut g, convolution) = (&*g, spec.convolution());
                if let Some(([x, dx], pooling)) = unpooled.as_mut().zip(spec.pooling()) {
                    let [x, pooled] = [&*x, g].map(|all| all.view().rows(0..rows));
                    device.max_pool_backward(MaxPoolBackward {
                        pooling,
                        x,
                        g: pooled,
                        dx: dx.view_mut().rows(0..rows),
                    })?;
                    g = dx;
                }
                let (x, dx, input_activation) = match earlier.last_mut() {
                    Some(Stage { spec, output: [y, dx], .. }) => {
                        (&*y, (index > lowest).then_some(dx), spec.activation)
                    }
                    None => (self.feed.latest(), None, Activation::Identity),
                };
                let (w, sampled) = (w.view(), Sampled::Mean);
                if let Some(dx) = dx {
                    let [g, x] = [g, x].map(|all| all.view().rows(0..rows));
                    device.backward_input(BackwardInput {
                        convolution,
                        g,
                        w,
                        s: w,
                        x,
                        sampled,
                        input_activation,
                        dx: dx.view_mut().rows(0..rows),
                    })?;
                }
                if wanted[index] && convolution.is_none() {
                    if number == 0 {
                        inputs[index] = x.rows_to_vec(rows)?;
                    }
                    visit(
                        number,
                        index,
                        Part::Linear { x: &inputs[index], g: &g.rows_to_vec(rows)? },
                    );
                } else if wanted[index] {
                    let (mut dw, mut db) = (
                        device.zeros(DType::F32, w.shape())?,
                        device.zeros(DType::F32, [1, w.shape()[0]])?,
                    );
                    for example in 0..rows {
                        let [g, x] = [g, x].map(|all| all.view().rows(example..example + 1));
                        device.backward_weight(BackwardWeight {
                            convolution,
                            g,
                            x,
                            s: w,
                            sampled,
                            dw: dw.view_mut(),
                            ds: None,
                            db: Some(db.view_mut()),
                            accumulate: false,
                        })?;
                        let gradient = [dw.to_vec()?, db.to_vec()?].concat();
                        visit(
                            number,
                            index,
                            Part::Convolution { example, gradient: &gradient[..spec.flat_len()] },
                        );
                    }
                }
            }
        }
        Ok(())
    }
}

/// For each output, the direction that has this multiple of it alone.
pub(super) fn axes(rows: usize, width: usize, length: impl Fn(usize) -> f64) -> Vec<Vec<f32>> {
    let axis = |j| {
        (0..rows * width).map(|at| if at % width == j { length(at) as f32 } else { 0.0 }).collect()
    };
    (0..width).map(axis).collect()
}

/// Directions whose outer products add up to each row's Hessian of the loss by the outputs.
pub(super) fn hessian_roots(model: &Snapshot, outputs: &[f32]) -> Vec<Vec<f32>> {
    let (width, noise) = (model.widths()[1], model.likelihood.variances());
    let rows = outputs.len() / width;
    match model.likelihood.loss() {
        Loss::SquaredError => axes(rows, width, |at| noise[at % width].sqrt().recip()),
        Loss::Bernoulli => axes(rows, width, |at| 0.5 / (0.5 * f64::from(outputs[at])).cosh()),
        Loss::CrossEntropy => {
            // diag(p) − p·pᵀ has a Cholesky factor in closed form, and one column fewer than p.
            let mut roots = vec![vec![0.0; outputs.len()]; width - 1];
            for (row, logits) in outputs.chunks(width).enumerate() {
                let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let odds: Vec<_> =
                    logits.iter().map(|&y| (f64::from(y) - f64::from(top)).exp()).collect();
                let (total, mut after) = (odds.iter().sum::<f64>(), odds[width - 1]);
                for (k, root) in roots.iter_mut().enumerate().rev() {
                    let (own, root) = (odds[k], &mut root[row * width..][..width]);
                    // Any less cannot show beside a prior, and would fill the pass with subnormals.
                    let length = (own / total * (after / (own + after))).sqrt();
                    if length > 1e-12 {
                        root[k] = length as f32;
                        (k + 1..width).for_each(|j| root[j] = (-length * odds[j] / after) as f32);
                    }
                    after += own;
                }
            }
            roots
        }
    }
}
