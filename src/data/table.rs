//! CSV files: their text, their header and their rows.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::cells::{Names, listed};
use super::layout::{Layout, Row, too_wide};
use super::numbers::{Decimal, Evidence};
use super::text::{self, MAX_TABLE_BYTES};
use crate::{Error, Result};

/// What a CSV file cannot say of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default)]
pub struct Format {
    /// A CSV file's decimal mark [default: as its numbers show]
    #[cfg_attr(feature = "cli", arg(long, ignore_case = true))]
    pub decimal: Option<Decimal>,
    /// Its text encoding, such as latin1 or windows-1252 [default: UTF-8, or UTF-16 with its mark]
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub encoding: Option<String>,
    /// It has no header row; its columns are then named `column 1`, `column 2` and so on
    #[cfg_attr(feature = "cli", arg(long))]
    pub no_header: bool,
}

/// A CSV file, gzipped or not. Commas, semicolons, tabs or bars may part its cells. Blank rows, and
/// title lines above the header, are passed over.
pub struct Table {
    path: PathBuf,
    text: String,
    layout: Layout,
    decimal: Option<Decimal>,
}

impl Table {
    /// Reads a file in UTF-8 with a header. With no `decimal`, its numbers must show their mark.
    pub fn read(path: impl AsRef<Path>, decimal: Option<Decimal>) -> Result<Self> {
        Self::open(path, &Format { decimal, ..Format::default() })
    }

    /// Reads a file in any format.
    pub fn open(path: impl AsRef<Path>, format: &Format) -> Result<Self> {
        let path = path.as_ref();
        let file = std::fs::File::open(path).map_err(Error::io(path))?;
        if file.metadata().map_err(Error::io(path))?.len() > MAX_TABLE_BYTES {
            return Err(Error::file(path, text::too_large()));
        }
        Self::from_reader(BufReader::new(file), path, format)
    }

    /// Reads a stream to its end. `name` stands for it in errors.
    pub fn from_reader(
        source: impl BufRead,
        name: impl AsRef<Path>,
        format: &Format,
    ) -> Result<Self> {
        let path = name.as_ref();
        let problem = |problem| Error::file(path, problem);
        let text = text::read(source, format.encoding.as_deref()).map_err(problem)?;
        let layout = Layout::find(&text, !format.no_header).map_err(problem)?;
        Ok(Self { path: path.into(), text, layout, decimal: format.decimal })
    }

    /// The columns' names. One that has none is empty.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.layout.header.cells()
    }

    pub(super) fn name(&self, column: usize) -> &str {
        self.layout.header.cell(column)
    }

    pub(super) fn index(&self) -> Names<'_> {
        Names::new(self.names())
    }

    pub(super) fn column(&self, names: &Names<'_>, name: &str) -> Result<usize> {
        let line = self.layout.header.line;
        match names.find(name) {
            [only] => Ok(*only),
            [] if line == 0 => Err(self.problem(format!(
                "there is no column `{name}`; with --no-header they are {}",
                listed(self.names())
            ))),
            [] => Err(self.problem(format!(
                "there is no column `{name}`; the header on line {line} has {}",
                listed(self.names())
            ))),
            _ => Err(self
                .problem(format!("the header on line {line} has more than one column `{name}`"))),
        }
    }

    pub(super) fn problem(&self, problem: String) -> Error {
        Error::file(&self.path, problem)
    }

    pub(super) fn bad_cell(&self, line: u64, column: usize, problem: &str) -> Error {
        self.problem(format!(
            "line {line}, column {} (`{}`): {problem}",
            column + 1,
            self.name(column)
        ))
    }

    /// The records below the header, blank ones too.
    pub(super) fn records(&self) -> impl Iterator<Item = Result<Row>> {
        let header = &self.layout.header;
        self.layout.records(&self.text).map(|row| {
            if row.width > header.width {
                Err(self.problem(too_wide(&row, header)))
            } else {
                Ok(row)
            }
        })
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = Result<Row>> {
        self.records().filter(|row| !row.as_ref().is_ok_and(Row::is_blank))
    }

    /// The decimal mark of these columns.
    pub(super) fn decimal(&self, columns: &[usize], expects_commas: bool) -> Result<Decimal> {
        if let Some(given) = self.decimal {
            return Ok(given);
        }
        let mut evidence = Evidence::default();
        let separator = self.layout.separator;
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
        // Semicolons go with decimal commas.
        evidence
            .verdict(expects_commas || separator == b';')
            .map_err(|problem| self.problem(problem))
    }
}
