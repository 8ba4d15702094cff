//! Every kind of model, behind one way to load it and to predict with it.

use std::path::Path;

#[cfg(feature = "laplace")]
use super::Laplace;
use super::mixture::Mixture;
use super::{Draws, Prediction, monte_carlo};
use crate::error::require;
use crate::io::{ModelFile, PosteriorKind};
use crate::nn::{Columns, Likelihood, Preprocessing, Provenance, Snapshot};
use crate::sparse::{Compact, Pruned};
use crate::train::evaluation::outputs_on;
use crate::{Dataset, Device, Result, Sequential};

/// The most samples in a prediction.
pub const MAX_SAMPLES: u32 = 1 << 24;

/// How a Laplace posterior's Gaussian logits become probabilities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Link {
    /// Each logit is divided by sqrt(1 + pi * variance / 8)
    #[default]
    Probit,
    /// The probabilities of samples are averaged
    Sampling,
}

/// How to predict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PredictOptions {
    /// Samples of each model's noise; 100 by default. With 0 a network runs its pruned mean, at the
    /// device's precision. Samples are always computed in f32.
    pub samples: u32,
    /// Fixes the samples.
    pub seed: u64,
    /// For a Laplace posterior.
    pub link: Link,
}

impl Default for PredictOptions {
    fn default() -> Self {
        Self { samples: 100, seed: 0, link: Link::default() }
    }
}

/// Anything that a model file can hold.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Model {
    /// A network of any method. Its samples have fresh masks or weights; a linear layer's outputs
    /// come by the local reparameterisation trick, which is exact there.
    Network(Snapshot),
    /// It has no noise, and so no model variance.
    Pruned(Pruned),
    /// A Gaussian over a subnetwork.
    #[cfg(feature = "laplace")]
    Laplace(Laplace),
    /// Every draw is used, whatever the number of samples.
    Draws(Draws),
}

