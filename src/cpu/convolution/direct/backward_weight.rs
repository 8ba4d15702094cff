//! The weights' gradients. Their sums have a row for each term, and a column for each channel.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::frame::{Factor, flip};
use super::kernel::{Start, multiply, panel_width};
use super::{BLOCK, Band, Block, Plan, pieces};
use crate::cpu::Cpu;
use crate::cpu::lanes::{ALL, LANES, add, keep, times};
use crate::cpu::scratch::{IMAGES, PANELS, PATCHES, SHARED, SUMS, Scratch};
use crate::cpu::transpose::transpose;
use crate::ops::{BackwardWeight, Sampled};
use crate::{Result, View, ViewMut};

/// The most parts of the batch that are summed apart, for threads to share. Their number depends on
/// the shapes alone.
const MOST_PARTS: usize = 16;
/// The most weights in all parts together.
const MOST_WEIGHTS: usize = 1 << 18;
/// The terms of a block that are turned at a time, in the L2 cache.
const TURNED_AT_ONCE: usize = 256;

#[derive(Clone, Copy)]
struct Layer<'a> {
    plan: &'a Plan,
    g: View<'a>,
    x: View<'a>,
    sampled: Sampled<'a>,
}

/// One block's sums over one part of the batch.
struct Sums<'a> {
    first: ViewMut<'a>,
    second: ViewMut<'a>,
    bias: &'a mut [f32],
}

impl<'a> Sums<'a> {
    fn len(depth: usize, width: usize) -> usize {
        (2 * depth + 1) * width
    }

    fn of(values: &'a mut [f32], depth: usize, width: usize) -> Self {
        let (first, rest) = values.split_at_mut(depth * width);
        let (second, bias) = rest.split_at_mut(depth * width);
        let matrix = |values| ViewMut::with_pitch(values, [depth, width], width);
        Self { first: matrix(first), second: matrix(second), bias }
    }
}

/// A block's rows of the op's outputs.
struct Gradients<'a> {
    dw: ViewMut<'a>,
    ds: Option<ViewMut<'a>>,
    db: Option<ViewMut<'a>>,
}

impl Cpu {
    pub(in crate::cpu::convolution) fn correlate_directly(
        &self,
        plan: &Plan,
        op: BackwardWeight<'_>,
    ) -> Result<()> {
        let layer = Layer { plan, g: op.g, x: op.x, sampled: op.sampled };
        let batch = op.x.height();
        let most_parts = (MOST_WEIGHTS / (plan.out_channels() * plan.depth)).clamp(1, MOST_PARTS);
        let part_size = batch.div_ceil(most_parts).max(1).next_multiple_of(plan.band_images);
        let parts = batch.div_ceil(part_size).max(1);
        let channels = 0..plan.out_channels();
        let blocks = || (0..plan.groups).flat_map(|group| plan.blocks(group, &channels));

        let width = plan.outputs.min(BLOCK).next_multiple_of(LANES);
        let len = Sums::len(plan.depth, width);
        let mut room = Scratch::take(&SHARED);
        let sums = room.values(blocks().count() * parts * len)?;
        let jobs = blocks().flat_map(|block| (0..parts).map(move |part| (block.clone(), part)));
        let threads = self.pool.threads_for(plan.work(batch));
        self.pool.run(threads, jobs.zip(sums.chunks_exact_mut(len)), |((block, part), sums)| {
            let images = part * part_size..batch.min((part + 1) * part_size);
            if images.is_empty() {
                sums.fill(0.0);
            }
            let sums = Sums::of(sums, plan.depth, width);
            dispatch!(self.level, simd => layer.sum(simd, images, &block, sums))
        })?;

        let mut ds = op.ds.map(|ds| plan.rows_by_block(ds));
        let mut db = op.db.map(|db| {
            db.tiles([1, plan.outputs])
                .flat_map(|group| group.out.tiles([1, BLOCK]))
                .map(|tile| tile.out)
        });
        let outputs = plan.rows_by_block(op.dw).map(|dw| Gradients {
            dw,
            ds: ds.as_mut().and_then(Iterator::next),
            db: db.as_mut().and_then(Iterator::next),
        });
        let jobs = blocks().zip(sums.chunks_exact_mut(parts * len)).zip(outputs);
        self.pool.run(threads, jobs, |((block, sums), gradients)| {
            let (total, later_parts) = sums.split_at_mut(len);
            dispatch!(self.level, simd => {
                for part in later_parts.chunks_exact(len) {
                    add(simd, part, total);
                }
                layer.write(simd, &block, Sums::of(total, plan.depth, width), gradients, op.accumulate)
            })
        })
    }
}

impl Plan {
    fn rows_by_block<'a>(
        &self,
        weights: ViewMut<'a>,
    ) -> impl Iterator<Item = ViewMut<'a>> + use<'a> {
        let groups = weights.tiles([self.outputs, usize::MAX]);
        groups.flat_map(|group| group.out.tiles([BLOCK, usize::MAX])).map(|tile| tile.out)
    }
}

