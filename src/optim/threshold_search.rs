//! Finding the threshold that keeps a number of weights, from a few passes that count them.

use crate::Threshold;
use crate::ops::CountKept;

const PROBES: usize = CountKept::THRESHOLDS;

/// Enough to tell any two f32 thresholds apart that keep different weights.
const MOST_PASSES: usize = 7;

/// A search may end one weight in this many short.
const TOLERANCE: u64 = 2000;

/// The first pass tries these distances on both sides of the current threshold.
const DISTANCES: [f32; 7] = [0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 4.0];

/// Gives a whole model's kept weights under each threshold, as [`CountKept`] does for a layer.
pub trait CountsKept<E>: FnMut([Threshold; PROBES]) -> Result<[u64; PROBES], E> {}

impl<E, F: FnMut([Threshold; PROBES]) -> Result<[u64; PROBES], E>> CountsKept<E> for F {}

#[derive(Clone, Copy)]
struct Probe {
    threshold: Threshold,
    kept: u64,
}

pub(super) struct Search<F> {
    count: F,
    weights: u64,
    /// The first is of the usual threshold.
    probes: Vec<Probe>,
}

impl<F> Search<F> {
    pub(super) fn start<E>(weights: u64, current: Threshold, count: F) -> Result<Self, E>
    where
        F: CountsKept<E>,
    {
        let mut thresholds = [current; PROBES];
        thresholds[0] = Threshold::default();
        for (pair, distance) in thresholds[2..].chunks_mut(2).zip(DISTANCES) {
            pair[0] = Threshold::clamped(current.log_alpha() - distance);
            pair[1] = Threshold::clamped(current.log_alpha() + distance);
        }
        let mut search = Self { count, weights, probes: Vec::new() };
        search.probe(thresholds).map(|()| search)
    }

    pub(super) fn kept_as_usual(&self) -> u64 {
        self.probes[0].kept
    }

    fn probe<E>(&mut self, thresholds: [Threshold; PROBES]) -> Result<(), E>
    where
        F: CountsKept<E>,
    {
        let counts = thresholds.into_iter().zip((self.count)(thresholds)?);
        self.probes.extend(counts.map(|(threshold, kept)| Probe { threshold, kept }));
        Ok(())
    }

    /// The closest probes that keep at most `wanted` weights, and more.
    fn bracket(&self, wanted: u64) -> [Probe; 2] {
        let mut low = Probe { threshold: Threshold::clamped(f32::MIN), kept: 0 };
        let mut high = Probe { threshold: Threshold::HIGHEST, kept: self.weights };
        for &probe in &self.probes {
            let log_alpha = probe.threshold.log_alpha();
            if probe.kept <= wanted && log_alpha >= low.threshold.log_alpha() {
                low = probe;
            } else if probe.kept > wanted && log_alpha <= high.threshold.log_alpha() {
                high = probe;
            }
        }
        [low, high]
    }

    /// Where equal weights allow no exact answer, it gives the closer one.
    pub(super) fn find<E>(mut self, wanted: u64) -> Result<Threshold, E>
    where
        F: CountsKept<E>,
    {
        if self.kept_as_usual() == wanted {
            return Ok(Threshold::default());
        }
        for _ in 0..MOST_PASSES {
            let [low, high] = self.bracket(wanted);
            let start = low.threshold.log_alpha();
            let step = (high.threshold.log_alpha() - start) / PROBES as f32;
            if wanted - low.kept <= wanted / TOLERANCE || step <= 0.0 {
                break;
            }
            let threshold = |place: usize| Threshold::clamped(start + step * (place + 1) as f32);
            self.probe(std::array::from_fn(threshold))?;
        }
        let [low, high] = self.bracket(wanted);
        let is_low_closer = wanted - low.kept <= high.kept.abs_diff(wanted);
        Ok(if is_low_closer { low.threshold } else { high.threshold })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept_after_search(log_alphas: &[f32], wanted: u64, current: f32) -> u64 {
        let kept = |threshold: Threshold| {
            log_alphas.iter().filter(|&&value| value < threshold.log_alpha()).count() as u64
        };
        let count = |thresholds: [Threshold; PROBES]| Ok::<_, ()>(thresholds.map(kept));
        let search = Search::start(log_alphas.len() as u64, Threshold::clamped(current), count);
        kept(search.unwrap().find(wanted).unwrap())
    }

    #[test]
    fn it_finds_any_count_from_any_start_however_close_the_weights_lie() {
        for spacing in [0.05, 1e-5] {
            let log_alphas = Vec::from_iter((0..1000).map(|at| -9.0 + spacing * at as f32));
            for (wanted, current) in [(1, 40.0), (37, 3.0), (500, -40.0), (970, -9.0)] {
                assert_eq!(kept_after_search(&log_alphas, wanted, current), wanted);
            }
        }
    }

    #[test]
    fn equal_weights_and_zeros_give_the_closest_count() {
        let log_alphas = [-5.0, 1.0, 1.0, 1.0, 1.0, f32::INFINITY, f32::INFINITY];
        let found = [2, 4, 7].map(|wanted| kept_after_search(&log_alphas, wanted, 3.0));
        assert_eq!(found, [1, 5, 5]);
    }
}
