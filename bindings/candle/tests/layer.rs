//! The custom ops against the same maths in candle's own ops, in f64.

mod plain;

use candle_core::{DType, Device, ModuleT, Result, Tensor, Var};
use sparse_vd::ops::{Convolution, Window};
use sparse_vd::reference::formulas::normal;
use sparse_vd::{Noise, Purpose};
use sparse_vd_candle::{Connection, Layer, Method, Parameters, Sampling, Spec, forward};

fn normals(noise: Noise, rows: usize, cols: usize) -> Result<Tensor> {
    Tensor::from_iter((0..rows * cols).map(|at| normal(noise, at / cols, at % cols)), &Device::Cpu)?
        .reshape((rows, cols))
}

fn input(shape: &[usize]) -> Result<Tensor> {
    normals(Noise::default(), 1, shape.iter().product())?.reshape(shape)?.to_dtype(DType::F32)
}

/// On a GPU, if the build and the machine have one.
fn layer(spec: Spec) -> Result<(Layer, Device)> {
    let (device, mut values) =
        (Device::cuda_if_available(0)?, Parameters::initial(&spec, 1).unwrap());
    values.spread.iter_mut().chain(&mut values.bias_spread).for_each(|spread| spread.fill(-3.0));
    Ok((Layer::from_values(spec, values, 1, &device)?, device))
}

#[track_caller]
fn assert_close(got: &Tensor, want: &Tensor) {
    assert_eq!(got.dims(), want.dims());
    let [got, want] = [got, want].map(|all| {
        all.to_dtype(DType::F64).and_then(|all| all.flatten_all()?.to_vec1::<f64>()).unwrap()
    });
    assert!(
        got.iter().zip(&want).all(|(got, want)| (got - want).abs() < 3e-5 * (1.0 + want.abs())),
        "{got:?}, not {want:?}"
    );
}

#[test]
fn outputs_and_gradients_match_plain_candle() -> Result<()> {
    let ((layer, device), sampling) = (layer(Spec::linear(19, 7))?, Sampling::default());
    // A transposed input with two leading dimensions, through the layer twice.
    let x = Var::from_tensor(&input(&[2, 19, 3])?.to_device(&device)?)?;
    let y = forward(layer.spec(), layer.parameters(), &x.t()?, Some(sampling))?;
    let again = forward(layer.spec(), layer.parameters(), &x.t()?, Some(sampling))?;
    let ours = ((&y * again)?.sum_all()? + (layer.kl()? * 0.3)?)?.backward()?;

    let double =
        |own: &Tensor| Var::from_tensor(&own.to_device(&Device::Cpu)?.to_dtype(DType::F64)?);
    let (wide, wide_x) = (layer.parameters().try_map(double)?, double(&x)?);
    let all = wide.as_ref().map(Var::as_tensor);
    let want = plain::forward(
        all,
        &wide_x.t()?.reshape((6, 19))?,
        &normals(sampling.noise(Purpose::Activation), 6, 7)?,
    )?;
    let theirs = (want.sqr()?.sum_all()? + (plain::kl(all)? * 0.3)?)?.backward()?;
    assert_close(&y, &want.reshape((2, 3, 7))?);
    assert_close(&layer.kl()?, &plain::kl(all)?);
    for (own, other) in
        layer.parameters().zip(all).into_iter().chain([(x.as_tensor(), wide_x.as_tensor())])
    {
        assert_close(ours.get(own).unwrap(), theirs.get(other).unwrap());
    }
    Ok(())
}

#[test]
fn the_mean_of_a_convolution_is_candles() -> Result<()> {
    let of = Convolution {
        input: [4, 7, 7],
        out_channels: 6,
        window: Window { padding: [1; 2], ..Window::square(3, 2) },
        groups: 2,
    };
    let (layer, device) =
        layer(Spec { method: Method::Dense, bias: false, ..Spec::new(Connection::Conv2d(of)) })?;
    let (x, theta) = (input(&[3, 4, 7, 7])?.to_device(&device)?, layer.parameters().theta);
    assert_close(&layer.forward_t(&x, false)?, &x.conv2d(theta, 1, 2, 1, 2)?);
    Ok(())
}

#[test]
fn every_parameter_of_every_family_gets_a_gradient() -> Result<()> {
    let tied = Method::VariationalDropout {
        noise: <_>::default(),
        alpha: <_>::default(),
        kl: <_>::default(),
    };
    for method in
        [Method::MeanField { prior_scale: 1.0 }, tied, Method::BinaryDropout { rate: 0.2 }]
    {
        let (layer, device) = layer(Spec { method, ..Spec::linear(5, 4) })?;
        let y = layer.forward_t(&input(&[8, 5])?.to_device(&device)?, true)?;
        let gradients = (y.sqr()?.sum_all()? + layer.kl()?)?.backward()?;
        for own in layer.parameters() {
            assert!(
                gradients.get(own).unwrap().abs()?.min_all()?.to_scalar::<f32>()? > 0.0,
                "{method:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn each_call_in_training_draws_fresh_noise() -> Result<()> {
    let (layer, device) = layer(Spec::linear(5, 4))?;
    let x = input(&[2, 5])?.to_device(&device)?;
    let [a, b, c, d] = [true, true, false, false]
        .map(|train| layer.forward_t(&x, train).and_then(|y| y.to_vec2::<f32>()).unwrap());
    assert!(a != b && b != c && c == d);
    assert_eq!(layer.forward_t(&x.narrow(0, 0, 0)?, true)?.dims(), [0, 4]);
    Ok(())
}

#[test]
fn a_wrong_input_is_an_error() -> Result<()> {
    let (layer, device) = layer(Spec::linear(5, 4))?;
    let message =
        |x: Tensor| layer.forward_t(&x.to_device(&device).unwrap(), true).unwrap_err().to_string();
    assert!(message(input(&[2, 6])?).contains("the input is [2, 6], but the layer takes [5]"));
    assert!(message(input(&[2, 5])?.to_dtype(DType::F64)?).contains("not F64"));
    Ok(())
}

#[test]
fn a_tensor_longer_than_its_storage_is_refused() {
    let storage = candle_core::Storage::Cpu(candle_core::CpuStorage::F32(vec![0.0]));
    let x = Tensor::from_storage(storage, (1000, 4), candle_core::op::BackpropOp::none(), false);
    let result = Layer::new(Spec::linear(4, 2), 0, x.device()).unwrap().forward_t(&x, false);
    assert!(result.unwrap_err().to_string().contains("reaches past"));
}
