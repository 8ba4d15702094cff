//! Dropout, activations, pooling, sums and conversion against the reference.

use super::passes::{Pass, normals};
use super::rig::{Rig, Slot, Tolerance};
use super::{Failure, NOISE};
use crate::ops::{
    Activate, ActivateBackward, AveragePool, AveragePoolBackward, Convert, Dropout,
    DropoutBackward, Mask, MaxPool, MaxPoolBackward, Pooling, SampleOutputs, Sum, TransposeRows,
    Window,
};
use crate::{Activation, DType, Result};

pub(super) const ALL: [(&str, Pass); 6] = [
    ("activate", activate),
    ("dropout", dropout),
    ("sample_outputs", sample_outputs),
    ("sum", sum),
    ("convert", convert),
    ("transpose_rows", transpose_rows),
];

fn integers(rig: &mut Rig, shape: [usize; 2]) -> Result<Slot> {
    let values = rig.integers(shape, -3..4);
    rig.place(rig.dtype(), &values)
}

/// A divisor of `cols`, which is not 1 if there is a small one.
fn some_divisor(cols: usize) -> usize {
    (2..8).rev().find(|divisor| cols.is_multiple_of(*divisor)).unwrap_or(1)
}

fn dropout(rig: &mut Rig, shape @ [_, cols]: [usize; 2]) -> Result<(), Failure> {
    let each = normals(rig, [1, cols])?;
    let shared = normals(rig, [1, some_divisor(cols)])?;
    let [each, shared] = [&each, &shared].map(|all| Mask::Learned { log_alpha: all.view() });
    let masks = [Mask::Binary { rate: 0.3 }, each, Mask::Gaussian { rate: 0.6 }, shared];
    let activations = [Activation::Relu, Activation::Tanh, Activation::Identity, Activation::Relu];
    for (mask, input_activation) in
        masks.into_iter().zip(activations).take(if shape[0] * cols > 100_000 { 1 } else { 4 })
    {
        let x = integers(rig, shape)?;
        let g = integers(rig, shape)?;
        let mut y = rig.blank(rig.dtype(), shape)?;
        let mut dx = rig.blank(DType::F32, shape)?;
        let mut shares = rig.blank(DType::F32, shape)?;
        let x = x.view();
        let g = g.view();
        let learned = matches!(mask, Mask::Learned { .. });
        rig.device.dropout(Dropout { mask, noise: NOISE, x, y: y.view_mut() })?;
        let wanted = learned.then(|| shares.view_mut());
        rig.device.dropout_backward(DropoutBackward {
            mask,
            noise: NOISE,
            x,
            input_activation,
            g,
            dx: dx.view_mut(),
            shares: wanted,
        })?;
        let tolerance = Tolerance::Each { relative: 1e-5, floor: 10.0 };
        rig.collect("y", &y, tolerance)?;
        rig.collect("dx", &dx, tolerance)?;
        if learned {
            rig.collect("shares", &shares, tolerance)?;
        }
    }
    Ok(())
}

fn sample_outputs(rig: &mut Rig, shape @ [rows, cols]: [usize; 2]) -> Result<(), Failure> {
    let moments = [rows / some_divisor(rows), cols];
    let mean = normals(rig, moments)?;
    let variance = rig.integers(moments, 0..4);
    let variance = rig.place(DType::F32, &variance)?;
    for (activation, variance) in
        [(Activation::Relu, Some(variance.view())), (Activation::Tanh, None)]
    {
        let mut y = rig.blank(DType::F32, shape)?;
        rig.device.sample_outputs(SampleOutputs {
            mean: mean.view(),
            variance,
            noise: NOISE,
            activation,
            y: y.view_mut(),
        })?;
        rig.collect("y", &y, Tolerance::Each { relative: 1e-5, floor: 10.0 })?;
    }
    Ok(())
}

