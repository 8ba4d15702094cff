//! Convolutions: which kernels serve which.
//!
//! The [`direct`] ones work with the channels last, and run at the multipliers' speed. The
//! [`unfolded`] ones work with the channels first. They skip zeros, and suit groups of a few channels
//! and the input's gradient under a stride.

mod direct;
mod turned;
mod unfolded;

use super::Cpu;
use super::pruning::MeanWeights;
use super::sparse::density;
use crate::ops::{
    BackwardInput, BackwardWeight, Convolution, Flipout, Forward, ImageLayout, Sample, Sampled,
};
use crate::{Result, ViewMut};
use direct::Plan;
use turned::{RowShapes, Turned, TurnedNoise};

/// Below this share of non-zero values, skipping the zeros beats the direct kernels.
const SPARSE_BELOW: f32 = 0.35;

/// The direct kernels' plan, unless they do not suit the convolution or this operand.
pub(super) fn plan_for(
    convolution: Convolution,
    layout: ImageLayout,
    density: impl FnOnce() -> f32,
) -> Option<Plan> {
    Plan::new(convolution, layout).filter(|plan| {
        layout == ImageLayout::ChannelsLast || plan.is_depthwise || density() >= SPARSE_BELOW
    })
}

/// Whether the unfolded kernels can take the operands as they lie.
fn is_channels_first(convolution: Convolution, layout: ImageLayout) -> bool {
    layout == ImageLayout::ChannelsFirst
        || convolution.input[0] == 1 && convolution.out_channels == 1
}

impl Cpu {
    pub(super) fn convolve(
        &self,
        convolution: Convolution,
        layout: ImageLayout,
        op: Forward<'_>,
    ) -> Result<()> {
        let weights = MeanWeights::Prepared(op.w);
        if let Some(plan) = plan_for(convolution, layout, || weights.density()) {
            return self.convolve_directly(&plan, weights, op);
        }
        if is_channels_first(convolution, layout) {
            return self.convolve_unfolded(convolution, op);
        }
        let shapes = RowShapes::of(convolution);
        let x = Turned::copy_of(self, op.x, shapes.input)?;
        let w = Turned::copy_of(self, op.w, shapes.weights)?;
        let mut y = Turned::room(op.y.height(), shapes.output)?;
        let mut second = None;
        let mut turned_r = None;
        let mut r_out = None;
        let sample = match op.sample {
            Some(Sample::Lrt { s, noise, r }) => {
                let s = second.insert(Turned::copy_of(self, s, shapes.weights)?).view();
                r_out = r;
                let room = turned_r.insert(Turned::room(op.y.height(), shapes.output)?);
                Some(Sample::Lrt { s, noise, r: Some(room.view_mut()) })
            }
            Some(Sample::Flipout(flips)) => {
                let delta =
                    second.insert(Turned::copy_of(self, flips.delta, shapes.weights)?).view();
                Some(Sample::Flipout(Flipout { delta, ..flips }))
            }
            _ => None,
        };
        let Forward { bias, activation, .. } = op;
        let turned = Forward {
            convolution: None,
            x: x.view(),
            w: w.view(),
            bias,
            sample,
            activation,
            y: y.view_mut(),
        };
        self.convolve_unfolded(convolution, turned)?;
        if let Some((turned, r)) = turned_r.zip(r_out) {
            turned.turn_back(self, r)?;
        }
        y.turn_back(self, op.y)
    }

    pub(super) fn convolve_back(
        &self,
        convolution: Convolution,
        layout: ImageLayout,
        op: BackwardInput<'_>,
    ) -> Result<()> {
        let reversed = direct::reversed(convolution);
        if let Some(plan) =
            reversed.and_then(|reversed| plan_for(reversed, layout, || density(op.g)))
        {
            return self.convolve_back_directly(&plan, op);
        }
        if is_channels_first(convolution, layout) {
            return self.convolve_back_unfolded(convolution, op);
        }
        let shapes = RowShapes::of(convolution);
        let g = Turned::copy_of(self, op.g, shapes.output)?;
        let x = Turned::copy_of(self, op.x, shapes.input)?;
        let w = Turned::copy_of(self, op.w, shapes.weights)?;
        // No other estimator's op reads `s`.
        let is_lrt = matches!(op.sampled, Sampled::Lrt { .. });
        let s = is_lrt.then(|| Turned::copy_of(self, op.s, shapes.weights)).transpose()?;
        let noise = TurnedNoise::of(self, op.sampled, shapes)?;
        let mut dx = Turned::room(op.dx.height(), shapes.input)?;
        let turned = BackwardInput {
            g: g.view(),
            w: w.view(),
            s: s.as_ref().map_or(op.s, Turned::view),
            x: x.view(),
            sampled: noise.sampled(),
            dx: dx.view_mut(),
            ..op
        };
        self.convolve_back_unfolded(convolution, turned)?;
        dx.turn_back(self, op.dx)
    }

    pub(super) fn correlate(
        &self,
        convolution: Convolution,
        layout: ImageLayout,
        mut op: BackwardWeight<'_>,
    ) -> Result<()> {
        if let Some(plan) = plan_for(convolution, layout, || density(op.g)) {
            return self.correlate_directly(&plan, op);
        }
        if is_channels_first(convolution, layout) {
            return self.correlate_unfolded(convolution, op);
        }
        let shapes = RowShapes::of(convolution);
        let g = Turned::copy_of(self, op.g, shapes.output)?;
        let x = Turned::copy_of(self, op.x, shapes.input)?;
        let noise = TurnedNoise::of(self, op.sampled, shapes)?;
        let gradient =
            |out: &ViewMut<'_>| Turned::for_output(self, out, shapes.weights, op.accumulate);
        let mut dw = gradient(&op.dw)?;
        let mut ds = op.ds.as_ref().map(gradient).transpose()?;
        let turned = BackwardWeight {
            g: g.view(),
            x: x.view(),
            sampled: noise.sampled(),
            dw: dw.view_mut(),
            ds: ds.as_mut().map(Turned::view_mut),
            db: op.db.take(),
            ..op
        };
        self.correlate_unfolded(convolution, turned)?;
        if let Some((turned, ds)) = ds.zip(op.ds) {
            turned.turn_back(self, ds)?;
        }
        dw.turn_back(self, op.dw)
    }
}
