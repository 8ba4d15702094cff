//! Launching transpositions.

use super::params::{Matrix, TransposeParams};
use super::plan::BLOCK_THREADS;
use super::{Cuda, entries};
use crate::Result;

/// The values that a block takes at a time.
pub(super) const TILE_VALUES: usize = 4096;

impl Cuda {
    /// Takes each row of `from` as a matrix of this shape.
    pub(super) fn transpose_each_row(
        &self,
        from: Matrix,
        [rows, cols]: [usize; 2],
        to: Matrix,
    ) -> Result<()> {
        self.launch_transpose(TransposeParams {
            from,
            to,
            from_row_pitch: cols as u64 * u64::from(from.element_bytes),
            to_row_pitch: rows as u64 * u64::from(to.element_bytes),
            count: from.rows,
            rows: rows as u32,
            cols: cols as u32,
            ..TransposeParams::default()
        })
    }

    /// Takes `from` as one matrix.
    pub(super) fn transpose(&self, from: Matrix, to: Matrix) -> Result<()> {
        self.launch_transpose(TransposeParams {
            from,
            to,
            from_row_pitch: from.pitch,
            to_row_pitch: to.pitch,
            count: 1,
            rows: from.rows,
            cols: from.cols,
            ..TransposeParams::default()
        })
    }

    /// Chooses the width that takes the fewest tiles, and of equals the squarest.
    fn launch_transpose(&self, params: TransposeParams) -> Result<()> {
        let tiles = |width: usize| {
            let down = (params.rows as usize).div_ceil(TILE_VALUES / width);
            down * (params.cols as usize).div_ceil(width)
        };
        let fewer = |best, width| if tiles(width) < tiles(best) { width } else { best };
        let width = [32, 128, 16, 256].into_iter().fold(64, fewer);
        let blocks = params.count as usize * tiles(width);
        let params = TransposeParams { width_log2: width.ilog2(), ..params };
        self.strided(entries::TRANSPOSE, blocks.saturating_mul(BLOCK_THREADS as usize), params)
    }
}
