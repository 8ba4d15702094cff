//! What is done to a model at the end of its run.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::nn::{Provenance, Snapshot, Unseen};
use crate::uncertainty::{Calibration, Fold, Trials};
use crate::{Dataset, Device, Result};

/// How a [`Plan`](super::Plan)'s model is calibrated. A checkpoint's notes can hold it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// It is not.
    #[default]
    Nothing,
    /// On this many rows, which the run leaves out.
    Aside(usize),
    /// As its likes were on folds.
    Calibrate {
        /// What those called for.
        calibration: Calibration,
        /// For the model's provenance.
        unseen: Option<Unseen>,
    },
}

impl Finish {
    /// The rows that the run trains on.
    pub fn rows<'a>(&self, data: &'a Dataset) -> Result<Cow<'a, Dataset>> {
        Ok(match *self {
            Self::Aside(rows) => Cow::Owned(Fold::aside(data, rows)?.fitted),
            _ => Cow::Borrowed(data),
        })
    }

    /// Calibrates the trained model, and records its rows. `data` is what [`rows`](Self::rows) took.
    pub fn apply(&self, device: &Device, mut model: Snapshot, data: &Dataset) -> Result<Snapshot> {
        let unseen = match self {
            Self::Nothing => return Ok(model),
            &Self::Aside(rows) => {
                let mut trials = Trials::new(&model);
                trials.add_network(device, &model, &Fold::aside(data, rows)?.unseen)?;
                trials.calibration().apply(&mut model);
                Some(Unseen::Aside(rows))
            }
            Self::Calibrate { calibration, unseen } => {
                calibration.apply(&mut model);
                unseen.clone()
            }
        };
        model.provenance = Some(Provenance { unseen, ..data.provenance() });
        Ok(model)
    }
}
