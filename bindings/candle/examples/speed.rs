//! Times a LeNet-300-100 step on the custom ops against the same layer in candle's own, in turns.
//!
//!     RAYON_NUM_THREADS=1 cargo run --release -p sparse-vd-candle --example speed

#[path = "../tests/plain/mod.rs"]
mod plain;

use std::time::Instant;

use candle_core::{Device, ModuleT, Result, Tensor};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, loss};
use sparse_vd_candle::{Layer, Spec};

const WIDTHS: [usize; 4] = [784, 300, 100, 10];
const BATCH: usize = 100;

/// Returns a function that times some steps.
fn stepper(device: &Device, ours: bool) -> Result<impl FnMut() -> Result<f64>> {
    let layers = (0..)
        .zip(WIDTHS.windows(2))
        .map(|(seed, pair)| Layer::new(Spec::linear(pair[0], pair[1]), seed, device));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let settings = ParamsAdamW { lr: 1e-9, weight_decay: 0.0, ..ParamsAdamW::default() };
    let mut adam = AdamW::new(layers.iter().flat_map(Layer::vars).collect(), settings)?;
    let (input, labels) = (
        Tensor::randn(0f32, 1.0, (BATCH, WIDTHS[0]), device)?,
        Tensor::from_iter((0..BATCH as u32).map(|row| row % 10), device)?,
    );
    Ok(move || {
        let started = Instant::now();
        for _ in 0..10 {
            let (mut x, mut terms) = (input.clone(), Vec::new());
            for (index, layer) in layers.iter().enumerate() {
                let xi = || Tensor::randn(0f32, 1.0, (BATCH, WIDTHS[index + 1]), x.device());
                x = if ours {
                    layer.forward_t(&x, true)
                } else {
                    plain::forward(layer.parameters(), &x, &xi()?)
                }?;
                x = if index + 1 < layers.len() { x.relu()? } else { x };
                terms.push(if ours { layer.kl() } else { plain::kl(layer.parameters()) }?);
            }
            adam.backward_step(
                &(loss::cross_entropy(&x, &labels)?
                    + (Tensor::stack(&terms, 0)?.sum_all()? / 60_000.0)?)?,
            )?;
        }
        input.device().synchronize()?;
        Ok(started.elapsed().as_secs_f64() / 10.0)
    })
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let (mut ours, mut theirs) = (stepper(&device, true)?, stepper(&device, false)?);
    let mut rounds = (0..15).map(|_| Ok([ours()?, theirs()?])).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
    let [ours, theirs] = rounds[rounds.len() / 2];
    println!(
        "custom ops {:.2} ms, candle's own {:.2} ms: {:.2}x",
        1e3 * ours,
        1e3 * theirs,
        theirs / ours
    );
    Ok(())
}
