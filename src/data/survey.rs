//! Deciding what the columns of a new table are.

use serde::{Deserialize, Serialize};

use super::cells::{folded, is_missing, listed};
use super::tally::{Doubt, Tally};
use super::{Decimal, Table};
use crate::nn::{Columns, Kind, Number};
use crate::{Error, Result};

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
#[serde(default)]
pub struct TableOptions {
    /// The target's column; by default the last.
    pub target: Option<String>,
    /// By default text, or up to 20 whole numbers that repeat, are classes.
    pub task: Option<Task>,
    /// Columns that are not features.
    pub ignore: Vec<String>,
    /// Columns that hold categories, whatever they look like.
    pub categories: Vec<String>,
    /// Columns that hold numbers, even if they look like an index.
    pub numbers: Vec<String>,
}

/// What a table's columns were taken for.
#[derive(Clone, Debug)]
pub struct Survey {
    /// For [`Table::examples`], and for the model.
    pub columns: Columns,
    /// What the user should know of those decisions.
    pub notes: Vec<String>,
}

/// What the options say of a column.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Ignored,
    Target,
    Open,
    Categories,
    Numbers,
}

/// Such as pandas' `Unnamed: 0`, `id`, `row_id` or `PassengerId`.
fn is_named_like_an_index(name: &str) -> bool {
    const NAMES: [&str; 9] =
        ["index", "idx", "row", "rownames", "level_0", "no", "nr", "#", "...1"];
    let plain = folded(name);
    NAMES.contains(&plain.as_str())
        || plain.starts_with("unnamed: ")
        || plain.rsplit([' ', '_', '-', '.']).next() == Some("id")
        || name.ends_with("Id")
        || name.strip_suffix("ID").is_some_and(|stem| stem.ends_with(char::is_lowercase))
}

impl Table {
    /// The columns' names, without a saved index.
    pub fn value_columns(&self) -> impl Iterator<Item = &str> {
        self.names().filter(|name| !name.is_empty() && !name.starts_with("Unnamed: "))
    }

    /// The [`survey`](Self::survey)'s columns.
    pub fn columns(&self, options: &TableOptions) -> Result<Columns> {
        self.survey(options).map(|survey| survey.columns)
    }

    /// Decides which columns are the features and the target, and what each holds. A row index and
    /// an empty column are left out. Dates, identifiers and stray words are refused.
    pub fn survey(&self, options: &TableOptions) -> Result<Survey> {
        let (roles, target) = self.roles(options)?;
        let used =
            Vec::from_iter((0..roles.len()).filter(|&column| roles[column] != Role::Ignored));
        let decimal = self.decimal(&used, false)?;
        let lists_numbers = |column: usize| {
            matches!(roles[column], Role::Target | Role::Categories)
                || is_named_like_an_index(self.name(column))
        };
        let mut tallies =
            Vec::from_iter((0..roles.len()).map(|column| Tally::new(lists_numbers(column))));
        self.count(&mut tallies, &used, target, decimal)?;
        let mixed = Vec::from_iter(
            used.iter().copied().filter(|&column| tallies[column].needs_numbers_listed()),
        );
        if !mixed.is_empty() {
            mixed.iter().for_each(|&column| tallies[column] = Tally::new(true));
            self.count(&mut tallies, &mixed, target, decimal)?;
        }
        if tallies[target].filled == 0 {
            let name = self.name(target);
            return Err(
                self.problem(format!("it has no rows with a value of `{name}` below its header"))
            );
        }

        let mut columns = Columns {
            target: self.name(target).into(),
            decimal_commas: decimal == Decimal::Comma,
            ..Columns::default()
        };
        let [mut empty, mut indices, mut categorical] = [const { Vec::new() }; 3];
        for column in used.into_iter().filter(|&column| column != target) {
            let name = self.name(column);
            let tally = &tallies[column];
            if tally.filled == 0 {
                empty.push(name);
            } else if roles[column] == Role::Open
                && is_named_like_an_index(name)
                && tally.numbers_its_rows()
            {
                indices.push(name);
            } else {
                let kind = self.kind(column, roles[column], tally, decimal)?;
                categorical.extend(matches!(kind, Kind::Categories(_)).then_some(name));
                columns.features.push(name.into());
                columns.kinds.push(kind);
            }
        }
        if columns.features.is_empty() {
            return Err(self.problem("a table needs a feature and a target, parted by commas, semicolons or tabs; an index or an empty column is no feature".into()));
        }
        if columns.kinds.iter().all(|kind| *kind == Kind::PLAIN) {
            columns.kinds.clear();
        }
        (columns.values, columns.classes) =
            self.target(target, &tallies[target], options.task, decimal)?;

        let remarks = [
            (empty, "left out, as empty"),
            (indices, "left out, as an index (--numbers keeps it)"),
            (categorical, "read as categories"),
        ];
        let notes = remarks.into_iter().filter(|(names, _)| !names.is_empty());
        let notes = notes.map(|(names, remark)| format!("{remark}: {}", listed(names)));
        let unnamed = self
            .name(0)
            .is_empty()
            .then(|| "left out, as an index: the first column, which has no name".into());
        let notes = notes.chain(unnamed).collect();
        Ok(Survey { columns, notes })
    }

