//! One column's cells, counted, and from that what the column holds.

use std::collections::BTreeMap;

use super::Decimal;
use super::cells::{self, BOOLEANS, folded, is_missing, label};
use crate::nn::{Kind, Number};

/// The most classes or categories in a column. More than that are names or values.
pub const MAX_CLASSES: usize = 10_000;
/// Text with more values than this is taken for categories only on request.
const GUESSED_CATEGORIES: usize = 1000;
/// A target of whole numbers is taken for classes if it has no more than this many.
const GUESSED_CLASSES: usize = 20;
/// A column gets an origin if f32 would move a value by more than this share of its range.
const BLUR: f64 = 1e-4;

/// A cell that a message can point to.
#[derive(Clone)]
pub(super) struct Witness {
    pub line: u64,
    pub cell: String,
}

/// Why a column cannot be read safely.
pub(super) struct Doubt {
    pub witness: Witness,
    /// It follows the cell in a sentence.
    pub cause: String,
}

#[derive(Default)]
pub(super) struct Tally {
    /// The cells that are not missing.
    pub filled: usize,
    numbers: usize,
    has_fractions: bool,
    /// The least and the greatest number.
    range: Option<(f64, f64)>,
    /// The most that f32 moves a number.
    rounding: f64,
    /// The first number with each unit.
    units: Vec<(Option<char>, Witness)>,
    first_word: Option<Witness>,
    /// Each word's first line, up to the limit; and each number's, if `lists_numbers`.
    labels: BTreeMap<String, u64>,
    lists_numbers: bool,
}

impl Tally {
    pub(super) fn new(lists_numbers: bool) -> Self {
        Self { lists_numbers, ..Self::default() }
    }

    pub(super) fn see(&mut self, line: u64, cell: &str, decimal: Decimal) {
        let witness = || Witness { line, cell: cell.into() };
        let amount = decimal.parse_amount(cell);
        match amount {
            Some((value, unit)) => {
                let (least, most) = self.range.unwrap_or((value, value));
                self.range = Some((least.min(value), most.max(value)));
                self.rounding = self.rounding.max((value - f64::from(value as f32)).abs());
                self.has_fractions |= value.fract() != 0.0;
                self.numbers += 1;
                if self.units.iter().all(|(seen, _)| *seen != unit) {
                    self.units.push((unit, witness()));
                }
            }
            None if is_missing(cell) => return,
            None => drop(self.first_word.get_or_insert_with(witness)),
        }
        self.filled += 1;
        if (amount.is_none() || self.lists_numbers) && self.labels.len() <= MAX_CLASSES {
            self.labels.entry(label(cell, decimal)).or_insert(line);
        }
    }

    /// Whether it has both words and numbers, which only a list of both can tell apart.
    pub(super) fn needs_numbers_listed(&self) -> bool {
        !self.lists_numbers && self.numbers > 0 && self.numbers < self.filled
    }

    fn has_only_whole_numbers(&self) -> bool {
        self.numbers == self.filled && !self.has_fractions
    }

    /// Whether each row has a whole number of its own. The numbers must have been listed.
    pub(super) fn numbers_its_rows(&self) -> bool {
        self.has_only_whole_numbers() && self.labels.len() >= self.filled.min(MAX_CLASSES)
    }

    pub(super) fn has_few_whole_numbers(&self) -> bool {
        self.has_only_whole_numbers()
            && self.units.iter().all(|(unit, _)| unit.is_none())
            && self.labels.len() <= GUESSED_CLASSES.min(self.filled / 2).max(2)
    }

    /// Whether any words in it are strays.
    pub(super) fn is_numeric(&self, decimal: Decimal) -> bool {
        let different = self
            .labels
            .keys()
            .filter(|label| Decimal::Point.parse(label).or(decimal.parse(label)).is_some());
        2 * self.numbers >= self.filled || 2 * different.count() > self.labels.len()
    }

