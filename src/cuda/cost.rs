//! Estimates of a product's cycles, by which the planner compares its choices.
//!
//! The instructions are those that `scripts/check-sass` counts. The rates and latencies are an
//! H100's, from published figures. Nothing here has been timed.

use super::mainloop::Mainloop;
use crate::Precision;

const SCHEDULERS: f64 = 4.0;
/// The cycles for which one mma.sync holds a scheduler's tensor core, and the same work as wgmma.
const MMA_CYCLES: f64 = 6.2;
const WGMMA_CYCLES: f64 = 4.0;
/// A warp that has its scheduler to itself waits for its own results.
const LONE_WARP_CYCLES_PER_INSTRUCTION: f64 = 1.7;
/// The bytes that one multiprocessor gets in a cycle: from L2, and as its share of main memory.
const L2_BYTES: f64 = 48.0;
const MEMORY_BYTES: f64 = 13.0;
const LATENCY: f64 = 700.0;

/// What becomes of a product's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Epilogue {
    Output,
    InputGradient,
    WeightGradient,
    Update,
}

/// What a product's kernel does, apart from its size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Recipe {
    pub epilogue: Epilogue,
    pub precision: Precision,
    /// Two with noise of its own, and else one.
    pub products: usize,
    /// The matrices that the mainloop reads.
    pub operands: usize,
}

/// The cycles for which some work keeps each part of a multiprocessor busy.
#[derive(Clone, Copy, Default)]
struct Demand {
    tensor_cores: f64,
    schedulers: f64,
    traffic: f64,
    /// The least that it takes, with the multiprocessor to itself.
    alone: f64,
}

impl Demand {
    fn busiest(self) -> f64 {
        self.tensor_cores.max(self.schedulers).max(self.traffic)
    }

    fn duration(self) -> f64 {
        self.busiest().max(self.alone)
    }

    fn plus(self, times: f64, other: Self) -> Self {
        Self {
            tensor_cores: self.tensor_cores + times * other.tensor_cores,
            schedulers: self.schedulers + times * other.schedulers,
            traffic: self.traffic + times * other.traffic,
            alone: self.duration() + times * other.duration(),
        }
    }
}

/// Equal pieces of a product, each a block's work on one tile.
#[derive(Clone, Copy)]
pub(super) struct Pieces {
    pub count: usize,
    pub steps: usize,
    /// How many of them share a tile.
    pub splits: usize,
}

/// One kernel on one GPU.
pub(super) struct Cost {
    pub recipe: Recipe,
    pub mainloop: Mainloop,
    pub multiprocessors: usize,
    pub resident_blocks: usize,
}

impl Cost {
    pub(super) fn cycles(&self, pieces: Pieces) -> f64 {
        if pieces.count == 0 {
            return 0.0;
        }
        let splits = pieces.splits as f64;
        let mainloop = Demand::default().plus(pieces.steps as f64, self.step());
        let epilogue = self.epilogue(pieces.count / pieces.splits);
        let mean_piece = mainloop.plus(1.0 / splits, epilogue);

        let in_turn = pieces.count.div_ceil(self.multiprocessors);
        let waves = in_turn.div_ceil(self.resident_blocks) as f64;
        let one_after_another = if self.mainloop == Mainloop::Hopper {
            // A tile's epilogue runs beside the next one's products.
            let slower = mainloop.duration().max(epilogue.duration());
            mainloop.duration() + (waves - 1.0) * slower + epilogue.duration()
        } else {
            waves * (LATENCY + mainloop.duration() + epilogue.duration())
        };
        // Every piece writes its sums, and the last reads them all.
        let part = (self.elements() * (4 * self.recipe.products) as f64 / L2_BYTES).max(LATENCY);
        let combining = if pieces.splits > 1 { (splits + 2.0) * part } else { 0.0 };
        one_after_another.max(in_turn as f64 * mean_piece.busiest()) + combining
    }

    fn elements(&self) -> f64 {
        self.mainloop.extent().pow(2) as f64
    }

    fn step(&self) -> Demand {
        let Recipe { precision, products, operands, .. } = self.recipe;
        let terms = if precision == Precision::F32 { 3 } else { 1 };
        // An mma makes 128 outputs over 32 bytes of depth.
        let depth = self.mainloop.depth_bytes() / 32;
        let mmas = self.elements() / 128.0 * (depth * products * terms) as f64;
        let instructions = mmas * (1.0 + self.others_per_mma());
        let mma_cycles = if self.mainloop == Mainloop::Hopper { WGMMA_CYCLES } else { MMA_CYCLES };
        let bytes = (operands * self.mainloop.tile_bytes()) as f64;
        let steps_in_flight = (self.mainloop.shared_bytes() as f64 / bytes - 1.0).max(1.0);
        let of_warp = (instructions * LONE_WARP_CYCLES_PER_INSTRUCTION).max(mmas * mma_cycles)
            / self.mainloop.warps() as f64;
        Demand {
            tensor_cores: mmas * mma_cycles / SCHEDULERS,
            schedulers: instructions / SCHEDULERS,
            traffic: bytes / L2_BYTES,
            alone: of_warp.max(LATENCY / steps_in_flight),
        }
    }

    fn others_per_mma(&self) -> f64 {
        let in_bf16 = match self.mainloop {
            Mainloop::Tiny => 4.5,
            Mainloop::Small => 2.9,
            Mainloop::Large => 1.9,
            Mainloop::Hopper => return 0.0,
        };
        match self.recipe.precision {
            Precision::Bf16 => in_bf16,
            Precision::F16 => in_bf16 + 3.0,
            Precision::Tf32 => in_bf16 + 3.5,
            Precision::F32 => in_bf16 / 3.0 + 2.9,
        }
    }

    /// With few `tiles`, each gets more of the memory's bandwidth.
    fn epilogue(&self, tiles: usize) -> Demand {
        let Recipe { epilogue, precision, products, .. } = self.recipe;
        let size = precision.dtype().size();
        let (instructions, bytes) = match epilogue {
            Epilogue::Output if products == 2 => (35.0, 2 * size),
            Epilogue::Output => (10.0, size),
            Epilogue::InputGradient => (13.0, 2 * size),
            Epilogue::WeightGradient => (12.0, 8),
            Epilogue::Update => (90.0, 48 + 2 * size),
        };
        let of_warps = self.elements() / 32.0 * instructions;
        let warps = if self.mainloop == Mainloop::Hopper { 4 } else { self.mainloop.warps() };
        let idle_share = (self.multiprocessors as f64 / tiles as f64).max(1.0);
        Demand {
            tensor_cores: 0.0,
            schedulers: of_warps / SCHEDULERS,
            traffic: self.elements() * bytes as f64 / (MEMORY_BYTES * idle_share).min(L2_BYTES),
            alone: LATENCY + of_warps / warps as f64 * LONE_WARP_CYCLES_PER_INSTRUCTION,
        }
    }
}
