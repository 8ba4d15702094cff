//! A layer's parameters, or anything that it has one of for each.

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand_distr::{Distribution, StandardNormal};

use super::Spec;
use crate::error::require;
use crate::memory::try_zeroed;
use crate::tensor::check_length;
use crate::{Error, Result, Threshold, ViewMut};

/// The largest size of a spread that a layer accepts. Beyond it, Adam's moments can overflow.
pub const SPREAD_LIMIT: f32 = 60.0;

/// The most weights in one layer.
pub const MAX_WEIGHTS: usize = 1 << 31;

/// One value for each of a layer's parameters. By default they are the parameters themselves, in
/// host memory and row by row. [`Spec::shapes`] says which there are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parameters<T = Vec<f32>> {
    /// The weights, or their means.
    pub theta: T,
    /// What sets the noise: `log_sigma2`, `rho` or `log_alpha`.
    pub spread: Option<T>,
    /// The bias, or its mean.
    pub bias: Option<T>,
    /// A mean-field bias's `rho`.
    pub bias_spread: Option<T>,
}

impl<T> Parameters<T> {
    /// Changes each value.
    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> Parameters<U> {
        let Ok(changed) = self.try_map(|value| Ok::<_, std::convert::Infallible>(change(value)));
        changed
    }

    /// Changes each value, in the order of the fields, until that fails.
    pub fn try_map<U, E>(
        self,
        mut change: impl FnMut(T) -> Result<U, E>,
    ) -> Result<Parameters<U>, E> {
        Ok(Parameters {
            theta: change(self.theta)?,
            spread: self.spread.map(&mut change).transpose()?,
            bias: self.bias.map(&mut change).transpose()?,
            bias_spread: self.bias_spread.map(&mut change).transpose()?,
        })
    }

    /// Pairs the values that both have.
    pub fn zip<U>(self, other: Parameters<U>) -> Parameters<(T, U)> {
        Parameters {
            theta: (self.theta, other.theta),
            spread: self.spread.zip(other.spread),
            bias: self.bias.zip(other.bias),
            bias_spread: self.bias_spread.zip(other.bias_spread),
        }
    }

    /// Pairs each value with the next of `others`, of which there must be just as many.
    pub fn zip_list<U>(self, others: impl IntoIterator<Item = U>) -> Result<Parameters<(T, U)>> {
        let count = self.as_ref().into_iter().count();
        let miscounted = || Error::Invalid(format!("the layer has {count} parameters"));
        let mut others = others.into_iter();
        let pairs = self.try_map(|value| Ok((value, others.next().ok_or_else(miscounted)?)))?;
        if others.next().is_some() { Err(miscounted()) } else { Ok(pairs) }
    }

    /// Borrows each value.
    pub fn as_ref(&self) -> Parameters<&T> {
        let Self { theta, spread, bias, bias_spread } = self;
        Parameters {
            theta,
            spread: spread.as_ref(),
            bias: bias.as_ref(),
            bias_spread: bias_spread.as_ref(),
        }
    }

    /// Borrows each value for changing.
    pub fn as_mut(&mut self) -> Parameters<&mut T> {
        let Self { theta, spread, bias, bias_spread } = self;
        Parameters {
            theta,
            spread: spread.as_mut(),
            bias: bias.as_mut(),
            bias_spread: bias_spread.as_mut(),
        }
    }
}

impl<T, U> Parameters<(T, U)> {
    /// Takes pairs apart.
    pub fn unzip(self) -> (Parameters<T>, Parameters<U>) {
        let (theta, other_theta) = self.theta;
        let (spread, other_spread) = self.spread.unzip();
        let (bias, other_bias) = self.bias.unzip();
        let (bias_spread, other_bias_spread) = self.bias_spread.unzip();
        let others = Parameters {
            theta: other_theta,
            spread: other_spread,
            bias: other_bias,
            bias_spread: other_bias_spread,
        };
        (Parameters { theta, spread, bias, bias_spread }, others)
    }
}

impl Parameters<ViewMut<'_>> {
    /// Lends each view for a shorter time.
    pub fn reborrow(&mut self) -> Parameters<ViewMut<'_>> {
        self.as_mut().map(ViewMut::reborrow)
    }
}

impl<T> IntoIterator for Parameters<T> {
    type Item = T;
    type IntoIter = std::iter::Flatten<std::array::IntoIter<Option<T>, 4>>;

    fn into_iter(self) -> Self::IntoIter {
        [Some(self.theta), self.spread, self.bias, self.bias_spread].into_iter().flatten()
    }
}

impl Spec {
    /// The value that a spread starts from, or 0 if the layer has none.
    pub fn initial_spread(&self) -> f32 {
        self.method.meaning().spread.map_or(0.0, |spread| spread.initial)
    }

    /// The deviation that `theta` starts with, as Glorot has it.
    ///
    /// A fixed small one would leave a deep or narrow network's gradients too weak to resist the
    /// prior.
    fn initial_scale(&self) -> f32 {
        let fan_out = self.convolution().map_or(self.out_channels(), |convolution| {
            convolution.out_channels / convolution.groups * convolution.window.taps()
        });
        (2.0 / (self.depth() + fan_out) as f32).sqrt()
    }

    /// Fails unless these are the shapes of this layer's parameters.
    pub(crate) fn check_shapes(&self, name: &str, found: Parameters<[usize; 2]>) -> Result<()> {
        require!(
            found == self.shapes(),
            "the {name} have the shapes {found:?}, but the layer needs {:?}",
            self.shapes()
        );
        Ok(())
    }
}

impl Parameters {
    /// Normal weights, little noise and a zero bias.
    pub fn initial(spec: &Spec, seed: u64) -> Result<Self> {
        let mut parameters = Self::untrained(spec)?;
        let scale = spec.initial_scale();
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        for theta in &mut parameters.theta {
            let normal: f32 = StandardNormal.sample(&mut random);
            *theta = scale * normal;
        }
        Ok(parameters)
    }

    /// Zeros, with little noise.
    pub(super) fn untrained(spec: &Spec) -> Result<Self> {
        spec.check()?;
        let mut parameters =
            spec.shapes().try_map(|[rows, cols]| try_zeroed::<f32>(rows * cols))?;
        for spread in parameters.spread.iter_mut().chain(&mut parameters.bias_spread) {
            spread.fill(spec.initial_spread());
        }
        Ok(parameters)
    }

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

    /// Fails unless they fit the layer, and can be trained.
    pub fn check(&self, spec: &Spec) -> Result<()> {
        spec.check()?;
        require!(
            self.as_ref().map(drop) == spec.names().map(drop),
            "this layer's parameters are {:?}",
            Vec::from_iter(spec.names())
        );
        let limits = Parameters {
            theta: f32::MAX,
            spread: Some(SPREAD_LIMIT),
            bias: Some(f32::MAX),
            bias_spread: Some(SPREAD_LIMIT),
        };
        let described = self.as_ref().zip(spec.shapes()).zip(spec.names()).zip(limits);
        for (((values, shape), name), limit) in described {
            check_length(name, values.len(), shape)?;
            // Unlike `all`, a fold has no early exit, and so is vectorised.
            if values.iter().fold(true, |within, value| within & (value.abs() <= limit)) {
                continue;
            }
            let is_finite = values.iter().all(|value| value.is_finite());
            require!(is_finite, "a value of `{name}` is not finite");
            return Err(Error::Invalid(format!("every {name} must lie in [-{limit}, {limit}]")));
        }
        Ok(())
    }
}
