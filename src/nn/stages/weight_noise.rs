//! The product's noise under each estimator: what is drawn beforehand, and kept for the backward pass.
//!
//! A sample is mean + √variance·ξ, and `r` is its derivative by the variance, ξ/(2·√variance). Every
//! estimator has dw = gᵀ·x, and g·w in `dx`, for the weights `w` that the example met. They differ in:
//!
//! | Estimator | Samples | `ds` | Also in `dx` |
//! |---|---|---|---|
//! | LRT | Outputs, of variance x²·sᵀ | (g ⊙ r)ᵀ·x² | 2x ⊙ ((g ⊙ r)·s) |
//! | Shared, or per example | Weights, of variance s | dw ⊙ weight_r, for each sample | |
//! | Flipout | Their noise `delta` | The same, with signs on g and x | g·delta, with those signs |

use super::operands::OperandViews;
use crate::error::require;
use crate::nn::Pass;
use crate::ops::{Distribution, FillNoise, Flipout, SampleWeights, Sampled};
use crate::{MAX_DIMENSION, Noise, Purpose, Result, View, ViewMut};

/// One sample of all weights, or of their noise alone.
pub(in crate::nn) struct WeightSample<V> {
    pub values: V,
    pub weight_r: V,
}

/// Flipout's one perturbation of the weights, and the signs that vary it for each example.
pub(in crate::nn) struct Flips<V> {
    pub delta: WeightSample<V>,
    pub input_signs: V,
    pub output_signs: V,
}

pub(in crate::nn) enum WeightNoise<V> {
    /// The weights have none in this pass.
    None,
    /// The op samples the outputs, and leaves their `r`.
    Lrt {
        r: V,
    },
    Shared(WeightSample<V>),
    Flipout(Flips<V>),
    /// A linear layer's ops draw each example's weights in registers.
    PerExample,
    /// A convolution's cannot, so its examples take turns with this room.
    ExampleByExample(WeightSample<V>),
}

impl WeightSample<ViewMut<'_>> {
    /// Without a `mean` it is the noise alone.
    pub(super) fn draw(
        &mut self,
        pass: &Pass<'_>,
        mean: Option<View<'_>>,
        variance: View<'_>,
        noise: Noise,
    ) -> Result<()> {
        pass.device.sample_weights(SampleWeights {
            w: mean,
            s: variance,
            noise,
            out: self.values.reborrow(),
            weight_r: self.weight_r.reborrow(),
        })
    }

    /// One example's weights. The examples' rows of the noise follow one another.
    pub(super) fn draw_for_example(
        &mut self,
        pass: &Pass<'_>,
        operands: OperandViews<'_>,
        example: usize,
    ) -> Result<()> {
        let noise = pass.noise(Purpose::Weight);
        let first_row = (noise.row_offset as usize + example) * pass.spec.out_channels();
        require!(
            first_row < 4 * MAX_DIMENSION,
            "the examples' weights pass row 2^32 of their noise"
        );
        let noise = Noise { row_offset: first_row as u32, ..noise };
        self.draw(pass, Some(operands.w), operands.s, noise)
    }
}

impl Flips<ViewMut<'_>> {
    pub(super) fn draw(&mut self, pass: &Pass<'_>, variance: View<'_>) -> Result<Flipout<'_>> {
        self.delta.draw(pass, None, variance, pass.noise(Purpose::Weight))?;
        let draw_signs = |purpose, out: ViewMut<'_>| {
            let noise = pass.noise(purpose);
            pass.device.fill_noise(FillNoise { noise, distribution: Distribution::Sign, out })
        };
        draw_signs(Purpose::InputSigns, self.input_signs.reborrow())?;
        draw_signs(Purpose::OutputSigns, self.output_signs.reborrow())?;
        Ok(Flipout {
            delta: self.delta.values.view(),
            input_signs: self.input_signs.view(),
            output_signs: self.output_signs.view(),
        })
    }
}

impl<'a> WeightNoise<View<'a>> {
    /// The forward pass's noise, as the backward ops take it.
    pub(in crate::nn) fn sampled(&self, pass: &Pass<'_>) -> Sampled<'a> {
        match self {
            Self::None => Sampled::Mean,
            &Self::Lrt { r } => Sampled::Lrt { r },
            Self::Shared(sample) => Sampled::Shared { weight_r: sample.weight_r },
            Self::Flipout(flips) => Sampled::Flipout {
                flips: Flipout {
                    delta: flips.delta.values,
                    input_signs: flips.input_signs,
                    output_signs: flips.output_signs,
                },
                weight_r: flips.delta.weight_r,
            },
            Self::PerExample => Sampled::PerExample(pass.noise(Purpose::Weight)),
            // This is only the last example's. The backward pass draws each one's again.
            Self::ExampleByExample(sample) => Sampled::Shared { weight_r: sample.weight_r },
        }
    }
}
