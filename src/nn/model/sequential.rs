//! A chain of layers.

use super::{
    Architecture, Layer, LayerSummary, Likelihood, Preprocessing, Provenance, Snapshot, check_chain,
};
use crate::error::require;
use crate::nn::{Method, Pruning, Spec};
use crate::{Activation, Device, Result, Tensor};

/// The KL divergence and sparsity of a whole model.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    /// One per layer.
    pub layers: Vec<LayerSummary>,
}

impl Summary {
    /// All weights divided by the kept ones. Biases are not counted.
    pub fn compression(&self) -> f64 {
        let total = |count: fn(&LayerSummary) -> u64| self.layers.iter().map(count).sum::<u64>();
        total(|layer| layer.weights) as f64 / total(|layer| layer.kept) as f64
    }

    /// The KL divergence, summed over all weights.
    pub fn kl(&self) -> f64 {
        self.layers.iter().map(|layer| layer.kl).sum()
    }
}

/// Layers applied one after another. Run it with a [`Tape`](super::Tape), or hand it to a
/// [`Trainer`](crate::Trainer).
#[derive(Debug)]
pub struct Sequential {
    pub(crate) layers: Vec<Layer>,
    preprocessing: Option<Preprocessing>,
    /// A Gaussian one's current values are in `log_variance`.
    pub(crate) likelihood: Likelihood,
    pub(crate) log_variance: Option<Tensor>,
    /// It holds only until the next step of training.
    pub(crate) provenance: Option<Provenance>,
}

impl Sequential {
    /// Chains layers of one device, under a categorical likelihood. The last has no activation, as
    /// the likelihoods take raw outputs.
    pub fn new(layers: Vec<Layer>) -> Result<Self> {
        check_chain(layers.iter().map(Layer::spec))?;
        let place = |layer: &Layer| (layer.device().location(), layer.device().precision());
        require!(
            layers.iter().all(|layer| place(layer) == place(&layers[0])),
            "the layers differ in device or precision"
        );
        Ok(Self {
            layers,
            preprocessing: None,
            likelihood: Likelihood::Categorical,
            log_variance: None,
            provenance: None,
        })
    }

    /// Fresh layers, such as an [`Architecture`]'s.
    pub fn initial(device: &Device, specs: &[Spec], seed: u64) -> Result<Self> {
        Self::from_snapshot(device, &Snapshot::initial(specs, seed)?)
    }

    /// A Sparse VD perceptron with ReLUs. `widths` runs from the input to the output.
    pub fn mlp(device: &Device, widths: &[usize], seed: u64) -> Result<Self> {
        let &[inputs, ref hidden @ .., outputs] = widths else {
            return Err(crate::Error::Invalid(
                "a perceptron needs an input width and an output width".into(),
            ));
        };
        let architecture = Architecture::mlp(hidden);
        let specs =
            architecture.specs([inputs, 1, 1], outputs, Method::SparseVd, Activation::Relu)?;
        Self::initial(device, &specs, seed)
    }

    /// Puts a model on a device.
    pub fn from_snapshot(device: &Device, snapshot: &Snapshot) -> Result<Self> {
        let layers =
            snapshot.layers.iter().map(|(spec, parameters)| Layer::new(device, *spec, parameters));
        let mut model = Self::new(layers.collect::<Result<_>>()?)?;
        if let Some(preprocessing) = &snapshot.preprocessing {
            model.set_preprocessing(preprocessing.clone())?;
        }
        model.provenance.clone_from(&snapshot.provenance);
        model.set_likelihood(snapshot.likelihood.clone())?;
        Ok(model)
    }

    /// Copies the model to the host.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let layers = self.layers.iter().map(|layer| Ok((*layer.spec(), layer.parameters()?)));
        Ok(Snapshot {
            layers: layers.collect::<Result<_>>()?,
            preprocessing: self.preprocessing.clone(),
            likelihood: self.likelihood()?,
            provenance: self.provenance.clone(),
        })
    }

    /// The layers, from the input on.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The device that holds the model.
    pub fn device(&self) -> &Device {
        self.layers[0].device()
    }

    /// The width of the input.
    pub fn inputs(&self) -> usize {
        self.layers[0].spec().inputs()
    }

    /// The width of the output.
    pub fn outputs(&self) -> usize {
        self.layers[self.layers.len() - 1].spec().outputs()
    }

    /// Sets which weights count as pruned, in every layer.
    pub fn set_pruning(&mut self, pruning: Pruning) {
        self.layers.iter_mut().for_each(|layer| layer.set_pruning(pruning));
    }

    /// What is done to a [`Dataset`](crate::Dataset)'s examples before the first layer.
    pub fn preprocessing(&self) -> Option<&Preprocessing> {
        self.preprocessing.as_ref()
    }

    /// Sets the preprocessing, which is saved with the model.
    pub fn set_preprocessing(&mut self, preprocessing: Preprocessing) -> Result<()> {
        preprocessing.check(self.inputs(), self.outputs())?;
        self.preprocessing = Some(preprocessing);
        Ok(())
    }

    /// What the outputs mean. It waits for the device if the noise is learned.
    pub fn likelihood(&self) -> Result<Likelihood> {
        match &self.log_variance {
            Some(log_variance) if self.learns_noise() => {
                Ok(Likelihood::Gaussian { log_variance: log_variance.to_vec()?, learned: true })
            }
            _ => Ok(self.likelihood.clone()),
        }
    }

    /// Sets the likelihood, which is saved with the model.
    pub fn set_likelihood(&mut self, likelihood: Likelihood) -> Result<()> {
        likelihood.check(self.outputs())?;
        self.log_variance = likelihood.log_variance_on(self.device())?;
        self.likelihood = likelihood;
        Ok(())
    }

    pub(crate) fn learns_noise(&self) -> bool {
        matches!(self.likelihood, Likelihood::Gaussian { learned: true, .. })
    }

    /// Measures each layer's KL divergence and sparsity. It waits for the device.
    pub fn summary(&self) -> Result<Summary> {
        Ok(Summary { layers: self.layers.iter().map(Layer::summary).collect::<Result<_>>()? })
    }
}
