//! Borrowed row-major matrices with a row pitch.

use std::marker::PhantomData;
use std::ops::Range;

use super::{DType, Element, Location};
use crate::{Error, Result};

/// The most rows or columns that a matrix may have. Offsets are 64-bit, so their product is free.
pub const MAX_DIMENSION: usize = 1 << 30;

/// Where a matrix lies. Element `(i, j)` is `i * pitch + j` elements after `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Whose memory it is.
    pub location: Location,
    /// The first element.
    pub address: u64,
    /// The element type.
    pub dtype: DType,
    /// The number of rows.
    pub rows: usize,
    /// The number of columns.
    pub cols: usize,
    /// Elements from one row to the next.
    pub pitch: usize,
}

impl Layout {
    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    fn of_slice<T: Element>(data: *const [T], [rows, cols]: [usize; 2]) -> Result<Self> {
        check_length("view", data.len(), [rows, cols])?;
        let address = data.expose_provenance() as u64;
        Ok(Self { location: Location::Host, address, dtype: T::DTYPE, rows, cols, pitch: cols })
    }

    #[inline]
    fn pitched(data: *const [f32], [rows, cols]: [usize; 2], pitch: usize) -> Self {
        assert!(cols <= pitch && rows * pitch <= data.len() + (pitch - cols));
        let address = data.expose_provenance() as u64;
        Self { location: Location::Host, address, dtype: DType::F32, rows, cols, pitch }
    }

    /// The part of the matrix that lies inside both ranges.
    #[inline]
    fn clip(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let clip = |range: Range<usize>, len: usize| range.start.min(len)..range.end.min(len);
        let (rows, cols) = (clip(rows, self.rows), clip(cols, self.cols));
        let offset = (rows.start * self.pitch + cols.start) * self.dtype.size();
        Self { address: self.address + offset as u64, rows: rows.len(), cols: cols.len(), ..self }
    }

    #[inline(always)]
    fn host_pointer<T: Element>(&self) -> *mut T {
        assert!(matches!(self.location, Location::Host) && self.dtype == T::DTYPE);
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    #[inline(always)]
    fn host_row<T: Element>(&self, row: usize) -> *mut T {
        assert!(row < self.rows);
        self.host_pointer::<T>().wrapping_add(row * self.pitch)
    }
}

pub(super) fn check_dimensions(op: &'static str, [rows, cols]: [usize; 2]) -> Result<()> {
    if rows.max(cols) <= MAX_DIMENSION {
        return Ok(());
    }
    let problem = format!("{rows}x{cols} is past the limit of {MAX_DIMENSION} rows or columns");
    Err(Error::Shape { op, problem })
}

pub(crate) fn check_length(op: &'static str, len: usize, [rows, cols]: [usize; 2]) -> Result<()> {
    check_dimensions(op, [rows, cols])?;
    if rows.checked_mul(cols) == Some(len) {
        return Ok(());
    }
    Err(Error::Shape { op, problem: format!("{len} values do not make a {rows}x{cols} matrix") })
}

/// A matrix that an op reads.
///
/// ```
/// # use sparse_vd::View;
/// let view = View::from_slice(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
/// assert_eq!(view.block(0..2, 1..3).shape(), [2, 2]);
/// # Ok::<(), sparse_vd::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    layout: Layout,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> View<'a> {
    /// Borrows a row-major slice in host memory.
    pub fn from_slice<T: Element>(data: &'a [T], shape: [usize; 2]) -> Result<Self> {
        Ok(Self { layout: Layout::of_slice(data, shape)?, borrow: PhantomData })
    }

    /// Borrows a slice whose rows lie `pitch` apart.
    #[inline]
    pub(crate) fn with_pitch(data: &'a [f32], shape: [usize; 2], pitch: usize) -> Self {
        Self { layout: Layout::pitched(data, shape, pitch), borrow: PhantomData }
    }

    /// Borrows memory that this crate did not allocate.
    ///
    /// # Safety
    /// The address must be non-null and aligned to the element size, neither dimension may pass
    /// [`MAX_DIMENSION`], and `pitch >= cols`. Every element must be initialised, and stay
    /// allocated and unchanged for `'a` and until the work queued on it has run.
    pub unsafe fn from_layout(layout: Layout) -> Self {
        Self { layout, borrow: PhantomData }
    }

