//! Generated tables, and each method on a table as the command line runs it by default.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use sparse_vd::data::{Features, Targets};
use sparse_vd::nn::Snapshot;
use sparse_vd::tuning::{Open, Plan};
use sparse_vd::uncertainty::{
    Draws, HmcConfig, Laplace, LaplaceConfig, Metrics, Model, PredictOptions,
};
use sparse_vd::{
    Activation, Architecture, Dataset, Device, Method, Result, Sequential, TrainConfig,
};

const FEATURES: usize = 8;
const TEST_ROWS: usize = 1000;

pub struct Problem {
    pub train: Dataset,
    pub test: Dataset,
}

/// A table whose truth is linear, so that the linear model is hard to match.
#[derive(Clone, Copy, Debug)]
pub struct Generated {
    pub rows: usize,
    pub has_classes: bool,
    pub is_noisy: bool,
}

impl Generated {
    pub fn draw(self, seed: u64) -> Result<Problem> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut normals =
            |count| Vec::from_iter((0..count).map(|_| random.sample::<f32, _>(StandardNormal)));
        let weights = normals(FEATURES);
        let length = weights.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
        // Against a signal of deviation 1.
        let noise = if self.is_noisy { 1.0 } else { 0.1 };
        let mut table = |rows: usize| {
            let features = normals(rows * FEATURES);
            let signal = |row: &[f32]| {
                row.iter().zip(&weights).map(|(x, weight)| x * weight).sum::<f32>() / length
            };
            let values = features
                .chunks(FEATURES)
                .zip(normals(rows))
                .map(|(row, xi)| signal(row) + noise * xi);
            let targets = match self.has_classes {
                true => Targets::Labels(values.map(|value| u32::from(value > 0.0)).collect()),
                false => Targets::Values(values.collect()),
            };
            Dataset::new(Features::F32(features), [rows, FEATURES], targets)
        };
        Ok(Problem { train: table(self.rows)?, test: table(TEST_ROWS)? })
    }
}

pub fn methods() -> [Method; 6] {
    [
        Method::SparseVd,
        Method::Dense,
        Method::BinaryDropout { rate: 0.5 },
        Method::GaussianDropout { rate: 0.5 },
        Method::VariationalDropout {
            noise: <_>::default(),
            alpha: <_>::default(),
            kl: <_>::default(),
        },
        Method::MeanField { prior_scale: 1.0 },
    ]
}

impl Problem {
    /// `hidden` stands for `--model`.
    pub fn train(
        &self,
        device: &Device,
        method: Method,
        hidden: Option<&[usize]>,
    ) -> Result<Snapshot> {
        let architecture = hidden.map(Architecture::mlp).unwrap_or_default();
        let specs = architecture.specs(
            self.train.image(),
            self.train.outputs(),
            method,
            Activation::Relu,
        )?;
        let config = TrainConfig::default().for_examples(self.train.examples());
        let open = Open { network: hidden.is_none(), ..Open::ALL };
        Plan::choose(Sequential::initial(device, &specs, 0)?, &self.train, config, open)?
            .fit(&self.train)?
            .snapshot()
    }

    pub fn laplace(&self, device: &Device, model: &Snapshot) -> Result<Model> {
        Laplace::fit(device, model, &self.train, LaplaceConfig::default()).map(Model::Laplace)
    }

    /// On a dense network of 10 units.
    pub fn hmc(&self, device: &Device, config: HmcConfig) -> Result<Model> {
        let point = self.train(device, Method::Dense, Some(&[10]))?;
        Ok(Model::Draws(Draws::sample_hmc(device, &point, &self.train, config)?.0))
    }

    /// As `eval` scores it.
    pub fn score(&self, device: &Device, model: &Model) -> Result<Metrics> {
        let samples = if model.predicts_by_sampling() { 100 } else { 0 };
        model
            .predict(device, &self.test, PredictOptions { samples, ..PredictOptions::default() })?
            .metrics(0.95)
    }
}
