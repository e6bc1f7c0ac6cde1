// Everything that threads wait for: each other within a warp, hardware barriers and mbarriers.
#include <bit>

#include "emulator/state.h"

namespace emulator {
namespace {

// Runs the warp-wide instruction that `thread` is at, if all of its lanes have come.
void combine_if_complete(const Thread& thread) {
  Warp& warp = *thread.warp;
  const unsigned needed = thread.mask & warp.live;
  if ((warp.converging & needed) != needed) return;
  std::array<void*, kLanes> shares{};
  for (unsigned left = needed; left != 0; left &= left - 1) {
    const Thread& other = warp.lanes[std::countr_zero(left)];
    if (other.mask != thread.mask || other.combine != thread.combine) return;
    shares[other.lane] = other.share;
  }
  complete_fence(*warp.block);
  thread.combine(shares.data());
  warp.converging &= ~needed;
  for (unsigned left = needed; left != 0; left &= left - 1) {
    warp.lanes[std::countr_zero(left)].converging = 0;
  }
}

void release_if_complete(NamedBarrier& barrier) {
  const int expected =
      barrier.expected_warps ? barrier.expected_warps : self->warp->block->live_warps;
  if (barrier.arrived_warps < expected) return;
  barrier = {.result = barrier.votes, .generation = static_cast<uint8_t>(barrier.generation + 1)};
}

// Barriers count whole warps. Returns the wait for the others.
Wait arrive(const char* name, int number, int threads, bool vote) {
  if (number < 0 || number >= 16 || threads % kLanes != 0) fail("names an impossible barrier");
  struct Share {
    NamedBarrier* barrier;
    int warps;
    bool vote;
    uint8_t generation;
  } own{&self->warp->block->barriers[number], threads / kLanes, vote, 0};
  converge(name, kEveryLane, own, [](Share* const* shares) {
    const Share& first = *shares[std::countr_zero(self->warp->live)];
    NamedBarrier& barrier = *first.barrier;
    if (barrier.arrived_warps++ > 0 && barrier.expected_warps != first.warps) {
      fail("gives a barrier another thread count than the warps that are at it");
    }
    barrier.expected_warps = first.warps;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!shares[lane]) continue;
      if (shares[lane]->barrier != &barrier) fail("its lanes name different barriers");
      barrier.votes += shares[lane]->vote;
      shares[lane]->generation = barrier.generation;
    }
    release_if_complete(barrier);
  });
  return {&own.barrier->generation, own.generation, name, number};
}

void release_cluster_if_complete() {
  if (cluster.arrived_threads < cluster.live_threads) return;
  cluster.arrived_threads = 0;
  ++cluster.generation;
}

struct Mbarrier {
  uint8_t parity;
  int64_t expected : 16;
  int64_t pending : 16;
  int64_t bytes : 24;

  static Mbarrier& at(void* place) {
    auto& barrier = *static_cast<Mbarrier*>(place);
    if (barrier.parity > 1 || barrier.expected <= 0) fail("uses an uninitialised mbarrier");
    return barrier;
  }

  void end_phase_if_complete() {
    if (pending > 0 || bytes != 0) return;
    parity ^= 1;
    pending = expected;
    ++cluster.phases_ended;
  }
};
static_assert(sizeof(Mbarrier) == sizeof(uint64_t));

}  // namespace

void converge(const char* name, unsigned mask, void* share, Combine combine) {
  if ((mask >> self->lane & 1) == 0) fail(std::string("is not in the mask of its ") + name);
  self->converging = 1;
  self->mask = mask;
  self->share = share;
  self->combine = combine;
  self->warp->converging |= 1U << self->lane;
  combine_if_complete(*self);
  block_on({&self->converging, 1, name});
}

uint64_t shuffle(unsigned mask, uint64_t bits, int from_lane) {
  struct Share {
    uint64_t given, taken;
    int from;
  } own{bits, 0, from_lane};
  converge("a shuffle", mask, own, [](Share* const* shares) {
    for (int lane = 0; lane < kLanes; ++lane) {
      Share* share = shares[lane];
      if (!share) continue;
      if (shares[share->from]) {
        share->taken = shares[share->from]->given;
      } else {
        poison(&share->taken, sizeof share->taken);
      }
    }
  });
  return own.taken;
}

unsigned ballot(unsigned mask, bool vote) {
  unsigned own = vote;
  converge("a vote", mask, own, [](unsigned* const* shares) {
    unsigned votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= shares[lane] ? *shares[lane] << lane : 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (shares[lane]) *shares[lane] = votes;
    }
  });
  return own;
}

void sync_warp(unsigned mask) {
  converge("__syncwarp", mask, nullptr, [](void* const* /*shares*/) {});
}

int sync_block(bool vote) {
  block_on(arrive("__syncthreads, barrier", 0, 0, vote));
  return self->warp->block->barriers[0].result;
}

void barrier_sync(int number, int threads) { block_on(arrive("bar.sync", number, threads, false)); }
void barrier_arrive(int number, int threads) { arrive("bar.arrive", number, threads, false); }

void cluster_arrive() {
  self->cluster_generation = cluster.generation;
  ++cluster.arrived_threads;
  release_cluster_if_complete();
}

void cluster_wait() {
  block_on({&cluster.generation, self->cluster_generation, "the cluster's barrier"});
}

// A warp that asks for more registers waits until others have given them up.
void set_registers(int count, int at_launch) {
  if (count < 24 || count > 256 || count % 8 != 0) fail("asks for an impossible register count");
  Warp& warp = *self->warp;
  Block& block = *warp.block;
  if (self->lane == 0) {
    const int more = count - (warp.registers ? warp.registers : at_launch);
    while (block.spare_registers < more) {
      block_on({&block.register_releases, block.register_releases, "setmaxnreg", count});
    }
    block.spare_registers -= more;
    block.register_releases += more < 0;
    warp.registers = count;
  }
  sync_warp(kEveryLane);
}

void leave_barriers() {
  Warp& warp = *self->warp;
  warp.live &= ~(1U << self->lane);
  for (int lane = 0; warp.converging != 0 && lane < kLanes; ++lane) {
    if (warp.converging >> lane & 1) combine_if_complete(warp.lanes[lane]);
  }
  if (warp.live == 0 && --warp.block->live_warps > 0) release_if_complete(warp.block->barriers[0]);
  --cluster.live_threads;
  release_cluster_if_complete();
}

void mbarrier_init(void* barrier, int arrivals) {
  shared_pointer(shared_address(barrier), sizeof(Mbarrier), sizeof(Mbarrier));
  *static_cast<Mbarrier*>(barrier) = {0, arrivals, arrivals, 0};
}

void mbarrier_arrive(void* barrier) {
  Mbarrier& state = Mbarrier::at(barrier);
  if (--state.pending < 0) fail("arrives at an mbarrier whose phase has all its arrivals");
  state.end_phase_if_complete();
}

void mbarrier_expect_bytes(void* barrier, int bytes) { mbarrier_complete_bytes(barrier, -bytes); }

void mbarrier_complete_bytes(void* barrier, int bytes) {
  Mbarrier& state = Mbarrier::at(barrier);
  state.bytes -= bytes;
  state.end_phase_if_complete();
}

void mbarrier_wait(void* barrier, int parity) {
  block_on({&Mbarrier::at(barrier).parity, static_cast<uint8_t>(parity),
            "the mbarrier at shared address", static_cast<int>(shared_address(barrier))});
}

}  // namespace emulator
