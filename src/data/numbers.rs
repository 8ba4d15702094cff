//! Numbers as spreadsheets write them.

use serde::{Deserialize, Serialize};

/// What parts a number's whole from its fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Decimal {
    /// 1,234.5
    Point,
    /// 1.234,5
    Comma,
}

const UNITS: [char; 6] = ['$', '€', '£', '¥', '₹', '%'];

/// Whether the digits come in thousands, parted by this mark.
fn is_grouped(whole: &str, mark: char) -> bool {
    let mut groups = whole.trim_start_matches(['-', '+']).split(mark);
    let digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    groups.next().is_some_and(|first| {
        (1..=3).contains(&first.len()) && digits(first) && !first.starts_with('0')
    }) && groups.all(|group| group.len() == 3 && digits(group))
}

impl Decimal {
    /// A finite number.
    pub(super) fn parse(self, cell: &str) -> Option<f64> {
        let [mark, thousands] = if self == Self::Point { ['.', ','] } else { [',', '.'] };
        let plain = || {
            let (whole, fraction) = cell
                .split_once(mark)
                .map_or((cell, None), |(whole, fraction)| (whole, Some(fraction)));
            if whole.contains(thousands) && !is_grouped(whole, thousands) {
                return None;
            }
            let whole = whole.replace(thousands, "");
            fraction.map_or(whole.parse(), |fraction| format!("{whole}.{fraction}").parse()).ok()
        };
        let value: f64 =
            if self == Self::Point { cell.parse().ok().or_else(plain) } else { plain() }?;
        Some(value).filter(|value| value.is_finite())
    }

    /// A finite number, and the currency or percent sign that it may carry.
    pub(super) fn parse_amount(self, cell: &str) -> Option<(f64, Option<char>)> {
        if let Some(value) = self.parse(cell) {
            return Some((value, None));
        }
        let unit = cell.chars().find(|letter| UNITS.contains(letter))?;
        let (before, after) = cell.split_once(unit)?;
        let is_at_an_end = after.is_empty() || matches!(before, "" | "-" | "+");
        let value = self.parse(&format!("{}{}", before.trim(), after.trim()))?;
        is_at_an_end.then_some((value, Some(unit)))
    }
}

/// What a file's cells say of its decimal mark. Each cell is kept with its line.
#[derive(Default)]
pub(super) struct Evidence {
    /// A number that only a point explains, and one that only a comma does.
    only: [Option<(u64, String)>; 2],
    /// One such as 1.234, and one such as 1,234.
    doubtful: [Option<(u64, String)>; 2],
}

impl Evidence {
    pub(super) fn see(&mut self, line: u64, cell: &str) {
        if !cell.contains(',') && (self.only[0].is_some() || !cell.contains('.')) {
            return;
        }
        let place =
            match [Decimal::Point, Decimal::Comma].map(|mark| mark.parse_amount(cell).is_some()) {
                [true, false] => &mut self.only[0],
                [false, true] => &mut self.only[1],
                [true, true] => &mut self.doubtful[usize::from(cell.contains(','))],
                _ => return,
            };
        place.get_or_insert_with(|| (line, cell.into()));
    }

    /// Only a cell with a comma can then change the verdict.
    pub(super) fn shows_a_point(&self) -> bool {
        self.only[0].is_some()
    }

    /// A point is in doubt only where decimal commas are expected.
    pub(super) fn verdict(self, expects_commas: bool) -> Result<Decimal, String> {
        let [point, comma] = self.doubtful;
        // Dollars and pounds are written with commas between their thousands.
        let comma = comma.filter(|(_, cell)| !cell.trim_start_matches('-').starts_with(['$', '£']));
        match (self.only, comma.or(point.filter(|_| expects_commas))) {
            ([Some((first, point)), Some((second, comma))], _) => Err(format!(
                "line {first} has `{point}` with a decimal point, but line {second} has `{comma}` with a decimal comma"
            )),
            ([None, Some(_)], _) => Ok(Decimal::Comma),
            ([None, None], Some((line, cell))) => Err(format!(
                "`{cell}` on line {line} could mark decimals or thousands; give the file's decimal mark with --decimal comma or --decimal point"
            )),
            _ => Ok(Decimal::Point),
        }
    }
}
