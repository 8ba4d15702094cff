//! Running variances of many values at once, by Welford's update.

#[derive(Clone, Default)]
pub(crate) struct Running {
    count: f64,
    /// Each value's mean, and the sum of its squared deviations.
    moments: Vec<[f64; 2]>,
}

impl Running {
    /// Takes in one sample of every value.
    pub(crate) fn add<T: Copy + Into<f64>>(&mut self, values: &[T]) {
        self.count += 1.0;
        self.moments.resize(values.len(), [0.0; 2]);
        for ([mean, squares], &value) in self.moments.iter_mut().zip(values) {
            let step = value.into() - *mean;
            *mean += step / self.count;
            *squares += step * (value.into() - *mean);
        }
    }

    /// Each value's unbiased variance, which is 0 after one sample.
    pub(crate) fn variances(&self) -> impl ExactSizeIterator<Item = f64> {
        self.moments.iter().map(|[_, squares]| squares / (self.count - 1.0).max(1.0))
    }
}
