//! The generalised Gauss-Newton matrix Σ JᵀΛJ: whole over a subnetwork, or its diagonal over all.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::factored::{Factors, Link, Picks};
use super::jacobian::{Jacobian, Part};
use super::linearised::{Curvature, Linearised, hessian_roots};
use crate::nn::Snapshot;
use crate::{Dataset, Device, Result, Spec};

/// Some columns of a network's Jacobian.
pub(super) struct Columns {
    pub network: Jacobian,
    layers: Vec<Picks>,
    outputs: usize,
    /// The latest batch, with a gradient for each direction of each example in turn.
    pub batch: Linearised,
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
            let inputs = spec.depth();
            let picks_before = |place| indices.partition_point(|&index| (index as usize) < place);
            let first = picks_before(start);
            let in_layer = &indices[first..picks_before(start + spec.flat_len())];
            let places = Vec::from_iter(in_layer.iter().map(|&index| index as usize - start));
            let link = |&place: &usize| match place.checked_sub(spec.weight_count()) {
                Some(output) => Link { output, input: inputs },
                None => Link { output: place / inputs, input: place % inputs },
            };
            start += spec.flat_len();
            let links = places.iter().map(link).collect();
            Picks { first, places, links, inputs, outputs: spec.out_channels() }
        };
        let layers = model.specs().iter().map(picks).collect();
        Ok(Self {
            network: Jacobian::new(device, model, data)?,
            layers,
            outputs: model.outputs(),
            batch: Linearised { outputs: Vec::new(), gradients: Mat::zeros(indices.len(), 0) },
        })
    }

    fn wanted(&self) -> Vec<bool> {
        self.layers.iter().map(|picks| !picks.places.is_empty()).collect()
    }

    /// Room for the factored form, if there is one and it pays.
    fn factors(&self, model: &Snapshot) -> Option<Factors> {
        let mut units = Vec::new();
        for (picks, (spec, _)) in self.layers.iter().zip(&model.layers) {
            if spec.convolution().is_some() && !picks.links.is_empty() {
                return None;
            }
            let mut start = picks.first;
            for run in picks.links.chunk_by(|link, next| link.output == next.output) {
                units.push(start..start + run.len());
                start += run.len();
            }
        }
        let directions = roots_of(model, &[]).len();
        Factors::new(units, directions, self.network.batches().next()?.len())
    }

    /// As `pull`, in the factored form.
    fn pull_factors(&mut self, directions: &[Vec<f32>], factors: &mut Factors) -> Result<()> {
        self.network.backward(directions, &self.wanted(), |direction, layer, part| {
            if let Part::Linear { x, g } = part {
                factors.set(direction, &self.layers[layer], x, g);
            }
        })
    }

    /// Fills `batch` with the gradients of these directions in the latest batch's outputs.
    pub(super) fn pull(&mut self, directions: &[Vec<f32>]) -> Result<()> {
        let count = directions.len();
        let wanted = self.wanted();
        let rows = &mut self.batch.gradients;
        rows.resize_with(
            rows.nrows(),
            directions.iter().map(Vec::len).sum::<usize>() / self.outputs,
            |_, _| 0.0,
        );
        self.network.backward(directions, &wanted, |direction, layer, part| {
            let picks = &self.layers[layer];
            match part {
                Part::Linear { x, g } => {
                    let examples = x.chunks(picks.inputs).zip(g.chunks(picks.outputs));
                    for (example, (x, g)) in examples.enumerate() {
                        let row =
                            &mut rows.col_as_slice_mut(example * count + direction)[picks.first..];
                        for (entry, link) in row.iter_mut().zip(&picks.links) {
                            let input = x.get(link.input).map_or(1.0, |&x| f64::from(x));
                            *entry = f64::from(g[link.output]) * input;
                        }
                    }
                }
                Part::Convolution { example, gradient } => {
                    let row =
                        &mut rows.col_as_slice_mut(example * count + direction)[picks.first..];
                    for (entry, &place) in row.iter_mut().zip(&picks.places) {
                        *entry = gradient[place].into();
                    }
                }
            }
        })
    }
}

