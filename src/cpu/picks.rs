//! Taking a pruned model's live inputs from row-major examples, and setting them side by side.

use fearless_simd::f32x4;
use fearless_simd::prelude::*;

use super::SimdLevel;
use super::lanes::{LANES, Lanes, Register, prefetch};
use super::scratch::Scratch;
use super::transpose::turned;
use crate::{Result, View};

/// The columns of the input that the first layer takes.
#[derive(Clone, Copy)]
pub(super) struct Picks<'a> {
    /// All of them, if there is no list.
    inputs: Option<&'a [u32]>,
    count: usize,
    cols: usize,
    /// The columns in a run, or 0 if there is no plan.
    run: usize,
    /// Runs that cover the picks: each has its first column, and then the row that each column goes
    /// to. Row `count` takes those that are not wanted.
    runs: &'a [u32],
    /// Whether the input is too large to be in the L2 cache.
    streams: bool,
}

impl<'a> Picks<'a> {
    pub(super) fn new(inputs: Option<&'a [u32]>, [rows, cols]: [usize; 2]) -> Self {
        let streams = rows * cols > 1 << 17;
        Self { inputs, count: inputs.map_or(cols, <[_]>::len), cols, run: 0, runs: &[], streams }
    }

    #[inline(always)]
    fn column(self, index: usize) -> usize {
        self.inputs.map_or(index, |all| (all[index] as usize).min(self.cols - 1))
    }

    /// Prepares for `spread_out`.
    pub(super) fn plan(&mut self, level: SimdLevel, scratch: &'a mut Scratch) -> Result<()> {
        let run = match self.cols {
            LANES.. if level == SimdLevel::Avx512 => LANES,
            4.. => 4,
            _ => return Ok(()),
        };
        let room: &mut [u32] = bytemuck::cast_slice_mut(scratch.values((run + 1) * self.count)?);
        let (mut end, mut first, mut free) = (0, 0, usize::MAX);
        for index in 0..self.count {
            let column = self.column(index);
            if column < free || column >= first + run {
                // A vector that starts a cache line needs only that line.
                let start = if run == LANES { column / LANES * LANES } else { column };
                (first, end) = (start.min(self.cols - run), end + run + 1);
                room[end - run - 1] = first as u32;
                room[end - run..end].fill(self.count as u32);
            }
            room[end - run + column - first] = index as u32;
            free = column + 1;
        }
        (self.run, self.runs) = (run, &room[..end]);
        Ok(())
    }

    /// Writes one example's picks.
    #[inline(always)]
    pub(super) fn pick(self, row: &[f32], out: &mut [f32]) {
        let Some((inputs, last)) = self.inputs.zip(row.len().checked_sub(1)) else {
            return out[..row.len()].copy_from_slice(row);
        };
        out.iter_mut().zip(inputs).for_each(|(out, &input)| *out = row[last.min(input as usize)]);
    }

    /// Writes the picks as rows of `side` values: 4, 8 or whole vectors. Missing examples repeat the
    /// last. `out` has a row and a vector to spare.
    #[inline(always)]
    pub(super) fn spread_out<S: Simd>(self, simd: S, x: View<'_>, side: usize, out: &mut [f32]) {
        match self.run {
            LANES if S::f32s::LEN == LANES => {
                self.turn_runs::<S, Lanes<S>, LANES>(simd, x, side, out)
            }
            4 => self.turn_runs::<S, f32x4<S>, 4>(simd, x, side, out),
            _ => (0..self.count * side).for_each(|at| {
                out[at] = x.row((at % side).min(x.shape()[0] - 1))[self.column(at / side)]
            }),
        }
    }

    /// A register that is longer than a row overruns into later rows, which are written after it.
    #[inline(always)]
    fn turn_runs<S: Simd, V: Register<S>, const N: usize>(
        self,
        simd: S,
        x: View<'_>,
        side: usize,
        out: &mut [f32],
    ) {
        let ([rows, cols], pitch) = (x.shape(), x.layout().pitch);
        assert!(out.len() >= (self.count + 1) * side + N && cols == self.cols && self.run == N);
        // A few examples at a time are read from start to end, which the prefetcher follows.
        for first in (0..side).step_by(N) {
            let sources: [_; N] = std::array::from_fn(|i| x.row::<f32>((first + i).min(rows - 1)));
            for run in self.runs.chunks_exact(N + 1) {
                let (start, mut block) = (run[0] as usize, [V::splat(simd, 0.0); N]);
                if self.streams {
                    for source in sources {
                        prefetch(source.as_ptr().wrapping_add(start + N * pitch));
                    }
                }
                for (row, source) in block.iter_mut().zip(sources) {
                    // SAFETY: the plan keeps each run within a row.
                    *row = V::from_slice(simd, unsafe { source.get_unchecked(start..start + N) });
                }
                for (column, &place) in turned(block).iter().zip(&run[1..]) {
                    let at = place as usize * side + first;
                    // SAFETY: `place` is at most `count`, which the assertion above covers.
                    column.store_slice(unsafe { out.get_unchecked_mut(at..at + N) });
                }
            }
        }
    }
}
