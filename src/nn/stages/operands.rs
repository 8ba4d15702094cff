//! A product's operands: the weights as the kernels multiply them.
//!
//! `w` holds the means, with zeros where they are pruned, and `s` the variances. Both are in the
//! precision's types. Where `w` would only be a copy of `theta`, it is not made.

use crate::nn::{Parameters, Spec};
use crate::ops::{Convert, Operands, Posterior, Prepare};
use crate::{DType, Device, Precision, Result, Threshold, View, ViewMut};

/// One value for each operand that has to be made.
#[derive(Clone, Copy, Debug)]
pub(in crate::nn) struct Prepared<V> {
    pub w: Option<V>,
    pub s: Option<V>,
}

/// Both operands, as the ops take them.
#[derive(Clone, Copy)]
pub(in crate::nn) struct OperandViews<'a> {
    pub w: View<'a>,
    pub s: View<'a>,
}

impl Prepared<DType> {
    /// The types of those that a layer needs.
    pub(in crate::nn) fn needed(spec: &Spec, precision: Precision, is_sampled: bool) -> Self {
        let meaning = spec.method.meaning();
        // Pruning compares each mean with its variance, so then even the mean needs both.
        let needs_both = meaning.weight_variance().is_some() && (is_sampled || meaning.prunes);
        let is_narrow = precision.dtype() != DType::F32;
        Self {
            w: (needs_both || is_narrow).then_some(precision.dtype()),
            s: needs_both.then_some(precision.of_noise().dtype()),
        }
    }
}

impl<V> Prepared<V> {
    pub(in crate::nn) const NONE: Self = Self { w: None, s: None };

    pub(in crate::nn) fn map<U>(self, mut change: impl FnMut(V) -> U) -> Prepared<U> {
        Prepared { w: self.w.map(&mut change), s: self.s.map(change) }
    }

    pub(in crate::nn) fn as_mut(&mut self) -> Prepared<&mut V> {
        Prepared { w: self.w.as_mut(), s: self.s.as_mut() }
    }
}

impl<'a> Prepared<View<'a>> {
    /// `theta` is `w` if none was made. It also stands in for a missing `s`, which no op then reads.
    pub(in crate::nn) fn or_theta(self, theta: View<'a>) -> OperandViews<'a> {
        OperandViews { w: self.w.unwrap_or(theta), s: self.s.unwrap_or(theta) }
    }
}

impl<'a> Prepared<ViewMut<'a>> {
    pub(in crate::nn) fn both(self) -> Option<Operands<'a>> {
        Some(Operands { w: self.w?, s: self.s? })
    }

    /// Makes them from the parameters. `pruning` is the threshold from which a mean counts as zero.
    pub(in crate::nn) fn fill(
        self,
        device: &Device,
        spec: &Spec,
        parameters: Parameters<View<'_>>,
        pruning: Option<Threshold>,
    ) -> Result<()> {
        match (self.w, self.s, spec.posterior(parameters)) {
            (Some(w), Some(s), Some(posterior)) => {
                device.prepare(Prepare { posterior, mask: pruning, operands: Operands { w, s } })
            }
            (Some(w), ..) => device.convert(Convert { from: parameters.theta, to: w }),
            (None, ..) => Ok(()),
        }
    }
}

impl Spec {
    /// The weights' distribution, if they have one.
    pub fn posterior<'a>(&self, parameters: Parameters<View<'a>>) -> Option<Posterior<'a>> {
        Some(Posterior {
            theta: parameters.theta,
            spread: parameters.spread?,
            variance: self.method.meaning().weight_variance()?,
        })
    }
}
