//! The three products against the reference.

use super::passes::normals;
use super::rig::{Rig, Slot, Tolerance};
use super::state::{LayerState, State};
use super::{Failure, NOISE};
use crate::ops::{
    BackwardInput, BackwardUpdate, BackwardWeight, Convolution, Flipout, Forward, PerExample,
    Sample, Sampled,
};
use crate::reference::{Matrix, formulas};
use crate::{Activation, DType, Estimator, Noise, Result, Rule, Threshold};

/// How a product is exercised.
#[derive(Clone, Copy, Debug)]
pub(super) struct Product {
    /// The output's rows and columns, and the depth of its sums.
    pub size: [usize; 3],
    /// A convolution and its batch size. They set all shapes, and of `size` only the depth counts.
    pub convolution: Option<(Convolution, usize)>,
    /// `None` for the mean.
    pub estimator: Option<Estimator>,
    pub variant: Variant,
}

/// The shapes of a layer's input, output, weights, and signs on its inputs.
#[derive(Clone, Copy)]
struct Shapes {
    x: [usize; 2],
    y: [usize; 2],
    w: [usize; 2],
    signs: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variant {
    /// Random operands and f32 outputs, with every optional operand.
    Full,
    /// Random operands and outputs of the precision's type, with this activation and no optional
    /// operand.
    Bare(Activation),
    /// Small integers, whose products are exact at every precision. Gradients are added to others.
    Integers,
}

/// The operands of a layer's noise. Each estimator reads some of them.
struct Noisy {
    estimator: Option<Estimator>,
    s: Slot,
    delta: Slot,
    weight_r: Slot,
    input_signs: Slot,
    r: Slot,
}

impl Noisy {
    fn sampled(&self) -> Sampled<'_> {
        let r = self.r.view();
        let weight_r = self.weight_r.view();
        let flips = Flipout {
            delta: self.delta.view(),
            input_signs: self.input_signs.view(),
            output_signs: r,
        };
        match self.estimator {
            None => Sampled::Mean,
            Some(Estimator::Lrt) => Sampled::Lrt { r },
            Some(Estimator::Shared) => Sampled::Shared { weight_r },
            Some(Estimator::Flipout) => Sampled::Flipout { flips, weight_r },
            Some(Estimator::PerExample) => Sampled::PerExample(NOISE),
        }
    }
}

impl Product {
    /// The size of values whose products with others of size 1 sum to about 1.
    fn small(self) -> f64 {
        (self.size[2].max(1) as f64).powf(-0.5)
    }

    fn values(self, rig: &mut Rig, shape: [usize; 2], size: f64) -> Matrix {
        if self.variant == Variant::Integers {
            rig.integers(shape, -3..4)
        } else {
            rig.normals(shape, size)
        }
    }

    /// With a ReLU, most values are zero, as gradients behind one and pruned weights are.
    fn sparse_operand(self, rig: &mut Rig, shape: [usize; 2], size: f64) -> Result<Slot> {
        let floor = if self.activation() == Activation::Relu { size } else { 0.0 };
        let values = self
            .values(rig, shape, size)
            .map(|value| if value.abs() < floor { 0.0 } else { value });
        rig.place(rig.dtype(), &values)
    }

    fn operand(self, rig: &mut Rig, shape: [usize; 2], size: f64) -> Result<Slot> {
        let values = self.values(rig, shape, size);
        rig.place(rig.dtype(), &values)
    }

    fn shapes(self, [batch, outputs, inputs]: [usize; 3]) -> Shapes {
        let Some((of, batch)) = self.convolution else {
            return Shapes {
                x: [batch, inputs],
                y: [batch, outputs],
                w: [outputs, inputs],
                signs: [batch, inputs],
            };
        };
        let [x, y] = [of.input, of.output()].map(|image| [batch, image.iter().product()]);
        Shapes { x, y, w: of.weights(), signs: [batch, of.input[0]] }
    }

