//! The model to beat: ridge or logistic regression, with its penalty and noise from 5-fold
//! cross-validation. It shares no code with the library.

use std::f64::consts::TAU;

use faer::linalg::solvers::Solve;
use faer::{Col, Mat, Side};
use sparse_vd::Dataset;
use sparse_vd::data::{Features, Targets};

const PENALTIES: [f64; 11] = [1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1e3];
const FOLDS: usize = 5;

struct Rows {
    /// Standardised, with a last column of ones.
    x: Mat<f64>,
    y: Col<f64>,
    are_classes: bool,
}

impl Rows {
    fn new(data: &Dataset, train: &Dataset) -> Self {
        let Features::F32(values) = data.features() else { unreachable!("tables hold numbers") };
        let scaling = train.preprocessing();
        let width = data.inputs();
        let feature = |row: usize, col: usize| match col < width {
            true => {
                f64::from((values[row * width + col] - scaling.offset[col]) * scaling.scale[col])
            }
            false => 1.0,
        };
        let target = |row: usize| match data.targets() {
            Targets::Labels(labels) => f64::from(labels[row]),
            Targets::Values(values) => f64::from(values[row]),
            Targets::Unknown => f64::NAN,
        };
        Self {
            x: Mat::from_fn(data.examples(), width + 1, feature),
            y: Col::from_fn(data.examples(), target),
            are_classes: matches!(data.targets(), Targets::Labels(_)),
        }
    }

    fn select(&self, wanted: impl Fn(usize) -> bool) -> Self {
        let rows = Vec::from_iter((0..self.y.nrows()).filter(|&row| wanted(row)));
        let x = Mat::from_fn(rows.len(), self.x.ncols(), |row, col| self.x[(rows[row], col)]);
        Self { x, y: Col::from_fn(rows.len(), |row| self.y[rows[row]]), ..*self }
    }

    /// Newton's method, whose first step solves a regression.
    fn fit(&self, penalty: f64) -> Col<f64> {
        let width = self.x.ncols();
        let diagonal = |i: usize| if i + 1 < width { penalty } else { 1e-6 };
        let prior = Mat::from_fn(width, width, |i, j| if i == j { diagonal(i) } else { 0.0 });
        let mut weights = Col::zeros(width);
        for _ in 0..if self.are_classes { 20 } else { 1 } {
            let mut means = &self.x * &weights;
            let mut weighted = self.x.clone();
            for row in (0..means.nrows()).filter(|_| self.are_classes) {
                means[row] = 1.0 / (1.0 + f64::exp(-means[row]));
                weighted
                    .row_mut(row)
                    .iter_mut()
                    .for_each(|value| *value *= means[row] * (1.0 - means[row]));
            }
            let gradient = self.x.transpose() * (means - &self.y) + &prior * &weights;
            let hessian = self.x.transpose() * weighted + &prior;
            weights -= hessian.llt(Side::Lower).expect("it is positive definite").solve(gradient);
        }
        weights
    }

    /// The summed squared errors, or the classes' summed NLL.
    fn loss(&self, weights: &Col<f64>) -> f64 {
        let outputs = &self.x * weights;
        let loss = |(&output, &y): (&f64, &f64)| match self.are_classes {
            true => output.max(0.0) - output * y + (-output.abs()).exp().ln_1p(),
            false => (output - y).powi(2),
        };
        outputs.iter().zip(self.y.iter()).map(loss).sum()
    }
}

/// Its NLL on the test rows. A classification has two classes.
pub fn test_nll(train: &Dataset, test: &Dataset) -> f64 {
    let rows = Rows::new(train, train);
    let of_fold = |penalty, fold| {
        let weights = rows.select(|row| row % FOLDS != fold).fit(penalty);
        rows.select(|row| row % FOLDS == fold).loss(&weights)
    };
    let validated = PENALTIES
        .map(|penalty| (penalty, (0..FOLDS).map(|fold| of_fold(penalty, fold)).sum::<f64>()));
    let (penalty, unseen_loss) =
        validated.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are some");
    let loss = Rows::new(test, train).loss(&rows.fit(penalty)) / test.examples() as f64;
    let noise = unseen_loss / train.examples() as f64;
    if rows.are_classes { loss } else { 0.5 * (loss / noise + (TAU * noise).ln()) }
}
