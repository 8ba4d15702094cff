//! Wrong calls get errors that name the cause.

mod common;

use common::{assert_error, cpu};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use sparse_vd::data::{Features, Targets};
use sparse_vd::nn::Parameters;
use sparse_vd::ops::*;
use sparse_vd::{
    CpuOptions, DType, Dataset, Draw, Error, Estimator, Layer, Noise, Optimizer, Rates, Result,
    Spec,
};
use sparse_vd::{Sequential, Tape, Tensor, Trainer, View};

type Call = fn(&Device, &mut [Tensor]) -> Result<()>;
type Operand = (DType, [usize; 2]);

const STEP: Step = Step { rule: Rule::ADAM, learning_rate: 0.1, index: 0 };

fn parameter([value, first, second]: &mut [Tensor; 3]) -> Parameter<'_> {
    Parameter {
        value: value.view_mut(),
        first_moment: first.view_mut(),
        second_moment: Some(second.view_mut()),
    }
}

fn posterior_step(tensors: &mut [Tensor]) -> PosteriorStep<'_> {
    let ([theta, log_sigma2], [w, s]) = tensors.as_chunks_mut() else { unreachable!() };
    let (theta, log_sigma2) = (parameter(theta), parameter(log_sigma2));
    let operands = Some(Operands { w: w.view_mut(), s: s.view_mut() });
    PosteriorStep { theta, log_sigma2, kl_weight: 1.0, mask: None, step: STEP, operands }
}

const CONVOLUTION: Convolution =
    Convolution { input: [2, 3, 3], out_channels: 4, window: Window::square(2, 1), groups: 2 };

fn divergence<'a>(theta: &'a Tensor, log_sigma2: &'a Tensor) -> Divergence<'a> {
    Divergence {
        posterior: Posterior::free(theta.view(), log_sigma2.view()),
        prior: Prior::LogUniform,
        centre: None,
        factor: 1.0,
    }
}

fn split<const N: usize>(tensors: &mut [Tensor]) -> &mut [Tensor; N] {
    tensors.try_into().unwrap()
}

