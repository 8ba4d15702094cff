//! `sparse-vd prune`.

use std::fmt::Write as _;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use sparse_vd::Threshold;
use sparse_vd::io::{ModelFile, replace};
use sparse_vd::nn::Snapshot;
use sparse_vd::plot::{Mark, Panel, render};
use sparse_vd::sparse::{LogAlphas, Pruned, SweepPoint, Weights, sweep};
use sparse_vd::uncertainty::Model;

use crate::common::Common;
use crate::outcome::{Outcome, misuse};
use crate::output::{check_outputs, note, print};
use crate::scorecard::Size;
use crate::splits::Splits;
use crate::values::{not_negative, share, threshold};

#[derive(Debug, Args)]
pub struct Prune {
    /// A model as train saves it
    file: PathBuf,
    /// Write the pruned model here
    #[arg(long, value_name = "FILE", required_unless_present_any = ["onnx", "plot"])]
    out: Option<PathBuf>,
    /// Write it here as ONNX
    #[arg(long, value_name = "FILE")]
    onnx: Option<PathBuf>,
    /// Plot the histogram of log alpha, and a sweep's error against compression, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// The log alpha from which a weight is pruned [default: the model's]
    #[arg(long, value_parser = threshold, group = "choice")]
    threshold: Option<Threshold>,
    /// Choose the threshold that prunes this fraction of the weights
    #[arg(long, value_name = "FRACTION", value_parser = share, group = "choice")]
    sparsity: Option<f64>,
    /// Choose the threshold on held-out data; give the data's flags as they were in training
    #[arg(long, group = "choice")]
    sweep: bool,
    /// The sweep takes the smallest model whose error is within this fraction of the lowest
    #[arg(long, value_name = "FRACTION", default_value_t = 0.05, value_parser = not_negative)]
    tolerance: f64,
    #[command(flatten)]
    splits: Splits,
}

#[derive(Serialize)]
struct Report {
    threshold: Threshold,
    #[serde(flatten)]
    size: Size,
    /// Each layer's weights without its dead units.
    live_shapes: Vec<[usize; 2]>,
    storage: Vec<&'static str>,
    bytes: usize,
    sweep: Vec<SweepPoint>,
}

pub fn run(args: &Prune, common: &Common) -> Outcome {
    let splits = &args.splits;
    check_outputs(
        &[&args.out, &args.onnx, &args.plot].map(Option::as_deref),
        &[Some(&args.file), splits.source.data.as_deref(), splits.test_data.as_deref()],
    )?;
    if args.sweep && !splits.holds_out() {
        return Err(misuse("--sweep never tunes on the test files; give the --holdout that the model was trained with").into());
    }
    if !args.sweep && (splits.holds_out() || splits.source.data.is_some()) {
        return Err(misuse("only --sweep reads data").into());
    }
    let mut file = ModelFile::read(&args.file)?;
    if file.metadata.posterior.is_some() {
        return Err(
            "a pruned model cannot hold a posterior; prune the model that it was fitted to".into(),
        );
    }
    let mut model = file.take_model()?;
    let mut chosen = model.specs()[0].pruning.threshold;
    let mut points = Vec::new();
    if args.sweep || args.sparsity.is_some() || args.threshold.is_some() {
        let log_alphas = LogAlphas::of(&model)?;
        chosen = args
            .sparsity
            .map(|sparsity| log_alphas.threshold_for(sparsity))
            .transpose()?
            .or(args.threshold)
            .unwrap_or(chosen);
        if args.sweep {
            let grid = (-8..=10)
                .map(|step| Threshold::new(0.5 * step as f32))
                .collect::<Result<Vec<_>, _>>()?;
            let model = splits.source.model(model.clone())?;
            points = sweep(
                &common.open_device()?,
                &model,
                &splits.load(Some(&(&model).into()))?.test,
                &grid,
            )?;
            let limit = (1.0 + args.tolerance)
                * points.iter().map(|point| point.error).fold(f64::INFINITY, f64::min);
            chosen = points
                .iter()
                .find(|point| point.error <= limit)
                .ok_or("the model's outputs are not finite")?
                .threshold;
        }
        model.set_threshold(chosen);
    }
    let pruned = Pruned::new(&model)?;
    let bytes = pruned.file(&args.file).to_bytes()?;
    let plot = args.plot.as_ref().map(|_| plot(&model, chosen, &points)).transpose()?;
    let onnx = args.onnx.as_ref().map(|_| pruned.to_onnx()).transpose()?;
    let size = bytes.len();
    let report = Report {
        threshold: chosen,
        live_shapes: pruned.layers().iter().map(|layer| layer.spec.weights()).collect(),
        storage: pruned
            .layers()
            .iter()
            .map(
                |layer| if matches!(layer.weights, Weights::Dense(_)) { "dense" } else { "sparse" },
            )
            .collect(),
        size: Size::of(&sparse_vd::Device::reference(), &Model::Pruned(pruned))?,
        bytes: size,
        sweep: points,
    };
    print(&if common.json { serde_json::to_string(&report)? } else { report.text()? })?;
    for (file, bytes) in
        [(&args.out, Some(bytes)), (&args.onnx, onnx), (&args.plot, plot.map(String::into_bytes))]
    {
        if let Some((file, bytes)) = file.as_ref().zip(bytes) {
            replace(file, &bytes)?;
            note!("saved {}", file.display());
        }
    }
    Ok(())
}

