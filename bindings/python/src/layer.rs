//! A layer's passes and its KL divergence.

use pyo3::prelude::*;
use serde::Deserialize;
use sparse_vd::nn::{Backward, Centres, NoiseSource, Parameters, Pass, Sharing, Target};
use sparse_vd::ops::{ImageLayout, Kl, Operands, Posterior, Prepare, PrepareBackward};
use sparse_vd::tensor::{ALIGNMENT, WorkspaceSize};
use sparse_vd::{Activation, DType, Device, Error, Estimator, Spec, View, ViewMut};

use crate::Result;
use crate::call::Call;
use crate::memory::{Flat, Matrix};
use crate::outline::with_placeholder_image;
use crate::place::{Place, Precision};

/// What there is to know of a parameter.
#[pyclass(frozen, get_all)]
pub struct ParameterFacts {
    name: &'static str,
    dimensions: Vec<usize>,
    is_spread: bool,
    is_in_kl: bool,
}

/// The size of a workspace.
#[pyclass(frozen, get_all)]
#[derive(Clone, Copy)]
pub struct WorkspaceBytes {
    fixed: usize,
    per_example: usize,
}

impl From<WorkspaceSize> for WorkspaceBytes {
    fn from(size: WorkspaceSize) -> Self {
        Self { fixed: size.fixed * ALIGNMENT, per_example: size.per_example * ALIGNMENT }
    }
}

/// The sizes of both workspaces of a pass.
#[pyclass(frozen, get_all)]
pub struct Workspaces {
    saved: WorkspaceBytes,
    scratch: WorkspaceBytes,
}

/// The memory of a backward pass, as in [`Backward`].
#[pyclass(frozen)]
pub struct BackwardMemory {
    saved: Flat,
    scratch: Flat,
    g: Matrix,
    dx: Option<Matrix>,
    gradients: Option<Vec<Flat>>,
}

#[pymethods]
impl BackwardMemory {
    #[new]
    fn new(
        saved: Flat,
        scratch: Flat,
        g: Matrix,
        dx: Option<Matrix>,
        gradients: Option<Vec<Flat>>,
    ) -> Self {
        Self { saved, scratch, g, dx, gradients }
    }
}

/// A layer for inputs of one size.
#[pyclass(frozen)]
#[derive(Deserialize)]
pub struct Layer {
    #[serde(flatten)]
    pub spec: Spec,
    estimator: Estimator,
    /// Of its images and of its weights.
    #[serde(default)]
    channels_last: bool,
}

impl Layer {
    pub fn layout(&self) -> ImageLayout {
        if self.channels_last { ImageLayout::ChannelsLast } else { ImageLayout::ChannelsFirst }
    }

    /// # Safety
    /// As for [`Matrix::view`].
    unsafe fn views<'a>(&self, device: &'a Device, given: &[Flat]) -> Result<Parameters<View<'a>>> {
        self.spec.shapes().zip_list(given)?.try_map(|(shape, flat)| {
            // SAFETY: the caller's promise.
            unsafe { flat.shaped(shape)?.view(device, DType::F32) }
        })
    }

    /// # Safety
    /// As for [`Matrix::view`].
    unsafe fn posterior<'a>(&self, device: &'a Device, given: &[Flat]) -> Result<Posterior<'a>> {
        // SAFETY: the caller's promise.
        let posterior = self.spec.posterior(unsafe { self.views(device, given) }?);
        Ok(posterior.ok_or_else(|| Error::Invalid("the layer's weights have no noise".into()))?)
    }

    /// From those of the weights and of the bias, as far as they are given.
    ///
    /// # Safety
    /// As for [`Matrix::view`].
    unsafe fn centres<'a>(&self, device: &'a Device, given: &[Flat]) -> Result<Centres<'a>> {
        // SAFETY: the caller's promise.
        let view = |flat: &Flat, shape| unsafe { flat.shaped(shape)?.view(device, DType::F32) };
        let theta = given.first().map(|flat| view(flat, self.spec.weights()));
        let bias = given.get(1).map(|flat| view(flat, [1, self.spec.out_channels()]));
        Ok(Centres { theta: theta.transpose()?, bias: bias.transpose()? })
    }

    /// An empty gradient is one that will not be written.
    ///
    /// # Safety
    /// As for [`Matrix::view_mut`].
    unsafe fn gradients<'a>(
        &self,
        device: &'a Device,
        given: &[Flat],
    ) -> Result<Parameters<ViewMut<'a>>> {
        self.spec.shapes().zip_list(given)?.try_map(|(shape, flat)| {
            let shape = if flat.len == 0 { [0, 0] } else { shape };
            // SAFETY: the caller's promise.
            unsafe { flat.shaped(shape)?.view_mut(device, DType::F32) }
        })
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn pass<'a>(&'a self, device: &'a Device, call: &Call) -> Result<Pass<'a>> {
        // SAFETY: the caller's promise.
        unsafe {
            let parameters = self.views(device, &call.parameters)?;
            let x = call.x.view(device, device.precision().dtype())?;
            Ok(Pass::new(device, &self.spec, parameters, x, call.sampling(self.estimator))?)
        }
    }
}