    fn geometry(self) -> Option<Convolution> {
        self.convolution.map(|(geometry, _)| geometry)
    }

    fn noisy(self, rig: &mut Rig, shapes: Shapes, variance: f64) -> Result<Noisy> {
        let weights = shapes.w;
        let s = match self.variant {
            Variant::Integers => rig.integers(weights, 0..4),
            _ => rig.normals(weights, 1.0).map(|log| log.exp() * variance),
        };
        let s = rig.place(rig.noise_dtype(), &s)?;
        let mut operand = |shape, size| {
            let values = self.values(rig, shape, size);
            rig.place(rig.noise_dtype(), &values)
        };
        let flips = self.estimator == Some(Estimator::Flipout);
        Ok(Noisy {
            estimator: self.estimator,
            s,
            delta: operand(weights, self.small())?,
            weight_r: operand(weights, 1.0)?,
            input_signs: operand(shapes.signs, 1.0)?,
            r: operand(if flips { [shapes.y[0], weights[0]] } else { shapes.y }, 1.0)?,
        })
    }

    fn activation(self) -> Activation {
        if let Variant::Bare(activation) = self.variant { activation } else { Activation::Identity }
    }

    fn has_options(self) -> bool {
        !matches!(self.variant, Variant::Bare(_))
    }

    fn output_dtype(self, rig: &Rig) -> DType {
        if self.has_options() { DType::F32 } else { rig.dtype() }
    }

    /// For an output that holds normal values only if the estimator is one of `noisy`.
    fn tolerance(self, noisy: &[Estimator]) -> Tolerance {
        let exact = self.variant == Variant::Integers
            && self.estimator.is_none_or(|own| !noisy.contains(&own));
        if exact { Tolerance::Exact } else { Tolerance::Product }
    }

    /// `Shared` shows the mean on its own, and `r` the variance.
    pub(super) fn forward(self, rig: &mut Rig) -> Result<(), Failure> {
        let shapes = self.shapes(self.size);
        let x = self.operand(rig, shapes.x, 1.0)?;
        let w = self.sparse_operand(rig, shapes.w, self.small())?;
        let noisy = self.noisy(rig, shapes, self.small().powi(2))?;
        let bias = self.values(rig, [1, shapes.w[0]], 1.0);
        let bias = rig.place(DType::F32, &bias)?;
        let blank = || rig.blank(self.output_dtype(rig), shapes.y);
        let mut y = blank()?;
        let mut r = blank()?;
        let noise = Noise {
            row_offset: NOISE.row_offset / self.geometry().map_or(1, |of| of.positions() as u32),
            ..NOISE
        };
        let s = noisy.s.view();
        let sample = match noisy.sampled() {
            Sampled::Lrt { .. } => {
                Some(Sample::Lrt { s, noise, r: self.has_options().then(|| r.view_mut()) })
            }
            Sampled::Mean | Sampled::Shared { .. } => None,
            Sampled::Flipout { flips, .. } => Some(Sample::Flipout(flips)),
            Sampled::PerExample(noise) => Some(Sample::PerExample(PerExample { s, noise })),
        };
        let bias = self.has_options().then(|| bias.view());
        let activation = self.activation();
        rig.device.forward(Forward {
            convolution: self.geometry(),
            x: x.view(),
            w: w.view(),
            bias,
            sample,
            activation,
            y: y.view_mut(),
        })?;
        rig.collect("y", &y, self.tolerance(&[Estimator::Lrt, Estimator::PerExample]))?;
        if self.has_options() && self.estimator == Some(Estimator::Lrt) {
            rig.collect("r", &r, Tolerance::Product)?;
        }
        Ok(())
    }

