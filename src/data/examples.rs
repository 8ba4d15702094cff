//! A table's rows as a model's examples.

use super::cells::{self, Names, is_missing, label, listed};
use super::layout::Row;
use super::{Dataset, Decimal, Features, Table, Targets};
use crate::Result;
use crate::memory::require_free;
use crate::nn::{Columns, Kind, Number};

/// A table's rows, and what reading them took.
#[derive(Clone, Debug)]
pub struct Examples {
    /// A missing feature is NaN here. A model fills it with the mean of its training rows.
    pub data: Dataset,
    /// What was filled in or left out.
    pub notes: Vec<String>,
    /// For each record with no value at all, the examples that come before it.
    pub blank_records: Vec<usize>,
}

/// Reads one feature column.
struct Reader<'a> {
    column: usize,
    kind: &'a Kind,
    categories: Names<'a>,
    missing: usize,
    unknown: usize,
}

impl<'a> Reader<'a> {
    fn new(column: usize, kind: &'a Kind) -> Self {
        let categories = match kind {
            Kind::Categories(categories) => Names::new(categories.iter().map(String::as_str)),
            _ => Names::default(),
        };
        Self { column, kind, categories, missing: 0, unknown: 0 }
    }

    fn read(
        &mut self,
        cell: &str,
        decimal: Decimal,
        features: &mut Vec<f32>,
    ) -> Result<(), String> {
        let start = features.len();
        features.resize(start + self.kind.width(), f32::NAN);
        let features = &mut features[start..];
        match self.kind {
            _ if is_missing(cell) => self.missing += 1,
            Kind::Number(number) => features[0] = value(cell, *number, decimal)?,
            Kind::Boolean => {
                let truth = cells::boolean(cell, decimal)
                    .ok_or_else(|| format!("`{cell}` is neither true nor false"))?;
                features[0] = truth.into();
            }
            Kind::Categories(_) => match self.categories.find(&label(cell, decimal)) {
                [category, ..] => {
                    features.fill(0.0);
                    features[*category] = 1.0;
                }
                [] => self.unknown += 1,
            },
        }
        Ok(())
    }
}

/// A cell's distance from its column's origin.
fn value(cell: &str, number: Number, decimal: Decimal) -> Result<f32, String> {
    let not_finite = || format!("`{cell}` is not a finite number");
    let (value, unit) = decimal.parse_amount(cell).ok_or_else(not_finite)?;
    // A currency may be left off, but 0.5 may as well be 50% as 0.5%.
    if unit != number.unit && (unit.is_some() || number.unit == Some('%')) {
        let wanted = number.unit.map_or("none".into(), |unit| format!("`{unit}`"));
        return Err(format!(
            "`{cell}` has another unit than the model's column, which has {wanted}"
        ));
    }
    Some((value - number.origin) as f32).filter(|value| value.is_finite()).ok_or_else(not_finite)
}

impl Table {
    /// The [`examples`](Self::examples)' data.
    pub fn dataset(&self, columns: &Columns, with_targets: bool) -> Result<Dataset> {
        self.examples(columns, with_targets).map(|examples| examples.data)
    }

    /// The examples, with these columns found by name, in any order and letter case. The others are
    /// passed over, and so is the target unless it is wanted. Then a row without one is left out.
    pub fn examples(&self, columns: &Columns, with_targets: bool) -> Result<Examples> {
        let names = self.index();
        let wanted = columns.features.iter().chain(with_targets.then_some(&columns.target));
        let places = wanted.map(|name| self.column(&names, name)).collect::<Result<Vec<_>>>()?;
        let target = places.get(columns.features.len()).copied();
        let decimal = self.decimal(&places, columns.decimal_commas)?;
        let width = columns.input_kinds().count();
        if width > places.len() {
            let bytes = (self.rows().count() * size_of::<f32>()).saturating_mul(width);
            require_free(format_args!("a table with {width} features and categories"), bytes)?;
        }

        let mut readers = Vec::from_iter(
            places.iter().zip(columns.each_kind()).map(|(&column, kind)| Reader::new(column, kind)),
        );
        let classes = Names::new(columns.classes.iter().flatten().map(String::as_str));
        let mut targets = match columns.classes {
            _ if !with_targets => Targets::Unknown,
            Some(_) => Targets::Labels(Vec::new()),
            None => Targets::Values(Vec::new()),
        };
        let mut features = Vec::new();
        let mut blank_records = Vec::new();
        let mut without_target = 0;
        for row in self.records() {
            let row = row?;
            if row.is_blank() {
                blank_records.push(features.len() / width.max(1));
            } else if target.is_some_and(|column| is_missing(row.cell(column))) {
                without_target += 1;
            } else {
                for reader in &mut readers {
                    let outcome = reader.read(row.cell(reader.column), decimal, &mut features);
                    outcome.map_err(|fault| self.bad_cell(row.line, reader.column, &fault))?;
                }
                if let Some(column) = target {
                    add_target(&mut targets, &row, column, columns, &classes, decimal)
                        .map_err(|fault| self.bad_cell(row.line, column, &fault))?;
                }
            }
        }
        if features.is_empty() {
            return Err(self.problem("it has no rows with values below its header".into()));
        }

        let shape = [features.len() / width, width];
        let data = Dataset {
            features: Features::F32(features),
            targets,
            shape,
            image: [width, 1, 1],
            columns: Some(columns.clone()),
        };
        let mut notes = Vec::from_iter(self.filling(&readers, |reader| reader.missing, "missing"));
        notes.extend(self.filling(&readers, |reader| reader.unknown, "of an unknown category"));
        notes.extend(
            (without_target > 0)
                .then(|| format!("rows left out, with no `{}`: {without_target}", columns.target)),
        );
        Ok(Examples { data, notes, blank_records })
    }

    fn filling(
        &self,
        readers: &[Reader<'_>],
        count: fn(&Reader<'_>) -> usize,
        why: &str,
    ) -> Option<String> {
        let cells: usize = readers.iter().map(count).sum();
        let names = readers
            .iter()
            .filter(|reader| count(reader) > 0)
            .map(|reader| self.name(reader.column));
        (cells > 0).then(|| {
            format!(
                "cells {why}, and filled with the training rows' mean: {cells}, in {}",
                listed(names)
            )
        })
    }
}

fn add_target(
    targets: &mut Targets,
    row: &Row,
    column: usize,
    columns: &Columns,
    classes: &Names<'_>,
    decimal: Decimal,
) -> Result<(), String> {
    let cell = row.cell(column);
    match targets {
        Targets::Values(values) => values.push(value(cell, columns.values, decimal)?),
        Targets::Labels(labels) => match classes.find(&label(cell, decimal)) {
            [only] => labels.push(*only as u32),
            _ => {
                let known = listed(columns.classes.iter().flatten());
                return Err(format!("`{cell}` is none of the model's classes, {known}"));
            }
        },
        Targets::Unknown => {}
    }
    Ok(())
}
