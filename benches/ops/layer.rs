//! Every op on one layer's operands.

use sparse_vd::ops::*;
use sparse_vd::{DType, Noise, Result, Tensor, View, ViewMut};

use crate::recorder::{Recorder, Work};

const NOISE: Noise = Noise { key: 1, draw: 0, row_offset: 0 };
const STEP: Step = Step { rule: Rule::ADAM, learning_rate: 1e-9, index: 100 };
const RELU: Activation = Activation::Relu;

pub struct Bench<'a, 'b> {
    pub recorder: &'a mut Recorder<'b>,
    pub device: &'a Device,
    /// Whether to time the unfused forms too.
    pub unfused: bool,
    /// The batch, the outputs and the inputs.
    pub size: [usize; 3],
}

/// A parameter's value, gradient and two moments.
type State = [Tensor; 4];

fn parameter([value, gradient, first, second]: &mut State) -> (Parameter<'_>, View<'_>) {
    let (first_moment, second_moment) = (first.view_mut(), Some(second.view_mut()));
    (Parameter { value: value.view_mut(), first_moment, second_moment }, gradient.view())
}

fn update_posterior<'a>(
    state: &'a mut [State; 2],
    ready: &'a mut [Tensor; 2],
) -> UpdatePosterior<'a> {
    let ([(theta, dw), (log_sigma2, ds)], mask) =
        (state.each_mut().map(parameter), Some(Threshold::default()));
    UpdatePosterior {
        d_theta: dw,
        d_log_sigma2: ds,
        update: PosteriorStep {
            theta,
            log_sigma2,
            kl_weight: 1e-5,
            mask,
            step: STEP,
            operands: Some(operands(ready)),
        },
    }
}

fn operands([w, s]: &mut [Tensor; 2]) -> Operands<'_> {
    Operands { w: w.view_mut(), s: s.view_mut() }
}

/// The parameters, with their gradients.
fn posterior(
    [[theta, dw, ..], [log_sigma2, ds, ..]]: &mut [State; 2],
) -> (Posterior<'_>, [ViewMut<'_>; 2]) {
    (Posterior::free(theta.view(), log_sigma2.view()), [dw.view_mut(), ds.view_mut()])
}