    pub(super) fn backward_input(self, rig: &mut Rig) -> Result<(), Failure> {
        let [batch, inputs, outputs] = self.size;
        let input_activation = self.activation();
        let shapes = self.shapes([batch, outputs, inputs]);
        let g = self.sparse_operand(rig, shapes.y, 1.0)?;
        let w = self.operand(rig, shapes.w, self.small())?;
        let variance =
            self.small().powi(if self.estimator == Some(Estimator::Lrt) { 1 } else { 2 });
        let noisy = self.noisy(rig, shapes, variance)?;
        let x = self.values(rig, shapes.x, 0.5).map(|x| formulas::activate(input_activation, x));
        let mut dx = rig.blank(self.output_dtype(rig), shapes.x)?;
        rig.device.backward_input(BackwardInput {
            convolution: self.geometry(),
            g: g.view(),
            w: w.view(),
            x: rig.place(rig.dtype(), &x)?.view(),
            s: noisy.s.view(),
            sampled: noisy.sampled(),
            input_activation,
            dx: dx.view_mut(),
        })?;
        rig.collect("dx", &dx, self.tolerance(&[Estimator::PerExample]))
    }

    pub(super) fn backward_weight(self, rig: &mut Rig) -> Result<(), Failure> {
        let [outputs, inputs, batch] = self.size;
        let shapes = self.shapes([batch, outputs, inputs]);
        let g = self.sparse_operand(rig, shapes.y, self.small())?;
        let x = self.operand(rig, shapes.x, 1.0)?;
        let noisy = self.noisy(rig, shapes, 1.0)?;
        let accumulate = self.variant == Variant::Integers;
        let mut output = |shape| {
            let before =
                rig.integers(shape, -3..4).map(|value| if accumulate { value } else { f64::NAN });
            rig.place(DType::F32, &before)
        };
        let mut dw = output(shapes.w)?;
        let mut ds = output(shapes.w)?;
        let mut db = output([1, shapes.w[0]])?;
        let wants_ds = self.has_options() || self.estimator.is_some();
        rig.device.backward_weight(BackwardWeight {
            convolution: self.geometry(),
            g: g.view(),
            x: x.view(),
            s: noisy.s.view(),
            sampled: noisy.sampled(),
            dw: dw.view_mut(),
            ds: wants_ds.then(|| ds.view_mut()),
            accumulate,
            db: self.has_options().then(|| db.view_mut()),
        })?;
        rig.collect("dw", &dw, self.tolerance(&[]))?;
        if wants_ds {
            rig.collect("ds", &ds, self.tolerance(&[Estimator::PerExample]))?;
        }
        if self.has_options() {
            rig.collect("db", &db, self.tolerance(&[]))?;
        }
        Ok(())
    }

    /// The first moments show the gradients.
    pub(super) fn backward_update(self, rig: &mut Rig) -> Result<(), Failure> {
        let [outputs, inputs, batch] = self.size;
        let this = if self.variant == Variant::Integers {
            Self { variant: Variant::Full, ..self }
        } else {
            self
        };
        let g = this.sparse_operand(rig, [batch, outputs], self.small())?;
        let x = this.operand(rig, [batch, inputs], 1.0)?;
        let noisy = this.noisy(rig, this.shapes([batch, outputs, inputs]), 1.0)?;
        let rule =
            if self.variant == Variant::Full { Rule::ADAM } else { Rule::Sgd { momentum: 0.9 } };
        let mut layer = LayerState::new(rig, [outputs, inputs], rule)?;
        let bias = normals(rig, [1, outputs])?;
        let mut bias = State::new(rig, bias, rule)?;
        let variances = rig.integers([outputs, inputs], 1..5);
        layer.s = rig.place(rig.noise_dtype(), &variances)?;
        rig.device.backward_update(BackwardUpdate {
            g: g.view(),
            x: x.view(),
            sampled: noisy.sampled(),
            update: layer.step(Some(Threshold::default())),
            bias: self.has_options().then(|| bias.parameter()),
        })?;
        let tolerance = Tolerance::Each { relative: 5e-4, floor: 1.0 };
        layer.collect(rig, tolerance)?;
        bias.collect(rig, "bias", tolerance)
    }
}
