//! A layer's passes, its KL divergence and its optimiser step.

use pyo3::prelude::*;
use serde::Deserialize;
use sparse_vd::nn::{Backward, LayerStep, Parameters, Pass, Sampling};
use sparse_vd::ops::{Kl, Parameter, Update};
use sparse_vd::tensor::ALIGNMENT;
use sparse_vd::{
    Activation, DType, Draw, Estimator, MAX_DIMENSION, Precision, Rule, Spec, Step, View, ViewMut,
};

use crate::Result;
use crate::memory::{Flat, Live, Matrix, Place, Target, shaped, workspace};

/// A forward pass's place, precision (its number in `Precision::ALL`), parameters, input, and
/// noise: the key's address, the draw and the row offset.
type Call = (Place, usize, Vec<Flat>, Matrix, Option<(u64, u32, u32)>);

/// Adam's learning rate, betas, epsilon and weight decay, and the steps so far.
type Settings = (f64, (f64, f64), f64, f32, u64);

/// A tensor's values, gradient and two moments.
type State = [Flat; 4];

fn step((learning_rate, (beta1, beta2), epsilon, _, index): Settings) -> Step {
    Step { rule: Rule::Adam { beta1, beta2, epsilon }, learning_rate, index }
}

fn parameter(
    target: &Target,
    state: State,
    shape: [usize; 2],
) -> Result<(Parameter<'_>, ViewMut<'_>)> {
    let [value, gradient, first, second] =
        state.map(|flat| target.view_mut(DType::F32, shaped(flat, shape)?));
    Ok((Parameter { value: value?, first_moment: first?, second_moment: Some(second?) }, gradient?))
}

/// One step of Adam on any f32 tensor.
#[pyfunction]
pub fn adam(
    py: Python<'_>,
    place: Place,
    state: State,
    settings: Settings,
    live: Option<Live>,
) -> Result<()> {
    py.detach(|| {
        let (target, len) = (Target::stepping(place, live)?, state[0].1);
        for start in (0..len).step_by(MAX_DIMENSION) {
            let part = state.map(|(address, len)| {
                (address + 4 * start as u64, len.saturating_sub(start).min(MAX_DIMENSION))
            });
            let (parameter, gradient) = parameter(&target, part, [1, part[0].1])?;
            target.device.update(Update {
                weight_decay: settings.3,
                ..Update::plain(parameter, gradient.view(), step(settings))
            })?;
        }
        Ok(())
    })
}

/// A layer for inputs of one size.
#[pyclass(frozen)]
#[derive(Deserialize)]
pub struct Layer {
    #[serde(flatten)]
    spec: Spec,
    estimator: Estimator,
}

impl Layer {
    fn parameters<'a>(&self, target: &'a Target, given: &[Flat]) -> Result<Parameters<View<'a>>> {
        self.spec
            .shapes()
            .zip_list(given)?
            .try_map(|(shape, &flat)| target.view(DType::F32, shaped(flat, shape)?))
    }

    /// An empty gradient is one that will not be written.
    fn gradients<'a>(&self, target: &'a Target, given: &[Flat]) -> Result<Parameters<ViewMut<'a>>> {
        let all = self.spec.shapes().zip_list(given)?;
        all.try_map(|(shape, &flat)| {
            target.view_mut(DType::F32, shaped(flat, if flat.1 == 0 { [0; 2] } else { shape })?)
        })
    }

    fn with_pass(
        &self,
        call: Call,
        run: impl FnOnce(&Target, Pass<'_>, DType) -> Result<()>,
    ) -> Result<()> {
        let (place, precision, parameters, x, noise) = call;
        let precision = Precision::ALL[precision];
        let target = Target::new(place, precision, noise.map_or(0, |(key, ..)| key))?;
        let sampling = noise.map(|(_, index, row_offset)| Sampling {
            estimator: self.estimator,
            draw: Draw { seed: 0, index, row_offset },
            layer: 0,
            salt: target.salt,
        });
        let (parameters, x) =
            (self.parameters(&target, &parameters)?, target.view(precision.dtype(), x)?);
        run(
            &target,
            Pass::new(&target.device, &self.spec, parameters, x, sampling)?,
            precision.dtype(),
        )
    }
}

#[pymethods]
impl Layer {
    /// From a layer's entry in a model file, with an `estimator`.
    #[new]
    fn new(json: &str) -> Result<Self> {
        let layer: Self = serde_json::from_str(json)?;
        layer.spec.check()?;
        Ok(layer)
    }

