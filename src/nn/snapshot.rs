//! A whole model in host memory.

use super::{Likelihood, Parameters, Preprocessing, Provenance, Spec, Unseen};
use crate::error::require;
use crate::memory::require_free;
use crate::ops::Variance;
use crate::{Activation, Purpose, Result, Threshold};

/// What training takes for each parameter: its value, its operand or gradient and two moments, and a
/// copy of three of those for a checkpoint.
const TRAINING_BYTES: usize = 7 * size_of::<f32>();

/// A model's layers, parameters, preprocessing and likelihood, on no device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// From the input on.
    pub layers: Vec<(Spec, Parameters)>,
    /// What is done to a [`Dataset`](crate::Dataset)'s examples before the first layer.
    pub preprocessing: Option<Preprocessing>,
    /// What the outputs mean.
    pub likelihood: Likelihood,
    /// What it was trained on, if that is known.
    pub provenance: Option<Provenance>,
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
        // Its record of how to train its like is for its own methods.
        if let Some(provenance) = &mut self.provenance {
            provenance.unseen.take_if(|unseen| matches!(unseen, Unseen::Refit { .. }));
        }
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
