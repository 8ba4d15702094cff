//! `sparse-vd laplace` and `sparse-vd hmc`.

use std::path::PathBuf;

use clap::{Args, value_parser};
use serde_json::{Value, json};
use sparse_vd::io::{ModelFile, Reservation};
use sparse_vd::nn::Snapshot;
use sparse_vd::uncertainty::{
    Draws, HmcConfig, Laplace, LaplaceConfig, Model, PriorPrecision, Selection,
};
use sparse_vd::{Device, Stopwatch};

use crate::common::Common;
use crate::outcome::{Outcome, misuse};
use crate::output::{check_outputs, note, print};
use crate::scorecard::{LEVEL, MEAN, Scorecard};
use crate::splits::{Parts, Splits};
use crate::values::positive;

#[derive(Debug, Args)]
pub struct Fit {
    /// A model as train saves it; give the data's flags as they were in training
    file: PathBuf,
    #[command(flatten)]
    splits: Splits,
    /// Write the posterior here, for eval and predict
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Fixes all that is random
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Debug, Args)]
pub struct FitLaplace {
    #[command(flatten)]
    fit: Fit,
    /// The most weights in the subnetwork
    #[arg(long, default_value_t = LaplaceConfig::default().size as u32, value_parser = value_parser!(u32).range(1..))]
    size: u32,
    /// Which weights
    #[arg(long, default_value = "variance", ignore_case = true)]
    select: Selection,
    /// Fix the prior's precision [default: chosen on training rows that the model was not fitted to]
    #[arg(long, value_parser = positive)]
    prior_precision: Option<f64>,
    /// Choose it on the held-out rows, whose printed scores are then no test
    #[arg(long, conflicts_with = "prior_precision")]
    validate: bool,
}

#[derive(Debug, Args)]
pub struct Hmc {
    #[command(flatten)]
    fit: Fit,
    /// Fix the standard deviation of each weight's prior [default: sampled for each layer]
    #[arg(long, value_parser = positive)]
    prior_scale: Option<f64>,
    /// Independent runs, which R-hat compares
    #[arg(long, default_value_t = HmcConfig::default().chains)]
    chains: usize,
    /// Each chain's trajectories for tuning
    #[arg(long, default_value_t = HmcConfig::default().warm_up)]
    warm_up: usize,
    /// Each chain's draws
    #[arg(long, default_value_t = HmcConfig::default().draws)]
    samples: usize,
    /// The most steps in a trajectory
    #[arg(long, default_value_t = HmcConfig::default().leapfrog_steps)]
    leapfrog_steps: usize,
}

/// A posterior that has been saved, and what there is to say about it.
struct Fitted {
    posterior: Model,
    figures: Value,
    text: String,
}

impl Fit {
    fn run(
        &self,
        common: &Common,
        fit: impl FnOnce(&Device, &Snapshot, &Parts) -> Outcome<Fitted>,
    ) -> Outcome {
        let splits = &self.splits;
        check_outputs(
            &[Some(&self.out)],
            &[Some(&self.file), splits.source.data.as_deref(), splits.test_data.as_deref()],
        )?;
        let _reservation = Reservation::for_run(&self.out)?;
        let model = splits.source.model(ModelFile::read(&self.file)?.take_model()?)?;
        let parts = splits.load(Some(&(&model).into()))?;
        parts.note_overlap(&model);
        let device = common.device_at_precision(Some(sparse_vd::Precision::F32))?;
        note!("fitting {} examples", parts.train.examples());
        let stopwatch = Stopwatch::start();
        let Fitted { posterior, mut figures, text } = fit(&device, &model, &parts)?;
        let seconds = stopwatch.seconds();
        note!("saved {}", self.out.display());
        let scorecard = Scorecard::new(&device, &[posterior], &parts.test, MEAN, LEVEL)?;
        if !common.json {
            return print(&format!("{text}\n{}time         {seconds:.1} s", scorecard.scores()?));
        }
        figures["seconds"] = seconds.into();
        if let Value::Object(figures) = &mut figures
            && let Value::Object(scores) = serde_json::to_value(scorecard)?
        {
            figures.extend(scores);
        }
        print(&figures.to_string())
    }
}

pub fn laplace(args: &FitLaplace, common: &Common) -> Outcome {
    if args.validate && !args.fit.splits.holds_out() {
        return Err(misuse("--validate never tunes on the test files; give the --holdout that the model was trained with").into());
    }
    args.fit.run(common, |device, model, Parts { train, test: held_out }| {
        let tuned = if args.validate {
            PriorPrecision::Validation(held_out)
        } else {
            PriorPrecision::Automatic
        };
        let config = LaplaceConfig {
            size: args.size as usize,
            selection: args.select,
            prior: args.prior_precision.map_or(tuned, PriorPrecision::Fixed),
            seed: args.fit.seed,
        };
        let laplace = Laplace::fit(device, model, train, config)?;
        laplace.save(&args.fit.out)?;
        match (tuned, laplace.unseen_rows()) {
            _ if args.prior_precision.is_some() => {}
            (PriorPrecision::Automatic, 0) => note!(
                "note: the model records no unseen rows of this data, so the prior is kept narrow enough to do no harm, and the model stays about as sure as it was; to calibrate it, give rows that it has not seen with --test-data and --validate"
            ),
            (PriorPrecision::Automatic, rows) => note!("note: the prior was chosen on {rows} training rows, by models that were not fitted to them"),
            (_, rows) => note!("note: the prior was chosen on the {rows} held-out rows, so their scores are no test"),
        }
        let size = laplace.indices().len();
        let prior = laplace.prior_precision();
        let text = format!("subnetwork   {size} weights\nprior        precision {}", prior as f32);
        let figures = json!({"size": size, "prior_precision": prior});
        Ok(Fitted { posterior: Model::Laplace(laplace), figures, text })
    })
}

pub fn hmc(args: &Hmc, common: &Common) -> Outcome {
    let Hmc { prior_scale, chains, warm_up, samples: draws, leapfrog_steps, .. } = *args;
    args.fit.run(common, |device, model, Parts { train, .. }| {
        let (draws, report) = Draws::sample_hmc(
            device,
            model,
            train,
            HmcConfig { prior_scale, chains, warm_up, draws, leapfrog_steps, seed: args.fit.seed },
        )?;
        draws.save(&args.fit.out)?;
        if report.r_hat > 1.1 {
            note!("note: the chains disagree; raise --leapfrog-steps, --warm-up or --samples");
        }
        let text =
            format!("acceptance   {:.2}\nR-hat        {:.3}", report.acceptance, report.r_hat);
        Ok(Fitted { posterior: Model::Draws(draws), figures: serde_json::to_value(report)?, text })
    })
}
