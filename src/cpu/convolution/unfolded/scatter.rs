//! A convolution's weight gradients where the output's gradient is mostly zeros, as behind max
//! pooling. Each value that is not adds its patch straight from the image, so nothing is unfolded.

use std::ops::Range;

use fearless_simd::f32x8;
use fearless_simd::prelude::*;

use super::{AHEAD, Sizes};
use crate::cpu::lanes::{LANES, Lanes, Register, for_lanes, load, prefetch};
use crate::cpu::tiling::TILE;
use crate::{View, ViewMut};

/// The pieces of a patch that are summed at once, in two registers each.
const PIECES: usize = 6;

/// A position's first value in the images, and its `g` and `h`.
type Hit = (u32, [f32; 2]);

/// Up to a register of a patch: where they start in it and in the images, and how many they are.
type Piece = [usize; 3];

impl Sizes {
    /// Adds a chunk's terms to `sums`, which has a row for each channel: its first sums, its second
    /// sums and its bias's gradient, and then some to spare. `g` and `r` start at the first of the
    /// `images` and at the first channel. With no `r` the second sums get zeros.
    #[inline(never)]
    pub(super) fn scatter<S: Simd>(
        &self,
        simd: S,
        images: &[f32],
        (g, r): (View<'_>, Option<View<'_>>),
        chunk: &Range<usize>,
        mut sums: ViewMut<'_>,
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let (corners, mut hits) = (self.corners(chunk, true), [(0, [0.0; 2]); TILE[1]]);
                let wide = S::f32s::LEN == LANES && self.window.kernel_size[1] * self.inputs > 8;
                for channel in 0..sums.shape()[0] {
                    let (mut count, mut total, sums) =
                        (0, f32x8::splat(simd, 0.0), sums.row::<f32>(channel));
                    for (image, positions, start) in self.parts(chunk) {
                        let own = channel * self.positions + positions.start
                            ..channel * self.positions + positions.end;
                        let (g, r, corners) = (
                            &g.row::<f32>(image)[own.clone()],
                            r.map(|r| &r.row::<f32>(image)[own]),
                            &corners[start..],
                        );
                        // One long mask ends fewer loops of unknown length than several short ones.
                        for (first, part) in (0..).step_by(64).zip(g.chunks(64)) {
                            let mut mask = 0;
                            for_lanes!(at in part.len() => {
                                // The hits' `r` would otherwise come from memory one at a time.
                                for next in [g, r.unwrap_or(g)] {
                                    prefetch(next.as_ptr().wrapping_add(first + at + AHEAD * self.positions));
                                }
                                let values = load(simd, part, at);
                                total += values.split().0 + values.split().1;
                                mask |= (!values.simd_eq(0.0)).to_bitmask() << at;
                            });
                            while mask != 0 {
                                let at = first + mask.trailing_zeros() as usize;
                                hits[count] =
                                    (corners[at], [g[at], r.map_or(0.0, |r| r[at] * g[at])]);
                                (mask, count) = (mask & (mask - 1), count + 1);
                            }
                        }
                    }
                    sums[2 * self.depth] += total.reduce_sum();
                    if count > 0 && wide {
                        self.add_patches::<S, Lanes<S>>(simd, images, &hits[..count], sums);
                    } else if count > 0 {
                        self.add_patches::<S, f32x8<S>>(simd, images, &hits[..count], sums);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn add_patches<S: Simd, V: Register<S>>(
        &self,
        simd: S,
        images: &[f32],
        hits: &[Hit],
        sums: &mut [f32],
    ) {
        let (mut pieces, mut count) = ([[0; 3]; PIECES], 0);
        self.for_patch_runs(
            #[inline(always)]
            |to, from, len| {
                let mut at = 0;
                // Adjacent pieces need only one pointer.
                while len - at >= PIECES * V::LEN {
                    let run: [_; PIECES] = std::array::from_fn(|i| {
                        [to + at + i * V::LEN, from + at + i * V::LEN, V::LEN]
                    });
                    self.add_pieces::<S, V, _>(simd, images, hits, run, sums);
                    at += PIECES * V::LEN;
                }
                for at in (at..len).step_by(V::LEN) {
                    (pieces[count], count) =
                        ([to + at, from + at, V::LEN.min(len - at)], count + 1);
                    if count == PIECES {
                        self.add_pieces::<S, V, _>(simd, images, hits, pieces, sums);
                        count = 0;
                    }
                }
            },
        );
        pieces[count..].fill([0; 3]);
        match count {
            0 => {}
            1..=3 => self.add_pieces::<S, V, _>(
                simd,
                images,
                hits,
                [pieces[0], pieces[1], pieces[2]],
                sums,
            ),
            4..=5 => self.add_pieces::<S, V, _>(
                simd,
                images,
                hits,
                [pieces[0], pieces[1], pieces[2], pieces[3], pieces[4]],
                sums,
            ),
            _ => unreachable!("a full set is added at once"),
        }
    }

    /// The hits are in rising order.
    #[inline(always)]
    fn add_pieces<S: Simd, V: Register<S>, const N: usize>(
        &self,
        simd: S,
        images: &[f32],
        hits: &[Hit],
        pieces: [Piece; N],
        sums: &mut [f32],
    ) {
        let (zero, last) = (V::splat(simd, 0.0), hits[hits.len() - 1].0 as usize);
        assert!(pieces.iter().all(|piece| last + piece[1] + V::LEN <= images.len()));
        let mut own = [[zero; 2]; N];
        for &(corner, [g, h]) in hits {
            for (own, piece) in own.iter_mut().zip(&pieces) {
                // SAFETY: no hit lies past the last, whose pieces are inside `images`.
                let x = V::from_slice(simd, unsafe {
                    images.get_unchecked(corner as usize + piece[1]..).get_unchecked(..V::LEN)
                });
                *own = [x.mul_add(g, own[0]), (x * x).mul_add(h, own[1])];
            }
        }
        for (own, [to, _, len]) in own.into_iter().zip(pieces) {
            let inside = V::from_fn(simd, |lane| lane as f32).simd_lt(len as f32);
            for (own, to) in own.into_iter().zip([to, self.depth + to]) {
                let sums = &mut sums[to..to + V::LEN];
                (V::from_slice(simd, sums) + inside.select(own, zero)).store_slice(sums);
            }
        }
    }
}
