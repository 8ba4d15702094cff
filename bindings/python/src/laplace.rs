//! Laplace's algebra. Outputs and gradients are f32, in the host's memory, and a likelihood is JSON.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use sparse_vd::uncertainty::linearised::{self, Spectrum};
use sparse_vd::uncertainty::{Link, PredictOptions};

use crate::Result;
use crate::memory::{Flat, Matrix, to_bytes};
use crate::prediction::{Mixture, Prediction, Targets, copy_of};

/// As [`linearised::hessian_roots`], one after another. The rows of `outputs` have no gaps.
///
/// # Safety
/// The [package's promise](crate).
#[pyfunction]
pub unsafe fn hessian_roots<'py>(
    py: Python<'py>,
    likelihood: &str,
    outputs: Matrix,
) -> Result<Bound<'py, PyByteArray>> {
    let likelihood = serde_json::from_str(likelihood)?;
    let values = Flat { address: outputs.address, len: outputs.rows * outputs.cols };
    // SAFETY: the caller's promise.
    let roots = linearised::hessian_roots(&likelihood, outputs.cols, unsafe { values.as_slice() });
    Ok(to_bytes(py, &roots.concat()))
}

/// As [`linearised::Linearised`].
#[pyclass(frozen)]
pub struct Linearised {
    batch: linearised::Linearised,
}

#[pymethods]
impl Linearised {
    /// # Safety
    /// The [package's promise](crate).
    #[staticmethod]
    unsafe fn of(outputs: Flat, gradients: Flat, size: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        let batch =
            unsafe { linearised::Linearised::new(outputs.as_slice(), gradients.as_slice(), size) };
        Ok(Self { batch: batch? })
    }
}

/// As [`linearised::Curvature`].
#[pyclass]
pub struct Curvature {
    curvature: linearised::Curvature,
}

#[pymethods]
impl Curvature {
    #[new]
    fn new(size: usize, threads: usize) -> Result<Self> {
        Ok(Self { curvature: linearised::Curvature::new(size, threads)? })
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn add(&mut self, py: Python<'_>, gradients: Flat) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(py.detach(|| self.curvature.add(unsafe { gradients.as_slice() }))?)
    }

    fn most_likely_precision(&self, py: Python<'_>, weights: Vec<f32>) -> Result<f64> {
        Ok(py.detach(|| self.curvature.most_likely_precision(&weights))?)
    }
}

/// A [`linearised::Sweep`] under one curvature.
#[pyclass]
pub struct Sweep {
    spectrum: Spectrum,
    sweep: linearised::Sweep,
}

#[pymethods]
impl Sweep {
    #[classattr]
    const CHECKED_ROWS: usize = linearised::Sweep::CHECKED_ROWS;

    #[new]
    fn new(py: Python<'_>, curvature: &Curvature, likelihood: &str, width: usize) -> Result<Self> {
        let spectrum = py.detach(|| Spectrum::of(&curvature.curvature))?;
        Ok(Self {
            spectrum,
            sweep: linearised::Sweep::new(&serde_json::from_str(likelihood)?, width),
        })
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn add(&mut self, py: Python<'_>, batch: &Linearised, targets: Targets) -> Result<()> {
        // SAFETY: the caller's promise.
        let targets = unsafe { copy_of(Some(targets)) };
        Ok(py.detach(|| self.sweep.add(&self.spectrum, &batch.batch, targets))?)
    }

    /// The precision, and its calibration as JSON.
    fn best(&self, py: Python<'_>, most_likely: f64) -> Result<(f64, String)> {
        let (precision, calibration) = py.detach(|| self.sweep.best(most_likely));
        Ok((precision, serde_json::to_string(&calibration)?))
    }

    fn harmless(&self, most_likely: f64) -> f64 {
        self.sweep.harmless(most_likely)
    }
}

/// As [`linearised::Gaussian`]. Its factor and its precision are f64.
#[pyclass(frozen)]
pub struct Gaussian {
    gaussian: linearised::Gaussian,
}

#[pymethods]
impl Gaussian {
    #[new]
    fn new(curvature: &Curvature, prior_precision: f64, temperature: f64) -> Result<Self> {
        let gaussian =
            linearised::Gaussian::new(&curvature.curvature, prior_precision, temperature);
        Ok(Self { gaussian: gaussian? })
    }

    #[staticmethod]
    fn check_prior(precision: f64) -> Result<()> {
        Ok(linearised::Gaussian::check_prior(precision)?)
    }

    /// # Safety
    /// The [package's promise](crate).
    #[staticmethod]
    unsafe fn from_packed_factor(size: usize, lower: Flat, temperature: f64) -> Result<Self> {
        // SAFETY: the caller's promise.
        let lower = unsafe { lower.as_slice() };
        Ok(Self { gaussian: linearised::Gaussian::from_packed_factor(size, lower, temperature)? })
    }

    fn packed_factor<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        to_bytes(py, &self.gaussian.packed_factor())
    }

    fn precision<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        to_bytes(py, &self.gaussian.precision())
    }

    #[getter]
    fn temperature(&self) -> f64 {
        self.gaussian.temperature()
    }

    fn predict(
        &self,
        py: Python<'_>,
        empty: &Mixture,
        batch: &Linearised,
        first: usize,
        options: &Sampling,
    ) -> Result<Prediction> {
        let mixture = empty.mixture.clone();
        let predict =
            || self.gaussian.predict(mixture, batch.batch.clone(), first, options.options);
        Ok(Prediction { prediction: py.detach(predict)? })
    }
}

/// As [`PredictOptions`].
#[pyclass(frozen)]
pub struct Sampling {
    options: PredictOptions,
}

#[pymethods]
impl Sampling {
    #[new]
    fn new(samples: u32, seed: u64, uses_probit: bool) -> Self {
        let link = if uses_probit { Link::Probit } else { Link::Sampling };
        Self { options: PredictOptions { samples, seed, link } }
    }
}
