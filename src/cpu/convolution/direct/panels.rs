//! A convolution's weights as the direct kernel's right operand, packed once for each op.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::kernel::panel_width;
use super::{Block, Plan};
use crate::cpu::Cpu;
use crate::cpu::lanes::{LANES, for_lanes, load, store};
use crate::cpu::pruning::MeanWeights;
use crate::cpu::scratch::{PANELS, Scratch};
use crate::cpu::tiling::COPY_WORK;
use crate::cpu::transpose::transpose;
use crate::ops::ImageLayout;
use crate::{Result, View, ViewMut};

/// The terms of a panel that are pruned at a time, in the L1 cache.
const PRUNED_AT_ONCE: usize = 256;

/// Each group's panels, with zeros after its last column.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    values: &'a [f32],
    /// A group's columns, with those zeros.
    padded_outputs: usize,
    depth: usize,
}

impl<'a> Panels<'a> {
    pub(super) fn of(self, block: &Block) -> &'a [f32] {
        &self.values[(block.group * self.padded_outputs + block.columns.start) * self.depth..]
    }
}

/// Where a panel's columns come from.
#[derive(Clone, Copy)]
pub(super) enum Columns<'a> {
    /// Each is a row of the weights.
    Outputs(MeanWeights<'a>),
    /// Each is an input channel of the weights, for the reversed convolution. The depth then runs
    /// over their rows, and within those over the taps.
    Inputs(View<'a>),
}

impl Cpu {
    pub(super) fn pack_panels<'a>(
        &self,
        plan: &Plan,
        columns: Columns<'_>,
        room: &'a mut Scratch,
    ) -> Result<Panels<'a>> {
        let width = dispatch!(self.level, simd => panel_width(simd));
        let padded_outputs = plan.outputs.next_multiple_of(width.max(LANES));
        let panels_each = padded_outputs / width;
        let values = room.values(plan.groups * padded_outputs * plan.depth)?;
        let threads = self.pool.threads_for(values.len() * COPY_WORK);
        self.pool.run(threads, values.chunks_exact_mut(width * plan.depth).enumerate(), |(index, panel)| {
            let first = index % panels_each * width;
            let count = plan.outputs.saturating_sub(first).min(width);
            if count < width {
                panel.fill(0.0);
            }
            let panel = ViewMut::with_pitch(panel, [plan.depth, count], width);
            dispatch!(self.level, simd => plan.pack(simd, columns, index / panels_each, first, panel))
        })?;
        Ok(Panels { values, padded_outputs, depth: plan.depth })
    }
}

impl Plan {
    /// One panel of a group, from its column `first` on.
    #[inline(always)]
    fn pack<S: Simd>(
        &self,
        simd: S,
        columns: Columns<'_>,
        group: usize,
        first: usize,
        mut panel: ViewMut<'_>,
    ) -> Result<()> {
        let count = panel.width();
        if count == 0 {
            return Ok(());
        }
        match columns {
            Columns::Outputs(weights) => {
                let rows = group * self.outputs + first..group * self.outputs + first + count;
                let mut room = Scratch::take(&PANELS);
                for terms in super::pieces(0..self.depth, PRUNED_AT_ONCE) {
                    let block = weights.block(simd, rows.clone(), terms.clone(), &mut room)?;
                    transpose::<S, false>(simd, block, panel.reborrow().rows(terms));
                }
            }
            Columns::Inputs(weights) => {
                let taps = self.convolution.window.taps();
                for input in 0..self.inputs {
                    let row = weights.row::<f32>(group * self.inputs + input);
                    let mut to = panel.reborrow().rows(input * taps..(input + 1) * taps);
                    if self.layout == ImageLayout::ChannelsFirst && taps > 1 {
                        transpose::<S, false>(
                            simd,
                            View::with_pitch(&row[first * taps..], [count, taps], taps),
                            to,
                        );
                        continue;
                    }
                    for tap in 0..taps {
                        let from = &row[tap * self.outputs + first..][..count];
                        let to = to.row(tap);
                        for_lanes!(at in count => { store(load(simd, from, at), to, at) });
                    }
                }
            }
        }
        Ok(())
    }
}
