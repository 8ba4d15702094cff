//! The element-wise and row-wise ops against the reference.

use super::rig::{Rig, Slot, Tolerance};
use super::state::{LayerState, State};
use super::{Failure, NOISE, pruning};
use crate::ops::{
    Convolution, Distribution, Divergence, FillNoise, ForwardMean, Gather, Kl, KlBackward,
    Operands, OutputNoise, Posterior, Prepare, PrepareBackward, Prior, SampleWeights, Score,
    Update, UpdatePosterior, Variance,
};
use crate::reference::Matrix;
use crate::{Activation, DType, Loss, Result, Rule, Step, Threshold};

pub(super) type Pass = fn(&mut Rig, [usize; 2]) -> Result<(), Failure>;

pub(super) const ALL: [(&str, Pass); 11] = [
    ("prepare", prepare),
    ("prepare_backward", prepare_backward),
    ("kl", kl),
    ("count_kept", pruning::count_kept),
    ("prune_groups", pruning::prune_groups),
    ("update", update),
    ("update_posterior", update_posterior),
    ("sample_weights", sample_weights),
    ("fill_noise", fill_noise),
    ("gather", gather),
    ("score", score),
];

const RELATIVE: Tolerance = Tolerance::Each { relative: 1e-5, floor: 0.0 };
/// For sums of terms of size 1, which may cancel.
const ABSOLUTE: Tolerance = Tolerance::Each { relative: 1e-5, floor: 1.0 };

const RULES: [Rule; 2] = [Rule::ADAM, Rule::Sgd { momentum: 0.9 }];

fn masks() -> Result<[Option<Threshold>; 3]> {
    Ok([Some(Threshold::default()), Some(Threshold::new(-1.0)?), None])
}

pub(super) fn normals(rig: &mut Rig, shape: [usize; 2]) -> Result<Slot> {
    let values = rig.normals(shape, 1.0);
    rig.place(DType::F32, &values)
}

/// Weights whose `log_alpha` runs from far below the threshold to +∞.
pub(super) fn weights(rig: &mut Rig, shape: [usize; 2], spread: f64) -> Result<[Slot; 2]> {
    let log_sigma2 = rig.normals(shape, spread);
    let log_ratio = rig.normals(shape, spread);
    let signs = rig.integers(shape, -8..9).map(|value| value.clamp(-1.0, 1.0));
    let theta = Matrix::from_fn(shape, |i, j| {
        signs[[i, j]] * (log_ratio[[i, j]] + log_sigma2[[i, j]] / 2.0).exp()
    });
    Ok([rig.place(DType::F32, &theta)?, rig.place(DType::F32, &log_sigma2)?])
}

/// Parameters under one form of variance, with their mask.
struct Family {
    slots: [Slot; 2],
    variance: Variance,
    mask: Option<Threshold>,
}

impl Family {
    /// Tied spreads lie on both sides of their limit. A `shared` one has that shape.
    fn new(
        rig: &mut Rig,
        shape: [usize; 2],
        (variance, mask): (Variance, Option<Threshold>),
        shared: Option<[usize; 2]>,
        range: f64,
    ) -> Result<Self> {
        let mut slots = weights(rig, shape, if variance == Variance::Free { range } else { 2.0 })?;
        if let Some(shape) = shared {
            slots[1] = normals(rig, shape)?;
        }
        Ok(Self { slots, variance, mask })
    }

    /// Every form and mask, or for many weights just Sparse VD's.
    fn all(rig: &mut Rig, shape @ [rows, cols]: [usize; 2]) -> Result<Vec<Self>> {
        let free = masks()?.map(|mask| ((Variance::Free, mask), None));
        let tied =
            [None, Some([rows, 1]), Some([1, 1])].map(|shared| ((Variance::Tied, None), shared));
        let forms = free.into_iter().chain(tied).chain([((Variance::Softplus, None), None)]);
        forms
            .take(if rows * cols > 100_000 { 1 } else { 7 })
            .map(|(form, shared)| Self::new(rig, shape, form, shared, 6.0))
            .collect()
    }

