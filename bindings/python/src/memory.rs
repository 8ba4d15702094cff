//! The caller's memory, which arrives as addresses.

use bytemuck::Pod;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use sparse_vd::tensor::{ALIGNMENT, Layout};
use sparse_vd::{DType, Device, Error, MAX_DIMENSION, View, ViewMut};

use crate::Result;

/// Rows of adjacent values.
#[pyclass(frozen, from_py_object)]
#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: u64,
    pub rows: usize,
    pub cols: usize,
    /// The values from the start of one row to that of the next.
    pub pitch: usize,
}

/// Adjacent values.
#[pyclass(frozen, from_py_object)]
#[derive(Clone, Copy)]
pub struct Flat {
    pub address: u64,
    pub len: usize,
}

#[pymethods]
impl Matrix {
    #[new]
    fn new(address: u64, rows: usize, cols: usize, pitch: usize) -> Self {
        Self { address, rows, cols, pitch }
    }
}

#[pymethods]
impl Flat {
    #[new]
    fn new(address: u64, len: usize) -> Self {
        Self { address, len }
    }
}

impl Flat {
    /// As a matrix of this shape.
    pub fn shaped(self, [rows, cols]: [usize; 2]) -> Result<Matrix> {
        let Self { address, len } = self;
        if len != rows * cols {
            let message =
                format!("a parameter has {len} values, but the layer needs {rows}x{cols}");
            return Err(Error::Invalid(message).into());
        }
        Ok(Matrix::packed(address, rows, cols))
    }

    /// Bytes as a workspace.
    pub fn as_workspace(self) -> Matrix {
        Matrix::packed(self.address, self.len / ALIGNMENT, ALIGNMENT)
    }

    /// # Safety
    /// It must hold values of this type in host memory, which nothing changes while the slice lives.
    pub unsafe fn as_slice<'a, T>(self) -> &'a [T] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.address as *const T, self.len) }
    }

    /// # Safety
    /// As for [`as_slice`](Self::as_slice), and nothing else may read them either.
    pub unsafe fn as_mut_slice<'a, T>(self) -> &'a mut [T] {
        if self.len == 0 {
            return &mut [];
        }
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut T, self.len) }
    }
}

impl Matrix {
    /// With no gap between its rows.
    pub fn packed(address: u64, rows: usize, cols: usize) -> Self {
        Self { address, rows, cols, pitch: cols }
    }

    fn layout(self, device: &Device, dtype: DType) -> Result<Layout> {
        let Self { address, rows, cols, pitch } = self;
        if rows.max(cols) > MAX_DIMENSION {
            let message =
                format!("{rows}x{cols} is past the limit of {MAX_DIMENSION} rows or columns");
            return Err(Error::Invalid(message).into());
        }
        Ok(Layout {
            location: device.location(),
            // An empty tensor has no address, and a lone row any pitch.
            address: if rows * cols == 0 { ALIGNMENT as u64 } else { address },
            dtype,
            rows,
            cols,
            pitch: if rows > 1 { pitch } else { cols },
        })
    }

    /// # Safety
    /// It must hold values of this type, in the device's memory, for as long as the view lives.
    pub unsafe fn view(self, device: &Device, dtype: DType) -> Result<View<'_>> {
        // SAFETY: the caller's promise.
        Ok(unsafe { View::from_layout(self.layout(device, dtype)?) })
    }

    /// # Safety
    /// As for [`view`](Self::view), and no other view may overlap it.
    pub unsafe fn view_mut(self, device: &Device, dtype: DType) -> Result<ViewMut<'_>> {
        // SAFETY: the caller's promise.
        Ok(unsafe { ViewMut::from_layout(self.layout(device, dtype)?) })
    }
}

/// A copy that `torch.frombuffer` takes.
pub fn to_bytes<'py, T: Pod>(py: Python<'py>, values: &[T]) -> Bound<'py, PyByteArray> {
    PyByteArray::new(py, bytemuck::cast_slice(values))
}
