//! A layer's forward pass, on borrowed memory.

use super::workspace::{Kept, Plan};
use super::{Method, Parameters, Sampling, Spec};
use crate::error::require;
use crate::ops::{
    Convert, Distribution, Dropout, FillNoise, Flipout, Forward, Mask, MaxPool, Operands,
    PerExample, Posterior, Prepare, Sample, SampleWeights, Variance,
};
use crate::tensor::Cutter;
use crate::{Device, MAX_DIMENSION, Noise, Precision, Purpose, Result, Threshold, View, ViewMut};

/// One layer on one batch, in the caller's memory. It is all that a framework needs to offer every
/// method: it allocates nothing, and keeps nothing between calls.
///
/// ```
/// use sparse_vd::nn::{Parameters, Pass, Sampling, Spec};
/// use sparse_vd::{DType, Device, Estimator, View, ViewMut};
///
/// let (device, spec) = (Device::cpu()?, Spec::linear(2, 1));
/// let [saved, _] = spec.workspace_sizes(device.precision(), Some(Estimator::Lrt));
/// let (mut saved, mut y) = (device.zeros(DType::U8, saved.shape(1))?, [0.0f32]);
/// let values = Parameters { theta: &[3.0f32, 4.0][..], spread: Some(&[-20.0; 2]), bias: Some(&[0.5]), bias_spread: None };
/// let parameters = values.zip(spec.shapes()).try_map(|(values, shape)| View::from_slice(values, shape))?;
/// let x = View::from_slice(&[1.0f32, 2.0], [1, 2])?;
/// let pass = Pass::new(&device, &spec, parameters, x, Some(Sampling::default()))?;
/// pass.forward(saved.view_mut(), ViewMut::from_slice(&mut y, [1, 1])?)?;
/// assert!((y[0] - 11.5).abs() < 1e-3);
/// # Ok::<(), sparse_vd::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Pass<'a> {
    pub(super) device: &'a Device,
    pub(super) spec: &'a Spec,
    pub(super) parameters: Parameters<View<'a>>,
    pub(super) x: View<'a>,
    pub(super) sampling: Option<Sampling>,
    /// `w` and `s`, if the caller keeps them between passes.
    pub(super) prepared: Option<[Option<View<'a>>; 2]>,
}

impl Spec {
    /// The weights' distribution, if they have one.
    pub fn posterior<'a>(&self, parameters: Parameters<View<'a>>) -> Option<Posterior<'a>> {
        Some(Posterior {
            theta: parameters.theta,
            spread: parameters.spread?,
            variance: self.method.variance()?,
        })
    }

    /// Makes whichever operands there is room for.
    pub(super) fn prepare(
        &self,
        device: &Device,
        parameters: Parameters<View<'_>>,
        mask: Option<Threshold>,
        operands: [Option<ViewMut<'_>>; 2],
    ) -> Result<()> {
        match (operands, self.posterior(parameters)) {
            ([Some(w), Some(s)], Some(posterior)) => {
                device.prepare(Prepare { posterior, mask, operands: Operands { w, s } })
            }
            ([Some(to), _], _) => device.convert(Convert { from: parameters.theta, to }),
            _ => Ok(()),
        }
    }
}

impl<'a> Pass<'a> {
    /// `x` has one example a row, in the precision's type, and the parameters are f32. With no
    /// `sampling` it is a pass of the mean, without the pruned weights.
    pub fn new(
        device: &'a Device,
        spec: &'a Spec,
        parameters: Parameters<View<'a>>,
        x: View<'a>,
        sampling: Option<Sampling>,
    ) -> Result<Self> {
        spec.check()?;
        spec.check_shapes("parameters", parameters.map(|view| view.shape()))?;
        require!(
            x.shape()[1] == spec.inputs(),
            "the input has {} values a row, but the layer takes {}",
            x.shape()[1],
            spec.inputs()
        );
        Ok(Self { device, spec, parameters, x, sampling, prepared: None })
    }

    /// Writes the output, in f32 or the precision's type. `saved` is the first
    /// [workspace](Spec::workspace_sizes), which the backward pass reads.
    pub fn forward(&self, saved: ViewMut<'_>, y: ViewMut<'_>) -> Result<()> {
        let (Self { device, spec, .. }, batch) = (*self, self.x.shape()[0]);
        let mut cutter = Cutter::writing(saved, "saved", self.plan().sizes()[0].shape(batch))?;
        let mut saved = self.plan().saved(batch, &mut |dtype, shape| cutter.take(dtype, shape));
        let room =
            [&mut saved.w, &mut saved.s].map(|operand| operand.as_mut().map(ViewMut::reborrow));
        spec.prepare(device, self.parameters, spec.mask(self.sampling.is_some()), room)?;
        let operands =
            self.operands([saved.w, saved.s].map(|operand| operand.map(ViewMut::into_view)));

        let mut x = self.x;
        if let Some((mut y, mask)) = saved.dropped.zip(self.mask()) {
            device.dropout(Dropout {
                mask,
                noise: self.noise(Purpose::Mask),
                x,
                y: y.reborrow(),
            })?;
            x = y.into_view();
        }
        let bias = saved.bias.map_or(Ok(self.parameters.bias), |room| self.sample_bias(room))?;
        match saved.unpooled.zip(spec.pooling()) {
            None => self.product(x, operands, bias, saved.kept, y),
            Some((mut unpooled, pooling)) => {
                self.product(x, operands, bias, saved.kept, unpooled.reborrow())?;
                device.max_pool(MaxPool { pooling, x: unpooled.view(), y })
            }
        }
    }

