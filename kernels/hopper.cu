// The products of layer.cuh on wgmma and TMA, for sm_90a, in bf16. Operands need aligned rows.
//
// A block stays on its multiprocessor and walks over output tiles of 128x128, in steps 64 deep.
// An operand's tile is two boxes of 64x64 with the 128-byte swizzle, in the orientation that it has
// in global memory. There are four warp groups:
//
//   0     The producer. One thread starts every copy. Only wgmma's left operand can come from
//         registers, so warps 1 to 3 make a computed right operand (x^2) in shared memory.
//   1, 2  The consumers, with 64 rows each. One loads and multiplies its next fragments while the
//         tensor cores run the other's wgmmas. They hand a tile's sums over, and start the next.
//   3     The finishers, with 32 columns a warp. They draw the noise and run the epilogue
//         meanwhile, and store outputs in bf16 through TMA.
//
// Shared memory holds the handed sums, and in what is left a ring of slots for one operand tile
// each. So a tile is refilled as soon as it has been read, whatever the rest of its step is doing.
//
//   barrier      arrive                        wait
//   full[slot]   the copies                    the consumers, and warps 1 to 3 if they compute
//   empty[slot]  all those warps               the copying thread
//   ready[2]     warps 1 to 3, steps in turn   the consumers
//   handed       the consumers                 the finishers
//   drained      the finishers                 the consumers

#include "layer.cuh"
#include "occupancy.cuh"

constexpr int kExtent = 128, kGroupThreads = 128, kBox = 64, kBoxBytes = 2 * kBox * kBox;
constexpr int kTileBytes = 2 * kBoxBytes;
constexpr int kProducerRegisters = 32, kConsumerRegisters = 192, kFinisherRegisters = 96;
static_assert(2 * kBox == kHopperDepthBytes);
static_assert(kProducerRegisters + 2 * kConsumerRegisters + kFinisherRegisters ==
              4 * kHopperRegisters);

DEVICE void arrive_as_warp(uint32_t barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) ptx::arrive(barrier);
}

// Where everything lies in shared memory.
template <int kProducts>
struct Layout {
  using Column = Staging<kProducts, kExtent / 16>;
  static constexpr int kSlots = kHopperTiles - 4 * Column::kBytes / kTileBytes;

  uint32_t base;

  DEVICE uint32_t tile(uint32_t slot) const { return base + slot * kTileBytes; }
  DEVICE Column column(uint32_t index) const { return {tile(kSlots) + index * Column::kBytes}; }
  DEVICE uint32_t full(uint32_t slot) const { return tile(kHopperTiles) + 8 * slot; }
  DEVICE uint32_t empty(uint32_t slot) const { return full(kSlots + slot); }
  DEVICE uint32_t ready(uint32_t step) const { return empty(kSlots + step % 2); }
  DEVICE uint32_t handed() const { return ready(1) + 8; }
  DEVICE uint32_t drained() const { return handed() + 8; }
  // Whether a patch of rows has been handed over. Of a split tile, another block may finish it.
  DEVICE uint32_t is_handed(uint32_t patch) const { return drained() + 8 + 4 * patch; }
};

// Each role walks the ring on its own.
template <class Memory>
struct Ring {
  Memory memory;
  uint32_t slot = 0, parity = 0;

  // Waits for the next slot to be filled, and returns its number.
  DEVICE uint32_t acquire() {
    ptx::wait_for_barrier(memory.full(slot), parity);
    return advance();
  }

  // Waits for it to be emptied. A new barrier counts as having finished the phase before its first.
  DEVICE uint32_t reclaim() {
    ptx::wait_for_barrier(memory.empty(slot), parity ^ 1);
    return advance();
  }

  DEVICE void release(uint32_t acquired) const { arrive_as_warp(memory.empty(acquired)); }

 private:
  DEVICE uint32_t advance() {
    const uint32_t taken = slot;
    if (++slot == Memory::kSlots) slot = 0, parity ^= 1;
    return taken;
  }
};

