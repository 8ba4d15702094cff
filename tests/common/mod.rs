//! What several test programs share.
#![allow(dead_code, reason = "each test program uses a part")]

use std::path::Path;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use sparse_vd::data::{Features, Targets};
use sparse_vd::nn::{Approximation, Correlation, Parameters, PoolKind, Sharing, Snapshot};
use sparse_vd::optim::WarmUp;
use sparse_vd::sparse::Pruned;
use sparse_vd::uncertainty::{Model, PredictOptions};
use sparse_vd::{
    Activation, Architecture, CpuOptions, Dataset, Device, Estimator, Method, Precision,
    Sequential, Split, TrainConfig, Trainer,
};

pub fn cpu(threads: usize) -> Device {
    Device::cpu_with(CpuOptions { threads: Some(threads), simd: None }).unwrap()
}

pub fn digits() -> (Dataset, Dataset) {
    (Dataset::digits(Split::Train).unwrap(), Dataset::digits(Split::Test).unwrap())
}

pub fn epochs(epochs: u64) -> TrainConfig {
    TrainConfig { epochs, ..TrainConfig::default() }
}

pub fn trainer<'a>(
    device: &Device,
    hidden: &[usize],
    data: &'a Dataset,
    config: TrainConfig,
) -> Trainer<'a> {
    let widths = [&[data.inputs()], hidden, &[data.outputs()]].concat();
    Trainer::new(Sequential::mlp(device, &widths, config.seed).unwrap(), data, config).unwrap()
}

/// Every method, with every form of variational dropout and each of its KLs.
pub fn methods() -> Vec<Method> {
    let learned = [
        (Correlation::Independent, Sharing::Layer, Approximation::Cubic),
        (Correlation::Independent, Sharing::Unit, Approximation::Bound),
        (Correlation::Independent, Sharing::Weight, Approximation::Molchanov),
        (Correlation::Correlated, Sharing::Layer, Approximation::Bound),
        (Correlation::Correlated, Sharing::Unit, Approximation::Cubic),
    ];
    let others = [
        Method::SparseVd,
        Method::Dense,
        Method::BinaryDropout { rate: 0.25 },
        Method::GaussianDropout { rate: 0.2 },
        Method::MeanField { prior_scale: 0.7 },
    ];
    others
        .into_iter()
        .chain(learned.map(|(noise, alpha, kl)| Method::VariationalDropout { noise, alpha, kl }))
        .collect()
}

/// A fresh network for the data, by name.
pub fn network(device: &Device, name: &str, method: Method, data: &Dataset) -> Sequential {
    let specs = name.parse::<Architecture>().unwrap().specs(
        data.image(),
        data.outputs(),
        method,
        Activation::Relu,
    );
    Sequential::initial(device, &specs.unwrap(), 0).unwrap()
}

pub fn parameters(model: &Sequential) -> Vec<Parameters> {
    model.layers().iter().map(|layer| layer.parameters().unwrap()).collect()
}

/// Trains small networks on both devices with each estimator and each method, and compares each
/// epoch's loss and KL.
pub fn assert_follows_the_cpu(device: &Device) {
    let data = digits().0.hold_out(0.15, 0).unwrap().1;
    Estimator::ALL.into_iter().for_each(|estimator| {
        assert_same_curve(device, &data, ("mlp:40,24", Method::SparseVd, estimator), 12)
    });
    // The methods treat the other precisions as they do these two.
    if matches!(device.precision(), Precision::Tf32 | Precision::F16) {
        return;
    }
    let few = data.hold_out(0.04, 0).unwrap().1;
    for (method, estimator) in methods().into_iter().zip(Estimator::ALL.into_iter().cycle()) {
        assert_same_curve(device, &few, ("cnn:3,4:12", method, estimator), 3);
    }
}

fn assert_same_curve(
    device: &Device,
    data: &Dataset,
    (name, method, estimator): (&str, Method, Estimator),
    count: u64,
) {
    let config = TrainConfig {
        estimator,
        batch_size: 64,
        learning_rate: 0.01,
        kl_weight: 0.002,
        warm_up: WarmUp::NONE,
        ..epochs(count)
    };
    let curve = |device: &Device| {
        let mut trainer =
            Trainer::new(network(device, name, method, data), data, config.clone()).unwrap();
        let reports = (0..trainer.total_steps()).filter_map(|_| trainer.step().unwrap());
        reports.map(|report| [report.scores.nll, report.summary.kl()]).collect::<Vec<_>>()
    };
    let (got, want) = (curve(device), curve(&cpu(1)));
    assert!(count < 12 || want[11][0] < 0.5 * want[0][0], "the network does not learn: {want:?}");
    let tolerance = if device.precision() == Precision::F32 { 1e-3 } else { 3e-2 };
    for (a, b) in got.as_flattened().iter().zip(want.as_flattened()) {
        assert!(
            (a - b).abs() <= tolerance * b,
            "{method:?}, {estimator} on {device:?} gives {got:?}, not {want:?}"
        );
    }
}

