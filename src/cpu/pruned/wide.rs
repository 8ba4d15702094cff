//! One large pruned layer, whose spans run along its positions.
//!
//! A *stretch* of the [`Grid`]'s cells is copied into planes. A *tile* of it is as many cells as the
//! registers sum at once. Each weight then costs one load from the L2 cache for each register.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::grid::Grid;
use super::planes::{BLOCK, Input, Output};
use super::row::{Distances, Listed, Rows};
use crate::cpu::Cpu;
use crate::cpu::lanes::{LANES, for_lanes, load, store};
use crate::cpu::math::activate;
use crate::cpu::scratch::{IMAGES, PATCHES, SHARED, SUMS, Scratch};
use crate::cpu::tiling::pieces;
use crate::error::require;
use crate::ops::{ImageLayout, SparseLayer};
use crate::{Activation, Result, View, ViewMut};

/// The numbers of registers for which there is a kernel.
const TILE_REGISTERS: [usize; 8] = [1, 2, 4, 6, 7, 8, 10, 12];

/// Tiles narrow, down to four registers, until the input of one is no more than this many values.
const CACHED: usize = 72 << 10;

/// A stretch is at least this many times as long as the cells that it shares with the next.
const STRETCH_PER_REACH: usize = 4;

/// The channels whose sums are written together.
const CHANNELS_AT_ONCE: usize = 32;

/// The registers of a tile. It depends on the shapes alone, since it decides the order of the sums.
fn tile_registers(cells: usize, planes_read: usize, lanes: usize) -> usize {
    let most = (CACHED / (planes_read * lanes)).clamp(4, 12) & !1;
    let needed = cells.div_ceil(lanes);
    let even_share = needed.div_ceil(needed.div_ceil(most));
    TILE_REGISTERS.into_iter().find(|&registers| registers >= even_share).unwrap_or(most)
}

#[derive(Clone, Copy)]
struct WideLayer<'a> {
    grid: Grid,
    input: Input<'a>,
    output: Output<'a>,
    rows: Rows<'a>,
    /// From a group's first plane to each column's input.
    distances: Distances<'a>,
    activation: Activation,
    outputs_in_group: usize,
    planes_in_group: usize,
    tile_registers: usize,
    /// The cells from one plane to the next.
    pitch: usize,
}

impl Cpu {
    pub(super) fn run_wide_layer(
        &self,
        layer: &SparseLayer<'_>,
        layout: ImageLayout,
        x: View<'_>,
        y: ViewMut<'_>,
    ) -> Result<()> {
        if x.height() == 0 {
            return Ok(());
        }
        let convolution = layer.convolution;
        let grid = Grid::new(convolution, x.height());
        let [outputs_in_group, inputs_in_group] = convolution.group();
        let planes_in_group = inputs_in_group * grid.phases();

        let lanes = dispatch!(self.level, simd => register_lanes(simd));
        let tile_registers = tile_registers(grid.cells(), planes_in_group, lanes);
        let tile = tile_registers * lanes;
        let stretch = (STRETCH_PER_REACH * grid.reach()).clamp(1, grid.cells());
        let stretch = stretch.next_multiple_of(tile);
        // An odd number of cache lines spreads a tile over every set of the cache.
        let lines = (stretch + grid.reach()).div_ceil(LANES) | usize::from(grid.reach() > 0);
        let pitch = lines * LANES;
        require!(
            planes_in_group.saturating_mul(pitch) <= u32::MAX as usize,
            "a sparse convolution's window covers too many values: {convolution:?}"
        );

        let mut room = Scratch::take(&SHARED);
        let taps = convolution.window.taps();
        let distances = room.offsets(inputs_in_group * taps)?;
        for (tap, distance) in distances[..taps].iter_mut().enumerate() {
            *distance = grid.start_of(tap, pitch) as u32;
        }
        for column in taps..distances.len() {
            distances[column] = distances[column - taps] + (grid.phases() * pitch) as u32;
        }

        let channels = convolution.out_channels;
        let wide = WideLayer {
            grid,
            input: Input { images: x, channels: convolution.input[0], layout },
            output: Output::new(y, channels, layout),
            rows: Rows::of(layer),
            distances: Distances::new(distances),
            activation: layer.activation,
            outputs_in_group,
            planes_in_group,
            tile_registers,
            pitch,
        };
        let work = (layer.values.width() + channels).saturating_mul(grid.cells());
        let threads = self.pool.threads_for(work);
        // With few stretches, threads share one by its channels, and each copies its input.
        let stretches = grid.cells().div_ceil(stretch);
        let shares = if stretches < 2 * threads { threads } else { 1 };
        let share = channels.div_ceil(shares).next_multiple_of(CHANNELS_AT_ONCE);
        let jobs = pieces(0..grid.cells(), stretch)
            .flat_map(|cells| pieces(0..channels, share).map(move |own| (cells.clone(), own)));
        self.pool.run(threads, jobs, |(cells, channels)| {
            // SAFETY: no two jobs have both a cell and a channel in common.
            dispatch!(self.level, simd => unsafe { wide.run(simd, cells, channels) })
        })
    }
}