    fn posterior(&self) -> Posterior<'_> {
        Posterior {
            theta: self.slots[0].view(),
            spread: self.slots[1].view(),
            variance: self.variance,
        }
    }
}

fn prepare(rig: &mut Rig, shape: [usize; 2]) -> Result<(), Failure> {
    for family in Family::all(rig, shape)? {
        let mut w = rig.blank(rig.dtype(), shape)?;
        let mut s = rig.blank(rig.noise_dtype(), shape)?;
        let operands = Operands { w: w.view_mut(), s: s.view_mut() };
        rig.device.prepare(Prepare {
            posterior: family.posterior(),
            mask: family.mask,
            operands,
        })?;
        rig.collect("w", &w, Tolerance::Exact)?;
        rig.collect("s", &s, RELATIVE)?;
    }
    Ok(())
}

fn prepare_backward(rig: &mut Rig, shape: [usize; 2]) -> Result<(), Failure> {
    for family in Family::all(rig, shape)? {
        let mut dw = normals(rig, shape)?;
        let mut ds = normals(rig, shape)?;
        let d_theta = dw.view_mut();
        let d_spread = ds.view_mut();
        rig.device.prepare_backward(PrepareBackward {
            posterior: family.posterior(),
            mask: family.mask,
            d_theta,
            d_spread,
        })?;
        rig.collect(
            "d_theta",
            &dw,
            if family.variance == Variance::Tied { ABSOLUTE } else { Tolerance::Exact },
        )?;
        rig.collect("d_spread", &ds, RELATIVE)?;
    }
    Ok(())
}

/// The value, gradients on their own, and gradients added to others.
fn kl(rig: &mut Rig, shape @ [rows, cols]: [usize; 2]) -> Result<(), Failure> {
    let gaussian = Prior::Gaussian { scale: 1.5 };
    let untied = [Variance::Free, Variance::Softplus]
        .map(|variance| [(variance, Prior::LogUniform), (variance, gaussian)]);
    let tied = [Prior::LogUniform, Prior::Cubic, Prior::Bound].map(|prior| (Variance::Tied, prior));
    for (variance, prior) in
        untied.concat().into_iter().chain(tied).take(if rows * cols > 100_000 { 1 } else { 7 })
    {
        let family = Family::new(
            rig,
            shape,
            (variance, (variance == Variance::Free).then(Threshold::default)),
            None,
            3.5,
        )?;
        // The Gaussian prior goes without a centre under the free variance.
        let centre = normals(rig, shape)?;
        let is_centred = variance == Variance::Softplus && prior == gaussian;
        let centre = is_centred.then(|| centre.view());
        let divergence = Divergence { posterior: family.posterior(), prior, centre, factor: 0.75 };
        let mut workspace = rig.blank(DType::F64, Kl::WORKSPACE)?;
        let mut totals = rig.blank(DType::F64, [1, 2])?;
        rig.device.kl(Kl {
            divergence,
            mask: family.mask,
            workspace: workspace.view_mut(),
            totals: totals.view_mut(),
        })?;
        // At these sizes the tolerance is under one weight, so the kept count must be exact.
        rig.collect("totals", &totals, Tolerance::Each { relative: 1e-6, floor: 1.0 })?;
        for (accumulate, tolerance) in
            [(false, Tolerance::Each { relative: 2e-5, floor: 2e-2 }), (true, ABSOLUTE)]
        {
            let mut output =
                || if accumulate { normals(rig, shape) } else { rig.blank(DType::F32, shape) };
            let mut d_theta = (variance != Variance::Tied).then_some(output()?);
            let mut d_spread = output()?;
            rig.device.kl_backward(KlBackward {
                divergence,
                d_theta: d_theta.as_mut().map(Slot::view_mut),
                d_spread: d_spread.view_mut(),
                accumulate,
            })?;
            d_theta.iter().try_for_each(|slot| rig.collect("d_theta", slot, tolerance))?;
            rig.collect("d_spread", &d_spread, tolerance)?;
        }
    }
    Ok(())
}