impl Layer<'_> {
    fn has_second_product(&self) -> bool {
        matches!(self.sampled, Sampled::Lrt { .. } | Sampled::Flipout { .. })
    }

    #[inline(always)]
    fn sum<S: Simd>(
        &self,
        simd: S,
        images: Range<usize>,
        block: &Block,
        mut sums: Sums<'_>,
    ) -> Result<()> {
        let plan = self.plan;
        let [mut frame_room, mut offset_room, mut panel_room] =
            [&IMAGES, &PATCHES, &PANELS].map(Scratch::take);
        let factor = match self.sampled {
            Sampled::Lrt { .. } => Some(Factor::Itself),
            Sampled::Flipout { flips, .. } => Some(Factor::Signs(flips.input_signs)),
            _ => None,
        };
        let columns = 0..block.channels.len().next_multiple_of(LANES);
        sums.bias.fill(0.0);
        let mut start = Start::Zero;
        for band in plan.bands(images, 0..plan.down) {
            let height = plan.height_of(&band);
            let frames = plan.frames(simd, &mut frame_room, self.x, factor, &band, block.group)?;
            let (corners, terms) = offset_room.offsets(height + plan.depth)?.split_at_mut(height);
            plan.corners(&frames, &band, corners);
            plan.terms(&frames, plan.layout, false, terms);
            let windows = |values| plan.windows(values, terms, corners, block);

            let (g, h) = panel_room.values(2 * height * BLOCK)?.split_at_mut(height * BLOCK);
            self.pack(simd, &band, block, [g, h], sums.bias);
            multiply(
                simd,
                windows(frames.first),
                g,
                start,
                sums.first.reborrow().block(ALL, columns.clone()),
            );
            if self.has_second_product() {
                multiply(
                    simd,
                    windows(frames.second),
                    h,
                    start,
                    sums.second.reborrow().block(ALL, columns.clone()),
                );
            }
            start = Start::Output;
        }
        Ok(())
    }

    /// Makes the panels of a band's `g` and of its second operand `h`, and adds `g` to the bias's sums.
    #[inline(always)]
    fn pack<S: Simd>(
        &self,
        simd: S,
        band: &Band,
        block: &Block,
        [g, h]: [&mut [f32]; 2],
        bias: &mut [f32],
    ) {
        let plan = self.plan;
        let width = panel_width(simd);
        let height = plan.height_of(band);
        if !block.channels.len().is_multiple_of(width.max(LANES)) {
            g.fill(0.0);
            h.fill(0.0);
        }
        let panels = g.chunks_exact_mut(height * width).zip(h.chunks_exact_mut(height * width));
        for (channels, (g, h)) in pieces(block.channels.clone(), width).zip(panels) {
            let mut g = ViewMut::with_pitch(g, [height, channels.len()], width);
            let mut h = ViewMut::with_pitch(h, [height, channels.len()], width);
            plan.gather(simd, self.g, band, &channels, g.reborrow());
            // A band is short enough to sum in f32 before it joins the rest.
            let mut of_band = [0.0; BLOCK];
            for row in 0..height {
                add(simd, g.view().row(row), &mut of_band);
            }
            add(
                simd,
                &of_band[..channels.len()],
                &mut bias[channels.start - block.channels.start..],
            );
            match self.sampled {
                Sampled::Lrt { r } => {
                    plan.gather(simd, r, band, &channels, h.reborrow());
                    times(simd, None, g.view(), &mut h);
                }
                Sampled::Flipout { flips, .. } => {
                    keep(simd, g.view(), &mut h, false);
                    for (image, rows) in plan.rows_by_image(band) {
                        flip(
                            simd,
                            h.reborrow().rows(rows),
                            &flips.output_signs.row(image)[channels.clone()],
                        );
                    }
                }
                _ => {}
            }
        }
    }

    /// Turns a block's sums into its rows of the gradients.
    #[inline(always)]
    fn write<S: Simd>(
        &self,
        simd: S,
        block: &Block,
        sums: Sums<'_>,
        mut gradients: Gradients<'_>,
        accumulate: bool,
    ) -> Result<()> {
        let count = block.channels.len();
        let mut room = Scratch::take(&SUMS);
        for terms in pieces(0..self.plan.depth, TURNED_AT_ONCE) {
            let [mut dw, mut ds] = room.matrices([count, terms.len()])?;
            transpose::<S, false>(
                simd,
                sums.first.view().block(terms.clone(), 0..count),
                dw.reborrow(),
            );
            keep(
                simd,
                dw.view(),
                &mut gradients.dw.reborrow().block(ALL, terms.clone()),
                accumulate,
            );
            let Some(out) = &mut gradients.ds else { continue };
            if self.has_second_product() {
                transpose::<S, false>(
                    simd,
                    sums.second.view().block(terms.clone(), 0..count),
                    ds.reborrow(),
                );
            }
            match self.sampled {
                Sampled::Shared { weight_r } => times(
                    simd,
                    Some(dw.view()),
                    weight_r.block(block.channels.clone(), terms.clone()),
                    &mut ds,
                ),
                Sampled::Flipout { weight_r, .. } => times(
                    simd,
                    None,
                    weight_r.block(block.channels.clone(), terms.clone()),
                    &mut ds,
                ),
                Sampled::Lrt { .. } => {}
                _ => (0..count).for_each(|row| ds.row::<f32>(row).fill(0.0)),
            }
            keep(simd, ds.view(), &mut out.reborrow().block(ALL, terms), accumulate);
        }
        if let Some(db) = &mut gradients.db {
            keep(simd, View::with_pitch(sums.bias, [1, count], count), db, accumulate);
        }
        Ok(())
    }
}
