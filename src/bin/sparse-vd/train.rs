//! `sparse-vd train`.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use serde::Deserialize;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use sparse_vd::io::ModelFile;
use sparse_vd::nn::Snapshot;
use sparse_vd::train::Checkpoint;
use sparse_vd::uncertainty::Model;
use sparse_vd::{Dataset, Device, Sequential, Stopwatch, TrainConfig, Trainer};

use crate::Outcome;
use crate::args::{Common, MethodName, Train};
use crate::network::misuse;
use crate::output::{check_outputs, note};
use crate::progress::Progress;
use crate::run_files::{RunFiles, find_checkpoint};
use crate::scorecard::{LEVEL, MEAN, Scorecard, Timing};
use crate::source::Splits;

pub fn run(args: &Train, common: &Common) -> Outcome {
    let resumed = args.resume.as_deref().map(find_checkpoint).transpose()?;
    let checkpoint = resumed.as_ref().map(Checkpoint::open).transpose()?;
    let stored =
        checkpoint.as_ref().and_then(|checkpoint| Splits::deserialize(checkpoint.notes()).ok());
    if let Some(stored) = &stored {
        same("holdout", args.splits.holdout, stored.holdout.unwrap_or(0.0))?;
    }
    let splits = stored.map_or(args.splits.clone(), |stored| args.splits.resumed(stored));
    let trained =
        args.init.as_deref().map(|file| ModelFile::read(file)?.take_model()).transpose()?;
    let earlier = trained.as_ref().and_then(|own| own.preprocessing.as_ref());
    let (train, test) =
        splits.load(earlier.or(checkpoint.as_ref().and_then(Checkpoint::preprocessing)))?;

    check_outputs(
        &[args.out.as_deref()],
        &[splits.source.data.as_deref(), splits.test_data.as_deref()],
    )?;
    let device = common.device_at_precision(checkpoint.as_ref().map(Checkpoint::precision))?;
    let mut trainer = match checkpoint {
        Some(checkpoint) => checkpoint.resume(&device, &train)?,
        None => start(args, &device, trained, &train, &test)?,
    };
    if resumed.is_some() {
        check_flags(args, &trainer, &train)?;
    }
    let mut files = RunFiles::new(args.out.as_deref(), resumed.as_deref(), splits.to_notes()?)?;
    let from = resumed.map_or(String::new(), |_| {
        format!(", from step {} of {}", trainer.steps(), trainer.total_steps())
    });
    note!("training on {} examples for {} epochs{from}", train.examples(), trainer.config().epochs);

    let timing = fit(&mut trainer, files.as_mut(), args.checkpoint_every)?;
    let mut scorecard =
        Scorecard::new(&device, &[Model::Network(trainer.snapshot()?)], &test, MEAN, LEVEL)?;
    scorecard.timing = Some(timing);
    let Some(mut files) = files else { return scorecard.print(common.json) };
    // Saving comes last, so that only a run that succeeds replaces the file.
    scorecard.print(common.json).and_then(|()| files.finish(&trainer)).inspect_err(|_| {
        if files.save_checkpoint(&mut trainer).is_ok() {
            note!("note: the trained model is in {}", files.checkpoint.display());
        }
    })
}

fn start<'a>(
    args: &Train,
    device: &Device,
    trained: Option<Snapshot>,
    train: &'a Dataset,
    test: &Dataset,
) -> Outcome<Trainer<'a>> {
    let mut default = TrainConfig::default();
    default.batch_size = args.batch_size.map_or(default.batch_size, |size| size as usize);
    if train.columns().is_some() {
        default = default.for_examples(train.examples());
    }
    default.epochs = args.epochs.unwrap_or(default.epochs);
    let sparse_vd = args.network.method.is_none_or(|method| method == MethodName::SparseVd);
    if let Some(architecture) = args.network.model.as_ref().filter(|_| sparse_vd) {
        default = default.for_architecture(architecture, train.examples());
    }
    default.warm_up.ramp.fraction = args.warm_up.unwrap_or(default.warm_up.ramp.fraction);
    let config = TrainConfig {
        learning_rate: args.lr.unwrap_or(default.learning_rate),
        schedule: args.schedule.unwrap_or(default.schedule),
        estimator: args.estimator.unwrap_or(default.estimator),
        kl_weight: args.kl_weight.unwrap_or(default.kl_weight),
        weight_decay: args.weight_decay.unwrap_or(default.weight_decay),
        compact: !args.no_compact,
        seed: args.seed.unwrap_or(default.seed),
        ..default
    };
    let model = Sequential::from_snapshot(
        device,
        &args.network.build([train, test], trained, config.seed)?,
    )?;
    Ok(Trainer::new(model, train, config)?)
}

