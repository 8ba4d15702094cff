//! A data set on a device, from which batches are built and scored without the host.

use std::ops::Range;

use super::scoreboard::{BatchScores, Scoreboard};
use super::{Ends, Feed};
use crate::data::Dataset;
use crate::nn::{Draw, Sequential, Tape};
use crate::{Result, View};

/// Positions count along the current order of the examples.
#[derive(Debug)]
pub(crate) struct Batches<'a> {
    pub data: &'a Dataset,
    feed: Feed,
    pub scoreboard: Scoreboard<'a>,
}

impl<'a> Batches<'a> {
    /// The model takes the features in `columns`, or else all. It needs an order before it runs.
    pub(crate) fn new(
        model: Ends<'_>,
        data: &'a Dataset,
        columns: Option<&[usize]>,
        batch_size: usize,
    ) -> Result<Self> {
        let feed = Feed::of_columns(model, data, columns, batch_size)?;
        Ok(Self { data, feed, scoreboard: Scoreboard::new(model, data)? })
    }

    pub(crate) fn in_order(model: Ends<'_>, data: &'a Dataset, batch_size: usize) -> Result<Self> {
        let mut batches = Self::new(model, data, None, batch_size)?;
        batches.set_order(&Vec::from_iter(0..data.examples() as u32))?;
        Ok(batches)
    }

    pub(crate) fn set_order(&mut self, order: &[u32]) -> Result<()> {
        self.feed.set_order(order)?;
        self.scoreboard.set_order(order)
    }

    /// Scores a batch on the mean network's outputs, or on a sample's. Returns its input.
    pub(crate) fn run(
        &mut self,
        model: &mut Sequential,
        tape: &mut Tape,
        positions: Range<usize>,
        draw: Option<Draw>,
    ) -> Result<View<'_>> {
        let x = self.feed.batch(positions.clone())?;
        tape.forward(model, x, draw)?;
        let BatchScores { targets, scores } = self.scoreboard.batch(positions);
        tape.score(model, targets, scores)?;
        Ok(x)
    }
}
