//! Working memory that each thread keeps between ops, so that a step allocates none.

use std::cell::Cell;
use std::thread::LocalKey;

use super::lanes::LANES;
use crate::memory::try_zeroed;
use crate::{Result, ViewMut};

pub(super) type Slot = LocalKey<Cell<Vec<f32>>>;

thread_local! {
    /// The packed right operand of a product. Its size is bounded.
    pub(super) static PANELS: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
    /// One tile's sums, before their epilogue. Its size is bounded.
    pub(super) static SUMS: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
    /// A few of a convolution's images, with their padding.
    pub(super) static IMAGES: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
    /// Those images unfolded at a few positions.
    pub(super) static PATCHES: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
    /// What all tiles of an op share, as large as the batch's activations or the weights.
    pub(super) static SHARED: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
    /// Likewise, as large as the batch's input.
    pub(super) static SHARED_INPUT: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// A slot's memory, which returns to the slot when dropped. It holds stale values.
pub(super) struct Scratch {
    slot: &'static Slot,
    values: Vec<f32>,
}

impl Scratch {
    pub(super) fn take(slot: &'static Slot) -> Self {
        Self { slot, values: slot.take() }
    }

    /// `len` values that start on a cache line.
    pub(super) fn values(&mut self, len: usize) -> Result<&mut [f32]> {
        if self.values.len() < len + LANES {
            self.values = try_zeroed(len + LANES)?;
        }
        let start = self.values.as_ptr().align_offset(LANES * size_of::<f32>());
        Ok(&mut self.values[start..start + len])
    }

    /// As many offsets.
    pub(super) fn offsets(&mut self, len: usize) -> Result<&mut [u32]> {
        self.values(len).map(bytemuck::cast_slice_mut)
    }

    /// Matrices of one shape, whose rows start on cache lines.
    pub(super) fn matrices<const N: usize>(
        &mut self,
        [rows, cols]: [usize; 2],
    ) -> Result<[ViewMut<'_>; N]> {
        // An odd number of cache lines spreads a column over every set of the cache.
        let pitch = (cols.div_ceil(LANES) | 1) * LANES;
        let mut parts = self.values(N * rows.max(1) * pitch)?.chunks_exact_mut(rows.max(1) * pitch);
        Ok(std::array::from_fn(|_| {
            ViewMut::with_pitch(parts.next().unwrap_or_default(), [rows, cols], pitch)
        }))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.slot.set(std::mem::take(&mut self.values));
    }
}
