// What the Hopper kernels share: two warpgroups multiply the halves of a tile, and a third loads.
#pragma once

#include "cuda/panel.cuh"
#include "dense_loss/slabs.cuh"

namespace tercet::dense_loss::sm90 {

using namespace gpu;

inline constexpr int kThreads = 3 * kWarpgroupThreads;

template <class Stage, int kCount>
struct Ring {
  static constexpr int kStages = kCount;

  Stage stages[kStages];
  Barrier full[kStages];
  Barrier empty[kStages];  // both multipliers have finished with the stage

  // Runs load() in one warpgroup, and multiply(half) in the other two.
  template <class Load, class Multiply>
  TERCET_DEVICE void run(Load load, Multiply multiply) {
    constexpr int kLaunchRegisters = 168;
    if (thread_index() == 0) {
      for (Barrier& barrier : full) barrier.init(kWarpgroupThreads);
      for (Barrier& barrier : empty) barrier.init(2 * kWarpgroupThreads);
    }
    __syncthreads();
    if (const int role = warpgroup_index(); role < 2) {
      setmaxnreg<224, kLaunchRegisters>();
      multiply(role);
    } else {
      setmaxnreg<56, kLaunchRegisters>();
      load();
      cp_async_commit();
      cp_async_wait<0>();
    }
  }

  // Waits until the next stage is free, and lets `copy` start to fill it.
  template <class Copy>
  TERCET_DEVICE void fill(Cursor<kStages>& cursor, Copy copy) {
    empty[cursor.index].wait(cursor.phase - 1);
    copy(stages[cursor.index]);
    full[cursor.index].arrive_after_copies();
    ++cursor;
  }

  TERCET_DEVICE const Stage& take(const Cursor<kStages>& cursor) {
    full[cursor.index].wait(cursor.phase);
    fence_proxy_async();
    return stages[cursor.index];
  }
};

// Writes one of this thread's two rows of an accumulator, given the start of that row.
TERCET_DEVICE void store_row(const Accumulator<kSide>& values, int row, float factor, float* to) {
#pragma unroll
  for (int i = 0; i < kSide / 2; i += 4) {
    const float2 two{factor * values[i + 2 * row], factor * values[i + 2 * row + 1]};
    *reinterpret_cast<float2*>(to + fragment_column(lane_index(), i)) = two;
  }
}

void sum_heads(const Heads& heads, Term term, const Slab& slab, float* sums, const Launch& launch);

}  // namespace tercet::dense_loss::sm90