    /// Each column's role, and the target's column.
    fn roles(&self, options: &TableOptions) -> Result<(Vec<Role>, usize)> {
        let names = self.index();
        let mut roles = Vec::from_iter(
            self.names().map(|name| if name.is_empty() { Role::Ignored } else { Role::Open }),
        );
        let named = [
            (&options.categories, Role::Categories),
            (&options.numbers, Role::Numbers),
            (&options.ignore, Role::Ignored),
        ];
        for (list, role) in named {
            for name in list {
                roles[self.column(&names, name)?] = role;
            }
        }
        let target = match &options.target {
            Some(name) => self.column(&names, name)?,
            None => (roles.iter().rposition(|&role| role != Role::Ignored))
                .ok_or_else(|| self.problem("every column is ignored".into()))?,
        };
        roles[target] = Role::Target;
        Ok((roles, target))
    }

    /// Tallies these columns, over the rows that have a target.
    fn count(
        &self,
        tallies: &mut [Tally],
        columns: &[usize],
        target: usize,
        decimal: Decimal,
    ) -> Result<()> {
        // A first column with no name is a saved index.
        let unnamed =
            Vec::from_iter((1..tallies.len()).filter(|&column| self.name(column).is_empty()));
        for row in self.rows() {
            let row = row?;
            if let Some(&column) = unnamed.iter().find(|&&column| !row.cell(column).is_empty()) {
                return Err(self.bad_cell(row.line, column, "the column has no name"));
            }
            if !is_missing(row.cell(target)) {
                columns
                    .iter()
                    .for_each(|&column| tallies[column].see(row.line, row.cell(column), decimal));
            }
        }
        Ok(())
    }

    fn refusal(&self, column: usize, Doubt { witness, cause }: Doubt, flags: &str) -> Error {
        self.bad_cell(witness.line, column, &format!("`{}` {cause}, {flags}", witness.cell))
    }

    fn kind(&self, column: usize, role: Role, tally: &Tally, decimal: Decimal) -> Result<Kind> {
        let flags =
            "leave the column out with --ignore, or take it for categories with --categories";
        let refusal = |doubt| self.refusal(column, doubt, flags);
        if role == Role::Numbers || role == Role::Open && tally.is_numeric(decimal) {
            return tally.number().map(Kind::Number).map_err(refusal);
        }
        if role == Role::Open {
            tally.check_text(decimal).map_err(refusal)?;
        }
        let name = self.name(column);
        tally
            .categories()
            .map_err(|fault| self.problem(format!("`{name}` {fault}; leave it out with --ignore")))
    }

    /// How the target's numbers are read, or else its classes.
    fn target(
        &self,
        column: usize,
        tally: &Tally,
        task: Option<Task>,
        decimal: Decimal,
    ) -> Result<(Number, Option<Vec<String>>)> {
        let refusal =
            |doubt| self.refusal(column, doubt, "choose another --target, or give --task classify");
        let are_values = tally.is_numeric(decimal) && !tally.has_few_whole_numbers();
        if task.map_or(are_values, |task| task == Task::Regress) {
            return Ok((tally.number().map_err(refusal)?, None));
        }
        if task.is_none() {
            tally.check_text(decimal).map_err(refusal)?;
        }
        let classes = tally.classes(task.is_some()).map_err(|fault| self.problem(fault))?;
        Ok((Number::default(), Some(classes)))
    }
}
