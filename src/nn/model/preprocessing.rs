//! How raw examples become a model's input, and its outputs become predictions.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::require;

/// Turns a raw example into a model's input: `(raw − offset − remainder) ⊙ scale`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    /// One per feature.
    pub offset: Vec<f32>,
    /// What each offset lacks in f32, if any feature needs more digits than that. Otherwise empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remainder: Vec<f64>,
    /// One per feature.
    pub scale: Vec<f32>,
    /// Whether the offsets are the means of the training rows, and so can fill missing features.
    #[serde(default = "format_1_is_centred")]
    pub centred: bool,
    /// For a regression on standardised targets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub targets: Option<TargetScaling>,
    /// For a model of a table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Columns>,
}

fn format_1_is_centred() -> bool {
    true
}

/// Turns a model's outputs into the targets' units: `output · deviation + mean`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TargetScaling {
    /// One per output.
    pub mean: Vec<f64>,
    /// All outputs share it, so that their errors keep their proportions.
    pub deviation: f64,
}

/// The columns of a [`Table`](crate::data::Table), and how each is read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns {
    /// In the model's order.
    pub features: Vec<String>,
    /// One for each of those. It is empty if all hold plain numbers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kinds: Vec<Kind>,
    /// The column to predict.
    pub target: String,
    /// How a regression's target is read.
    #[serde(default, skip_serializing_if = "Number::is_plain")]
    pub values: Number,
    /// Each class's label, unless it is a regression.
    pub classes: Option<Vec<String>>,
    /// Whether the table had decimal commas, so that a later `1.250` is in doubt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub decimal_commas: bool,
}

/// What a column holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// One feature.
    Number(Number),
    /// One feature, which is 1 for true and 0 for false.
    Boolean,
    /// A feature for each of these, which is 1 for the row's own and else 0.
    Categories(Vec<String>),
}

/// How a column of numbers is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Number {
    /// A [`Dataset`](crate::Dataset) holds each value's distance from this. It is 0 unless f32
    /// would blur the values' differences, as with timestamps.
    pub origin: f64,
    /// The currency or percent sign that the cells carry.
    pub unit: Option<char>,
}

impl Number {
    const PLAIN: Self = Self { origin: 0.0, unit: None };

    fn is_plain(&self) -> bool {
        *self == Self::PLAIN
    }
}

impl Kind {
    /// Numbers with no unit, from an origin of 0.
    pub const PLAIN: Self = Self::Number(Number::PLAIN);

    /// The features that the column gives.
    pub fn width(&self) -> usize {
        if let Self::Categories(categories) = self { categories.len() } else { 1 }
    }
}

impl Columns {
    /// The kind of each feature column.
    pub fn each_kind(&self) -> impl Iterator<Item = &Kind> {
        static PLAIN: Kind = Kind::PLAIN;
        self.kinds.iter().chain(std::iter::repeat(&PLAIN)).take(self.features.len())
    }

    /// The same columns, without what only suits one file's numbers.
    pub(crate) fn meaning(&self) -> Self {
        let without_origin = |number: Number| Number { origin: 0.0, ..number };
        let kinds = self.each_kind().map(|kind| match kind {
            Kind::Number(number) => Kind::Number(without_origin(*number)),
            other => other.clone(),
        });
        Self {
            kinds: kinds.collect(),
            values: without_origin(self.values),
            decimal_commas: false,
            ..self.clone()
        }
    }

    /// For each of the model's inputs, the kind of its column.
    pub(crate) fn input_kinds(&self) -> impl Iterator<Item = &Kind> {
        self.each_kind().flat_map(|kind| std::iter::repeat_n(kind, kind.width()))
    }

    fn fit(&self, inputs: usize, outputs: usize) -> bool {
        [0, self.features.len()].contains(&self.kinds.len())
            && self.each_kind().all(|kind| kind.width() > 0)
            && self.input_kinds().count() == inputs
            && self.classes.as_ref().is_none_or(|classes| classes.len() == outputs.max(2))
    }
}

impl Preprocessing {
    /// Leaves `features` values as they are.
    pub fn identity(features: usize) -> Self {
        Self {
            offset: vec![0.0; features],
            remainder: Vec::new(),
            scale: vec![1.0; features],
            centred: false,
            targets: None,
            columns: None,
        }
    }

    /// A feature's offset with its remainder.
    pub fn exact_offset(&self, feature: usize) -> f64 {
        f64::from(self.offset[feature]) + self.remainder.get(feature).unwrap_or(&0.0)
    }

    /// That of a model which takes only these features.
    pub(crate) fn of_features(&self, features: &[usize]) -> Self {
        let remainders = features.iter().filter_map(|&feature| self.remainder.get(feature));
        Self {
            offset: features.iter().map(|&feature| self.offset[feature]).collect(),
            remainder: remainders.copied().collect(),
            scale: features.iter().map(|&feature| self.scale[feature]).collect(),
            centred: self.centred,
            targets: self.targets.clone(),
            columns: None,
        }
    }

    pub(crate) fn check(&self, inputs: usize, outputs: usize) -> Result<()> {
        require!(
            [&self.offset, &self.scale].iter().all(
                |values| values.len() == inputs && values.iter().all(|value| value.is_finite())
            ) && [0, inputs].contains(&self.remainder.len())
                && self.remainder.iter().all(|value| value.is_finite()),
            "the preprocessing needs {inputs} finite offsets and scales"
        );
        require!(
            self.targets.as_ref().is_none_or(|TargetScaling { mean, deviation }| {
                mean.len() == outputs
                    && mean.iter().all(|mean| mean.is_finite())
                    && deviation.is_normal()
                    && *deviation > 0.0
            }),
            "the targets' scaling needs {outputs} finite means and a positive deviation"
        );
        require!(
            self.columns.as_ref().is_none_or(|columns| columns.fit(inputs, outputs)),
            "the table's names do not fit {inputs} inputs and {outputs} outputs"
        );
        Ok(())
    }
}
