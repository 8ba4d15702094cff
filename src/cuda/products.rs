//! Launching the three products: which kernel an estimator needs, and where its operands go.

use super::call::{Arguments, Params};
use super::cost::{Epilogue, Recipe};
use super::entries::{self, Entry, ProductEntries};
use super::mainloop::Mainloop;
use super::modules::{Kernel, Module};
use super::params::{
    BackwardInputParams, BackwardWeightParams, ForwardParams, Matrix, Schedule, TensorMaps,
};
use super::plan::{Plan, Problem};
use super::{Cuda, tensor_map};
use crate::ops::{BackwardInput, Forward, Sample, Sampled};
use crate::{Precision, Result};

/// What a kernel's second product is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Second {
    /// It has none: it serves the mean, or one sample of the weights.
    Nothing,
    Lrt,
    Flipout,
}

impl Second {
    pub(super) fn of_forward(sample: Option<&Sample<'_>>) -> Self {
        match sample {
            None => Self::Nothing,
            Some(Sample::Flipout(_)) => Self::Flipout,
            Some(Sample::Lrt { .. } | Sample::PerExample(_)) => Self::Lrt,
        }
    }

    pub(super) fn of_backward(sampled: Sampled<'_>) -> Self {
        match sampled {
            Sampled::Mean | Sampled::Shared { .. } => Self::Nothing,
            Sampled::Flipout { .. } => Self::Flipout,
            Sampled::Lrt { .. } | Sampled::PerExample(_) => Self::Lrt,
        }
    }
}

impl<P> ProductEntries<P> {
    pub(super) fn name(&self, second: Second) -> &'static str {
        match second {
            Second::Nothing => self.plain,
            Second::Lrt => self.lrt,
            Second::Flipout => self.flipout,
        }
    }
}

pub(super) struct Product<P> {
    pub entries: ProductEntries<P>,
    pub second: Second,
    /// The output's rows and columns, and the depth.
    pub size: [u32; 3],
    pub sides: Sides,
}

pub(super) enum Sides {
    Matrices(Matrices),
    /// A convolution's, in this many groups.
    Images(usize),
}

/// Each pair's second may be absent.
pub(super) struct Matrices {
    left: [Matrix; 2],
    right: [Matrix; 2],
    /// Those that TMA may store.
    outputs: [Matrix; 2],
}

impl<P> Product<P> {
    fn problem(&self, precision: Precision) -> Problem {
        let (products, operands) = match self.second {
            Second::Nothing => (1, 2),
            // The square of the input needs no matrix of its own.
            Second::Lrt if self.entries.epilogue != Epilogue::InputGradient => (2, 3),
            Second::Lrt | Second::Flipout => (2, 4),
        };
        let (mappable, groups) = match &self.sides {
            Sides::Matrices(all) => ([all.left, all.right].iter().all(tensor_map::can_read), None),
            Sides::Images(groups) => (false, Some(*groups)),
        };
        let recipe = Recipe { epilogue: self.entries.epilogue, precision, products, operands };
        Problem { size: self.size.map(|side| side as usize), recipe, mappable, groups }
    }
}

impl Cuda {
    pub(super) fn product<P: Params>(
        &self,
        product: Product<P>,
        precision: Precision,
        params: P,
    ) -> Result<()> {
        let (plan, launch) = self.kernels.planner.product(product.problem(precision))?;
        let mut arguments = Arguments::new(params);
        let mut schedule = self.schedule(&plan, &mut arguments)?;
        let module = match &product.sides {
            Sides::Images(_) => Module::Convolution(precision),
            Sides::Matrices(_) if plan.mainloop != Mainloop::Hopper => Module::Portable(precision),
            Sides::Matrices(Matrices { left, right, outputs }) => {
                self.queue.bind()?;
                let mut maps = TensorMaps {
                    left: tensor_map::of_operands(left)?,
                    right: tensor_map::of_operands(right)?,
                    ..TensorMaps::default()
                };
                if tensor_map::can_write(outputs) {
                    maps.outputs = tensor_map::of_outputs(outputs)?;
                    schedule.mapped_outputs = 1 + u32::from(outputs[1].rows > 0);
                }
                arguments.set_within_footprint(2, maps);
                Module::Hopper
            }
        };
        arguments.set_within_footprint(1, schedule);
        let kernel = Kernel {
            module,
            name: product.entries.name(product.second),
            mainloop: Some(plan.mainloop),
        };
        self.launch(kernel, launch, arguments)
    }

