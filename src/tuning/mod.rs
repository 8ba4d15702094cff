//! Choosing a run's settings, and how sure its model is, on training rows that it was not fitted to.
//!
//! ```
//! use sparse_vd::data::{Features, Targets};
//! use sparse_vd::tuning::{Open, Plan};
//! use sparse_vd::{Dataset, Device, Sequential, TrainConfig};
//!
//! let x = Vec::from_iter((0..60).map(|row| row as f32));
//! let y = x.iter().map(|x| 2.0 * x + (x * x).sin()).collect();
//! let data = Dataset::new(Features::F32(x), [60, 1], Targets::Values(y))?;
//! let model = Sequential::mlp(&Device::cpu()?, &[1, 300, 100, 1], 0)?;
//! let plan = Plan::choose(model, &data, TrainConfig::default().for_examples(60), Open::ALL)?;
//! println!("{plan}");
//! assert_eq!(plan.fit(&data)?.layers().len(), 1);
//! # Ok::<(), sparse_vd::Error>(())
//! ```

mod candidate;
mod finish;
mod search;

use std::fmt;

pub use finish::Finish;

use crate::nn::{Likelihood, Snapshot, Unseen};
use crate::uncertainty::{Calibration, Fold, MANY_ROWS};
use crate::{Dataset, Device, Result, Sequential, TrainConfig, Trainer};
use search::Search;

/// The settings that a search may change. It never changes another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Open {
    /// The hidden layers: none, one of 50 units, or those of the given model.
    pub network: bool,
    /// The epochs, and the warm-up's floors.
    pub length: bool,
    /// The learning rate, which is higher for a smaller network.
    pub learning_rate: bool,
    /// The KL's weight, the dropout rate or the weight decay, as the method has it.
    pub prior: bool,
}

impl Open {
    /// What the command line leaves open for a table.
    pub const ALL: Self = Self { network: true, length: true, learning_rate: true, prior: true };
    /// The model is only calibrated.
    pub const NONE: Self =
        Self { network: false, length: false, learning_rate: false, prior: false };
}

/// A run that is ready to start. It prints as what was chosen.
#[derive(Debug)]
pub struct Plan {
    /// The model to start from.
    pub model: Sequential,
    /// The run's settings.
    pub config: TrainConfig,
    /// The rows to train on, and what to do to the trained model.
    pub finish: Finish,
    unseen_rows: usize,
    keeps_earlier_doubt: bool,
    open: Open,
}

impl Plan {
    /// Trains candidates on folds of the data, and takes the one that predicts the folds' rows best.
    /// With nothing open and 10,000 rows or more, it trains nothing, and keeps a twentieth aside.
    pub fn choose(
        mut model: Sequential,
        data: &Dataset,
        config: TrainConfig,
        open: Open,
    ) -> Result<Self> {
        config.check()?;
        model.suit(data)?;
        let start = model.snapshot()?;
        let has_not_seen_them = start.provenance.is_none()
            || matches!(start.unseen_rows_of(data), Some(Unseen::Aside(_)));
        if open == Open::NONE && data.examples() >= MANY_ROWS && has_not_seen_them {
            let aside = Fold::size(data.examples());
            return Ok(Self {
                model,
                config,
                finish: Finish::Aside(aside),
                unseen_rows: aside,
                keeps_earlier_doubt: false,
                open,
            });
        }
        Self::by_folds(model.device(), &start, data, config, open)
    }

    /// The run as it is given, with no calibration.
    pub fn as_given(model: Sequential, config: TrainConfig) -> Self {
        Self {
            model,
            config,
            finish: Finish::Nothing,
            unseen_rows: 0,
            keeps_earlier_doubt: false,
            open: Open::NONE,
        }
    }