fn register_lanes<S: Simd>(_: S) -> usize {
    S::f32s::LEN
}

impl WideLayer<'_> {
    /// # Safety
    /// No other thread may run these channels at these cells.
    #[inline(always)]
    unsafe fn run<S: Simd>(
        &self,
        simd: S,
        cells: Range<usize>,
        channels: Range<usize>,
    ) -> Result<()> {
        let mut zeros = Scratch::take(&PATCHES);
        let zeros = zeros.values(self.input.channels)?;
        zeros.fill(0.0);
        let plane_count = self.input.channels * self.grid.phases();
        let mut planes = Scratch::take(&IMAGES);
        let planes = planes.values(plane_count * self.pitch)?;
        let tile = self.tile_registers * S::f32s::LEN;
        let read = (cells.len().next_multiple_of(tile) + self.grid.reach()).next_multiple_of(BLOCK);
        let target = ViewMut::with_pitch(planes, [plane_count, read], self.pitch);
        self.input.copy_to_planes(simd, &self.grid, cells.start..cells.start + read, zeros, target);

        let mut sums = Scratch::take(&SUMS);
        let sums = sums.values(CHANNELS_AT_ONCE * tile)?;
        for tile_cells in pieces(cells.clone(), tile) {
            if self.grid.outputs(tile_cells.clone()).next().is_none() {
                continue;
            }
            let planes = &planes[tile_cells.start - cells.start..];
            for channels in pieces(channels.clone(), CHANNELS_AT_ONCE) {
                let sums = &mut sums[..channels.len() * tile];
                let registers = tile_cells.len().div_ceil(S::f32s::LEN);
                let rows = channels.clone();
                match registers {
                    1 => self.sum::<S, 1, 4>(simd, planes, rows, sums),
                    2 => self.sum::<S, 2, 4>(simd, planes, rows, sums),
                    3..=4 => self.sum::<S, 4, 2>(simd, planes, rows, sums),
                    5..=6 => self.sum::<S, 6, 1>(simd, planes, rows, sums),
                    7 => self.sum::<S, 7, 1>(simd, planes, rows, sums),
                    8 => self.sum::<S, 8, 1>(simd, planes, rows, sums),
                    9..=10 => self.sum::<S, 10, 1>(simd, planes, rows, sums),
                    _ => self.sum::<S, 12, 1>(simd, planes, rows, sums),
                }
                if self.activation != Activation::Identity {
                    for row in sums.chunks_mut(tile) {
                        let row = &mut row[..tile_cells.len()];
                        for_lanes!(at in row.len() => {
                            store(activate(self.activation, load(simd, row, at)), row, at);
                        });
                    }
                }
                let sums = View::with_pitch(sums, [channels.len(), tile_cells.len()], tile);
                let cells = tile_cells.clone();
                // SAFETY: the caller's promise.
                unsafe {
                    self.output.copy_from_planes(simd, &self.grid, cells, channels.start, sums)
                };
            }
        }
        Ok(())
    }

    /// Sums the first `N` registers of a tile, for each of these channels.
    #[inline(never)]
    fn sum<S: Simd, const N: usize, const APART: usize>(
        &self,
        simd: S,
        planes: &[f32],
        channels: Range<usize>,
        sums: &mut [f32],
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let tile = self.tile_registers * S::f32s::LEN;
                let mut group = channels.start / self.outputs_in_group;
                for (channel, out) in channels.zip(sums.chunks_mut(tile)) {
                    group += usize::from(channel == (group + 1) * self.outputs_in_group);
                    let values = &planes[group * self.planes_in_group * self.pitch..];
                    let spans = Listed { values, distances: self.distances };
                    self.rows.get(channel).sum::<S, S::f32s, N, APART>(simd, spans, out);
                }
            },
        );
    }
}
