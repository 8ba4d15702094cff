//! Our side of the peer benchmark. `run.py` sends one JSON request a line, and reads one reply.

mod queries;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::{Value, json};
use sparse_vd::bench::Workload;
use sparse_vd::nn::Trace;
use sparse_vd::ops::FillNoise;
use sparse_vd::reference::formulas::example_normal;
use sparse_vd::{
    Activation, Architecture, CpuOptions, CudaOptions, DType, Device, Draw, Estimator, GpuPath,
    Layer, Method, Optimizer, Precision, Purpose, Rates, Rule, Sequential, Stopwatch,
};

#[derive(Deserialize)]
struct Setup {
    gpu: bool,
    hopper: bool,
    threads: usize,
    precision: Precision,
    /// The input's channels, height and width, the hidden layers by name, and the outputs.
    input: [usize; 3],
    hidden: String,
    outputs: usize,
    batch: usize,
    estimator: Estimator,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Request {
    /// Replaces the workload.
    Setup(Setup),
    /// Runs a saved model, on one thread.
    Query(queries::Query),
    /// Times this many steps.
    Time(u64),
    /// Times this many forward passes of the first layer alone, noise included.
    Forward(u64),
    /// Takes steps, and writes all that went in and came out.
    Record { rule: Rule, learning_rate: f64, kl_weight: f64, steps: usize, path: PathBuf },
}

type Record = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

fn main() -> Result<(), Box<dyn Error>> {
    let mut current: Option<(Workload, Estimator)> = None;
    for line in std::io::stdin().lines() {
        let reply = match (serde_json::from_str(&line?)?, &mut current) {
            (Request::Setup(setup), current) => {
                let path = if setup.hopper { GpuPath::Any } else { GpuPath::Portable };
                let gpu = CudaOptions { path, ..CudaOptions::default() };
                let cpu = CpuOptions { threads: Some(setup.threads), simd: None };
                let device =
                    if setup.gpu { Device::cuda_with(0, gpu)? } else { Device::cpu_with(cpu)? };
                let device = device.with_precision(setup.precision)?;
                let specs = setup.hidden.parse::<Architecture>()?.specs(
                    setup.input,
                    setup.outputs,
                    Method::SparseVd,
                    Activation::Relu,
                )?;
                let workload = Workload::of(
                    Sequential::initial(&device, &specs, 0)?,
                    setup.batch,
                    setup.estimator,
                )?;
                let Rates { learning_rate, kl_weight } = workload.rates;
                *current = Some((workload, setup.estimator));
                json!({"device": device.description(), "learning_rate": learning_rate, "kl_weight": kl_weight})
            }
            (Request::Query(query), _) => {
                let cpu = || Device::cpu_with(CpuOptions { threads: Some(1), simd: None });
                query.answer(&if query.gpu { Device::cuda(0)? } else { cpu()? })?
            }
            (Request::Forward(passes), Some((workload, estimator))) => {
                time_forward(workload, *estimator, passes)?.into()
            }
            (Request::Time(steps), Some((workload, _))) => workload.time(steps)?.into(),
            (
                Request::Record { rule, learning_rate, kl_weight, steps, path },
                Some((workload, estimator)),
            ) => {
                workload.optimizer = Optimizer::new(&workload.model, rule)?;
                workload.rates = Rates { learning_rate, kl_weight };
                write(&record(workload, *estimator, steps)?, &path)?;
                Value::Null
            }
            _ => return Err("the first request must be `setup`".into()),
        };
        println!("{reply}");
    }
    Ok(())
}

fn time_forward(workload: &Workload, estimator: Estimator, passes: u64) -> sparse_vd::Result<f64> {
    let (device, first, x) =
        (workload.model.device(), &workload.model.layers()[0], workload.x.view());
    sparse_vd::bench::check_timeable(device)?;
    let mut layer = Layer::new(device, *first.spec(), &first.parameters()?)?;
    let mut trace = Trace::new(&layer, 0, estimator, x.shape()[0])?;
    let mut y = device.zeros(workload.x.dtype(), [x.shape()[0], layer.spec().outputs()])?;
    device.synchronize()?;
    let stopwatch = Stopwatch::start();
    (0..passes)
        .try_for_each(|_| layer.forward(x, Some(Draw::default()), &mut trace, y.view_mut()))?;
    device.synchronize()?;
    Ok(stopwatch.seconds() / passes as f64)
}

fn record(
    workload: &mut Workload,
    estimator: Estimator,
    steps: usize,
) -> sparse_vd::Result<Record> {
    let mut record = Record::new();
    record_parameters(&mut record, workload, "before")?;
    let batch = workload.x.shape()[0];
    for step in 0..steps {
        for (index, layer) in workload.model.layers().iter().enumerate() {
            let [outputs, inputs] = layer.spec().weights();
            let rows = batch * layer.spec().convolution().map_or(1, |of| of.positions());
            let entry = if estimator == Estimator::PerExample {
                let noise = workload.draw().noise(Purpose::Weight, index);
                let value = |at| {
                    example_normal(noise, at / inputs / outputs, at / inputs % outputs, at % inputs)
                        as f32
                };
                (vec![batch, outputs, inputs], (0..batch * outputs * inputs).map(value).collect())
            } else {
                let noise = workload.draw().noise(Purpose::Activation, index);
                let mut xi = layer.device().zeros(DType::F32, [rows, outputs])?;
                layer.device().fill_noise(FillNoise::normal(noise, xi.view_mut()))?;
                (vec![rows, outputs], xi.to_vec()?)
            };
            record.insert(format!("noise.{step}.{index}"), entry);
        }
        workload.step()?;
    }
    record_parameters(&mut record, workload, "after")?;
    for (name, tensor) in [
        ("x", Some(&workload.x)),
        ("targets", Some(&workload.targets)),
        ("dx", workload.dx.as_ref()),
    ] {
        if let Some(tensor) = tensor {
            record.insert(name.into(), (tensor.shape().into(), tensor.to_vec()?));
        }
    }
    Ok(record)
}

fn record_parameters(
    record: &mut Record,
    workload: &Workload,
    when: &str,
) -> sparse_vd::Result<()> {
    for (index, layer) in workload.model.layers().iter().enumerate() {
        let parts = layer.spec().dimensions().zip(layer.parameters()?);
        record.extend((3 * index..).map(|number| format!("{when}.{number}")).zip(parts));
    }
    Ok(())
}

fn write(record: &Record, path: &Path) -> Result<(), Box<dyn Error>> {
    let views = record.iter().map(|(name, (shape, values))| {
        TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))
            .map(|view| (name, view))
    });
    Ok(safetensors::serialize_to_file(views.collect::<Result<Vec<_>, _>>()?, None, path)?)
}
