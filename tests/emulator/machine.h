// The emulated GPU, as the twins of PTX wrappers see it. docs/emulator.md is the guide.
#pragma once

#include <vector_types.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

inline uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline constexpr int kLanes = 32;
inline constexpr unsigned kEveryLane = 0xffffffffU;

// Threads

// Ends the launch with an error that names the running thread and its place in the source.
[[noreturn]] void fail(const std::string& problem);

int lane();
int cluster_rank();
int cluster_size();

// Lets other warps run, as a polling loop must.
void yield();

// Runs `event` as late as the hardware might: when no thread can go on. Events keep their order.
void defer(std::function<void()> event);

// Warps

// Waits for the lanes in `mask`, then calls `combine` once with each one's `share`. Lanes that are
// outside the mask or have exited have a null share. `name` is the instruction's, for messages.
using Combine = void (*)(void* const* shares);
void converge(const char* name, unsigned mask, void* share, Combine combine);

template <class Share, class Function>
void converge(const char* name, unsigned mask, Share& share, Function /*captures nothing*/) {
  converge(name, mask, &share,
           [](void* const* shares) { Function{}(reinterpret_cast<Share* const*>(shares)); });
}

// Every lane's value, or `absent` for a lane that takes no part. Any warp-wide instruction can be
// written with this.
template <class T>
std::array<T, kLanes> gather(const char* name, T value, unsigned mask = kEveryLane, T absent = {}) {
  struct Share {
    T value, absent;
    std::array<T, kLanes> all;
  } own{value, absent, {}};
  converge(name, mask, own, [](Share* const* shares) {
    for (int to = 0; to < kLanes; ++to) {
      for (int from = 0; shares[to] && from < kLanes; ++from) {
        shares[to]->all[from] = shares[from] ? shares[from]->value : shares[to]->absent;
      }
    }
  });
  return own.all;
}

uint64_t shuffle(unsigned mask, uint64_t bits, int from_lane);
unsigned ballot(unsigned mask, bool vote);
void sync_warp(unsigned mask);

// Barriers

int sync_block(bool vote);  // counts the votes
void barrier_sync(int number, int threads);
void barrier_arrive(int number, int threads);
void cluster_arrive();
void cluster_wait();
void set_registers(int count, int at_launch);

void mbarrier_init(void* barrier, int arrivals);
void mbarrier_arrive(void* barrier);
void mbarrier_expect_bytes(void* barrier, int bytes);
void mbarrier_complete_bytes(void* barrier, int bytes);
void mbarrier_wait(void* barrier, int parity);

// Shared memory

void* dynamic_shared(size_t bytes);  // starts at shared address 1024, as on a Hopper
uint32_t shared_address(const void* pointer);
uint32_t address_in_cluster(uint32_t address, int rank);  // mapa

// Checks the bounds and the alignment of an access, which may be to another block of the cluster.
void* shared_pointer(uint32_t address, size_t bytes, size_t alignment);

// Fills memory with what is NaN in every float type, and far out of range as an index.
void poison(void* memory, size_t bytes);

// Shows the block's writes so far to wgmma and bulk stores, which otherwise read them as NaN.
void fence_async_proxy();

// Asynchronous copies. A destination in shared memory holds NaN until the copy lands.

void copy_async(uint32_t to, const void* from, int bytes, int read_bytes);
void copy_commit();
void copy_wait(int pending_groups);
void copy_arrive(void* barrier);  // cp.async.mbarrier.arrive.noinc

void bulk_load(uint32_t to, const void* from, int bytes, void* barrier);
void bulk_store(void* to, uint32_t from, int bytes);
void bulk_commit();
void bulk_wait(int pending_groups);

// Tensor cores

enum class Half : uint8_t { kBFloat16, kFloat16 };

// `count` matrices of 8 x 8, one to a register.
void load_matrices(uint32_t* registers, int count, uint32_t address, bool transpose);
void store_matrices(const uint32_t* registers, int count, uint32_t address, bool transpose);

void mma(Half type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1);  // m16n8k16

struct Wgmma {
  Half type;
  int columns;
  float* d;
  bool add;
  const uint32_t* a_registers;  // or null, to use the descriptor
  uint64_t a, b;
  bool transpose_a, transpose_b;
};

// The result appears at the wait. Operands in shared memory that change before then read as NaN.
void wgmma(const Wgmma& product);
void wgmma_commit();
void wgmma_wait(int pending_groups);

}  // namespace emulator
