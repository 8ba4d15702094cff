//! Launching pruned layers one by one, and how their activations lie between the launches.

use super::Cuda;
use super::call::Arguments;
use super::entries::{self, Entry};
use super::params::{Matrix, SparseLayerParams, SparsePickParams, Strided};
use super::plan::{BLOCK_THREADS, Launch};
use crate::error::require;
use crate::ops::{Convolution, ImageLayout, SparseForward, SparseLayer};
use crate::{Error, MAX_DIMENSION, Result};

/// The sites that a thread of `sparse_sites` takes.
pub(super) const THREAD_SITES: usize = 4;
/// The fewest lanes of sites that keep all of a warp's lanes busy with 32 weights.
const FEWEST_LANES: usize = 4;
/// The most rows and columns of a kernel, together, that have a bit each in a mask.
const MASK_BITS: usize = 31;
/// The most channels that a warp makes from one placing of its sites.
const LONGEST_RUN: usize = 8;
/// The warps that fill a multiprocessor.
const RESIDENT_WARPS: usize = 64;

const VALUE_BYTES: u64 = size_of::<f32>() as u64;

/// A batch of activations, with the channels first.
#[derive(Clone, Copy)]
struct Activations {
    matrix: Matrix,
    /// Whether it has a row for each value, and not for each example.
    side_by_side: bool,
}

impl Activations {
    fn by_example(matrix: Matrix) -> Self {
        Self { matrix, side_by_side: false }
    }

    /// Room in the scratch, in the order that a layer reads best.
    fn input_of(layer: &SparseLayer<'_>, scratch: Matrix) -> Self {
        let side_by_side = reads_side_by_side(layer, scratch.rows as usize);
        let inputs = layer.convolution.input.iter().product::<usize>() as u32;
        let [rows, cols] =
            if side_by_side { [inputs, scratch.rows] } else { [scratch.rows, inputs] };
        let matrix = Matrix { rows, cols, pitch: u64::from(cols) * VALUE_BYTES, ..scratch };
        Self { matrix, side_by_side }
    }

    /// As images of so many pixels.
    fn strided(self, pixels: usize) -> Strided {
        let pitch = self.matrix.pitch / VALUE_BYTES;
        let [example_pitch, value_pitch] = if self.side_by_side { [1, pitch] } else { [pitch, 1] };
        Strided {
            data: self.matrix.data,
            example_pitch,
            channel_pitch: (pixels as u64 * value_pitch) as u32,
            pixel_pitch: value_pitch as u32,
        }
    }
}

/// Whether there are too few examples to spread over a warp's lanes.
fn goes_row_by_row(layer: &SparseLayer<'_>, batch: usize) -> bool {
    layer.convolution.is_linear()
        && batch < FEWEST_LANES * THREAD_SITES
        && batch * layer.convolution.out_channels <= MAX_DIMENSION
}

/// Neighbouring sites of a linear layer are examples. The kernel's offsets have 32 bits.
fn reads_side_by_side(layer: &SparseLayer<'_>, batch: usize) -> bool {
    layer.convolution.is_linear()
        && !goes_row_by_row(layer, batch)
        && u32::try_from(batch * layer.convolution.input[0]).is_ok()
}

fn sites_kernel(layer: &SparseLayer<'_>) -> Entry<SparseLayerParams> {
    let window = layer.convolution.window;
    if window.padding == [0; 2] {
        entries::SPARSE_SITES
    } else if window.kernel_size[0] + window.kernel_size[1] <= MASK_BITS {
        entries::SPARSE_SITES_MASKED
    } else {
        entries::SPARSE_SITES_BOUNDED
    }
}

