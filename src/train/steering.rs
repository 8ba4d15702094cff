//! Holding a run to its chosen sparsity.

use super::Trainer;
use crate::nn::{Layer, Pruning, Spec};
use crate::ops::CountKept;
use crate::optim::{Review, SparsitySchedule};
use crate::{DType, Result, Sequential, Threshold};

fn prunes(spec: &Spec) -> bool {
    spec.method.meaning().prunes
}

impl Sequential {
    fn pruning_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(|layer| prunes(layer.spec()))
    }

    /// It waits for the device.
    fn count_kept(
        &self,
        thresholds: [Threshold; CountKept::THRESHOLDS],
    ) -> Result<[u64; CountKept::THRESHOLDS]> {
        let mut counts = self.device().zeros(DType::U32, [self.layers.len(), thresholds.len()])?;
        for (row, layer) in self.pruning_layers().enumerate() {
            let parameters = layer.views();
            self.device().count_kept(CountKept {
                theta: parameters.theta,
                log_sigma2: parameters.spread.expect("Sparse VD has a spread"),
                thresholds,
                counts: counts.view_mut().rows(row..row + 1),
            })?;
        }
        let mut totals = [0; CountKept::THRESHOLDS];
        for (at, count) in counts.to_vec::<u32>()?.into_iter().enumerate() {
            totals[at % thresholds.len()] += u64::from(count);
        }
        Ok(totals)
    }
}

impl Trainer<'_> {
    fn sparsity_schedule(&self) -> Option<SparsitySchedule> {
        Some(SparsitySchedule::for_training(self.config.sparsity?, self.total_steps()))
    }

    /// Those of dead units that have left the run count too.
    fn prunable_weights(&self) -> u64 {
        let current = Vec::from_iter(self.model.layers.iter().map(|layer| *layer.spec()));
        let specs = self.compaction.as_ref().map_or(&current, |compaction| &compaction.specs);
        specs.iter().filter(|spec| prunes(spec)).map(|spec| spec.weight_count() as u64).sum()
    }

    fn threshold(&self) -> Threshold {
        let first = self.model.pruning_layers().next();
        first.map_or_else(Threshold::default, |layer| layer.spec().pruning.threshold)
    }

    /// Fails if the run cannot end at its sparsity.
    pub(super) fn check_sparsity(&self) -> Result<()> {
        let Some(target) = self.config.sparsity else { return Ok(()) };
        target.check(self.prunable_weights())?;
        for (number, layer) in (1..).zip(&self.model.layers) {
            if prunes(layer.spec()) {
                let [_, channels] = layer.spec().as_convolution().group();
                target.check_width(&format!("layer {number}"), channels)?;
            }
        }
        Ok(())
    }

    /// Fails if more weights are zero than the run is to prune.
    pub(super) fn check_zeros(&self) -> Result<()> {
        let Some(target) = self.config.sparsity else { return Ok(()) };
        let [not_zero, ..] = self.model.count_kept([Threshold::HIGHEST; _])?;
        target.check_zeros(self.prunable_weights(), not_zero)
    }

    /// What the chosen sparsity makes of the KL's weight in the next step.
    pub(super) fn kl_factor(&self) -> f64 {
        let schedule = self.sparsity_schedule();
        schedule.map_or(1.0, |schedule| schedule.kl_factor(self.steps(), self.threshold()))
    }

    /// Does what is due after the steps so far.
    pub(super) fn steer(&mut self) -> Result<()> {
        let Some(schedule) = self.sparsity_schedule() else { return Ok(()) };
        let step = self.steps();
        let review = schedule.review(step);
        if review == Review::Skip {
            return Ok(());
        }
        let count = |thresholds| self.model.count_kept(thresholds);
        let threshold =
            schedule.threshold(step, self.prunable_weights(), self.threshold(), count)?;
        for layer in self.model.layers.iter_mut().filter(|layer| prunes(layer.spec())) {
            layer.set_pruning(Pruning { threshold, ..layer.spec().pruning });
            if let Review::Groups(pruned) = review {
                layer.prune_groups(pruned)?;
            }
        }
        // Snapshots take their specs from there.
        for spec in self.compaction.iter_mut().flat_map(|compaction| &mut compaction.specs) {
            spec.pruning.threshold = threshold;
        }
        Ok(())
    }
}
