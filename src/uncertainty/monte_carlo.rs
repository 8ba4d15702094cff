//! Many samples of a network's outputs, with the work that they share done once.

use std::ops::Range;

use crate::nn::{Layer, Parameters, Snapshot, Trace, rows_at_once};
use crate::ops::{Forward, Operands, Posterior, Prepare, SampleOutputs, Sum, Variance};
use crate::train::Feed;
use crate::{
    Activation, DType, Dataset, Device, Draw, Estimator, Method, Precision, Purpose, Result, Spec,
    Tensor, View, ViewMut,
};

/// The most rows in a pass. Fewer examples go in several copies, each with noise of its own.
const ROWS: usize = 512;

/// A linear layer with Gaussian weights, taken apart so that one mean and variance serve many samples.
/// Unlike a training pass, it gives each row its own sample of the bias.
struct Gaussian {
    device: Device,
    spec: Spec,
    /// For the mean, and for the variance.
    weights: [Tensor; 2],
    biases: [Option<Tensor>; 2],
    moments: [Tensor; 2],
    squares: Tensor,
    rows: usize,
}

impl Gaussian {
    fn new(device: &Device, spec: Spec, own: &Parameters, rows: usize) -> Result<Option<Self>> {
        if spec.method.variance().is_none() {
            return Ok(None);
        }
        let own = own
            .as_ref()
            .zip(spec.shapes())
            .try_map(|(values, shape)| device.tensor(values, shape))?;
        let zeros = |shape| device.zeros(DType::F32, shape);
        let operands = |posterior: Posterior<'_>, mask| {
            let [mut w, mut s] = [zeros(posterior.theta.shape())?, zeros(posterior.theta.shape())?];
            device
                .prepare(Prepare {
                    posterior,
                    mask,
                    operands: Operands { w: w.view_mut(), s: s.view_mut() },
                })
                .map(|()| [w, s])
        };
        let views = own.as_ref().map(Tensor::view);
        let Some(posterior) = spec.posterior(views) else { return Ok(None) };
        let weights = operands(posterior, spec.mask(true))?;
        let bias = views
            .bias
            .zip(views.bias_spread)
            .map(|(theta, spread)| {
                operands(Posterior { theta, spread, variance: Variance::Softplus }, None)
            })
            .transpose()?;
        let outputs = [rows, spec.outputs()];
        Ok(Some(Self {
            device: device.clone(),
            spec,
            weights,
            biases: bias.map_or([own.bias, None], |both| both.map(Some)),
            moments: [zeros(outputs)?, zeros(outputs)?],
            squares: zeros([rows, spec.inputs()])?,
            rows: 0,
        }))
    }

    fn measure(&mut self, x: View<'_>) -> Result<()> {
        self.rows = x.shape()[0];
        let mut squares = self.squares.view_mut().rows(0..self.rows);
        self.device.sum(Sum { values: x, factors: Some(x), out: squares.reborrow() })?;
        [x, squares.view()].into_iter().enumerate().try_for_each(|(which, x)| {
            self.device.forward(Forward {
                convolution: None,
                x,
                w: self.weights[which].view(),
                bias: self.biases[which].as_ref().map(Tensor::view),
                sample: None,
                activation: Activation::Identity,
                y: self.moments[which].view_mut().rows(0..self.rows),
            })
        })
    }

    fn sample(&mut self, noise: crate::Noise, y: ViewMut<'_>) -> Result<()> {
        let [mean, variance] =
            self.moments.each_ref().map(|moment| moment.view().rows(0..self.rows));
        let activation = self.spec.activation;
        self.device.sample_outputs(SampleOutputs {
            mean,
            variance: Some(variance),
            noise,
            activation,
            y,
        })
    }
}

/// LRT would let each position of a convolution meet a sample of its own.
fn draws_weights(spec: &Spec) -> bool {
    spec.convolution().is_some() && spec.method.variance().is_some()
}

enum Stage {
    Whole(Box<(Layer, Trace)>),
    Gaussian(Box<Gaussian>),
}

