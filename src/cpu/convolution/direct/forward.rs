//! The forward pass. Its sums have a row for each position.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::frame::{Factor, flip};
use super::kernel::{Start, Windows, multiply};
use super::panels::{Columns, Panels};
use super::{BLOCK, Band, Block, Piece, Plan};
use crate::cpu::lanes::{ALL, LANES, load, store};
use crate::cpu::math::{activate, draw};
use crate::cpu::pruning::MeanWeights;
use crate::cpu::scratch::{IMAGES, PANELS, PATCHES, SHARED, SHARED_INPUT, SUMS, Scratch};
use crate::cpu::transpose::transpose;
use crate::cpu::{Cpu, noise};
use crate::ops::{Forward, ImageLayout, Sample};
use crate::tensor::Tile;
use crate::{Activation, Noise, Result, View, ViewMut};

/// What becomes of the second product.
#[derive(Clone, Copy)]
enum Randomness<'a> {
    /// It is a variance.
    Normal(Noise),
    /// It gets each image's signs.
    Signs(View<'a>),
}

#[derive(Clone, Copy)]
struct SecondProduct<'a> {
    factor: Factor<'a>,
    weights: Panels<'a>,
    randomness: Randomness<'a>,
}

struct Layer<'a> {
    plan: &'a Plan,
    x: View<'a>,
    w: Panels<'a>,
    bias: Option<View<'a>>,
    second: Option<SecondProduct<'a>>,
    activation: Activation,
}

impl Cpu {
    /// `weights` take the place of the op's `w`.
    pub(in crate::cpu) fn convolve_directly(
        &self,
        plan: &Plan,
        weights: MeanWeights<'_>,
        op: Forward<'_>,
    ) -> Result<()> {
        let mut first_room = Scratch::take(&SHARED);
        let mut second_room = Scratch::take(&SHARED_INPUT);
        let w = self.pack_panels(plan, Columns::Outputs(weights), &mut first_room)?;
        let mut r = None;
        let second = match op.sample {
            Some(Sample::Lrt { s, noise, r: saved }) => {
                r = saved;
                let weights = self.pack_panels(
                    plan,
                    Columns::Outputs(MeanWeights::Prepared(s)),
                    &mut second_room,
                )?;
                Some(SecondProduct {
                    factor: Factor::Itself,
                    weights,
                    randomness: Randomness::Normal(noise),
                })
            }
            Some(Sample::Flipout(flips)) => Some(SecondProduct {
                factor: Factor::Signs(flips.input_signs),
                weights: self.pack_panels(
                    plan,
                    Columns::Outputs(MeanWeights::Prepared(flips.delta)),
                    &mut second_room,
                )?,
                randomness: Randomness::Signs(flips.output_signs),
            }),
            _ => None,
        };
        let layer = Layer { plan, x: op.x, w, bias: op.bias, second, activation: op.activation };
        let threads = self.pool.threads_for(plan.work(op.x.height()));
        let size = plan.tile_size(op.x.height(), threads);
        let mut r = r.map(|r| r.tiles(size));
        let tiles = op.y.tiles(size).map(|y| (y, r.as_mut().and_then(Iterator::next)));
        self.pool.run(
            threads,
            tiles,
            |(y, r)| dispatch!(self.level, simd => layer.tile(simd, y, r)),
        )
    }
}

