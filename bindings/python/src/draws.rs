//! Samples of weights, and of a linear layer's outputs, apart from a layer's own passes. All is f32.

use pyo3::prelude::*;
use sparse_vd::nn::{Moments, ProductMoments};
use sparse_vd::ops::{SampleOutputs, SampleWeights};
use sparse_vd::{Activation, DType, Estimator, Purpose};

use crate::Result;
use crate::call::Noise;
use crate::memory::Matrix;
use crate::place::Place;

/// Independent normal values.
#[pyclass(frozen)]
pub struct Normal {
    mean: Matrix,
    variance: Matrix,
}

#[pymethods]
impl Normal {
    #[new]
    fn new(mean: Matrix, variance: Matrix) -> Self {
        Self { mean, variance }
    }

    /// Of weights: one sample, and its derivative by the variance.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn sample_weights(
        &self,
        py: Python<'_>,
        place: Place,
        noise: Noise,
        sample: Matrix,
        weight_r: Matrix,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        py.detach(|| unsafe {
            let device = noise.device(place)?;
            Ok(device.sample_weights(SampleWeights {
                w: Some(self.mean.view(&device, DType::F32)?),
                s: self.variance.view(&device, DType::F32)?,
                noise: noise.sampling(place, Estimator::Shared).noise(Purpose::Weight),
                out: sample.view_mut(&device, DType::F32)?,
                weight_r: weight_r.view_mut(&device, DType::F32)?,
            })?)
        })
    }

    /// Of outputs: one sample.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn sample_outputs(
        &self,
        py: Python<'_>,
        place: Place,
        noise: Noise,
        y: Matrix,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        py.detach(|| unsafe {
            let device = noise.device(place)?;
            Ok(device.sample_outputs(SampleOutputs {
                mean: self.mean.view(&device, DType::F32)?,
                variance: Some(self.variance.view(&device, DType::F32)?),
                noise: noise.sampling(place, Estimator::Lrt).noise(Purpose::Prediction),
                activation: Activation::Identity,
                y: y.view_mut(&device, DType::F32)?,
            })?)
        })
    }

    /// Writes its own values, as those of a linear layer's outputs. `squares` is like `x`.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn measure(
        &self,
        place: Place,
        x: Matrix,
        weights: &Self,
        bias: &Self,
        squares: Matrix,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let device = place.device(None)?;
            let view = |matrix: Matrix| matrix.view(&device, DType::F32);
            let view_mut = |matrix: Matrix| matrix.view_mut(&device, DType::F32);
            let op = ProductMoments {
                x: view(x)?,
                weights: Moments { mean: view(weights.mean)?, variance: view(weights.variance)? },
                bias: Moments {
                    mean: Some(view(bias.mean)?),
                    variance: Some(view(bias.variance)?),
                },
                squares: view_mut(squares)?,
                product: Moments { mean: view_mut(self.mean)?, variance: view_mut(self.variance)? },
            };
            Ok(op.measure(&device)?)
        }
    }
}
