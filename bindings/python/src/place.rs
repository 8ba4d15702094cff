//! Where a call runs, and at which precision.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::num::NonZero;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use sparse_vd::{BorrowedStream, CpuOptions, CudaKernels, CudaOptions, Device, LiveStep};

use crate::Result;

/// The CPU's threads, or a GPU's stream.
#[pyclass(frozen, from_py_object)]
#[derive(Clone, Copy)]
pub enum Place {
    Cpu {
        threads: usize,
    },
    /// `workspace` is the address of [`workspace_bytes`] bytes.
    Gpu {
        ordinal: usize,
        stream: usize,
        workspace: u64,
    },
}

/// As [`sparse_vd::Precision`].
#[pyclass(frozen, eq, hash, from_py_object)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Precision {
    F32,
    Tf32,
    Bf16,
    F16,
}

impl From<Precision> for sparse_vd::Precision {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Tf32 => Self::Tf32,
            Precision::Bf16 => Self::Bf16,
            Precision::F16 => Self::F16,
        }
    }
}

fn kernels(ordinal: usize) -> Result<CudaKernels> {
    static KERNELS: Mutex<BTreeMap<usize, CudaKernels>> = Mutex::new(BTreeMap::new());
    Ok(match KERNELS.lock().unwrap_or_else(PoisonError::into_inner).entry(ordinal) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => {
            entry.insert(CudaKernels::primary(ordinal, CudaOptions::default())?).clone()
        }
    })
}

fn cpu(threads: usize) -> Result<Device> {
    static DEVICES: Mutex<BTreeMap<(usize, u32), Device>> = Mutex::new(BTreeMap::new());
    // A forked process has none of its parent's threads.
    let process = if threads > 1 { std::process::id() } else { 0 };
    Ok(match DEVICES.lock().unwrap_or_else(PoisonError::into_inner).entry((threads, process)) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => entry
            .insert(Device::cpu_with(CpuOptions { threads: Some(threads), simd: None })?)
            .clone(),
    })
}

/// The size of a stream's workspace on a GPU.
#[pyfunction]
pub fn workspace_bytes(ordinal: usize) -> Result<usize> {
    Ok(kernels(ordinal)?.workspace_bytes())
}

impl Place {
    /// A device at f32. A GPU's kernels XOR the u64 at `salt` into their noise's keys.
    ///
    /// # Safety
    /// A GPU's stream, workspace and salt must outlive the work that is queued.
    pub unsafe fn device(self, salt: Option<NonZero<u64>>) -> Result<Device> {
        match self {
            Self::Cpu { threads } => cpu(threads),
            Self::Gpu { ordinal, stream, workspace } => {
                let stream = BorrowedStream { stream, workspace: NonZero::new(workspace), salt };
                // SAFETY: the caller's promise. The kernels are kept for good.
                Ok(unsafe { Device::on_stream(&kernels(ordinal)?, stream) })
            }
        }
    }

    /// A device for an optimiser's step, whose count and rates a GPU reads from its `live` memory.
    ///
    /// # Safety
    /// A GPU's stream and those addresses must outlive the work that is queued.
    pub unsafe fn stepping_device(self, live: Option<LiveStep>) -> Result<Device> {
        let (Self::Gpu { ordinal, stream, .. }, Some(live)) = (self, live) else {
            // SAFETY: the caller's promise.
            return unsafe { self.device(None) };
        };
        let stream = BorrowedStream { stream, ..BorrowedStream::default() };
        // SAFETY: the caller's promise. The kernels are kept for good.
        Ok(unsafe { Device::on_stream_live(&kernels(ordinal)?, stream, live) })
    }
}
