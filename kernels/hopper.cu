// The products of layer.cuh on wgmma and TMA, for sm_90a, in bf16. Operands need aligned rows.
//
// A block stays on its multiprocessor and walks over output tiles of 128x128, in stages 64 deep.
// An operand's tile is two boxes of 64x64 with the 128-byte swizzle, in the orientation that it has
// in global memory. There are three warp groups:
//
//   0     The producer. One thread starts every copy. Only wgmma's left operand can come from
//         registers, so warps 1 to 3 make a computed right operand (x^2) in shared memory.
//   1, 2  The consumers, with 64 rows each. One loads and multiplies its next fragments while the
//         tensor cores run the other's wgmmas.
//
// Each stage has three barriers:
//
//   full   the copies complete it; the consumers and warps 1 to 3 wait
//   ready  warps 1 to 3 arrive; the consumers wait
//   empty  the consumers' eight warps arrive; the copying thread waits

#include "layer.cuh"

constexpr int kExtent = 128, kGroupThreads = 128, kBox = 64, kBoxBytes = 2 * kBox * kBox;
constexpr int kTileBytes = 2 * kBoxBytes;
static_assert(2 * kBox == kHopperDepthBytes);

template <class Op>
struct Hopper {
  using Left = typename Op::Left;
  using Right = typename Op::Right;

  static constexpr int kProducts = Left::kProducts;
  static constexpr int kStageBytes = (Left::kTiles + kProducts) * kTileBytes;
  static constexpr int kStages = kRingTiles * kTileBytes / kStageBytes;
  using WarpSums = Sums<kProducts, 1, kExtent / 32, Op::kTotals>;

  // Each role walks the ring on its own.
  struct Ring {
    uint32_t base, stage = 0, parity = 0;

    DEVICE uint32_t left() const { return base + stage * kStageBytes; }
    DEVICE uint32_t right() const { return left() + Left::kTiles * kTileBytes; }
    DEVICE uint32_t full() const { return base + kRingTiles * kTileBytes + stage * 24; }
    DEVICE uint32_t ready() const { return full() + 8; }
    DEVICE uint32_t empty() const { return full() + 16; }

    DEVICE void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
  };

