//! State files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use sparse_vd::io::{self, StateEntry, StateFile};

use crate::Result;
use crate::memory::Flat;

/// `entries` is JSON: a [`StateEntry`] for each name. Each that is not tied has its `bytes`.
///
/// # Safety
/// The [package's promise](crate).
#[pyfunction]
pub unsafe fn save_state(
    py: Python<'_>,
    path: PathBuf,
    entries: &str,
    bytes: BTreeMap<String, Flat>,
) -> Result<()> {
    py.detach(|| {
        let mut file = StateFile::new(path);
        for (name, entry) in serde_json::from_str::<BTreeMap<String, StateEntry>>(entries)? {
            // SAFETY: the caller's promise.
            let values = bytes.get(&name).map(|flat| unsafe { flat.as_slice() });
            file.insert(&name, entry, values.unwrap_or_default())?;
        }
        Ok(file.write()?)
    })
}

/// As [`io::stored_bytes`].
#[pyfunction]
pub fn stored_bytes(values: u64, kept: u64, value_bytes: u64) -> u64 {
    io::stored_bytes(values, kept, value_bytes)
}

/// A checked state.
#[pyclass(frozen)]
pub struct State {
    file: StateFile<'static>,
}

#[pymethods]
impl State {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Result<Self> {
        Ok(Self { file: py.detach(|| StateFile::read(&path))? })
    }

    /// As JSON.
    fn entries(&self) -> Result<String> {
        Ok(serde_json::to_string(self.file.entries())?)
    }

    /// # Safety
    /// The [package's promise](crate).
    unsafe fn copy_to(&self, py: Python<'_>, name: &str, bytes: Flat) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(py.detach(|| self.file.copy_to(name, unsafe { bytes.as_mut_slice() }))?)
    }
}
