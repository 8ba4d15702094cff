//! A training loop written by hand, on the embedded digits.

use sparse_vd::data::{Features, Targets};
use sparse_vd::ops::Gather;
use sparse_vd::optim::{RateSchedule, WarmUp};
use sparse_vd::{DType, Dataset, Device, Draw, Estimator, Optimizer, Rates, Result, Rule};
use sparse_vd::{Sequential, Split, Tape};

const BATCH: usize = 100;
const STEPS: u64 = 2000;

fn main() -> Result<()> {
    let device = Device::auto()?;
    let data = Dataset::digits(Split::Train)?;
    let (Features::U8(pixels), Targets::Labels(labels)) = (data.features(), data.targets()) else {
        unreachable!("the digits are labelled pixels")
    };
    let (examples, preprocessing) = (data.examples(), data.preprocessing());

    // The whole data set, preprocessed, stays on the device.
    let mut inputs = device.zeros(device.precision().dtype(), [examples, 64])?;
    device.gather(Gather {
        source: device.tensor(pixels, [examples, 64])?.view(),
        indices: device.tensor(&Vec::from_iter(0..examples as u32), [examples, 1])?.view(),
        offset: device.tensor(&preprocessing.offset, [1, 64])?.view(),
        scale: device.tensor(&preprocessing.scale, [1, 64])?.view(),
        out: inputs.view_mut(),
    })?;
    let labels = device.tensor(labels, [examples, 1])?;

    let mut model = Sequential::mlp(&device, &[64, 100, 10], 0)?;
    model.set_preprocessing(preprocessing)?;
    let mut tape = Tape::new(&model, Estimator::Lrt, BATCH)?;
    let mut optimizer = Optimizer::new(&model, Rule::ADAM)?;
    let mut scores = device.zeros(DType::F32, [examples, 2])?;
    for (step, first) in (0..STEPS).zip((0..examples).step_by(BATCH).cycle()) {
        let rows = first..first + BATCH;
        let x = inputs.view().rows(rows.clone());
        tape.sample(&mut model, x, Draw { index: step as u32, ..Draw::default() })?;
        tape.score(&model, labels.view().rows(rows.clone()), scores.view_mut().rows(rows))?;

        let learning_rate = 4e-3 * RateSchedule::Linear.factor(step, STEPS);
        let kl_weight = WarmUp::default().beta(step, STEPS) / examples as f64;
        optimizer.backward_and_step(
            &mut model,
            &mut tape,
            x,
            None,
            Rates { learning_rate, kl_weight },
        )?;
    }

    let error = model.evaluate(&Dataset::digits(Split::Test)?)?.error;
    println!("{:.1}% error at {:.0}x compression", 100.0 * error, model.summary()?.compression());
    Ok(())
}
