//! The runs that a search can try.

use super::search::Search;
use crate::nn::{Regulariser, Snapshot};
use crate::{Architecture, Method, Result, Spec, TrainConfig};

/// Each method's prior, from the strongest to the weakest.
const KL_WEIGHTS: [f64; 4] = [1.0, 0.1, 0.01, 0.001];
const DROPOUT_RATES: [f32; 6] = [0.5, 0.2, 0.05, 0.01, 0.002, 0.0002];
/// Of a Gaussian prior on each weight. The weight decay is that over the number of rows.
const PRECISIONS: [f64; 4] = [100.0, 10.0, 1.0, 0.1];
/// The lengths of a run, as shares of its longest.
const LENGTHS: [f64; 5] = [1.0, 0.3, 0.1, 0.03, 0.01];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Network {
    Linear,
    Small,
    Given,
}

/// The prior and the length are places on their ladders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Candidate {
    pub network: Network,
    pub prior: usize,
    pub length: usize,
}

impl Search<'_> {
    pub(super) fn method(&self) -> Method {
        let (last, _) = &self.start.layers[self.start.layers.len() - 1];
        last.method
    }

    /// A KL holds a network in check however long it trains.
    pub(super) fn has_kl(&self) -> bool {
        self.method().meaning().regulariser() == Regulariser::KlWeight
    }

    pub(super) fn priors(&self) -> usize {
        match self.method().meaning().regulariser() {
            _ if !self.open.prior => 1,
            Regulariser::WeightDecay => PRECISIONS.len(),
            Regulariser::DropoutRate => DROPOUT_RATES.len(),
            Regulariser::KlWeight => KL_WEIGHTS.len(),
        }
    }

    /// Stopping a linear model early would only leave some of its random start in it.
    pub(super) fn lengths(&self, network: Network) -> usize {
        let is_linear = network == Network::Linear || self.start.layers.len() == 1;
        if self.open.length && !self.has_kl() && !is_linear { LENGTHS.len() } else { 1 }
    }

    /// Where a search of this network begins.
    pub(super) fn first(&self, network: Network) -> Candidate {
        let middle = |count: usize| 2.min(count - 1);
        let prior = if self.has_kl() { 0 } else { middle(self.priors()) };
        Candidate { network, prior, length: middle(self.lengths(network)) }
    }

    pub(super) fn start_of(&self, candidate: Candidate) -> Result<Snapshot> {
        let mut start = self.start.clone();
        let (given, _) = start.layers[0];
        let hidden: &[usize] = if candidate.network == Network::Small { &[50] } else { &[] };
        if candidate.network != Network::Given {
            let [inputs, outputs] = start.widths();
            let specs = Architecture::mlp(hidden).specs(
                [inputs, 1, 1],
                outputs,
                self.method(),
                given.activation,
            )?;
            let specs = Vec::from_iter(
                specs.into_iter().map(|spec| Spec { pruning: given.pruning, ..spec }),
            );
            start.layers = Snapshot::initial(&specs, self.config.seed)?.layers;
        }
        for (index, (spec, _)) in start.layers.iter_mut().enumerate().filter(|_| self.open.prior) {
            spec.method =
                spec.method.with_rate(DROPOUT_RATES[candidate.prior]).for_layer(index, spec);
        }
        Ok(start)
    }

    pub(super) fn config_of(&self, candidate: Candidate) -> TrainConfig {
        let mut config = self.config.clone();
        let is_linear = candidate.network == Network::Linear || self.start.layers.len() == 1;
        // A smaller network bears a higher rate, and then needs fewer steps.
        let (rate, share) = match candidate.network {
            _ if is_linear => (0.03, 0.15),
            Network::Small => (0.01, 0.5),
            _ => (config.learning_rate, 1.0),
        };
        if self.open.learning_rate {
            config.learning_rate = rate;
        }
        if self.open.length {
            let share =
                LENGTHS[candidate.length] * if self.open.learning_rate { share } else { 1.0 };
            config.epochs = (share * config.epochs as f64).ceil() as u64;
            for span in [&mut config.warm_up.hold, &mut config.warm_up.ramp] {
                span.min_steps = (share * span.min_steps as f64) as u64;
            }
        }
        if self.open.prior && self.has_kl() {
            config.kl_weight = KL_WEIGHTS[candidate.prior];
            config.may_collapse = true;
        } else if self.open.prior && !self.method().meaning().is_noisy() {
            config.weight_decay = PRECISIONS[candidate.prior] / self.examples as f64;
        }
        config
    }
}
