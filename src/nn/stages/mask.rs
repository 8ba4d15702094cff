//! The mask stage: dropout multiplies the layer's input by random factors.
//!
//! The factors are never stored. The backward pass draws them again from the same noise.

use super::product::InputGradient;
use super::shares::Shares;
use crate::nn::{NoiseSource, Pass, Spec};
use crate::ops::{Dropout, DropoutBackward, Mask};
use crate::tensor::Take;
use crate::{DType, Error, Precision, Purpose, Result, View, ViewMut};

#[derive(Clone, Copy, Debug)]
pub(in crate::nn) struct InputMask {
    /// `None` if the layer's spread sets the factors' variance.
    fixed: Option<Mask<'static>>,
    inputs: usize,
    dtype: DType,
}

pub(in crate::nn) struct MaskScratch<V> {
    /// The gradient of the masked input, which the product writes.
    pub g: V,
    /// A learned mask's op writes an input's gradient even if the caller wants none.
    unwanted_dx: Option<V>,
    shares: Option<Shares<V>>,
}

impl Pass<'_> {
    /// Writes the input as the pass's dropout leaves it. It fails if the method has no such noise.
    pub fn mask_input(&self, masked_input: ViewMut<'_>) -> Result<()> {
        let no_mask = || Error::Invalid("this pass has no noise on its inputs".into());
        self.stages.mask.ok_or_else(no_mask)?.forward(self, masked_input).map(drop)
    }
}

impl InputMask {
    pub(super) fn of(spec: &Spec, precision: Precision) -> Option<Self> {
        let fixed = match spec.method.meaning().noise {
            NoiseSource::None | NoiseSource::Weights => return None,
            NoiseSource::BinaryMask { rate } => Some(Mask::Binary { rate }),
            NoiseSource::GaussianMask { rate } => Some(Mask::Gaussian { rate }),
            NoiseSource::LearnedMask => None,
        };
        Some(Self { fixed, inputs: spec.inputs(), dtype: precision.dtype() })
    }

    pub(in crate::nn) fn is_learned(&self) -> bool {
        self.fixed.is_none()
    }

    pub(super) fn cut_saved<V>(&self, batch: usize, take: Take<'_, V>) -> V {
        take(self.dtype, [batch, self.inputs])
    }

    pub(super) fn cut_scratch<V>(&self, batch: usize, take: Take<'_, V>) -> MaskScratch<V> {
        let shape = [batch, self.inputs];
        MaskScratch {
            g: take(self.dtype, shape),
            unwanted_dx: self.is_learned().then(|| take(self.dtype, shape)),
            shares: self.is_learned().then(|| Shares::cut(shape, take)),
        }
    }

    fn factors<'a>(&self, pass: &Pass<'a>) -> Mask<'a> {
        self.fixed.unwrap_or_else(|| Mask::Learned {
            log_alpha: pass.parameters.spread.expect("`Pass::new` has checked the parameters"),
        })
    }

    /// Returns the masked input.
    pub(in crate::nn) fn forward<'a>(
        &self,
        pass: &Pass<'_>,
        mut masked_input: ViewMut<'a>,
    ) -> Result<View<'a>> {
        pass.device.dropout(Dropout {
            mask: self.factors(pass),
            noise: pass.noise(Purpose::Mask),
            x: pass.x,
            y: masked_input.reborrow(),
        })?;
        Ok(masked_input.into_view())
    }

    /// From `scratch.g` to the gradients of the layer's input and of a learned mask's spread.
    pub(in crate::nn) fn backward(
        &self,
        pass: &Pass<'_>,
        mut scratch: MaskScratch<ViewMut<'_>>,
        input: Option<InputGradient<'_>>,
        d_spread: Option<ViewMut<'_>>,
    ) -> Result<()> {
        let unwanted = scratch.unwanted_dx.map(InputGradient::plain);
        let Some(InputGradient { dx, input_activation }) = input.or(unwanted) else {
            return Ok(());
        };
        pass.device.dropout_backward(DropoutBackward {
            mask: self.factors(pass),
            noise: pass.noise(Purpose::Mask),
            x: pass.x,
            input_activation,
            g: scratch.g.view(),
            dx,
            shares: scratch.shares.as_mut().map(|shares| shares.each.reborrow()),
        })?;
        match (scratch.shares, d_spread) {
            (Some(shares), Some(d_spread)) => shares.sum_into(pass.device, d_spread),
            _ => Ok(()),
        }
    }
}
