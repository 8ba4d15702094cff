//! Launching a convolution's products.

use super::Cuda;
use super::call::Params;
use super::entries::{self, ProductEntries};
use super::images::{Geometry, Phase};
use super::narrow::is_narrow;
use super::params::{ConvolutionForwardParams, ConvolutionInputParams, ConvolutionWeightParams};
use super::products::{Product, Second, Sides};
use crate::ops::{BackwardInput, BackwardWeight, Convolution, Forward, Mode, Sample, Sampled};
use crate::{Noise, Result};

/// Which kernels a product needs, and one group's rows, columns and depth.
struct GroupProduct<P> {
    entries: ProductEntries<P>,
    second: Second,
    size: [u32; 3],
}

fn input_params(
    of: Geometry,
    phases: [Phase; 2],
    op: &BackwardInput<'_>,
) -> ConvolutionInputParams {
    let mut p = ConvolutionInputParams {
        g: of.output_patches(phases, op.g),
        w: of.kernel_taps(phases, op.w),
        x: of.inputs_in(phases, op.x),
        dx: of.inputs_in(phases, op.dx.view()),
        input_activation: op.input_activation as u32,
        ..Default::default()
    };
    match op.sampled {
        Sampled::Lrt { r } => {
            p.s = of.kernel_taps(phases, op.s);
            p.r = of.output_patches(phases, r);
        }
        Sampled::Flipout { flips, .. } => {
            p.s = of.kernel_taps(phases, flips.delta);
            p.r = of.output_patches(phases, flips.output_signs);
            p.input_signs = of.inputs_in(phases, flips.input_signs);
        }
        _ => {}
    }
    p
}

impl Cuda {
    pub(super) fn convolve(
        &self,
        convolution: Convolution,
        op: Forward<'_>,
        mode: Mode,
    ) -> Result<()> {
        let of = Geometry { convolution, layout: mode.layout };
        let second = Second::of_forward(op.sample.as_ref());
        let mut p = ConvolutionForwardParams {
            x: of.input_patches(op.x),
            w: of.weights(op.w),
            bias: of.bias(op.bias),
            y: of.outputs(op.y.view()),
            activation: op.activation as u32,
            ..Default::default()
        };
        match op.sample {
            Some(Sample::Lrt { s, noise, r }) => {
                let row_offset = noise.row_offset.wrapping_mul(p.y.positions.value);
                p.s = of.weights(s);
                p.noise = self.noise(Noise { row_offset, ..noise });
                p.r = r.map(|r| of.outputs(r.view())).unwrap_or_default();
            }
            Some(Sample::Flipout(flips)) => {
                p.s = of.weights(flips.delta);
                p.input_signs = of.input_patches(flips.input_signs);
                p.r = of.outputs(flips.output_signs);
            }
            _ => {}
        }
        let size = [p.y.rows, p.y.cols, p.w.cols];
        self.in_groups(
            convolution,
            GroupProduct { entries: entries::CONVOLVE, second, size },
            mode,
            p,
        )
    }

    /// One launch for each phase, so that a stride makes no products with zeros.
    pub(super) fn convolve_back(
        &self,
        convolution: Convolution,
        op: BackwardInput<'_>,
        mode: Mode,
    ) -> Result<()> {
        let of = Geometry { convolution, layout: mode.layout };
        let second = Second::of_backward(op.sampled);
        of.phases().try_for_each(|phases| {
            let p = input_params(of, phases, &op);
            let size = [p.dx.rows, p.dx.cols, p.w.rows];
            let product = GroupProduct { entries: entries::CONVOLVE_BACK, second, size };
            self.in_groups(convolution, product, mode, p)
        })
    }

    pub(super) fn correlate(
        &self,
        convolution: Convolution,
        op: BackwardWeight<'_>,
        mode: Mode,
    ) -> Result<()> {
        let of = Geometry { convolution, layout: mode.layout };
        let second = Second::of_backward(op.sampled);
        let mut p = ConvolutionWeightParams {
            g: of.outputs(op.g),
            x: of.input_patches(op.x),
            dw: of.weights(op.dw.view()),
            ds: op.ds.map(|ds| of.weights(ds.view())).unwrap_or_default(),
            db: of.bias(op.db.map(|db| db.into_view())),
            accumulate: op.accumulate.into(),
            ..Default::default()
        };
        match op.sampled {
            Sampled::Lrt { r } => p.r = of.outputs(r),
            Sampled::Shared { weight_r } => p.weight_r = of.weights(weight_r),
            Sampled::Flipout { flips, weight_r } => {
                p.r = of.outputs(flips.output_signs);
                p.input_signs = of.input_patches(flips.input_signs);
                p.weight_r = of.weights(weight_r);
            }
            _ => {}
        }
        let size = [p.dw.rows, p.dw.cols, p.g.rows];
        self.in_groups(
            convolution,
            GroupProduct { entries: entries::CORRELATE, second, size },
            mode,
            p,
        )
    }

    fn in_groups<P: Params>(
        &self,
        convolution: Convolution,
        GroupProduct { entries, second, size }: GroupProduct<P>,
        mode: Mode,
        params: P,
    ) -> Result<()> {
        let product = Product { entries, second, size, sides: Sides::Images(convolution.groups) };
        if is_narrow(convolution) {
            self.narrow_product(convolution, product, mode, params)
        } else {
            self.product(product, mode.precision, params)
        }
    }
}
