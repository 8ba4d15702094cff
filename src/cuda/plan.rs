//! From a shape and a GPU to a launch. Nothing here touches the driver.

use super::GpuPath;
use crate::{Error, Precision, Result};

/// The threads of a block in every kernel but the products.
pub(super) const BLOCK_THREADS: u32 = 256;
/// The operand tiles that a product's pipeline holds.
pub(super) const RING_TILES: usize = 12;
/// Split-K's workspace, per multiprocessor: the parts of one large tile, or of four small ones.
pub(super) const WORKSPACE_BYTES: usize = 8 * 36 * 512;
/// Split-K's counters, per multiprocessor: one for each warp of those tiles.
pub(super) const WORKSPACE_COUNTERS: usize = 16;

/// The registers that a thread of a Hopper kernel starts with.
pub(super) const HOPPER_REGISTERS: i32 = 168;

/// Enough blocks to fill any GPU many times over. Beyond it, threads loop.
const MAX_STRIDED_BLOCKS: usize = 1 << 16;
/// One warp adds all parts of a split, so more would only lengthen that.
const MAX_SPLITS: usize = 128;

/// A mainloop and its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Mainloop {
    Small,
    Large,
    Hopper,
}

impl Mainloop {
    fn extent(self) -> usize {
        if self == Self::Small { 64 } else { 128 }
    }

    /// The depth of a stage.
    pub(super) fn depth_bytes(self) -> usize {
        if self == Self::Hopper { 128 } else { 64 }
    }

    pub(super) fn shared_bytes(self) -> u32 {
        // Hopper's kernels align their ring to 1024 bytes, and keep their barriers after it.
        let extra = if self == Self::Hopper { 1024 + 256 } else { 0 };
        (RING_TILES * self.depth_bytes() * self.extent() + extra) as u32
    }

    /// A block's cycles for one stage, for its epilogue, and for each part of a split. They are
    /// estimates from an H100's tensor-core and L2 rates, not measurements.
    fn cycles(self, precision: Precision) -> [usize; 3] {
        match self {
            Self::Small if precision == Precision::F32 => [800, 2000, 500],
            Self::Small => [300, 2000, 500],
            Self::Large => [850, 6000, 2000],
            Self::Hopper => [1100, 7000, 2000],
        }
    }
}

/// A one-dimensional launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Launch {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

/// A product to be planned.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    /// The output's rows and columns, and the depth.
    pub size: [usize; 3],
    pub precision: Precision,
    /// Whether TMA can read every operand.
    pub mappable: bool,
    /// For a convolution, the number of such products. It has small tiles only.
    pub groups: Option<usize>,
}

/// A GPU, and what its user allows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Planner {
    pub multiprocessors: usize,
    pub path: GpuPath,
    pub splits: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub mainloop: Mainloop,
    /// The output's tiles, down and across.
    pub tiles: [usize; 2],
    pub groups: usize,
    /// The stages in the whole depth.
    pub steps: usize,
    /// The parts that the depth is cut into.
    pub splits: usize,
}

impl Plan {
    pub(super) fn steps_per_split(&self) -> usize {
        self.steps.div_ceil(self.splits)
    }

    fn pieces(&self) -> usize {
        (self.tiles[0] * self.tiles[1] * self.splits).saturating_mul(self.groups)
    }
}

impl Planner {
    /// The plan that should finish first. It depends on nothing else, so results repeat.
    pub(super) fn product(&self, problem: Problem) -> Result<(Plan, Launch)> {
        let Problem { size: [rows, cols, depth], precision, mappable, groups } = problem;
        let can = |mainloop| match mainloop {
            Mainloop::Small => true,
            Mainloop::Large => precision != Precision::F32,
            Mainloop::Hopper => precision == Precision::Bf16 && mappable,
        };
        let allowed: &[_] = match self.path {
            _ if groups.is_some() => &[Mainloop::Small],
            GpuPath::Small => &[Mainloop::Small],
            GpuPath::Large if can(Mainloop::Large) => &[Mainloop::Large],
            GpuPath::Hopper if can(Mainloop::Hopper) => &[Mainloop::Hopper],
            GpuPath::Any => &[Mainloop::Small, Mainloop::Large, Mainloop::Hopper],
            _ => &[Mainloop::Small, Mainloop::Large],
        };
        let groups = groups.unwrap_or(1);
        let plans = allowed.iter().filter(|&&mainloop| can(mainloop)).flat_map(|&mainloop| {
            // An output with no columns still gets one column of tiles, for the bias gradient.
            let tiles = [rows.div_ceil(mainloop.extent()), cols.div_ceil(mainloop.extent()).max(1)];
            let steps = (depth * precision.dtype().size()).div_ceil(mainloop.depth_bytes());
            let room = self.multiprocessors * (128 / mainloop.extent()).pow(2)
                / (tiles[0] * tiles[1]).max(1)
                / groups;
            let most = room.min(steps).clamp(1, MAX_SPLITS);
            let splits = self.splits.map_or(1..=most, |forced| forced.min(most)..=forced.min(most));
            splits.map(move |splits| Plan { mainloop, tiles, groups, steps, splits })
        });
        let best = plans
            .filter(|plan| i32::try_from(plan.pieces()).is_ok())
            .min_by_key(|plan| self.cycles(plan, precision));
        let plan = best.ok_or_else(|| {
            Error::Invalid(format!("a {rows}x{cols} product is past the GPU's launch limit"))
        })?;
        let (blocks, threads) = match plan.mainloop {
            Mainloop::Hopper => (plan.pieces().min(self.multiprocessors), 384),
            portable => (plan.pieces(), 2 * portable.extent() as u32),
        };
        Ok((
            plan,
            Launch { blocks: blocks as u32, threads, shared_bytes: plan.mainloop.shared_bytes() },
        ))
    }