fn divergence(posterior: Posterior<'_>) -> Divergence<'_> {
    Divergence { posterior, prior: Prior::LogUniform, centre: None, factor: 1e-5 }
}

fn chain(device: &Device, state: &mut [State; 2]) -> Result<()> {
    let (posterior, [d_theta, d_spread]) = posterior(state);
    device.prepare_backward(PrepareBackward {
        posterior,
        mask: Some(Threshold::default()),
        d_theta,
        d_spread,
    })
}

impl Bench<'_, '_> {
    fn time(&mut self, op: &str, work: Work, mut call: impl FnMut() -> Result<()>) {
        if op.ends_with("unfused") && !self.unfused {
            return;
        }
        let [batch, outputs, inputs] = self.size;
        let (name, wait) = (format!("{inputs}x{outputs}@{batch}/{op}"), || {
            self.device.synchronize().expect("the device works")
        });
        self.recorder.bench(&name, work, &mut || call().expect("the op runs"), &wait);
    }

    /// Values in [0.5, 1.5), which suit every operand and hide no zeros to skip.
    fn tensors<const N: usize>(&self, dtype: DType, shape: [usize; 2]) -> [Tensor; N] {
        let values: Vec<_> =
            (0..shape[0] * shape[1]).map(|at| 0.5 + (at % 997) as f32 / 997.0).collect();
        std::array::from_fn(|_| self.device.tensor_as(dtype, &values, shape).expect("it fits"))
    }

    /// "Unfused" is two plain products, and for the forward pass a fill of noise. It leaves out the
    /// passes that would square and combine, so it is a floor on what separate ops cost.
    pub fn products(&mut self) {
        let (device, [batch, outputs, inputs]) = (self.device, self.size);
        let dtype = device.precision().dtype();
        let ([x, mut dx], [g, r, mut y, mut saved]) =
            (self.tensors(dtype, [batch, inputs]), self.tensors(dtype, [batch, outputs]));
        let ([w, s], [mut dw, mut ds]) =
            (self.tensors(dtype, [outputs, inputs]), self.tensors(DType::F32, [outputs, inputs]));
        let [x, g, r, w, s] = [&x, &g, &r, &w, &s].map(Tensor::view);
        let work = Work::Flops(4 * batch * outputs * inputs);

        let mut forward = |w, sample: Option<Sample<'_>>| {
            device.forward(Forward {
                convolution: None,
                x,
                w,
                bias: None,
                sample,
                activation: RELU,
                y: y.view_mut(),
            })
        };
        self.time("forward", work, || {
            forward(w, Some(Sample::Lrt { s, noise: NOISE, r: Some(saved.view_mut()) }))
        });
        self.time("forward unfused", work, || {
            forward(w, None).and_then(|()| forward(s, None))?;
            device.fill_noise(FillNoise::normal(NOISE, saved.view_mut()))
        });

        let (lrt, plain) = (Sampled::Lrt { r }, Sampled::Shared { weight_r: s });
        let mut input = |w, sampled| {
            device.backward_input(BackwardInput {
                convolution: None,
                g,
                w,
                s,
                x,
                sampled,
                input_activation: RELU,
                dx: dx.view_mut(),
            })
        };
        self.time("backward_input", work, || input(w, lrt));
        self.time("backward_input unfused", work, || {
            input(w, plain).and_then(|()| input(s, plain))
        });

        let mut weight = |g, sampled| {
            device.backward_weight(BackwardWeight {
                convolution: None,
                g,
                x,
                s,
                sampled,
                dw: dw.view_mut(),
                ds: Some(ds.view_mut()),
                db: None,
                accumulate: false,
            })
        };
        self.time("backward_weight", work, || weight(g, lrt));
        self.time("backward_weight unfused", work, || {
            weight(g, plain).and_then(|()| weight(r, plain))
        });
    }

    /// The weight gradient with the optimiser in its epilogue, and the two as separate ops.
    pub fn fused_update(&mut self) {
        let (device, [batch, outputs, inputs]) = (self.device, self.size);
        let dtype = device.precision().dtype();
        let ([x], [g, r]) =
            (self.tensors(dtype, [batch, inputs]), self.tensors(dtype, [batch, outputs]));
        let (x, g, sampled) = (x.view(), g.view(), Sampled::Lrt { r: r.view() });
        let mut state: [State; 2] = [(); 2].map(|()| self.tensors(DType::F32, [outputs, inputs]));
        let mut ready = self.tensors(dtype, [outputs, inputs]);
        let work = Work::Flops(4 * batch * outputs * inputs);
        self.time("backward_update", work, || {
            let update = update_posterior(&mut state, &mut ready).update;
            device.backward_update(BackwardUpdate { g, x, sampled, update, bias: None })
        });
        self.time("backward_update unfused", work, || {
            let [dw, ds] = posterior(&mut state).1;
            device.backward_weight(BackwardWeight {
                convolution: None,
                g,
                x,
                s: ready[1].view(),
                sampled,
                dw,
                ds: Some(ds),
                db: None,
                accumulate: false,
            })?;
            chain(device, &mut state)?;
            device.update_posterior(update_posterior(&mut state, &mut ready))
        });
    }

    pub fn weights(&mut self) {
        let (device, shape) = (self.device, [self.size[1], self.size[2]]);
        let (dtype, mask) = (device.precision().dtype(), Some(Threshold::default()));
        let bytes = |floats: usize, narrow: usize| {
            Work::Bytes(shape[0] * shape[1] * (4 * floats + dtype.size() * narrow))
        };
        let mut state: [State; 2] =
            [self.tensors(DType::F32, shape), self.tensors(DType::F32, shape)];
        let (mut ready, [mut out, mut weight_r]) =
            (self.tensors(dtype, shape), self.tensors(dtype, shape));
        let ([mut workspace], [mut totals]) =
            (self.tensors(DType::F64, Kl::WORKSPACE), self.tensors(DType::F64, [1, 2]));
        // With log_sigma2 = 0, the chain rule can be applied again and again without overflow.
        state[1][0] = device.zeros(DType::F32, shape).expect("it fits");

        let prepare = |state: &mut _, ready: &mut _| {
            device.prepare(Prepare {
                posterior: posterior(state).0,
                mask,
                operands: operands(ready),
            })
        };
        let update = |state: &mut _| {
            let (parameter, gradient) = parameter(state);
            device.update(Update::plain(parameter, gradient, STEP))
        };

        self.time("prepare", bytes(2, 2), || prepare(&mut state, &mut ready));
        self.time("prepare_backward", bytes(6, 0), || chain(device, &mut state));
        self.time("kl", bytes(2, 0), || {
            let (workspace, totals) = (workspace.view_mut(), totals.view_mut());
            device.kl(Kl {
                divergence: divergence(posterior(&mut state).0),
                mask,
                workspace,
                totals,
            })
        });
        self.time("update", bytes(7, 0), || update(&mut state[0]));
        self.time("update_posterior", bytes(14, 2), || {
            device.update_posterior(update_posterior(&mut state, &mut ready))
        });
        self.time("update_posterior unfused", bytes(14, 2), || {
            let (posterior, [d_theta, d_spread]) = posterior(&mut state);
            device.kl_backward(KlBackward {
                divergence: divergence(posterior),
                d_theta: Some(d_theta),
                d_spread,
                accumulate: true,
            })?;
            state.iter_mut().try_for_each(update)?;
            prepare(&mut state, &mut ready)
        });
        self.time("sample_weights", bytes(0, 4), || {
            let (w, s) = (Some(ready[0].view()), ready[1].view());
            device.sample_weights(SampleWeights {
                w,
                s,
                noise: NOISE,
                out: out.view_mut(),
                weight_r: weight_r.view_mut(),
            })
        });
    }

    pub fn batch(&mut self) {
        let (device, [batch, _, cols]) = (self.device, self.size);
        let dtype = device.precision().dtype();
        let bytes = |read: usize| Work::Bytes(batch * cols * (read + dtype.size()));
        let ([source], [mut out]) =
            (self.tensors(DType::F32, [batch, cols]), self.tensors(dtype, [batch, cols]));
        let ([mut scores], [labels]) =
            (self.tensors(DType::F32, [batch, 2]), self.tensors(DType::U32, [batch, 1]));
        let indices =
            device.tensor(&Vec::from_iter((0..batch as u32).rev()), [batch, 1]).expect("it fits");
        let (source, row) = (source.view(), source.view().rows(0..1));

        self.time("fill_noise", bytes(0), || {
            device.fill_noise(FillNoise::normal(NOISE, out.view_mut()))
        });
        self.time("gather", bytes(4), || {
            device.gather(Gather {
                source,
                indices: indices.view(),
                offset: row,
                scale: row,
                out: out.view_mut(),
            })
        });
        self.time("score", bytes(4), || {
            let (scores, gradient) = (scores.view_mut(), Some((1.0, out.view_mut())));
            device.score(Score {
                loss: Loss::CrossEntropy,
                outputs: source,
                targets: labels.view(),
                scores,
                gradient,
                noise: None,
            })
        });
    }
}
