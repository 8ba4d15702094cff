//! The native half of `sparse_vd.torch`. It knows nothing of PyTorch: tensors arrive as addresses.
//!
//! The module is private to its package, which passes only live tensors of the stated types and
//! sizes, all on the stated device, with outputs that overlap nothing. Every `unsafe` block here
//! rests on that.

mod layer;
mod memory;
mod model;

use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use sparse_vd::Error;

/// A library error, on its way to becoming an exception.
struct Failure(Error);

type Result<T> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self(Error::Invalid(error.to_string()))
    }
}

impl From<Failure> for PyErr {
    fn from(Failure(error): Failure) -> Self {
        let message = error.to_string();
        match error {
            Error::Shape { .. }
            | Error::Operand { .. }
            | Error::Invalid(_)
            | Error::File { .. } => PyValueError::new_err(message),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
            Error::NoKernels => PyRuntimeError::new_err(format!(
                "{message}. On Linux no toolkit is needed: with g++ installed and NVCC unset, run \
                 `pip install --force-reinstall --no-deps ./bindings/python`, which fetches nvcc \
                 unless build isolation is turned off"
            )),
            // With its number, Python picks the subclass.
            Error::Io { source, .. } => {
                PyOSError::new_err((source.raw_os_error().unwrap_or(0), message))
            }
            _ => PyRuntimeError::new_err(message),
        }
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::layer::{Layer, adam};
    #[pymodule_export]
    use super::memory::workspace_bytes;
    #[pymodule_export]
    use super::model::{Pruned, load, save, widths};
}
