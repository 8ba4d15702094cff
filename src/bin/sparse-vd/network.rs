//! From the flags that describe a network to the network.

use clap::{Args, ValueEnum};
use sparse_vd::data::Targets;
use sparse_vd::nn::{
    Approximation, Correlation, PoolKind, Preprocessing, Pruning, Sharing, Snapshot,
};
use sparse_vd::{Activation, Architecture, Dataset, Likelihood, Method, Spec, Threshold};

use crate::outcome::{Outcome, misuse};
use crate::splits::Parts;
use crate::values::{method, positive, rate, threshold};

fn with_default(help: &str, default: f32) -> String {
    format!("{help} [default: {default}]")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LikelihoodName {
    Categorical,
    Bernoulli,
    Gaussian,
}

#[derive(Clone, Debug, Default, Args)]
pub struct Network {
    /// lenet-300-100, lenet-5, mlp:W1,W2,... with the hidden widths, or cnn:C1,C2,...:W1,W2,... with
    /// the channels of pooled 3x3 convolutions before them [default: lenet-300-100]
    #[arg(long)]
    pub model: Option<Architecture>,
    /// What follows each hidden layer [default: relu]
    #[arg(long, ignore_case = true)]
    pub activation: Option<Activation>,
    /// What pools each convolution [default: max]
    #[arg(long, ignore_case = true)]
    pub pool: Option<PoolKind>,
    /// [default: sparse-vd]
    #[arg(long, ignore_case = true, value_parser = method())]
    pub method: Option<Method>,
    #[arg(long, value_parser = threshold, help = with_default(
        "sparse-vd: the log alpha from which a weight is pruned",
        Threshold::default().log_alpha(),
    ))]
    pub threshold: Option<Threshold>,
    /// sparse-vd: keep pruned weights in the mean while training
    #[arg(long)]
    pub no_mask: bool,
    #[arg(long, value_parser = rate, help = with_default(
        "binary-dropout, gaussian-dropout: the rate; inputs and images get at most 0.2",
        Method::DEFAULT_RATE,
    ))]
    pub rate: Option<f32>,
    /// variational-dropout: where the noise goes [default: independent]
    #[arg(long, ignore_case = true)]
    pub noise: Option<Correlation>,
    /// variational-dropout: what has an alpha of its own [default: unit]
    #[arg(long, ignore_case = true)]
    pub alpha: Option<Sharing>,
    /// variational-dropout: the formula for the KL [default: cubic]
    #[arg(long, ignore_case = true)]
    pub kl: Option<Approximation>,
    #[arg(long, value_parser = positive, help = with_default(
        "mean-field: the standard deviation of the prior",
        Method::DEFAULT_PRIOR_SCALE,
    ))]
    pub prior_scale: Option<f64>,
    /// [default: categorical for classes, gaussian for values]
    #[arg(long, ignore_case = true)]
    pub likelihood: Option<LikelihoodName>,
    /// gaussian: fix the noise's standard deviation, in the target's units [default: learned]
    #[arg(long, value_name = "DEVIATION", value_parser = positive)]
    pub noise_scale: Option<f64>,
}

impl Network {
    /// The method, with `base`'s name and settings wherever no flag gives them.
    fn method(&self, base: Method) -> Result<Method, clap::Error> {
        let mut method = self.method.filter(|named| named.name() != base.name()).unwrap_or(base);
        // Each flag that applies is taken out of this copy.
        let mut left = self.clone();
        if method.meaning().prunes {
            left.threshold = None;
            left.no_mask = false;
        }
        match &mut method {
            Method::BinaryDropout { rate } | Method::GaussianDropout { rate } => {
                *rate = left.rate.take().unwrap_or(*rate)
            }
            Method::VariationalDropout { noise, alpha, kl } => {
                *noise = left.noise.take().unwrap_or(*noise);
                *alpha = left.alpha.take().unwrap_or(*alpha);
                *kl = left.kl.take().unwrap_or(*kl);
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
        if self.pool.is_some() && specs.iter().all(|spec| spec.pool.is_none()) {
            return Err(misuse("--pool applies only to a --model with convolutions").into());
        }
        let pool_kind = self.pool.or(base.map(|base| base[0].pool_kind)).unwrap_or_default();
        let is_rebuilt = self.model.is_some() || self.pool.is_some();
        let count = specs.len();
        for (index, spec) in specs.iter_mut().enumerate() {
            spec.method = method.for_layer(index, spec);
            spec.pruning = pruning;
            if is_rebuilt && spec.pool.is_some() {
                spec.pool_kind = pool_kind;
            }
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
            (_, likelihood) => likelihood.clone(),
        };
        let Some(scale) = self.noise_scale else { return Ok(likelihood) };
        if !matches!(likelihood, Likelihood::Gaussian { .. }) {
            return Err(misuse("--noise-scale applies only to a Gaussian likelihood"));
        }
        let unit = model
            .preprocessing
            .as_ref()
            .and_then(|preprocessing| preprocessing.targets.as_ref())
            .map_or(1.0, |scaling| scaling.deviation);
        Ok(Likelihood::Gaussian {
            log_variance: vec![2.0 * (scale / unit).ln() as f32; outputs],
            learned: false,
        })
    }

    /// A fresh network for the data, or else one that starts from a trained model.
    pub fn build(
        &self,
        Parts { train, test }: &Parts,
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
            let flags = Self { method: self.method.or(Some(Method::default())), ..self.clone() };
            let base = trained.specs();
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
        model.likelihood = self.likelihood(&model, model.outputs())?;
        Ok(model)
    }
}
