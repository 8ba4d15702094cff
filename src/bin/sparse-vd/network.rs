//! From the flags that describe a network to the network.

use clap::error::ErrorKind;
use sparse_vd::data::Targets;
use sparse_vd::nn::{Preprocessing, Pruning, Snapshot};
use sparse_vd::{Activation, Dataset, Likelihood, Method, Spec};

use crate::Outcome;
use crate::args::{LikelihoodName, MethodName, Network};

pub fn misuse(message: &str) -> clap::Error {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{message}\n"))
}

impl Network {
    /// The method, with `base`'s name and settings wherever no flag gives them.
    fn method(&self, base: Method) -> Result<Method, clap::Error> {
        let fresh = self.method.map(|name| match name {
            MethodName::SparseVd => Method::SparseVd,
            MethodName::Dense => Method::Dense,
            MethodName::BinaryDropout => Method::BinaryDropout { rate: 0.5 },
            MethodName::GaussianDropout => Method::GaussianDropout { rate: 0.5 },
            MethodName::VariationalDropout => Method::VariationalDropout {
                noise: <_>::default(),
                alpha: <_>::default(),
                kl: <_>::default(),
            },
            MethodName::MeanField => Method::MeanField { prior_scale: 1.0 },
        });
        let (mut method, mut left) =
            (fresh.filter(|fresh| fresh.name() != base.name()).unwrap_or(base), self.clone());
        match &mut method {
            Method::SparseVd => (left.threshold, left.no_mask) = (None, false),
            Method::BinaryDropout { rate } | Method::GaussianDropout { rate } => {
                *rate = left.rate.take().unwrap_or(*rate)
            }
            Method::VariationalDropout { noise, alpha, kl } => {
                (*noise, *alpha, *kl) = (
                    left.noise.take().unwrap_or(*noise),
                    left.alpha.take().unwrap_or(*alpha),
                    left.kl.take().unwrap_or(*kl),
                );
            }
            Method::MeanField { prior_scale } => {
                *prior_scale = left.prior_scale.take().map_or(*prior_scale, |scale| scale as f32)
            }
            _ => {}
        }
        let unused = [
            ("threshold", left.threshold.is_some()),
            ("no-mask", left.no_mask),
            ("rate", left.rate.is_some()),
            ("noise", left.noise.is_some()),
            ("alpha", left.alpha.is_some()),
            ("kl", left.kl.is_some()),
            ("prior-scale", left.prior_scale.is_some()),
        ];
        let flag = unused.into_iter().find(|(_, given)| *given);
        flag.map_or(Ok(method), |(flag, _)| {
            Err(misuse(&format!("--{flag} does not apply to --method {}", method.name())))
        })
    }

    /// The layers that the flags ask for. What they leave open is as in `base`, or else the default.
    pub fn specs(
        &self,
        image: [usize; 3],
        outputs: usize,
        base: Option<&[Spec]>,
    ) -> Outcome<Vec<Spec>> {
        let last = base.and_then(<[_]>::last);
        let method = self.method(last.map(|spec| spec.method).unwrap_or_default())?;
        let pruning = last.map(|spec| spec.pruning).unwrap_or_default();
        let pruning = Pruning {
            threshold: self.threshold.unwrap_or(pruning.threshold),
            in_training: pruning.in_training && !self.no_mask,
        };
        let hidden =
            base.and_then(|base| base[..base.len() - 1].first()).map(|spec| spec.activation);
        let activation = self.activation.or(hidden).unwrap_or(Activation::Relu);
        let mut specs = match base.filter(|_| self.model.is_none()) {
            Some(base) => base.to_vec(),
            None => {
                self.model.clone().unwrap_or_default().specs(image, outputs, method, activation)?
            }
        };
        let count = specs.len();
        for (index, spec) in specs.iter_mut().enumerate() {
            (spec.method, spec.pruning) = (method.for_layer(index, spec), pruning);
            spec.activation =
                self.activation.filter(|_| index + 1 < count).unwrap_or(spec.activation);
        }
        Ok(specs)
    }

    /// The outputs that the data needs.
    pub fn outputs(&self, train: &Dataset, test: &Dataset) -> usize {
        let outputs = train.outputs().max(test.outputs());
        let labelled = matches!(train.targets(), Targets::Labels(_));
        if self.likelihood == Some(LikelihoodName::Bernoulli) && labelled && outputs == 2 {
            1
        } else {
            outputs
        }
    }

    /// The likelihood that the flags ask for, or else the model's.
    pub fn likelihood(&self, model: &Snapshot, outputs: usize) -> Result<Likelihood, clap::Error> {
        let likelihood = match (self.likelihood, &model.likelihood) {
            (Some(LikelihoodName::Categorical), _) => Likelihood::Categorical,
            (Some(LikelihoodName::Bernoulli), _) => Likelihood::Bernoulli,
            (Some(LikelihoodName::Gaussian), Likelihood::Categorical | Likelihood::Bernoulli) => {
                Likelihood::learned_noise(outputs)
            }
            (_, own) => own.clone(),
        };
        let Some(scale) = self.noise_scale else { return Ok(likelihood) };
        if !matches!(likelihood, Likelihood::Gaussian { .. }) {
            return Err(misuse("--noise-scale applies only to a Gaussian likelihood"));
        }
        let unit = model
            .preprocessing
            .as_ref()
            .and_then(|own| own.targets.as_ref())
            .map_or(1.0, |scaling| scaling.deviation);
        Ok(Likelihood::Gaussian {
            log_variance: vec![2.0 * (scale / unit).ln() as f32; outputs],
            learned: false,
        })
    }

    /// A fresh network for the data, or else one that starts from a trained model.
    pub fn build(
        &self,
        [train, test]: [&Dataset; 2],
        trained: Option<Snapshot>,
        seed: u64,
    ) -> Outcome<Snapshot> {
        if self.likelihood == Some(LikelihoodName::Categorical)
            && matches!(train.targets(), Targets::Values(_))
        {
            return Err(
                misuse("a categorical likelihood needs classes; give --task classify").into()
            );
        }
        let mut model = if let Some(trained) = trained {
            // The method is Sparse VD unless a flag says otherwise, whatever the model's was.
            let (flags, base) = (
                Self { method: self.method.or(Some(MethodName::SparseVd)), ..self.clone() },
                trained.specs(),
            );
            trained.restart(&flags.specs(
                train.image(),
                base[base.len() - 1].outputs(),
                Some(&base),
            )?)?
        } else {
            let targets = train
                .target_scaling()
                .filter(|_| self.likelihood != Some(LikelihoodName::Bernoulli));
            Snapshot {
                preprocessing: Some(Preprocessing { targets, ..train.preprocessing() }),
                likelihood: train.likelihood(),
                ..Snapshot::initial(
                    &self.specs(train.image(), self.outputs(train, test), None)?,
                    seed,
                )?
            }
        };
        model.likelihood =
            self.likelihood(&model, model.layers[model.layers.len() - 1].0.outputs())?;
        Ok(model)
    }
}