impl Layer<'_> {
    #[inline(always)]
    fn tile<S: Simd>(&self, simd: S, mut y: Tile<'_>, mut r: Option<Tile<'_>>) -> Result<()> {
        let plan = self.plan;
        let [mut frame_room, mut offset_room, mut sum_room] =
            [&IMAGES, &PATCHES, &SUMS].map(Scratch::take);
        for Piece { band, group, channels } in plan.pieces_of(&y) {
            let height = plan.height_of(&band);
            let factor = self.second.map(|second| second.factor);
            let frames = plan.frames(simd, &mut frame_room, self.x, factor, &band, group)?;
            let (corners, terms) = offset_room.offsets(height + plan.depth)?.split_at_mut(height);
            plan.corners(&frames, &band, corners);
            plan.terms(&frames, plan.layout, false, terms);

            for block in plan.blocks(group, &channels) {
                let windows = |values| plan.windows(values, corners, terms, &block);
                let count = block.channels.len();
                let mut bias = [0.0; BLOCK];
                if let Some(all) = self.bias {
                    bias[..count].copy_from_slice(&all.row(0)[block.channels.clone()]);
                }
                let is_in_place = self.second.is_none()
                    && plan.layout == ImageLayout::ChannelsLast
                    && band.images.len() == 1
                    && count.is_multiple_of(LANES);
                if is_in_place {
                    let mut out = plan.part_of(&mut y, band.images.start, &band, &block.channels);
                    multiply(
                        simd,
                        windows(frames.first),
                        self.w.of(&block),
                        Start::Bias(&bias),
                        out.reborrow(),
                    );
                    self.activate(simd, out);
                    continue;
                }

                let [mut means, mut seconds, randoms] =
                    sum_room.matrices([height, count.next_multiple_of(LANES)])?;
                multiply(
                    simd,
                    windows(frames.first),
                    self.w.of(&block),
                    Start::Bias(&bias),
                    means.reborrow(),
                );
                if let Some(second) = self.second {
                    multiply(
                        simd,
                        windows(frames.second),
                        second.weights.of(&block),
                        Start::Zero,
                        seconds.reborrow(),
                    );
                    self.add_noise(
                        simd,
                        second.randomness,
                        &band,
                        &block,
                        [means.reborrow(), seconds.reborrow(), randoms],
                    )?;
                }
                self.activate(simd, means.reborrow());
                plan.scatter(simd, means.view(), &band, &block.channels, &mut y);
                if let Some(r) = &mut r {
                    plan.scatter(simd, seconds.view(), &band, &block.channels, r);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn activate<S: Simd>(&self, simd: S, mut values: ViewMut<'_>) {
        if self.activation == Activation::Identity {
            return;
        }
        for row in 0..values.height() {
            let row = values.row(row);
            for at in (0..row.len()).step_by(LANES) {
                store(activate(self.activation, load(simd, row, at)), row, at);
            }
        }
    }

    /// Adds the noise to the means. A variance is replaced by its `r`.
    #[inline(always)]
    fn add_noise<S: Simd>(
        &self,
        simd: S,
        randomness: Randomness<'_>,
        band: &Band,
        block: &Block,
        [mut means, mut seconds, mut randoms]: [ViewMut<'_>; 3],
    ) -> Result<()> {
        match randomness {
            Randomness::Normal(noise) => {
                self.normals(simd, noise, band, block, randoms.reborrow())?
            }
            Randomness::Signs(signs) => {
                for (image, rows) in self.plan.rows_by_image(band) {
                    flip(
                        simd,
                        seconds.reborrow().rows(rows),
                        &signs.row(image)[block.channels.clone()],
                    );
                }
            }
        }
        for row in 0..means.height() {
            let means = means.row(row);
            let seconds = seconds.row(row);
            for at in (0..means.len()).step_by(LANES) {
                let mut term = load(simd, seconds, at);
                if let Randomness::Normal(_) = randomness {
                    let [noise, r] = draw(term, load(simd, randoms.row(row), at));
                    store(r, seconds, at);
                    term = noise;
                }
                store(load(simd, means, at) + term, means, at);
            }
        }
        Ok(())
    }

    /// The generator gives a vector of positions for each channel, so they are turned.
    #[inline(always)]
    fn normals<S: Simd>(
        &self,
        simd: S,
        noise: Noise,
        band: &Band,
        block: &Block,
        out: ViewMut<'_>,
    ) -> Result<()> {
        let plan = self.plan;
        let height = out.height();
        let count = block.channels.len();
        let mut room = Scratch::take(&PANELS);
        let [mut by_channel] = room.matrices([count, height.next_multiple_of(LANES)])?;
        let first_image = noise.row_offset as usize + band.images.start;
        let first_row = first_image * plan.positions() + plan.positions_of(band).start;
        let noise = Noise { row_offset: 0, ..noise };
        // In the noise, each channel of a depthwise convolution is a group of its own.
        let groups =
            if plan.is_depthwise { block.channels.clone() } else { block.group..block.group + 1 };
        let columns = if plan.is_depthwise { 0..1 } else { block.columns.clone() };
        for (index, group) in groups.enumerate() {
            let mut rows = by_channel.reborrow().rows(index..count);
            noise::fill_transposed::<S, true>(
                simd,
                noise,
                [first_row, group],
                columns.clone(),
                &mut rows,
            );
        }
        transpose::<S, false>(
            simd,
            by_channel.view().block(ALL, 0..height),
            out.block(ALL, 0..count),
        );
        Ok(())
    }
}

impl Plan {
    /// A frame's windows, for one block's columns.
    #[inline(always)]
    pub(super) fn windows<'a>(
        &self,
        frame: &'a [f32],
        rows: &'a [u32],
        terms: &'a [u32],
        block: &Block,
    ) -> Windows<'a> {
        let first_channel = if self.is_depthwise { block.columns.start } else { 0 };
        Windows { values: &frame[first_channel..], rows, terms, is_by_column: self.is_depthwise }
    }
}
