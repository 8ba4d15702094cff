//! From a shape and a GPU to a launch. Nothing here touches the driver.

use super::GpuPath;
use super::cost::{Cost, Pieces, Recipe};
use super::mainloop::Mainloop;
use crate::{Error, Precision, Result};

/// The threads of a block in every kernel but the products.
pub(super) const BLOCK_THREADS: u32 = 256;

/// Enough blocks to fill any GPU many times over. Beyond it, threads loop.
const MAX_STRIDED_BLOCKS: usize = 1 << 16;
/// The splits that are tried. One warp adds all parts, so more would only lengthen that.
const SPLITS: [usize; 14] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, MAX_SPLITS];
pub(super) const MAX_SPLITS: usize = 128;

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
    pub recipe: Recipe,
    /// Whether TMA can read every operand.
    pub mappable: bool,
    /// For a convolution, the number of such products. It has no tiny tiles, and large ones only
    /// at 16 bits.
    pub groups: Option<usize>,
}

/// A GPU, and what its user allows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Planner {
    pub multiprocessors: usize,
    /// The shared memory of each.
    pub shared_bytes: usize,
    pub path: GpuPath,
    pub splits: Option<usize>,
}

/// Whole tiles fill the GPU some number of times. The rest would leave much of it idle, so each of
/// those may be split along its depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub mainloop: Mainloop,
    /// A group's output tiles, down and across.
    pub tile_rows: usize,
    pub tile_cols: usize,
    /// The steps in the whole depth.
    pub steps: usize,
    pub whole_tiles: usize,
    pub split_tiles: usize,
    /// The parts of each split tile.
    pub splits: usize,
}

impl Plan {
    pub(super) fn steps_per_split(&self) -> usize {
        self.steps.div_ceil(self.splits)
    }

    pub(super) fn pieces(&self) -> usize {
        self.whole_tiles + self.split_tiles * self.splits
    }

    /// With its last tiles in this many parts, or fewer if some would be empty.
    fn split(self, tiles: usize, parts: usize) -> Self {
        if tiles == 0 || parts == 1 {
            return self;
        }
        let splits = self.steps.div_ceil(self.steps.div_ceil(parts));
        Self { whole_tiles: self.whole_tiles - tiles, split_tiles: tiles, splits, ..self }
    }

    fn cycles(&self, cost: &Cost) -> f64 {
        let whole = Pieces { count: self.whole_tiles, steps: self.steps, splits: 1 };
        let count = self.split_tiles * self.splits;
        let split = Pieces { count, steps: self.steps_per_split(), splits: self.splits };
        cost.cycles(whole) + cost.cycles(split)
    }
}

impl Planner {
    /// The plan that should finish first. It depends on nothing else, so results repeat.
    pub(super) fn product(&self, problem: Problem) -> Result<(Plan, Launch)> {
        let estimates = self.mainloops(problem).flat_map(|mainloop| {
            let cost = Cost {
                recipe: problem.recipe,
                mainloop,
                multiprocessors: self.multiprocessors,
                resident_blocks: mainloop
                    .resident_blocks(problem.recipe.precision, self.shared_bytes),
            };
            self.plans(problem, mainloop).map(move |plan| (plan, plan.cycles(&cost)))
        });
        let launchable = estimates.filter(|(plan, _)| i32::try_from(plan.pieces()).is_ok());
        let Some((plan, _)) = launchable.min_by(|(_, a), (_, b)| a.total_cmp(b)) else {
            let [rows, cols, _] = problem.size;
            let message = format!("a {rows}x{cols} product is past the GPU's launch limit");
            return Err(Error::Invalid(message));
        };
        let blocks = match plan.mainloop {
            Mainloop::Hopper => plan.pieces().min(self.multiprocessors),
            _ => plan.pieces(),
        };
        let threads = plan.mainloop.threads() as u32;
        let shared_bytes = plan.mainloop.shared_bytes() as u32;
        Ok((plan, Launch { blocks: blocks as u32, threads, shared_bytes }))
    }

    fn mainloops(&self, problem: Problem) -> impl Iterator<Item = Mainloop> {
        let precision = problem.recipe.precision;
        let is_convolution = problem.groups.is_some();
        let can = move |mainloop| match mainloop {
            Mainloop::Tiny => !is_convolution,
            Mainloop::Small => true,
            Mainloop::Large if is_convolution => precision.dtype().size() == 2,
            Mainloop::Large => precision != Precision::F32,
            Mainloop::Hopper => precision == Precision::Bf16 && problem.mappable,
        };
        let allowed: &[_] = match self.path {
            GpuPath::Tiny if can(Mainloop::Tiny) => &[Mainloop::Tiny],
            GpuPath::Tiny | GpuPath::Small => &[Mainloop::Small],
            GpuPath::Large if can(Mainloop::Large) => &[Mainloop::Large],
            GpuPath::Hopper if can(Mainloop::Hopper) => &[Mainloop::Hopper],
            GpuPath::Any => &[Mainloop::Tiny, Mainloop::Small, Mainloop::Large, Mainloop::Hopper],
            _ => &[Mainloop::Tiny, Mainloop::Small, Mainloop::Large],
        };
        allowed.iter().copied().filter(move |&mainloop| can(mainloop))
    }

