//! The buffers of one pass through a model.

use super::{Draw, Estimator, Layer, Parameters, Sequential, Trace};
use crate::error::require;
use crate::ops::{OutputNoise, Score, Sum};
use crate::{Activation, DType, Device, Result, Tensor, View, ViewMut};

/// How far the latest pass has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Empty,
    /// There are outputs, but of weights that are gone.
    Stale,
    Forward,
    Scored,
    Differentiated,
}

#[derive(Debug)]
struct Activations {
    y: Tensor,
    g: Tensor,
    trace: Trace,
    /// Made when they are first needed.
    gradients: Option<Parameters<Tensor>>,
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
    layers: Vec<Activations>,
    /// For a likelihood that learns its noise: the shares of that gradient, and their sums.
    noise: Option<[Tensor; 2]>,
    rows: usize,
    stage: Stage,
}

/// A layer that the gradient has passed, and that nothing needs any more.
pub(crate) enum Arrived<'a> {
    /// Its input and `g`, for [`Layer::backward_update`].
    Fused([View<'a>; 2], &'a Trace),
    Gradients(&'a mut Parameters<Tensor>),
}

impl Tape {
    /// Makes room for `batch_size` rows.
    pub fn new(model: &Sequential, estimator: Estimator, batch_size: usize) -> Result<Self> {
        let device = model.device().clone();
        let dtype = device.precision().dtype();
        let layers = model.layers.iter().enumerate().map(|(index, layer)| {
            let zeros = |dtype| device.zeros(dtype, [batch_size, layer.spec().outputs()]);
            let y = zeros(if index + 1 == model.layers.len() { DType::F32 } else { dtype })?;
            Ok(Activations {
                y,
                g: zeros(dtype)?,
                trace: Trace::new(layer, index, estimator, batch_size)?,
                gradients: None,
            })
        });
        let layers = layers.collect::<Result<_>>()?;
        let zeros = |rows| device.zeros(DType::F32, [rows, model.outputs()]);
        let noise = if model.learns_noise() { Some([zeros(batch_size)?, zeros(1)?]) } else { None };
        Ok(Self { device, layers, noise, rows: 0, stage: Stage::Empty })
    }

    /// Runs the pruned mean network on `x`, which is preprocessed and of the precision's type.
    pub fn mean(&mut self, model: &mut Sequential, x: View<'_>) -> Result<()> {
        self.forward(model, x, None)
    }

    /// Runs the network with noise.
    pub fn sample(&mut self, model: &mut Sequential, x: View<'_>, draw: Draw) -> Result<()> {
        self.forward(model, x, Some(draw))
    }

    /// The latest outputs, in f32.
    pub fn outputs(&self) -> View<'_> {
        self.layers[self.layers.len() - 1].y.view().rows(0..self.rows)
    }

    /// The latest outputs, row by row. It waits for the device.
    pub fn outputs_to_vec(&self) -> Result<Vec<f32>> {
        self.layers[self.layers.len() - 1].y.rows_to_vec(self.rows)
    }

    /// Writes each row's loss and error under the model's likelihood to `scores` (f32, rows × 2),
    /// and keeps the gradient of the batch's mean loss. [`Loss`](crate::Loss) describes the targets.
    pub fn score(
        &mut self,
        model: &Sequential,
        targets: View<'_>,
        scores: ViewMut<'_>,
    ) -> Result<()> {
        require!(self.stage >= Stage::Forward, "`score` needs a forward pass first");
        self.check_model(model)?;
        let (last, rows) = (self.layers.len() - 1, 0..self.rows);
        let Activations { y, g, .. } = &mut self.layers[last];
        let gradient = Some((1.0 / rows.len() as f32, g.view_mut().rows(rows.clone())));
        let shares = self.noise.as_mut().map(|[shares, _]| shares.view_mut().rows(rows.clone()));
        let noise =
            model.log_variance.as_ref().map(|own| OutputNoise { log_variance: own.view(), shares });
        self.device.score(Score {
            loss: model.likelihood.loss(),
            outputs: y.view().rows(rows.clone()),
            targets,
            scores,
            gradient,
            noise,
        })?;
        if let Some([shares, sums]) = &mut self.noise {
            self.device.sum(Sum {
                values: shares.view().rows(rows),
                factors: None,
                out: sums.view_mut(),
            })?;
        }
        self.stage = Stage::Scored;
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
        (0..model.layers.len()).rev().try_for_each(|index| {
            pass_back(&mut self.layers[..=index], model, x, &mut dx, false).map(drop)
        })?;
        self.stage = Stage::Differentiated;
        Ok(())
    }

    /// As `backward`, but each layer goes to `update` once nothing needs its weights any more.
    pub(crate) fn backward_with(
        &mut self,
        model: &mut Sequential,
        x: View<'_>,
        mut dx: Option<ViewMut<'_>>,
        mut update: impl FnMut(usize, &mut Layer, Arrived<'_>) -> Result<()>,
    ) -> Result<()> {
        self.check_scored(model, x)?;
        self.stage = Stage::Stale;
        (0..model.layers.len()).rev().try_for_each(|index| {
            let arrived = pass_back(
                &mut self.layers[..=index],
                model,
                x,
                &mut dx,
                model.layers[index].fuses_update(),
            )?;
            update(index, &mut model.layers[index], arrived)
        })
    }

    fn check_scored(&self, model: &Sequential, x: View<'_>) -> Result<()> {
        require!(self.stage >= Stage::Scored, "`backward` needs `sample` and `score` first");
        require!(x.shape() == [self.rows, model.inputs()], "`x` is not the input that was sampled");
        self.check_model(model)
    }

    /// Each layer's gradients without the KL's share, once `backward` has run on the latest pass.
    pub fn gradients(&self) -> Result<impl Iterator<Item = &Parameters<Tensor>>> {
        require!(self.stage == Stage::Differentiated, "there are no gradients before `backward`");
        Ok(self.layers.iter().filter_map(|own| own.gradients.as_ref()))
    }

    /// The same, for a step that uses them up.
    pub(crate) fn spend_gradients(
        &mut self,
        model: &Sequential,
    ) -> Result<impl Iterator<Item = &mut Parameters<Tensor>> + use<'_>> {
        self.gradients().map(drop).and_then(|()| self.check_model(model))?;
        self.stage = Stage::Stale;
        Ok(self.layers.iter_mut().filter_map(|own| own.gradients.as_mut()))
    }

    /// The gradient of the likelihood's log variances, if it learns them.
    pub(crate) fn noise_gradient(&self) -> Option<View<'_>> {
        self.noise.as_ref().map(|[_, sums]| sums.view())
    }

    fn check_model(&self, model: &Sequential) -> Result<()> {
        let widths = self.layers.iter().map(|layer| layer.y.shape()[1]);
        require!(
            widths.eq(model.layers.iter().map(|layer| layer.spec().outputs()))
                && self.noise.is_some() == model.learns_noise(),
            "the tape was made for another model"
        );
        Ok(())
    }

    pub(crate) fn forward(
        &mut self,
        model: &mut Sequential,
        x: View<'_>,
        draw: Option<Draw>,
    ) -> Result<()> {
        let (rows, room) = (x.shape()[0], self.layers[0].y.shape()[0]);
        require!(rows <= room, "the batch has {rows} rows, but the tape was made for {room}");
        self.check_model(model)?;
        (self.rows, self.stage) = (0, Stage::Empty);
        let mut x = x;
        for (layer, own) in model.layers.iter_mut().zip(&mut self.layers) {
            layer.forward(x, draw, &mut own.trace, own.y.view_mut().rows(0..rows))?;
            x = own.y.view().rows(0..rows);
        }
        (self.rows, self.stage) = (rows, Stage::Forward);
        Ok(())
    }
}

