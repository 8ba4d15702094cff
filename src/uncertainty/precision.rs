//! Choosing the precision of a Laplace posterior's prior.

use serde::Deserialize;

use super::calibration::{Calibration, targets_of};
use super::curvature;
use super::folds::Fold;
use super::laplace::linearise;
use super::linearised::{Curvature, Spectrum, Sweep};
use crate::nn::{Snapshot, Unseen};
use crate::{Dataset, Device, Error, Result, TrainConfig};

/// The precision of the subnetwork's prior, which is N(0, 1/precision) for each weight.
#[derive(Clone, Copy, Debug, Default)]
pub enum PriorPrecision<'a> {
    /// As `Validation`, on training rows that the model was not fitted to, if its
    /// [`Provenance`](crate::nn::Provenance) gives any. That may train it again on each fold.
    /// Otherwise the marginal likelihood's, raised until it hardly changes the training rows' NLL.
    #[default]
    Automatic,
    /// The one that maximises the marginal likelihood. It is too low for a network that has
    /// memorised its rows.
    MarginalLikelihood,
    /// The one of the lowest negative log-likelihood on this data. A classifier's temperature, or a
    /// regression's learned noise, is chosen with it.
    Validation(&'a Dataset),
    /// This one.
    Fixed(f64),
}

/// A subnetwork of a point estimate, with its curvature on some rows.
pub(super) struct Subnetwork {
    pub point: Snapshot,
    pub indices: Vec<u32>,
    pub curvature: Curvature,
}

impl Subnetwork {
    pub(super) fn new(
        device: &Device,
        point: Snapshot,
        indices: Vec<u32>,
        data: &Dataset,
    ) -> Result<Self> {
        let curvature = curvature::whole(device, &point, data, &indices, device.host_threads())?;
        Ok(Self { point, indices, curvature })
    }

    pub(super) fn most_likely_precision(&self) -> Result<f64> {
        let values = self.point.flat();
        let weights = Vec::from_iter(self.indices.iter().map(|&at| values[at as usize]));
        self.curvature.most_likely_precision(&weights)
    }

    /// The lowest precision from the most likely on that does these training rows no harm.
    pub(super) fn harmless_precision(&self, device: &Device, data: &Dataset) -> Result<f64> {
        let stride = data.examples().div_ceil(Sweep::CHECKED_ROWS);
        let rows = Vec::from_iter((0..data.examples() as u32).step_by(stride));
        let mut sweep = Sweep::new(&self.point.likelihood, self.point.outputs());
        sweep.add_data(device, self, &data.select(&rows)?)?;
        Ok(sweep.harmless(self.most_likely_precision()?))
    }
}

impl Sweep {
    pub(super) fn add_data(
        &mut self,
        device: &Device,
        subnetwork: &Subnetwork,
        data: &Dataset,
    ) -> Result<()> {
        let Subnetwork { point, indices, curvature } = subnetwork;
        let spectrum = Spectrum::of(curvature)?;
        let targets = targets_of(point, data)?;
        linearise(device, point, indices, data, |first, batch| {
            self.add_rows(&spectrum, batch, &targets[first..]);
            Ok(())
        })
    }

    /// Adds each fold's rows, under a model that is trained as `model` was, without them.
    pub(super) fn add_refits(
        &mut self,
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        choose: &dyn Fn(&Snapshot, &Dataset) -> Result<Vec<u32>>,
    ) -> Result<()> {
        let Some(Unseen::Refit { config, temperature }) = model.unseen_rows_of(data) else {
            return Ok(());
        };
        let config = TrainConfig::deserialize(config).map_err(|error| {
            Error::Invalid(format!("the model's training settings are corrupt: {error}"))
        })?;
        let start = model.untrained(config.seed)?;
        for fold in Fold::all(data)? {
            let mut refitted = fold.train(device, &start, &config)?;
            Calibration::Temperature(*temperature).apply(&mut refitted);
            refitted.likelihood = model.likelihood.clone();
            let indices = choose(&refitted, &fold.fitted)?;
            let subnetwork =
                Subnetwork::new(device, refitted.point_estimate()?, indices, &fold.fitted)?;
            self.add_data(device, &subnetwork, &fold.unseen)?;
        }
        Ok(())
    }
}
