//! Ranking weights for a subnetwork. A higher merit is better, and NaN never qualifies.

use crate::Result;
use crate::error::require;
use crate::reference::formulas::log_alpha;
use crate::running::Running;

/// Of a weight with this entry on the curvature's diagonal: its variance.
///
/// A weight with no curvature has the largest variance of all, but adds none to any output. So
/// those below a prior of precision 1 come last, the most curved first.
pub fn of_curvature(curvature: f64) -> f64 {
    if curvature >= 1.0 { curvature.recip() } else { -curvature.recip() }
}

/// Of a weight of Sparse VD, whose mean is zero if it is pruned.
pub fn of_survivor(masked_theta: f32, log_sigma2: f32) -> f64 {
    if masked_theta == 0.0 { f64::NAN } else { -log_alpha(masked_theta.into(), log_sigma2.into()) }
}

/// Diagonal SWAG: each weight's variance along a walk of SGD at a constant rate.
#[derive(Clone, Default)]
pub struct Swag(Running);

impl Swag {
    /// The points of the walk that count.
    pub const ITERATES: u64 = 40;
    /// The steps between two of them.
    pub const STEPS_BETWEEN: u64 = 50;
    /// Its learning rate.
    pub const RATE: f64 = 0.003;
    /// Its momentum.
    pub const MOMENTUM: f64 = 0.9;

    /// Takes in the weights at one point.
    pub fn add(&mut self, weights: &[f32]) {
        self.0.add(weights);
    }

    /// One for each weight.
    pub fn merits(&self) -> Vec<f64> {
        self.0.variances().collect()
    }
}

/// The rising places of the `size` highest merits, or of all that qualify.
pub fn best(merits: &[f64], size: usize) -> Result<Vec<u32>> {
    require!(
        u32::try_from(merits.len()).is_ok(),
        "a subnetwork's model can have at most 2^32 parameters"
    );
    let places = 0..merits.len() as u32;
    let mut order = Vec::from_iter(places.filter(|&at| !merits[at as usize].is_nan()));
    require!(!order.is_empty(), "no weight qualifies: only a model of Sparse VD has kept weights");
    if size < order.len() {
        order.select_nth_unstable_by(size, |&a, &b| {
            merits[b as usize].total_cmp(&merits[a as usize]).then(a.cmp(&b))
        });
        order.truncate(size);
        order.sort_unstable();
    }
    Ok(order)
}
