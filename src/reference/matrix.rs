//! A plain f64 matrix.

use std::ops::Index;

use crate::tensor::with_element;
use crate::{Element, View, ViewMut};

/// A row-major matrix of f64, indexed by `[row, column]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    shape: [usize; 2],
    values: Vec<f64>,
}

impl Matrix {
    /// Calls `value(row, column)` for each element, row by row.
    pub fn from_fn([rows, cols]: [usize; 2], mut value: impl FnMut(usize, usize) -> f64) -> Self {
        let values = (0..rows * cols).map(|at| value(at / cols, at % cols)).collect();
        Self { shape: [rows, cols], values }
    }

    /// Rows and columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The elements, row by row.
    pub fn values(&self) -> &[f64] {
        &self.values
    }

    /// Applies a function to each element.
    pub fn map(&self, f: impl Fn(f64) -> f64) -> Self {
        Self::from_fn(self.shape, |i, j| f(self[[i, j]]))
    }

    pub(super) fn zip(&self, other: &Self, f: impl Fn(f64, f64) -> f64) -> Self {
        Self::from_fn(self.shape, |i, j| f(self[[i, j]], other[[i, j]]))
    }

    pub(super) fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.shape[1]..][..self.shape[1]]
    }

    pub(super) fn transposed(&self) -> Self {
        Self::from_fn([self.shape[1], self.shape[0]], |i, j| self[[j, i]])
    }

    /// `self · otherᵀ`
    pub(super) fn times_transposed(&self, other: &Self) -> Self {
        Self::from_fn([self.shape[0], other.shape[0]], |i, j| {
            self.row(i).iter().zip(other.row(j)).map(|(a, b)| a * b).sum()
        })
    }

    /// Sums over all rows if `shape` has one, and over equal runs of columns.
    pub(super) fn summed(&self, shape: [usize; 2]) -> Self {
        Self::from_fn(shape, |i, j| {
            let rows = if shape[0] == 1 { 0..self.shape[0] } else { i..i + 1 };
            let run = self.shape[1] / shape[1];
            rows.flat_map(|i| &self.row(i)[j * run..][..run]).fold(0.0, |sum, value| sum + value)
        })
    }

    /// Writes the matrix, or adds it to what is there.
    pub(super) fn keep(&self, view: ViewMut<'_>, accumulate: bool) {
        if accumulate {
            self.zip(&Self::read(view.view()), |new, old| new + old).write(view)
        } else {
            self.write(view)
        }
    }

    pub(super) fn read(view: View<'_>) -> Self {
        with_element!(view.layout().dtype, T => {
            Self::from_fn(view.shape(), |i, j| Element::to_f64(view.row::<T>(i)[j]))
        })
    }

    pub(super) fn write(&self, mut view: ViewMut<'_>) {
        for i in 0..self.shape[0] {
            with_element!(view.layout().dtype, T => {
                for (to, from) in view.row::<T>(i).iter_mut().zip(self.row(i)) {
                    *to = Element::from_f64(*from);
                }
            })
        }
    }
}

impl Index<[usize; 2]> for Matrix {
    type Output = f64;

    fn index(&self, [row, col]: [usize; 2]) -> &f64 {
        &self.row(row)[col]
    }
}
