// Keeps the backward's key sums in L2 when they do not all fit.
//
// Ascending lists sweep the keys from first to last. If all blocks go through each round of items
// together, they add to the same stretch of the sums at the same time, and a row comes from memory
// once a round instead of once an add. Odd rounds sweep backwards, from the rows that are still
// there. Results do not depend on the waits, which a block gives up if the others do not come.
#pragma once

#include "cuda/launch.cuh"
#include "sparse_attention/params.h"

namespace tercet::sparse_attention::sm90 {

struct Sweep {
  // Progress counts in steps, of which every item has this many, whatever its length.
  static constexpr int kItemSteps = 256;

  unsigned* steps_done = nullptr;  // by all blocks; null if the sums fit
  int lead = 0;                    // the steps by which a block may be ahead of the average
  bool prefetches = false;         // most adds would otherwise miss L2

  // A pair of blocks adds half as often, and so may stray twice as far.
  static Sweep take(const Inputs& p, Launch& launch, int cluster_blocks) {
    constexpr int64_t kMiB = 1 << 20;
    constexpr int64_t kFittingBytes = 40 * kMiB;  // of Hopper's 50
    constexpr int64_t kLeadBytes = 7 * kMiB, kPrefetchedBytes = 200 * kMiB;
    int64_t bytes = 0;
    for (const KeySetParams& set : p.sets) {
      if (set.selection.listed) bytes += int64_t{set.selection.keys} * p.widths.total() * 4;
    }
    if (bytes <= kFittingBytes) return {};
    return {launch.take<unsigned>(1),
            static_cast<int>(kItemSteps * kLeadBytes * cluster_blocks / bytes),
            bytes > kPrefetchedBytes};
  }

  void reset(const Launch& launch) const {
    if (!steps_done) return;
    auto* stream = static_cast<cudaStream_t>(launch.stream());
    gpu::check(cudaMemsetAsync(steps_done, 0, sizeof *steps_done, stream));
  }

  [[nodiscard]] TERCET_DEVICE bool backwards(int item) const {
    return steps_done && item / gridDim.x % 2 == 1;
  }

  // Those before a tile.
  static TERCET_DEVICE int steps(int tile, int tiles) {
    const float part = static_cast<float>(tile) * gpu::rcp(static_cast<float>(tiles));
    return __float2int_rn(part * kItemSteps);
  }

  // The block's first thread does the rest. A tile counts when its adds start.
  TERCET_DEVICE void count(int tile, int tiles) const {
    if (steps_done && gpu::thread_index() == 0)
      atomicAdd(steps_done, steps(tile + 1, tiles) - steps(tile, tiles));
  }

  [[nodiscard]] TERCET_DEVICE unsigned look() const {
    return steps_done && gpu::thread_index() == 0 ? *static_cast<volatile unsigned*>(steps_done)
                                                  : 0;
  }

  // Waits until the average block is nearly at this tile. `seen` comes from an earlier look().
  TERCET_DEVICE void keep_step(int item, int items, int tile, int tiles, unsigned seen,
                               bool& keeps_step) const {
    constexpr int kMaxPolls = 1000, kPauseNanoseconds = 200;  // about a millisecond in all
    if (steps_done && gpu::thread_index() == 0 && keeps_step) {
      const int first = item - gpu::block_index();
      const int blocks = min(static_cast<int>(gridDim.x), items - first);
      const unsigned needed = unsigned{kItemSteps} * first + blocks * (steps(tile, tiles) - lead);
      int polls = 0;
      while (static_cast<int>(seen - needed) < 0 && ++polls < kMaxPolls) {
        if (polls > 1) __nanosleep(kPauseNanoseconds);
        seen = look();
      }
      keeps_step = polls < kMaxPolls;
    }
    __syncwarp();
  }
};

}  // namespace tercet::sparse_attention::sm90