/// Each op, with operands that it accepts.
fn calls() -> Vec<(Vec<Operand>, Call)> {
    let [input, output, weights, bias] =
        [[2, 3], [2, 4], [4, 3], [1, 4]].map(|shape| (DType::F32, shape));
    let [images, maps, kernels] = [[2, 18], [2, 16], [4, 4]].map(|shape| (DType::F32, shape));
    let (labels, features) = ((DType::U32, [2, 1]), (DType::F32, [1, 3]));
    vec![
        (vec![input, weights, weights, bias, output, output], |device, all| {
            let [x, w, s, bias, y, r] = split(all);
            let sample =
                Some(Sample::Lrt { s: s.view(), noise: Noise::default(), r: Some(r.view_mut()) });
            device.forward(Forward {
                convolution: None,
                x: x.view(),
                w: w.view(),
                bias: Some(bias.view()),
                sample,
                activation: Activation::Relu,
                y: y.view_mut(),
            })
        }),
        (vec![output, output, weights, weights, input, input], |device, all| {
            let [g, r, w, s, x, dx] = split(all);
            let [g, r, w, s, x] = [g, r, w, s, x].map(|tensor| tensor.view());
            let (sampled, input_activation) = (Sampled::Lrt { r }, Activation::Relu);
            device.backward_input(BackwardInput {
                convolution: None,
                g,
                w,
                s,
                x,
                sampled,
                input_activation,
                dx: dx.view_mut(),
            })
        }),
        (
            vec![output, input, weights, weights, bias, weights, input, output, weights, weights],
            |device, all| {
                let [g, x, dw, ds, db, rest @ ..] = split::<10>(all);
                let [delta, input_signs, output_signs, weight_r, s] =
                    rest.each_ref().map(Tensor::view);
                let sampled = Sampled::Flipout {
                    flips: Flipout { delta, input_signs, output_signs },
                    weight_r,
                };
                let (dw, ds, db) = (dw.view_mut(), Some(ds.view_mut()), Some(db.view_mut()));
                device.backward_weight(BackwardWeight {
                    convolution: None,
                    g: g.view(),
                    x: x.view(),
                    s,
                    sampled,
                    dw,
                    ds,
                    db,
                    accumulate: false,
                })
            },
        ),
        (vec![input, weights, weights, output], |device, all| {
            let [x, w, s, y] = split(all);
            let sample =
                Some(Sample::PerExample(PerExample { s: s.view(), noise: Noise::default() }));
            device.forward(Forward {
                convolution: None,
                x: x.view(),
                w: w.view(),
                bias: None,
                sample,
                activation: Activation::Relu,
                y: y.view_mut(),
            })
        }),
        (vec![weights; 4], |device, all| {
            let [w, s, out, weight_r] = split(all);
            let (out, weight_r, noise) = (out.view_mut(), weight_r.view_mut(), Noise::default());
            device.sample_weights(SampleWeights {
                w: Some(w.view()),
                s: s.view(),
                noise,
                out,
                weight_r,
            })
        }),
        (vec![weights; 4], |device, all| {
            let [theta, log_sigma2, w, s] = split(all);
            let posterior = Posterior::free(theta.view(), log_sigma2.view());
            device.prepare(Prepare {
                posterior,
                mask: None,
                operands: Operands { w: w.view_mut(), s: s.view_mut() },
            })
        }),
        (
            vec![weights, weights, (DType::F64, Kl::WORKSPACE), (DType::F64, [1, 2])],
            |device, all| {
                let [theta, log_sigma2, workspace, totals] = split(all);
                device.kl(Kl {
                    divergence: divergence(theta, log_sigma2),
                    mask: None,
                    workspace: workspace.view_mut(),
                    totals: totals.view_mut(),
                })
            },
        ),
        (vec![weights; 4], |device, all| {
            let [theta, log_sigma2, a, b] = split(all);
            device.kl_backward(KlBackward {
                divergence: divergence(theta, log_sigma2),
                d_theta: Some(a.view_mut()),
                d_spread: b.view_mut(),
                accumulate: true,
            })
        }),
        (vec![images, kernels, kernels, bias, maps, maps], |device, all| {
            let [x, w, s, bias, y, r] = split(all);
            let sample =
                Some(Sample::Lrt { s: s.view(), noise: Noise::default(), r: Some(r.view_mut()) });
            let (convolution, bias, activation) =
                (Some(CONVOLUTION), Some(bias.view()), Activation::Relu);
            device.forward(Forward {
                convolution,
                x: x.view(),
                w: w.view(),
                bias,
                sample,
                activation,
                y: y.view_mut(),
            })
        }),
        (
            vec![images, maps, kernels, kernels, kernels, (DType::F32, [2, 2]), output, images],
            |device, all| {
                let [inputs @ .., dx] = split::<8>(all);
                let [x, g, w, delta, weight_r, input_signs, output_signs] =
                    inputs.each_ref().map(Tensor::view);
                let sampled = Sampled::Flipout {
                    flips: Flipout { delta, input_signs, output_signs },
                    weight_r,
                };
                let (convolution, input_activation) = (Some(CONVOLUTION), Activation::Relu);
                device.backward_input(BackwardInput {
                    convolution,
                    g,
                    w,
                    s: w,
                    x,
                    sampled,
                    input_activation,
                    dx: dx.view_mut(),
                })
            },
        ),
        (vec![images, (DType::F32, [2, 8]), images], |device, all| {
            let ([x, g, dx], pooling) =
                (split(all), Pooling { input: CONVOLUTION.input, window: CONVOLUTION.window });
            device.max_pool_backward(MaxPoolBackward {
                pooling,
                x: x.view(),
                g: g.view(),
                dx: dx.view_mut(),
            })
        }),
        (vec![features, input, input, input, input], |device, all| {
            let [log_alpha, x, g, dx, shares] = split(all);
            let (mask, noise, input_activation) =
                (Mask::Learned { log_alpha: log_alpha.view() }, Noise::default(), Activation::Relu);
            device.dropout_backward(DropoutBackward {
                mask,
                noise,
                x: x.view(),
                input_activation,
                g: g.view(),
                dx: dx.view_mut(),
                shares: Some(shares.view_mut()),
            })
        }),
        (vec![weights, weights, weights], |device, all| {
            let [values, factors, out] = split(all);
            device.sum(Sum {
                values: values.view(),
                factors: Some(factors.view()),
                out: out.view_mut(),
            })
        }),
        (vec![bias; 4], |device, all| {
            let [gradient, state @ ..] = split::<4>(all);
            device.update(Update::plain(parameter(state), gradient.view(), STEP))
        }),
        (vec![weights; 10], |device, all| {
            let [dw, ds, state @ ..] = split::<10>(all);
            device.update_posterior(UpdatePosterior {
                d_theta: dw.view(),
                d_log_sigma2: ds.view(),
                update: posterior_step(state),
            })
        }),
        ([&[output, output, input][..], &[bias; 3], &[weights; 8]].concat(), |device, all| {
            let [g, r, x, state @ ..] = split::<14>(all);
            let (bias, state) = state.split_at_mut(3);
            let (sampled, bias) = (Sampled::Lrt { r: r.view() }, Some(parameter(split(bias))));
            device.backward_update(BackwardUpdate {
                g: g.view(),
                x: x.view(),
                sampled,
                update: posterior_step(state),
                bias,
            })
        }),
        (vec![labels, features, features, input], |device, all| {
            let ([indices, offset, scale, out], source) =
                (split(all), View::from_slice(&[0u8; 3], [1, 3])?);
            device.gather(Gather {
                source,
                indices: indices.view(),
                offset: offset.view(),
                scale: scale.view(),
                out: out.view_mut(),
            })
        }),
        (vec![output, labels, (DType::F32, [2, 2]), output], |device, all| {
            let [outputs, targets, scores, gradient] = split(all);
            let (scores, gradient) = (scores.view_mut(), Some((1.0, gradient.view_mut())));
            device.score(Score {
                loss: Loss::CrossEntropy,
                outputs: outputs.view(),
                targets: targets.view(),
                scores,
                gradient,
                noise: None,
            })
        }),
    ]
}

