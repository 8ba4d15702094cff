//! Subnetwork linearised Laplace (Daxberger et al., 2021).

use std::path::Path;

use super::curvature::Columns;
use super::folds::Fold;
use super::linearised::{Gaussian, Linearised, Predictor, Sweep, axes, check_memory};
use super::precision::Subnetwork;
use super::{Calibration, Mixture, PredictOptions, Prediction, PriorPrecision, Selection};
use crate::error::require;
use crate::io::{ModelFile, PosteriorKind, Values};
use crate::nn::{Snapshot, Unseen};
use crate::{Dataset, Device, Result};

/// How to fit a [`Laplace`] posterior.
#[derive(Clone, Copy, Debug)]
pub struct LaplaceConfig<'a> {
    /// The most weights in the subnetwork; 1,000 by default.
    pub size: usize,
    /// Which weights.
    pub selection: Selection,
    /// Their prior.
    pub prior: PriorPrecision<'a>,
    /// Fixes SWAG's walk.
    pub seed: u64,
}

impl Default for LaplaceConfig<'_> {
    fn default() -> Self {
        Self { size: 1000, selection: <_>::default(), prior: <_>::default(), seed: 0 }
    }
}

/// A full Gaussian over some weights of a trained network, which is linearised in them. The network's
/// passes run on the device, and the f64 algebra on the host.
#[derive(Clone, Debug)]
pub struct Laplace {
    pub(super) point: Snapshot,
    indices: Vec<u32>,
    prior_precision: f64,
    unseen_rows: usize,
    gaussian: Gaussian,
}

fn check_indices(indices: &[u32], point: &Snapshot) -> Result<()> {
    let count: usize = point.layers.iter().map(|(spec, _)| spec.flat_len()).sum();
    require!(
        indices.is_sorted_by(|a, b| a < b)
            && indices.last().is_some_and(|&last| (last as usize) < count),
        "a subnetwork needs rising indices below {count}"
    );
    check_memory(indices.len())
}

/// Visits each batch, with the number of its first example.
pub(super) fn linearise(
    device: &Device,
    point: &Snapshot,
    indices: &[u32],
    data: &Dataset,
    mut visit: impl FnMut(usize, &mut Linearised) -> Result<()>,
) -> Result<()> {
    let mut columns = Columns::new(device, point, data, indices)?;
    columns.network.batches().try_for_each(|batch| {
        columns.batch.outputs = columns.network.forward(batch.clone())?;
        columns.pull(&axes(batch.len(), point.outputs(), |_| 1.0))?;
        visit(batch.start, &mut columns.batch)
    })
}

impl Laplace {
    /// Chooses a subnetwork of the model's [point estimate](Snapshot::point_estimate), and fits it to
    /// the training data. One too large for memory is refused before any work.
    pub fn fit(
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        config: LaplaceConfig<'_>,
    ) -> Result<Self> {
        require!(config.size > 0, "a subnetwork needs a weight");
        if matches!(config.selection, Selection::Variance | Selection::Swag) {
            check_memory(config.size.min(model.flat().len()))?;
        }
        let choose = |model: &Snapshot, data: &Dataset| {
            config.selection.choose(device, model, data, config.size, config.seed)
        };
        Self::fit_choosing(device, model, data, &choose, config.prior)
    }

    /// The same, for these rising places in [`Snapshot::flat`].
    pub fn fit_indices(
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        indices: &[u32],
        prior: PriorPrecision<'_>,
    ) -> Result<Self> {
        Self::fit_choosing(device, model, data, &|_, _| Ok(indices.into()), prior)
    }

