//! A data set's features on a device.

use std::ops::Range;

use super::Ends;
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
    order: Tensor,
    x: Tensor,
}

impl Feed {
    /// It starts in the data set's order.
    pub(crate) fn new(model: Ends<'_>, data: &Dataset, batch_size: usize) -> Result<Self> {
        Self::of_columns(model, data, None, batch_size)
    }

    /// For a model that takes the features in `columns`, or else all.
    pub(super) fn of_columns(
        model: Ends<'_>,
        data: &Dataset,
        columns: Option<&[usize]>,
        batch_size: usize,
    ) -> Result<Self> {
        let Ends { device, inputs, preprocessing, .. } = model;
        let examples = data.examples();
        let found = columns.map_or(data.inputs(), <[_]>::len);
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

    pub(super) fn set_order(&mut self, order: &[u32]) -> Result<()> {
        self.order.write(order)
    }

    /// The rows in every batch but the last.
    pub(crate) fn batch_size(&self) -> usize {
        self.x.view().height()
    }

    /// The positions of each batch.
    pub(crate) fn batches(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let examples = self.order.view().height();
        let size = self.batch_size();
        (0..examples).step_by(size).map(move |start| start..examples.min(start + size))
    }

    pub(crate) fn batch(&mut self, positions: Range<usize>) -> Result<View<'_>> {
        let indices = self.order.view().rows(positions);
        let mut x = self.x.view_mut().rows(0..indices.height());
        self.device.gather(Gather {
            source: self.features.view(),
            indices,
            offset: self.offset.view(),
            scale: self.scale.view(),
            out: x.reborrow(),
        })?;
        Ok(x.into_view())
    }

    /// The latest batch again, given its number of rows.
    #[cfg(feature = "laplace")]
    pub(crate) fn latest(&self, rows: usize) -> View<'_> {
        self.x.view().rows(0..rows)
    }
}
