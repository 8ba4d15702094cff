//! The command line's arguments.

use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use sparse_vd::nn::{Approximation, Correlation, Sharing};
use sparse_vd::optim::RateSchedule;
use sparse_vd::{Activation, Architecture, Estimator, GpuPath, Precision, Threshold};

use crate::splits::Splits;
use crate::values::{fraction, kl_weight, not_negative, positive, rate, threshold};
use crate::{posterior, predict, prune};

/// Sparse Variational Dropout on CUDA tensor cores and SIMD CPUs
#[derive(Debug, Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Train a network, and print its error, sparsity and compression
    #[command(allow_negative_numbers = true)]
    Train(Box<Train>),
    /// Score a saved model
    #[command(allow_negative_numbers = true)]
    Eval(predict::Eval),
    /// Write a model without its pruned weights and dead units
    #[command(allow_negative_numbers = true)]
    Prune(prune::Prune),
    /// Write predictions with their uncertainty, as CSV
    #[command(allow_negative_numbers = true)]
    Predict(predict::Predict),
    /// Fit a Gaussian posterior over some of a trained model's weights
    #[command(allow_negative_numbers = true)]
    Laplace(posterior::FitLaplace),
    /// Sample all weights of a small model by Hamiltonian Monte Carlo
    #[command(allow_negative_numbers = true)]
    Hmc(posterior::Hmc),
    /// Measure LRT against weight-noise sampling on this machine
    #[command(allow_negative_numbers = true)]
    Bench(Bench),
    /// Run every op on a device against the reference
    Check {
        /// Leave out the large cases, as under a sanitizer
        #[arg(long)]
        quick: bool,
    },
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    pub device: DeviceChoice,
    /// The precision of the matrix products [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long, global = true, ignore_case = true)]
    pub precision: Option<Precision>,
    /// CPU threads; they never change a result [default: all cores]
    #[arg(long, global = true, value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Which kernels may run a GPU's matrix products [default: SPARSE_VD_GPU_PATH, or portable]
    #[arg(long, global = true, value_name = "PATH", ignore_case = true)]
    pub gpu_path: Option<GpuPath>,
    /// Cut the depth of a GPU's products into this many parts [default: by shape]
    #[arg(long, global = true, value_name = "PARTS")]
    pub split_k: Option<NonZero<usize>>,
    /// Launch a GPU's kernels one by one, not as a CUDA graph per step
    #[arg(long, global = true)]
    pub no_graphs: bool,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Train {
    #[command(flatten)]
    pub splits: Splits,
    #[command(flatten)]
    pub network: Network,
    /// Start from this trained model's weights, architecture and preprocessing
    #[arg(long, value_name = "FILE", conflicts_with = "resume")]
    pub init: Option<PathBuf>,
    /// How the noise is sampled [default: lrt]
    #[arg(long, ignore_case = true)]
    pub estimator: Option<Estimator>,
    /// Passes over the data; the schedules stretch to fit [default: 200; for a table, within
    /// 6,000 to 120,000 steps]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    pub epochs: Option<u64>,
    /// Examples per step [default: 100]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub batch_size: Option<u32>,
    /// Adam's learning rate at the first step [default: 0.002; for a long run of lenet-5, 0.0005]
    #[arg(long, value_parser = positive)]
    pub lr: Option<f64>,
    /// How the learning rate changes [default: linear]
    #[arg(long)]
    pub schedule: Option<RateSchedule>,
    /// The KL's weight after its warm-up; more prunes harder [default: 1]
    #[arg(long, value_parser = kl_weight)]
    pub kl_weight: Option<f64>,
    /// The share of the run over which the KL's weight rises; less prunes harder [default: 0.4;
    /// for a long run of lenet-5, 0.075]
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    pub warm_up: Option<f64>,
    /// For the methods whose weights have no prior [default: 0]
    #[arg(long, value_parser = kl_weight)]
    pub weight_decay: Option<f64>,
    /// Take the defaults as they stand, and do not calibrate the model. Otherwise a table's network,
    /// epochs, rate and prior, where no flag sets them, are chosen on rows that trial runs leave out
    #[arg(long)]
    pub no_tune: bool,
    /// Keep dead units in the run, so that every step costs the same
    #[arg(long)]
    pub no_compact: bool,
    /// Fixes the initial weights, the noise and the order of the examples [default: 0]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Save the model here once the run succeeds, and checkpoints in FILE.checkpoint until then
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Continue a stopped run, given its checkpoint or its --out file
    #[arg(long, value_name = "FILE")]
    pub resume: Option<PathBuf>,
    /// The least time between checkpoints, which are made at the ends of epochs
    #[arg(long, value_name = "SECONDS", default_value_t = 2.0, value_parser = not_negative)]
    pub checkpoint_every: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum MethodName {
    SparseVd,
    Dense,
    BinaryDropout,
    GaussianDropout,
    VariationalDropout,
    MeanField,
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
    /// [default: sparse-vd]
    #[arg(long, ignore_case = true)]
    pub method: Option<MethodName>,
    /// sparse-vd: the log alpha from which a weight is pruned [default: 3]
    #[arg(long, value_parser = threshold)]
    pub threshold: Option<Threshold>,
    /// sparse-vd: keep pruned weights in the mean while training
    #[arg(long)]
    pub no_mask: bool,
    /// binary-dropout, gaussian-dropout: the rate; inputs and images get at most 0.2 [default: 0.5]
    #[arg(long, value_parser = rate)]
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
    /// mean-field: the standard deviation of the prior [default: 1]
    #[arg(long, value_parser = positive)]
    pub prior_scale: Option<f64>,
    /// [default: categorical for classes, gaussian for values]
    #[arg(long, ignore_case = true)]
    pub likelihood: Option<LikelihoodName>,
    /// gaussian: fix the noise's standard deviation, in the target's units [default: learned]
    #[arg(long, value_name = "DEVIATION", value_parser = positive)]
    pub noise_scale: Option<f64>,
}

#[derive(Debug, Args)]
pub struct Bench {
    /// The widths of the square layers to time [default: 256,1024; on a GPU 1024,4096]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    pub widths: Option<Vec<u32>>,
    /// The batch sizes to time them at [default: 8,64,256; on a GPU 64,256,4096]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    pub batch_sizes: Option<Vec<u32>>,
    /// A folder of IDX files to train on [default: the embedded 8x8 digits]
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// The network to train
    #[arg(long, default_value = "lenet-300-100")]
    pub model: Architecture,
    /// How long to train it [default: enough for 3,000 steps]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    pub epochs: Option<u64>,
    /// The batch size of training, and of the gradient variances
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..))]
    pub batch_size: u32,
    /// The batches that go into each gradient variance
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(2..))]
    pub samples: u32,
    /// The races, each with a seed of its own
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=1000))]
    pub seeds: u32,
    /// Race to this test NLL [default: to the lowest training objective that every estimator reaches]
    #[arg(long, value_parser = positive)]
    pub target_nll: Option<f64>,
    /// The first race's, which fixes the initial weights, the noise and the order of the examples
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Write NAME.json and NAME.svg
    #[arg(long, value_name = "NAME", default_value = "sparse-vd-bench")]
    pub out: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => {
                let ordinal = other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                ordinal.map(Self::Cuda).ok_or("expected auto, cpu, cuda or cuda:N")
            }
        }
    }
}
