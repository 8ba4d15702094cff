//! Choosing the weights of a subnetwork.

use super::curvature;
use crate::error::require;
use crate::nn::{Likelihood, Snapshot};
use crate::optim::RateSchedule;
use crate::reference::formulas::log_alpha;
use crate::running::Running;
use crate::{Dataset, Device, Method, Result, Rule, Sequential, TrainConfig, Trainer};

/// SWAG's iterates, and the steps between them.
const SWAG: [u64; 2] = [40, 50];

/// Which weights get a posterior.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Selection {
    /// The largest variances under diagonal Laplace, among the weights that the data says at least
    /// as much about as a prior of precision 1 does
    #[default]
    Variance,
    /// The largest variances over 2,000 steps of SGD: diagonal SWAG
    Swag,
    /// The largest magnitudes
    Magnitude,
    /// The last layer, largest magnitudes first
    LastLayer,
    /// The weights that Sparse VD kept, lowest log alpha first
    Kept,
}

impl Selection {
    /// The places, in [`Snapshot::flat`], of the `size` best weights, or of all that qualify. They rise.
    pub fn choose(
        self,
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        size: usize,
        seed: u64,
    ) -> Result<Vec<u32>> {
        let point = model.point_estimate()?;
        let values = point.flat();
        require!(
            u32::try_from(values.len()).is_ok(),
            "a subnetwork's model can have at most 2^32 parameters"
        );
        let magnitudes = || values.iter().map(|value| f64::from(value.abs()));
        // A weight that does not qualify has NaN.
        let merits: Vec<f64> = match self {
            // A weight with no curvature has the largest variance of all, but adds none to any output.
            // So those below the prior's come last, the most curved first.
            Self::Variance => curvature::diagonal(device, &point, data)?
                .into_iter()
                .map(|own| if own >= 1.0 { own.recip() } else { -own.recip() })
                .collect(),
            Self::Swag => swag(device, point, data, seed)?,
            Self::Magnitude => magnitudes().collect(),
            Self::LastLayer => {
                let first = values.len() - model.layers[model.layers.len() - 1].0.flat_len();
                magnitudes()
                    .enumerate()
                    .map(|(at, own)| if at < first { f64::NAN } else { own })
                    .collect()
            }
            Self::Kept => {
                let merit = |(layer, at): (usize, usize)| {
                    let (spec, own) = &model.layers[layer];
                    let spread = own
                        .spread
                        .as_ref()
                        .and_then(|all| all.get(at))
                        .filter(|_| spec.method == Method::SparseVd);
                    let kept = spread
                        .zip(point.layers[layer].1.theta.get(at))
                        .filter(|(_, theta)| **theta != 0.0);
                    kept.map_or(f64::NAN, |(&spread, &theta)| {
                        -log_alpha(theta.into(), spread.into())
                    })
                };
                model
                    .specs()
                    .iter()
                    .enumerate()
                    .flat_map(|(layer, spec)| (0..spec.flat_len()).map(move |at| (layer, at)))
                    .map(merit)
                    .collect()
            }
        };
        let mut order: Vec<_> =
            (0..values.len() as u32).filter(|&at| !merits[at as usize].is_nan()).collect();
        require!(
            !order.is_empty(),
            "no weight qualifies: only a model of Sparse VD has kept weights"
        );
        if size < order.len() {
            order.select_nth_unstable_by(size, |&a, &b| {
                merits[b as usize].total_cmp(&merits[a as usize]).then(a.cmp(&b))
            });
            order.truncate(size);
            order.sort_unstable();
        }
        Ok(order)
    }
}

/// Each parameter's variance along a walk of SGD at a constant rate.
fn swag(device: &Device, mut model: Snapshot, data: &Dataset, seed: u64) -> Result<Vec<f64>> {
    // A small noise would multiply the step, and make the walk diverge.
    if let Likelihood::Gaussian { log_variance, learned } = &mut model.likelihood {
        log_variance.fill(0.0);
        *learned = false;
    }
    let ([iterates, gap], batch_size) = (SWAG, data.examples().div_ceil(4).min(100));
    let config = TrainConfig {
        epochs: (iterates * gap).div_ceil(data.examples().div_ceil(batch_size) as u64),
        batch_size,
        learning_rate: 0.003,
        schedule: RateSchedule::Constant,
        rule: Rule::Sgd { momentum: 0.9 },
        seed,
        ..TrainConfig::default()
    };
    let mut trainer = Trainer::new(Sequential::from_snapshot(device, &model)?, data, config)?;
    let mut walk = Running::default();
    for _ in 0..iterates {
        (0..gap).try_for_each(|_| trainer.step().map(drop))?;
        walk.add(&trainer.snapshot()?.flat());
    }
    trainer.report().map(|_| walk.variances().collect())
}
