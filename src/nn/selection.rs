//! Leaving units out of a network, and putting them back.
//!
//! A boundary is a layer's input, or the last layer's output. Its units are values, or whole
//! channels wherever a convolution is next to it.

use serde::{Deserialize, Serialize};

use super::{Connection, Parameters, Spec};
use crate::ops::Convolution;

/// The units that stay at each boundary, in rising order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Selection(pub Vec<Vec<usize>>);

/// How a network's boundary is divided.
#[derive(Clone, Copy)]
pub(crate) struct Boundary {
    pub units: usize,
    /// Whether its units cannot go: they are the outputs, or belong to groups, or the two sides
    /// divide it differently.
    pub fixed: bool,
}

pub(crate) fn boundaries(specs: &[Spec]) -> Vec<Boundary> {
    let grouped = |spec: &Spec| spec.convolution().is_some_and(|of| of.groups > 1);
    let mut all = vec![Boundary { units: specs[0].input()[0], fixed: grouped(&specs[0]) }];
    for (index, spec) in specs.iter().enumerate() {
        let units = spec.output()[0];
        let fits = |next: &Spec| {
            !grouped(next) && (next.convolution().is_none() || next.input()[0] == units)
        };
        all.push(Boundary {
            units,
            fixed: grouped(spec) || !specs.get(index + 1).is_some_and(fits),
        });
    }
    all
}

/// The places of some units' values, where each has `run` in a row.
pub(crate) fn places(units: &[usize], run: usize) -> Vec<usize> {
    units.iter().flat_map(|unit| unit * run..(unit + 1) * run).collect()
}

/// One layer's part of a selection.
pub(crate) struct Part {
    pub full: Spec,
    pub small: Spec,
    rows: Vec<usize>,
    cols: Vec<usize>,
}

impl Selection {
    pub(crate) fn everything(specs: &[Spec]) -> Self {
        Self(boundaries(specs).iter().map(|boundary| (0..boundary.units).collect()).collect())
    }

    /// Whether it can be applied to these layers.
    pub(crate) fn fits(&self, specs: &[Spec]) -> bool {
        let fits = |(units, Boundary { units: all, fixed }): (&Vec<usize>, Boundary)| {
            units.is_sorted_by(|a, b| a < b)
                && units.last().is_some_and(|&last| last < all)
                && (!fixed || units.len() == all)
        };
        self.0.len() == specs.len() + 1 && self.0.iter().zip(boundaries(specs)).all(fits)
    }

    /// The raw features that stay.
    pub(crate) fn features(&self, specs: &[Spec]) -> Vec<usize> {
        places(&self.0[0], specs[0].inputs() / specs[0].input()[0])
    }

    pub(crate) fn parts(&self, specs: &[Spec]) -> Vec<Part> {
        let part =
            |((&full, kept), Boundary { units, fixed }): ((&Spec, &[Vec<usize>]), Boundary)| {
                let (width, rows) = (full.weights()[1], kept[1].clone());
                let cols =
                    if fixed { (0..width).collect() } else { places(&kept[0], width / units) };
                let connection = match full.connection {
                    Connection::Linear { .. } => {
                        Connection::Linear { inputs: cols.len(), outputs: rows.len() }
                    }
                    Connection::Conv2d(
                        of @ Convolution { input: [channels, height, width], .. },
                    ) => {
                        let input = [if fixed { channels } else { kept[0].len() }, height, width];
                        Connection::Conv2d(Convolution { input, out_channels: rows.len(), ..of })
                    }
                };
                Part { full, small: Spec { connection, ..full }, rows, cols }
            };
        specs.iter().zip(self.0.windows(2)).zip(boundaries(specs)).map(part).collect()
    }
}

impl Part {
    /// Where the small layer's values lie in the full layer's: the columns within each of its rows,
    /// and their width. A spread must have a value for each weight.
    fn columns(&self) -> Parameters<(&[usize], usize)> {
        let (weights, bias) = ((&self.cols[..], self.full.weights()[1]), (&[0][..], 1));
        Parameters {
            theta: weights,
            spread: Some(weights),
            bias: Some(bias),
            bias_spread: Some(bias),
        }
    }

    pub(crate) fn take(&self, full: Parameters) -> Parameters {
        if self.small == self.full {
            return full;
        }
        full.zip(self.columns()).map(|(full, (cols, width))| {
            let mut small = Vec::with_capacity(self.rows.len() * cols.len());
            for row in &self.rows {
                small.extend(cols.iter().map(|col| full[row * width + col]));
            }
            small
        })
    }

    /// The full layer's values. Those that the small one lacks are 0, or for a spread `dead_spread`.
    pub(crate) fn restore(&self, small: Parameters, dead_spread: f32) -> Parameters {
        if self.small == self.full {
            return small;
        }
        let fills = Parameters { spread: Some(dead_spread), ..small.as_ref().map(|_| 0.0) };
        small.zip(self.columns()).zip(fills).map(|((small, (cols, width)), fill)| {
            let mut full = vec![fill; self.full.weights()[0] * width];
            for (row, values) in self.rows.iter().zip(small.chunks(cols.len())) {
                cols.iter().zip(values).for_each(|(col, &value)| full[row * width + col] = value);
            }
            full
        })
    }
}
