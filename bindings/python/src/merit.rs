//! Ranking weights for a subnetwork. Merits are f64, and all memory is the host's.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use sparse_vd::uncertainty::linearised::merit;

use crate::Result;
use crate::memory::{Flat, to_bytes};

/// From the curvature's diagonal, in f64.
///
/// # Safety
/// The [package's promise](crate).
#[pyfunction]
pub unsafe fn merits_of_curvatures(py: Python<'_>, diagonal: Flat) -> Bound<'_, PyByteArray> {
    // SAFETY: the caller's promise.
    let diagonal = unsafe { diagonal.as_slice() }.iter().copied();
    to_bytes(py, &Vec::from_iter(diagonal.map(merit::of_curvature)))
}

/// From Sparse VD's masked means and log variances, in f32.
///
/// # Safety
/// The [package's promise](crate).
#[pyfunction]
pub unsafe fn merits_of_survivors(
    py: Python<'_>,
    masked: Flat,
    log_sigma2: Flat,
) -> Bound<'_, PyByteArray> {
    // SAFETY: the caller's promise.
    let weights = unsafe { masked.as_slice().iter().zip(log_sigma2.as_slice()) };
    let merits = weights.map(|(&theta, &spread)| merit::of_survivor(theta, spread));
    to_bytes(py, &Vec::from_iter(merits))
}

/// As [`merit::best`].
///
/// # Safety
/// The [package's promise](crate).
#[pyfunction]
pub unsafe fn best_merits(merits: Flat, size: usize) -> Result<Vec<u32>> {
    // SAFETY: the caller's promise.
    Ok(merit::best(unsafe { merits.as_slice() }, size)?)
}

/// As [`merit::Swag`].
#[pyclass]
pub struct Swag {
    walk: merit::Swag,
}

#[pymethods]
impl Swag {
    #[classattr]
    const ITERATES: u64 = merit::Swag::ITERATES;
    #[classattr]
    const STEPS_BETWEEN: u64 = merit::Swag::STEPS_BETWEEN;
    #[classattr]
    const RATE: f64 = merit::Swag::RATE;
    #[classattr]
    const MOMENTUM: f64 = merit::Swag::MOMENTUM;

    #[new]
    fn new() -> Self {
        Self { walk: merit::Swag::default() }
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn add(&mut self, weights: Flat) {
        // SAFETY: the caller's promise.
        self.walk.add(unsafe { weights.as_slice() });
    }

    fn merits<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        to_bytes(py, &self.walk.merits())
    }
}
