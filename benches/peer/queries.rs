//! Our side of `inference.py`: requests on a saved model.

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use serde::Deserialize;
use serde_json::{Value, json};
use sparse_vd::data::{Features, Targets};
use sparse_vd::sparse::{Compact, Pruned};
use sparse_vd::uncertainty::{Laplace, Model, PredictOptions, PriorPrecision};
use sparse_vd::{DType, Dataset, Device, Estimator, Sequential, Tape};

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Job {
    Pruned,
    Dense,
    Samples(u32),
    Laplace(Vec<u32>),
}

#[derive(Deserialize)]
pub struct Query {
    pub gpu: bool,
    job: Job,
    model: PathBuf,
    /// Raw f32 rows.
    x: PathBuf,
    /// How often to time the job. With 0 the reply holds its results instead.
    count: u32,
}

impl Query {
    pub fn answer(&self, device: &Device) -> Result<Value, Box<dyn Error>> {
        sparse_vd::bench::check_timeable(device)?;
        let model = Sequential::load(device, &self.model)?.snapshot()?;
        let (values, [inputs, outputs]) =
            (bytemuck::pod_collect_to_vec::<u8, f32>(&std::fs::read(&self.x)?), model.widths());
        let rows = values.len() / inputs;
        let (x, data) = (
            device.tensor(&values, [rows, inputs])?,
            Dataset::new(Features::F32(values), [rows, inputs], Targets::Unknown)?,
        );
        let time = |job: &mut dyn FnMut() -> sparse_vd::Result<()>| {
            job().and_then(|()| device.synchronize())?;
            let started = Instant::now();
            (0..self.count).try_for_each(|_| job()).and_then(|()| device.synchronize())?;
            Ok::<_, sparse_vd::Error>(
                (self.count > 0)
                    .then(|| json!(started.elapsed().as_secs_f64() / f64::from(self.count))),
            )
        };
        let predict = |model: &Model, samples| {
            model.predict(device, &data, PredictOptions { samples, ..PredictOptions::default() })
        };
        Ok(match &self.job {
            Job::Pruned => {
                let (mut compact, mut y) = (
                    Compact::new(device, Pruned::new(&model)?)?,
                    device.zeros(DType::F32, [rows, outputs])?,
                );
                time(&mut || compact.forward(x.view(), y.view_mut()))?
                    .map_or_else(|| y.to_vec::<f32>().map(Value::from), Ok)?
            }
            Job::Dense => {
                let mut dense = Sequential::from_snapshot(device, &model.point_estimate()?)?;
                let mut tape = Tape::new(&dense, Estimator::Lrt, rows)?;
                time(&mut || tape.mean(&mut dense, x.view()))?
                    .map_or_else(|| tape.outputs_to_vec().map(Value::from), Ok)?
            }
            Job::Samples(samples) => {
                let model = Model::Network(model);
                time(&mut || predict(&model, *samples).map(drop))?
                    .map_or_else(|| predict(&model, *samples).map(|own| own.mean.into()), Ok)?
            }
            Job::Laplace(indices) => {
                let fit = || {
                    Laplace::fit_indices(device, &model, &data, indices, PriorPrecision::Fixed(1.0))
                };
                let results = |own: Laplace| {
                    Ok(json!([own.precision(), predict(&Model::Laplace(own), 0)?.mean]))
                };
                time(&mut || fit().map(drop))?.map_or_else(|| fit().and_then(results), Ok)?
            }
        })
    }
}