    fn schedule(&self, plan: &Plan, arguments: &mut Arguments) -> Result<Schedule> {
        Ok(Schedule {
            tile_rows: plan.tile_rows as u32,
            tile_cols: plan.tile_cols as u32,
            pieces: plan.pieces() as u32,
            whole_tiles: plan.whole_tiles as u32,
            splits: plan.splits as u32,
            steps: plan.steps as u32,
            steps_per_split: plan.steps_per_split() as u32,
            ..self.with_workspace(plan.splits, arguments)?
        })
    }

    /// Gives a warp to each `group` of a row's items.
    fn per_example<P: Params>(
        &self,
        entry: Entry<P>,
        [rows, items]: [u32; 2],
        group: u32,
        params: P,
    ) -> Result<()> {
        let warps = rows as usize * items.div_ceil(group).max(1) as usize;
        self.strided(entry, warps.saturating_mul(32), params)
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
        let second = Second::of_forward(op.sample.as_ref());
        match op.sample {
            None => {}
            Some(Sample::Lrt { s, noise, r }) => {
                (p.s, p.noise, p.r) = (s.into(), self.noise(noise), r.into())
            }
            Some(Sample::Flipout(flips)) => [p.s, p.input_signs, p.r] = flips.into(),
            Some(Sample::PerExample(each)) => {
                (p.s, p.noise) = (each.s.into(), self.noise(each.noise));
                return self.per_example(entries::PER_EXAMPLE_FORWARD, [p.y.cols, p.y.rows], 8, p);
            }
        }
        let saved = if second == Second::Lrt { p.r } else { Matrix::default() };
        let sides = Sides::Matrices(Matrices {
            left: [p.x, p.input_signs],
            right: [p.w, p.s],
            outputs: [p.y, saved],
        });
        let size = [p.y.rows, p.y.cols, p.x.cols];
        self.product(Product { entries: entries::FORWARD, second, size, sides }, precision, p)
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
        let second = Second::of_backward(op.sampled);
        match op.sampled {
            Sampled::Lrt { r } => (p.s, p.r) = (op.s.into(), r.into()),
            Sampled::Flipout { flips, .. } => [p.s, p.input_signs, p.r] = flips.into(),
            Sampled::Mean | Sampled::Shared { .. } => {}
            Sampled::PerExample(noise) => {
                (p.s, p.noise) = (op.s.into(), self.noise(noise));
                return self.per_example(
                    entries::PER_EXAMPLE_BACKWARD_INPUT,
                    [p.dx.rows, p.dx.cols],
                    32,
                    p,
                );
            }
        }
        let sides = Sides::Matrices(Matrices {
            left: [p.g, p.r],
            right: [p.w, p.s],
            outputs: [p.dx, Matrix::default()],
        });
        let size = [p.dx.rows, p.dx.cols, p.g.cols];
        let product = Product { entries: entries::BACKWARD_INPUT, second, size, sides };
        self.product(product, precision, p)
    }

    /// `p` holds `g`, `x`, `s`, and where the gradients go.
    pub(super) fn launch_backward_weight(
        &self,
        entries: ProductEntries<BackwardWeightParams>,
        mut p: BackwardWeightParams,
        sampled: Sampled<'_>,
        precision: Precision,
    ) -> Result<()> {
        let second = Second::of_backward(sampled);
        match sampled {
            Sampled::Mean => {}
            Sampled::Lrt { r } => p.r = r.into(),
            Sampled::Shared { weight_r } => p.weight_r = weight_r.into(),
            Sampled::Flipout { flips, weight_r } => {
                ([_, p.input_signs, p.r], p.weight_r) = (flips.into(), weight_r.into())
            }
            Sampled::PerExample(noise) => {
                p.noise = self.noise(noise);
                return self.per_example(
                    entries::PER_EXAMPLE_BACKWARD_WEIGHT,
                    [p.g.cols, p.x.cols],
                    32,
                    p,
                );
            }
        }
        let sides = Sides::Matrices(Matrices {
            left: [p.g, p.r],
            right: [p.x, p.input_signs],
            outputs: Default::default(),
        });
        let size = [p.g.cols, p.x.cols, p.g.rows];
        self.product(Product { entries, second, size, sides }, precision, p)
    }
}
