// What the Hopper kernels share: two warpgroups multiply the halves of a tile, and a third loads.
#pragma once

#include "cuda/panel.cuh"
#include "dense_loss/slabs.cuh"

namespace tercet::dense_loss::sm90 {

using namespace gpu;

inline constexpr int kThreads = 3 * kWarpgroupThreads;

// One warpgroup's way round a ring of stages in shared memory.
template <class Stage, int kCount>
struct Ring {
  static constexpr int kStages = kCount;

  struct Barriers {
    Barrier full[kStages];
    Barrier empty[kStages];  // both multipliers have finished with the stage

    TERCET_DEVICE void init(int arrivals_to_fill) {
      for (Barrier& barrier : full) barrier.init(arrivals_to_fill);
      for (Barrier& barrier : empty) barrier.init(2 * kWarpgroupThreads);
    }
  };

  Stage* stages;
  Barriers& barriers;
  Cursor<kStages> position{};

  // Waits until the next stage is free, and lets copy(stage, its barrier) start to fill it.
  template <class Copy>
  TERCET_DEVICE void fill(Copy copy) {
    barriers.empty[position.index].wait(position.phase - 1);
    copy(stages[position.index], barriers.full[position.index]);
    ++position;
  }

  // Waits until the next stage is full, and returns its index.
  TERCET_DEVICE int take() {
    const int index = position.index;
    barriers.full[index].wait(position.phase);
    ++position;
    return index;
  }

  TERCET_DEVICE void release(int index) { barriers.empty[index].arrive(); }
};

// The multipliers take turns on the tensor cores, so that each one's other work hides under the
// other's products.
class Turns {
 public:
  TERCET_DEVICE explicit Turns(int role) : role_(role) {
    if (role == 1) pass();
  }

  TERCET_DEVICE void take() const { pair_sync(kFirstBarrier + role_); }
  TERCET_DEVICE void pass() const { pair_arrive(kFirstBarrier + 1 - role_); }
  TERCET_DEVICE void end() const {
    if (role_ == 0) take();
  }

 private:
  static constexpr int kFirstBarrier = 1;

  int role_;
};

// Runs load() in one warpgroup, and multiply(role, turns) in the other two.
template <int kLoaderRegisters, class Storage, class Load, class Multiply>
TERCET_DEVICE void run_roles(Storage& shared, Load load, Multiply multiply) {
  constexpr int kLaunchRegisters = 168;
  if (thread_index() == 0) shared.init();
  __syncthreads();
  if (const int role = warpgroup_index(); role < 2) {
    setmaxnreg<(3 * kLaunchRegisters - kLoaderRegisters) / 2, kLaunchRegisters>();
    const Turns turns(role);
    multiply(role, turns);
    turns.end();
  } else {
    setmaxnreg<kLoaderRegisters, kLaunchRegisters>();
    load();
  }
}

// Gates say which of a head's products with a tile's keys are positive. Word c of the four has
// those that lane c of a quad holds in an accumulator: key 16 step + 8 half + 2 c + odd. Shifted
// left by `step`, the word has that key's gate at the top of this byte.
TERCET_DEVICE constexpr int gate_byte(int half, int odd) { return 2 * half + odd; }

// Writes one of this thread's two rows of an accumulator, given the start of that row.
TERCET_DEVICE void store_row(const Accumulator<kSide>& values, int row, float factor, float* to) {
#pragma unroll
  for (int i = 0; i < kSide / 2; i += 4) {
    const float2 two{factor * values[i + 2 * row], factor * values[i + 2 * row + 1]};
    *reinterpret_cast<float2*>(to + fragment_column(lane_index(), i)) = two;
  }
}

void sum_heads(const Heads& indexer, const Heads* teacher, const Slab& slab, const Launch& launch);

}  // namespace tercet::dense_loss::sm90
