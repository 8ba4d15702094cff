//! `sparse-vd bench`: LRT against weight-noise sampling on this machine.

mod plot;
mod results;
mod standings;
mod tables;

use std::path::PathBuf;

use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressFinish};
use sparse_vd::bench::{Race, check_timeable, step_costs};
use sparse_vd::io::{check_writable, replace};
use sparse_vd::{Activation, Architecture, Method, TrainConfig};

use crate::common::Common;
use crate::outcome::Outcome;
use crate::output::{note, print};
use crate::run_files::beside;
use crate::source::Source;
use crate::splits::{Parts, Splits};
use crate::values::positive;
use results::{Results, Shape};
use standings::{Goal, Standing};

/// By default the learning curves run for about this many steps, well past the KL's warm-up.
const DEFAULT_STEPS: usize = 3000;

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

pub fn run(args: &Bench, common: &Common) -> Outcome {
    if args.out.is_dir() {
        return Err(
            format!("{} is a folder; give --out a name inside it", args.out.display()).into()
        );
    }
    let [json_file, svg_file] = ["json", "svg"].map(|extension| beside(&args.out, extension));
    check_writable(&json_file).and_then(|()| check_writable(&svg_file))?;
    let source = Source { data: args.data.clone(), ..Source::default() };
    let Parts { train, test } = Splits { source, ..Splits::default() }.load(None)?;
    let device = common.device_at_precision(None)?;
    check_timeable(&device)?;

    let (widths, batch_sizes) = if device.name() == "cpu" {
        ([256, 1024], [8, 64, 256])
    } else {
        ([1024, 4096], [64, 256, 4096])
    };
    let mut steps = Vec::new();
    for &width in args.widths.as_deref().unwrap_or(&widths) {
        for &batch_size in args.batch_sizes.as_deref().unwrap_or(&batch_sizes) {
            note!("timing a {width}x{width} layer at batch {batch_size}");
            steps.push(Shape {
                width,
                batch_size,
                costs: step_costs(&device, &[width as usize; 2], batch_size as usize)?,
            });
        }
    }

    let batch_size = args.batch_size as usize;
    let epochs =
        args.epochs.unwrap_or(DEFAULT_STEPS.div_ceil(train.examples().div_ceil(batch_size)) as u64);
    let mut config = TrainConfig { epochs, batch_size, seed: args.seed, ..TrainConfig::default() };
    // The warm-up is as short as its floors allow, so most of the run has the KL at full weight.
    config.warm_up.hold.fraction = 0.0;
    config.warm_up.ramp.fraction = 0.0;
    let specs = args.model.specs(
        train.image(),
        train.outputs().max(test.outputs()),
        Method::SparseVd,
        Activation::Relu,
    )?;
    let widths = [specs[0].inputs()]
        .into_iter()
        .chain(specs.iter().map(|spec| spec.out_channels()))
        .collect();
    let mut races = Vec::new();
    for index in 0..args.seeds {
        let seed = args.seed.wrapping_add(index.into());
        note!("training for {epochs} epochs with each estimator, from seed {seed}");
        let bar = ProgressBar::new(100).with_finish(ProgressFinish::AndClear);
        let progress = move |done| bar.set_position((100.0 * done) as u64);
        let samples = if index == 0 { args.samples } else { 0 };
        let seeded = TrainConfig { seed, ..config.clone() };
        races.push(Race::run(&device, &specs, [&train, &test], &seeded, samples, progress)?);
    }
    let goal_of = |race: &Race| {
        args.target_nll.map_or_else(|| Goal::Objective(race.common_objective()), Goal::TestNll)
    };
    let goals = Vec::from_iter(races.iter().map(goal_of));
    let results = Results {
        device: device.name(),
        description: device.description(),
        precision: device.precision(),
        standings: Standing::all(&races, &goals),
        steps,
        widths,
        config,
        race: races.swap_remove(0),
        goals,
    };

    let json = serde_json::to_string(&results)?;
    print(&if common.json { json.clone() } else { tables::render(&results)? })?;
    replace(&json_file, json.as_bytes())?;
    replace(&svg_file, plot::render(&results)?.as_bytes())?;
    note!("wrote {} and {}", json_file.display(), svg_file.display());
    Ok(())
}
