//! Model files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use sparse_vd::io::{ModelFile, Values};

use crate::Result;
use crate::memory::{Flat, to_bytes};

/// f32 values in host memory.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct HostTensor {
    dimensions: Vec<usize>,
    values: Flat,
}

#[pymethods]
impl HostTensor {
    #[new]
    fn new(dimensions: Vec<usize>, values: Flat) -> Self {
        Self { dimensions, values }
    }
}

pub type Tensors = BTreeMap<String, HostTensor>;

/// Copies the tensors.
///
/// # Safety
/// Their values must be readable.
pub unsafe fn file_of(path: PathBuf, metadata: &str, tensors: Tensors) -> Result<ModelFile> {
    let mut file =
        ModelFile { path, metadata: serde_json::from_str(metadata)?, ..ModelFile::default() };
    for (name, HostTensor { dimensions, values }) in tensors {
        // SAFETY: the caller's promise.
        let values = unsafe { values.as_slice::<f32>() };
        file.tensors.insert(name, (dimensions, Values::F32(values.into())));
    }
    Ok(file)
}

/// Writes a model file, if it would load again.
///
/// # Safety
/// The [package's promise](crate).
#[pyfunction]
pub unsafe fn save(py: Python<'_>, path: PathBuf, metadata: &str, tensors: Tensors) -> Result<()> {
    py.detach(|| {
        // SAFETY: the caller's promise.
        let file = unsafe { file_of(path, metadata, tensors) }?;
        file.clone().take_model()?;
        Ok(file.write()?)
    })
}

/// A checked model.
#[pyclass(frozen, get_all)]
pub struct Loaded {
    /// As JSON.
    metadata: String,
    /// Each parameter's bytes. A pruned model has none.
    tensors: BTreeMap<String, Py<PyByteArray>>,
}

#[pyfunction]
pub fn load(py: Python<'_>, path: PathBuf) -> Result<Loaded> {
    let file = py.detach(|| ModelFile::read(&path))?;
    let mut tensors = BTreeMap::new();
    if file.metadata.pruned.is_none() {
        file.clone().take_model()?;
        for (name, (_, values)) in &file.tensors {
            if let Values::F32(values) = values {
                tensors.insert(name.clone(), to_bytes(py, values).unbind());
            }
        }
    }
    Ok(Loaded { metadata: serde_json::to_string(&file.metadata)?, tensors })
}