    /// `choose` gives a model's subnetwork.
    fn fit_choosing(
        device: &Device,
        model: &Snapshot,
        data: &Dataset,
        choose: &dyn Fn(&Snapshot, &Dataset) -> Result<Vec<u32>>,
        prior: PriorPrecision<'_>,
    ) -> Result<Self> {
        let point = model.point_estimate()?;
        let aside = match (prior, model.unseen_rows_of(data)) {
            (PriorPrecision::Fixed(precision), _) => {
                Gaussian::check_prior(precision)?;
                None
            }
            (PriorPrecision::Validation(unseen), _) => {
                crate::train::encode(unseen, &point.likelihood, point.outputs(), None)?;
                None
            }
            (PriorPrecision::Automatic, Some(&Unseen::Aside(rows))) => {
                Some(Fold::aside(data, rows)?)
            }
            _ => None,
        };
        let (data, prior) = match &aside {
            Some(fold) => (&fold.fitted, PriorPrecision::Validation(&fold.unseen)),
            None => (data, prior),
        };
        let indices = choose(model, data)?;
        check_indices(&indices, &point)?;
        let mut subnetwork = Subnetwork::new(device, point, indices, data)?;

        let mut sweep = Sweep::new(&subnetwork.point.likelihood, subnetwork.point.outputs());
        match prior {
            PriorPrecision::Validation(unseen) => sweep.add_data(device, &subnetwork, unseen)?,
            PriorPrecision::Automatic => sweep.add_refits(device, model, data, choose)?,
            PriorPrecision::Fixed(_) | PriorPrecision::MarginalLikelihood => {}
        }
        let mut temperature = 1.0;
        let prior_precision = match prior {
            PriorPrecision::Fixed(precision) => precision,
            PriorPrecision::MarginalLikelihood => subnetwork.most_likely_precision()?,
            _ if sweep.rows() == 0 => subnetwork.harmless_precision(device, data)?,
            _ => {
                let (precision, calibration) = sweep.best(subnetwork.most_likely_precision()?);
                match calibration {
                    Calibration::Temperature(chosen) => temperature = chosen,
                    Calibration::Noise(_) => calibration.apply(&mut subnetwork.point),
                }
                precision
            }
        };

        let Subnetwork { mut point, indices, curvature } = subnetwork;
        if let Some(provenance) = &mut point.provenance {
            provenance.unseen = None;
        }
        let gaussian = Gaussian::new(&curvature, prior_precision, temperature)?;
        Ok(Self { point, indices, prior_precision, unseen_rows: sweep.rows(), gaussian })
    }

    /// The rows, unseen by the network, on which this fit chose its prior. A file does not keep it.
    pub fn unseen_rows(&self) -> usize {
        self.unseen_rows
    }

    /// What a classifier's logits are divided by, after their variance has been taken into account.
    pub fn temperature(&self) -> f64 {
        self.gaussian.temperature()
    }

    /// The network that it is centred on.
    pub fn point(&self) -> &Snapshot {
        &self.point
    }

    /// The subnetwork's places in [`Snapshot::flat`].
    pub fn indices(&self) -> &[u32] {
        &self.indices
    }

    /// The prior's precision.
    pub fn prior_precision(&self) -> f64 {
        self.prior_precision
    }

    /// The posterior's precision, row by row.
    pub fn precision(&self) -> Vec<f64> {
        self.gaussian.precision()
    }

    pub(super) fn predict(
        &self,
        device: &Device,
        data: &Dataset,
        options: PredictOptions,
    ) -> Result<Prediction> {
        let point = &self.point;
        let preprocessing = point.preprocessing.as_ref();
        let mixture = Mixture::for_data(data, point.outputs(), &point.likelihood, preprocessing)?;
        let mut predictor = Predictor::new(&self.gaussian, mixture, options);
        linearise(device, point, &self.indices, data, |first, batch| predictor.add(first, batch))?;
        predictor.finish()
    }

    /// Saves it atomically, for [`Model::load`](super::Model::load).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut file = ModelFile::of(self.point.clone(), path.as_ref())?;
        file.metadata.posterior = Some(PosteriorKind::Laplace {
            prior_precision: self.prior_precision,
            temperature: Some(self.temperature()),
        });
        file.insert_indices("posterior.indices".into(), &self.indices);
        let lower = self.gaussian.packed_factor();
        file.tensors.insert("posterior.factor".into(), (vec![lower.len()], Values::F64(lower)));
        file.write()
    }

    pub(super) fn from_file(
        mut file: ModelFile,
        prior_precision: f64,
        temperature: f64,
    ) -> Result<Self> {
        let point = file.take_model()?.point_estimate()?;
        let indices = file.take_indices("posterior.indices")?;
        check_indices(&indices, &point).map_err(|error| file.problem(error))?;
        let lower = match file.tensors.remove("posterior.factor") {
            Some((_, Values::F64(lower))) => lower,
            _ => Vec::new(),
        };
        let gaussian = Gaussian::from_packed_factor(indices.len(), &lower, temperature)
            .map_err(|error| file.problem(error))?;
        Ok(Self { point, indices, prior_precision, unseen_rows: 0, gaussian })
    }
}