/// A network for the digits with biases, and with these shares of its layers' weights pruned.
pub fn thinned(name: &str, sparsities: &[f64]) -> Snapshot {
    let (data, mut random) = (digits().1, Xoshiro256PlusPlus::seed_from_u64(0));
    let mut model = network(&cpu(1), name, Method::SparseVd, &data).snapshot().unwrap();
    for ((_, own), &sparsity) in model.layers.iter_mut().zip(sparsities) {
        own.spread
            .iter_mut()
            .flatten()
            .for_each(|spread| *spread = if random.random_bool(sparsity) { 9.0 } else { -50.0 });
        own.bias.iter_mut().flatten().for_each(|bias| *bias = random.random_range(-0.2..0.4));
    }
    Snapshot { preprocessing: Some(data.preprocessing()), ..model }
}

/// The activations and poolings that cannot be fused into the products.
pub const TAILS: [(Activation, PoolKind); 4] = [
    (Activation::Gelu, PoolKind::Average),
    (Activation::Gelu, PoolKind::Max),
    (Activation::Relu, PoolKind::Average),
    (Activation::Tanh, PoolKind::Average),
];

/// Gives each hidden layer this activation and this kind of pooling.
pub fn with_tail(mut model: Snapshot, (activation, pool_kind): (Activation, PoolKind)) -> Snapshot {
    for (spec, _) in model.layers.iter_mut().rev().skip(1) {
        spec.activation = activation;
        spec.pool_kind = spec.pool.map_or(PoolKind::Max, |_| pool_kind);
    }
    model
}

pub fn assert_pruning_keeps_the_outputs(device: &Device) {
    let all = digits().1;
    let fused = (Activation::Relu, PoolKind::Max);
    let plain = [("mlp:120,90", 37, fused), ("mlp:120,90", 1, fused), ("cnn:6,8:20", 9, fused)];
    for (name, examples, tail) in plain.into_iter().chain(TAILS.map(|tail| ("cnn:3,4:9", 2, tail)))
    {
        let data = all.select(&Vec::from_iter(0..examples)).unwrap();
        for sparsities in [
            [0.0; 4],
            [0.8; 4],
            [0.97, 0.9, 0.5, 0.5],
            [0.9, 0.0, 0.9, 0.0],
            [0.5, 1.0, 0.5, 0.5],
            [1.0; 4],
        ] {
            let model = with_tail(thinned(name, &sparsities), tail);
            let predict = |model: Model, device| {
                model
                    .predict(device, &data, PredictOptions { samples: 0, ..<_>::default() })
                    .unwrap()
                    .mean
            };
            let reference = Device::reference();
            let (got, want) = (
                predict(Model::Pruned(Pruned::new(&model).unwrap()), device),
                predict(Model::Network(model), &reference),
            );
            assert!(
                got.iter().zip(&want).all(|(a, b)| (a / b - 1.0).abs() < 1e-5),
                "{name} at {sparsities:?} on {device:?}"
            );
        }
    }
}

/// A model file of each kind, in each format that has been released.
pub fn fixtures() -> Vec<std::path::PathBuf> {
    let all = Path::new("tests/fixtures").read_dir().unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|own| own == "safetensors")).collect()
}

pub fn idx(dimensions: &[usize], bytes: &[u8]) -> Vec<u8> {
    let sizes = dimensions.iter().flat_map(|&size| (size as u32).to_be_bytes());
    [0, 0, 8, dimensions.len() as u8]
        .into_iter()
        .chain(sizes)
        .chain(bytes.iter().copied())
        .collect()
}

/// Writes the digits as plain IDX files with MNIST's names.
pub fn write_digits(folder: &Path) {
    for (prefix, data) in ["train", "t10k"].into_iter().zip(<[_; 2]>::from(digits())) {
        let (Features::U8(pixels), Targets::Labels(labels)) = (data.features(), data.targets())
        else {
            unreachable!()
        };
        let labels: Vec<_> = labels.iter().map(|&label| label as u8).collect();
        std::fs::write(
            folder.join(format!("{prefix}-images-idx3-ubyte")),
            idx(&[labels.len(), 8, 8], pixels),
        )
        .unwrap();
        std::fs::write(
            folder.join(format!("{prefix}-labels-idx1-ubyte")),
            idx(&[labels.len()], &labels),
        )
        .unwrap();
    }
}

#[track_caller]
pub fn assert_error<T>(result: sparse_vd::Result<T>, words: &str) {
    let message = result.err().unwrap_or_else(|| panic!("no error with `{words}`")).to_string();
    assert!(message.contains(words), "`{message}` lacks `{words}`");
}
