//! The derivatives of a plain network's outputs by its parameters, example by example.

use std::ops::Range;

use super::factored::EXAMPLES;
use crate::nn::{Layer, Snapshot, rows_at_once};
use crate::train::Feed;
use crate::{Dataset, Device, Estimator, Precision, Result, Sequential, Tape, View};

/// About this many rows of the Jacobian are made at a time.
const ROWS: usize = 1024;

/// One layer's part of the gradient of one direction, for a batch.
pub(super) enum Part<'a> {
    /// Each example's gradient is the outer product of its rows of `g` and of `x`, then `g` itself.
    Linear { x: &'a [f32], g: &'a [f32] },
    /// One example's gradient of the weights and then of the bias.
    Convolution { example: usize, gradient: &'a [f32] },
}

/// A network on a data set, one batch at a time.
pub(super) struct Jacobian {
    model: Sequential,
    tape: Tape,
    feed: Feed,
}

impl Jacobian {
    /// The model's layers are dense.
    pub(super) fn new(device: &Device, model: &Snapshot, data: &Dataset) -> Result<Self> {
        let most = match ROWS / model.outputs() {
            few @ ..EXAMPLES => few.max(1),
            many => many.min(256).next_multiple_of(EXAMPLES),
        };
        let batch_size = rows_at_once(&model.specs(), most).min(data.examples());
        let model = Sequential::from_snapshot(&device.with_precision(Precision::F32)?, model)?;
        Ok(Self {
            tape: Tape::new(&model, Estimator::Lrt, batch_size)?,
            feed: Feed::new(model.ends(), data, batch_size)?,
            model,
        })
    }

    pub(super) fn batches(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.feed.batches()
    }

    /// Returns the outputs of one of the batches.
    pub(super) fn forward(&mut self, examples: Range<usize>) -> Result<Vec<f32>> {
        self.tape.mean(&mut self.model, self.feed.batch(examples)?)?;
        self.tape.outputs_to_vec()
    }

    /// Takes each direction, a matrix like the latest outputs, back through the network. `visit` gets
    /// the numbers of the direction and of the layer, for the layers that are `wanted`.
    pub(super) fn backward(
        &mut self,
        directions: &[Vec<f32>],
        wanted: &[bool],
        mut visit: impl FnMut(usize, usize, Part<'_>),
    ) -> Result<()> {
        let device = self.model.device();
        let batch = self.feed.latest(self.tape.outputs().height());
        let lowest = wanted.iter().take_while(|&&is_wanted| !is_wanted).count();
        // A layer's input is the same for every direction.
        let mut inputs = vec![Vec::new(); wanted.len()];
        for (number, direction) in directions.iter().enumerate() {
            self.tape.pull_back(&self.model, batch, direction, lowest, |index, x, g| {
                let layer = &self.model.layers()[index];
                if !wanted[index] {
                    return Ok(());
                }
                if layer.spec().convolution().is_some() {
                    return visit_each_example(layer, x, g, |part| visit(number, index, part));
                }
                if number == 0 {
                    inputs[index] = device.read(x)?;
                }
                visit(number, index, Part::Linear { x: &inputs[index], g: &device.read(g)? });
                Ok(())
            })?;
        }
        Ok(())
    }
}

fn visit_each_example(
    layer: &Layer,
    x: View<'_>,
    g: View<'_>,
    mut visit: impl FnMut(Part<'_>),
) -> Result<()> {
    let mut gradients = layer.gradients()?;
    for example in 0..x.height() {
        let row = example..example + 1;
        layer.mean_gradients(x.rows(row.clone()), g.rows(row), &mut gradients)?;
        let mut gradient = gradients.theta.to_vec()?;
        if let Some(bias) = &gradients.bias {
            gradient.extend(bias.to_vec::<f32>()?);
        }
        visit(Part::Convolution { example, gradient: &gradient });
    }
    Ok(())
}
