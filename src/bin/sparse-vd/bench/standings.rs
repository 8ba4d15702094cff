//! How the estimators did over the races of several seeds.

use serde::Serialize;
use sparse_vd::Estimator;
use sparse_vd::bench::{Point, Race, Run};

/// What a race is to.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Goal {
    Objective(f64),
    TestNll(f64),
}

impl Goal {
    fn reached_by(self, run: &Run) -> Option<Point> {
        match self {
            Self::Objective(objective) => run.reaches_objective(objective),
            Self::TestNll(nll) => run.reaches(nll),
        }
    }
}

/// A figure over the seeds.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    /// There is none unless every seed has the figure.
    fn of(figures: impl Iterator<Item = Option<f64>>) -> Option<Self> {
        let mut figures: Vec<_> = figures.collect::<Option<_>>()?;
        figures.sort_by(f64::total_cmp);
        let last = figures.len().checked_sub(1)?;
        let median = figures[last / 2].midpoint(figures[last.div_ceil(2)]);
        Some(Self { median, least: figures[0], most: figures[last] })
    }
}

#[derive(Serialize)]
pub(super) struct Standing {
    pub estimator: Estimator,
    /// To the goal.
    pub seconds: Option<Spread>,
    pub steps: Option<Spread>,
    /// Its time over LRT's in the same race.
    pub time_ratio: Option<Spread>,
    pub final_objective: Option<Spread>,
    pub final_error: Option<Spread>,
    pub compression: Option<Spread>,
}

impl Standing {
    pub(super) fn all(races: &[Race], goals: &[Goal]) -> Vec<Self> {
        let of_estimator = |estimator| {
            let runs = |wanted: Estimator| {
                races.iter().flat_map(|race| &race.runs).filter(move |run| run.estimator == wanted)
            };
            let arrivals = |wanted| runs(wanted).zip(goals).map(|(run, goal)| goal.reached_by(run));
            let ends = || runs(estimator).map(|run| run.curve.last());
            let pairs = arrivals(estimator).zip(arrivals(Estimator::Lrt));
            Self {
                estimator,
                seconds: Spread::of(arrivals(estimator).map(|point| Some(point?.seconds))),
                steps: Spread::of(arrivals(estimator).map(|point| Some(point?.step as f64))),
                time_ratio: Spread::of(
                    pairs.map(|(point, of_lrt)| Some(point?.seconds / of_lrt?.seconds)),
                ),
                final_objective: Spread::of(ends().map(|end| Some(end?.objective))),
                final_error: Spread::of(ends().map(|end| Some(end?.error))),
                compression: Spread::of(runs(estimator).map(|run| Some(run.compression))),
            }
        };
        Estimator::ALL.map(of_estimator).into()
    }
}