/// Takes the gradient back through the last of these layers, to the one before it or to `dx`. The
/// parameters' gradients are left out if the update is `fused`.
fn pass_back<'a>(
    layers: &'a mut [Activations],
    model: &Sequential,
    x: View<'a>,
    dx: &mut Option<ViewMut<'_>>,
    fused: bool,
) -> Result<Arrived<'a>> {
    let (index, rows) = (layers.len() - 1, 0..x.shape()[0]);
    let ((earlier, own), layer) = (layers.split_at_mut(index), &model.layers[index]);
    let Activations { g, trace, gradients, .. } = &mut own[0];
    let g = g.view().rows(rows.clone());
    let (input, out) = match earlier.last_mut() {
        Some(Activations { y, g, .. }) => (
            (y.view().rows(rows.clone()), model.layers[index - 1].spec().activation),
            Some(g.view_mut().rows(rows)),
        ),
        None => ((x, Activation::Identity), dx.take()),
    };
    if fused {
        return layer
            .backward(input, g, trace, out, None)
            .map(|()| Arrived::Fused([input.0, g], trace));
    }
    let gradients = match gradients {
        Some(made) => made,
        none => none.insert(layer.gradients()?),
    };
    layer.backward(input, g, trace, out, Some(gradients)).map(|()| Arrived::Gradients(gradients))
}