    fn product(
        &self,
        x: View<'_>,
        [w, s]: [View<'_>; 2],
        bias: Option<View<'_>>,
        kept: Kept<ViewMut<'_>>,
        mut y: ViewMut<'_>,
    ) -> Result<()> {
        let (device, convolution, activation) =
            (self.device, self.spec.convolution(), self.spec.activation);
        let forward = |x: View<'_>, w: View<'_>, sample: Option<Sample<'_>>, y: ViewMut<'_>| {
            device.forward(Forward { convolution, x, w, bias, sample, activation, y })
        };
        let noise = self.noise(Purpose::Weight);
        match kept {
            Kept::Nothing => forward(x, w, None, y),
            Kept::Lrt { r } => forward(
                x,
                w,
                Some(Sample::Lrt { s, noise: self.noise(Purpose::Activation), r: Some(r) }),
                y,
            ),
            Kept::Shared([mut out, weight_r]) => {
                device.sample_weights(SampleWeights {
                    w: Some(w),
                    s,
                    noise,
                    out: out.reborrow(),
                    weight_r,
                })?;
                forward(x, out.view(), None, y)
            }
            Kept::Flipout { delta: [mut delta, weight_r], mut signs } => {
                device.sample_weights(SampleWeights {
                    w: None,
                    s,
                    noise,
                    out: delta.reborrow(),
                    weight_r,
                })?;
                for (purpose, out) in
                    [Purpose::InputSigns, Purpose::OutputSigns].into_iter().zip(&mut signs)
                {
                    device.fill_noise(FillNoise {
                        noise: self.noise(purpose),
                        distribution: Distribution::Sign,
                        out: out.reborrow(),
                    })?;
                }
                let flips = Flipout {
                    delta: delta.view(),
                    input_signs: signs[0].view(),
                    output_signs: signs[1].view(),
                };
                forward(x, w, Some(Sample::Flipout(flips)), y)
            }
            Kept::PerExample(None) => {
                forward(x, w, Some(Sample::PerExample(PerExample { s, noise })), y)
            }
            Kept::PerExample(Some(mut room)) => {
                require!(y.shape()[0] == x.shape()[0], "`y` needs a row for each example");
                (0..x.shape()[0]).try_for_each(|b| {
                    self.sample_example(b, [w, s], &mut room)?;
                    forward(x.rows(b..b + 1), room[0].view(), None, y.reborrow().rows(b..b + 1))
                })
            }
        }
    }

    /// One example's sample of a convolution's weights. The examples' rows follow one another.
    pub(super) fn sample_example(
        &self,
        example: usize,
        [w, s]: [View<'_>; 2],
        [out, weight_r]: &mut [ViewMut<'_>; 2],
    ) -> Result<()> {
        let noise = self.noise(Purpose::Weight);
        let first = (noise.row_offset as usize + example) * w.shape()[0];
        require!(first < 4 * MAX_DIMENSION, "the examples' weights pass row 2^32 of their noise");
        let noise = Noise { row_offset: first as u32, ..noise };
        self.device.sample_weights(SampleWeights {
            w: Some(w),
            s,
            noise,
            out: out.reborrow(),
            weight_r: weight_r.reborrow(),
        })
    }

    /// All rows share one sample of a noisy bias, whatever the estimator.
    fn sample_bias<'b>(
        &self,
        [mut w, mut s, mut out, weight_r]: [ViewMut<'b>; 4],
    ) -> Result<Option<View<'b>>> {
        let Some(posterior) = self.bias_posterior() else { return Ok(None) };
        let (device, noise) =
            (self.device.with_precision(Precision::F32)?, self.noise(Purpose::Bias));
        device.prepare(Prepare {
            posterior,
            mask: None,
            operands: Operands { w: w.reborrow(), s: s.reborrow() },
        })?;
        device.sample_weights(SampleWeights {
            w: Some(w.view()),
            s: s.view(),
            noise,
            out: out.reborrow(),
            weight_r,
        })?;
        Ok(Some(out.into_view()))
    }

    pub(super) fn bias_posterior(&self) -> Option<Posterior<'a>> {
        Some(Posterior {
            theta: self.parameters.bias?,
            spread: self.parameters.bias_spread?,
            variance: Variance::Softplus,
        })
    }

    pub(super) fn plan(&self) -> Plan<'a> {
        let estimator = self.sampling.map(|sampling| sampling.estimator);
        Plan {
            spec: self.spec,
            precision: self.device.precision(),
            estimator,
            prepared: self.prepared.is_some(),
        }
    }

    /// `w` and `s`, given those that the workspace holds. One that is missing is not read.
    pub(super) fn operands<'b>(&self, saved: [Option<View<'b>>; 2]) -> [View<'b>; 2]
    where
        'a: 'b,
    {
        self.prepared.unwrap_or(saved).map(|operand| operand.unwrap_or(self.parameters.theta))
    }

    pub(super) fn noise(&self, purpose: Purpose) -> Noise {
        self.sampling.map(|sampling| sampling.noise(purpose)).unwrap_or_default()
    }

    pub(super) fn mask(&self) -> Option<Mask<'a>> {
        match self.spec.method {
            Method::BinaryDropout { rate } => Some(Mask::Binary { rate }),
            Method::GaussianDropout { rate } => Some(Mask::Gaussian { rate }),
            _ => self.parameters.spread.map(|log_alpha| Mask::Learned { log_alpha }),
        }
    }
}