#[pymethods]
impl Layer {
    /// From a layer's entry in a model file, with an `estimator`, perhaps `channels_last`, and
    /// without an image's sides. The parameters do not depend on those, so with no `image` the
    /// smallest will do.
    #[new]
    fn new(entry: &str, image: Option<[usize; 2]>) -> Result<Self> {
        let entry = with_placeholder_image(serde_json::from_str(entry)?);
        let mut layer: Self = serde_json::from_value(entry)?;
        if let Some(convolution) = layer.spec.convolution() {
            layer.spec = layer.spec.on_image(image.unwrap_or(convolution.window.extent()));
        }
        layer.spec.check()?;
        Ok(layer)
    }

    /// In the order in which every call takes them.
    #[getter]
    fn parameters(&self) -> Vec<ParameterFacts> {
        let spec = &self.spec;
        let spreads = Parameters {
            theta: false,
            spread: Some(true),
            bias: Some(false),
            bias_spread: Some(true),
        };
        let facts = spec.names().zip(spec.dimensions()).zip(spreads).zip(spec.kl_depends_on());
        let describe = |(((name, dimensions), is_spread), is_in_kl)| ParameterFacts {
            name,
            dimensions,
            is_spread,
            is_in_kl,
        };
        facts.into_iter().map(describe).collect()
    }

    #[getter]
    fn channels_last(&self) -> bool {
        self.channels_last
    }

    /// The value that a spread starts from.
    #[getter]
    fn initial_spread(&self) -> f32 {
        self.spec.initial_spread()
    }

    #[getter]
    fn is_noisy(&self) -> bool {
        self.spec.method.meaning().is_noisy()
    }

    #[getter]
    fn masks_inputs(&self) -> bool {
        self.spec.method.meaning().masks_inputs()
    }

    /// The most that an optimiser lets a spread be.
    #[getter]
    fn spread_ceiling(&self) -> f32 {
        self.spec.method.meaning().spread.map_or(f32::INFINITY, |spread| spread.ceiling)
    }

    #[getter]
    fn prunes(&self) -> bool {
        self.spec.method.meaning().prunes
    }

    /// The dimensions of one output: its values, or its channels, height and width.
    #[getter]
    fn output(&self) -> Vec<usize> {
        match self.spec.convolution() {
            Some(_) => self.spec.output().into(),
            None => vec![self.spec.outputs()],
        }
    }

    /// Whether a pass gives the same result with the channels last. Noise on inputs or on weights
    /// follows their order in memory, and so do spreads that weights share.
    fn suits_channels_last(&self, is_sampled: bool) -> bool {
        let meaning = self.spec.method.meaning();
        let has_own_spreads = meaning.spread.is_none_or(|spread| spread.sharing == Sharing::Weight);
        let noise_follows_outputs = match meaning.noise {
            NoiseSource::None => true,
            NoiseSource::Weights => self.estimator == Estimator::Lrt,
            _ => false,
        };
        has_own_spreads && (noise_follows_outputs || !is_sampled)
    }

