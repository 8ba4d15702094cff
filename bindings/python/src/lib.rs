//! The native half of `sparse_vd.torch`. It knows nothing of PyTorch: tensors arrive as addresses.
//!
//! # The package's promise
//!
//! This module is private to its package, which passes only live tensors of the stated types and
//! sizes, all in the stated place, with outputs that overlap nothing. Every function that follows an
//! address is `unsafe`, and rests on that.

mod adam;
mod call;
mod draws;
mod file;
mod laplace;
mod layer;
mod memory;
mod merit;
mod outline;
mod place;
mod prediction;
mod pruned;
mod schedule;
mod sparse_layer;
mod state;

use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use sparse_vd::nn::{Pruning, SPREAD_LIMIT};
use sparse_vd::ops::CountKept;
use sparse_vd::optim::Sparsity;
use sparse_vd::uncertainty::MAX_SAMPLES;
use sparse_vd::{Error, Estimator, Method, Threshold};

/// A library error, on its way to becoming an exception.
pub struct Failure(Error);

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

/// The library's defaults and limits, as JSON.
#[pyfunction]
fn defaults() -> String {
    let defaults = serde_json::json!({
        "methods": Method::DEFAULTS,
        "method": Method::default().name(),
        "estimator": Estimator::default(),
        "pruning": Pruning::default(),
        "threshold_limit": Threshold::LIMIT,
        "spread_limit": SPREAD_LIMIT,
        "sample_limit": MAX_SAMPLES,
        "thresholds_at_once": CountKept::THRESHOLDS,
        "fine_tuning": {
            "kl_weight": Sparsity::FINE_TUNING_KL_WEIGHT,
            "spread": Sparsity::FINE_TUNING_SPREAD,
            "spread_rate": Sparsity::FINE_TUNING_SPREAD_RATE,
        },
    });
    defaults.to_string()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        adam::{AdamStep, AdamTensor},
        call::{Call, Noise},
        defaults,
        draws::Normal,
        file::{HostTensor, Loaded, load, save},
        laplace::{Curvature, Gaussian, Linearised, Sampling, Sweep, hessian_roots},
        layer::{BackwardMemory, Layer, ParameterFacts, WorkspaceBytes, Workspaces},
        memory::{Flat, Matrix},
        merit::{Swag, best_merits, merits_of_curvatures, merits_of_survivors},
        outline::{Architecture, Outline},
        place::{Place, Precision, workspace_bytes},
        prediction::{Mixture, Prediction, Targets},
        pruned::Pruned,
        schedule::{Schedule, count_kept, prune_groups, warm_up},
        sparse_layer::{SparseWeights, is_best_sparse_on_a_cpu, most_sparse_sites_on_a_gpu},
        state::{State, save_state, stored_bytes},
    };
}
