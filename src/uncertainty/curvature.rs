//! The generalised Gauss-Newton matrix Σ JᵀΛJ: whole over a subnetwork, or its diagonal over all.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::factored::Factors;
use super::jacobian::{Jacobian, Part, hessian_roots};
use crate::nn::Snapshot;
use crate::{Dataset, Device, Error, Result, Spec};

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

    fn wanted(&self) -> Vec<bool> {
        self.layers.iter().map(|own| !own.places.is_empty()).collect()
    }

    /// Room for the factored form, if there is one and it pays.
    fn factors(&self, model: &Snapshot) -> Option<Factors> {
        let mut units = Vec::new();
        for (Picks { first, ends, .. }, (spec, _)) in self.layers.iter().zip(&model.layers) {
            if spec.convolution().is_some() && !ends.is_empty() {
                return None;
            }
            let mut start = *first;
            for run in ends.chunk_by(|a, b| a[0] == b[0]) {
                units.push(start..start + run.len());
                start += run.len();
            }
        }
        let directions = hessian_roots(model, &[]).len();
        Factors::new(units, directions, self.network.batches().next()?.len())
    }

    /// As `pull`, in the factored form.
    fn pull_factors(&mut self, directions: &[Vec<f32>], factors: &mut Factors) -> Result<()> {
        self.network.backward(directions, &self.wanted(), |direction, layer, part| {
            let Picks { first, ends, widths, .. } = &self.layers[layer];
            if let Part::Linear { x, g } = part {
                factors.set(direction, *first, ends, [g, x], *widths);
            }
        })
    }

    /// Fills `rows` with the gradients of these directions in the latest batch's outputs.
    pub(super) fn pull(&mut self, directions: &[Vec<f32>]) -> Result<()> {
        let (count, wanted, rows) = (directions.len(), self.wanted(), &mut self.rows);
        rows.resize_with(
            rows.nrows(),
            directions.iter().map(Vec::len).sum::<usize>() / self.outputs,
            |_, _| 0.0,
        );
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

/// The columns of the plain product that a thread takes at a time.
const PIECE: usize = 192;

/// Visits each piece's number and columns, in any order. The pieces follow one another.
fn for_pieces(
    pool: &ThreadPool,
    mut rest: MatMut<'_, f64>,
    pieces: &[Range<usize>],
    visit: impl Fn(usize, MatMut<'_, f64>) + Sync,
) {
    let mut parts = Vec::new();
    for piece in pieces {
        let own;
        (own, rest) = rest.split_at_col_mut(piece.len());
        parts.push(own);
    }
    let parts = parts.into_par_iter().with_max_len(1).enumerate();
    pool.install(|| parts.for_each(|(index, own)| visit(index, own)));
}

/// The lower triangle of the matrix over a subnetwork. No sum depends on the number of threads.
pub(super) fn whole(
    device: &Device,
    model: &Snapshot,
    data: &Dataset,
    indices: &[u32],
) -> Result<Mat<f64>> {
    let (mut columns, size) = (Columns::new(device, model, data, indices)?, indices.len());
    let pool = ThreadPoolBuilder::new().num_threads(device.host_threads()).build();
    let pool = pool.map_err(|error| Error::Invalid(format!("cannot start threads: {error}")))?;
    let (mut sum, mut factors) = (Mat::zeros(size, size), columns.factors(model));
    for batch in columns.network.batches() {
        let roots = hessian_roots(model, &columns.network.forward(batch)?);
        if let Some(factors) = &mut factors {
            columns.pull_factors(&roots, factors)?;
            for_pieces(&pool, sum.as_mut(), &factors.pieces(), |piece, own| {
                factors.add(piece, own)
            });
            continue;
        }
        columns.pull(&roots)?;
        let pieces =
            Vec::from_iter((0..size).step_by(PIECE).map(|start| start..size.min(start + PIECE)));
        let rows = columns.rows.as_ref();
        for_pieces(&pool, sum.as_mut(), &pieces, |piece, own| {
            let Range { start, end } = pieces[piece];
            let (square, below) = own.get_mut(start.., ..).split_at_row_mut(end - start);
            let (top, all) = (rows.get(start..end, ..), BlockStructure::Rectangular);
            triangular::matmul(
                square,
                BlockStructure::TriangularLower,
                Accum::Add,
                top,
                all,
                top.transpose(),
                all,
                1.0,
                Par::Seq,
            );
            matmul(below, Accum::Add, rows.get(end.., ..), top.transpose(), 1.0, Par::Seq);
        });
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
            let weights = MatMut::from_column_major_slice_mut(weights, inputs, outputs);
            matmul(weights, Accum::Add, x_matrix.transpose(), g_matrix, 1.0, Par::Seq);
            g.chunks(outputs)
                .for_each(|row| biases.iter_mut().zip(row).for_each(|(sum, own)| *sum += own));
        }
    }
    Ok(sums.concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Activation, Architecture, CpuOptions, Method, Split};

    #[test]
    fn the_factored_sum_is_the_plain_one_on_any_number_of_threads() -> Result<()> {
        let data = Dataset::digits(Split::Test)?;
        let specs = "cnn:2:20".parse::<Architecture>()?.specs(
            data.image(),
            10,
            Method::Dense,
            Activation::Relu,
        )?;
        let model =
            Snapshot { preprocessing: Some(data.preprocessing()), ..Snapshot::initial(&specs, 0)? };
        // The first lies in the convolution, which has no factored form.
        let indices = Vec::from_iter((19..model.flat().len() as u32).step_by(2));
        let [plain, factored] = [0, 1].map(|skipped| {
            let [one, three] = [1, 3].map(|threads| {
                let device =
                    Device::cpu_with(CpuOptions { threads: Some(threads), simd: None }).unwrap();
                let columns = Columns::new(&device, &model, &data, &indices[skipped..]).unwrap();
                assert_eq!(columns.factors(&model).is_some(), skipped == 1);
                whole(&device, &model, &data, &indices[skipped..]).unwrap()
            });
            assert!(one == three);
            one
        });
        assert!(factored.nrows() > 2 * PIECE && factored.norm_max() > 1.0);
        assert!((plain.get(1.., 1..) - &factored).norm_max() < 1e-12 * factored.norm_max());
        Ok(())
    }
}
