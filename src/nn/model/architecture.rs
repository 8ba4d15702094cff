//! Networks by name.

use std::fmt;
use std::str::FromStr;

use crate::nn::{Connection, Method, Spec};
use crate::ops::{Convolution, Window};
use crate::{Activation, Error, Result};

/// The most layers in a named network.
const MAX_LAYERS: usize = 1000;

/// The highest dropout rate on raw inputs and on images, which carry less redundancy.
const INPUT_RATE: f32 = 0.2;

/// A network's hidden layers. It parses from and prints as `lenet-300-100`, `lenet-5`,
/// `mlp:W1,W2,...` or `cnn:C1,C2,...:W1,W2,...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Architecture {
    /// The channels of each convolution, which is followed by 2x2 max pooling.
    pub channels: Vec<usize>,
    /// The window of those convolutions.
    pub window: Window,
    /// The widths of the linear layers after them.
    pub widths: Vec<usize>,
}

impl Architecture {
    /// Linear layers of these hidden widths.
    pub fn mlp(widths: &[usize]) -> Self {
        Self {
            channels: Vec::new(),
            window: Window { padding: [1; 2], ..Window::square(3, 1) },
            widths: widths.into(),
        }
    }

    /// Caffe's LeNet-5: 20 and 50 channels at 5x5, then 500 units.
    pub fn lenet_5() -> Self {
        Self { channels: vec![20, 50], window: Window::square(5, 1), widths: vec![500] }
    }

    /// Its layers, from an `input` of channels, height and width to `outputs` values. Each gets
    /// the method as [`Method::for_layer`] has it.
    pub fn specs(
        &self,
        mut input: [usize; 3],
        outputs: usize,
        method: Method,
        activation: Activation,
    ) -> Result<Vec<Spec>> {
        method.check()?;
        let mut specs = Vec::new();
        for &out_channels in &self.channels {
            let connection = Connection::Conv2d(Convolution {
                input,
                out_channels,
                window: self.window,
                groups: 1,
            });
            let spec =
                Spec { activation, pool: Some(Window::square(2, 2)), ..Spec::new(connection) };
            spec.check().map_err(|error| {
                Error::Invalid(format!(
                    "{self} does not fit these inputs: in layer {}, {error}",
                    specs.len()
                ))
            })?;
            input = spec.output();
            specs.push(spec);
        }
        let mut inputs = input.iter().product();
        for (index, &width) in self.widths.iter().chain([&outputs]).enumerate() {
            let activation =
                if index < self.widths.len() { activation } else { Activation::Identity };
            specs.push(Spec { activation, ..Spec::linear(inputs, width) });
            inputs = width;
        }
        Ok(specs
            .iter()
            .enumerate()
            .map(|(index, spec)| Spec { method: method.for_layer(index, spec), ..*spec })
            .collect())
    }
}

impl Method {
    /// The method as a network applies it to its layer at `index`. Binary and Gaussian dropout get a
    /// rate of at most 0.2 on the first layer and on convolutions.
    pub fn for_layer(self, index: usize, spec: &Spec) -> Self {
        match self.meaning().dropout_rate() {
            Some(rate) if index == 0 || spec.convolution().is_some() => {
                self.with_rate(rate.min(INPUT_RATE))
            }
            _ => self,
        }
    }
}

impl Default for Architecture {
    /// LeNet-300-100.
    fn default() -> Self {
        Self::mlp(&[300, 100])
    }
}

impl FromStr for Architecture {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let sizes = |list: &str| -> Option<Vec<usize>> {
            let parts = list.split(',').filter(|_| !list.is_empty());
            parts.map(|size| size.trim().parse().ok().filter(|&size| size > 0)).collect()
        };
        let cnn = |channels, widths| {
            Some(Self {
                channels: sizes(channels).filter(|channels| !channels.is_empty())?,
                ..Self::mlp(&sizes(widths)?)
            })
        };
        let text = text.to_lowercase();
        let parsed = match text.split(':').collect::<Vec<_>>()[..] {
            ["lenet-300-100"] => Some(Self::default()),
            ["lenet-5"] => Some(Self::lenet_5()),
            ["mlp", widths] => sizes(widths).map(|widths| Self::mlp(&widths)),
            ["cnn", channels] => cnn(channels, ""),
            ["cnn", channels, widths] => cnn(channels, widths),
            _ => None,
        };
        parsed.filter(|parsed| parsed.channels.len() + parsed.widths.len() < MAX_LAYERS).ok_or_else(|| {
            Error::Invalid(format!("expected lenet-300-100, lenet-5, mlp:W1,W2,... or cnn:C1,C2,...:W1,W2,..., with positive sizes and at most {MAX_LAYERS} layers"))
        })
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = |sizes: &[usize]| Vec::from_iter(sizes.iter().map(usize::to_string)).join(",");
        if *self == Self::lenet_5() {
            f.write_str("lenet-5")
        } else if self.channels.is_empty() {
            write!(f, "mlp:{}", listed(&self.widths))
        } else {
            write!(f, "cnn:{}:{}", listed(&self.channels), listed(&self.widths))
        }
    }
}