fn same<T: PartialEq + Debug>(flag: &str, given: Option<T>, kept: T) -> Result<(), clap::Error> {
    if given.is_none_or(|given| given == kept) {
        return Ok(());
    }
    Err(misuse(&format!("--{flag} cannot change in a resumed run, where it is {kept:?}")))
}

/// A resumed run keeps its settings. Its flags may repeat them, but not change them.
fn check_flags(args: &Train, trainer: &Trainer<'_>, data: &Dataset) -> Outcome {
    let (config, model) = (trainer.config(), trainer.snapshot()?);
    let (specs, network) = (model.specs(), &args.network);
    let outputs = specs[specs.len() - 1].outputs();
    if network.specs(data.image(), outputs, Some(&specs))? != specs
        || network.likelihood(&model, outputs)? != model.likelihood
    {
        return Err(misuse("--model, --method and their settings cannot change in a resumed run; to train on with others, use --init").into());
    }
    same("estimator", args.estimator, config.estimator)?;
    same("epochs", args.epochs, config.epochs)?;
    same("batch-size", args.batch_size.map(|size| size as usize), config.batch_size)?;
    same("lr", args.lr, config.learning_rate)?;
    same("schedule", args.schedule, config.schedule)?;
    same("kl-weight", args.kl_weight, config.kl_weight)?;
    same("warm-up", args.warm_up, config.warm_up.ramp.fraction)?;
    same("seed", args.seed, config.seed)?;
    same("weight-decay", args.weight_decay, config.weight_decay)?;
    Ok(same("no-compact", args.no_compact.then_some(true), !config.compact)?)
}

fn fit(
    trainer: &mut Trainer<'_>,
    mut files: Option<&mut RunFiles>,
    interval: f64,
) -> Outcome<Timing> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM].into_iter().filter(|_| files.is_some()) {
        flag::register(signal, interrupted.clone())?;
    }
    let progress = Progress::new(trainer)?;
    let first_step = trainer.steps();
    let stopwatch = Stopwatch::start();
    let (mut saved, mut wait) = (Instant::now(), interval);
    while !trainer.is_finished() {
        let report = trainer.step()?;
        progress.step(report.as_ref());
        let Some(files) = &mut files else { continue };
        let interrupted = interrupted.load(Ordering::Relaxed);
        if interrupted || report.is_some() && saved.elapsed().as_secs_f64() >= wait {
            let saving = Instant::now();
            files.save_checkpoint(trainer)?;
            // On a slow disk the interval stretches, to keep saving under 2% of the run.
            (saved, wait) =
                (Instant::now(), interval * (25.0 * saving.elapsed().as_secs_f64()).max(1.0));
        }
        if interrupted {
            let (step, steps, file) =
                (trainer.steps(), trainer.total_steps(), files.checkpoint.display());
            return Err(format!(
                "stopped at step {step} of {steps}; continue with `sparse-vd train --resume '{file}'`"
            )
            .into());
        }
    }
    let (steps, seconds) = (trainer.steps() - first_step, stopwatch.seconds());
    Ok(Timing {
        live_units: trainer.live_units(),
        steps,
        seconds,
        compile_seconds: stopwatch.compile_seconds(),
        step_ms: 1e3 * seconds / steps.max(1) as f64,
    })
}