impl Report {
    fn text(&self) -> Outcome<String> {
        let mut text = String::from(if self.sweep.is_empty() {
            ""
        } else {
            "threshold  compression       error       NLL\n"
        });
        for SweepPoint { threshold, compression, error, nll } in &self.sweep {
            writeln!(
                text,
                "{:>9.1} {compression:>11.1}x {error:>11.4} {nll:>9.4}",
                threshold.log_alpha()
            )?;
        }
        let layers = self
            .live_shapes
            .iter()
            .zip(&self.storage)
            .map(|([outputs, inputs], storage)| format!("{outputs}x{inputs} {storage}"));
        let gap = if text.is_empty() { "" } else { "\n" };
        let layers = Vec::from_iter(layers).join(", ");
        write!(
            text,
            "{gap}{}threshold    {}\nstored as    {layers}\nfile         {} bytes",
            self.size.table()?,
            self.threshold.log_alpha(),
            self.bytes
        )?;
        Ok(text)
    }
}

fn plot(model: &Snapshot, chosen: Threshold, points: &[SweepPoint]) -> Outcome<String> {
    let log_alphas = LogAlphas::of(model)?;
    let edge = |bin: i32| 0.5 * f64::from(bin);
    // The outer bins take all that lies beyond them.
    let below = |bin: i32| match bin {
        -24 => 0,
        24 => log_alphas.count(),
        _ => log_alphas.below(edge(bin) as f32),
    };
    let steps = (-24..24).flat_map(|bin| {
        [bin, bin + 1].map(|side| (edge(side), ((below(bin + 1) - below(bin)) as f64).max(0.5)))
    });
    let at = f64::from(chosen.log_alpha());
    let series = vec![
        Mark::Line.of("", steps),
        Mark::Guide.of("threshold", [(at, 0.5), (at, log_alphas.count() as f64)]),
    ];
    let mut panels = vec![Panel {
        title: "Weights".into(),
        axes: ["log alpha", "count"],
        log: [false, true],
        series,
        range: None,
    }];
    if !points.is_empty() {
        let series =
            vec![Mark::Line.of("", points.iter().map(|point| (point.compression, point.error)))];
        panels.push(Panel {
            title: "Held-out data".into(),
            axes: ["compression", "error"],
            log: [true, points.iter().all(|point| point.error > 0.0)],
            series,
            range: None,
        });
    }
    Ok(render("Pruning", panels)?)
}