    fn cycles(&self, plan: &Plan, precision: Precision) -> usize {
        let [stage, epilogue, part] = plan.mainloop.cycles(precision);
        let combining = if plan.splits > 1 { part * (plan.splits + 2) } else { 0 };
        let waves = plan.pieces().div_ceil(self.multiprocessors);
        waves.saturating_mul(plan.steps_per_split() * stage + epilogue).saturating_add(combining)
    }
}

/// A launch for this many threads' worth of work, of which each thread may take several.
pub(super) fn strided(threads: usize) -> Launch {
    let blocks = threads.div_ceil(BLOCK_THREADS as usize).min(MAX_STRIDED_BLOCKS) as u32;
    Launch { blocks, threads: BLOCK_THREADS, shared_bytes: 0 }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const PATHS: [GpuPath; 5] =
        [GpuPath::Portable, GpuPath::Any, GpuPath::Small, GpuPath::Large, GpuPath::Hopper];

    fn plan(path: GpuPath, size: [usize; 3]) -> Plan {
        let planner = Planner { multiprocessors: 132, path, splits: None };
        planner
            .product(Problem { size, precision: Precision::Bf16, mappable: true, groups: None })
            .unwrap()
            .0
    }

    #[test]
    fn large_products_get_large_tiles_and_hopper_only_when_allowed() {
        let mainloops = PATHS.map(|path| plan(path, [4096; 3]).mainloop);
        let [small, large, hopper] = [Mainloop::Small, Mainloop::Large, Mainloop::Hopper];
        assert_eq!(mainloops, [large, hopper, small, large, hopper]);
        assert!(PATHS.iter().all(|&path| plan(path, [4096; 3]).splits == 1));
    }

    #[test]
    fn small_and_skinny_products_are_split_to_fill_the_gpu() {
        let lenet = plan(GpuPath::Any, [100, 300, 784]);
        assert!(lenet.mainloop == Mainloop::Small && lenet.splits >= 3, "{lenet:?}");
        for size in [[8, 1024, 8192], [256, 4096, 4096], [20, 7, 2_000_000]] {
            assert!(plan(GpuPath::Any, size).pieces() >= 100, "{size:?}");
        }
        assert_eq!(plan(GpuPath::Any, [100, 10, 100]).splits, 1);
    }

    #[test]
    fn every_plan_covers_its_product_within_the_hardware_and_the_workspace() {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        for turn in 0..5000 {
            let size = [(); 3]
                .map(|()| random.random_range(0..1usize << 18) >> random.random_range(0..18));
            let problem = Problem {
                size,
                precision: Precision::ALL[turn / 2 % 4],
                mappable: turn % 7 != 0,
                groups: (turn % 11 == 0).then_some(turn % 4 + 1),
            };
            let (multiprocessors, splits) =
                (random.random_range(1..200), (turn % 2 == 0).then(|| random.random_range(1..500)));
            let (plan, launch) = Planner { multiprocessors, path: PATHS[turn % 5], splits }
                .product(problem)
                .unwrap();
            let (extent, depth) = (
                plan.mainloop.extent(),
                plan.mainloop.depth_bytes() / problem.precision.dtype().size(),
            );
            assert!(plan.tiles[0] * extent >= size[0] && plan.tiles[1] * extent >= size[1]);
            assert!(plan.splits * plan.steps_per_split() * depth >= size[2]);
            match plan.mainloop {
                Mainloop::Hopper => {
                    assert!(problem.mappable && problem.precision == Precision::Bf16)
                }
                Mainloop::Large => assert!(problem.precision != Precision::F32),
                Mainloop::Small => {}
            }
            assert!(
                launch.shared_bytes
                    <= if plan.mainloop == Mainloop::Hopper { 227 } else { 99 } * 1024
            );
            // A warp leaves 512 bytes for each four of a thread's sums and totals.
            let (warps, quads) = if extent == 64 { (4, 18) } else { (8, 36) };
            let parts = if plan.splits > 1 { plan.pieces() * warps } else { 0 };
            assert!(
                parts * quads * 512 <= multiprocessors * WORKSPACE_BYTES
                    && parts <= multiprocessors * WORKSPACE_COUNTERS
            );
        }
    }

    #[test]
    fn grids_stay_within_the_launch_limit() {
        let planner = Planner { multiprocessors: 132, path: GpuPath::Any, splits: None };
        assert!(
            planner
                .product(Problem {
                    size: [1 << 30; 3],
                    precision: Precision::Bf16,
                    mappable: true,
                    groups: None
                })
                .is_err()
        );
        assert_eq!([strided(1 << 60).blocks, strided(0).blocks], [1 << 16, 0]);
    }
}
