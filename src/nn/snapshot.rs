//! A whole model in host memory.

use serde::{Deserialize, Serialize};

use super::{Likelihood, Parameters, Spec};
use crate::error::require;
use crate::memory::require_free;
use crate::ops::Variance;
use crate::{Activation, Purpose, Result, Threshold};

/// What training takes for each parameter: its value, its operand or gradient and two moments, and a
/// copy of three of those for a checkpoint.
const TRAINING_BYTES: usize = 7 * size_of::<f32>();

/// Turns a raw example into a model's input: `(raw − offset) ⊙ scale`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    /// One per feature.
    pub offset: Vec<f32>,
    /// One per feature.
    pub scale: Vec<f32>,
    /// For a regression on standardised targets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub targets: Option<TargetScaling>,
    /// For a model of a table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Columns>,
}

/// The names in a [`Table`](crate::data::Table).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Columns {
    /// In the model's order.
    pub features: Vec<String>,
    /// The column to predict.
    pub target: String,
    /// Each class's label, unless it is a regression.
    pub classes: Option<Vec<String>>,
}

/// Turns a model's outputs into the targets' units: `output · deviation + mean`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TargetScaling {
    /// One per output.
    pub mean: Vec<f64>,
    /// All outputs share it, so that their errors keep their proportions.
    pub deviation: f64,
}

impl Preprocessing {
    /// Leaves `features` values as they are.
    pub fn identity(features: usize) -> Self {
        Self {
            offset: vec![0.0; features],
            scale: vec![1.0; features],
            targets: None,
            columns: None,
        }
    }

    pub(crate) fn check(&self, inputs: usize, outputs: usize) -> Result<()> {
        require!(
            [&self.offset, &self.scale].iter().all(
                |values| values.len() == inputs && values.iter().all(|value| value.is_finite())
            ),
            "the preprocessing needs {inputs} finite offsets and scales"
        );
        require!(
            self.targets.as_ref().is_none_or(|TargetScaling { mean, deviation }| {
                mean.len() == outputs
                    && mean.iter().all(|mean| mean.is_finite())
                    && deviation.is_normal()
                    && *deviation > 0.0
            }),
            "the targets' scaling needs {outputs} finite means and a positive deviation"
        );
        require!(
            self.columns.as_ref().is_none_or(|own| own.features.len() == inputs
                && own.classes.as_ref().is_none_or(|all| all.len() == outputs.max(2))),
            "the table's names do not fit {inputs} inputs and {outputs} outputs"
        );
        Ok(())
    }
}

/// A model's layers, parameters, preprocessing and likelihood, on no device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// From the input on.
    pub layers: Vec<(Spec, Parameters)>,
    /// What is done to a [`Dataset`](crate::Dataset)'s examples before the first layer.
    pub preprocessing: Option<Preprocessing>,
    /// What the outputs mean.
    pub likelihood: Likelihood,
}

/// Fails unless each layer takes what the one before it gives, and the last gives raw outputs.
pub(crate) fn check_chain<'a>(specs: impl Iterator<Item = &'a Spec>) -> Result<()> {
    let mut last: Option<&Spec> = None;
    for (next, spec) in specs.enumerate() {
        spec.check()?;
        if let Some(before) = last {
            let (index, outputs, inputs) = (next - 1, before.outputs(), spec.inputs());
            require!(
                outputs == inputs,
                "layer {index} has {outputs} outputs, but layer {next} takes {inputs}"
            );
        }
        last = Some(spec);
    }
    require!(
        last.is_some_and(|last| last.activation == Activation::Identity),
        "a model must end in a layer with no activation"
    );
    Ok(())
}

impl Parameters {
    /// The weights of a pass of the mean: `theta`, with zeros where it is pruned.
    pub fn masked(&self, spec: &Spec) -> Vec<f32> {
        let Some((mask, log_sigma2)) = spec.mask(false).zip(self.spread.as_ref()) else {
            return self.theta.clone();
        };
        let cutoff = Threshold::cutoff(Some(mask));
        let pruned = |theta: f32, log_sigma2: f32| theta.abs() <= cutoff * (0.5 * log_sigma2).exp();
        self.theta
            .iter()
            .zip(log_sigma2)
            .map(|(&theta, &spread)| if pruned(theta, spread) { 0.0 } else { theta })
            .collect()
    }
}

impl Snapshot {
    /// Fresh layers, with a categorical likelihood and no preprocessing. A model that could not be
    /// trained in the free memory is refused at once.
    pub fn initial(specs: &[Spec], seed: u64) -> Result<Self> {
        check_chain(specs.iter())?;
        let count: usize =
            specs.iter().flat_map(Spec::shapes).map(|[rows, cols]| rows * cols).sum();
        require_free(
            format_args!("training {count} parameters"),
            count.saturating_mul(TRAINING_BYTES),
        )?;
        let layer = |(index, spec): (u64, &Spec)| {
            Ok((*spec, Parameters::initial(spec, Purpose::Initialisation.key(seed, index))?))
        };
        Ok(Self { layers: (0..).zip(specs).map(layer).collect::<Result<_>>()?, ..Self::default() })
    }

    /// The layers' specs.
    pub fn specs(&self) -> Vec<Spec> {
        self.layers.iter().map(|(spec, _)| *spec).collect()
    }

    /// The widths of the input and of the output.
    pub fn widths(&self) -> [usize; 2] {
        [
            self.layers.first().map_or(0, |(spec, _)| spec.inputs()),
            self.layers.last().map_or(0, |(spec, _)| spec.outputs()),
        ]
    }

    /// Fails unless the parts fit together, and their values can be trained.
    pub fn check(&self) -> Result<()> {
        let specs = self.specs();
        check_chain(specs.iter())?;
        self.layers.iter().try_for_each(|(spec, parameters)| parameters.check(spec))?;
        let outputs = specs[specs.len() - 1].outputs();
        self.preprocessing.iter().try_for_each(|own| own.check(specs[0].inputs(), outputs))?;
        self.likelihood.check(outputs)
    }

    /// The same network under other methods or pruning, to train on from here. A spread stays if
    /// its form and shape do. Otherwise it starts afresh, around the weights of the pruned mean.
    pub fn restart(mut self, specs: &[Spec]) -> Result<Self> {
        let shape = |spec: &Spec| (spec.connection, spec.bias, spec.activation, spec.pool);
        require!(
            specs.iter().map(shape).eq(self.specs().iter().map(shape)),
            "the trained model has another architecture"
        );
        for ((old, trained), new) in self.layers.iter_mut().zip(specs) {
            let form =
                |spec: &Spec| -> (Option<Variance>, _) { (spec.method.variance(), spec.shapes()) };
            if form(old) != form(new) {
                *trained = Parameters {
                    theta: trained.masked(old),
                    bias: trained.bias.take(),
                    ..Parameters::untrained(new)?
                };
            }
            *old = *new;
        }
        Ok(self)
    }
}
