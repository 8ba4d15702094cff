//! CSV files as data sets.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use super::layout::{Layout, Row, too_wide};
use super::numbers::{Decimal, Evidence};
use super::{Dataset, Features, Targets};
use crate::nn::Columns;
use crate::{Error, Result};

/// The largest CSV file: 2 GiB.
pub const MAX_TABLE_BYTES: u64 = 1 << 31;
/// The most classes in a table. More than that is a column of names or of values.
pub const MAX_CLASSES: usize = 10_000;
/// A target of whole numbers is taken for classes if it has no more than this many.
const GUESSED_CLASSES: usize = 20;
/// What people write for a missing value, in any letter case.
const MISSING: [&str; 9] = ["", "?", "na", "n/a", "#n/a", "nan", "null", "inf", "-inf"];

/// What is predicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// The target holds class labels
    Classify,
    /// The target holds numbers
    Regress,
}

/// How to take a table that no model has seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableOptions {
    /// The target's column; by default the last.
    pub target: Option<String>,
    /// By default text, or up to 20 whole numbers that repeat, are classes.
    pub task: Option<Task>,
    /// Columns that are not features.
    pub ignore: Vec<String>,
}

/// A CSV file with a header row, in UTF-8 or, with a byte-order mark, UTF-16. Commas, semicolons, tabs
/// or bars may part its cells. Blank rows, and title lines above the header, are passed over.
pub struct Table {
    path: PathBuf,
    text: String,
    layout: Layout,
    decimal: Option<Decimal>,
}

/// A name or label without its letter case, its kinds of space, its Unicode form and a final stop.
fn folded(text: &str) -> String {
    let text: String = text.nfkc().collect();
    text.trim_end_matches('.').split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase()
}

/// Finds names: as they are, or else in the only spelling that folds to the same.
struct Names<'a>(HashMap<&'a str, Vec<usize>>, HashMap<String, Vec<usize>>);

impl<'a> Names<'a> {
    fn new(names: impl Iterator<Item = &'a str>) -> Self {
        let mut all = Self(HashMap::new(), HashMap::new());
        for (index, name) in names.enumerate() {
            all.0.entry(name).or_default().push(index);
            all.1.entry(folded(name)).or_default().push(index);
        }
        all
    }

    fn find(&self, name: &str) -> &[usize] {
        self.0.get(name).or_else(|| self.1.get(&folded(name))).map_or(&[], Vec::as_slice)
    }
}

