//! A numbering of a batch's positions under which each tap of a convolution is one fixed shift.
//!
//! The rows of all images follow one another in a line of *cells*, with a few spare cells after each
//! row and a few spare rows after each image. Under a stride the input is dealt into *phases*, one
//! for each remainder of a pixel's row and column. The input of any tap is then one phase, shifted.

use std::ops::Range;

use crate::ops::Convolution;

#[derive(Clone, Copy)]
struct Axis {
    inputs: usize,
    outputs: usize,
    taps: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    phases: usize,
    /// The shift of the last tap.
    reach: usize,
    /// The cells from one row's start to the next one's, or the rows likewise.
    period: usize,
}

impl Axis {
    fn of(convolution: &Convolution, axis: usize) -> Self {
        let window = convolution.window;
        let stride = window.stride[axis];
        let padding = window.padding[axis];
        let extent = window.extent()[axis];
        let outputs = convolution.output()[axis + 1];
        let reach = (extent - 1) / stride;
        // The zeros before one row also serve as those after the row before.
        let shared_zeros = if stride == 1 { padding.min(reach) } else { 0 };
        Self {
            inputs: convolution.input[axis + 1],
            outputs,
            taps: window.kernel_size[axis],
            stride,
            padding,
            dilation: window.dilation[axis],
            phases: stride.min(extent),
            reach,
            period: outputs + reach - shared_zeros,
        }
    }

    /// The cells of a phase that hold a pixel.
    fn inputs_of(&self, phase: usize) -> Occupied {
        let first_cell = self.padding.saturating_sub(phase).div_ceil(self.stride);
        let end = (self.inputs + self.padding).saturating_sub(phase).div_ceil(self.stride);
        Occupied {
            cells: first_cell..end.min(self.period),
            first_pixel: first_cell * self.stride + phase - self.padding,
            step: self.stride,
            pixels: self.inputs,
        }
    }

    fn outputs(&self) -> Occupied {
        Occupied { cells: 0..self.outputs, first_pixel: 0, step: 1, pixels: self.outputs }
    }
}

/// The cells along an axis that stand for pixels.
struct Occupied {
    cells: Range<usize>,
    first_pixel: usize,
    step: usize,
    /// The image's side.
    pixels: usize,
}

impl Occupied {
    fn pixel(&self, cell: usize) -> usize {
        self.first_pixel + (cell - self.cells.start) * self.step
    }
}

/// Adjacent cells that stand for pixels of one row.
pub(super) struct Run {
    /// Counted from the first cell that was asked for.
    pub(super) cells: Range<usize>,
    pub(super) image: usize,
    pub(super) first_pixel: usize,
    /// From one cell's pixel to the next one's.
    pub(super) step: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Grid {
    down: Axis,
    across: Axis,
    batch: usize,
}

impl Grid {
    pub(super) fn new(mut convolution: Convolution, batch: usize) -> Self {
        let window = convolution.window;
        if window.taps() == 1 && window.stride == [1; 2] && window.padding == [0; 2] {
            // One long row makes longer runs.
            convolution.input = [convolution.input[0], 1, convolution.positions()];
        }
        Self { down: Axis::of(&convolution, 0), across: Axis::of(&convolution, 1), batch }
    }

    /// The cells up to the last output. The batch must not be empty.
    pub(super) fn cells(&self) -> usize {
        let last_row = (self.batch - 1) * self.down.period + self.down.outputs - 1;
        last_row * self.across.period + self.across.outputs
    }

    /// How many cells past its own an output reads.
    pub(super) fn reach(&self) -> usize {
        self.down.reach * self.across.period + self.across.reach
    }

    pub(super) fn phases(&self) -> usize {
        self.down.phases * self.across.phases
    }

    /// Where a tap's input starts, if each phase has `pitch` cells.
    pub(super) fn start_of(&self, tap: usize, pitch: usize) -> usize {
        let Self { down, across, .. } = self;
        let y = tap / across.taps * down.dilation;
        let x = tap % across.taps * across.dilation;
        let phase = y % down.stride * across.phases + x % across.stride;
        phase * pitch + y / down.stride * across.period + x / across.stride
    }

    /// The input's pixels among these cells of a phase. The other cells are zeros.
    pub(super) fn inputs(&self, phase: usize, cells: Range<usize>) -> impl Iterator<Item = Run> {
        let down = self.down.inputs_of(phase / self.across.phases);
        let across = self.across.inputs_of(phase % self.across.phases);
        self.runs(down, across, cells)
    }

    /// The output's pixels among these cells. The other cells' sums are thrown away.
    pub(super) fn outputs(&self, cells: Range<usize>) -> impl Iterator<Item = Run> {
        self.runs(self.down.outputs(), self.across.outputs(), cells)
    }

    fn runs(
        &self,
        down: Occupied,
        across: Occupied,
        cells: Range<usize>,
    ) -> impl Iterator<Item = Run> {
        let row_cells = self.across.period;
        let image_rows = self.down.period;
        let end_row = cells.end.div_ceil(row_cells).min(self.batch * image_rows);
        (cells.start / row_cells..end_row).filter_map(move |row| {
            let y = row % image_rows;
            let row_start = row * row_cells;
            let start = cells.start.max(row_start + across.cells.start);
            let end = cells.end.min(row_start + across.cells.end);
            (down.cells.contains(&y) && start < end).then(|| Run {
                cells: start - cells.start..end - cells.start,
                image: row / image_rows,
                first_pixel: down.pixel(y) * across.pixels + across.pixel(start - row_start),
                step: across.step,
            })
        })
    }
}