    /// Each parameter's name and dimensions, and whether the KL depends on it.
    fn describe(&self) -> Vec<(&'static str, Vec<usize>, bool)> {
        let all = self.spec.names().zip(self.spec.dimensions()).zip(self.spec.kl_depends_on());
        all.into_iter().map(|((name, dimensions), in_kl)| (name, dimensions, in_kl)).collect()
    }

    /// The value that a spread starts from.
    fn initial_spread(&self) -> f32 {
        self.spec.initial_spread()
    }

    /// One output's channels, height and width.
    fn output(&self) -> [usize; 3] {
        self.spec.output()
    }

    /// The bytes of `saved` and of `scratch`, each for any batch and for each example.
    fn workspaces(&self, precision: usize, sampled: bool) -> [[usize; 2]; 2] {
        let sizes =
            self.spec.workspace_sizes(Precision::ALL[precision], sampled.then_some(self.estimator));
        sizes.map(|size| [size.fixed * ALIGNMENT, size.per_example * ALIGNMENT])
    }

    fn forward(&self, py: Python<'_>, call: Call, saved: Flat, y: Matrix) -> Result<()> {
        py.detach(|| {
            self.with_pass(call, |target, pass, dtype| {
                Ok(pass.forward(
                    target.view_mut(DType::U8, workspace(saved))?,
                    target.view_mut(dtype, y)?,
                )?)
            })
        })
    }

    fn backward(
        &self,
        py: Python<'_>,
        call: Call,
        spaces: [Flat; 2],
        g: Matrix,
        dx: Option<Matrix>,
        gradients: Option<Vec<Flat>>,
    ) -> Result<()> {
        let run = |target: &Target, pass: Pass<'_>, dtype| {
            Ok(pass.backward(Backward {
                saved: target.view(DType::U8, workspace(spaces[0]))?,
                scratch: target.view_mut(DType::U8, workspace(spaces[1]))?,
                g: target.view(dtype, g)?,
                input_activation: Activation::Identity,
                dx: dx.map(|dx| target.view_mut(dtype, dx)).transpose()?,
                gradients: gradients.map(|all| self.gradients(target, &all)).transpose()?,
            })?)
        };
        py.detach(|| self.with_pass(call, run))
    }

    /// The rows of the f64 matrix, two wide, that `kl` takes: its totals, and then its workspace.
    fn kl_rows(&self) -> [usize; 2] {
        [self.spec.kl_totals()[0], Kl::WORKSPACE[0]]
    }

    fn kl(&self, py: Python<'_>, place: Place, parameters: Vec<Flat>, room: Flat) -> Result<()> {
        py.detach(|| {
            let (target, [rows, spare]) = (Target::new(place, Precision::F32, 0)?, self.kl_rows());
            let (address, ..) = shaped(room, [rows + spare, 2])?;
            let (totals, workspace) = (
                target.view_mut(DType::F64, (address, rows, 2, 2))?,
                target.view_mut(DType::F64, (address + 16 * rows as u64, spare, 2, 2))?,
            );
            Ok(self.spec.kl(
                &target.device,
                self.parameters(&target, &parameters)?,
                workspace,
                totals,
            )?)
        })
    }

    fn kl_backward(
        &self,
        py: Python<'_>,
        place: Place,
        parameters: Vec<Flat>,
        factor: f32,
        gradients: Vec<Flat>,
    ) -> Result<()> {
        py.detach(|| {
            let target = Target::new(place, Precision::F32, 0)?;
            Ok(self.spec.kl_backward(
                &target.device,
                self.parameters(&target, &parameters)?,
                factor,
                self.gradients(&target, &gradients)?,
                false,
            )?)
        })
    }

    /// One step of Adam on the whole layer, along the KL's gradient too.
    fn adam(
        &self,
        py: Python<'_>,
        place: Place,
        states: Vec<State>,
        settings: Settings,
        kl_weight: f32,
        live: Option<Live>,
    ) -> Result<()> {
        py.detach(|| {
            let target = Target::stepping(place, live)?;
            let all = self
                .spec
                .shapes()
                .zip_list(states)?
                .try_map(|(shape, state)| parameter(&target, state, shape))?;
            let (parameters, gradients) = all.unzip();
            Ok(self.spec.step(
                &target.device,
                LayerStep {
                    parameters,
                    gradients,
                    kl_weight,
                    weight_decay: settings.3,
                    step: step(settings),
                },
            )?)
        })
    }
}