    fn workspaces(&self, precision: Precision, on_gpu: bool, is_sampled: bool) -> Workspaces {
        let estimator = is_sampled.then_some(self.estimator);
        let target = Target { on_gpu, layout: self.layout(), precision: precision.into() };
        let [saved, scratch] = self.spec.workspace_sizes_at(target, estimator);
        Workspaces { saved: saved.into(), scratch: scratch.into() }
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn forward(&self, py: Python<'_>, call: &Call, saved: Flat, y: Matrix) -> Result<()> {
        // SAFETY: the caller's promise.
        py.detach(|| unsafe {
            let device = call.device()?.with_layout(self.layout());
            let saved = saved.as_workspace().view_mut(&device, DType::U8)?;
            let y = y.view_mut(&device, device.precision().dtype())?;
            Ok(self.pass(&device, call)?.forward(saved, y)?)
        })
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn backward(&self, py: Python<'_>, call: &Call, memory: &BackwardMemory) -> Result<()> {
        // SAFETY: the caller's promise.
        py.detach(|| unsafe {
            let device = call.device()?.with_layout(self.layout());
            let dtype = device.precision().dtype();
            let gradients = memory.gradients.as_ref().map(|given| self.gradients(&device, given));
            Ok(self.pass(&device, call)?.backward(Backward {
                saved: memory.saved.as_workspace().view(&device, DType::U8)?,
                scratch: memory.scratch.as_workspace().view_mut(&device, DType::U8)?,
                g: memory.g.view(&device, dtype)?,
                input_activation: Activation::Identity,
                dx: memory.dx.map(|dx| dx.view_mut(&device, dtype)).transpose()?,
                gradients: gradients.transpose()?,
            })?)
        })
    }

    /// Writes the input as dropout leaves it.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn mask_input(&self, call: &Call, masked: Matrix) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let device = call.device()?;
            let masked = masked.view_mut(&device, device.precision().dtype())?;
            Ok(self.pass(&device, call)?.mask_input(masked)?)
        }
    }

    /// Writes the masked means `w` and the variances `s` of a sample, or of the mean.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn operands(
        &self,
        place: Place,
        parameters: Vec<Flat>,
        is_sampled: bool,
        w: Flat,
        s: Flat,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let device = place.device(None)?;
            let out = |flat: Flat| flat.shaped(self.spec.weights())?.view_mut(&device, DType::F32);
            Ok(device.prepare(Prepare {
                posterior: self.posterior(&device, &parameters)?,
                mask: self.spec.mask(is_sampled),
                operands: Operands { w: out(w)?, s: out(s)? },
            })?)
        }
    }

    /// Turns their gradients into the parameters', in place.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn operands_backward(
        &self,
        place: Place,
        parameters: Vec<Flat>,
        is_sampled: bool,
        dw: Flat,
        ds: Flat,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let device = place.device(None)?;
            let out = |flat: Flat| flat.shaped(self.spec.weights())?.view_mut(&device, DType::F32);
            Ok(device.prepare_backward(PrepareBackward {
                posterior: self.posterior(&device, &parameters)?,
                mask: self.spec.mask(is_sampled),
                d_theta: out(dw)?,
                d_spread: out(ds)?,
            })?)
        }
    }

    /// The shape of the f64 totals that `kl` writes; see [`Spec::kl`].
    #[getter]
    fn kl_totals(&self) -> [usize; 2] {
        self.spec.kl_totals()
    }

    /// The shape of its f64 workspace.
    #[getter]
    fn kl_workspace(&self) -> [usize; 2] {
        Kl::WORKSPACE
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn kl(
        &self,
        py: Python<'_>,
        place: Place,
        parameters: Vec<Flat>,
        centres: Vec<Flat>,
        workspace: Flat,
        totals: Flat,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        py.detach(|| unsafe {
            let device = place.device(None)?;
            let workspace = workspace.shaped(Kl::WORKSPACE)?.view_mut(&device, DType::F64)?;
            let totals = totals.shaped(self.spec.kl_totals())?.view_mut(&device, DType::F64)?;
            let parameters = self.views(&device, &parameters)?;
            let centres = self.centres(&device, &centres)?;
            Ok(self.spec.kl_around(&device, parameters, centres, workspace, totals)?)
        })
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn kl_backward(
        &self,
        py: Python<'_>,
        place: Place,
        parameters: Vec<Flat>,
        centres: Vec<Flat>,
        factor: f32,
        gradients: Vec<Flat>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        py.detach(|| unsafe {
            let device = place.device(None)?;
            let parameters = self.views(&device, &parameters)?;
            let gradients = self.gradients(&device, &gradients)?;
            let centres = self.centres(&device, &centres)?;
            Ok(self
                .spec
                .kl_backward_around(&device, parameters, centres, factor, gradients, false)?)
        })
    }
}
