//! An axis, linear or logarithmic, with labels over its whole range.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;

/// More labels than this would overlap.
const MOST_LABELS: usize = 7;

pub(super) struct Axis {
    pub range: Range<f64>,
    pub log: bool,
}

impl Axis {
    /// The finest round numbers of which few enough lie in the range.
    fn log_labels(&self) -> Vec<f64> {
        let decades =
            self.range.start.log10().floor() as i32..=self.range.end.log10().ceil() as i32;
        let labels = |digits: &[f64], every: usize| -> Vec<f64> {
            let all = decades
                .clone()
                .step_by(every)
                .flat_map(|decade| digits.iter().map(move |digit| digit * 10f64.powi(decade)));
            all.filter(|value| self.range.contains(value)).collect()
        };
        let fine = [&[1.0, 1.5, 2.0, 3.0, 5.0, 7.0][..], &[1.0, 2.0, 5.0], &[1.0, 3.0]]
            .map(|digits| labels(digits, 1));
        let coarse = (1..).map(|every| labels(&[1.0], every));
        fine.into_iter()
            .chain(coarse)
            .find(|labels| labels.len() <= MOST_LABELS)
            .unwrap_or_default()
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, pixels: (i32, i32)) -> i32 {
        let place = |value: f64| if self.log { value.ln() } else { value };
        RangedCoordf64::from(place(self.range.start)..place(self.range.end))
            .map(&place(*value), pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if self.log {
            self.log_labels()
        } else {
            RangedCoordf64::from(self.range()).key_points(hint)
        }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        // Going through f32 drops the rounding error of a tick.
        match *value as f32 {
            value if value.abs() < 1e-9 && !self.log => "0".into(),
            value if self.log && !(1e-3..1e5).contains(&value) => format!("{value:e}"),
            value => value.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_axis_has_labels_near_both_ends_whatever_its_range() {
        for range in [0.27..0.9, 0.004..37.0, 5.3..384.0, 2e-7..0.03, 1e-20..1e20] {
            let labels = Axis { range: range.clone(), log: true }.log_labels();
            let share = |value: f64| (value / range.start).ln() / (range.end / range.start).ln();
            assert!((3..=MOST_LABELS).contains(&labels.len()), "{range:?}: {labels:?}");
            assert!(
                share(labels[0]) < 0.25 && share(labels[labels.len() - 1]) > 0.75,
                "{labels:?}"
            );
        }
    }
}