fn update(rig: &mut Rig, shape: [usize; 2]) -> Result<(), Failure> {
    for (rule, [weight_decay, ceiling]) in RULES.into_iter().zip([[0.0, f32::INFINITY], [0.3, 0.5]])
    {
        let value = normals(rig, shape)?;
        let mut state = State::new(rig, value, rule)?;
        let gradient = normals(rig, shape)?;
        let step = Step { rule, learning_rate: 0.5, index: 2 };
        rig.device.update(Update {
            parameter: state.parameter(),
            gradient: gradient.view(),
            step,
            weight_decay,
            ceiling,
        })?;
        state.collect(rig, "value", ABSOLUTE)?;
    }
    Ok(())
}

fn update_posterior(rig: &mut Rig, shape: [usize; 2]) -> Result<(), Failure> {
    for (rule, mask) in RULES.into_iter().cycle().zip(masks()?) {
        let mut layer = LayerState::new(rig, shape, rule)?;
        let dw = normals(rig, shape)?;
        let ds = normals(rig, shape)?;
        rig.device.update_posterior(UpdatePosterior {
            d_theta: dw.view(),
            d_log_sigma2: ds.view(),
            update: layer.step(mask),
        })?;
        layer.collect(rig, ABSOLUTE)?;
    }
    Ok(())
}

fn sample_weights(rig: &mut Rig, shape: [usize; 2]) -> Result<(), Failure> {
    for with_mean in [true, false] {
        let w = rig.integers(shape, -2..3);
        let s = rig.integers(shape, 0..9).map(|s| s / 4.0);
        let mut out = rig.blank(if with_mean { rig.dtype() } else { rig.noise_dtype() }, shape)?;
        let mut weight_r = rig.blank(rig.noise_dtype(), shape)?;
        rig.device.sample_weights(SampleWeights {
            w: with_mean.then_some(rig.place(rig.dtype(), &w)?.view()),
            s: rig.place(rig.noise_dtype(), &s)?.view(),
            noise: NOISE,
            out: out.view_mut(),
            weight_r: weight_r.view_mut(),
        })?;
        rig.collect("out", &out, ABSOLUTE)?;
        rig.collect("weight_r", &weight_r, ABSOLUTE)?;
    }
    Ok(())
}

fn fill_noise(rig: &mut Rig, shape: [usize; 2]) -> Result<(), Failure> {
    for distribution in [Distribution::Normal, Distribution::Sign] {
        let mut out = rig.blank(rig.dtype(), shape)?;
        rig.device.fill_noise(FillNoise { noise: NOISE, distribution, out: out.view_mut() })?;
        rig.collect("out", &out, ABSOLUTE)?;
    }
    Ok(())
}

fn gather(rig: &mut Rig, shape @ [rows, cols]: [usize; 2]) -> Result<(), Failure> {
    for dtype in [DType::U8, DType::F32] {
        let source = rig.integers([11, cols], 0..256);
        let indices = rig.integers([rows, 1], 0..11);
        let offset = normals(rig, [1, cols])?;
        let scale = normals(rig, [1, cols])?;
        let mut out = rig.blank(rig.dtype(), shape)?;
        rig.device.gather(Gather {
            source: rig.place(dtype, &source)?.view(),
            indices: rig.place(DType::U32, &indices)?.view(),
            offset: offset.view(),
            scale: scale.view(),
            out: out.view_mut(),
        })?;
        rig.collect("out", &out, RELATIVE)?;
    }
    Ok(())
}

