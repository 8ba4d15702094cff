//! A layer's backward pass, on borrowed memory.

use super::workspace::{Kept, Saved};
use super::{Parameters, Pass};
use crate::error::require;
use crate::ops::{
    BackwardInput, BackwardWeight, DropoutBackward, Flipout, MaxPoolBackward, PrepareBackward,
    Sampled, Sum,
};
use crate::tensor::Cutter;
use crate::{Activation, Noise, Purpose, Result, View, ViewMut};

/// The memory of a backward pass.
#[derive(Debug)]
pub struct Backward<'a> {
    /// What the forward pass left.
    pub saved: View<'a>,
    /// The second [workspace](super::Spec::workspace_sizes).
    pub scratch: ViewMut<'a>,
    /// The gradient of the output, taken back through the layer's activation, in the precision's
    /// type.
    pub g: View<'a>,
    /// The activation that produced the input. Its derivative makes `dx` the previous layer's `g`.
    pub input_activation: Activation,
    /// Receives the input's gradient.
    pub dx: Option<ViewMut<'a>>,
    /// Receive the parameters' gradients, without the KL's share: f32.
    pub gradients: Option<Parameters<ViewMut<'a>>>,
}

/// The operands of a layer's two backward products.
struct Products<'a> {
    x: View<'a>,
    g: View<'a>,
    dx: Option<(ViewMut<'a>, Activation)>,
    /// `dw`, `ds` and `db`.
    weights: Option<(ViewMut<'a>, [Option<ViewMut<'a>>; 2])>,
}

impl<'a> Kept<View<'a>> {
    /// The noise for the backward ops, and the sample that stood in for `w`, if one did.
    pub(super) fn sampled(&self, weight_noise: Noise) -> (Sampled<'a>, Option<View<'a>>) {
        match *self {
            Self::Nothing => (Sampled::Mean, None),
            Self::Lrt { r } => (Sampled::Lrt { r }, None),
            Self::Shared([w, weight_r]) => (Sampled::Shared { weight_r }, Some(w)),
            Self::Flipout { delta: [delta, weight_r], signs: [input_signs, output_signs] } => (
                Sampled::Flipout { flips: Flipout { delta, input_signs, output_signs }, weight_r },
                None,
            ),
            Self::PerExample(_) => (Sampled::PerExample(weight_noise), None),
        }
    }
}

