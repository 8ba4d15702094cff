//! Untyped memory that is cut into matrices.

use std::marker::PhantomData;

use super::{ALIGNMENT, DType, Layout, View, ViewMut};
use crate::Result;
use crate::error::require;

/// The size of a workspace, which grows in a straight line with the batch.
///
/// A workspace is a u8 matrix of [`ALIGNMENT`] columns with no gap between its rows, at an address
/// that is a multiple of 16. What it holds beforehand does not matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkspaceSize {
    /// The rows that any batch needs.
    pub fixed: usize,
    /// The rows that each example adds.
    pub per_example: usize,
}

impl WorkspaceSize {
    /// The workspace's shape for a batch.
    pub fn shape(self, batch_size: usize) -> [usize; 2] {
        [self.fixed.saturating_add(self.per_example.saturating_mul(batch_size)), ALIGNMENT]
    }

    /// Measures what `cut` takes for a given batch size.
    pub(crate) fn of(cut: impl Fn(usize, Take<'_, ()>)) -> Self {
        let [fixed, one] = [0, 1].map(|batch_size| {
            let mut total = 0usize;
            cut(batch_size, &mut |dtype, shape| total = total.saturating_add(lines(dtype, shape)));
            total
        });
        Self { fixed, per_example: one - fixed }
    }
}

/// Yields the next matrix of a workspace.
pub(crate) type Take<'a, V> = &'a mut dyn FnMut(DType, [usize; 2]) -> V;

fn lines(dtype: DType, [rows, cols]: [usize; 2]) -> usize {
    rows.saturating_mul((cols * dtype.size()).div_ceil(ALIGNMENT))
}

/// Hands out disjoint matrices of a workspace, as views of the same kind as the whole.
pub(crate) struct Cutter<V> {
    rest: Layout,
    whole: PhantomData<V>,
}

impl<V> Cutter<V> {
    fn of(rest: Layout, name: &str, [lines, _]: [usize; 2]) -> Result<Self> {
        let Layout { dtype, rows, cols, pitch, address, .. } = rest;
        require!(
            dtype == DType::U8 && [cols, pitch] == [ALIGNMENT; 2] && address.is_multiple_of(16),
            "`{name}` must be an aligned u8 matrix of {ALIGNMENT} columns, with no gaps"
        );
        require!(rows >= lines, "`{name}` has {rows} rows, but this batch needs {lines}");
        Ok(Self { rest, whole: PhantomData })
    }

    fn next(&mut self, dtype: DType, shape @ [rows, cols]: [usize; 2]) -> Layout {
        let (pitch, taken) =
            (lines(dtype, [1, cols]) * ALIGNMENT / dtype.size(), lines(dtype, shape));
        assert!(taken <= self.rest.rows && rows.max(cols) <= super::MAX_DIMENSION);
        let layout = Layout { dtype, rows, cols, pitch, ..self.rest };
        self.rest.rows -= taken;
        self.rest.address += (taken * ALIGNMENT) as u64;
        layout
    }
}

impl<'a> Cutter<View<'a>> {
    pub(crate) fn reading(whole: View<'a>, name: &str, needed: [usize; 2]) -> Result<Self> {
        Self::of(*whole.layout(), name, needed)
    }

    pub(crate) fn take(&mut self, dtype: DType, shape: [usize; 2]) -> View<'a> {
        // SAFETY: the part is aligned and inside the borrowed whole, and any bytes are elements.
        unsafe { View::from_layout(self.next(dtype, shape)) }
    }
}

impl<'a> Cutter<ViewMut<'a>> {
    pub(crate) fn writing(whole: ViewMut<'a>, name: &str, needed: [usize; 2]) -> Result<Self> {
        Self::of(*whole.layout(), name, needed)
    }

    pub(crate) fn take(&mut self, dtype: DType, shape: [usize; 2]) -> ViewMut<'a> {
        // SAFETY: as for a `View`, and no two parts overlap.
        unsafe { ViewMut::from_layout(self.next(dtype, shape)) }
    }
}
