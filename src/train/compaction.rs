//! Taking dead units out of a run, so that its later steps cost less.

use serde::{Deserialize, Serialize};

use crate::nn::selection::{Selection, boundaries};
use crate::nn::{Parameters, Preprocessing, Snapshot, Spec};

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

/// At each boundary, whether each unit is fixed or has a weight on either side.
fn used_units(model: &Snapshot) -> Vec<Vec<bool>> {
    let boundaries = boundaries(&model.specs());
    let mut used =
        Vec::from_iter(boundaries.iter().map(|boundary| vec![boundary.fixed; boundary.units]));
    for (index, (spec, parameters)) in model.layers.iter().enumerate() {
        let depth = spec.depth();
        let weights = parameters.masked(spec);
        for place in (0..weights.len()).filter(|&place| weights[place] != 0.0) {
            used[index][place % depth * boundaries[index].units / depth] = true;
            used[index + 1][place / depth] = true;
        }
    }
    used
}

impl Compaction {
    /// `None` unless all layers are of Sparse VD, with its pruned weights out of their mean.
    pub(super) fn new(specs: Vec<Spec>, preprocessing: Option<Preprocessing>) -> Option<Self> {
        if specs.iter().any(|spec| spec.mask(true).is_none()) {
            return None;
        }
        let everything = Selection::everything(&specs);
        let progress = Progress { kept: everything.clone(), alive: everything };
        Some(Self { specs, preprocessing, progress })
    }

    pub(super) fn features(&self) -> Vec<usize> {
        self.progress.kept.features(&self.specs)
    }

    /// Looks at the shrunken model, and returns the next selection if one is worth making.
    pub(super) fn review(&mut self, small: &Snapshot) -> Option<Selection> {
        let mut alive = self.progress.kept.clone();
        for (units, is_used) in alive.boundaries.iter_mut().zip(used_units(small)) {
            let mut is_used = is_used.into_iter();
            units.retain(|_| is_used.next() == Some(true));
        }
        // A layer with no weight left ends the run in its own way.
        if !alive.fits(&self.specs) {
            return None;
        }

        let mut next = self.progress.kept.clone();
        let looks = alive.boundaries.iter().zip(&self.progress.alive.boundaries);
        for (units, (now, before)) in next.boundaries.iter_mut().zip(looks) {
            units.retain(|unit| {
                now.binary_search(unit).is_ok() || before.binary_search(unit).is_ok()
            });
        }
        self.progress.alive = alive;
        let allowed = (1.0 - LEAST_GAIN) * self.multiplications(&self.progress.kept);
        (self.multiplications(&next) < allowed).then_some(next)
    }

    fn multiplications(&self, selection: &Selection) -> f64 {
        let parts = selection.parts(&self.specs);
        parts.iter().map(|part| (part.small.depth() * part.small.product_outputs()) as f64).sum()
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