fn activate(rig: &mut Rig, shape @ [rows, cols]: [usize; 2]) -> Result<(), Failure> {
    let activations = [Activation::Gelu, Activation::Relu, Activation::Tanh];
    for activation in activations.into_iter().take(if rows * cols > 20_000 { 1 } else { 3 }) {
        let x = normals(rig, shape)?;
        let g = integers(rig, shape)?;
        let mut y = rig.blank(rig.dtype(), shape)?;
        let mut dx = rig.blank(DType::F32, shape)?;
        let x = x.view();
        rig.device.activate(Activate { activation, x, y: y.view_mut() })?;
        rig.device.activate_backward(ActivateBackward {
            activation,
            x,
            g: g.view(),
            dx: dx.view_mut(),
        })?;
        let tolerance = Tolerance::Each { relative: 1e-5, floor: 1.0 };
        rig.collect("y", &y, tolerance)?;
        rig.collect("dx", &dx, tolerance)?;
    }
    Ok(())
}

/// The geometry loses its dilation.
pub(super) fn average_pool(rig: &mut Rig, pooling: Pooling) -> Result<(), Failure> {
    let pooling = Pooling { window: Window { dilation: [1; 2], ..pooling.window }, ..pooling };
    let [inputs, outputs] =
        [pooling.input, pooling.output()].map(|image| [3, image.iter().product()]);
    let x = integers(rig, inputs)?;
    let g = integers(rig, outputs)?;
    let mut y = rig.blank(rig.dtype(), outputs)?;
    let mut dx = rig.blank(rig.dtype(), inputs)?;
    rig.device.average_pool(AveragePool { pooling, x: x.view(), y: y.view_mut() })?;
    rig.device.average_pool_backward(AveragePoolBackward {
        pooling,
        g: g.view(),
        dx: dx.view_mut(),
    })?;
    let tolerance = Tolerance::Each { relative: 1e-6, floor: 3.0 };
    rig.collect("y", &y, tolerance)?;
    rig.collect("dx", &dx, tolerance)
}

/// Small integers make ties in most windows.
pub(super) fn max_pool(rig: &mut Rig, pooling: Pooling) -> Result<(), Failure> {
    let [inputs, outputs] =
        [pooling.input, pooling.output()].map(|image| [3, image.iter().product()]);
    let x = integers(rig, inputs)?;
    let g = integers(rig, outputs)?;
    let mut y = rig.blank(rig.dtype(), outputs)?;
    let mut dx = rig.blank(rig.dtype(), inputs)?;
    rig.device.max_pool(MaxPool { pooling, x: x.view(), y: y.view_mut() })?;
    rig.device.max_pool_backward(MaxPoolBackward {
        pooling,
        x: x.view(),
        g: g.view(),
        dx: dx.view_mut(),
    })?;
    rig.collect("y", &y, Tolerance::Exact)?;
    rig.collect("dx", &dx, Tolerance::Exact)
}

fn sum(rig: &mut Rig, shape @ [rows, cols]: [usize; 2]) -> Result<(), Failure> {
    let [values, factors] = [(); 2].map(|()| rig.integers(shape, -3..4));
    let values = rig.place(DType::F32, &values)?;
    let factors = rig.place(DType::F32, &factors)?;
    let targets = [[1, cols], [rows, 1], [1, 1], [1, some_divisor(cols)], shape];
    for (turn, target) in
        targets.into_iter().enumerate().take(if rows * cols > 20_000 { 3 } else { 5 })
    {
        let mut out = rig.blank(DType::F32, target)?;
        rig.device.sum(Sum {
            values: values.view(),
            factors: (turn % 2 == 0).then(|| factors.view()),
            out: out.view_mut(),
        })?;
        rig.collect("out", &out, Tolerance::Exact)?;
    }
    Ok(())
}

fn convert(rig: &mut Rig, shape: [usize; 2]) -> Result<(), Failure> {
    let from = normals(rig, shape)?;
    let mut to = rig.blank(rig.dtype(), shape)?;
    rig.device.convert(Convert { from: from.view(), to: to.view_mut() })?;
    rig.collect("to", &to, Tolerance::Exact)
}

/// Three images, each of this shape.
fn transpose_rows(rig: &mut Rig, shape @ [rows, cols]: [usize; 2]) -> Result<(), Failure> {
    let images = [if rows * cols > 20_000 { 1 } else { 3 }, rows * cols];
    let from = integers(rig, images)?;
    for dtype in [rig.dtype(), DType::F32].into_iter().take(images[0]) {
        let mut to = rig.blank(dtype, images)?;
        rig.device.transpose_rows(TransposeRows { shape, from: from.view(), to: to.view_mut() })?;
        rig.collect("to", &to, Tolerance::Exact)?;
    }
    Ok(())
}
