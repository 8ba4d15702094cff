//! What a layer's forward pass and its backward pass have in common.

use std::num::NonZero;

use pyo3::prelude::*;
use sparse_vd::nn::Sampling;
use sparse_vd::{Device, Draw, Estimator};

use crate::Result;
use crate::memory::{Flat, Matrix};
use crate::place::{Place, Precision};

/// Names the noise of a call.
#[pyclass(frozen, from_py_object)]
#[derive(Clone, Copy)]
pub struct Noise {
    /// Of a u64 in the memory of the call's place.
    key_address: NonZero<u64>,
    draw: u32,
    row_offset: u32,
}

#[pymethods]
impl Noise {
    #[new]
    fn new(key_address: NonZero<u64>, draw: u32, row_offset: u32) -> Self {
        Self { key_address, draw, row_offset }
    }
}

impl Noise {
    /// # Safety
    /// As for [`Place::device`], with the key as the salt.
    pub unsafe fn device(self, place: Place) -> Result<Device> {
        // SAFETY: the caller's promise.
        unsafe { place.device(Some(self.key_address)) }
    }

    /// # Safety
    /// On the CPU, the key must be readable.
    pub unsafe fn sampling(self, place: Place, estimator: Estimator) -> Sampling {
        let Self { key_address, draw, row_offset } = self;
        let salt = match place {
            // SAFETY: the caller's promise.
            Place::Cpu { .. } => unsafe { *(key_address.get() as *const u64) },
            // Its kernels read the key themselves.
            Place::Gpu { .. } => 0,
        };
        let draw = Draw { seed: 0, index: draw, row_offset };
        Sampling { estimator, draw, layer: 0, salt }
    }
}

/// With no noise it is a pass of the mean.
#[pyclass(frozen)]
pub struct Call {
    place: Place,
    precision: Precision,
    pub parameters: Vec<Flat>,
    pub x: Matrix,
    noise: Option<Noise>,
}

#[pymethods]
impl Call {
    #[new]
    fn new(
        place: Place,
        precision: Precision,
        parameters: Vec<Flat>,
        x: Matrix,
        noise: Option<Noise>,
    ) -> Self {
        Self { place, precision, parameters, x, noise }
    }
}

impl Call {
    /// # Safety
    /// As for [`Place::device`], with the noise's key as the salt.
    pub unsafe fn device(&self) -> Result<Device> {
        // SAFETY: the caller's promise.
        let device = unsafe { self.place.device(self.noise.map(|noise| noise.key_address)) }?;
        Ok(device.with_precision(self.precision.into())?)
    }

    /// # Safety
    /// On the CPU, the noise's key must be readable.
    pub unsafe fn sampling(&self, estimator: Estimator) -> Option<Sampling> {
        // SAFETY: the caller's promise.
        self.noise.map(|noise| unsafe { noise.sampling(self.place, estimator) })
    }
}
