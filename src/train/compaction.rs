//! Taking dead units out of a run, so that its later steps cost less.

use serde::{Deserialize, Serialize};

use crate::nn::selection::{Selection, boundaries};
use crate::nn::{Method, Parameters, Preprocessing, Snapshot, Spec};

/// The least steps between two looks at the units. One that is dead at both leaves.
pub(super) const INTERVAL: u64 = 500;

/// A model is only rebuilt if that saves this share of its multiplications.
const LEAST_GAIN: f64 = 0.02;

/// What a restored weight's `log_sigma2` is. Its mean is zero, so it is pruned at any threshold.
const DEAD_SPREAD: f32 = -30.0;

/// Which of a run's original units are still in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    pub kept: Selection,
    /// Those that were alive at the latest look.
    pub alive: Selection,
}

/// The shape that a run started with, and how far it has shrunk.
#[derive(Debug)]
pub(super) struct Compaction {
    pub specs: Vec<Spec>,
    preprocessing: Option<Preprocessing>,
    pub progress: Progress,
}

impl Compaction {
    /// `None` unless all layers are of Sparse VD, with its pruned weights out of their mean.
    pub(super) fn new(specs: Vec<Spec>, preprocessing: Option<Preprocessing>) -> Option<Self> {
        let all = Selection::everything(&specs);
        let prunes =
            specs.iter().all(|spec| spec.method == Method::SparseVd && spec.pruning.in_training);
        prunes.then_some(Self {
            specs,
            preprocessing,
            progress: Progress { kept: all.clone(), alive: all },
        })
    }

    pub(super) fn features(&self) -> Vec<usize> {
        self.progress.kept.features(&self.specs)
    }

    /// Looks at the shrunken model, and returns the next selection if one is worth making.
    pub(super) fn review(&mut self, small: &Snapshot) -> Option<Selection> {
        let all = boundaries(&small.specs());
        let mut used: Vec<_> =
            all.iter().map(|boundary| vec![boundary.fixed; boundary.units]).collect();
        for (index, (spec, parameters)) in small.layers.iter().enumerate() {
            let width = spec.weights()[1];
            for (at, _) in
                parameters.masked(spec).iter().enumerate().filter(|(_, weight)| **weight != 0.0)
            {
                used[index][at % width * all[index].units / width] = true;
                used[index + 1][at / width] = true;
            }
        }
        let (mut next, mut alive) = (self.progress.kept.clone(), self.progress.kept.clone());
        for (((next, alive), used), before) in
            next.0.iter_mut().zip(&mut alive.0).zip(used).zip(&self.progress.alive.0)
        {
            *alive =
                alive.iter().zip(used).filter_map(|(&unit, used)| used.then_some(unit)).collect();
            next.retain(|unit| {
                alive.binary_search(unit).is_ok() || before.binary_search(unit).is_ok()
            });
        }
        // A layer with no weight left ends the run in its own way.
        if !alive.fits(&self.specs) {
            return None;
        }
        self.progress.alive = alive;
        let work =
            |spec: &Spec| (spec.weights()[1] * spec.unpooled().iter().product::<usize>()) as f64;
        let [before, after] = [&self.progress.kept, &next]
            .map(|of| of.parts(&self.specs).iter().map(|part| work(&part.small)).sum::<f64>());
        (after < (1.0 - LEAST_GAIN) * before).then_some(next)
    }

    /// Each layer's parameters or moments, from the original shapes to the current ones.
    pub(super) fn shrink(&self, full: Vec<Parameters>) -> Vec<Parameters> {
        self.progress
            .kept
            .parts(&self.specs)
            .iter()
            .zip(full)
            .map(|(part, full)| part.take(full))
            .collect()
    }

    /// The other way, with zeros for what has left.
    pub(super) fn expand(&self, small: Vec<Parameters>) -> Vec<Parameters> {
        self.progress
            .kept
            .parts(&self.specs)
            .iter()
            .zip(small)
            .map(|(part, small)| part.restore(small, 0.0))
            .collect()
    }

    pub(super) fn shrink_model(&self, mut model: Snapshot) -> Snapshot {
        let layers = model.layers.into_iter().zip(self.progress.kept.parts(&self.specs));
        model.layers = layers.map(|((_, full), part)| (part.small, part.take(full))).collect();
        model.preprocessing = model.preprocessing.map(|full| full.of_features(&self.features()));
        model
    }

    pub(super) fn expand_model(&self, model: Snapshot) -> Snapshot {
        let layers = model.layers.into_iter().zip(self.progress.kept.parts(&self.specs));
        Snapshot {
            layers: layers
                .map(|((_, small), part)| (part.full, part.restore(small, DEAD_SPREAD)))
                .collect(),
            preprocessing: self.preprocessing.clone(),
            ..model
        }
    }
}
