//! Trains a network that prunes itself, on the embedded digits, with candle's optimiser.

use candle_core::{Device, ModuleT, Tensor};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, loss};
use sparse_vd::data::{Features, Targets};
use sparse_vd::optim::{RateSchedule, WarmUp};
use sparse_vd::{Dataset, Split};
use sparse_vd_candle::{Layer, Spec};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCH: usize = 100;
const STEPS: u64 = 2000;

fn digits(split: Split, device: &Device) -> Result<(Tensor, Tensor)> {
    let data = Dataset::digits(split)?;
    let (Features::U8(pixels), Targets::Labels(labels)) = (data.features(), data.targets()) else {
        unreachable!("the digits are labelled pixels")
    };
    let x = Tensor::from_iter(pixels.iter().map(|&pixel| f32::from(pixel) / 16.0 - 0.3), device)?;
    Ok((x.reshape((labels.len(), 64))?, Tensor::new(&labels[..], device)?))
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let ((x, labels), (test_x, test_labels)) =
        (digits(Split::Train, &device)?, digits(Split::Test, &device)?);
    let layers = [
        Layer::new(Spec::linear(64, 100), 0, &device)?,
        Layer::new(Spec::linear(100, 10), 1, &device)?,
    ];
    let model =
        |x: &Tensor, train| layers[1].forward_t(&layers[0].forward_t(x, train)?.relu()?, train);
    let settings = ParamsAdamW { weight_decay: 0.0, ..ParamsAdamW::default() };
    let (mut adam, examples) =
        (AdamW::new(layers.iter().flat_map(Layer::vars).collect(), settings)?, labels.elem_count());

    for (step, first) in (0..STEPS).zip((0..examples - BATCH).step_by(BATCH).cycle()) {
        let nll = loss::cross_entropy(
            &model(&x.narrow(0, first, BATCH)?, true)?,
            &labels.narrow(0, first, BATCH)?,
        )?;
        let kl = ((layers[0].kl()? + layers[1].kl()?)?
            * (WarmUp::default().beta(step, STEPS) / examples as f64))?;
        adam.set_learning_rate(4e-3 * RateSchedule::Linear.factor(step, STEPS));
        adam.backward_step(&(nll + kl)?)?;
    }

    let wrong = model(&test_x, false)?
        .argmax(1)?
        .ne(&test_labels)?
        .to_dtype(candle_core::DType::F32)?
        .mean_all()?;
    let masked: Vec<f32> = layers
        .iter()
        .map(|layer| Ok(layer.values()?.masked(layer.spec())))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let kept = masked.iter().filter(|&&weight| weight != 0.0).count();
    println!(
        "{:.1}% error at {}x compression",
        100.0 * wrong.to_scalar::<f32>()?,
        masked.len() / kept.max(1)
    );
    Ok(())
}
