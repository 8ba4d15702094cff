//! Leaving units out of a network, and putting them back.
//!
//! A boundary is a layer's input, or the last layer's output. Its units are values, or whole
//! channels wherever a convolution is next to it.

use serde::{Deserialize, Serialize};

use crate::nn::{Connection, Parameters, Spec};
use crate::ops::Convolution;

/// The units that stay at each boundary, in rising order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Selection {
    pub boundaries: Vec<Vec<usize>>,
}

/// How a network's boundary is divided.
#[derive(Clone, Copy)]
pub(crate) struct Boundary {
    pub units: usize,
    /// Whether its units cannot go: they are the outputs, or belong to groups, or the two sides
    /// divide it differently.
    pub fixed: bool,
}

pub(crate) fn boundaries(specs: &[Spec]) -> Vec<Boundary> {
    let is_grouped = |spec: &Spec| spec.convolution().is_some_and(|conv| conv.groups > 1);
    let first = &specs[0];
    let mut boundaries = vec![Boundary { units: first.in_channels(), fixed: is_grouped(first) }];
    for (index, spec) in specs.iter().enumerate() {
        let units = spec.out_channels();
        let divides_it_alike = |next: &Spec| {
            !is_grouped(next) && (next.convolution().is_none() || next.in_channels() == units)
        };
        let fixed = is_grouped(spec) || !specs.get(index + 1).is_some_and(divides_it_alike);
        boundaries.push(Boundary { units, fixed });
    }
    boundaries
}

/// The places of some units' values, where each has `run` in a row.
fn places(units: &[usize], run: usize) -> Vec<usize> {
    units.iter().flat_map(|unit| unit * run..(unit + 1) * run).collect()
}

/// One layer's part of a selection.
pub(crate) struct Part {
    pub full: Spec,
    pub small: Spec,
    /// Those of the full layer's weights that the small one has.
    rows: Vec<usize>,
    cols: Vec<usize>,
}

impl Selection {
    pub(crate) fn everything(specs: &[Spec]) -> Self {
        let every_unit = |boundary: Boundary| (0..boundary.units).collect();
        Self { boundaries: boundaries(specs).into_iter().map(every_unit).collect() }
    }

    /// Whether it can be applied to these layers.
    pub(crate) fn fits(&self, specs: &[Spec]) -> bool {
        let fits = |(kept, boundary): (&Vec<usize>, Boundary)| {
            kept.is_sorted_by(|a, b| a < b)
                && kept.last().is_some_and(|&last| last < boundary.units)
                && (!boundary.fixed || kept.len() == boundary.units)
        };
        self.boundaries.len() == specs.len() + 1
            && self.boundaries.iter().zip(boundaries(specs)).all(fits)
    }

    /// The raw features that stay.
    pub(crate) fn features(&self, specs: &[Spec]) -> Vec<usize> {
        places(&self.boundaries[0], specs[0].inputs() / specs[0].in_channels())
    }

    pub(crate) fn parts(&self, specs: &[Spec]) -> Vec<Part> {
        let layers = specs.iter().zip(boundaries(specs)).zip(self.boundaries.array_windows());
        layers
            .map(|((&full, input), [inputs, outputs])| Part::new(full, input, inputs, outputs))
            .collect()
    }
}

/// Where a small layer's values lie in each row of one of the full layer's tensors.
#[derive(Clone, Copy)]
struct KeptColumns<'a> {
    cols: &'a [usize],
    full_width: usize,
}

impl Part {
    fn new(full: Spec, input: Boundary, kept_inputs: &[usize], kept_outputs: &[usize]) -> Self {
        let cols = if input.fixed {
            (0..full.depth()).collect()
        } else {
            places(kept_inputs, full.depth() / input.units)
        };
        let connection = match full.connection {
            Connection::Linear { .. } => {
                Connection::Linear { inputs: cols.len(), outputs: kept_outputs.len() }
            }
            Connection::Conv2d(convolution) => {
                let [channels, height, width] = convolution.input;
                let channels = if input.fixed { channels } else { kept_inputs.len() };
                Connection::Conv2d(Convolution {
                    input: [channels, height, width],
                    out_channels: kept_outputs.len(),
                    ..convolution
                })
            }
        };
        Self { full, small: Spec { connection, ..full }, rows: kept_outputs.into(), cols }
    }

    /// A spread must have a value for each weight. A bias counts as one column.
    fn columns(&self) -> Parameters<KeptColumns<'_>> {
        let weights = KeptColumns { cols: &self.cols, full_width: self.full.depth() };
        let bias = Some(KeptColumns { cols: &[0], full_width: 1 });
        Parameters { theta: weights, spread: Some(weights), bias, bias_spread: bias }
    }

    pub(crate) fn take(&self, full: Parameters) -> Parameters {
        if self.small == self.full {
            return full;
        }
        full.zip(self.columns()).map(|(full, KeptColumns { cols, full_width })| {
            let mut small = Vec::with_capacity(self.rows.len() * cols.len());
            for row in &self.rows {
                small.extend(cols.iter().map(|col| full[row * full_width + col]));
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
        small.zip(self.columns()).zip(fills).map(|((small, kept), fill)| {
            let mut full = vec![fill; self.full.out_channels() * kept.full_width];
            for (row, values) in self.rows.iter().zip(small.chunks(kept.cols.len())) {
                for (col, &value) in kept.cols.iter().zip(values) {
                    full[row * kept.full_width + col] = value;
                }
            }
            full
        })
    }
}
