//! A whole model in host memory.

use super::{Likelihood, Preprocessing, Provenance, Unseen, check_chain};
use crate::error::require;
use crate::memory::require_free;
use crate::nn::{Parameters, Spec};
use crate::{Purpose, Result};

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

    /// The width of the input.
    pub fn inputs(&self) -> usize {
        self.layers.first().map_or(0, |(spec, _)| spec.inputs())
    }

    /// The width of the output.
    pub fn outputs(&self) -> usize {
        self.layers.last().map_or(0, |(spec, _)| spec.outputs())
    }

    /// The widths of the input and of the output.
    pub fn widths(&self) -> [usize; 2] {
        [self.inputs(), self.outputs()]
    }

    /// Fails unless the parts fit together, and their values can be trained.
    pub fn check(&self) -> Result<()> {
        check_chain(self.layers.iter().map(|(spec, _)| spec))?;
        for (spec, parameters) in &self.layers {
            parameters.check(spec)?;
        }
        if let Some(preprocessing) = &self.preprocessing {
            preprocessing.check(self.inputs(), self.outputs())?;
        }
        self.likelihood.check(self.outputs())
    }

    /// The same network under other methods or pruning, to train on from here. A spread stays if
    /// its form and shape do. Otherwise it starts afresh, around the weights of the pruned mean.
    pub fn restart(mut self, specs: &[Spec]) -> Result<Self> {
        let shape = |spec: &Spec| Spec { method: <_>::default(), pruning: <_>::default(), ..*spec };
        require!(
            specs.iter().map(shape).eq(self.specs().iter().map(shape)),
            "the trained model has another architecture"
        );
        // Its record of how to train its like is for its own methods.
        if let Some(provenance) = &mut self.provenance {
            provenance.unseen.take_if(|unseen| matches!(unseen, Unseen::Refit { .. }));
        }
        for ((old, trained), new) in self.layers.iter_mut().zip(specs) {
            let form = |spec: &Spec| (spec.method.meaning().weight_variance(), spec.shapes());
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