// A finisher's column of handed sums, for `finish_column`. Outputs that go through TMA take the
// place of sums that have been read, as boxes of 16x32 with the 64-byte swizzle.
template <class Memory>
struct HandedColumn {
  using OutputBox = Tile<uint16_t, 16, 64, Rows::kAlongDepth>;
  static constexpr int kRowsAtOnce = 16;

  Memory memory;
  typename Memory::Column column;
  uint32_t mapped_outputs;

  DEVICE void begin(uint32_t) const {}
  DEVICE bool holds(uint32_t turn) const { return ptx::load_shared(memory.is_handed(turn / 16)); }

  template <int kWidth>
  DEVICE Floats<kWidth> read(int product, uint32_t turn) const {
    return column.template read<kWidth>(product, turn);
  }

  template <class Outputs>
  DEVICE bool keeps(uint32_t, const Outputs&) const {
    return false;
  }

  template <int kCount>
  DEVICE bool keeps(uint32_t turn, const Activations<kCount>& outputs) const {
    if (mapped_outputs == 0) return false;
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t place = OutputBox::offset(lane / 4, lane % 4) + turn * OutputBox::kRowBytes;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ptx::store_shared(output(i) + place, Stored<kBf16>::of(outputs.octets[i]).words);
    return true;
  }

  // Stores what has been kept, and waits until the copies have read it.
  DEVICE void store(const TensorMaps& maps, uint32_t row0, uint32_t col0, uint2 size) const {
    if (mapped_outputs == 0 || col0 >= size.y) return;
    ptx::fence_for_async_readers();
    __syncwarp();
    if (threadIdx.x % 32 != 0) return;
#pragma unroll 1
    for (uint32_t patch = 0; patch < kExtent / 16 && row0 + 16 * patch < size.x; ++patch) {
      if (!holds(16 * patch)) continue;
      const uint32_t box = patch * OutputBox::kBytes, row = row0 + 16 * patch;
      ptx::store_box(&maps.outputs[0], row, col0, output(0) + box);
      if (mapped_outputs == 2) ptx::store_box(&maps.outputs[1], row, col0, output(1) + box);
    }
    ptx::wait_until_stores_have_read();
  }

 private:
  DEVICE uint32_t output(int index) const { return column.base + index * column.kProductBytes; }
};

template <class Op>
struct Hopper {
  using Params = typename Op::Params;
  using Left = typename Op::Left;
  using Right = typename Op::Right;

  static constexpr int kProducts = Left::kProducts;
  using Memory = Layout<kProducts>;
  using Slots = Ring<Memory>;
  using WarpSums = Sums<kProducts, kExtent / 32, Op::kTotals>;

  template <class Visit>
  static DEVICE void for_each_work(const Schedule& s, Visit visit) {
#pragma unroll 1
    for (uint32_t piece = blockIdx.x; piece < s.pieces; piece += gridDim.x)
      visit(Work(s, piece, kExtent));
  }