fn score(rig: &mut Rig, [rows, cols]: [usize; 2]) -> Result<(), Failure> {
    let shape = [rows, cols.max(1)];
    let labels = rig.integers([rows, 1], 0..shape[1] as i32);
    let values = rig.normals(shape, 1.0);
    let runs = [
        (Loss::CrossEntropy, rig.normals(shape, 2.0), true),
        // Ties, and logits that would overflow a plain exponential.
        (Loss::CrossEntropy, rig.integers(shape, -2..3).map(|logit| 1000.0 * logit), true),
        (Loss::CrossEntropy, rig.normals(shape, 2.0), false),
        (Loss::SquaredError, rig.normals(shape, 2.0), true),
        (Loss::SquaredError, rig.normals(shape, 2.0), false),
        (Loss::SquaredError, rig.normals(shape, 1.0), true),
        (Loss::Bernoulli, rig.normals(shape, 3.0), true),
        (Loss::Bernoulli, rig.integers(shape, -2..3).map(|logit| 1000.0 * logit), false),
    ];
    for (turn, (loss, outputs, with_gradient)) in runs.into_iter().enumerate() {
        let log_variance = normals(rig, [1, shape[1]])?;
        let mut shares = rig.blank(DType::F32, shape)?;
        let noisy = turn == 5;
        let targets = match loss {
            Loss::CrossEntropy => rig.place(DType::U32, &labels)?,
            Loss::SquaredError => rig.place(DType::F32, &values)?,
            Loss::Bernoulli => rig.place(DType::F32, &values.map(|value| value.clamp(0.0, 1.0)))?,
        };
        let mut scores = rig.blank(DType::F32, [rows, 2])?;
        let mut gradient = rig.blank(rig.dtype(), shape)?;
        rig.device.score(Score {
            loss,
            outputs: rig.place(DType::F32, &outputs)?.view(),
            targets: targets.view(),
            scores: scores.view_mut(),
            gradient: with_gradient.then(|| (0.25, gradient.view_mut())),
            noise: noisy.then(|| OutputNoise {
                log_variance: log_variance.view(),
                shares: Some(shares.view_mut()),
            }),
        })?;
        if noisy {
            rig.collect("shares", &shares, ABSOLUTE)?;
        }
        rig.collect("scores", &scores, ABSOLUTE)?;
        if with_gradient {
            rig.collect("gradient", &gradient, Tolerance::Each { relative: 1e-5, floor: 1e-2 })?;
        }
    }
    Ok(())
}

/// A convolution sets all sizes but the batch's.
pub(super) fn forward_mean(
    rig: &mut Rig,
    convolution: Option<Convolution>,
    [batch, outputs, inputs]: [usize; 3],
) -> Result<(), Failure> {
    let geometry = convolution.unwrap_or(Convolution::linear(inputs, outputs));
    let shape @ [channels, depth] = geometry.weights();
    // Each weight lies far from the threshold, on a random side of it.
    let size = (depth as f64).powf(-0.5);
    let theta = rig.normals(shape, size).map(|theta| theta + 0.01 * size * theta.signum());
    let theta = rig.place(DType::F32, &theta)?;
    let log_sigma2 = rig.integers(shape, 0..2).map(|is_kept| 10.0 - 50.0 * is_kept);
    let log_sigma2 = rig.place(DType::F32, &log_sigma2)?;
    let x = rig.normals([batch, geometry.input.iter().product()], 1.0);
    let x = rig.place(rig.dtype(), &x)?;
    let bias = normals(rig, [1, channels])?;
    let mut w = rig.blank(rig.dtype(), shape)?;
    let mut s = rig.blank(rig.noise_dtype(), shape)?;
    let mut y = rig.blank(DType::F32, [batch, geometry.output().iter().product()])?;
    rig.device.forward_mean(ForwardMean {
        weights: Prepare {
            posterior: Posterior::free(theta.view(), log_sigma2.view()),
            mask: Some(Threshold::default()),
            operands: Operands { w: w.view_mut(), s: s.view_mut() },
        },
        convolution,
        x: x.view(),
        bias: Some(bias.view()),
        activation: Activation::Relu,
        y: y.view_mut(),
    })?;
    rig.collect("y", &y, Tolerance::Product)
}
