//! The generalised Gauss-Newton matrix Σ JᵀΛJ: whole over a subnetwork, or its diagonal over all.

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, Mat, MatRef, Par};

use super::jacobian::{Jacobian, Part, hessian_roots};
use crate::nn::Snapshot;
use crate::{Dataset, Device, Result, Spec};

/// Where a subnetwork's parameters lie in one layer.
struct Picks {
    /// The place of its first parameter in the subnetwork.
    first: usize,
    /// Each parameter's place in the layer.
    places: Vec<usize>,
    /// Its output and input, for a linear layer. A bias's input is past the last.
    ends: Vec<[usize; 2]>,
    widths: [usize; 2],
}

/// Some columns of a network's Jacobian.
pub(super) struct Columns {
    pub network: Jacobian,
    layers: Vec<Picks>,
    outputs: usize,
    /// The latest rows, transposed: a column for each direction of each example in turn.
    pub rows: Mat<f64>,
}

impl Columns {
    /// The indices rise, and lie in the model.
    pub(super) fn new(
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        indices: &[u32],
    ) -> Result<Self> {
        let mut start = 0;
        let picks = |spec: &Spec| {
            let (widths @ [outputs, inputs], end) = (spec.weights(), start + spec.flat_len());
            let [first, last] = [start, end]
                .map(|bound| indices.partition_point(|&index| (index as usize) < bound));
            let places: Vec<_> =
                indices[first..last].iter().map(|&index| index as usize - start).collect();
            let ends = |&at: &usize| {
                at.checked_sub(outputs * inputs)
                    .map_or([at / inputs, at % inputs], |output| [output, inputs])
            };
            start = end;
            Picks { first, ends: places.iter().map(ends).collect(), places, widths }
        };
        let layers = model.specs().iter().map(picks).collect();
        Ok(Self {
            network: Jacobian::new(device, model, data)?,
            layers,
            outputs: model.widths()[1],
            rows: Mat::zeros(indices.len(), 0),
        })
    }

    /// Fills `rows` with the gradients of these directions in the latest batch's outputs.
    pub(super) fn pull(&mut self, directions: &[Vec<f32>]) -> Result<()> {
        let (count, rows) = (directions.len(), &mut self.rows);
        rows.resize_with(
            rows.nrows(),
            directions.iter().map(Vec::len).sum::<usize>() / self.outputs,
            |_, _| 0.0,
        );
        let wanted: Vec<_> = self.layers.iter().map(|own| !own.places.is_empty()).collect();
        self.network.backward(directions, &wanted, |direction, layer, part| {
            let Picks { first, places, ends, widths: [outputs, inputs] } = &self.layers[layer];
            match part {
                Part::Linear { x, g } => {
                    for (example, (x, g)) in x.chunks(*inputs).zip(g.chunks(*outputs)).enumerate() {
                        for (own, &[output, input]) in rows
                            .col_as_slice_mut(example * count + direction)[*first..]
                            .iter_mut()
                            .zip(ends)
                        {
                            *own =
                                f64::from(g[output]) * x.get(input).map_or(1.0, |&x| f64::from(x));
                        }
                    }
                }
                Part::Convolution { example, gradient } => {
                    let row = &mut rows.col_as_slice_mut(example * count + direction)[*first..];
                    row.iter_mut().zip(places).for_each(|(own, &at)| *own = gradient[at].into());
                }
            }
        })
    }
}

/// The lower triangle of the matrix over a subnetwork.
pub(super) fn whole(
    device: &Device,
    model: &Snapshot,
    data: &Dataset,
    indices: &[u32],
) -> Result<Mat<f64>> {
    let (mut columns, mut sum) =
        (Columns::new(device, model, data, indices)?, Mat::zeros(indices.len(), indices.len()));
    for batch in columns.network.batches() {
        let outputs = columns.network.forward(batch)?;
        columns.pull(&hessian_roots(model, &outputs))?;
        let (rows, all) = (columns.rows.as_ref(), BlockStructure::Rectangular);
        triangular::matmul(
            &mut sum,
            BlockStructure::TriangularLower,
            Accum::Add,
            rows,
            all,
            rows.transpose(),
            all,
            1.0,
            Par::Seq,
        );
    }
    Ok(sum)
}

/// The diagonal over all parameters.
pub(super) fn diagonal(device: &Device, model: &Snapshot, data: &Dataset) -> Result<Vec<f64>> {
    let (mut network, specs) = (Jacobian::new(device, model, data)?, model.specs());
    let mut sums: Vec<_> = specs.iter().map(|spec| vec![0.0; spec.flat_len()]).collect();
    let square = |value: &f32| f64::from(*value).powi(2);
    for batch in network.batches() {
        let (rows, outputs) = (batch.len(), network.forward(batch)?);
        // A linear layer's squared gradients factor into x² and the sum of g² over the directions.
        let mut factors = vec![[Vec::new(), Vec::new()]; specs.len()];
        network.backward(
            &hessian_roots(model, &outputs),
            &vec![true; specs.len()],
            |direction, layer, part| match part {
                Part::Linear { x, g } if direction == 0 => {
                    factors[layer] = [x, g].map(|all| all.iter().map(square).collect())
                }
                Part::Linear { g, .. } => {
                    factors[layer][1].iter_mut().zip(g).for_each(|(sum, g)| *sum += square(g))
                }
                Part::Convolution { gradient, .. } => {
                    sums[layer].iter_mut().zip(gradient).for_each(|(sum, own)| *sum += square(own))
                }
            },
        )?;
        for (([x, g], sums), spec) in factors
            .iter()
            .zip(&mut sums)
            .zip(&specs)
            .filter(|((factors, _), _)| !factors[0].is_empty())
        {
            let [outputs, inputs] = spec.weights();
            let (weights, biases) = sums.split_at_mut(outputs * inputs);
            let [x_matrix, g_matrix] = [(x, inputs), (g, outputs)]
                .map(|(all, cols)| MatRef::from_row_major_slice(all, rows, cols));
            let weights = faer::MatMut::from_column_major_slice_mut(weights, inputs, outputs);
            matmul(weights, Accum::Add, x_matrix.transpose(), g_matrix, 1.0, Par::Seq);
            g.chunks(outputs)
                .for_each(|row| biases.iter_mut().zip(row).for_each(|(sum, own)| *sum += own));
        }
    }
    Ok(sums.concat())
}
