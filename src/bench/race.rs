//! The estimators' learning curves, against the clock.

use serde::Serialize;

use super::variance::{GradientVariance, gradient_variance};
use crate::train::Batches;
use crate::{
    Dataset, Device, Draw, Estimator, Purpose, Result, Sequential, Spec, Stopwatch, Tape,
    TrainConfig, Trainer,
};

/// The most points on a learning curve.
const POINTS: u64 = 100;
/// The objective's expected NLL is a mean over about this many rows, each with noise of its own.
const SCORED_ROWS: usize = 10_000;
const BATCH: usize = 500;

/// Where a run stands at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Point {
    /// The steps taken.
    pub step: u64,
    /// The time spent in them.
    pub seconds: f64,
    /// What training minimises once the KL has its full weight: the expected NLL of a training row,
    /// plus the KL over the number of rows.
    pub objective: f64,
    /// The pruned mean network's test negative log-likelihood.
    pub nll: f64,
    /// Its test error.
    pub error: f64,
}

/// One estimator's run.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Run {
    /// The estimator.
    pub estimator: Estimator,
    /// Its learning curve.
    pub curve: Vec<Point>,
    /// The compression that it ends with.
    pub compression: f64,
}

impl Run {
    /// The first point at which the test NLL is at most `nll`.
    pub fn reaches(&self, nll: f64) -> Option<Point> {
        self.curve.iter().copied().find(|point| point.nll <= nll)
    }

    /// The same for the objective.
    pub fn reaches_objective(&self, objective: f64) -> Option<Point> {
        self.curve.iter().copied().find(|point| point.objective <= objective)
    }
}

/// One estimator's gradient variance, on the network that LRT has trained.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct VarianceRow {
    /// The estimator.
    pub estimator: Estimator,
    /// How far LRT had trained the network.
    pub step: u64,
    /// One per layer, from the input on.
    pub layers: Vec<GradientVariance>,
}

/// Every estimator training the same network from the same start.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Race {
    /// The learning curves.
    pub runs: Vec<Run>,
    /// Gradient variances a tenth of the way through, and at the end.
    pub variances: Vec<VarianceRow>,
}

/// Measures every run's objective on the same rows, with the same noise.
struct Judge<'a> {
    batches: Batches<'a>,
    /// Of the whole training set.
    examples: usize,
}

impl Judge<'_> {
    fn objective(&mut self, model: &mut Sequential) -> Result<f64> {
        let rows = self.batches.data.examples();
        let mut tape = Tape::new(model, Estimator::Lrt, BATCH.min(rows))?;
        let draws = (SCORED_ROWS / rows).max(1) as u32;
        let mut nll = 0.0;
        for index in 0..draws {
            for start in (0..rows).step_by(BATCH) {
                let draw =
                    Draw { seed: Purpose::Prediction.key(0, 0), index, row_offset: start as u32 };
                self.batches.run(model, &mut tape, start..start + BATCH, Some(draw))?;
            }
            nll += self.batches.scoreboard.mean(0..rows)?.nll / f64::from(draws);
        }
        Ok(nll + model.summary()?.kl() / self.examples as f64)
    }
}

impl Race {
    /// Trains with each estimator in turns, so that a change in the machine's speed touches all
    /// alike. `samples` batches go into each variance; 0 leaves those out. `progress` hears the
    /// fraction done.
    pub fn run(
        device: &Device,
        specs: &[Spec],
        [train, test]: [&Dataset; 2],
        config: &TrainConfig,
        samples: u32,
        mut progress: impl FnMut(f64),
    ) -> Result<Self> {
        super::check_timeable(device)?;
        let start = |estimator| {
            let model = Sequential::initial(device, specs, config.seed)?;
            Trainer::new(model, train, TrainConfig { estimator, compact: false, ..config.clone() })
        };
        let mut trainers = Estimator::ALL.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let every = train.examples().div_ceil(SCORED_ROWS);
        let scored = train.select(&Vec::from_iter((0..train.examples() as u32).step_by(every)))?;
        let batches = Batches::in_order(trainers[0].model.ends(), &scored, BATCH)?;
        let mut judge = Judge { batches, examples: train.examples() };
        let runs =
            Estimator::ALL.map(|estimator| Run { estimator, curve: Vec::new(), compression: 1.0 });
        let mut race = Self { runs: runs.into(), variances: Vec::new() };
        let steps = trainers[0].total_steps();
        let points = steps.min(POINTS);
        for point in 1..=points {
            let step = steps * point / points;
            for (trainer, run) in trainers.iter_mut().zip(&mut race.runs) {
                let stopwatch = Stopwatch::start();
                (trainer.steps()..step).try_for_each(|_| trainer.step().map(drop))?;
                device.synchronize()?;
                let seconds =
                    stopwatch.seconds() + run.curve.last().map_or(0.0, |last| last.seconds);
                let scores = trainer.evaluate(test)?;
                let objective = judge.objective(&mut trainer.model)?;
                run.curve.push(Point {
                    step,
                    seconds,
                    objective,
                    nll: scores.nll,
                    error: scores.error,
                });
                run.compression = trainer.model.summary()?.compression();
            }
            if samples > 0 && (point == points.div_ceil(10) || point == points) {
                for estimator in Estimator::ALL {
                    let model = &mut trainers[0].model;
                    let layers =
                        gradient_variance(model, train, estimator, config.batch_size, samples)?;
                    race.variances.push(VarianceRow { estimator, step, layers });
                }
            }
            progress(point as f64 / points as f64);
        }
        Ok(race)
    }

    fn lowest_in_common(&self, measure: fn(&Point) -> f64) -> f64 {
        let best = |run: &Run| run.curve.iter().map(measure).fold(f64::INFINITY, f64::min);
        self.runs.iter().map(best).fold(f64::NEG_INFINITY, f64::max)
    }

    /// The lowest test NLL that every estimator reaches.
    pub fn common_nll(&self) -> f64 {
        self.lowest_in_common(|point| point.nll)
    }

    /// The lowest objective that every estimator reaches.
    pub fn common_objective(&self) -> f64 {
        self.lowest_in_common(|point| point.objective)
    }
}
