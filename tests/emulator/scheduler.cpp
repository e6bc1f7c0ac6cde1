// Runs a grid, one cluster at a time. A warp runs as far as it can before the next one starts, and
// asynchronous work finishes as late as it may, so that missing synchronisation changes results.
#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>
#include <mutex>
#include <random>
#include <span>
#include <stdexcept>
#include <utility>

#include "emulator/fiber.h"
#include "emulator/state.h"

namespace emulator {
namespace {

constexpr int kMaxYields = 1 << 22;
constexpr uint8_t kForever = 0;

std::vector<Thread> threads;  // these two only grow, since their members are costly to make
std::vector<Warp> warps;
const std::function<void()>* running_kernel;
void* scheduler_stack;
std::string failure;
bool yielded;
bool noted;

unsigned volume(dim3 extent) { return extent.x * extent.y * extent.z; }

uint3 position(unsigned number, dim3 extent) {
  return {number % extent.x, number / extent.x % extent.y, number / extent.x / extent.y};
}

std::string describe(const Warp& warp) {
  const uint3 index = warp.block->index;
  const unsigned block = index.x + gridDim.x * (index.y + gridDim.y * index.z);
  return "block " + std::to_string(block) + " warp " + std::to_string(warp.index);
}

void thread_main() {
  (*running_kernel)();
  if (!self->warp->products.empty()) fail("exits without waiting for a wgmma");
  if (!self->stores.empty()) fail("exits while a bulk store may still read shared memory");
  leave_barriers();
  block_on({&kForever, kForever});
}

void resume(Thread& thread) {
  self = &thread;
  threadIdx = thread.index;
  blockIdx = thread.warp->block->index;
  thread.wait.word = nullptr;
  emulator_switch_stack(&scheduler_stack, thread.stack);
  self = nullptr;
  if (!failure.empty()) throw std::runtime_error(std::exchange(failure, ""));
}

// Turns a kernel's stray access into an error of the launch.
class FaultHandler {
 public:
  FaultHandler() {
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    action.sa_sigaction = [](int /*signal*/, siginfo_t* /*info*/, void* context) {
      const greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
      if (!self) std::abort();
      fail("accesses memory out of bounds" +
           trace_of_code(reinterpret_cast<void*>(registers[REG_RIP])));
    };
    sigaction(SIGSEGV, &action, &previous_);
  }
  ~FaultHandler() { sigaction(SIGSEGV, &previous_, nullptr); }

 private:
  struct sigaction previous_{};
};

// Lists what the warps wait for, with those that wait at the same place together.
std::string describe_deadlock(std::span<Warp> all) {
  std::map<std::string, std::string> waiters;
  for (const Warp& warp : all) {
    std::map<std::string, int> lanes;
    for (const Thread& thread : std::span(warp.lanes, kLanes)) {
      if ((warp.live >> thread.lane & 1) == 0) continue;
      const Wait& wait = thread.wait;
      const std::string detail = wait.detail < 0 ? "" : " " + std::to_string(wait.detail);
      ++lanes[wait.name + detail + trace_of_stack(thread.stack)];
    }
    for (const auto& [place, count] : lanes) {
      const std::string part = count < kLanes ? " (" + std::to_string(count) + " lanes)" : "";
      waiters[place] += (waiters[place].empty() ? "" : ", ") + describe(warp) + part;
    }
  }
  std::string text = "emulator: deadlock";
  for (const auto& [place, who] : waiters) text.append("\n" + who).append(": in " + place);
  return text;
}

class Scheduler {
 public:
  explicit Scheduler(int order) : order_(order), random_(order) {}

  void run(std::span<Warp> all) {
    std::vector<Warp*> turns;
    for (Warp& warp : all) turns.push_back(&warp);
    if (reversed()) std::ranges::reverse(turns);
    while (cluster.live_threads > 0) {
      if (shuffled()) std::ranges::shuffle(turns, random_);
      bool ran = false;
      yielded = false;
      for (Warp* warp : turns) ran |= take_turn(*warp);
      if (!ran && cluster.events.empty()) throw std::runtime_error(describe_deadlock(all));
      if (!ran || yielded || (shuffled() && random_() % 4 == 0)) run_events_until_a_phase_ends();
    }
    while (!cluster.events.empty()) run_events_until_a_phase_ends();
  }

 private:
  [[nodiscard]] bool reversed() const { return order_ == 1; }
  [[nodiscard]] bool shuffled() const { return order_ > 1; }

  bool take_turn(Warp& warp) {
    const bool others_yielded = std::exchange(yielded, false);
    const int flip = shuffled() ? static_cast<int>(random_() % kLanes) : reversed() * (kLanes - 1);
    const int64_t most_passes = shuffled() ? int64_t{1} << random_() % 16 : INT64_MAX;
    int64_t passes = 0;
    for (; passes < most_passes && !yielded; ++passes) {
      bool ran = false;
      for (int i = 0; i < kLanes; ++i) {
        Thread& thread = warp.lanes[i ^ flip];
        if (thread.wait.blocks()) continue;
        resume(thread);
        ran = true;
      }
      if (!ran) break;
    }
    yielded |= others_yielded;
    return passes > 0;
  }