impl Model {
    /// Reads any model file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let mut file = ModelFile::read(path.as_ref())?;
        match file.metadata.posterior {
            None if file.metadata.pruned.is_some() => Pruned::from_file(file).map(Self::Pruned),
            None => file.take_model().map(Self::Network),
            Some(PosteriorKind::Draws { count }) => Draws::from_file(file, count).map(Self::Draws),
            #[cfg(feature = "laplace")]
            Some(PosteriorKind::Laplace { prior_precision, temperature }) => {
                Laplace::from_file(file, prior_precision, temperature.unwrap_or(1.0))
                    .map(Self::Laplace)
            }
            #[cfg(not(feature = "laplace"))]
            Some(_) => Err(file.problem("a Laplace posterior needs the crate's `laplace` feature")),
        }
    }

    /// The trainable network, or the point that a posterior was fitted around; or else the pruned one.
    pub fn network(&self) -> Result<&Snapshot, &Pruned> {
        match self {
            Self::Network(network) => Ok(network),
            Self::Pruned(pruned) => Err(pruned),
            #[cfg(feature = "laplace")]
            Self::Laplace(laplace) => Ok(laplace.point()),
            Self::Draws(draws) => Ok(draws.point()),
        }
    }

    /// What is done to raw examples.
    pub fn preprocessing(&self) -> Option<&Preprocessing> {
        self.network().map_or_else(Pruned::preprocessing, |network| network.preprocessing.as_ref())
    }

    /// Sets that, for a model from a framework that did not record it.
    pub fn set_preprocessing(&mut self, preprocessing: Preprocessing) -> Result<()> {
        preprocessing.check(self.inputs(), self.outputs())?;
        match self {
            Self::Network(network) => network.preprocessing = Some(preprocessing),
            Self::Pruned(pruned) => {
                *pruned =
                    pruned.clone().with_ends(Some(preprocessing), pruned.likelihood().clone())?;
            }
            #[cfg(feature = "laplace")]
            Self::Laplace(laplace) => laplace.point.preprocessing = Some(preprocessing),
            Self::Draws(draws) => draws.point.preprocessing = Some(preprocessing),
        }
        Ok(())
    }

    /// What it was trained on, if that is known.
    pub fn provenance(&self) -> Option<&Provenance> {
        self.network().map_or_else(Pruned::provenance, |network| network.provenance.as_ref())
    }

    /// Whether its prediction is the mean over samples of its noise, as for dropout and mean field.
    /// Sparse VD's is its pruned mean, which is what gets deployed.
    pub fn predicts_by_sampling(&self) -> bool {
        let Self::Network(network) = self else { return false };
        let mut meanings = network.layers.iter().map(|(spec, _)| spec.method.meaning());
        meanings.any(|meaning| meaning.is_noisy() && !meaning.prunes)
    }

    /// What the outputs mean.
    pub fn likelihood(&self) -> &Likelihood {
        self.network().map_or_else(Pruned::likelihood, |network| &network.likelihood)
    }

    /// The width of the input.
    pub fn inputs(&self) -> usize {
        self.network().map_or_else(Pruned::features, Snapshot::inputs)
    }

    /// The width of the output.
    pub fn outputs(&self) -> usize {
        self.network().map_or_else(Pruned::outputs, Snapshot::outputs)
    }

    /// The widths of the input and of the output.
    pub fn widths(&self) -> [usize; 2] {
        [self.inputs(), self.outputs()]
    }

    fn mixture(&self, data: &Dataset) -> Result<Mixture> {
        self.network().map_or(Ok(()), Snapshot::check)?;
        Mixture::for_data(data, self.outputs(), self.likelihood(), self.preprocessing())
    }

    /// Predicts for raw examples, whose targets may be [unknown](crate::data::Targets::Unknown).
    /// The memory does not grow with the number of samples.
    pub fn predict(
        &self,
        device: &Device,
        data: &Dataset,
        options: PredictOptions,
    ) -> Result<Prediction> {
        require!(
            options.samples <= MAX_SAMPLES,
            "a prediction can take at most {MAX_SAMPLES} samples"
        );
        let mut mixture = self.mixture(data)?;
        let examples = 0..data.examples();
        match self {
            Self::Network(network) if options.samples == 0 => mixture
                .add_rows(examples, &Sequential::from_snapshot(device, network)?.outputs_on(data)?),
            Self::Network(network) => {
                let samples = options.samples as usize;
                let add = |examples, outputs: &[f32]| mixture.add_rows(examples, outputs);
                monte_carlo::sample(device, network, data, samples, options.seed, add)?
            }
            Self::Pruned(pruned) => mixture
                .add_rows(examples, &outputs_on(&mut Compact::new(device, pruned.clone())?, data)?),
            #[cfg(feature = "laplace")]
            Self::Laplace(laplace) => return laplace.predict(device, data, options),
            Self::Draws(draws) => draws.sample(device, data, &mut mixture)?,
        }
        mixture.finish()
    }

    /// The prediction of an ensemble, in which each model has an equal say.
    pub fn predict_together(
        models: &[Self],
        device: &Device,
        data: &Dataset,
        options: PredictOptions,
    ) -> Result<Prediction> {
        let task = |model: &Self| {
            (
                model.widths(),
                model.likelihood().loss(),
                model.preprocessing().and_then(|ends| ends.columns.as_ref()).map(Columns::meaning),
            )
        };
        require!(!models.is_empty(), "an ensemble needs a model");
        for (number, model) in (1..).zip(models) {
            require!(
                task(model) == task(&models[0]),
                "model {number} of the ensemble differs from the first in its features, classes or likelihood"
            );
        }
        if let [only] = models {
            return only.predict(device, data, options);
        }
        let mut mixture = models[0].mixture(data)?;
        for (index, model) in (0..).zip(models) {
            let seed = crate::Purpose::Prediction.key(options.seed, index);
            mixture.add_prediction(&model.predict(
                device,
                data,
                PredictOptions { seed, ..options },
            )?);
        }
        mixture.finish()
    }
}
