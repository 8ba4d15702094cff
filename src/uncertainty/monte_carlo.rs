//! Samples of a network's outputs over a data set.

use std::ops::Range;

use crate::nn::{Sampler, Snapshot, rows_at_once};
use crate::train::Feed;
use crate::{Dataset, Device, Draw, Precision, Purpose, Result};

/// The most rows in a pass. Fewer examples go in several copies.
const ROWS: usize = 512;

/// Makes `samples` outputs of each example, or one if the network has no noise. `visit` gets some
/// examples, and rows of outputs that go round them as often as it takes.
pub(super) fn sample(
    device: &Device,
    model: &Snapshot,
    data: &Dataset,
    samples: usize,
    seed: u64,
    mut visit: impl FnMut(Range<usize>, &[f32]),
) -> Result<()> {
    let device = device.with_precision(Precision::F32)?;
    let rows = rows_at_once(&model.specs(), ROWS);
    let mut feed = Feed::new(model.ends_on(&device), data, rows)?;
    let copies = (rows / data.examples()).clamp(1, samples);
    let mut sampler = Sampler::new(&device, model, feed.batch_size(), copies)?;
    // Training has used the seed's own noise.
    let seed = Purpose::Prediction.key(seed, 0);
    for examples in feed.batches() {
        let draw = |index| Draw { seed, index, row_offset: examples.start as u32 };
        let x = feed.batch(examples.clone())?;
        sampler.sample(x, samples, draw, |outputs| visit(examples.clone(), outputs))?;
    }
    Ok(())
}