fn call(call: Call, operands: &[Operand]) -> Result<()> {
    let device = cpu(1);
    let mut tensors: Vec<_> =
        operands.iter().map(|&(dtype, shape)| device.zeros(dtype, shape).unwrap()).collect();
    call(&device, &mut tensors)
}

#[test]
fn a_wrong_size_or_type_in_any_operand_of_any_op_is_refused() {
    for (op, (operands, run)) in calls().into_iter().enumerate() {
        call(run, &operands).unwrap();
        for (index, &(dtype, [rows, cols])) in operands.iter().enumerate() {
            let with = |operand| {
                call(run, &[&operands[..index], &[operand], &operands[index + 1..]].concat())
            };
            for shape in [[rows + 1, cols], [rows - 1, cols], [rows, cols + 1], [rows, cols - 1]] {
                assert!(
                    matches!(with((dtype, shape)), Err(Error::Shape { .. })),
                    "op {op}, operand {index}, {shape:?}"
                );
            }
            assert!(
                matches!(with((DType::Bf16, [rows, cols])), Err(Error::Operand { .. })),
                "op {op}, operand {index}"
            );
        }
    }
}

#[test]
fn a_shape_error_names_the_operands_and_the_fix() {
    let (mut operands, forward) = calls().remove(0);
    operands[0].1 = [100, 783];
    operands[1].1 = [300, 784];
    assert_error(
        call(forward, &operands),
        "forward: `x` is 100x783, but `w` is 300x784, so `x` needs 784 columns",
    );
}

#[test]
fn a_block_never_reaches_outside_its_view() {
    let (mut random, values) = (Xoshiro256PlusPlus::seed_from_u64(0), [0u8; 35]);
    let whole = View::from_slice(&values, [5, 7]).unwrap();
    for _ in 0..2000 {
        let mut end =
            || [random.random_range(0..9), usize::MAX][usize::from(random.random_ratio(1, 8))];
        let block =
            *whole.block(end()..end(), end()..end()).block(end()..end(), end()..end()).layout();
        let first = (block.address - whole.layout().address) as usize;
        assert!(
            block.rows * block.cols == 0
                || first / 7 + block.rows <= 5 && first % 7 + block.cols <= 7
        );
    }
}

