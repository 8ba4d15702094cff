//! Centring and scaling a data set's features and targets.

use super::{Dataset, Features, Targets};
use crate::Element;
use crate::nn::{Kind, Preprocessing, TargetScaling};

/// The spread that a boolean or a category counts as having. Its own would make a rare one huge.
const INDICATOR_SPREAD: f64 = 0.5;

impl Dataset {
    /// What each feature's values count from.
    pub(crate) fn origins(&self) -> Vec<f64> {
        let origin =
            |kind: &Kind| if let Kind::Number(number) = kind { number.origin } else { 0.0 };
        match &self.columns {
            Some(columns) => columns.input_kinds().map(origin).collect(),
            None => vec![0.0; self.inputs()],
        }
    }

    /// What the target values count from.
    pub(crate) fn target_origin(&self) -> f64 {
        self.columns.as_ref().map_or(0.0, |columns| columns.values.origin)
    }

    /// Centres target values, and gives them a mean variance of 1.
    pub fn target_scaling(&self) -> Option<TargetScaling> {
        let Targets::Values(values) = &self.targets else { return None };
        let means = self.column_means(values, |_, value| value);
        let variances = self.column_means(values, |j, value| (value - means[j]).powi(2));
        let deviation = (variances.iter().sum::<f64>() / means.len() as f64).sqrt();
        Some(TargetScaling {
            mean: means.iter().map(|mean| mean + self.target_origin()).collect(),
            deviation: if deviation > 0.0 { deviation } else { 1.0 },
        })
    }

    /// Centres each feature. Pixels share one scale, which makes the brightest 1; other numbers each
    /// get unit variance. A constant one gets a scale of 0, as nothing can be learned about it.
    pub fn preprocessing(&self) -> Preprocessing {
        let (means, mut spreads) = match &self.features {
            Features::U8(pixels) => {
                let brightest = pixels.iter().copied().max().unwrap_or(0);
                (self.column_means(pixels, |_, value| value), vec![brightest.into(); self.inputs()])
            }
            Features::F32(values) => {
                let means = self.column_means(values, |_, value| value);
                let variances = self.column_means(values, |j, value| (value - means[j]).powi(2));
                (means, variances.into_iter().map(f64::sqrt).collect())
            }
        };
        let kinds = self.columns.iter().flat_map(|columns| columns.input_kinds());
        for (spread, kind) in spreads.iter_mut().zip(kinds) {
            if *spread > 0.0 && !matches!(kind, Kind::Number(_)) {
                *spread = INDICATOR_SPREAD;
            }
        }
        let scale = |spread: f64| Some(spread.recip() as f32).filter(|scale| scale.is_finite());
        let origins = self.origins();
        let exact = || means.iter().zip(&origins).map(|(mean, origin)| mean + origin);
        let needs_remainders = origins.iter().any(|&origin| origin != 0.0);
        let remainders = exact().map(|mean| mean - f64::from(mean as f32));
        Preprocessing {
            offset: exact().map(|mean| mean as f32).collect(),
            remainder: remainders.filter(|_| needs_remainders).collect(),
            scale: spreads.into_iter().map(|spread| scale(spread).unwrap_or(0.0)).collect(),
            centred: true,
            targets: None,
            columns: self.columns.clone(),
        }
    }

    /// Over the values that are not missing; 0 if all are.
    fn column_means<T: Element>(&self, values: &[T], term: impl Fn(usize, f64) -> f64) -> Vec<f64> {
        let width = values.len() / self.examples();
        let mut sums = vec![0.0; width];
        let mut counts = vec![self.examples(); width];
        for row in values.chunks(width) {
            for (j, (sum, value)) in sums.iter_mut().zip(row).enumerate() {
                match value.to_f64() {
                    value if value.is_nan() => counts[j] -= 1,
                    value => *sum += term(j, value),
                }
            }
        }
        sums.into_iter().zip(counts).map(|(sum, count)| sum / count.max(1) as f64).collect()
    }
}
