//! Adam's step, on a whole layer or on any tensor.

use std::num::NonZero;

use pyo3::prelude::*;
use sparse_vd::nn::LayerStep;
use sparse_vd::ops::{Parameter, Update};
use sparse_vd::{DType, Device, MAX_DIMENSION, Rule, Step, ViewMut};

use crate::Result;
use crate::layer::Layer;
use crate::memory::Flat;
use crate::place::Place;

/// A parameter with its gradient and its state, all f32.
#[pyclass(frozen, from_py_object)]
#[derive(Clone, Copy)]
pub struct AdamTensor {
    value: Flat,
    gradient: Flat,
    first_moment: Flat,
    second_moment: Flat,
}

#[pymethods]
impl AdamTensor {
    #[new]
    fn new(value: Flat, gradient: Flat, first_moment: Flat, second_moment: Flat) -> Self {
        Self { value, gradient, first_moment, second_moment }
    }
}

impl AdamTensor {
    /// The parameter and its gradient.
    ///
    /// # Safety
    /// As for [`Matrix::view_mut`](crate::memory::Matrix::view_mut).
    unsafe fn views(
        self,
        device: &Device,
        shape: [usize; 2],
    ) -> Result<(Parameter<'_>, ViewMut<'_>)> {
        // SAFETY: the caller's promise.
        let view = |flat: Flat| unsafe { flat.shaped(shape)?.view_mut(device, DType::F32) };
        let parameter = Parameter {
            value: view(self.value)?,
            first_moment: view(self.first_moment)?,
            second_moment: Some(view(self.second_moment)?),
        };
        Ok((parameter, view(self.gradient)?))
    }

    /// As many of the values from `start` on as fit into one row.
    fn row_from(self, start: usize) -> Self {
        let row = |flat: Flat| Flat {
            address: flat.address + (start * size_of::<f32>()) as u64,
            len: flat.len.saturating_sub(start).min(MAX_DIMENSION),
        };
        Self::new(
            row(self.value),
            row(self.gradient),
            row(self.first_moment),
            row(self.second_moment),
        )
    }
}

/// The settings of one step.
#[pyclass(frozen)]
pub struct AdamStep {
    step: Step,
    weight_decay: f32,
    kl_weight: f32,
    live: Option<sparse_vd::LiveStep>,
}

#[pymethods]
impl AdamStep {
    /// `index` counts the steps before this one.
    #[new]
    fn new(
        betas: (f64, f64),
        epsilon: f64,
        weight_decay: f32,
        index: u64,
        learning_rate: f64,
        kl_weight: f32,
    ) -> Self {
        let (beta1, beta2) = betas;
        let step = Step { rule: Rule::Adam { beta1, beta2, epsilon }, learning_rate, index };
        Self { step, weight_decay, kl_weight, live: None }
    }

    /// For a GPU, which reads the last three at these addresses as it runs.
    #[staticmethod]
    fn live(
        betas: (f64, f64),
        epsilon: f64,
        weight_decay: f32,
        index: NonZero<u64>,
        learning_rate: NonZero<u64>,
        kl_weight: NonZero<u64>,
    ) -> Self {
        let live = Some(sparse_vd::LiveStep { index, learning_rate, kl_weight });
        Self { live, ..Self::new(betas, epsilon, weight_decay, 0, 1.0, 1.0) }
    }

    /// Steps any tensor. No value ends above the `ceiling`.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn on_tensor(
        &self,
        py: Python<'_>,
        place: Place,
        tensor: AdamTensor,
        decays: bool,
        ceiling: f32,
    ) -> Result<()> {
        py.detach(|| {
            // SAFETY: the caller's promise.
            let device = unsafe { place.stepping_device(self.live) }?;
            for start in (0..tensor.value.len).step_by(MAX_DIMENSION) {
                let row = tensor.row_from(start);
                // SAFETY: the caller's promise.
                let (parameter, gradient) = unsafe { row.views(&device, [1, row.value.len]) }?;
                device.update(Update {
                    weight_decay: if decays { self.weight_decay } else { 0.0 },
                    ceiling,
                    ..Update::plain(parameter, gradient.view(), self.step)
                })?;
            }
            Ok(())
        })
    }

    /// Steps a whole layer, along the KL's gradient too.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn on_layer(
        &self,
        py: Python<'_>,
        place: Place,
        layer: &Layer,
        tensors: Vec<AdamTensor>,
    ) -> Result<()> {
        py.detach(|| {
            // SAFETY: the caller's promise.
            let device = unsafe { place.stepping_device(self.live) }?;
            let tensors = layer.spec.shapes().zip_list(tensors)?;
            // SAFETY: the caller's promise.
            let views =
                tensors.try_map(|(shape, tensor)| unsafe { tensor.views(&device, shape) })?;
            let (parameters, gradients) = views.unzip();
            let Self { step, weight_decay, kl_weight, .. } = *self;
            let op = LayerStep { parameters, gradients, kl_weight, weight_decay, step };
            Ok(layer.spec.step(&device, op)?)
        })
    }
}