    fn by_folds(
        device: &Device,
        start: &Snapshot,
        data: &Dataset,
        config: TrainConfig,
        open: Open,
    ) -> Result<Self> {
        let folds = Fold::all(data)?;
        if folds.is_empty() {
            return Ok(Self::as_given(Sequential::from_snapshot(device, start)?, config));
        }
        let examples = data.examples();
        // A trained start may have seen any of the folds' rows. If it was calibrated, the model must
        // not grow surer than it is. If not, the trial runs forget what it has learned.
        let is_trained = start.provenance.is_some();
        let is_calibrated =
            start.provenance.as_ref().is_some_and(|provenance| provenance.unseen.is_some());
        let forgets = is_trained && !is_calibrated;
        let first = if forgets { start.untrained(config.seed)? } else { start.clone() };
        let open = if is_trained { Open { network: false, ..open } } else { open };
        let best = Search { device, start: &first, config: &config, open, folds: &folds, examples }
            .run()?;
        let mut calibration = best.calibration;
        match (&mut calibration, &start.likelihood) {
            (Calibration::Noise(noise), Likelihood::Gaussian { log_variance, .. })
                if is_calibrated =>
            {
                for (noise, earlier) in noise.iter_mut().zip(log_variance) {
                    *noise = noise.max(*earlier);
                }
            }
            (Calibration::Temperature(temperature), _) if is_trained => {
                *temperature = temperature.max(1.0);
            }
            _ => {}
        }
        let mut chosen = best.start;
        if forgets {
            let specs = chosen.specs();
            chosen = start.clone();
            chosen.layers.iter_mut().zip(specs).for_each(|((spec, _), tuned)| *spec = tuned);
        }
        let settings = serde_json::to_value(&best.config).ok().filter(|_| !is_trained);
        let unseen =
            settings.map(|config| Unseen::Refit { config, temperature: calibration.temperature() });
        Ok(Self {
            model: Sequential::from_snapshot(device, &chosen)?,
            config: best.config,
            finish: Finish::Calibrate { calibration, unseen },
            unseen_rows: folds.iter().map(|fold| fold.unseen.examples()).sum(),
            keeps_earlier_doubt: is_calibrated,
            open,
        })
    }

    /// Trains and calibrates the model, on the data that the plan was chosen for.
    pub fn fit(self, data: &Dataset) -> Result<Sequential> {
        let device = self.model.device().clone();
        let rows = self.finish.rows(data)?;
        let mut trainer = Trainer::new(self.model, &rows, self.config)?;
        trainer.run_to_the_end()?;
        Sequential::from_snapshot(&device, &self.finish.apply(&device, trainer.snapshot()?, data)?)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let calibration = match &self.finish {
            Finish::Nothing => return f.write_str("the model is not calibrated"),
            Finish::Aside(rows) => {
                return write!(f, "{rows} training rows are kept aside, to calibrate the model");
            }
            Finish::Calibrate { calibration, .. } => calibration,
        };
        let layers = self.model.layers();
        let mut choices = Vec::new();
        if self.open.network {
            let hidden = layers[1..].iter().map(|layer| layer.spec().inputs().to_string());
            choices.push(
                format!("--model mlp:{}", Vec::from_iter(hidden).join(","))
                    + if layers.len() == 1 { " (no hidden layer)" } else { "" },
            );
        }
        if self.open.length {
            choices.push(format!("--epochs {}", self.config.epochs));
        }
        if self.open.learning_rate {
            choices.push(format!("--lr {}", self.config.learning_rate));
        }
        if self.open.prior {
            let meaning = layers[layers.len() - 1].spec().method.meaning();
            choices.push(match meaning.dropout_rate() {
                Some(rate) => format!("--rate {rate}"),
                None if meaning.is_noisy() => format!("--kl-weight {}", self.config.kl_weight),
                None => format!("--weight-decay {:.2e}", self.config.weight_decay),
            });
        }
        let scaling = self.model.preprocessing().and_then(|ends| ends.targets.as_ref());
        choices.push(match calibration {
            Calibration::Temperature(temperature) => format!("a temperature of {temperature:.2}"),
            Calibration::Noise(_) if !self.model.learns_noise() => "the noise as given".into(),
            Calibration::Noise(log_variances) => {
                let unit = scaling.map_or(1.0, |scaling| scaling.deviation);
                format!(
                    "a noise of deviation {:.3e}",
                    unit * (0.5 * f64::from(log_variances[0])).exp()
                )
            }
        });
        let how = if self.keeps_earlier_doubt {
            "and no surer than the model that it starts from"
        } else {
            "by models that were not fitted to them"
        };
        write!(f, "chosen on {} training rows, {how}: {}", self.unseen_rows, choices.join(", "))
    }
}

impl Trainer<'_> {
    /// Takes the remaining steps, and returns the trained model.
    ///
    /// A learned noise would fit the rows that the network has memorised. So unless
    /// [`TrainConfig::calibrate`] is off, it is then chosen on folds, which takes up to five more runs.
    pub fn fit(mut self) -> Result<Sequential> {
        let device = self.model.device().clone();
        let mut finish = Finish::Nothing;
        if self.config().calibrate && self.model.learns_noise() {
            let start = match self.steps() {
                0 => self.model.snapshot()?,
                _ => self.snapshot()?.untrained(self.config().seed)?,
            };
            finish =
                Plan::by_folds(&device, &start, self.data(), self.config().clone(), Open::NONE)?
                    .finish;
        }
        self.run_to_the_end()?;
        Sequential::from_snapshot(&device, &finish.apply(&device, self.snapshot()?, self.data())?)
    }
}
