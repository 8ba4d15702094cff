//! A data set's features on a device.

use std::ops::Range;

use crate::data::{Dataset, Features};
use crate::error::require;
use crate::nn::Preprocessing;
use crate::ops::Gather;
use crate::{Device, Result, Tensor, View};

/// Builds preprocessed batches, in the current order of the examples, without the host.
#[derive(Debug)]
pub(crate) struct Feed {
    device: Device,
    features: Tensor,
    offset: Tensor,
    scale: Tensor,
    pub order: Tensor,
    x: Tensor,
}

impl Feed {
    /// For a model of `inputs` features: those in `columns`, or else all.
    pub(crate) fn new(
        device: &Device,
        inputs: usize,
        preprocessing: Option<&Preprocessing>,
        data: &Dataset,
        columns: Option<&[usize]>,
        batch_size: usize,
    ) -> Result<Self> {
        let (examples, found) = (data.examples(), columns.map_or(data.inputs(), <[_]>::len));
        require!(found == inputs, "the data has {found} features, but the model takes {inputs}");
        let identity = Preprocessing::identity(inputs);
        let preprocessing = preprocessing.unwrap_or(&identity);
        require!(
            data.columns()
                .zip(preprocessing.columns.as_ref())
                .is_none_or(|(found, wanted)| found.meaning() == wanted.meaning()),
            "the data's columns or classes are not the model's; read the table with the model's columns"
        );
        let origins = data.origins();
        let origin = |input: usize| origins[columns.map_or(input, |columns| columns[input])];
        let offset = |input| (preprocessing.exact_offset(input) - origin(input)) as f32;
        let offsets = Vec::from_iter((0..inputs).map(offset));
        Ok(Self {
            device: device.clone(),
            features: match data.features() {
                Features::U8(values) => {
                    device.tensor(&data.columns_of(values, columns), [examples, inputs])?
                }
                Features::F32(values) => {
                    let mut values = data.columns_of(values, columns);
                    if values.iter().any(|value| value.is_nan()) {
                        require!(
                            preprocessing.centred,
                            "a feature is missing, and the model does not record the means of its training rows; fill the cell in"
                        );
                        let cells = values.to_mut().iter_mut().zip(offsets.iter().cycle());
                        cells
                            .filter(|(value, _)| value.is_nan())
                            .for_each(|(value, mean)| *value = *mean);
                    }
                    device.tensor(&values, [examples, inputs])?
                }
            },
            offset: device.tensor(&offsets, [1, inputs])?,
            scale: device.tensor(&preprocessing.scale, [1, inputs])?,
            order: device.tensor(&Vec::from_iter(0..examples as u32), [examples, 1])?,
            x: device.zeros(device.precision().dtype(), [batch_size.min(examples), inputs])?,
        })
    }

    pub(crate) fn batch(&mut self, positions: Range<usize>) -> Result<View<'_>> {
        let indices = self.order.view().rows(positions);
        let (source, offset, scale) = (self.features.view(), self.offset.view(), self.scale.view());
        let mut x = self.x.view_mut().rows(0..indices.shape()[0]);
        self.device.gather(Gather { source, indices, offset, scale, out: x.reborrow() })?;
        Ok(x.into_view())
    }

    /// The tensor whose first rows hold the latest batch.
    #[cfg(feature = "laplace")]
    pub(crate) fn latest(&self) -> &Tensor {
        &self.x
    }
}
