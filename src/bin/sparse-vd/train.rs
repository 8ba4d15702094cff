//! `sparse-vd train`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use sparse_vd::io::ModelFile;
use sparse_vd::nn::Snapshot;
use sparse_vd::train::Checkpoint;
use sparse_vd::tuning::{Finish, Plan};
use sparse_vd::uncertainty::Model;
use sparse_vd::{Stopwatch, Trainer};

use crate::common::Common;
use crate::outcome::Outcome;
use crate::output::{check_outputs, note};
use crate::progress::Progress;
use crate::run_files::{RunFiles, find_checkpoint};
use crate::scorecard::{LEVEL, Scorecard, Timing, usual_options};
use crate::settings::{Train, same};
use crate::splits::Splits;

/// What a checkpoint keeps for this command.
#[derive(Serialize, Deserialize)]
struct Notes {
    #[serde(flatten)]
    splits: Splits,
    #[serde(default)]
    finish: Finish,
}

enum Start {
    New(Box<Plan>),
    Resumed(Box<Checkpoint>),
}

pub fn run(args: &Train, common: &Common) -> Outcome {
    let resumed = args.resume.as_deref().map(find_checkpoint).transpose()?;
    let checkpoint = resumed.as_ref().map(Checkpoint::open).transpose()?;
    let stored =
        checkpoint.as_ref().and_then(|checkpoint| Notes::deserialize(checkpoint.notes()).ok());
    let Notes { splits, mut finish } = match stored {
        Some(stored) => {
            same("holdout", args.splits.holdout, stored.splits.holdout.unwrap_or(0.0))?;
            Notes { splits: args.splits.resumed(stored.splits), finish: stored.finish }
        }
        None => Notes { splits: args.splits.clone(), finish: Finish::Nothing },
    };
    let earlier = args.init.as_deref().or(resumed.as_deref());
    let earlier = earlier
        .map(|file| splits.source.model(ModelFile::read(file)?.take_model()?))
        .transpose()?;
    let parts = splits.load(earlier.as_ref().map(Into::into).as_ref())?;
    check_outputs(
        &[args.out.as_deref()],
        &[splits.source.data.as_deref(), splits.test_data.as_deref()],
    )?;
    let mut files = RunFiles::new(args.out.as_deref(), resumed.as_deref())?;
    let device = common.device_at_precision(checkpoint.as_ref().map(Checkpoint::precision))?;

    let tuning = Stopwatch::start();
    let start = match checkpoint {
        Some(checkpoint) => Start::Resumed(checkpoint.into()),
        None => {
            earlier.iter().for_each(|model| parts.note_overlap(model));
            let plan = args.plan(&device, earlier, &parts)?;
            if plan.finish != Finish::Nothing || !args.no_tune && parts.train.columns().is_some() {
                note!("note: {plan}");
            }
            finish = plan.finish.clone();
            Start::New(plan.into())
        }
    };
    let tuning_seconds = tuning.seconds();
    let rows = finish.rows(&parts.train)?;
    let mut trainer = match start {
        Start::New(plan) => Trainer::new(plan.model, &rows, plan.config)?,
        Start::Resumed(checkpoint) => {
            let trainer = checkpoint.resume(&device, &rows)?;
            args.check_resumed(&trainer, &rows)?;
            trainer
        }
    };
    if let Some(files) = &mut files {
        files.notes = serde_json::to_value(Notes {
            splits: splits.with_whole_paths(),
            finish: finish.clone(),
        })?;
    }
    let from = resumed.map_or(String::new(), |_| {
        format!(", from step {} of {}", trainer.steps(), trainer.total_steps())
    });
    note!("training on {} examples for {} epochs{from}", rows.examples(), trainer.config().epochs);

    let timing =
        Timing { tuning_seconds, ..fit(&mut trainer, files.as_mut(), args.checkpoint_every)? };
    let report = || -> Outcome<Snapshot> {
        let model = finish.apply(&device, trainer.snapshot()?, &parts.train)?;
        let models = [Model::Network(model)];
        let mut scorecard =
            Scorecard::new(&device, &models, &parts.test, usual_options(&models), LEVEL)?;
        scorecard.timing = Some(timing);
        scorecard.print(common.json)?;
        let [Model::Network(model)] = models else { unreachable!() };
        Ok(model)
    };
    let reported = report();
    let Some(mut files) = files else { return reported.map(drop) };
    // Saving comes last, so that only a run that succeeds replaces the file.
    reported.and_then(|model| files.finish(model)).inspect_err(|_| {
        if files.save_checkpoint(&mut trainer).is_ok() {
            note!("note: the trained model is in {}", files.checkpoint.display());
        }
    })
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
    let mut saved = Instant::now();
    let mut wait = interval;
    while !trainer.is_finished() {
        let report = trainer.step()?;
        progress.step(report.as_ref());
        let Some(files) = &mut files else { continue };
        let interrupted = interrupted.load(Ordering::Relaxed);
        if interrupted || report.is_some() && saved.elapsed().as_secs_f64() >= wait {
            let saving = Instant::now();
            files.save_checkpoint(trainer)?;
            // On a slow disk the interval stretches, to keep saving under 2% of the run.
            wait = interval * (25.0 * saving.elapsed().as_secs_f64()).max(1.0);
            saved = Instant::now();
        }
        if interrupted {
            let step = trainer.steps();
            let steps = trainer.total_steps();
            let file = files.checkpoint.display();
            return Err(format!(
                "stopped at step {step} of {steps}; continue with `sparse-vd train --resume '{file}'`"
            )
            .into());
        }
    }
    let steps = trainer.steps() - first_step;
    let seconds = stopwatch.seconds();
    Ok(Timing {
        live_units: trainer.live_units(),
        steps,
        seconds,
        tuning_seconds: 0.0,
        compile_seconds: stopwatch.compile_seconds(),
        step_ms: 1e3 * seconds / steps.max(1) as f64,
    })
}
