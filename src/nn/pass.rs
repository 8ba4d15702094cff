//! One layer on one batch, on borrowed memory, and its forward pass.

use super::stages::operands::{OperandViews, Prepared};
use super::stages::{Stages, Target};
use super::{Parameters, Sampling, Spec};
use crate::error::require;
use crate::tensor::Cutter;
use crate::{Device, Noise, Purpose, Result, Threshold, View, ViewMut};

/// One layer on one batch, in the caller's memory. It is all that a framework needs to offer every
/// method: it allocates nothing, and keeps nothing between calls.
///
/// ```
/// use sparse_vd::nn::{Parameters, Pass, Sampling, Spec};
/// use sparse_vd::{DType, Device, Estimator, View, ViewMut};
///
/// let device = Device::cpu()?;
/// let spec = Spec::linear(2, 1);
/// let values = Parameters { theta: &[3.0f32, 4.0][..], spread: Some(&[-20.0; 2]), bias: Some(&[0.5]), bias_spread: None };
/// let parameters = values.zip(spec.shapes()).try_map(|(values, shape)| View::from_slice(values, shape))?;
/// let x = View::from_slice(&[1.0f32, 2.0], [1, 2])?;
///
/// let [saved_size, _] = spec.workspace_sizes(device.precision(), Some(Estimator::Lrt));
/// let mut saved = device.zeros(DType::U8, saved_size.shape(1))?;
/// let mut y = [0.0f32];
/// let pass = Pass::new(&device, &spec, parameters, x, Some(Sampling::default()))?;
/// pass.forward(saved.view_mut(), ViewMut::from_slice(&mut y, [1, 1])?)?;
/// assert!((y[0] - 11.5).abs() < 1e-3);
/// # Ok::<(), sparse_vd::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Pass<'a> {
    pub(super) device: &'a Device,
    pub(super) spec: &'a Spec,
    pub(super) stages: Stages,
    pub(super) parameters: Parameters<View<'a>>,
    pub(super) x: View<'a>,
    sampling: Option<Sampling>,
    /// The operands, if the caller keeps them between passes.
    kept_operands: Option<Prepared<View<'a>>>,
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
            x.width() == spec.inputs(),
            "the input has {} values a row, but the layer takes {}",
            x.width(),
            spec.inputs()
        );
        let estimator = sampling.map(|sampling| sampling.estimator);
        let stages = Stages::new(spec, Target::of(device), estimator);
        Ok(Self { device, spec, stages, parameters, x, sampling, kept_operands: None })
    }

    /// The same pass on operands that are already made.
    #[cfg(feature = "models")]
    pub(super) fn with_operands(mut self, operands: Prepared<View<'a>>) -> Self {
        self.stages = self.stages.with_kept_operands();
        self.kept_operands = Some(operands);
        self
    }

    /// Writes the output, in f32 or the precision's type. `saved` is the first
    /// [workspace](Spec::workspace_sizes), which the backward pass reads.
    pub fn forward(&self, saved: ViewMut<'_>, y: ViewMut<'_>) -> Result<()> {
        let stages = &self.stages;
        let batch = self.x.height();
        let mut cutter = Cutter::writing(saved, "saved", stages.saved_size().shape(batch))?;
        let saved = stages.cut_saved(batch, &mut |dtype, shape| cutter.take(dtype, shape));

        let x = match stages.mask.zip(saved.masked_input) {
            Some((mask, masked_input)) => mask.forward(self, masked_input)?,
            None => self.x,
        };
        let bias = match stages.bias.zip(saved.bias) {
            Some((bias, saved)) => Some(bias.forward(self, saved)?),
            None => self.parameters.bias,
        };
        stages.tail.forward(self.device, saved.tail, y, |output| {
            stages.product.forward(self, saved.product, x, bias, output)
        })
    }

    /// The product's operands: the caller's, or else those that this pass has `made`.
    pub(super) fn operands<'b>(&'b self, made: Prepared<View<'b>>) -> OperandViews<'b> {
        self.kept_operands.unwrap_or(made).or_theta(self.parameters.theta)
    }

    /// The same, once those that there is `room` for have been made.
    pub(super) fn make_operands<'b>(
        &'b self,
        mut room: Prepared<ViewMut<'b>>,
    ) -> Result<OperandViews<'b>> {
        let lent = room.as_mut().map(ViewMut::reborrow);
        lent.fill(self.device, self.spec, self.parameters, self.pruning())?;
        Ok(self.operands(room.map(ViewMut::into_view)))
    }

    /// The threshold from which this pass leaves a weight out of its mean.
    pub(super) fn pruning(&self) -> Option<Threshold> {
        self.spec.mask(self.sampling.is_some())
    }

    /// A pass of the mean has no stage that asks for any.
    pub(super) fn noise(&self, purpose: Purpose) -> Noise {
        self.sampling.map(|sampling| sampling.noise(purpose)).unwrap_or_default()
    }
}