/// The matrix over a subnetwork.
pub(super) fn whole(
    device: &Device,
    model: &Snapshot,
    data: &Dataset,
    indices: &[u32],
    threads: usize,
) -> Result<Curvature> {
    let mut columns = Columns::new(device, model, data, indices)?;
    let mut curvature = Curvature::new(indices.len(), threads)?;
    let mut factors = columns.factors(model);
    for batch in columns.network.batches() {
        let roots = roots_of(model, &columns.network.forward(batch)?);
        if let Some(factors) = &mut factors {
            columns.pull_factors(&roots, factors)?;
            curvature.for_pieces(&factors.pieces(), |piece, columns| factors.add(piece, columns));
        } else {
            columns.pull(&roots)?;
            curvature.add_columns(columns.batch.gradients.as_ref());
        }
    }
    Ok(curvature)
}

fn roots_of(model: &Snapshot, outputs: &[f32]) -> Vec<Vec<f32>> {
    hessian_roots(&model.likelihood, model.outputs(), outputs)
}

/// A linear layer's squared gradients factor into these two, each with a row for each example.
#[derive(Clone, Default)]
struct SquaredFactors {
    x: Vec<f64>,
    /// Summed over the directions.
    g: Vec<f64>,
}

impl SquaredFactors {
    /// `sums` are the layer's weights' and then its biases'.
    fn add_to(&self, sums: &mut [f64], spec: &Spec, rows: usize) {
        let [outputs, inputs] = spec.weights();
        let (weights, biases) = sums.split_at_mut(outputs * inputs);
        let x = MatRef::from_row_major_slice(&self.x, rows, inputs);
        let g = MatRef::from_row_major_slice(&self.g, rows, outputs);
        let weights = MatMut::from_column_major_slice_mut(weights, inputs, outputs);
        matmul(weights, Accum::Add, x.transpose(), g, 1.0, Par::Seq);
        for row in self.g.chunks(outputs) {
            biases.iter_mut().zip(row).for_each(|(sum, square)| *sum += square);
        }
    }
}

fn squares(values: &[f32]) -> impl Iterator<Item = f64> {
    values.iter().map(|&value| f64::from(value).powi(2))
}

fn add_squares(sums: &mut [f64], values: &[f32]) {
    sums.iter_mut().zip(squares(values)).for_each(|(sum, square)| *sum += square);
}

/// The diagonal over all parameters.
pub(super) fn diagonal(device: &Device, model: &Snapshot, data: &Dataset) -> Result<Vec<f64>> {
    let mut network = Jacobian::new(device, model, data)?;
    let specs = model.specs();
    let every_layer = vec![true; specs.len()];
    let mut sums = Vec::from_iter(specs.iter().map(|spec| vec![0.0; spec.flat_len()]));
    for batch in network.batches() {
        let rows = batch.len();
        let directions = roots_of(model, &network.forward(batch)?);
        let mut factors = vec![SquaredFactors::default(); specs.len()];
        network.backward(&directions, &every_layer, |direction, layer, part| match part {
            Part::Linear { x, g } if direction == 0 => {
                factors[layer] = SquaredFactors { x: squares(x).collect(), g: squares(g).collect() }
            }
            Part::Linear { g, .. } => add_squares(&mut factors[layer].g, g),
            Part::Convolution { gradient, .. } => add_squares(&mut sums[layer], gradient),
        })?;
        for (layer, factors) in factors.iter().enumerate() {
            if !factors.x.is_empty() {
                factors.add_to(&mut sums[layer], &specs[layer], rows);
            }
        }
    }
    Ok(sums.concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Activation, Architecture, Method, Split};

    #[test]
    fn the_factored_sum_is_the_plain_one_on_any_number_of_threads() -> Result<()> {
        // No unit test opens the CPU, so their build leaves its kernels out, and is minutes shorter.
        let device = Device::reference();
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
                let columns = Columns::new(&device, &model, &data, &indices[skipped..]).unwrap();
                assert_eq!(columns.factors(&model).is_some(), skipped == 1);
                whole(&device, &model, &data, &indices[skipped..], threads).unwrap().sum
            });
            assert!(one == three);
            one
        });
        assert!(factored.nrows() > 400 && factored.norm_max() > 1.0);
        assert!((plain.get(1.., 1..) - &factored).norm_max() < 1e-12 * factored.norm_max());
        Ok(())
    }
}