#[test]
fn absurd_sizes_and_settings_are_refused() {
    let device = cpu(1);
    assert_error(device.zeros(DType::F32, [usize::MAX, 2]), "past the limit");
    assert!(matches!(device.zeros(DType::F64, [1 << 30, 1 << 30]), Err(Error::OutOfMemory { .. })));
    assert_error(View::from_slice(&[0.0f32; 5], [2, 3]), "5 values do not make a 2x3 matrix");
    assert_error(device.with_precision(Precision::Bf16), "does not compute in bf16");
    assert_error(Device::cpu_with(CpuOptions { threads: Some(0), simd: None }), "threads");
    assert_error(Threshold::new(f32::NAN), "threshold");
    assert_error(Sequential::mlp(&device, &[5], 0), "output width");
    assert_error(Sequential::mlp(&device, &[5, 0, 2], 0), "not 0x5");
    assert_error(Sequential::mlp(&device, &[1 << 20, 1 << 20], 0), "weights");
    let spec = Spec::linear(1, 1);
    let overflowing =
        Parameters { spread: Some(vec![70.0]), ..Parameters::initial(&spec, 0).unwrap() };
    assert_error(Layer::new(&device, spec, &overflowing), "log_sigma2");
    let (noise, mut out) = (
        Noise { row_offset: u32::MAX, ..Noise::default() },
        device.zeros(DType::F32, [2, 1]).unwrap(),
    );
    assert_error(device.fill_noise(FillNoise::normal(noise, out.view_mut())), "row 2^32");
}

#[test]
fn data_that_does_not_fit_the_model_is_refused() {
    let (device, data) = (cpu(1), common::digits().1);
    let start = |widths: &[usize], epochs| {
        Trainer::new(Sequential::mlp(&device, widths, 0)?, &data, common::epochs(epochs))
    };
    assert_error(start(&[63, 10], 1), "the data has 64 features, but the model takes 63");
    assert_error(start(&[64, 9], 1), "label 9");
    assert_error(start(&[64, 10], 0), "epochs");
    assert_error(start(&[64, 10], u64::MAX), "2^32 steps");
    assert_error(
        Dataset::new(Features::F32(vec![f32::NAN]), [1, 1], Targets::Labels(vec![0])),
        "not finite",
    );
    assert_error(
        Dataset::new(Features::U8(vec![0; 2]), [2, 1], Targets::Labels(vec![0])),
        "1 labels",
    );
}

#[test]
fn a_loop_in_the_wrong_order_is_refused() -> Result<()> {
    let device = cpu(1);
    let (mut model, mut other) =
        (Sequential::mlp(&device, &[3, 2], 0)?, Sequential::mlp(&device, &[3, 4, 2], 0)?);
    let (mut tape, x) = (Tape::new(&model, Estimator::Lrt, 2)?, device.zeros(DType::F32, [3, 3])?);
    assert_error(tape.sample(&mut model, x.view(), Draw::default()), "made for 2");
    let x = x.view().rows(0..2);
    assert_error(tape.sample(&mut other, x, Draw::default()), "another model");
    tape.sample(&mut model, x, Draw::default())?;
    assert_error(tape.backward(&model, x, None), "needs `sample` and `score`");
    let mut optimizer = Optimizer::new(&model, Rule::ADAM)?;
    assert_error(
        optimizer.step(&mut model, &mut tape, Rates { learning_rate: 0.1, kl_weight: 0.0 }),
        "before `backward`",
    );
    Ok(())
}

#[test]
fn an_impossible_geometry_is_refused_by_its_numbers() {
    let wide = Window { dilation: [1, 3], ..CONVOLUTION.window };
    assert_error(
        Convolution { window: wide, ..CONVOLUTION }.check(),
        "spans 2x4 pixels, which leaves no output on a 3x3 image",
    );
    assert_error(
        Convolution { groups: 4, ..CONVOLUTION }.check(),
        "4 groups must divide both the 2 input channels and the 4 output",
    );
    assert_error(
        Convolution { window: Window::square(2, 0), ..CONVOLUTION }.check(),
        "stride [0, 0]",
    );
    assert_error(
        Convolution { input: [2, usize::MAX, 9], ..CONVOLUTION }.check(),
        "an image needs",
    );
    assert_error(
        Pooling { input: [1, 9, 9], window: Window { padding: [2, 0], ..Window::square(3, 1) } }
            .check(),
        "at most half",
    );
}

#[test]
fn a_product_refuses_an_activation_that_it_cannot_fuse() {
    let one = sparse_vd::View::from_slice(&[1.0f32], [1, 1]).unwrap();
    let mut y = [0.0f32];
    let result = common::cpu(1).forward(Forward {
        convolution: None,
        x: one,
        w: one,
        bias: None,
        sample: None,
        activation: Activation::Gelu,
        y: sparse_vd::ViewMut::from_slice(&mut y, [1, 1]).unwrap(),
    });
    common::assert_error(result, "cannot fuse Gelu");
}
