//! The matrix product of one output tile, in passes over its depth.
//!
//! The left operand is read where it lies, and its values are broadcast. The right one is packed
//! into panels a few registers wide. An element's sum runs in an order that only the depth and the
//! choice of kernel decide, so tiling never changes a bit.

use fearless_simd::prelude::*;

use super::lanes::{LANES, Register};
use super::pack::{Right, Source};
use super::scratch::{PANELS, Scratch};
use super::{dense, sparse};
use crate::{Result, View, ViewMut};

/// The left operand of a product.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    matrix: View<'a>,
    sparse: bool,
}

impl<'a> Left<'a> {
    /// Chooses the kernel from the whole operand, before it is cut into tiles. `cols` is the width
    /// of the whole product, where that may decide too.
    pub(super) fn new(matrix: View<'a>, cols: Option<usize>) -> Self {
        Self {
            matrix,
            sparse: cols.is_none_or(|cols| cols >= sparse::MIN_COLS) && sparse::pays(matrix),
        }
    }

    /// Another matrix with the same zeros.
    pub(super) fn alike(self, matrix: View<'a>) -> Self {
        Self { matrix, ..self }
    }

    pub(super) fn dense(matrix: View<'a>) -> Self {
        Self { matrix, sparse: false }
    }

    pub(super) fn sparse(matrix: View<'a>) -> Self {
        Self { matrix, sparse: true }
    }

    pub(super) fn matrix(self) -> View<'a> {
        self.matrix
    }

    pub(super) fn rows(self, rows: std::ops::Range<usize>) -> Self {
        self.alike(self.matrix.rows(rows))
    }
}

/// Multiplies some depth of the left operand by its panels, into `out` or onto it.
type Sweep<S> = fn(S, View<'_>, &[f32], ViewMut<'_>, bool);

/// `out = left · right`. If `out` is wider than `right`, its extra columns are unspecified.
pub(super) fn multiply<S: Simd>(
    simd: S,
    left: Left<'_>,
    right: Right<'_>,
    out: ViewMut<'_>,
) -> Result<()> {
    multiply_onto(simd, left, Source::Matrix(right), out, false)
}

/// As [`multiply`], but with `accumulate` it adds to `out`.
pub(super) fn multiply_onto<S: Simd>(
    simd: S,
    left: Left<'_>,
    right: Source<'_>,
    out: ViewMut<'_>,
    accumulate: bool,
) -> Result<()> {
    multiply_in::<S, S::f32s>(
        simd,
        S::f32s::LEN == 16 || cfg!(target_arch = "aarch64"),
        left,
        right,
        (out, accumulate),
    )
}

/// A dense panel takes two of 16 registers, or four of 32. A sparse one takes up to twelve.
#[inline(always)]
fn multiply_in<S: Simd, V: Register<S>>(
    simd: S,
    has_32_registers: bool,
    left: Left<'_>,
    right: Source<'_>,
    out: (ViewMut<'_>, bool),
) -> Result<()> {
    macro_rules! with {
        ($kernel:ident, $width:literal) => {
            passes::<S, V, $width>(
                simd,
                left.matrix,
                right,
                out,
                $kernel::DEPTH,
                $kernel::sweep::<S, V, $width>,
            )
        };
    }
    match (left.sparse, V::LEN) {
        (true, 4) => with!(sparse, 48),
        (true, 16) => with!(sparse, 192),
        (true, _) => with!(sparse, 96),
        (false, 16) => with!(dense, 64),
        (false, 4) if !has_32_registers => with!(dense, 8),
        (false, _) => with!(dense, 16),
    }
}

#[inline(always)]
fn passes<S: Simd, V: Register<S>, const WIDTH: usize>(
    simd: S,
    left: View<'_>,
    right: Source<'_>,
    (mut out, accumulate): (ViewMut<'_>, bool),
    max_depth: usize,
    sweep: Sweep<S>,
) -> Result<()> {
    let ([rows, depth], shape) = (left.shape(), right.shape());
    assert!(shape[0] == depth && out.shape()[0] == rows && out.shape()[1] >= shape[1]);
    let cols = shape[1].next_multiple_of(V::LEN).min(out.shape()[1]);
    if depth == 0 {
        (0..rows).filter(|_| !accumulate).for_each(|row| out.row::<f32>(row).fill(0.0));
        return Ok(());
    }
    let pass = depth.div_ceil(depth.div_ceil(max_depth)).next_multiple_of(LANES);
    let mut scratch = Scratch::take(&PANELS);
    for start in (0..depth).step_by(pass) {
        let depths = start..depth.min(start + pass);
        let panels = scratch.values(depths.len() * cols.next_multiple_of(WIDTH) + LANES)?;
        right.pack::<S, WIDTH>(simd, depths.clone(), panels);
        sweep(
            simd,
            left.block(0..rows, depths),
            panels,
            out.reborrow().block(0..rows, 0..cols),
            accumulate || start > 0,
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch, f32x4, f32x8, f32x16};
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn check<S: Simd, V: Register<S>>(simd: S, has_32_registers: bool) {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        for turn in 0..60 {
            let [rows, cols, depth] = [14, 210, 300].map(|most| random.random_range(1..most));
            let mut integers =
                |len| (0..len).map(|_| random.random_range(-2..3) as f32).collect::<Vec<_>>();
            let (a, b, transposed) =
                (integers(rows * depth), integers(depth * cols), turn % 4 >= 2);
            let left = Left {
                matrix: View::from_slice(&a, [rows, depth]).unwrap(),
                sparse: turn % 2 == 1,
            };
            let matrix =
                View::from_slice(&b, if transposed { [cols, depth] } else { [depth, cols] })
                    .unwrap();
            let mut got = vec![f32::NAN; rows * cols];
            let out = ViewMut::from_slice(&mut got, [rows, cols]).unwrap();
            multiply_in::<S, V>(
                simd,
                has_32_registers,
                left,
                Source::Matrix(Right { matrix, transposed, squared: false }),
                (out, false),
            )
            .unwrap();
            let b = |k, j| b[if transposed { j * depth + k } else { k * cols + j }];
            let want =
                |at: usize| (0..depth).map(|k| a[at / cols * depth + k] * b(k, at % cols)).sum();
            assert!(
                got == (0..rows * cols).map(want).collect::<Vec<f32>>(),
                "{rows}x{cols}x{depth}"
            );
        }
    }

    /// Vectors of any width run on any CPU, so this covers the instruction sets that it lacks.
    #[test]
    fn the_register_tiles_of_every_instruction_set_give_exact_products() {
        dispatch!(Level::baseline(), simd => {
            check::<_, f32x4<_>>(simd, false);
            check::<_, f32x4<_>>(simd, true);
            check::<_, f32x8<_>>(simd, false);
            check::<_, f32x16<_>>(simd, true);
        });
    }
}