  template <class Visit>
  static DEVICE void for_each_work(const Schedule& s, Visit visit) {
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < s.tile_rows * s.tile_cols * s.splits;
         index += gridDim.x) {
      visit(Work(s, index, kExtent));
    }
  }

  template <class Visit>
  static DEVICE void for_each_step(const Work& work, Ring& ring, Visit visit) {
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) visit(step);
  }

  static DEVICE void run(const typename Op::Params& p, const Schedule& schedule,
                         const TensorMaps& maps) {
    extern __shared__ char memory[];
    // The swizzle repeats every 1024 bytes of the address itself.
    const Ring ring{(uint32_t(__cvta_generic_to_shared(memory)) + 1023) & ~1023u};
    if (threadIdx.x < kStages) {
      const Ring own{ring.base, threadIdx.x};
      ptx::init_barrier(own.full(), 1);
      if constexpr (Right::kComputed) ptx::init_barrier(own.ready(), 3);
      ptx::init_barrier(own.empty(), 8);
      ptx::fence_for_async_readers();
    }
    __syncthreads();

    // Taking the group from one lane tells the compiler that the whole warp agrees on it.
    const uint32_t group = __shfl_sync(0xffffffffu, threadIdx.x / kGroupThreads, 0);
    if (group == 0) {
      ptx::give_up_registers<40>();
      if (threadIdx.x == 0) {
        produce(schedule, maps, ring);
      } else if (Right::kComputed && threadIdx.x >= 32) {
        compute_right(schedule, ring);
      }
    } else {
      ptx::claim_registers<232>();
      consume(p, schedule, ring, group - 1);
    }
  }

  static DEVICE void produce(const Schedule& schedule, const TensorMaps& maps, Ring ring) {
    for_each_work(schedule, [&](const Work& work) {
      for_each_step(work, ring, [&](int step) {
        // A new barrier counts as having finished the phase before its first.
        ptx::wait_for_barrier(ring.empty(), ring.parity ^ 1);
        ptx::arrive_expecting(ring.full(), (Left::kTiles + Right::kTiles) * kTileBytes);
        copy<Left>(ring.left(), maps.left, work.row0, step * kBox, ring.full());
        copy<Right>(ring.right(), maps.right, work.col0, step * kBox, ring.full());
      });
    });
  }

  template <class S>
  static DEVICE void copy(uint32_t to, const TensorMap (&maps)[2], uint32_t first, uint32_t depth,
                          uint32_t barrier) {
    constexpr bool kAlong = S::kRows == Rows::kAlongDepth;
#pragma unroll
    for (int box = 0; box < 2 * S::kTiles; ++box) {
      const uint32_t output = first + box % 2 * kBox;
      ptx::copy_box(to + box * kBoxBytes, &maps[box / 2], kAlong ? output : depth,
                    kAlong ? depth : output, barrier);
    }
  }

  // Both tiles have the same swizzle, so a chunk can be handled without knowing where it belongs.
  static DEVICE void compute_right(const Schedule& schedule, Ring ring) {
    for_each_work(schedule, [&](const Work& work) {
      for_each_step(work, ring, [&](int) {
        ptx::wait_for_barrier(ring.full(), ring.parity);
#pragma unroll 1
        for (uint32_t at = (threadIdx.x - 32) * 16; at < kBoxBytes; at += 96 * 16) {
          Raw first[2], second[2];
#pragma unroll
          for (int box = 0; box < 2; ++box) {
            ptx::load_shared(first[box].r, ring.right() + box * kBoxBytes + at);
            second[box] = first[box];
            if constexpr (Right::kTiles == 2)
              ptx::load_shared(second[box].r, ring.right() + (2 + box) * kBoxBytes + at);
          }
#pragma unroll
          for (int box = 0; box < 2; ++box) {
#pragma unroll
            for (int i = 0; i < 4; ++i)
              second[box].r[i] = Bf16::multiply(first[box].r[i], second[box].r[i]);
            ptx::store_shared(ring.right() + (2 + box) * kBoxBytes + at, second[box].r);
          }
        }
        ptx::fence_for_async_readers();
        arrive_as_warp(ring.ready());
      });
    });
  }

  static DEVICE void consume(const typename Op::Params& p, const Schedule& schedule, Ring ring,
                             uint32_t consumer) {
    const uint32_t warp = threadIdx.x / 32 % 4;
    for_each_work(schedule, [&](const Work& work) {
      WarpSums sums(work.row0 + consumer * kBox + warp * 16, work.col0);
      for_each_step(work, ring, [&](int) {
        ptx::wait_for_barrier(ring.full(), ring.parity);
        Raw left[4][kProducts];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          using Box = Tile<uint16_t, kBox, kHopperDepthBytes, Left::kRows>;
          const Raw raw = Left::template load<Bf16, Box>(
              left[k], ring.left() + consumer * kBoxBytes, kTileBytes, warp * 16, k);
          sums.template add_to_totals<Bf16>(0, raw);
        }
        if constexpr (Right::kComputed) ptx::wait_for_barrier(ring.ready(), ring.parity);
        multiply(sums, left, ring.right());
        arrive_as_warp(ring.empty());
      });
      if (sums.combine(schedule, work, 4 * consumer + warp, 8)) Op::epilogue(p, sums);
    });
  }

  // Every fragment of the stage has its own registers, and all wgmmas retire before any is reused.
  static DEVICE void multiply(WarpSums& sums, Raw (&left)[4][kProducts], uint32_t right) {
    constexpr bool kAcross = Right::kRows == Rows::kAcrossDepth;
    const auto pin = [&] {
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        ptx::pin(sums.values[i][0]);
#pragma unroll
        for (int k = 0; k < 4; ++k) ptx::pin(left[k][i].r);
      }
    };
    pin();
    ptx::begin_wgmmas();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        const uint32_t start = right + i * kTileBytes + k * (kAcross ? 16 * 128 : 32);
        ptx::wgmma<kAcross>(sums.values[i][0], left[k][i].r,
                            descriptor(start, kAcross ? kBoxBytes : 0));
      }
    }
    ptx::finish_wgmmas();
    pin();
  }

  // An operand with the 128-byte swizzle. Groups of 8 rows are 1024 bytes apart, and when rows run
  // across the depth, columns 64 to 127 lie `next_box` further on.
  static DEVICE uint64_t descriptor(uint32_t start, uint32_t next_box) {
    return (start >> 4 & 0x3fff) | uint64_t{next_box >> 4} << 16 | uint64_t{1024 >> 4} << 32 |
           uint64_t{1} << 62;
  }

  static DEVICE void arrive_as_warp(uint32_t barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::arrive(barrier);
  }
};

#define PRODUCT(name, Op, E)                                                                      \
  extern "C" __global__ __launch_bounds__(3 * kGroupThreads, 1) void name##_hopper(               \
      const Op<E, Linear>::Params p, const Schedule s, const __grid_constant__ TensorMaps maps) { \
    Hopper<Op<E, Linear>>::run(p, s, maps);                                                       \
  }

PRODUCTS(PRODUCT)
