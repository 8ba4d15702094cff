//! Owned matrices and borrowed views of them.

mod buffer;
mod dtype;
mod view;
mod workspace;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) use buffer::HostBuffer;
pub use buffer::{ALIGNMENT, Buffer, Location};
pub(crate) use dtype::with_element;
pub use dtype::{DType, Element};
pub use view::{Layout, MAX_DIMENSION, View, ViewMut};
pub(crate) use view::{Tile, check_length};
pub use workspace::WorkspaceSize;
pub(crate) use workspace::{Cutter, Take};

use crate::error::require;
use crate::memory::try_zeroed;
use crate::{Error, Result};

/// Padded rows pass through a host buffer of about this size on their way in or out.
const STAGING_BYTES: usize = 1 << 20;

/// A row-major matrix that owns its memory on one device. Vectors are matrices of one row.
///
/// Make one with [`Device::zeros`](crate::Device::zeros) or
/// [`Device::tensor`](crate::Device::tensor).
pub struct Tensor {
    buffer: Box<dyn Buffer>,
    layout: Layout,
    /// The bytes in all of its device's tensors.
    tally: Arc<AtomicUsize>,
}

impl Drop for Tensor {
    fn drop(&mut self) {
        self.tally.fetch_sub(self.buffer.size(), Ordering::Relaxed);
    }
}

impl Tensor {
    pub(crate) fn new(
        dtype: DType,
        [rows, cols]: [usize; 2],
        tally: Arc<AtomicUsize>,
        allocate: impl FnOnce(usize) -> Result<Box<dyn Buffer>>,
    ) -> Result<Self> {
        view::check_dimensions("tensor", [rows, cols])?;
        // Aligned rows let the GPU copy 16 bytes at a time and the CPU load whole cache lines.
        let row_bytes = match cols.saturating_mul(dtype.size()) {
            short @ 0..16 => short,
            bytes => bytes.next_multiple_of(bytes.next_power_of_two().min(ALIGNMENT)),
        };
        let size = rows.saturating_mul(row_bytes);
        let buffer = allocate(size)?;
        require!(buffer.size() >= size, "the back end allocated fewer than {size} bytes");
        let (location, address) = (buffer.location(), buffer.address());
        let pitch = row_bytes / dtype.size();
        tally.fetch_add(buffer.size(), Ordering::Relaxed);
        Ok(Self { buffer, layout: Layout { location, address, dtype, rows, cols, pitch }, tally })
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.layout.shape()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// Borrows the tensor for reading.
    pub fn view(&self) -> View<'_> {
        // SAFETY: `new` sized the buffer for this layout, and the view borrows `self`.
        unsafe { View::from_layout(self.layout) }
    }

    /// Borrows the tensor for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        // SAFETY: as in `view`, and the borrow is exclusive.
        unsafe { ViewMut::from_layout(self.layout) }
    }

    /// Replaces every element from a row-major slice, converting to the tensor's type.
    pub fn write<T: Element>(&mut self, values: &[T]) -> Result<()> {
        check_length("write", values.len(), self.shape())?;
        with_element!(self.dtype(), Stored => self.write_as::<T, Stored>(values))
    }

    /// Waits for the device, and returns the elements row by row, converted to `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.rows_to_vec(self.layout.rows)
    }

    /// The same, for no more than the first `rows` rows.
    pub fn rows_to_vec<T: Element>(&self, rows: usize) -> Result<Vec<T>> {
        with_element!(self.dtype(), Stored => self.read_as::<Stored, T>(rows.min(self.layout.rows)))
    }

    fn write_as<T: Element, Stored: Element>(&mut self, values: &[T]) -> Result<()> {
        let Layout { cols, pitch, .. } = self.layout;
        let Some((rows, mut staging)) = self.staging::<Stored>()? else { return Ok(()) };
        for (index, part) in values.chunks(rows * cols).enumerate() {
            let staged = &mut staging[..part.len() / cols * pitch];
            for (to, from) in staged.chunks_mut(pitch).zip(part.chunks(cols)) {
                convert(from, &mut to[..cols]);
            }
            let offset = index * rows * pitch * size_of::<Stored>();
            self.buffer.write(offset, bytemuck::cast_slice(staged))?;
        }
        Ok(())
    }

    fn read_as<Stored: Element, T: Element>(&self, count: usize) -> Result<Vec<T>> {
        let Layout { cols, pitch, .. } = self.layout;
        let mut values = try_zeroed(count * cols)?;
        let Some((rows, mut staging)) = self.staging::<Stored>()? else { return Ok(values) };
        for (index, part) in values.chunks_mut(rows * cols).enumerate() {
            let staged = &mut staging[..part.len() / cols * pitch];
            let offset = index * rows * pitch * size_of::<Stored>();
            self.buffer.read(offset, bytemuck::cast_slice_mut(staged))?;
            for (to, from) in part.chunks_mut(cols).zip(staged.chunks(pitch)) {
                convert(&from[..cols], to);
            }
        }
        Ok(values)
    }

    /// A buffer for some padded rows, with their number; `None` if the tensor is empty.
    fn staging<Stored: Element>(&self) -> Result<Option<(usize, Vec<Stored>)>, Error> {
        let Layout { rows, cols, pitch, .. } = self.layout;
        if rows == 0 || cols == 0 {
            return Ok(None);
        }
        let rows = (STAGING_BYTES / (pitch * size_of::<Stored>())).clamp(1, rows);
        Ok(Some((rows, try_zeroed(rows * pitch)?)))
    }
}

fn convert<From: Element, To: Element>(from: &[From], to: &mut [To]) {
    if From::DTYPE == To::DTYPE {
        to.copy_from_slice(bytemuck::cast_slice(from));
    } else {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = To::from_f64(from.to_f64()));
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Layout { rows, cols, dtype, location, .. } = self.layout;
        write!(f, "Tensor({rows}x{cols} {dtype} in {location})")
    }
}