impl Cuda {
    pub(super) fn launch_layer_by_layer(
        &self,
        op: SparseForward<'_>,
        layout: ImageLayout,
    ) -> Result<()> {
        let batch = op.x.height();
        let half_bytes = (batch * op.widest()) as u64 * VALUE_BYTES;
        let x = Matrix::from(op.x);
        let y = Activations::by_example(op.y.into());
        let Some(first) = op.layers.first() else { return self.pick(x, op.inputs.into(), y) };
        if batch == 0 {
            return Ok(());
        }
        // The layers' inputs take turns in the halves of the scratch.
        let scratch = op.scratch.map(Matrix::from);
        let room_for = |index: usize| {
            let scratch = scratch
                .ok_or_else(|| Error::Invalid("sparse_forward: a GPU needs `scratch`".into()))?;
            let half = Matrix { data: scratch.data + index as u64 % 2 * half_bytes, ..scratch };
            Ok::<_, Error>(Activations::input_of(&op.layers[index], half))
        };

        let [channels, height, width] = first.convolution.input;
        let must_turn = layout == ImageLayout::ChannelsLast && channels > 1 && height * width > 1;
        let mut from = Activations::by_example(x);
        if op.inputs.is_some() {
            from = room_for(0)?;
            self.pick(x, op.inputs.into(), from)?;
        } else if reads_side_by_side(first, batch) {
            from = room_for(0)?;
            self.transpose(x, from.matrix)?;
        } else if must_turn {
            from = room_for(0)?;
            self.transpose_each_row(x, [height * width, channels], from.matrix)?;
        }

        for (next, layer) in (1..).zip(op.layers) {
            let to = if next < op.layers.len() { room_for(next)? } else { y };
            let [channels, down, across] = layer.output();
            let mut output = to.strided(down * across);
            // Only a lone layer has its channels last.
            if layout == ImageLayout::ChannelsLast {
                output = Strided { channel_pitch: 1, pixel_pitch: channels as u32, ..output };
            }
            self.launch_layer(layer, batch, from, output)?;
            from = to;
        }
        Ok(())
    }

    fn pick(&self, x: Matrix, inputs: Matrix, to: Activations) -> Result<()> {
        let picked = if to.side_by_side { to.matrix.rows } else { to.matrix.cols };
        let params = SparsePickParams { x, inputs, to: to.strided(1), picked, padding: 0 };
        self.strided(entries::SPARSE_PICK, x.rows as usize * picked as usize, params)
    }

    fn launch_layer(
        &self,
        layer: &SparseLayer<'_>,
        batch: usize,
        from: Activations,
        to: Strided,
    ) -> Result<()> {
        let Convolution { input: [_, height, width], window, .. } = layer.convolution;
        let [channels, down, across] = layer.output();
        let sites = batch * down * across;
        require!(
            sites <= MAX_DIMENSION,
            "sparse_forward: {batch} such images pass {MAX_DIMENSION} pixels a channel"
        );
        let mut params = SparseLayerParams {
            layer: layer.into(),
            from: from.strided(height * width),
            to,
            group_outputs: layer.convolution.group()[0].into(),
            taps: window.taps().into(),
            tap_width: window.kernel_size[1].into(),
            positions: (down * across).into(),
            width: across.into(),
            sites: sites.into(),
            channels: channels as u32,
            ..SparseLayerParams::default()
        };
        if goes_row_by_row(layer, batch) {
            // About 16 weights for each lane.
            let lanes = (layer.values.width() / channels / 16).next_power_of_two().clamp(4, 32);
            params.lanes_log2 = lanes.ilog2();
            let blocks = (channels * batch * lanes).div_ceil(BLOCK_THREADS as usize) as u32;
            let launch = Launch { blocks, threads: BLOCK_THREADS, shared_bytes: 0 };
            return self.launch(entries::SPARSE_ROWS.kernel(), launch, Arguments::new(params));
        }
        let lanes = sites.div_ceil(THREAD_SITES).next_power_of_two().clamp(FEWEST_LANES, 32);
        let bands = sites.div_ceil(lanes * THREAD_SITES);
        let room = self.kernels.planner.multiprocessors * RESIDENT_WARPS;
        let run = (bands * channels / room).clamp(1, LONGEST_RUN);
        params.lanes_log2 = lanes.ilog2();
        params.run = run as u32;
        let warps = bands * channels.div_ceil(run);
        self.strided(sites_kernel(layer), warps.saturating_mul(32), params)
    }
}
