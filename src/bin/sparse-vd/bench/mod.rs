//! `sparse-vd bench`: LRT against weight-noise sampling on this machine.

mod plot;
mod standings;
mod tables;

use indicatif::{ProgressBar, ProgressFinish};
use serde::Serialize;
use sparse_vd::bench::{Race, StepCost, check_timeable, step_costs};
use sparse_vd::io::{check_writable, replace};
use sparse_vd::{Activation, Method, Precision, TrainConfig};

use crate::Outcome;
use crate::args::{Bench, Common};
use crate::output::{note, print};
use crate::run_files::beside;
use crate::source::Source;
use crate::splits::{Parts, Splits};
use standings::{Goal, Standing};

/// By default the learning curves run for about this many steps, well past the KL's warm-up.
const DEFAULT_STEPS: usize = 3000;

/// The step costs of one network and batch.
#[derive(Serialize)]
struct Shape {
    width: u32,
    batch_size: u32,
    costs: Vec<StepCost>,
}

#[derive(Serialize)]
struct Results {
    device: String,
    description: String,
    precision: Precision,
    steps: Vec<Shape>,
    widths: Vec<usize>,
    config: TrainConfig,
    /// The first seed's.
    #[serde(flatten)]
    race: Race,
    /// One for each seed.
    goals: Vec<Goal>,
    standings: Vec<Standing>,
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
    let widths =
        [specs[0].inputs()].into_iter().chain(specs.iter().map(|spec| spec.output()[0])).collect();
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

/// The least and the greatest value.
fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(least, most), value| {
        (least.min(value), most.max(value))
    })
}