  static void run_events_until_a_phase_ends() {
    const int64_t before = cluster.phases_ended;
    while (!cluster.events.empty() && cluster.phases_ended == before) {
      cluster.events.front()();
      cluster.events.pop_front();
    }
  }

  int order_;
  std::minstd_rand random_;
};

void start_warp(size_t number, Block& block, int index) {
  Warp& warp = warps[number];
  warp.block = &block;
  warp.index = index;
  warp.lanes = &threads[number * kLanes];
  warp.live = warp.converging = warp.registers = 0;
  warp.products.clear();
  for (int lane = 0; lane < kLanes; ++lane) {
    Thread& thread = warp.lanes[lane];
    const unsigned in_block = index * kLanes + lane;
    const bool exists = in_block < volume(blockDim);
    thread.stack = new_stack(number * kLanes + lane, thread_main);
    thread.wait = exists ? Wait{} : Wait{&kForever, kForever};
    thread.warp = &warp;
    thread.lane = lane;
    thread.index = position(in_block, blockDim);
    thread.yields = 0;
    thread.copies.clear();
    thread.stores.clear();
    warp.live |= unsigned{exists} << lane;
  }
}

std::span<Warp> start_cluster(const LaunchShape& shape, uint3 index) {
  const int blocks = static_cast<int>(volume(shape.cluster));
  const int block_warps = static_cast<int>(volume(shape.block) + kLanes - 1) / kLanes;
  const size_t all_warps = static_cast<size_t>(blocks) * block_warps;
  warps.resize(std::max(warps.size(), all_warps));
  threads.resize(warps.size() * kLanes);
  cluster = {std::vector<Block>(blocks), shape.shared_bytes,
             blocks * static_cast<int>(volume(shape.block))};
  for (int rank = 0; rank < blocks; ++rank) {
    const uint3 offset = position(rank, shape.cluster);
    Block& block = cluster.blocks[rank];
    block.index = {index.x * shape.cluster.x + offset.x, index.y * shape.cluster.y + offset.y,
                   index.z * shape.cluster.z + offset.z};
    block.rank = rank;
    block.live_warps = block_warps;
    for (int i = 0; i < block_warps; ++i) start_warp(rank * block_warps + i, block, i);
  }
  prepare_shared_memory();
  return {warps.data(), all_warps};
}

}  // namespace

void run_grid(const LaunchShape& shape, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  const FaultHandler handler;
  running_kernel = &kernel;
  noted = false;
  gridDim = shape.grid;
  blockDim = shape.block;
  const int order = setting("TERCET_EMULATE_ORDER", 0);
  Scheduler scheduler(order);
  const dim3 clusters(shape.grid.x / shape.cluster.x, shape.grid.y / shape.cluster.y,
                      shape.grid.z / shape.cluster.z);
  for (unsigned i = 0; i < volume(clusters); ++i) {
    const unsigned number = order % 2 == 1 ? volume(clusters) - 1 - i : i;
    scheduler.run(start_cluster(shape, position(number, clusters)));
    if (cluster_size() > 1 && !static_shared_is_untouched()) {
      fail("the blocks of an emulated cluster can have dynamic shared memory only");
    }
  }
}

int setting(const char* name, int fallback) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any
  return text && *text ? std::stoi(text) : fallback;
}

void block_on(Wait wait) {
  if (!wait.blocks()) return;
  self->wait = wait;
  emulator_switch_stack(&self->stack, scheduler_stack);
}

void fail(const std::string& problem) {
  if (!self) throw std::runtime_error("emulator: " + problem);
  failure = "emulator: " + describe(*self->warp) + " lane " + std::to_string(self->lane) + ": " +
            problem + trace_from(__builtin_frame_address(0));
  block_on({&kForever, kForever});
  std::abort();
}

void note(const char* hazard, const void* shared) {
  if (std::exchange(noted, true)) return;
  std::cerr << "emulator: " << describe(*self->warp) << ' ' << hazard << ", at shared address "
            << shared_address(shared) << '\n';
}

void yield() {
  if (++self->yields > kMaxYields) fail("polls for ever; blocks run one after another here");
  yielded = true;
  emulator_switch_stack(&self->stack, scheduler_stack);
}

void defer(std::function<void()> event) { cluster.events.push_back(std::move(event)); }

int lane() { return self->lane; }
int cluster_rank() { return self->warp->block->rank; }
int cluster_size() { return static_cast<int>(cluster.blocks.size()); }

}  // namespace emulator