    pub(super) fn number(&self) -> Result<Number, Doubt> {
        if let Some(witness) = self.first_word.clone() {
            return Err(Doubt { witness, cause: "is not a finite number; correct it".into() });
        }
        if let [(_, first), (_, other), ..] = &self.units[..] {
            let cause = format!(
                "has another unit than `{}` on line {}; correct it",
                first.cell, first.line
            );
            return Err(Doubt { witness: other.clone(), cause });
        }
        let (least, most) = self.range.unwrap_or_default();
        let is_blurred =
            most > least && self.rounding.is_finite() && self.rounding > BLUR * (most - least);
        Ok(Number {
            origin: if is_blurred { least } else { 0.0 },
            unit: self.units.first().and_then(|(unit, _)| *unit),
        })
    }

    /// Fails if its text is not safely taken for categories or classes.
    pub(super) fn check_text(&self, decimal: Decimal) -> Result<(), Doubt> {
        let Some(witness) = self.first_word.clone() else { return Ok(()) };
        let different = self.labels.len();
        let most = |test: &dyn Fn(&str) -> bool| {
            2 * self.labels.keys().filter(|label| test(label)).count() > different
        };
        let suffix = cells::suffix(&witness.cell, decimal);
        let cause = if most(&cells::is_date_or_time) {
            "is a date or a time; turn it into a number".into()
        } else if different > 4
            && suffix.is_some()
            && most(&|label| cells::suffix(label, decimal) == suffix)
        {
            "is a number with a unit; remove the units".into()
        } else if different > GUESSED_CATEGORIES || different > (self.filled / 2).max(10) {
            let count = if different > MAX_CLASSES {
                format!("over {MAX_CLASSES}")
            } else {
                different.to_string()
            };
            format!(
                "is one of {count} different texts in {} rows, like a name or an identifier; group them",
                self.filled
            )
        } else {
            return Ok(());
        };
        Err(Doubt { witness, cause })
    }

    /// Its values as a feature. Spellings that fold alike are one category.
    pub(super) fn categories(&self) -> Result<Kind, String> {
        if self.labels.len() > MAX_CLASSES {
            return Err(format!("has more than {MAX_CLASSES} categories"));
        }
        let mut by_line = Vec::from_iter(&self.labels);
        by_line.sort_by_key(|(_, line)| std::cmp::Reverse(**line));
        let first_spellings = BTreeMap::from_iter(
            by_line.into_iter().map(|(label, _)| (folded(label), label.clone())),
        );
        let fits =
            |pair: &[&str; 2]| first_spellings.keys().all(|word| pair.contains(&word.as_str()));
        // A lone F may as well be one of F and M.
        let is_boolean = BOOLEANS.iter().any(fits) && first_spellings.len() == 2;
        Ok(if is_boolean {
            Kind::Boolean
        } else {
            Kind::Categories(first_spellings.into_values().collect())
        })
    }

    /// Its values as a target's classes, in order, numbers first.
    pub(super) fn classes(&self, as_they_are: bool) -> Result<Vec<String>, String> {
        if !(2..=MAX_CLASSES).contains(&self.labels.len()) {
            let found = if self.labels.len() < 2 {
                "fewer than 2".into()
            } else {
                format!("more than {MAX_CLASSES}")
            };
            return Err(format!("the target has {found} classes; choose another with --target"));
        }
        let mut all: Vec<_> = (self.labels.iter())
            .map(|(label, line)| {
                (label.parse().unwrap_or(f64::INFINITY), folded(label), label, line)
            })
            .collect();
        all.sort_by(|a, b| a.0.total_cmp(&b.0).then_with(|| a.1.cmp(&b.1)));
        if let Some([(.., a, first), (.., b, second)]) =
            all.windows(2).find(|pair| pair[0].1 == pair[1].1 && !as_they_are)
        {
            return Err(format!(
                "the labels `{a}` on line {first} and `{b}` on line {second} differ only in letter case, spaces, Unicode form or a final stop; make them the same, or keep both with --task classify"
            ));
        }
        Ok(all.into_iter().map(|(_, _, label, _)| label.clone()).collect())
    }
}
