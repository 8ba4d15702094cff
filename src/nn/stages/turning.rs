//! Turning a convolution's operands to channels last, and its results back.
//!
//! A GPU copies a patch in whole vectors only if the channels are last. So for a caller that has them
//! first, the product's ops run on turned copies. The weights are turned after any sample of them has
//! been drawn, which leaves the noise as it is. Only the ops read LRT's `r`, so it stays as they
//! write it.

use super::Target;
use super::product::{BackwardOps, InputGradient};
use crate::error::require;
use crate::nn::Estimator;
use crate::ops::{Convolution, Flipout, Forward, ImageLayout, Sample, Sampled, TransposeRows};
use crate::tensor::{Layout, Take};
use crate::{DType, Device, Precision, Result, View, ViewMut};

/// The channels of a group from which vectors make up for turning: on the input's side, or else on
/// the output's, as in a network's first layer.
const FEWEST_INPUTS: usize = 8;
const FEWEST_OUTPUTS: usize = 32;
/// A GPU's narrowest copy, in bytes.
const COPY_BYTES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Turning {
    convolution: Convolution,
    precision: Precision,
    estimator: Option<Estimator>,
}

/// Matrices of the weights' shape are absent where both layouts are the same, as with one tap.
pub(super) struct TurningSaved<V> {
    x: V,
    /// It has room for f32, and is not read again.
    y: V,
    w: Option<V>,
    /// The second product's weights: LRT's `s`, or Flipout's `delta`.
    second: Option<V>,
}

pub(super) struct TurningScratch<V> {
    g: V,
    /// It has room for f32.
    dx: V,
    weight_r: Option<V>,
    dw: Option<V>,
    ds: Option<V>,
}

/// What a row holds: channels, and the pixels or taps of each.
#[derive(Clone, Copy)]
struct Image {
    channels: usize,
    pixels: usize,
}

impl Image {
    fn of([channels, height, width]: [usize; 3]) -> Self {
        Self { channels, pixels: height * width }
    }

    fn values(self) -> usize {
        self.channels * self.pixels
    }

    /// Returns the turned copy, or `from` if it needs none and so has no room.
    fn turn<'a>(
        self,
        device: &Device,
        from: View<'a>,
        room: Option<ViewMut<'a>>,
    ) -> Result<View<'a>> {
        let Some(mut to) = room else { return Ok(from) };
        // The op would convert it, where the product refuses it.
        let [given, wanted] = [from.layout().dtype, to.layout().dtype];
        require!(given == wanted, "a convolution at this precision takes {wanted}, not {given}");
        let shape = [self.channels, self.pixels];
        device.transpose_rows(TransposeRows { shape, from, to: to.reborrow() })?;
        Ok(to.into_view())
    }

    /// There is nothing to do unless the result is wanted, and has been written elsewhere.
    fn turn_back(
        self,
        device: &Device,
        turned: Option<ViewMut<'_>>,
        to: Option<ViewMut<'_>>,
    ) -> Result<()> {
        let Some((from, to)) = turned.zip(to) else { return Ok(()) };
        let shape = [self.pixels, self.channels];
        device.transpose_rows(TransposeRows { shape, from: from.view(), to })
    }
}

/// Where an op writes a result that may be wanted: in the room for its turned form, if there is any.
fn destination<'a>(
    room: &'a mut Option<ViewMut<'_>>,
    result: &'a mut Option<ViewMut<'_>>,
) -> Option<ViewMut<'a>> {
    let result = result.as_mut()?.reborrow();
    Some(room.as_mut().map_or(result, ViewMut::reborrow))
}

impl Turning {
    /// `None` where it would not pay.
    pub(super) fn of(
        convolution: Convolution,
        target: Target,
        estimator: Option<Estimator>,
    ) -> Option<Self> {
        let Target { on_gpu, layout, precision } = target;
        let [outputs, inputs] = convolution.group();
        let has_vectors = |channels: usize, fewest: usize| {
            channels >= fewest && (channels * precision.dtype().size()).is_multiple_of(COPY_BYTES)
        };
        let pays = has_vectors(inputs, FEWEST_INPUTS) || has_vectors(outputs, FEWEST_OUTPUTS);
        // Weights of each example's own would be turned for every one of them.
        let shares_weights = estimator != Some(Estimator::PerExample);
        let turns = on_gpu && layout == ImageLayout::ChannelsFirst && pays && shares_weights;
        turns.then_some(Self { convolution, precision, estimator })
    }

    pub(super) fn cut_saved<V>(&self, batch: usize, take: Take<'_, V>) -> TurningSaved<V> {
        let dtype = self.precision.dtype();
        let has_second = matches!(self.estimator, Some(Estimator::Lrt | Estimator::Flipout));
        TurningSaved {
            x: take(dtype, [batch, self.input().values()]),
            y: take(DType::F32, [batch, self.output().values()]),
            w: self.cut_weights(true, dtype, take),
            second: self.cut_weights(has_second, self.precision.of_noise().dtype(), take),
        }
    }