impl Pass<'_> {
    /// The gradients of the forward pass that had the same arguments and left `saved`.
    pub fn backward(&self, op: Backward<'_>) -> Result<()> {
        let Backward { saved, scratch, mut g, input_activation, mut dx, mut gradients } = op;
        let (Self { device, spec, .. }, batch, saved) =
            (*self, self.x.shape()[0], self.saved(saved)?);
        let mut cutter = Cutter::writing(scratch, "scratch", self.plan().sizes()[1].shape(batch))?;
        let mut scratch = self.plan().scratch(batch, &mut |dtype, shape| cutter.take(dtype, shape));
        if let Some(gradients) = &gradients {
            spec.check_shapes("gradients", gradients.as_ref().map(ViewMut::shape))?;
        }
        if let (Some(pooling), Some(x), Some(mut dx)) =
            (spec.pooling(), saved.unpooled, scratch.unpooled)
        {
            device.max_pool_backward(MaxPoolBackward { pooling, x, g, dx: dx.reborrow() })?;
            g = dx.into_view();
        }

        // A learned mask needs the gradient behind it, whether or not the caller wants the input's.
        let mut through_mask =
            scratch.dropped.filter(|_| dx.is_some() || scratch.dx.is_some() && gradients.is_some());
        let products = Products {
            x: saved.dropped.unwrap_or(self.x),
            g,
            dx: match &mut through_mask {
                Some(room) => Some((room.reborrow(), Activation::Identity)),
                None => dx.as_mut().map(|dx| (dx.reborrow(), input_activation)),
            },
            weights: gradients.as_mut().map(|all| {
                let ds = scratch.shares.as_mut().map(|[shares, _]| shares).or(all.spread.as_mut());
                let ds = ds.filter(|_| self.plan().makes_operands()[1]);
                (
                    all.theta.reborrow(),
                    [ds, all.bias.as_mut()].map(|view| view.map(ViewMut::reborrow)),
                )
            }),
        };
        self.products(products, &saved, scratch.example)?;
        if let (Some(g), Some(mask), Some(dx)) = (through_mask, self.mask(), dx.or(scratch.dx)) {
            let (noise, shares) = (
                self.noise(Purpose::Mask),
                scratch.shares.as_mut().map(|[shares, _]| shares.reborrow()),
            );
            device.dropout_backward(DropoutBackward {
                mask,
                noise,
                x: self.x,
                input_activation,
                g: g.view(),
                dx,
                shares,
            })?;
        }
        gradients.map_or(Ok(()), |gradients| self.chain(gradients, scratch.shares, saved.bias))
    }

    pub(super) fn saved<'b>(&self, saved: View<'b>) -> Result<Saved<View<'b>>> {
        let batch = self.x.shape()[0];
        let mut cutter = Cutter::reading(saved, "saved", self.plan().sizes()[0].shape(batch))?;
        Ok(self.plan().saved(batch, &mut |dtype, shape| cutter.take(dtype, shape)))
    }

    fn products(
        &self,
        mut all: Products<'_>,
        saved: &Saved<View<'_>>,
        example: Option<[ViewMut<'_>; 2]>,
    ) -> Result<()> {
        let (operands @ [w, s], convolution, batch) =
            (self.operands([saved.w, saved.s]), self.spec.convolution(), all.x.shape()[0]);
        require!(
            all.g.shape()[0] == batch
                && all.dx.as_ref().is_none_or(|(dx, _)| dx.shape()[0] == batch),
            "`g` and `dx` need a row for each of the {batch} examples"
        );
        let mut run = |rows: std::ops::Range<usize>, w: View<'_>, sampled: Sampled<'_>| {
            let (x, g, accumulate) =
                (all.x.rows(rows.clone()), all.g.rows(rows.clone()), rows.start > 0);
            if let Some((dx, activation)) = &mut all.dx {
                let (dx, input_activation) = (dx.reborrow().rows(rows), *activation);
                self.device.backward_input(BackwardInput {
                    convolution,
                    g,
                    w,
                    s,
                    x,
                    sampled,
                    input_activation,
                    dx,
                })?;
            }
            let Some((dw, rest)) = &mut all.weights else { return Ok(()) };
            let [ds, db] = rest.each_mut().map(|view| view.as_mut().map(ViewMut::reborrow));
            self.device.backward_weight(BackwardWeight {
                convolution,
                g,
                x,
                s,
                sampled,
                dw: dw.reborrow(),
                ds,
                db,
                accumulate,
            })
        };
        let Some(mut room) = example else {
            let (sampled, own) = saved.kept.sampled(self.noise(Purpose::Weight));
            return run(0..batch, own.unwrap_or(w), sampled);
        };
        // An empty batch still needs one turn, to zero the gradients.
        (0..batch.max(1)).try_for_each(|b| {
            self.sample_example(b, operands, &mut room)?;
            run(b..b + 1, room[0].view(), Sampled::Shared { weight_r: room[1].view() })
        })
    }

    /// From the gradients of the operands to those of the parameters.
    fn chain(
        &self,
        mut all: Parameters<ViewMut<'_>>,
        mut shares: Option<[ViewMut<'_>; 2]>,
        bias: Option<[View<'_>; 4]>,
    ) -> Result<()> {
        let (device, chained) = (self.device, self.plan().makes_operands()[1]);
        let sum =
            |values: View<'_>, out: ViewMut<'_>| device.sum(Sum { values, factors: None, out });
        // The mean does not depend on a spread, and a sum of no terms is zero.
        let zero =
            |out: ViewMut<'_>| sum(self.parameters.theta.block(0..out.shape()[0], 0..0), out);
        if let Some(mut out) = all.spread {
            if let Some(posterior) = self.spec.posterior(self.parameters).filter(|_| chained) {
                let (mask, d_spread) = (
                    self.spec.mask(self.sampling.is_some()),
                    shares.as_mut().map_or(out.reborrow(), |[shares, _]| shares.reborrow()),
                );
                device.prepare_backward(PrepareBackward {
                    posterior,
                    mask,
                    d_theta: all.theta,
                    d_spread,
                })?;
            }
            match shares {
                // A lone sum would leave all but one thread idle.
                Some([shares, mut rows]) if out.shape() == [1, 1] => {
                    sum(shares.view(), rows.reborrow()).and_then(|()| sum(rows.view(), out))?
                }
                Some([shares, _]) => sum(shares.view(), out)?,
                None if chained => {}
                None => zero(out)?,
            }
        }
        let (Some(d_theta), Some(mut d_spread)) = (all.bias.take(), all.bias_spread) else {
            return Ok(());
        };
        let Some((posterior, [.., weight_r])) = self.bias_posterior().zip(bias) else {
            return zero(d_spread);
        };
        device.sum(Sum {
            values: d_theta.view(),
            factors: Some(weight_r),
            out: d_spread.reborrow(),
        })?;
        device.prepare_backward(PrepareBackward { posterior, mask: None, d_theta, d_spread })
    }
}