    /// Where the matrix lies.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.layout.shape()
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.layout.rows
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.layout.cols
    }

    /// The part that lies inside both ranges; whatever reaches past an edge is left out.
    #[inline]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { layout: self.layout.clip(rows, cols), ..self }
    }

    /// The rows that lie inside the range.
    pub fn rows(self, rows: Range<usize>) -> Self {
        self.block(rows, 0..usize::MAX)
    }

    /// The first element of a host matrix of `T`.
    #[inline(always)]
    pub(crate) fn as_ptr<T: Element>(&self) -> *const T {
        self.layout.host_pointer()
    }

    /// One row of a host matrix of `T`.
    #[inline(always)]
    pub(crate) fn row<T: Element>(&self, row: usize) -> &'a [T] {
        // SAFETY: `host_row` checks the place, type and index; the view borrows the row for 'a.
        unsafe { std::slice::from_raw_parts(self.layout.host_row(row), self.layout.cols) }
    }
}

/// A matrix that an op writes.
#[derive(Debug)]
pub struct ViewMut<'a> {
    layout: Layout,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> ViewMut<'a> {
    /// Borrows a row-major slice in host memory.
    pub fn from_slice<T: Element>(data: &'a mut [T], shape: [usize; 2]) -> Result<Self> {
        Ok(Self { layout: Layout::of_slice(&raw mut *data, shape)?, borrow: PhantomData })
    }

    /// Borrows a slice whose rows lie `pitch` apart.
    #[inline]
    pub(crate) fn with_pitch(data: &'a mut [f32], shape: [usize; 2], pitch: usize) -> Self {
        Self { layout: Layout::pitched(&raw mut *data, shape, pitch), borrow: PhantomData }
    }

    /// Borrows memory that this crate did not allocate.
    ///
    /// # Safety
    /// As for [`View::from_layout`], and nothing else may read or write the elements meanwhile.
    pub unsafe fn from_layout(layout: Layout) -> Self {
        Self { layout, borrow: PhantomData }
    }

    /// Where the matrix lies.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.layout.shape()
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.layout.rows
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.layout.cols
    }

    /// The same matrix, for reading.
    pub fn view(&self) -> View<'_> {
        View { layout: self.layout, borrow: PhantomData }
    }

    /// The same matrix, for reading from now on.
    pub fn into_view(self) -> View<'a> {
        View { layout: self.layout, borrow: PhantomData }
    }

    /// Its rows with none of their elements, which therefore borrow nothing.
    pub(crate) fn without_columns(&self) -> View<'a> {
        // SAFETY: a view of no elements reads no memory.
        unsafe { View::from_layout(Layout { cols: 0, ..self.layout }) }
    }

    /// The same matrix, for a shorter time.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { layout: self.layout, borrow: PhantomData }
    }

    /// The part that lies inside both ranges; whatever reaches past an edge is left out.
    #[inline]
    pub fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { layout: self.layout.clip(rows, cols), ..self }
    }

    /// The rows that lie inside the range.
    pub fn rows(self, rows: Range<usize>) -> Self {
        self.block(rows, 0..usize::MAX)
    }

    /// Cuts the matrix into disjoint tiles of at most `size`, row by row, each with its corner.
    pub(crate) fn tiles(self, size: [usize; 2]) -> impl Iterator<Item = Tile<'a>> + Send {
        let (layout, [height, width]) = (self.layout, size.map(|n| n.clamp(1, MAX_DIMENSION)));
        (0..layout.rows).step_by(height).flat_map(move |row| {
            (0..layout.cols).step_by(width).map(move |col| {
                let layout = layout.clip(row..row + height, col..col + width);
                let (rows, cols) = (row..row + layout.rows, col..col + layout.cols);
                Tile { rows, cols, out: Self { layout, borrow: PhantomData } }
            })
        })
    }

    /// The first element of a host matrix of `T`.
    #[inline(always)]
    pub(crate) fn as_mut_ptr<T: Element>(&mut self) -> *mut T {
        self.layout.host_pointer()
    }

    /// One row of a host matrix of `T`.
    #[inline(always)]
    pub(crate) fn row<T: Element>(&mut self, row: usize) -> &mut [T] {
        // SAFETY: `host_row` checks the place, type and index; `self` alone borrows the row.
        unsafe { std::slice::from_raw_parts_mut(self.layout.host_row(row), self.layout.cols) }
    }
}

/// A piece of an output, and where it lies in the whole.
pub(crate) struct Tile<'a> {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub out: ViewMut<'a>,
}

impl Tile<'_> {
    /// The same piece of another matrix.
    pub(crate) fn of<'b>(&self, matrix: View<'b>) -> View<'b> {
        matrix.block(self.rows.clone(), self.cols.clone())
    }
}
