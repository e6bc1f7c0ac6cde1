// The state of the cluster of blocks that is running.
#pragma once

#include <deque>
#include <vector>

#include "emulator/machine.h"

namespace emulator {

inline constexpr size_t kMaxSharedBytes = size_t{227} * 1024;

// Asynchronous operations, which are committed in groups and finish in order.
template <class Operation>
class InFlight {
 public:
  void start(Operation operation) { operations_.push_back(std::move(operation)); }
  void commit() { group_ends_.push_back(started()); }
  [[nodiscard]] size_t started() const { return finished_ + operations_.size(); }
  [[nodiscard]] bool empty() const { return operations_.empty(); }

  void finish_until(size_t count) {
    for (; finished_ < count; ++finished_, operations_.pop_front()) operations_.front().finish();
  }

  void finish_groups(size_t pending) {
    for (; group_ends_.size() > pending; group_ends_.pop_front()) finish_until(group_ends_.front());
  }

  void clear() {
    operations_.clear();
    group_ends_.clear();
  }

 private:
  std::deque<Operation> operations_;
  std::deque<size_t> group_ends_;
  size_t finished_ = 0;
};

struct Copy {
  void* to;
  size_t bytes;
  std::array<std::byte, 16> data;

  void finish() const;
};

struct BulkStore {
  std::byte* to;
  const void* from;
  std::vector<std::byte> at_start;

  void finish() const;
};

// Eight 16-bit elements of an operand in shared memory.
struct OperandChunk {
  const void* place;
  std::array<uint16_t, 8> at_start;
};

// One warp's quarter of a wgmma.
struct Product {
  Wgmma instruction;
  std::array<float*, kLanes> d;
  std::array<std::array<uint32_t, 4>, kLanes> a_registers;
  std::vector<OperandChunk> a, b;
  bool e4m3 = false;  // in place of the instruction's type

  void finish() const;
};

// A thread cannot run while *word == value.
struct Wait {
  const uint8_t* word = nullptr;
  uint8_t value = 0;
  const char* name = "";
  int detail = -1;

  [[nodiscard]] bool blocks() const { return word && *word == value; }
};

struct NamedBarrier {
  int arrived_warps = 0;
  int expected_warps = 0;  // or 0, for all that have not exited
  int votes = 0;
  int result = 0;
  uint8_t generation = 0;
};

struct Block {
  uint3 index;
  int rank;
  std::byte* shared;
  bool fence_requested;
  int live_warps;
  std::array<NamedBarrier, 16> barriers;
  int spare_registers;
  uint8_t register_releases;
};

struct Thread;

struct Warp {
  Block* block;
  int index;
  Thread* lanes;
  unsigned live;
  unsigned converging;
  int registers;  // or 0, for as many as at launch
  InFlight<Product> products;
};

struct Thread {
  void* stack;
  Wait wait;
  Warp* warp;
  int lane;
  uint3 index;
  int yields;
  uint8_t cluster_generation;

  // What it brought to converge().
  uint8_t converging;
  unsigned mask;
  void* share;
  Combine combine;

  InFlight<Copy> copies;
  InFlight<BulkStore> stores;
};

struct Cluster {
  std::vector<Block> blocks;
  size_t shared_bytes;
  int live_threads;
  int arrived_threads;
  uint8_t generation;
  int64_t phases_ended;  // of all mbarriers
  std::deque<std::function<void()>> events;
};

inline Cluster cluster;  // NOLINT(bugprone-throwing-static-initialization): only if out of memory
inline Thread* self;

void block_on(Wait wait);

// Releases whatever was waiting only for the running thread, which is exiting.
void leave_barriers();

// Gives the cluster's blocks poisoned shared memory, and checks how they left it.
void prepare_shared_memory();
bool static_shared_is_untouched();

// Carries out a requested proxy fence. Lanes request it one by one, and it is costly.
void complete_fence(Block& block);

// Copies shared memory as wgmma and bulk stores see it.
void read_through_async_proxy(void* to, const void* from, size_t bytes);

// Poisons the 16-bit words that differ from the other memory's, and says whether any do.
bool poison_differences(void* memory, const void* other, size_t bytes);

// Explains NaN in the results, once for each launch. They may be in elements that nothing uses.
void note(const char* hazard, const void* shared);

struct LaunchShape {
  dim3 grid, block, cluster;
  size_t shared_bytes;
};

// Runs `kernel` in every thread. Throws std::runtime_error if one fails or they deadlock.
void run_grid(const LaunchShape& shape, const std::function<void()>& kernel);

// The integer in an environment variable.
int setting(const char* name, int fallback);

}  // namespace emulator
