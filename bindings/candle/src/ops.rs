//! The layer and its KL divergence, as functions of any tensors.

use candle_core::{DType, Error, Result, Tensor, bail};
use sparse_vd::nn::{self, Backward, Parameters, Pass, Sampling};
use sparse_vd::ops::Kl;
use sparse_vd::{Activation, Spec, View, ViewMut};

use crate::graph::attach;
use crate::memory::{Fresh, Locked, Target, lock};

/// The input, and then the parameters.
fn five<T>(x: Option<T>, parameters: Parameters<T>) -> [Option<T>; 5] {
    [x, Some(parameters.theta), parameters.spread, parameters.bias, parameters.bias_spread]
}

/// A layer's parameters, checked and contiguous.
#[derive(Clone)]
struct Bound {
    spec: Spec,
    parameters: Parameters<Tensor>,
}

impl Bound {
    fn new(spec: &Spec, parameters: Parameters<&Tensor>) -> Result<Self> {
        spec.check().map_err(Error::wrap)?;
        let found = parameters.map(|tensor| tensor.dims().to_vec());
        if found != spec.dimensions() {
            bail!(
                "the parameters have the shapes {found:?}, but the layer needs {:?}",
                spec.dimensions()
            );
        }
        Ok(Self { spec: *spec, parameters: parameters.try_map(Tensor::contiguous)? })
    }

    fn lock(&self) -> Parameters<Locked<'_>> {
        self.parameters.as_ref().map(lock)
    }

    fn views<'a>(
        &self,
        target: &Target,
        locked: &'a Parameters<Locked<'_>>,
    ) -> Result<Parameters<View<'a>>> {
        locked
            .as_ref()
            .zip(self.spec.shapes())
            .try_map(|(tensor, shape)| target.view(tensor, Some(shape)))
    }

    /// Gradients that `write` fills.
    fn gradients(
        &self,
        target: &Target,
        write: impl FnOnce(Parameters<ViewMut<'_>>) -> Result<()>,
    ) -> Result<Parameters<Tensor>> {
        let mut gradients =
            self.spec.dimensions().try_map(|shape| target.fresh(shape, DType::F32))?;
        write(
            gradients
                .as_mut()
                .zip(self.spec.shapes())
                .try_map(|(tensor, shape)| target.view_mut(tensor, Some(shape)))?,
        )?;
        Ok(gradients.map(Fresh::into_tensor))
    }
}

