//! The generalised Gauss-Newton matrix Σ JᵀΛJ over a subnetwork.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, Mat, MatMut, MatRef, Par, Side};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::sweep::DECADES;
use super::{as_columns, failed};
use crate::error::require;
use crate::memory::require_free;
use crate::uncertainty::bisect;
use crate::{Error, Result};

/// The peak memory of fitting and saving, in f64 matrices of the subnetwork's size.
const MATRICES: usize = 5;

/// The columns of the sum that a thread takes at a time.
const PIECE: usize = 192;

pub(in crate::uncertainty) fn check_memory(size: usize) -> Result<()> {
    let bytes = size.saturating_mul(size).saturating_mul(MATRICES * size_of::<f64>());
    require_free(format_args!("a subnetwork of {size} weights"), bytes)
}

/// A sum of outer products of gradients, in f64. It does not depend on the number of threads.
#[derive(Debug)]
pub struct Curvature {
    /// Only its lower triangle is kept.
    pub(in crate::uncertainty) sum: Mat<f64>,
    pool: ThreadPool,
}

impl Curvature {
    /// Zeros, for a subnetwork of this size. One that would not fit into memory is refused.
    pub fn new(size: usize, threads: usize) -> Result<Self> {
        require!(size > 0, "a subnetwork needs a weight");
        check_memory(size)?;
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        let pool =
            pool.map_err(|error| Error::Invalid(format!("cannot start threads: {error}")))?;
        Ok(Self { sum: Mat::zeros(size, size), pool })
    }

    /// The weights in the subnetwork.
    pub fn size(&self) -> usize {
        self.sum.nrows()
    }

    /// Adds gradients of [`hessian_roots`](super::hessian_roots): a row for each root of each example.
    pub fn add(&mut self, gradients: &[f32]) -> Result<()> {
        as_columns(gradients, self.size()).map(|columns| self.add_columns(columns.as_ref()))
    }

    pub(in crate::uncertainty) fn add_columns(&mut self, gradients: MatRef<'_, f64>) {
        let size = self.size();
        let starts = (0..size).step_by(PIECE);
        let pieces = Vec::from_iter(starts.map(|start| start..size.min(start + PIECE)));
        self.for_pieces(&pieces, |piece, columns| {
            let Range { start, end } = pieces[piece];
            let (square, below) = columns.get_mut(start.., ..).split_at_row_mut(end - start);
            let top = gradients.get(start..end, ..);
            let whole = BlockStructure::Rectangular;
            triangular::matmul(
                square,
                BlockStructure::TriangularLower,
                Accum::Add,
                top,
                whole,
                top.transpose(),
                whole,
                1.0,
                Par::Seq,
            );
            matmul(below, Accum::Add, gradients.get(end.., ..), top.transpose(), 1.0, Par::Seq);
        });
    }

    /// Visits each piece's number and columns, in any order. The pieces follow one another.
    pub(in crate::uncertainty) fn for_pieces(
        &mut self,
        pieces: &[Range<usize>],
        visit: impl Fn(usize, MatMut<'_, f64>) + Sync,
    ) {
        let mut rest = self.sum.as_mut();
        let mut parts = Vec::new();
        for piece in pieces {
            let columns;
            (columns, rest) = rest.split_at_col_mut(piece.len());
            parts.push(columns);
        }
        let parts = parts.into_par_iter().with_max_len(1).enumerate();
        self.pool.install(|| parts.for_each(|(index, columns)| visit(index, columns)));
    }

    /// The posterior's precision under a prior of this one.
    pub(super) fn plus_prior(&self, prior_precision: f64) -> Result<Mat<f64>> {
        require!(self.sum.is_all_finite(), "the network's gradients overflow on this data");
        let mut precision = self.sum.clone();
        (0..self.size()).for_each(|i| precision[(i, i)] += prior_precision);
        Ok(precision)
    }

    /// The prior precision that maximises the marginal likelihood, given the subnetwork's weights.
    ///
    /// That is MacKay's condition: it times |θ|² is the number of well-determined directions.
    pub fn most_likely_precision(&self, weights: &[f32]) -> Result<f64> {
        // The eigensolver may not converge on many eigenvalues of 0.
        let shifted =
            self.plus_prior(1.0)?.self_adjoint_eigenvalues(Side::Lower).map_err(failed)?;
        let curvatures = Vec::from_iter(shifted.iter().map(|value| (value - 1.0).max(0.0)));
        let squares: f64 = weights.iter().map(|&weight| f64::from(weight).powi(2)).sum();
        let determined = |prior: f64| -> f64 {
            curvatures.iter().map(|curvature| curvature / (curvature + prior)).sum()
        };
        let excess = |prior: f64| prior * squares - determined(prior);
        let decades = [*DECADES.start(), *DECADES.end()].map(f64::from);
        Ok(10f64.powf(bisect(decades, |decade| excess(10f64.powf(decade)))))
    }
}
