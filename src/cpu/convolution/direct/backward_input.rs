//! The input's gradient, as the forward pass of the reversed convolution.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::frame::{Factor, flip};
use super::kernel::{Start, multiply};
use super::panels::{Columns, Panels};
use super::{Piece, Plan};
use crate::cpu::Cpu;
use crate::cpu::backward::input_gradient;
use crate::cpu::lanes::{LANES, load, store};
use crate::cpu::pruning::MeanWeights;
use crate::cpu::scratch::{IMAGES, PATCHES, SHARED, SHARED_INPUT, SUMS, Scratch};
use crate::ops::{BackwardInput, ImageLayout, Sampled};
use crate::tensor::Tile;
use crate::{Activation, Result, View};

struct Layer<'a> {
    plan: &'a Plan,
    g: View<'a>,
    x: View<'a>,
    w: Panels<'a>,
    /// The second product's factor on `g`, and its weights.
    second: Option<(Factor<'a>, Panels<'a>)>,
    sampled: Sampled<'a>,
    input_activation: Activation,
}

impl Cpu {
    /// `plan` is the reversed convolution's.
    pub(in crate::cpu::convolution) fn convolve_back_directly(
        &self,
        plan: &Plan,
        op: BackwardInput<'_>,
    ) -> Result<()> {
        let BackwardInput { g, w, s, x, sampled, input_activation, dx, .. } = op;
        let pack = |weights, room| {
            // A depthwise row of weights belongs to its input as much as to its output.
            let columns = if plan.is_depthwise {
                Columns::Outputs(MeanWeights::Prepared(weights))
            } else {
                Columns::Inputs(weights)
            };
            self.pack_panels(plan, columns, room)
        };
        let mut first_room = Scratch::take(&SHARED);
        let mut second_room = Scratch::take(&SHARED_INPUT);
        let w = pack(w, &mut first_room)?;
        let second = match sampled {
            Sampled::Lrt { r } => Some((Factor::Images(r), pack(s, &mut second_room)?)),
            Sampled::Flipout { flips, .. } => {
                Some((Factor::Signs(flips.output_signs), pack(flips.delta, &mut second_room)?))
            }
            _ => None,
        };
        let layer = Layer { plan, g, x, w, second, sampled, input_activation };
        let threads = self.pool.threads_for(plan.work(g.height()));
        let tiles = dx.tiles(plan.tile_size(g.height(), threads));
        self.pool.run(threads, tiles, |dx| dispatch!(self.level, simd => layer.tile(simd, dx)))
    }
}

impl Layer<'_> {
    #[inline(always)]
    fn tile<S: Simd>(&self, simd: S, mut dx: Tile<'_>) -> Result<()> {
        let plan = self.plan;
        let [mut frame_room, mut offset_room, mut sum_room] =
            [&IMAGES, &PATCHES, &SUMS].map(Scratch::take);
        for Piece { band, group, channels } in plan.pieces_of(&dx) {
            let height = plan.height_of(&band);
            let factor = self.second.map(|(factor, _)| factor);
            let frames = plan.frames(simd, &mut frame_room, self.g, factor, &band, group)?;
            let (corners, terms) = offset_room.offsets(height + plan.depth)?.split_at_mut(height);
            plan.corners(&frames, &band, corners);
            plan.terms(&frames, ImageLayout::ChannelsFirst, true, terms);

            for block in plan.blocks(group, &channels) {
                let windows = |values| plan.windows(values, corners, terms, &block);
                let width = block.channels.len().next_multiple_of(LANES);
                let [mut firsts, mut seconds, mut x] = sum_room.matrices([height, width])?;
                multiply(
                    simd,
                    windows(frames.first),
                    self.w.of(&block),
                    Start::Zero,
                    firsts.reborrow(),
                );
                if let Some((_, weights)) = self.second {
                    multiply(
                        simd,
                        windows(frames.second),
                        weights.of(&block),
                        Start::Zero,
                        seconds.reborrow(),
                    );
                }
                if let Sampled::Flipout { flips, .. } = self.sampled {
                    for (image, rows) in plan.rows_by_image(&band) {
                        let signs = &flips.input_signs.row(image)[block.channels.clone()];
                        flip(simd, seconds.reborrow().rows(rows), signs);
                    }
                }
                if self.second.is_some() || self.input_activation != Activation::Identity {
                    plan.gather(simd, self.x, &band, &block.channels, x.reborrow());
                    for row in 0..height {
                        let firsts = firsts.row(row);
                        for at in (0..width).step_by(LANES) {
                            let terms = [
                                load(simd, firsts, at),
                                load(simd, seconds.row(row), at),
                                load(simd, x.row(row), at),
                            ];
                            store(
                                input_gradient(self.sampled, self.input_activation, terms),
                                firsts,
                                at,
                            );
                        }
                    }
                }
                plan.scatter(simd, firsts.view(), &band, &block.channels, &mut dx);
            }
        }
        Ok(())
    }
}
