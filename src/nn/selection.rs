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
    /// Where each of the small layer's values lies in the full layer's. A spread must have a value
    /// for each weight.
    fn places(&self) -> Parameters<Vec<usize>> {
        let width = self.full.weights()[1];
        let weights: Vec<_> = self
            .rows
            .iter()
            .flat_map(|row| self.cols.iter().map(move |col| row * width + col))
            .collect();
        let rows = Some(self.rows.clone());
        Parameters {
            theta: weights.clone(),
            spread: Some(weights),
            bias: rows.clone(),
            bias_spread: rows,
        }
    }

    pub(crate) fn take(&self, full: &Parameters) -> Parameters {
        full.as_ref()
            .zip(self.places())
            .map(|(values, places)| places.iter().map(|&place| values[place]).collect())
    }

    /// The full layer's values, with zeros where the small one has none.
    pub(crate) fn restore(&self, small: &Parameters) -> Parameters {
        small.as_ref().zip(self.places()).zip(self.full.shapes()).map(
            |((values, places), [rows, cols])| {
                let mut full = vec![0.0; rows * cols];
                places.iter().zip(values).for_each(|(&place, &value)| full[place] = value);
                full
            },
        )
    }
}