impl Table {
    /// Reads a file. With no `decimal`, its numbers must show their decimal mark.
    pub fn read(path: impl AsRef<Path>, decimal: Option<Decimal>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let file = std::fs::File::open(path).map_err(Error::io(path))?;
        let declared = file.metadata().map_err(Error::io(path))?.len();
        if declared > MAX_TABLE_BYTES
            || file.take(MAX_TABLE_BYTES + 1).read_to_end(&mut bytes).map_err(Error::io(path))?
                as u64
                > MAX_TABLE_BYTES
        {
            return Err(Error::file(
                path,
                format!("it is past the limit of {MAX_TABLE_BYTES} bytes"),
            ));
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed || text.contains('\0') {
            return Err(Error::file(
                path,
                "this is not UTF-8 text; save it as CSV in UTF-8, or give a folder of IDX files",
            ));
        }
        let layout = Layout::find(&text).map_err(|problem| Error::file(path, problem))?;
        Ok(Self { path: path.into(), text: text.into(), layout, decimal })
    }

    fn problem(&self, problem: String) -> Error {
        Error::file(&self.path, problem)
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.layout.header.cells()
    }

    fn column(&self, names: &Names<'_>, name: &str) -> Result<usize> {
        let line = self.layout.header.line;
        match names.find(name) {
            [only] => Ok(*only),
            [] => Err(self.problem(format!(
                "there is no column `{name}`; the header on line {line} has {}",
                listed(self.names())
            ))),
            _ => Err(self
                .problem(format!("the header on line {line} has more than one column `{name}`"))),
        }
    }

    fn rows(&self) -> impl Iterator<Item = Result<Row>> {
        let header = &self.layout.header;
        self.layout.rows(&self.text).map(|row| {
            if row.width > header.width {
                Err(self.problem(too_wide(&row, header)))
            } else {
                Ok(row)
            }
        })
    }

    fn bad_cell(&self, row: &Row, column: usize, problem: &str) -> Error {
        self.problem(format!(
            "line {}, column {} (`{}`): {problem}",
            row.line,
            column + 1,
            self.layout.header.cell(column)
        ))
    }

    fn cell<'a>(&self, row: &'a Row, column: usize) -> Result<&'a str> {
        let cell = row.cell(column);
        if MISSING.iter().any(|word| word.eq_ignore_ascii_case(cell)) {
            return Err(self.bad_cell(
                row,
                column,
                &if cell.is_empty() {
                    "the cell is empty".into()
                } else {
                    format!("`{cell}` is a missing or non-finite value")
                },
            ));
        }
        Ok(cell)
    }

    fn decimal(&self, columns: &[usize]) -> Result<Decimal> {
        if let Some(given) = self.decimal {
            return Ok(given);
        }
        let (mut evidence, separator) = (Evidence::default(), self.layout.separator);
        let has_commas = self.text.contains(if separator == b',' { '"' } else { ',' });
        if !has_commas && !self.text.contains('.') {
            return Ok(Decimal::Point);
        }
        for row in self.rows() {
            let row = row?;
            columns.iter().for_each(|&column| evidence.see(row.line, row.cell(column)));
            if evidence.shows_a_point() && !has_commas {
                break;
            }
        }
        evidence.verdict(separator).map_err(|problem| self.problem(problem))
    }

    /// Decides which columns are the features and the target, and what the classes are. A column
    /// with no name is left out if it is the first, as a saved index is, or if it is empty.
    pub fn columns(&self, options: &TableOptions) -> Result<Columns> {
        let (names, header) = (Names::new(self.names()), &self.layout.header);
        let mut used: Vec<_> = self.names().map(|name| !name.is_empty()).collect();
        options
            .ignore
            .iter()
            .try_for_each(|name| self.column(&names, name).map(|column| used[column] = false))?;
        let last = || {
            used.iter()
                .rposition(|&used| used)
                .ok_or_else(|| self.problem("every column is ignored".into()))
        };
        let target = options.target.as_ref().map_or_else(last, |name| self.column(&names, name))?;
        used[target] = false;
        let features: Vec<_> = (0..header.width).filter(|&column| used[column]).collect();
        if features.is_empty() {
            return Err(self.problem(
                "a table needs a feature and a target, parted by commas, semicolons or tabs".into(),
            ));
        }
        let (decimal, mut labels) =
            (self.decimal(&[&features[..], &[target]].concat())?, BTreeMap::new());
        let (mut count, mut numbers, mut whole) = (0, 0, true);
        let unnamed =
            Vec::from_iter((1..header.width).filter(|&column| header.cell(column).is_empty()));
        for row in self.rows() {
            let row = row?;
            if let Some(&column) = unnamed.iter().find(|&&column| !row.cell(column).is_empty()) {
                return Err(self.bad_cell(&row, column, "the column has no name"));
            }
            let cell = self.cell(&row, target)?;
            let number = decimal.parse(cell);
            (count, numbers, whole) = (
                count + 1,
                numbers + usize::from(number.is_some()),
                whole && number.is_none_or(|own| own.fract() == 0.0),
            );
            if labels.len() <= MAX_CLASSES {
                labels.entry(label(cell, decimal)).or_insert(row.line);
            }
        }
        // Among numbers, a stray word is a fault, which reading them as values reports.
        let few =
            whole && numbers == count && labels.len() <= GUESSED_CLASSES.min(count / 2).max(2);
        let classify =
            options.task.map_or(2 * numbers <= count || few, |task| task == Task::Classify);
        let classes = classify.then(|| self.classes(labels, options.task.is_some())).transpose()?;
        Ok(Columns {
            features: features.into_iter().map(|column| header.cell(column).into()).collect(),
            target: header.cell(target).into(),
            classes,
        })
    }

    /// Puts the labels in order, numbers first.
    fn classes(&self, labels: BTreeMap<String, u64>, as_they_are: bool) -> Result<Vec<String>> {
        if !(2..=MAX_CLASSES).contains(&labels.len()) {
            let found = if labels.len() < 2 {
                "fewer than 2".into()
            } else {
                format!("more than {MAX_CLASSES}")
            };
            return Err(self.problem(if labels.is_empty() {
                "it has no rows below its header".into()
            } else {
                format!("the target has {found} classes; choose another with --target")
            }));
        }
        let mut all: Vec<_> = labels
            .into_iter()
            .map(|(label, line)| {
                (label.parse().unwrap_or(f64::INFINITY), folded(&label), label, line)
            })
            .collect();
        all.sort_by(|a, b| a.0.total_cmp(&b.0).then_with(|| a.1.cmp(&b.1)));
        if let Some([(.., a, first), (.., b, second)]) =
            all.windows(2).find(|pair| pair[0].1 == pair[1].1 && !as_they_are)
        {
            return Err(self.problem(format!("the labels `{a}` on line {first} and `{b}` on line {second} differ only in letter case, spaces, Unicode form or a final stop; make them the same, or keep both with --task classify")));
        }
        Ok(all.into_iter().map(|(_, _, label, _)| label).collect())
    }

    /// The examples, with these columns found by name, in any order and letter case. The others are
    /// passed over, and so is the target unless it is wanted.
    pub fn dataset(&self, columns: &Columns, with_targets: bool) -> Result<Dataset> {
        let (names, width) = (Names::new(self.names()), columns.features.len());
        let wanted = columns.features.iter().chain(with_targets.then_some(&columns.target));
        let places = wanted.map(|name| self.column(&names, name)).collect::<Result<Vec<_>>>()?;
        let (decimal, classes) = (
            self.decimal(&places)?,
            columns.classes.as_ref().map(|all| (all, Names::new(all.iter().map(String::as_str)))),
        );
        let (mut features, mut values, mut labels) = (Vec::new(), Vec::new(), Vec::new());
        for row in self.rows() {
            let row = row?;
            let number = |column: usize, advice: &str| {
                let parsed = decimal
                    .parse(row.cell(column))
                    .map(|own| own as f32)
                    .filter(|own| own.is_finite());
                parsed.map_or_else(
                    || {
                        Err(self.bad_cell(
                            &row,
                            column,
                            &format!(
                                "`{}` is not a finite number; {advice}",
                                self.cell(&row, column)?
                            ),
                        ))
                    },
                    Ok,
                )
            };
            let advice =
                if features.is_empty() && row.cells().all(|cell| decimal.parse(cell).is_none()) {
                    "if this line is the header, remove the lines above it"
                } else {
                    "correct it, or leave the column out with --ignore"
                };
            places[..width]
                .iter()
                .try_for_each(|&column| number(column, advice).map(|own| features.push(own)))?;
            match (places.get(width), &classes) {
                (Some(&column), None) => {
                    values.push(number(column, "correct it, or give --task classify")?)
                }
                (Some(&column), Some((all, classes))) => {
                    match classes.find(&label(self.cell(&row, column)?, decimal)) {
                        [only] => labels.push(*only as u32),
                        _ => {
                            return Err(self.bad_cell(
                                &row,
                                column,
                                &format!(
                                    "`{}` is none of the model's classes, {}",
                                    row.cell(column),
                                    listed(all.iter().map(String::as_str))
                                ),
                            ));
                        }
                    }
                }
                (None, _) => {}
            }
        }
        if features.is_empty() {
            return Err(self.problem("it has no rows below its header".into()));
        }
        let targets = match classes {
            _ if !with_targets => Targets::Unknown,
            Some(_) => Targets::Labels(labels),
            None => Targets::Values(values),
        };
        let shape = [features.len() / width, width];
        Ok(Dataset {
            columns: Some(columns.clone()),
            ..Dataset::new(Features::F32(features), shape, targets)?
        })
    }
}

/// A number gets a decimal point, and loses a fraction of zeros. Codes such as 007 and 1.10 stay.
fn label(cell: &str, decimal: Decimal) -> String {
    let mark = if decimal == Decimal::Point { '.' } else { ',' };
    match cell.split_once(mark).filter(|_| decimal.parse(cell).is_some()) {
        Some((whole, fraction))
            if !whole.is_empty() && fraction.bytes().all(|digit| digit == b'0') =>
        {
            whole.into()
        }
        Some((whole, fraction)) => format!("{whole}.{fraction}"),
        None => cell.into(),
    }
}

fn listed<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let first: Vec<_> = names.by_ref().take(12).map(|name| format!("`{name}`")).collect();
    first.join(", ") + if names.next().is_some() { " and more" } else { "" }
}