    fn plans(&self, problem: Problem, mainloop: Mainloop) -> impl Iterator<Item = Plan> {
        let [rows, cols, depth] = problem.size;
        let tile_rows = rows.div_ceil(mainloop.extent());
        // An output with no columns still gets one column of tiles, for the bias gradient.
        let tile_cols = cols.div_ceil(mainloop.extent()).max(1);
        let tiles = (tile_rows * tile_cols).saturating_mul(problem.groups.unwrap_or(1));
        let depth_bytes = depth * problem.recipe.precision.dtype().size();
        let steps = depth_bytes.div_ceil(mainloop.depth_bytes());
        let unsplit = Plan {
            mainloop,
            tile_rows,
            tile_cols,
            steps,
            whole_tiles: tiles,
            split_tiles: 0,
            splits: 1,
        };

        // The workspace has room for the parts of all blocks that run at once.
        let room = self.multiprocessors
            * mainloop.resident_blocks(problem.recipe.precision, self.shared_bytes);
        let left_over = tiles % self.multiprocessors;
        let most = (room / left_over.max(1)).min(steps).clamp(1, MAX_SPLITS);
        let forced = self.splits.map(|splits| splits.min(most));
        let tried = SPLITS.into_iter().filter(move |&splits| splits < most && forced.is_none());
        tried.chain([forced.unwrap_or(most)]).map(move |splits| unsplit.split(left_over, splits))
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

    use super::super::cost::Epilogue;
    use super::super::mainloop::{WORKSPACE_BYTES, WORKSPACE_COUNTERS};
    use super::*;

    const H100: Planner = Planner {
        multiprocessors: 132,
        shared_bytes: 228 * 1024,
        path: GpuPath::Portable,
        splits: None,
    };
    const A100: Planner = Planner { multiprocessors: 108, shared_bytes: 164 * 1024, ..H100 };

    fn problem(epilogue: Epilogue, precision: Precision, size: [usize; 3]) -> Problem {
        let operands = if epilogue == Epilogue::InputGradient { 4 } else { 3 };
        let recipe = Recipe { epilogue, precision, products: 2, operands };
        Problem { size, recipe, mappable: true, groups: None }
    }

    fn forward(path: GpuPath, size: [usize; 3]) -> Plan {
        Planner { path, ..H100 }
            .product(problem(Epilogue::Output, Precision::Bf16, size))
            .unwrap()
            .0
    }

    #[test]
    fn large_products_get_large_tiles_and_hopper_only_when_allowed() {
        use Mainloop::{Hopper, Large, Small, Tiny};
        let mainloops = GpuPath::NAMED.map(|path| forward(path, [4096; 3]).mainloop);
        assert_eq!(mainloops, [Large, Hopper, Tiny, Small, Large, Hopper]);
    }

    #[test]
    fn a_convolution_gets_large_tiles_only_at_16_bits_and_if_its_channels_fill_them() {
        let mainloop = |precision, channels| {
            let linear = problem(Epilogue::Output, precision, [100_352, channels, 9 * channels]);
            H100.product(Problem { groups: Some(1), mappable: false, ..linear }).unwrap().0.mainloop
        };
        assert_eq!(mainloop(Precision::Bf16, 256), Mainloop::Large);
        assert_eq!(mainloop(Precision::Bf16, 64), Mainloop::Small);
        assert_eq!(mainloop(Precision::Tf32, 256), Mainloop::Small);
    }

    #[test]
    fn small_and_skinny_products_are_split_to_fill_the_gpu() {
        let lenet = forward(GpuPath::Any, [100, 300, 784]);
        assert!(lenet.mainloop == Mainloop::Tiny && lenet.pieces() >= 40, "{lenet:?}");
        for size in [[8, 1024, 8192], [256, 4096, 4096], [20, 7, 2_000_000]] {
            assert!(forward(GpuPath::Any, size).pieces() >= 100, "{size:?}");
        }
        assert_eq!(forward(GpuPath::Any, [100, 10, 100]).splits, 1);
    }

    #[test]
    fn lenets_first_update_alone_has_a_block_for_every_multiprocessor_and_all_run_at_once() {
        for precision in Precision::ALL {
            let (plan, launch) =
                H100.product(problem(Epilogue::Update, precision, [300, 784, 100])).unwrap();
            let room = 132 * plan.mainloop.resident_blocks(precision, H100.shared_bytes);
            assert!((132..=room).contains(&(launch.blocks as usize)), "{precision} {plan:?}");
            assert_eq!(plan.splits, 1);
        }
    }

    #[test]
    fn no_product_of_the_peer_suite_wastes_a_fifth_of_its_time_in_its_last_wave() {
        let layers = [
            [784, 300, 100],
            [1024, 1024, 8],
            [1024, 1024, 256],
            [4096, 4096, 256],
            [4096, 4096, 4096],
            [768, 3072, 8192],
        ];
        let planners = [H100, Planner { path: GpuPath::Any, ..H100 }, A100];
        let mut wasteful = Vec::new();
        for [inputs, outputs, batch] in layers {
            let products = [
                (Epilogue::Output, [batch, outputs, inputs]),
                (Epilogue::InputGradient, [batch, inputs, outputs]),
                (Epilogue::WeightGradient, [outputs, inputs, batch]),
                (Epilogue::Update, [outputs, inputs, batch]),
            ];
            for ((epilogue, size), precision) in
                products.into_iter().flat_map(|product| Precision::ALL.map(|own| (product, own)))
            {
                for planner in planners {
                    let plan = planner.product(problem(epilogue, precision, size)).unwrap().0;
                    let count = planner.multiprocessors;
                    let wave =
                        count * plan.mainloop.resident_blocks(precision, planner.shared_bytes);
                    let busiest = plan.whole_tiles.div_ceil(count) * plan.steps
                        + (plan.split_tiles * plan.splits).div_ceil(count) * plan.steps_per_split();
                    let useful = (plan.whole_tiles + plan.split_tiles) * plan.steps;
                    // A product of one step has no depth to split, and its time is its epilogue's.
                    if plan.steps > 1 && plan.pieces() >= wave && 5 * useful < 4 * count * busiest {
                        wasteful
                            .push(format!("{count} {precision} {epilogue:?} {size:?} {plan:?}"));
                    }
                }
            }
        }
        assert!(wasteful.is_empty(), "{wasteful:#?}");
    }

    #[test]
    fn every_plan_covers_its_product_within_the_hardware_and_the_workspace() {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        for turn in 0..5000 {
            let size = [(); 3]
                .map(|()| random.random_range(0..1usize << 18) >> random.random_range(0..18));
            let precision = Precision::ALL[random.random_range(0..4)];
            let problem = Problem {
                mappable: turn % 7 != 0,
                groups: (turn % 11 == 0).then_some(turn % 4 + 1),
                ..problem([Epilogue::Output, Epilogue::Update][turn % 2], precision, size)
            };
            let planner = Planner {
                multiprocessors: random.random_range(1..200),
                shared_bytes: random.random_range(100..229) * 1024,
                path: GpuPath::NAMED[random.random_range(0..6)],
                splits: random.random_bool(0.5).then(|| random.random_range(1..500)),
            };
            let (plan, launch) = planner.product(problem).unwrap();
            let mainloop = plan.mainloop;
            let depth = mainloop.depth_bytes() / precision.dtype().size();
            assert!(plan.tile_rows * mainloop.extent() >= size[0]);
            assert!(plan.tile_cols * mainloop.extent() >= size[1]);
            let tiles = plan.tile_rows * plan.tile_cols * problem.groups.unwrap_or(1);
            assert_eq!(plan.whole_tiles + plan.split_tiles, tiles);
            assert!(plan.splits * plan.steps_per_split() * depth >= size[2]);
            match mainloop {
                Mainloop::Hopper => assert!(problem.mappable && precision == Precision::Bf16),
                Mainloop::Large => assert!(precision != Precision::F32),
                Mainloop::Tiny | Mainloop::Small => {}
            }
            let limit = if mainloop == Mainloop::Hopper { 227 } else { 99 };
            assert!(launch.shared_bytes <= limit * 1024);
            // A warp leaves 512 bytes for each four of a thread's sums, and for its totals.
            let parts = plan.split_tiles * plan.splits * mainloop.warps();
            let quads = mainloop.extent() / 4 + 1;
            assert!(parts * quads * 512 <= planner.multiprocessors * WORKSPACE_BYTES);
            assert!(parts <= planner.multiprocessors * WORKSPACE_COUNTERS);
        }
    }

    #[test]
    fn grids_stay_within_the_launch_limit() {
        assert!(H100.product(problem(Epilogue::Output, Precision::Bf16, [1 << 30; 3])).is_err());
        assert_eq!([strided(1 << 60).blocks, strided(0).blocks], [1 << 16, 0]);
    }
}