/// A layer's output: a sample, or with no `sampling` the masked mean.
///
/// A linear layer takes any leading dimensions, and a convolution a batch of images. The parameters
/// are f32, with the shapes of [`Spec::dimensions`]. On a GPU, `x` may also be bf16 or f16.
pub fn forward(
    spec: &Spec,
    parameters: Parameters<&Tensor>,
    x: &Tensor,
    sampling: Option<Sampling>,
) -> Result<Tensor> {
    let (layer, x, target) = (Bound::new(spec, parameters)?, x.contiguous()?, Target::of(x)?);
    let rank = if spec.convolution().is_some() { 3 } else { 1 };
    let Some(leading) = x.dims().strip_suffix(&spec.input()[..rank]) else {
        bail!("the input is {:?}, but the layer takes {:?}", x.dims(), &spec.input()[..rank]);
    };
    if spec.activation != Activation::Identity {
        bail!("a layer in candle has no activation of its own; apply it afterwards");
    }
    let batch = leading.iter().product();
    let [inputs, outputs] = [spec.inputs(), spec.outputs()].map(|cols| Some([batch, cols]));
    let estimator = sampling.map(|sampling| sampling.estimator);
    let sizes = spec
        .workspace_sizes_at(nn::Target::of(&target.device), estimator)
        .map(|size| size.shape(batch));
    let with_pass = {
        let layer = layer.clone();
        let x = x.clone();
        move |target: &Target, run: &mut dyn FnMut(Pass<'_>) -> Result<()>| {
            let parameters = layer.lock();
            let x = lock(&x);
            run(Pass::new(
                &target.device,
                &layer.spec,
                layer.views(target, &parameters)?,
                target.view(&x, inputs)?,
                sampling,
            )
            .map_err(Error::wrap)?)
        }
    };
    let mut y = target.fresh([leading, &spec.output()[..rank]].concat(), x.dtype())?;
    let mut saved = target.workspace(sizes[0])?;
    with_pass(&target, &mut |pass| {
        pass.forward(target.view_mut(&mut saved, None)?, target.view_mut(&mut y, outputs)?)
            .map_err(Error::wrap)
    })?;

    let saved = saved.into_tensor();
    let kept = layer.clone();
    let input = x.clone();
    attach(&target, y, five(Some(&x), layer.parameters.as_ref()), move |g| {
        let target = Target::of(&input)?;
        let g = g.contiguous()?;
        let mut dx =
            input.track_op().then(|| target.fresh(input.shape(), input.dtype())).transpose()?;
        let mut scratch = target.workspace(sizes[1])?;
        let gradients = kept.gradients(&target, |mut gradients| {
            with_pass(&target, &mut |pass| {
                let saved = lock(&saved);
                let g = lock(&g);
                let memory = Backward {
                    saved: target.view(&saved, None)?,
                    scratch: target.view_mut(&mut scratch, None)?,
                    g: target.view(&g, outputs)?,
                    input_activation: Activation::Identity,
                    dx: dx.as_mut().map(|dx| target.view_mut(dx, inputs)).transpose()?,
                    gradients: Some(gradients.as_mut().map(ViewMut::reborrow)),
                };
                pass.backward(memory).map_err(Error::wrap)
            })
        })?;
        Ok(five(dx.map(Fresh::into_tensor), gradients))
    })
}

/// A layer's KL divergence from its prior, as a sum: an f32 scalar.
pub fn kl(spec: &Spec, parameters: Parameters<&Tensor>) -> Result<Tensor> {
    let layer = Bound::new(spec, parameters)?;
    let target = Target::of(parameters.theta)?;
    let shape = spec.kl_totals();
    if shape[0] == 0 {
        return Tensor::zeros((), DType::F32, parameters.theta.device());
    }
    let mut totals = target.fresh(&shape, DType::F64)?;
    let mut workspace = target.fresh(&Kl::WORKSPACE, DType::F64)?;
    let room = target.view_mut(&mut workspace, Some(Kl::WORKSPACE))?;
    let out = target.view_mut(&mut totals, Some(shape))?;
    spec.kl(&target.device, layer.views(&target, &layer.lock())?, room, out)
        .map_err(Error::wrap)?;

    let kept = layer.clone();
    let depends = five(None, spec.kl_depends_on());
    let mut inputs = five(None, layer.parameters.as_ref());
    inputs
        .iter_mut()
        .zip(depends)
        .for_each(|(input, depends)| *input = input.filter(|_| depends == Some(true)));
    let totals = attach(&target, totals, inputs, move |g| {
        // Every total has the gradient of their sum. Reading a GPU's would wait for it.
        let target = Target::of(&kept.parameters.theta)?;
        let g = g.flatten_all()?.get(0)?.to_dtype(DType::F32)?;
        let factor = if g.device().is_cpu() { g.to_scalar()? } else { 1.0 };
        let gradients = kept.gradients(&target, |gradients| {
            kept.spec
                .kl_backward(
                    &target.device,
                    kept.views(&target, &kept.lock())?,
                    factor,
                    gradients,
                    false,
                )
                .map_err(Error::wrap)
        })?;
        let scaled = gradients.try_map(|gradient| {
            if g.device().is_cpu() { Ok(gradient) } else { gradient.broadcast_mul(&g) }
        })?;
        let mut gradients = five(None, scaled);
        gradients.iter_mut().zip(depends).for_each(|(gradient, depends)| {
            *gradient = gradient.take().filter(|_| depends == Some(true))
        });
        Ok(gradients)
    })?;
    totals.narrow(1, 0, 1)?.sum_all()?.to_dtype(DType::F32)
}
