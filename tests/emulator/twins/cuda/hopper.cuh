// The twin of src/cuda/hopper.cuh.
#pragma once

#include "cuda/warp.cuh"

namespace tercet::gpu {

inline constexpr size_t kMaxSharedBytes = 227 * 1024;

inline int warpgroup_index() { return uniform(thread_index() / kWarpgroupThreads); }

template <class Storage>
Storage& shared_storage() {
  return *static_cast<Storage*>(emulator::dynamic_shared(sizeof(Storage)));
}

template <int kCount, int kAtLaunch>
void setmaxnreg() {
  emulator::set_registers(kCount, kAtLaunch);
}

inline void fence_proxy_async() { emulator::fence_async_proxy(); }

inline void prefetch_l2(const void* from, int bytes) {
  if ((reinterpret_cast<uintptr_t>(from) | bytes) % 16 != 0) emulator::fail("misaligns a prefetch");
}

template <bool kTranspose = false>
void stmatrix(uint32_t address, const Fragment& f) {
  emulator::store_matrices(f.pairs, 4, address, kTranspose);
}

class Barrier {
 public:
  void init(int arrivals) { emulator::mbarrier_init(&state_, arrivals); }
  void arrive() { emulator::mbarrier_arrive(&state_); }
  void arrive_after_copies() { emulator::copy_arrive(&state_); }
  void wait(int phase) { emulator::mbarrier_wait(&state_, phase & 1); }

 private:
  uint64_t state_;
};

inline void warpgroup_sync(int number) { emulator::barrier_sync(number, kWarpgroupThreads); }
inline void pair_sync(int number) { emulator::barrier_sync(number, 2 * kWarpgroupThreads); }
inline void pair_arrive(int number) { emulator::barrier_arrive(number, 2 * kWarpgroupThreads); }

inline void wgmma_fence() { emulator::sync_warp(kAllLanes); }
using emulator::wgmma_commit;

inline void wgmma_wait() { emulator::wgmma_wait(0); }
inline void wgmma_wait_earlier() { emulator::wgmma_wait(1); }

inline uint64_t whole_descriptor(uint32_t low) { return uint64_t{kDescriptorHigh} << 32 | low; }

template <class T, bool kAdd, bool kTransposeA, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], uint32_t a, uint32_t b) {
  emulator::wgmma({kEmulatedType<T>, 2 * kCount, d, kAdd, nullptr, whole_descriptor(a),
                   whole_descriptor(b), kTransposeA, kTransposeB});
}

template <class T, bool kAdd, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], const Fragment& a, uint32_t b) {
  emulator::wgmma(
      {kEmulatedType<T>, 2 * kCount, d, kAdd, a.pairs, 0, whole_descriptor(b), false, kTransposeB});
}

}  // namespace tercet::gpu
