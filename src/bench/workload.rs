//! A training step on a fixed batch, for timing.

use crate::error::require;
use crate::ops::FillNoise;
use crate::{
    DType, Device, Draw, Estimator, Likelihood, Noise, Optimizer, Rates, Result, Rule, Stopwatch,
};
use crate::{Sequential, Tape, Tensor};

/// A whole step, from the forward pass to the optimiser, on random data that stays on the device.
///
/// A network of several layers is a classifier. A single layer stands for one inside a larger
/// network: it has a squared-error loss, and also computes its input's gradient.
#[derive(Debug)]
pub struct Workload {
    /// The network.
    pub model: Sequential,
    /// The latest step's activations.
    pub tape: Tape,
    /// Adam, unless it is replaced.
    pub optimizer: Optimizer,
    /// The default rate is so low that the network stays as it starts, and every step costs the
    /// same: one that fitted its batch would have cheaper, sparser gradients.
    pub rates: Rates,
    /// The batch.
    pub x: Tensor,
    /// Its labels or target values.
    pub targets: Tensor,
    /// A single layer's input gradient.
    pub dx: Option<Tensor>,
    scores: Tensor,
}

impl Workload {
    /// `widths` runs from the input to the output.
    pub fn new(
        device: &Device,
        widths: &[usize],
        batch_size: usize,
        estimator: Estimator,
    ) -> Result<Self> {
        Self::of(Sequential::mlp(device, widths, 0)?, batch_size, estimator)
    }

    /// The same for any model.
    pub fn of(mut model: Sequential, batch_size: usize, estimator: Estimator) -> Result<Self> {
        require!(batch_size > 0, "the batch size must be at least 1");
        let device = &model.device().clone();
        let dtype = device.precision().dtype();
        let random = |dtype, cols, key| -> Result<_> {
            let mut values = device.zeros(dtype, [batch_size, cols])?;
            device.fill_noise(FillNoise::normal(
                Noise { key, ..Noise::default() },
                values.view_mut(),
            ))?;
            Ok(values)
        };
        let x = random(dtype, model.inputs(), 1)?;
        let (targets, dx) = if model.layers().len() == 1 {
            model.set_likelihood(Likelihood::Gaussian {
                log_variance: vec![0.0; model.outputs()],
                learned: false,
            })?;
            (random(DType::F32, model.outputs(), 2)?, Some(device.zeros(dtype, x.shape())?))
        } else {
            let labels: Vec<_> =
                (0..batch_size).map(|row| (row % model.outputs()) as u32).collect();
            (device.tensor(&labels, [batch_size, 1])?, None)
        };
        Ok(Self {
            tape: Tape::new(&model, estimator, batch_size)?,
            optimizer: Optimizer::new(&model, Rule::ADAM)?,
            rates: Rates { learning_rate: 1e-9, kl_weight: 1.0 / 60_000.0 },
            scores: device.zeros(DType::F32, [batch_size, 2])?,
            model,
            x,
            targets,
            dx,
        })
    }

    /// Names the next step's noise.
    pub fn draw(&self) -> Draw {
        Draw { index: self.optimizer.steps() as u32, ..Draw::default() }
    }

    /// Queues one step.
    pub fn step(&mut self) -> Result<()> {
        let x = self.x.view();
        let draw = self.draw();
        self.model.device().clone().graph(|| {
            self.tape.sample(&mut self.model, x, draw)?;
            self.tape.score(&self.model, self.targets.view(), self.scores.view_mut())?;
            let dx = self.dx.as_mut().map(Tensor::view_mut);
            self.optimizer.backward_and_step(&mut self.model, &mut self.tape, x, dx, self.rates)
        })
    }

    /// Runs some steps to their end, and returns the seconds that each took.
    pub fn time(&mut self, steps: u64) -> Result<f64> {
        super::check_timeable(self.model.device())?;
        self.model.device().synchronize()?;
        let stopwatch = Stopwatch::start();
        (0..steps).try_for_each(|_| self.step())?;
        self.model.device().synchronize()?;
        Ok(stopwatch.seconds() / steps as f64)
    }
}
