//! The mainloops: their tiles, and what a block of each takes of a multiprocessor.

use crate::Precision;

/// Split-K's workspace, per multiprocessor: the parts of all blocks that it can hold.
pub(super) const WORKSPACE_BYTES: usize = 8 * 33 * 512;
/// Split-K's counters, per multiprocessor: one for each warp of those blocks.
pub(super) const WORKSPACE_COUNTERS: usize = 16;
/// The operand tiles that fit into a Hopper block's shared memory.
pub(super) const HOPPER_TILES: usize = 14;
/// The registers that a thread of a Hopper kernel starts with.
pub(super) const HOPPER_REGISTERS: i32 = 128;

/// The shared memory that the driver keeps for itself in each block.
const RESERVED_SHARED_BYTES: usize = 1024;

/// A mainloop and its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Mainloop {
    Tiny,
    Small,
    Large,
    Hopper,
}

impl Mainloop {
    /// The side of its square tile.
    pub(super) fn extent(self) -> usize {
        match self {
            Self::Tiny => 32,
            Self::Small => 64,
            Self::Large | Self::Hopper => 128,
        }
    }

    /// The depth of a step.
    pub(super) fn depth_bytes(self) -> usize {
        if self == Self::Hopper { 128 } else { 64 }
    }

    /// One operand's share of a step.
    pub(super) fn tile_bytes(self) -> usize {
        self.extent() * self.depth_bytes()
    }

    /// The warps that multiply.
    pub(super) fn warps(self) -> usize {
        self.extent() / 16
    }

    pub(super) fn threads(self) -> usize {
        if self == Self::Hopper { 512 } else { 32 * self.warps() }
    }

    pub(super) fn shared_bytes(self) -> usize {
        match self {
            Self::Tiny | Self::Small => 48 * 1024,
            Self::Large => 96 * 1024,
            // It aligns its tiles to 1024 bytes, and keeps its barriers after them.
            Self::Hopper => HOPPER_TILES * self.tile_bytes() + 1024 + 256,
        }
    }

    /// The blocks for which the kernel's launch bounds leave registers.
    pub(super) fn blocks_by_registers(self, precision: Precision) -> usize {
        match self {
            Self::Tiny => 4,
            Self::Small if precision == Precision::F32 => 2,
            Self::Small => 3,
            Self::Large | Self::Hopper => 1,
        }
    }

    /// The blocks that run at once on a multiprocessor with this much shared memory.
    pub(super) fn resident_blocks(self, precision: Precision, shared_bytes: usize) -> usize {
        let by_memory = shared_bytes / (self.shared_bytes() + RESERVED_SHARED_BYTES);
        by_memory.clamp(1, self.blocks_by_registers(precision))
    }
}