    /// `has_ds` says whether the variances have a gradient.
    pub(super) fn cut_scratch<V>(
        &self,
        batch: usize,
        has_ds: bool,
        take: Take<'_, V>,
    ) -> TurningScratch<V> {
        let has_weight_r = matches!(self.estimator, Some(Estimator::Shared | Estimator::Flipout));
        TurningScratch {
            g: take(self.precision.dtype(), [batch, self.output().values()]),
            dx: take(DType::F32, [batch, self.input().values()]),
            weight_r: self.cut_weights(has_weight_r, self.precision.of_noise().dtype(), take),
            dw: self.cut_weights(true, DType::F32, take),
            ds: self.cut_weights(has_ds, DType::F32, take),
        }
    }

    /// Does what the op would.
    pub(super) fn forward(
        &self,
        device: &Device,
        saved: TurningSaved<ViewMut<'_>>,
        op: Forward<'_>,
    ) -> Result<()> {
        let kernel = self.kernel();
        let x = self.input().turn(device, op.x, Some(saved.x))?;
        let w = kernel.turn(device, op.w, saved.w)?;
        let sample = match op.sample {
            Some(Sample::Lrt { s, noise, r }) => {
                Some(Sample::Lrt { s: kernel.turn(device, s, saved.second)?, noise, r })
            }
            Some(Sample::Flipout(flips)) => {
                let delta = kernel.turn(device, flips.delta, saved.second)?;
                Some(Sample::Flipout(Flipout { delta, ..flips }))
            }
            other => other,
        };
        let mut y = self.typed_like(saved.y, op.y.view());
        let turned = Forward { x, w, sample, y: y.reborrow(), ..op };
        device.with_layout(ImageLayout::ChannelsLast).forward(turned)?;
        self.output().turn_back(device, Some(y), Some(op.y))
    }

    /// Does what the ops would on the whole batch.
    pub(super) fn backward(
        &self,
        device: &Device,
        saved: &TurningSaved<View<'_>>,
        mut scratch: TurningScratch<ViewMut<'_>>,
        mut ops: BackwardOps<'_>,
    ) -> Result<()> {
        if ops.input.is_none() && ops.dw.is_none() {
            return Ok(());
        }
        let kernel = self.kernel();
        // Only the weights' gradients read `weight_r`.
        let weight_r_room = scratch.weight_r.filter(|_| ops.dw.is_some());
        let mut s = ops.s;
        let sampled = match ops.sampled {
            lrt @ Sampled::Lrt { .. } => {
                s = saved.second.unwrap_or(s);
                lrt
            }
            Sampled::Shared { weight_r } => {
                Sampled::Shared { weight_r: kernel.turn(device, weight_r, weight_r_room)? }
            }
            Sampled::Flipout { flips, weight_r } => Sampled::Flipout {
                flips: Flipout { delta: saved.second.unwrap_or(flips.delta), ..flips },
                weight_r: kernel.turn(device, weight_r, weight_r_room)?,
            },
            other => other,
        };
        let mut input = ops.input.as_ref().map(|input| InputGradient {
            dx: self.typed_like(scratch.dx, input.dx.view()),
            input_activation: input.input_activation,
        });
        let turned = BackwardOps {
            x: saved.x,
            g: self.output().turn(device, ops.g, Some(scratch.g))?,
            w: saved.w.unwrap_or(ops.w),
            s,
            sampled,
            input: input.as_mut().map(InputGradient::reborrow),
            dw: destination(&mut scratch.dw, &mut ops.dw),
            ds: destination(&mut scratch.ds, &mut ops.ds),
            db: ops.db,
        };
        let last = device.with_layout(ImageLayout::ChannelsLast);
        turned.run(&last, Some(self.convolution), false)?;

        let [turned_dx, dx] = [input.map(|input| input.dx), ops.input.map(|input| input.dx)];
        self.input().turn_back(device, turned_dx, dx)?;
        kernel.turn_back(device, scratch.dw, ops.dw)?;
        kernel.turn_back(device, scratch.ds, ops.ds)
    }

    fn input(&self) -> Image {
        Image::of(self.convolution.input)
    }

    fn output(&self) -> Image {
        Image::of(self.convolution.output())
    }

    fn kernel(&self) -> Image {
        Image { channels: self.convolution.group()[1], pixels: self.convolution.window.taps() }
    }

    fn cut_weights<V>(&self, is_used: bool, dtype: DType, take: Take<'_, V>) -> Option<V> {
        let Image { channels, pixels } = self.kernel();
        (is_used && channels > 1 && pixels > 1).then(|| take(dtype, self.convolution.weights()))
    }

    /// An f32 matrix's memory as one of the precision's type, if that is the result's.
    fn typed_like<'a>(&self, room: ViewMut<'a>, result: View<'_>) -> ViewMut<'a> {
        let dtype = self.precision.dtype();
        if result.layout().dtype != dtype {
            return room;
        }
        // SAFETY: with the same pitch and elements no wider, it lies within `room`, which is a whole
        // part of a workspace and is given up for it. Any bytes are elements.
        unsafe { ViewMut::from_layout(Layout { dtype, ..*room.layout() }) }
    }
}
