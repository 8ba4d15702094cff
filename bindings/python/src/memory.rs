//! The caller's devices and memory.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::num::NonZero;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use sparse_vd::tensor::{ALIGNMENT, Layout};
use sparse_vd::{
    BorrowedStream, CpuOptions, CudaKernels, CudaOptions, DType, Device, Error, LiveStep,
    MAX_DIMENSION, Precision, View, ViewMut,
};

use crate::Result;

/// The GPU's number, its stream and its workspace; or -1, the CPU's threads and 0.
pub type Place = (isize, usize, u64);

/// An address, and the rows, columns and pitch there.
pub type Matrix = (u64, usize, usize, usize);

/// An address, and the number of adjacent values there.
pub type Flat = (u64, usize);

/// The addresses of an optimiser's step count, learning rate and KL weight.
pub type Live = [NonZero<u64>; 3];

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
    let key = (threads, if threads > 1 { std::process::id() } else { 0 });
    Ok(match DEVICES.lock().unwrap_or_else(PoisonError::into_inner).entry(key) {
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

/// A device, and views of memory on it.
pub struct Target {
    pub device: Device,
    /// What the host must XOR into the noise's keys. A GPU reads it by itself.
    pub salt: u64,
}

impl Target {
    /// For an optimiser's step. A GPU reads its count and rates at the `live` addresses.
    pub fn stepping(place: Place, live: Option<Live>) -> Result<Self> {
        let (ordinal, stream, _) = place;
        let (Ok(ordinal), Some([index, learning_rate, kl_weight])) = (ordinal.try_into(), live)
        else {
            return Self::new(place, Precision::F32, 0);
        };
        let stream = BorrowedStream { stream, ..BorrowedStream::default() };
        let step = LiveStep { index, learning_rate, kl_weight };
        // SAFETY: the package's promise. The kernels are kept for good.
        let device = unsafe { Device::on_stream_live(&kernels(ordinal)?, stream, step) };
        Ok(Self { device, salt: 0 })
    }

    /// `key` is the address of a u64, or 0.
    pub fn new(
        (ordinal, stream, workspace): Place,
        precision: Precision,
        key: u64,
    ) -> Result<Self> {
        let (device, salt) = if let Ok(ordinal) = usize::try_from(ordinal) {
            let stream = BorrowedStream {
                stream,
                workspace: NonZero::new(workspace),
                salt: NonZero::new(key),
            };
            // SAFETY: the package's promise. The kernels are kept for good.
            (unsafe { Device::on_stream(&kernels(ordinal)?, stream) }, 0)
        } else {
            // SAFETY: the package's promise.
            (cpu(stream)?, unsafe { (key as *const u64).as_ref() }.map_or(0, |key| *key))
        };
        Ok(Self {
            device: if precision == Precision::F32 {
                device
            } else {
                device.with_precision(precision)?
            },
            salt,
        })
    }

    fn layout(&self, dtype: DType, (address, rows, cols, pitch): Matrix) -> Result<Layout> {
        if rows.max(cols) > MAX_DIMENSION {
            return Err(Error::Invalid(format!(
                "{rows}x{cols} is past the limit of {MAX_DIMENSION} rows or columns"
            ))
            .into());
        }
        // An empty tensor has no address, and a lone row any pitch.
        let address = if rows * cols == 0 { ALIGNMENT as u64 } else { address };
        Ok(Layout {
            location: self.device.location(),
            address,
            dtype,
            rows,
            cols,
            pitch: if rows > 1 { pitch } else { cols },
        })
    }

    pub fn view(&self, dtype: DType, matrix: Matrix) -> Result<View<'_>> {
        // SAFETY: the package's promise.
        Ok(unsafe { View::from_layout(self.layout(dtype, matrix)?) })
    }

    pub fn view_mut(&self, dtype: DType, matrix: Matrix) -> Result<ViewMut<'_>> {
        // SAFETY: the package's promise.
        Ok(unsafe { ViewMut::from_layout(self.layout(dtype, matrix)?) })
    }
}

/// Adjacent values as a matrix of this shape.
pub fn shaped((address, len): Flat, [rows, cols]: [usize; 2]) -> Result<Matrix> {
    if len == rows * cols {
        return Ok((address, rows, cols, cols));
    }
    Err(Error::Invalid(format!("a parameter has {len} values, but the layer needs {rows}x{cols}"))
        .into())
}

/// Adjacent bytes as a workspace.
pub fn workspace((address, len): Flat) -> Matrix {
    (address, len / ALIGNMENT, ALIGNMENT, ALIGNMENT)
}
