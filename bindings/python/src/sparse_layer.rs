//! One pruned layer, whose weights lie in the caller's tensors.

use pyo3::prelude::*;
use sparse_vd::ops::{SparseForward, SparseLayer};
use sparse_vd::{DType, MAX_DIMENSION, sparse};

use crate::Result;
use crate::layer::Layer;
use crate::memory::{Flat, Matrix};
use crate::place::{Place, Precision};

/// As [`sparse::is_best_sparse_on_a_cpu`].
#[pyfunction]
pub fn is_best_sparse_on_a_cpu(layer: &Layer, kept: usize) -> bool {
    sparse::is_best_sparse_on_a_cpu(&layer.spec, kept)
}

/// As [`sparse::most_sparse_sites_on_a_gpu`], up to the most that its kernels take.
#[pyfunction]
pub fn most_sparse_sites_on_a_gpu(layer: &Layer, kept: usize, precision: Precision) -> usize {
    sparse::most_sparse_sites_on_a_gpu(&layer.spec, kept, precision.into()).min(MAX_DIMENSION)
}

/// The memory of a [`SparseLayer`].
#[pyclass(frozen)]
pub struct SparseWeights {
    offsets: Flat,
    columns: Flat,
    values: Flat,
    bias: Flat,
}

#[pymethods]
impl SparseWeights {
    #[new]
    fn new(offsets: Flat, columns: Flat, values: Flat, bias: Flat) -> Self {
        Self { offsets, columns, values, bias }
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn run(
        &self,
        py: Python<'_>,
        layer: &Layer,
        place: Place,
        x: Matrix,
        y: Matrix,
        scratch: Option<Matrix>,
    ) -> Result<()> {
        let spec = &layer.spec;
        // SAFETY: the caller's promise.
        py.detach(|| unsafe {
            let device = place.device(None)?.with_layout(layer.layout());
            let row = |flat: Flat, dtype| flat.shaped([1, flat.len])?.view(&device, dtype);
            let layer = SparseLayer {
                convolution: spec.as_convolution(),
                offsets: row(self.offsets, DType::U32)?,
                columns: row(self.columns, DType::U32)?,
                values: row(self.values, DType::F32)?,
                bias: row(self.bias, DType::F32)?,
                activation: spec.activation,
                pool: None,
            };
            Ok(device.sparse_forward(SparseForward {
                x: x.view(&device, DType::F32)?,
                inputs: None,
                layers: &[layer],
                scratch: scratch.map(|room| room.view_mut(&device, DType::F32)).transpose()?,
                y: y.view_mut(&device, DType::F32)?,
            })?)
        })
    }
}
