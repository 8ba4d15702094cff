//! Predictions with uncertainty, and their scores. All memory is the host's.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use sparse_vd::{data, uncertainty};

use crate::Result;
use crate::memory::{Flat, to_bytes};

/// A batch's targets.
#[pyclass(frozen, from_py_object)]
#[derive(Clone, Copy)]
pub enum Targets {
    /// u32
    Labels { labels: Flat },
    /// f32
    Values { values: Flat },
}

/// # Safety
/// The [package's promise](crate).
pub unsafe fn copy_of(targets: Option<Targets>) -> data::Targets {
    // SAFETY: the caller's promise.
    unsafe {
        match targets {
            None => data::Targets::Unknown,
            Some(Targets::Labels { labels }) => data::Targets::Labels(labels.as_slice().into()),
            Some(Targets::Values { values }) => data::Targets::Values(values.as_slice().into()),
        }
    }
}

/// As [`uncertainty::Mixture`].
#[pyclass]
pub struct Mixture {
    pub mixture: uncertainty::Mixture,
}

#[pymethods]
impl Mixture {
    /// `likelihood` is JSON, as in a model file.
    ///
    /// # Safety
    /// The [package's promise](crate).
    #[staticmethod]
    unsafe fn of(
        examples: usize,
        outputs: usize,
        likelihood: &str,
        targets: Option<Targets>,
    ) -> Result<Self> {
        let likelihood = serde_json::from_str(likelihood)?;
        // SAFETY: the caller's promise.
        let targets = unsafe { copy_of(targets) };
        Ok(Self { mixture: uncertainty::Mixture::new(examples, outputs, &likelihood, targets)? })
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn add(&mut self, py: Python<'_>, sample: Flat) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(py.detach(|| self.mixture.add_sample(unsafe { sample.as_slice() }))?)
    }

    fn finish(&self) -> Result<Prediction> {
        Ok(Prediction { prediction: self.mixture.clone().finish()? })
    }
}

/// As [`uncertainty::Prediction`]. Its values come as the bytes of f64s.
#[pyclass]
pub struct Prediction {
    pub prediction: uncertainty::Prediction,
}

#[pymethods]
impl Prediction {
    fn extend(&mut self, later: &Self) -> Result<()> {
        Ok(self.prediction.extend(&later.prediction)?)
    }

    #[getter]
    fn examples(&self) -> usize {
        self.prediction.examples()
    }

    fn mean<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        to_bytes(py, &self.prediction.mean)
    }

    fn model_variance<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        to_bytes(py, &self.prediction.model_variance)
    }

    fn noise_variance<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        to_bytes(py, &self.prediction.noise_variance)
    }

    fn entropy<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        to_bytes(py, &self.prediction.entropy)
    }

    fn mutual_information<'py>(&self, py: Python<'py>) -> Bound<'py, PyByteArray> {
        to_bytes(py, &self.prediction.mutual_information)
    }

    fn intervals<'py>(&self, py: Python<'py>, level: f64) -> Result<Bound<'py, PyByteArray>> {
        Ok(to_bytes(py, &self.prediction.intervals(level)?))
    }

    /// As JSON. With no `targets`, they are those that it was made with.
    ///
    /// # Safety
    /// The [package's promise](crate).
    unsafe fn metrics(&self, targets: Option<Targets>, level: f64) -> Result<String> {
        let metrics = if targets.is_some() {
            // SAFETY: the caller's promise.
            let targets = unsafe { copy_of(targets) };
            self.prediction.clone().with_targets(targets)?.metrics(level)?
        } else {
            self.prediction.metrics(level)?
        };
        Ok(serde_json::to_string(&metrics)?)
    }
}