/// Runs layers from place `first` on, each into its own tensor.
fn run<'a>(
    stages: &'a mut [(Stage, Tensor)],
    first: usize,
    mut x: View<'a>,
    draw: Option<Draw>,
) -> Result<View<'a>> {
    for (index, (stage, y)) in (first..).zip(stages) {
        let mut y = y.view_mut().rows(0..x.shape()[0]);
        match stage {
            Stage::Whole(own) => own.0.forward(x, draw, &mut own.1, y.reborrow())?,
            Stage::Gaussian(own) => {
                own.measure(x)?;
                own.sample(
                    draw.unwrap_or_default().noise(Purpose::Prediction, index),
                    y.reborrow(),
                )?;
            }
        }
        x = y.into_view();
    }
    Ok(x)
}

/// Makes `samples` outputs of each example, or one if the network has no noise. `visit` gets some
/// examples, and rows of outputs that go round them as often as it takes.
pub(super) fn sample(
    device: &Device,
    model: &Snapshot,
    data: &Dataset,
    [samples, seed]: [u64; 2],
    visit: &mut dyn FnMut(Range<usize>, &[f32]),
) -> Result<()> {
    let (device, specs, examples) =
        (&device.with_precision(Precision::F32)?, model.specs(), data.examples());
    let first = specs.iter().position(|spec| spec.method != Method::Dense).unwrap_or(specs.len());
    let samples = if first == specs.len() { 1 } else { samples as usize };
    let most = rows_at_once(&specs, ROWS);
    // All rows of a pass share its draw of a convolution's weights.
    let has_draws = specs.iter().any(draws_weights);
    let copies = if has_draws { 1 } else { (most / examples).clamp(1, samples) };
    let rows = examples.min(most) * copies;
    let mut feed =
        Feed::new(device, specs[0].inputs(), model.preprocessing.as_ref(), data, None, most)?;
    let stage = |(index, (spec, own)): (usize, &(Spec, Parameters))| {
        let apart = (index == first || spec.shapes().bias_spread.is_some()) && !draws_weights(spec);
        let estimator = if draws_weights(spec) { Estimator::Shared } else { Estimator::Lrt };
        let stage =
            match apart.then(|| Gaussian::new(device, *spec, own, rows)).transpose()?.flatten() {
                Some(gaussian) => Stage::Gaussian(gaussian.into()),
                None => {
                    let layer = Layer::new(device, *spec, own)?;
                    let trace = Trace::new(&layer, index, estimator, rows)?;
                    Stage::Whole((layer, trace).into())
                }
            };
        Ok((stage, device.zeros(DType::F32, [rows, spec.outputs()])?))
    };
    let mut stages = model.layers.iter().enumerate().map(stage).collect::<Result<Vec<_>>>()?;
    let mut repeated = device.zeros(
        DType::F32,
        [if copies > 1 { rows } else { 0 }, specs.get(first).map_or(0, Spec::inputs)],
    )?;
    // Training has used the seed's own noise.
    let seed = Purpose::Prediction.key(seed, 0);
    for start in (0..examples).step_by(most) {
        let (shared, noisy) = stages.split_at_mut(first);
        let x = run(shared, 0, feed.batch(start..start + most)?, None)?;
        let batch = x.shape()[0];
        if let Some((Stage::Gaussian(own), _)) = noisy.first_mut() {
            own.measure(x)?;
        }
        let x = if copies > 1 && matches!(noisy[0].0, Stage::Whole(_)) {
            device.sample_outputs(SampleOutputs {
                mean: x,
                variance: None,
                noise: <_>::default(),
                activation: Activation::Identity,
                y: repeated.view_mut(),
            })?;
            repeated.view()
        } else {
            x
        };
        if noisy.is_empty() {
            visit(start..start + batch, &stages[first - 1].1.rows_to_vec(batch)?);
            continue;
        }
        for (index, done) in (0..).zip((0..samples).step_by(copies)) {
            let (draw, rows) = (
                Draw { seed, index, row_offset: start as u32 },
                batch * copies.min(samples - done),
            );
            device.graph(|| match noisy {
                [(Stage::Gaussian(own), y), rest @ ..] => {
                    own.sample(draw.noise(Purpose::Prediction, first), y.view_mut().rows(0..rows))?;
                    run(rest, first + 1, y.view().rows(0..rows), Some(draw)).map(drop)
                }
                _ => run(noisy, first, x.rows(0..rows), Some(draw)).map(drop),
            })?;
            visit(start..start + batch, &noisy[noisy.len() - 1].1.rows_to_vec(rows)?);
        }
    }
    Ok(())
}
