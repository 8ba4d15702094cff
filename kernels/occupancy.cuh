// What a block of each mainloop takes of a multiprocessor. The planner has the same figures, in
// src/cuda/mainloop.rs, and a test compares them.
#pragma once

// By the side of the tile: the ring's size, and the blocks that must fit into the registers.
template <int kExtent>
constexpr int kPortableRingBytes = (kExtent == 128 ? 96 : 48) * 1024;
// Operands that are split in two need more.
template <int kExtent, bool kIsSplit>
constexpr int kPortableBlocks = kExtent == 128 ? 1 : (kExtent == 32 ? 4 : (kIsSplit ? 2 : 3));

// Shared memory in operand tiles, and the registers that each thread starts with.
constexpr int kHopperTiles = 14, kHopperRegisters = 128;

// What a thread takes in narrow.cu: rows, or a square of taps with this side. In sparse_layer.cu it
// takes sites. Their launchers have the same figures.
constexpr int kNarrowRows = 4, kNarrowSide = 3, kSparseSites = 4;
// The values in a tile of transpose.cu.
constexpr int kTransposeTileLog2 = 12;
