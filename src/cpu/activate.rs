//! Activations as passes of their own.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Cpu;
use super::lanes::{for_lanes, load, store};
use super::math::{activate, activate_backward, gelu, gelu_derivative};
use super::tiling::NOISE_WORK;
use crate::ops::{Activate, ActivateBackward};
use crate::{Activation, Result};

#[inline(always)]
fn forward<S: Simd>(simd: S, activation: Activation, x: &[f32], y: &mut [f32]) {
    for_lanes!(at in x.len() => {
        let x = load(simd, x, at);
        store(if activation == Activation::Gelu { gelu(x) } else { activate(activation, x) }, y, at);
    });
}

#[inline(always)]
fn backward<S: Simd>(simd: S, activation: Activation, x: &[f32], g: &[f32], dx: &mut [f32]) {
    for_lanes!(at in x.len() => {
        let x = load(simd, x, at);
        let g = load(simd, g, at);
        if activation == Activation::Gelu {
            store(g * gelu_derivative(x), dx, at);
        } else {
            store(activate_backward(activation, activate(activation, x), g), dx, at);
        }
    });
}

impl Cpu {
    pub(super) fn run_activate(&self, op: Activate<'_>) -> Result<()> {
        self.for_rows(op.x.shape(), NOISE_WORK, op.y, |row, y| {
            dispatch!(self.level, simd => forward(simd, op.activation, op.x.row(row), y));
            Ok(())
        })
    }

    pub(super) fn run_activate_backward(&self, op: ActivateBackward<'_>) -> Result<()> {
        self.for_rows(op.x.shape(), NOISE_WORK, op.dx, |row, dx| {
            dispatch!(self.level, simd => backward(simd, op.activation, op.x.row(row), op.g.row(row), dx));
            Ok(())
        })
    }
}
