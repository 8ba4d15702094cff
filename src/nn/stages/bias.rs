//! The stage that samples a noisy bias. All rows share the sample, whatever the estimator.

use crate::nn::{Parameters, Pass, Spec};
use crate::ops::{Operands, Posterior, Prepare, PrepareBackward, SampleWeights, Sum, Variance};
use crate::tensor::Take;
use crate::{DType, Precision, Purpose, Result, View, ViewMut};

#[derive(Clone, Copy, Debug)]
pub(in crate::nn) struct NoisyBias {
    shape: [usize; 2],
    variance: Variance,
}

pub(in crate::nn) struct BiasSaved<V> {
    mean: V,
    variance: V,
    sample: V,
    /// The sample's derivative by the variance.
    r: V,
}

impl NoisyBias {
    pub(in crate::nn) fn of(spec: &Spec) -> Option<Self> {
        let spread = spec.method.meaning().spread?;
        let shape = [1, spec.out_channels()];
        (spec.bias && spread.covers_bias).then_some(Self { shape, variance: spread.variance })
    }

    pub(super) fn cut_saved<V>(&self, take: Take<'_, V>) -> BiasSaved<V> {
        let mut vector = || take(DType::F32, self.shape);
        BiasSaved { mean: vector(), variance: vector(), sample: vector(), r: vector() }
    }

    pub(in crate::nn) fn posterior<'a>(&self, parameters: Parameters<View<'a>>) -> Posterior<'a> {
        let (theta, spread) =
            parameters.bias.zip(parameters.bias_spread).expect("the parameters fit the spec");
        Posterior { theta, spread, variance: self.variance }
    }

    /// Returns the sample.
    pub(in crate::nn) fn forward<'a>(
        &self,
        pass: &Pass<'_>,
        mut saved: BiasSaved<ViewMut<'a>>,
    ) -> Result<View<'a>> {
        // A bias is f32 at every precision.
        let device = pass.device.with_precision(Precision::F32)?;
        device.prepare(Prepare {
            posterior: self.posterior(pass.parameters),
            mask: None,
            operands: Operands { w: saved.mean.reborrow(), s: saved.variance.reborrow() },
        })?;
        device.sample_weights(SampleWeights {
            w: Some(saved.mean.view()),
            s: saved.variance.view(),
            noise: pass.noise(Purpose::Bias),
            out: saved.sample.reborrow(),
            weight_r: saved.r,
        })?;
        Ok(saved.sample.into_view())
    }

    /// `d_bias` arrives from the product as the sample's gradient, which is also the mean's.
    pub(in crate::nn) fn backward(
        &self,
        pass: &Pass<'_>,
        saved: BiasSaved<View<'_>>,
        d_bias: ViewMut<'_>,
        mut d_spread: ViewMut<'_>,
    ) -> Result<()> {
        // First the variance's gradient, which `prepare_backward` turns into the spread's in place.
        pass.device.sum(Sum::product(d_bias.view(), saved.r, d_spread.reborrow()))?;
        pass.device.prepare_backward(PrepareBackward {
            posterior: self.posterior(pass.parameters),
            mask: None,
            d_theta: d_bias,
            d_spread,
        })
    }
}
