// Keeps the backward's key sums in L2 when they do not all fit.
//
// Ascending lists sweep the keys from first to last. If all blocks start each round of items
// together, they add to the same stretch of the sums at the same time, and a row comes from memory
// once a round instead of once an add. Odd rounds sweep backwards, from the rows that are still
// there. Results do not depend on the waits, which a block gives up if the others do not come.
#pragma once

#include "cuda/launch.cuh"
#include "sparse_attention/params.h"

namespace tercet::sparse_attention::sm90 {

struct Sweep {
  // A block counts an item this many tiles before its end, so that equal blocks never wait.
  static constexpr int kLeadTiles = 2;

  int* items_done = nullptr;  // null if the sums fit
  bool turns = false;

  static Sweep take(const Inputs& p, Launch& launch) {
    constexpr int64_t kFittingBytes = int64_t{40} << 20;  // of Hopper's 50 MiB
    const int64_t row_bytes = p.widths.total() * (launch.deterministic() ? 8 : 4);
    int64_t listed_bytes = 0;
    for (const KeySetParams& set : p.sets) {
      if (set.selection.listed) listed_bytes += set.selection.keys * row_bytes;
    }
    if (listed_bytes <= kFittingBytes) return {};
    // Turning reorders the sum of dq, whose bits would then depend on a query's place in the batch.
    return {launch.take<int>(1), !launch.deterministic()};
  }

  void reset(const Launch& launch) const {
    if (!items_done) return;
    gpu::check(
        cudaMemsetAsync(items_done, 0, sizeof(int), static_cast<cudaStream_t>(launch.stream())));
  }

  [[nodiscard]] TERCET_DEVICE bool backwards(int item) const {
    return turns && item / gridDim.x % 2 == 1;
  }

  // The block's first thread does these two.
  TERCET_DEVICE void count_item() const {
    if (items_done && gpu::thread_index() == 0) atomicAdd(items_done, 1);
  }

  TERCET_DEVICE void wait_for_round(int item, bool& keeps_step) const {
    constexpr int kMaxPolls = 1000, kPauseNanoseconds = 200;  // about a millisecond in all
    if (items_done && gpu::thread_index() == 0 && keeps_step) {
      const volatile int* done = items_done;
      int polls = 0;
      while (*done < item - gpu::block_index() && ++polls < kMaxPolls)
        __nanosleep(kPauseNanoseconds);
      keeps_step = polls < kMaxPolls;
    }
    __syncwarp();
  }
};

}  // namespace tercet::sparse_attention::sm90
