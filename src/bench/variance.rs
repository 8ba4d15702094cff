//! The variance of minibatch gradients, as in Table 1 of Kingma, Salimans and Welling (2015).

use serde::Serialize;

use crate::data::shuffle;
use crate::error::require;
use crate::running::Running;
use crate::train::Batches;
use crate::{Dataset, Draw, Estimator, Purpose, Result, Sequential, Tape};

/// The variance of each weight's gradient, averaged over a layer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct GradientVariance {
    /// Of the means' gradients.
    pub theta: f64,
    /// Of the log variances' gradients.
    pub log_sigma2: f64,
}

/// Measures, for each layer, the gradient of the whole data set's log-likelihood as one minibatch
/// estimates it. Each sample has a fresh batch and fresh noise, and every estimator gets the same
/// batches. The KL's gradient has no variance, and is left out.
pub fn gradient_variance(
    model: &mut Sequential,
    data: &Dataset,
    estimator: Estimator,
    batch_size: usize,
    samples: u32,
) -> Result<Vec<GradientVariance>> {
    require!(
        samples >= 2 && batch_size > 0,
        "a variance needs at least two samples, of at least one example"
    );
    let mut batches = Batches::new(model.ends(), data, None, batch_size)?;
    let mut order = vec![0; data.examples()];
    let mut tape = Tape::new(model, estimator, batch_size.min(data.examples()))?;
    let mut spreads = vec![<[Running; 2]>::default(); model.layers().len()];
    for index in 0..samples {
        shuffle(&mut order, Purpose::Shuffle.key(0, index.into()));
        batches.set_order(&order)?;
        let x = batches.run(
            model,
            &mut tape,
            0..batch_size,
            Some(Draw { index, ..Draw::default() }),
        )?;
        tape.backward(model, x, None)?;
        for (gradients, spreads) in tape.gradients()?.zip(&mut spreads) {
            for (gradient, spread) in
                [&gradients.theta].into_iter().chain(&gradients.spread).zip(spreads)
            {
                spread.add(&gradient.to_vec::<f32>()?);
            }
        }
    }
    let variance = |all: &Running| {
        let mean = all.variances().sum::<f64>() / all.variances().len().max(1) as f64;
        (data.examples() as f64).powi(2) * mean
    };
    Ok(spreads
        .iter()
        .map(|[theta, log_sigma2]| GradientVariance {
            theta: variance(theta),
            log_sigma2: variance(log_sigma2),
        })
        .collect())
}
