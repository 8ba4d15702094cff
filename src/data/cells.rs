//! What the text of one cell can mean.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;

use super::Decimal;

/// What people write for a missing value, in any letter case.
const MISSING: [&str; 7] = ["", "?", "na", "n/a", "#n/a", "nan", "null"];
/// The words for false and for true.
pub(super) const BOOLEANS: [[&str; 2]; 4] =
    [["false", "true"], ["no", "yes"], ["f", "t"], ["n", "y"]];
const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

pub(super) fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|word| word.eq_ignore_ascii_case(cell))
}

pub(super) fn boolean(cell: &str, decimal: Decimal) -> Option<bool> {
    let word = folded(cell);
    let named = BOOLEANS.iter().find_map(|pair| pair.iter().position(|name| *name == word));
    let number = || decimal.parse(cell).filter(|value| [0.0, 1.0].contains(value));
    named.map(|place| place == 1).or_else(|| number().map(|value| value == 1.0))
}

/// Such as 2024-01-31, 1/31/24, 31 Jan 2024 or 12:30.
pub(super) fn is_date_or_time(cell: &str) -> bool {
    let lower = cell.to_lowercase();
    let parts = Vec::from_iter(lower.split(['-', '/', '.', ',', ' ']));
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let starts_with_digit = |part: &str| part.starts_with(|letter: char| letter.is_ascii_digit());
    let is_month =
        |part: &&str| part.len() < 10 && MONTHS.iter().any(|month| part.starts_with(month));
    let in_numbers = match parts[..] {
        [year, month] => is_digits(year) && is_digits(month) && [year.len(), month.len()] == [4, 2],
        [first, second, third, ..] => {
            is_digits(first) && is_digits(second) && starts_with_digit(third)
        }
        _ => false,
    };
    let with_month = parts.iter().any(is_month) && parts.iter().any(|part| is_digits(part));
    let has_clock = parts
        .iter()
        .filter_map(|part| part.split_once(':'))
        .any(|(hours, rest)| is_digits(hours) && starts_with_digit(rest));
    in_numbers || with_month || has_clock
}

/// What follows the number in a cell such as `5 kg`.
pub(super) fn suffix(cell: &str, decimal: Decimal) -> Option<&str> {
    let (number, suffix) = cell.split_at(cell.find(char::is_alphabetic)?);
    decimal.parse(number.trim_end()).map(|_| suffix)
}

/// A number gets a decimal point, and loses a fraction of zeros. Codes such as 007 and 1.10 stay.
pub(super) fn label(cell: &str, decimal: Decimal) -> String {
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

/// A name or label without its letter case, its kinds of space, its Unicode form and a final stop.
pub(super) fn folded(text: &str) -> String {
    let text: String = text.nfkc().collect();
    text.trim_end_matches('.').split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase()
}

/// Finds names: as they are, or else in any spelling that folds to the same.
#[derive(Default)]
pub(super) struct Names<'a> {
    exact: HashMap<&'a str, Vec<usize>>,
    folded: HashMap<String, Vec<usize>>,
}

impl<'a> Names<'a> {
    pub(super) fn new(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut all = Self::default();
        for (index, name) in names.into_iter().enumerate() {
            all.exact.entry(name).or_default().push(index);
            all.folded.entry(folded(name)).or_default().push(index);
        }
        all
    }

    pub(super) fn find(&self, name: &str) -> &[usize] {
        self.exact.get(name).or_else(|| self.folded.get(&folded(name))).map_or(&[], Vec::as_slice)
    }
}

/// The first few names, for a message.
pub(super) fn listed(names: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let mut names = names.into_iter();
    let first: Vec<_> = names.by_ref().take(12).map(|name| format!("`{name}`")).collect();
    first.join(", ") + if names.next().is_some() { " and more" } else { "" }
}
