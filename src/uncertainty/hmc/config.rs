//! The settings of Hamiltonian Monte Carlo.

/// The settings of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HmcConfig {
    /// Each weight and bias has the prior N(0, scale²). By default each layer's weights have a scale
    /// that is sampled too, and the biases a scale of 1.
    pub prior_scale: Option<f64>,
    /// 4 by default. Each starts near the model's weights.
    pub chains: usize,
    /// Each chain's trajectories that tune its step size and masses, and are dropped; 500 by default.
    pub warm_up: usize,
    /// Each chain's draws; 250 by default.
    pub draws: usize,
    /// A trajectory takes a random number of steps up to this; 100 by default.
    pub leapfrog_steps: usize,
    /// Fixes the run.
    pub seed: u64,
}

impl Default for HmcConfig {
    fn default() -> Self {
        Self {
            prior_scale: None,
            chains: 4,
            warm_up: 500,
            draws: 250,
            leapfrog_steps: 100,
            seed: 0,
        }
    }
}