  template <class Visit>
  static DEVICE void for_each_step(const Work& work, Visit visit) {
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) visit(step);
  }

  static DEVICE void run(const Params& p, const Schedule& schedule, const TensorMaps& maps) {
    extern __shared__ char bytes[];
    // The swizzle repeats every 1024 bytes of the address itself.
    const Memory memory{(uint32_t(__cvta_generic_to_shared(bytes)) + 1023) & ~1023u};
    if (threadIdx.x == 0) {
      for (int slot = 0; slot < Memory::kSlots; ++slot) {
        ptx::init_barrier(memory.full(slot), 1);
        ptx::init_barrier(memory.empty(slot), Right::kComputed ? 11 : 8);
      }
      for (int step = 0; step < 2; ++step) ptx::init_barrier(memory.ready(step), 3);
      ptx::init_barrier(memory.handed(), 8);
      ptx::init_barrier(memory.drained(), 4);
      ptx::fence_for_async_readers();
    }
    __syncthreads();

    const uint32_t warp = uniform_warp();
    if (warp < 4) {
      ptx::give_up_registers<kProducerRegisters>();
      if (threadIdx.x == 0) {
        produce(schedule, maps, {memory});
      } else if (Right::kComputed && warp > 0) {
        compute_right(schedule, {memory});
      }
    } else if (warp < 12) {
      ptx::claim_registers<kConsumerRegisters>();
      consume(p, schedule, {memory}, warp - 4);
    } else {
      ptx::give_up_registers<kFinisherRegisters>();
      finish(p, schedule, maps, memory, warp - 12);
    }
  }

  static DEVICE void produce(const Schedule& schedule, const TensorMaps& maps, Slots ring) {
    for_each_work(schedule, [&](const Work& work) {
      for_each_step(work, [&](int step) {
        copy<Left>(ring, maps.left, work.row0, step * kBox);
        copy<Right>(ring, maps.right, work.col0, step * kBox);
        // A square needs a slot too, with nothing copied to it.
        if (Right::kTiles < kProducts) ptx::arrive(ring.memory.full(ring.reclaim()));
      });
    });
  }

  template <class S>
  static DEVICE void copy(Slots& ring, const TensorMap (&maps)[2], uint32_t first, uint32_t depth) {
    constexpr bool kAlong = S::kRows == Rows::kAlongDepth;
#pragma unroll
    for (int i = 0; i < S::kTiles; ++i) {
      const uint32_t slot = ring.reclaim();
      ptx::arrive_expecting(ring.memory.full(slot), kTileBytes);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const uint32_t output = first + box * kBox;
        ptx::copy_box(ring.memory.tile(slot) + box * kBoxBytes, &maps[i], kAlong ? output : depth,
                      kAlong ? depth : output, ring.memory.full(slot));
      }
    }
  }

  // Both tiles have the same swizzle, so a chunk can be handled without knowing where it belongs.
  static DEVICE void compute_right(const Schedule& schedule, Slots ring) {
    uint32_t steps = 0;
    for_each_work(schedule, [&](const Work& work) {
      for_each_step(work, [&](int) {
        // A wait tells only the last two phases apart, so these warps must see every one.
        for (int i = 0; i < Left::kTiles; ++i) ring.release(ring.acquire());
        const uint32_t first_slot = ring.acquire(), second_slot = ring.acquire();
        const uint32_t from = ring.memory.tile(first_slot), to = ring.memory.tile(second_slot);
#pragma unroll 1
        for (uint32_t at = (threadIdx.x - 32) * 16; at < kBoxBytes; at += 96 * 16) {
          Raw first[2], second[2];
#pragma unroll
          for (int box = 0; box < 2; ++box) {
            ptx::load_shared(first[box].r, from + box * kBoxBytes + at);
            second[box] = first[box];
            if (Right::kTiles == 2) ptx::load_shared(second[box].r, to + box * kBoxBytes + at);
          }
#pragma unroll
          for (int box = 0; box < 2; ++box) {
#pragma unroll
            for (int i = 0; i < 4; ++i)
              second[box].r[i] = Bf16::multiply(first[box].r[i], second[box].r[i]);
            ptx::store_shared(to + box * kBoxBytes + at, second[box].r);
          }
        }
        ptx::fence_for_async_readers();
        arrive_as_warp(ring.memory.ready(steps++));
        ring.release(first_slot), ring.release(second_slot);
      });
    });
  }

  static DEVICE void consume(const Params& p, const Schedule& schedule, Slots ring, uint32_t warp) {
    const Memory memory = ring.memory;
    uint32_t steps = 0, tiles = 0;
    for_each_work(schedule, [&](const Work& work) {
      WarpSums sums;
      const bool has_totals = Op::kTotals && work.col0 == 0;
      for_each_step(work, [&](int) {
        Raw left[4][kProducts];
        load_left(left, ring, warp);
        if (__builtin_expect(has_totals, false)) {
#pragma unroll
          for (int k = 0; k < 4; ++k) sums.template add_to_totals<Bf16>(left[k][0]);
        }
        multiply(sums, left, ring, steps++);
      });
      const bool finishes = sums.combine(schedule, work, warp, 8);

      ptx::wait_for_barrier(memory.drained(), ++tiles % 2);
#pragma unroll
      for (int patch = 0; patch < 4; ++patch) memory.column(patch).write(warp, sums, patch);
      if (threadIdx.x % 32 == 0) ptx::store_shared(memory.is_handed(warp), uint32_t{finishes});
      arrive_as_warp(memory.handed());
      if constexpr (Op::kTotals) {
        if (finishes && has_totals) Op::finish_totals(p, work.row0 + 16 * warp, sums);
      }
    });
  }

  static DEVICE void load_left(Raw (&left)[4][kProducts], Slots& ring, uint32_t warp) {
    using Box = Tile<uint16_t, kBox, kHopperDepthBytes, Left::kRows>;
    const typename Box::template Reader<Hand::kLeft> reader(warp % 4 * 16);
    Raw stored[4][Left::kTiles];
    uint32_t slots[Left::kTiles];
#pragma unroll
    for (int i = 0; i < Left::kTiles; ++i) {
      slots[i] = ring.acquire();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        stored[k][i] = reader.load(ring.memory.tile(slots[i]) + warp / 4 * kBoxBytes, 0, k);
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) Left::template convert<Bf16>(left[k], stored[k]);
#pragma unroll
    for (const uint32_t slot : slots) ring.release(slot);
  }

  // Every fragment of the step has its own registers, and all wgmmas retire before any is reused.
  static DEVICE void multiply(WarpSums& sums, Raw (&left)[4][kProducts], Slots& ring,
                              uint32_t step) {
    constexpr bool kAcross = Right::kRows == Rows::kAcrossDepth;
    const auto pin = [&] {
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        ptx::pin(sums.values[i]);
#pragma unroll
        for (int k = 0; k < 4; ++k) ptx::pin(left[k][i].r);
      }
    };
    pin();
    uint32_t slots[kProducts];
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      slots[i] = ring.acquire();
      if (Right::kComputed && i == 1) ptx::wait_for_barrier(ring.memory.ready(step), step / 2 % 2);
      const uint64_t right = descriptor(ring.memory.tile(slots[i]), kAcross ? kBoxBytes : 0);
      ptx::begin_wgmmas();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        ptx::wgmma<kAcross>(sums.values[i], left[k][i].r, right + k * (kAcross ? 128 : 2));
      ptx::commit_wgmmas();
    }
    if constexpr (kProducts == 2) {
      ptx::wait_for_wgmmas<1>();
      ring.release(slots[0]);
    }
    ptx::wait_for_wgmmas<0>();
    pin();
    ring.release(slots[kProducts - 1]);
  }

  // An operand with the 128-byte swizzle, in units of 16 bytes. Groups of 8 rows are 1024 bytes
  // apart, and when rows run across the depth, columns 64 to 127 lie `next_box` further on.
  static DEVICE uint64_t descriptor(uint32_t start, uint32_t next_box) {
    return (start >> 4 & 0x3fff) | uint64_t{next_box >> 4} << 16 | uint64_t{1024 >> 4} << 32 |
           uint64_t{1} << 62;
  }

  static DEVICE void finish(const Params& p, const Schedule& schedule, const TensorMaps& maps,
                            Memory memory, uint32_t warp) {
    HandedColumn<Memory> source{memory, memory.column(warp), schedule.mapped_outputs};
    uint32_t tiles = 0;
    for_each_work(schedule, [&](const Work& work) {
      const uint32_t col0 = work.col0 + 32 * warp;
      ptx::wait_for_barrier(memory.handed(), tiles++ % 2);
      finish_column<Op, kExtent, 32>(p, work.row0, col0, source);
      if (!Op::kTotals) source.store(maps, work.row0, col0, {Op::rows(p), Op::cols(p)});
      arrive_as_warp(memory.drained());
    });
  }
};

// A finisher has no registers for the optimiser's state of eight weights.
struct LinearByQuads : Linear {
  static constexpr int kUpdateWidth = 4;
};

#define PRODUCT(name, Op, E)                                                        \
  extern "C" __global__ __launch_bounds__(4 * kGroupThreads, 1) void name##_hopper( \
      const Op<E, LinearByQuads, Bf16>::Params p, const Schedule s,                 \
      const __grid_constant__ TensorMaps maps) {                                    \
    Hopper<Op<E, LinearByQuads, Bf16>>::run(p, s, maps);                            \
  }

LINEAR_PRODUCTS(PRODUCT)
