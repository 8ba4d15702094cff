//! Launching the three products: which kernel an estimator needs, and where its operands go.

use super::call::Arguments;
use super::modules::{Kernel, Module};
use super::params::{
    BackwardInputParams, BackwardWeightParams, ForwardParams, Matrix, Schedule, TensorMaps,
};
use super::plan::{Mainloop, Problem};
use super::{Cuda, tensor_map};
use crate::ops::{BackwardInput, Forward, Sample, Sampled};
use crate::{Precision, Result};

/// A product's kernel, and its size as rows, columns and depth.
pub(super) struct Product {
    pub name: &'static str,
    pub size: [u32; 3],
    pub sides: Sides,
}

pub(super) enum Sides {
    /// The two matrices of each side.
    Matrices([Matrix; 4]),
    /// A convolution's, in this many groups.
    Images(usize),
}

/// The kernel of a forward pass on tensor cores.
pub(super) fn forward_name(sample: Option<&Sample<'_>>) -> &'static str {
    match sample {
        None => "forward_plain",
        Some(Sample::Flipout(_)) => "forward_flipout",
        Some(_) => "forward",
    }
}

/// The kernels of the input's and the weights' gradients.
pub(super) fn backward_names(sampled: Sampled<'_>) -> [&'static str; 2] {
    match sampled {
        Sampled::Mean | Sampled::Shared { .. } => ["backward_input_plain", "backward_weight_plain"],
        Sampled::Flipout { .. } => ["backward_input", "backward_weight_flipout"],
        Sampled::Lrt { .. } | Sampled::PerExample(_) => ["backward_input", "backward_weight"],
    }
}

impl Cuda {
    pub(super) fn product(
        &self,
        product: Product,
        precision: Precision,
        params: impl bytemuck::Pod,
    ) -> Result<()> {
        let Product { name, size, sides } = product;
        let (mut module, matrices, groups) = match &sides {
            Sides::Matrices(matrices) => (Module::Portable(precision), &matrices[..], None),
            Sides::Images(groups) => (Module::Convolution(precision), &[][..], Some(*groups)),
        };
        let used = || {
            matrices.iter().enumerate().filter(|(index, matrix)| index % 2 == 0 || matrix.rows > 0)
        };
        let mappable = used().all(|(_, matrix)| tensor_map::is_mappable(matrix));
        let (plan, launch) = self.kernels.planner.product(Problem {
            size: size.map(|side| side as usize),
            precision,
            mappable,
            groups,
        })?;
        let [parts, arrivals] = if plan.splits > 1 { self.split_workspace()? } else { [0; 2] };
        let [tile_rows, tile_cols, splits, steps, steps_per_split] =
            [plan.tiles[0], plan.tiles[1], plan.splits, plan.steps, plan.steps_per_split()]
                .map(|count| count as u32);
        let mut arguments = Arguments::new(params);
        arguments.set(
            1,
            Schedule {
                parts,
                arrivals,
                tile_rows,
                tile_cols,
                splits,
                steps,
                steps_per_split,
                padding: 0,
            },
        );
        if plan.mainloop == Mainloop::Hopper {
            self.queue.bind()?;
            let mut maps = [[0; 16]; 4];
            used().try_for_each(|(index, matrix)| {
                tensor_map::encode(matrix).map(|map| maps[index] = map)
            })?;
            arguments.set(2, TensorMaps { left: [maps[0], maps[1]], right: [maps[2], maps[3]] });
            module = Module::Hopper;
        }
        self.launch(Kernel { module, name, mainloop: Some(plan.mainloop) }, launch, arguments)
    }

    /// Gives a warp to each `group` of a row's items.
    fn per_example(
        &self,
        name: &'static str,
        [rows, items]: [u32; 2],
        group: u32,
        params: impl bytemuck::Pod,
    ) -> Result<()> {
        let warps = rows as usize * items.div_ceil(group).max(1) as usize;
        self.strided(Module::PerExample, name, warps.saturating_mul(32), params)
    }

    pub(super) fn launch_forward(&self, op: Forward<'_>, precision: Precision) -> Result<()> {
        let mut p = ForwardParams {
            x: op.x.into(),
            w: op.w.into(),
            bias: op.bias.into(),
            y: op.y.into(),
            activation: op.activation as u32,
            ..ForwardParams::default()
        };
        let name = forward_name(op.sample.as_ref());
        match op.sample {
            None => {}
            Some(Sample::Lrt { s, noise, r }) => {
                (p.s, p.noise, p.r) = (s.into(), self.noise(noise), r.into())
            }
            Some(Sample::Flipout(flips)) => [p.s, p.input_signs, p.r] = flips.into(),
            Some(Sample::PerExample(each)) => {
                (p.s, p.noise) = (each.s.into(), self.noise(each.noise));
                return self.per_example(name, [p.y.cols, p.y.rows], 8, p);
            }
        }
        let (size, sides) =
            ([p.y.rows, p.y.cols, p.x.cols], Sides::Matrices([p.x, p.input_signs, p.w, p.s]));
        self.product(Product { name, size, sides }, precision, p)
    }

    pub(super) fn launch_backward_input(
        &self,
        op: BackwardInput<'_>,
        precision: Precision,
    ) -> Result<()> {
        let mut p = BackwardInputParams {
            g: op.g.into(),
            w: op.w.into(),
            x: op.x.into(),
            dx: op.dx.into(),
            input_activation: op.input_activation as u32,
            ..BackwardInputParams::default()
        };
        let [name, _] = backward_names(op.sampled);
        match op.sampled {
            Sampled::Lrt { r } => (p.s, p.r) = (op.s.into(), r.into()),
            Sampled::Flipout { flips, .. } => [p.s, p.input_signs, p.r] = flips.into(),
            Sampled::Mean | Sampled::Shared { .. } => {}
            Sampled::PerExample(noise) => {
                (p.s, p.noise) = (op.s.into(), self.noise(noise));
                return self.per_example(name, [p.dx.rows, p.dx.cols], 32, p);
            }
        }
        let (size, sides) =
            ([p.dx.rows, p.dx.cols, p.g.cols], Sides::Matrices([p.g, p.r, p.w, p.s]));
        self.product(Product { name, size, sides }, precision, p)
    }

    /// `p` holds `g`, `x`, `s`, and where the gradients go.
    pub(super) fn launch_backward_weight(
        &self,
        mut p: BackwardWeightParams,
        sampled: Sampled<'_>,
        precision: Precision,
    ) -> Result<()> {
        let [_, name] = backward_names(sampled);
        match sampled {
            Sampled::Mean => {}
            Sampled::Lrt { r } => p.r = r.into(),
            Sampled::Shared { weight_r } => p.weight_r = weight_r.into(),
            Sampled::Flipout { flips, weight_r } => {
                ([_, p.input_signs, p.r], p.weight_r) = (flips.into(), weight_r.into())
            }
            Sampled::PerExample(noise) => {
                p.noise = self.noise(noise);
                return self.per_example(name, [p.g.cols, p.x.cols], 32, p);
            }
        }
        let (size, sides) =
            ([p.g.cols, p.x.cols, p.g.rows], Sides::Matrices([p.g, p.r, p.x, p.input_signs]));
        self.product(Product { name, size, sides }, precision, p)
    }
}
