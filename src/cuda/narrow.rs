//! Launching the products of a convolution whose groups are too narrow for the tensor cores.

use super::Cuda;
use super::call::{Arguments, Params};
use super::cost::Epilogue;
use super::modules::{Kernel, Module};
use super::params::{NarrowGrid, Schedule};
use super::plan::{self, BLOCK_THREADS, Launch, MAX_SPLITS};
use super::products::Product;
use crate::Result;
use crate::ops::{Convolution, ImageLayout, Mode};

/// The rows that a thread of `forward` or `backward_input` makes.
pub(super) const THREAD_ROWS: usize = 4;
/// A thread of `backward_weight` sums a square of taps with this side.
pub(super) const SQUARE_SIDE: usize = 3;

/// The most channels on either side of a narrow group.
const GROUP_CHANNELS: usize = 4;
/// With no more groups than this, the kernels' counts of threads and tiles fit 32 bits.
const MOST_GROUPS: usize = 1 << 20;
/// The adjacent channels of a block of `backward_weight`, if they are last: a sector at 16 bits.
const BLOCK_CHANNELS: usize = 16;
/// Split-K's workspace holds the parts of this many such blocks for each multiprocessor.
const RESIDENT_BLOCKS: usize = 4;

pub(super) fn is_narrow(convolution: Convolution) -> bool {
    convolution.group().iter().all(|&channels| channels <= GROUP_CHANNELS)
        && convolution.groups <= MOST_GROUPS
}

impl Cuda {
    pub(super) fn narrow_product<P: Params>(
        &self,
        convolution: Convolution,
        product: Product<P>,
        mode: Mode,
        params: P,
    ) -> Result<()> {
        let [rows, cols, depth] = product.size.map(|side| side as usize);
        let name = product.entries.name(product.second);
        let kernel = Kernel { module: Module::Narrow(mode.precision), name, mainloop: None };
        let mut arguments = Arguments::new(params);
        let launch = if product.entries.epilogue == Epilogue::WeightGradient {
            self.plan_correlation(convolution, mode.layout, depth, &mut arguments)?
        } else {
            let channels = cols * convolution.groups;
            let lanes = if mode.layout == ImageLayout::ChannelsLast { 1 } else { 32 };
            arguments.set(1, grid(convolution, channels, lanes));
            plan::strided(rows.div_ceil(THREAD_ROWS * lanes) * lanes * channels)
        };
        self.launch(kernel, launch, arguments)
    }

    /// Sets the arguments of `backward_weight` that follow its parameters.
    fn plan_correlation(
        &self,
        convolution: Convolution,
        layout: ImageLayout,
        positions: usize,
        arguments: &mut Arguments,
    ) -> Result<Launch> {
        let channels = convolution.out_channels;
        let block_channels = match layout {
            ImageLayout::ChannelsFirst => 1,
            ImageLayout::ChannelsLast => channels.next_power_of_two().min(BLOCK_CHANNELS),
        };
        let [down, across] = convolution.window.kernel_size.map(|side| side.div_ceil(SQUARE_SIDE));
        let tile_rows = channels.div_ceil(block_channels);
        let tile_cols = convolution.group()[1] * down * across;
        let tiles = tile_rows * tile_cols;
        let steps = positions.div_ceil(BLOCK_THREADS as usize / block_channels);

        // A step and the adding of a part each take about one trip to memory.
        let planner = &self.kernels.planner;
        let most = (RESIDENT_BLOCKS * planner.multiprocessors / tiles).min(steps).min(MAX_SPLITS);
        let splits = planner.splits.unwrap_or(steps.isqrt()).min(most).max(1);
        let schedule = Schedule {
            tile_rows: tile_rows as u32,
            tile_cols: tile_cols as u32,
            pieces: (tiles * splits) as u32,
            whole_tiles: if splits == 1 { tiles as u32 } else { 0 },
            splits: splits as u32,
            steps: steps as u32,
            steps_per_split: steps.div_ceil(splits) as u32,
            ..self.with_workspace(splits, arguments)?
        };
        arguments.set(1, grid(convolution, channels, 32 / block_channels));
        arguments.set_within_footprint(2, schedule);
        Ok(Launch { blocks: schedule.pieces, threads: BLOCK_THREADS, shared_bytes: 0 })
    }
}

fn grid(convolution: Convolution, channels: usize, lanes: usize) -> NarrowGrid {
    let kernel_size = convolution.window.kernel_size.map(|side| side as u32);
    NarrowGrid { channels: channels as u32, lanes: lanes as u32, kernel_size }
}
