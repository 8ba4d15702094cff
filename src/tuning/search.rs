//! A search from the cheapest runs to the dearest, which stops where they stop paying.

use super::Open;
use super::candidate::{Candidate, Network};
use crate::nn::Snapshot;
use crate::uncertainty::{Calibration, Fold, Trials, mean};
use crate::{Device, Error, Result, TrainConfig};

pub(super) struct Search<'a> {
    pub device: &'a Device,
    pub start: &'a Snapshot,
    pub config: &'a TrainConfig,
    pub open: Open,
    pub folds: &'a [Fold],
    pub examples: usize,
}

/// A candidate that has been trained on the first folds, or on all.
pub(super) struct Tried {
    candidate: Candidate,
    pub start: Snapshot,
    pub config: TrainConfig,
    pub calibration: Calibration,
    /// Of each unseen row, once calibrated.
    nlls: Vec<f64>,
}

impl Tried {
    /// Whether the NLL of the rows that both have tried is lower by more than this many standard errors.
    fn beats(&self, other: &Self, errors: f64) -> bool {
        let gains = || other.nlls.iter().zip(&self.nlls).map(|(theirs, ours)| theirs - ours);
        let gain = mean(gains());
        let variance = mean(gains().map(|of_row| (of_row - gain).powi(2)));
        gain > errors * (variance / self.nlls.len() as f64).sqrt()
    }
}

impl Search<'_> {
    pub(super) fn run(&self) -> Result<Tried> {
        if !self.open.network || self.start.layers.len() == 1 {
            return self.climb(self.first(Network::Given));
        }
        let linear = self.climb(self.first(Network::Linear))?;
        let mut best = self.climb(self.first(Network::Small))?;
        if !best.beats(&linear, 0.5) {
            return Ok(linear);
        }
        // The given network is dear, so it gets one try, with what suited the small one.
        let Candidate { prior, length, .. } = best.candidate;
        let prunes = self.method().meaning().prunes;
        let given =
            Candidate { network: Network::Given, prior: if prunes { 0 } else { prior }, length };
        self.improve(&mut best, given, 0.0)?;
        Ok(best)
    }

    /// Walks along each ladder in turn, for as long as that helps.
    fn climb(&self, first: Candidate) -> Result<Tried> {
        let mut best = self.attempt(first, |_| true)?;
        self.walk(&mut best, self.lengths(first.network), |candidate| &mut candidate.length)?;
        let before = best.candidate;
        self.walk(&mut best, self.priors(), |candidate| &mut candidate.prior)?;
        if best.candidate != before {
            self.walk(&mut best, self.lengths(first.network), |candidate| &mut candidate.length)?;
        }
        Ok(best)
    }

    fn walk(
        &self,
        best: &mut Tried,
        rungs: usize,
        place: fn(&mut Candidate) -> &mut usize,
    ) -> Result<()> {
        // Less KL keeps more weights, so it must clearly pay.
        let errors = if self.has_kl() { 1.0 } else { 0.0 };
        let before = best.candidate;
        for direction in [1, -1] {
            loop {
                let mut next = best.candidate;
                *place(&mut next) = place(&mut next).wrapping_add_signed(direction);
                if *place(&mut next) >= rungs || !self.improve(best, next, errors)? {
                    break;
                }
            }
            if best.candidate != before {
                break;
            }
        }
        Ok(())
    }

    /// Tries a candidate, and returns whether it has taken the place of the best.
    fn improve(&self, best: &mut Tried, candidate: Candidate, errors: f64) -> Result<bool> {
        // One that is behind after some folds is dropped: the given network at once, as it is dear.
        let slack = if candidate.network == best.candidate.network { 1.0 } else { 0.0 };
        match self.attempt(candidate, |so_far| so_far.beats(best, -slack)) {
            Ok(tried) if tried.nlls.len() == best.nlls.len() && tried.beats(best, errors) => {
                *best = tried
            }
            Ok(_) | Err(Error::Diverged { .. } | Error::Collapsed { .. }) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Trains on one fold after another, for as long as the candidate has promise.
    fn attempt(&self, candidate: Candidate, has_promise: impl Fn(&Tried) -> bool) -> Result<Tried> {
        let start = self.start_of(candidate)?;
        let config = self.config_of(candidate);
        let mut trials = Trials::new(&start);
        let mut tried =
            Tried { candidate, start, config, calibration: trials.as_it_is(), nlls: Vec::new() };
        for fold in self.folds {
            let model = fold.train(self.device, &tried.start, &tried.config)?;
            trials.add_network(self.device, &model, &fold.unseen)?;
            tried.calibration = trials.calibration();
            tried.nlls = trials.nlls(&tried.calibration).collect();
            if !has_promise(&tried) {
                break;
            }
        }
        Ok(tried)
    }
}
