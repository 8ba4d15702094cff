//! Choosing the weights of a subnetwork.

use super::curvature;
use super::linearised::merit::{self, Swag};
use crate::nn::{Likelihood, Parameters, Snapshot, Spec};
use crate::optim::RateSchedule;
use crate::{Dataset, Device, Result, Rule, Sequential, TrainConfig, Trainer};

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
        let magnitudes = || values.iter().map(|value| f64::from(value.abs()));
        // A weight that does not qualify has NaN.
        let merits: Vec<f64> = match self {
            Self::Variance => {
                let diagonal = curvature::diagonal(device, &point, data)?;
                diagonal.into_iter().map(merit::of_curvature).collect()
            }
            Self::Swag => swag(device, point, data, seed)?,
            Self::Magnitude => magnitudes().collect(),
            Self::LastLayer => {
                let first = values.len() - model.specs().last().map_or(0, Spec::flat_len);
                magnitudes()
                    .enumerate()
                    .map(|(at, magnitude)| if at < first { f64::NAN } else { magnitude })
                    .collect()
            }
            Self::Kept => {
                model.layers.iter().flat_map(|(spec, layer)| certainties(spec, layer)).collect()
            }
        };
        merit::best(&merits, size)
    }
}

/// The negative log α of each weight that pruning keeps, and NaN for every other parameter.
fn certainties(spec: &Spec, parameters: &Parameters) -> Vec<f64> {
    let mut merits = vec![f64::NAN; spec.flat_len()];
    if let Some(log_sigma2) = parameters.spread.as_ref().filter(|_| spec.method.meaning().prunes) {
        for (place, theta) in parameters.masked(spec).into_iter().enumerate() {
            merits[place] = merit::of_survivor(theta, log_sigma2[place]);
        }
    }
    merits
}

/// Each parameter's variance along a walk of SGD at a constant rate.
fn swag(device: &Device, mut model: Snapshot, data: &Dataset, seed: u64) -> Result<Vec<f64>> {
    // A small noise would multiply the step, and make the walk diverge.
    if let Likelihood::Gaussian { log_variance, learned } = &mut model.likelihood {
        log_variance.fill(0.0);
        *learned = false;
    }
    let batch_size = data.examples().div_ceil(4).min(100);
    let steps_per_epoch = data.examples().div_ceil(batch_size) as u64;
    let config = TrainConfig {
        epochs: (Swag::ITERATES * Swag::STEPS_BETWEEN).div_ceil(steps_per_epoch),
        batch_size,
        learning_rate: Swag::RATE,
        schedule: RateSchedule::Constant,
        rule: Rule::Sgd { momentum: Swag::MOMENTUM },
        seed,
        ..TrainConfig::default()
    };
    let mut trainer = Trainer::new(Sequential::from_snapshot(device, &model)?, data, config)?;
    let mut walk = Swag::default();
    for _ in 0..Swag::ITERATES {
        for _ in 0..Swag::STEPS_BETWEEN {
            trainer.step()?;
        }
        walk.add(&trainer.snapshot()?.flat());
    }
    trainer.report().map(|_| walk.merits())
}
