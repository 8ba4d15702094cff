//! The estimators' learning curves, against the clock.

use serde::Serialize;

use super::variance::{GradientVariance, gradient_variance};
use crate::{
    Dataset, Device, Estimator, Result, Sequential, Spec, Stopwatch, TrainConfig, Trainer,
};

/// The most points on a learning curve.
const POINTS: u64 = 100;

/// The pruned mean network's test scores at one moment of a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Point {
    /// The steps taken.
    pub step: u64,
    /// The time spent in them.
    pub seconds: f64,
    /// The test negative log-likelihood.
    pub nll: f64,
    /// The test error.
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

impl Race {
    /// Trains with each estimator in turns, so that a change in the machine's speed touches all
    /// alike. `samples` batches go into each variance. `progress` hears the fraction done.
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
                run.curve.push(Point { step, seconds, nll: scores.nll, error: scores.error });
                run.compression = trainer.model.summary()?.compression();
            }
            if point == points.div_ceil(10) || point == points {
                for estimator in Estimator::ALL {
                    let layers = gradient_variance(
                        &mut trainers[0].model,
                        train,
                        estimator,
                        config.batch_size,
                        samples,
                    )?;
                    race.variances.push(VarianceRow { estimator, step, layers });
                }
            }
            progress(point as f64 / points as f64);
        }
        Ok(race)
    }

    /// The lowest test NLL that every estimator reaches.
    pub fn common_nll(&self) -> f64 {
        let best =
            |run: &Run| run.curve.iter().map(|point| point.nll).fold(f64::INFINITY, f64::min);
        self.runs.iter().map(best).fold(f64::NEG_INFINITY, f64::max)
    }
}
