// The twin of src/cuda/bulk.cuh.
#pragma once

#include "cuda/hopper.cuh"

namespace tercet::gpu {

inline void load_bulk(void* to, const void* from, int bytes, Barrier& full) {
  emulator::mbarrier_expect_bytes(&full, bytes);
  full.arrive();
  emulator::bulk_load(shared_address(to), from, bytes, &full);
}

template <class T, bool kAdd, int kCount>
void wgmma_unswizzled(float (&d)[kCount], uint32_t a_address, uint32_t b) {
  const uint64_t a = a_address >> 4 | (128 >> 4) << 16 | uint64_t{256 >> 4} << 32;
  emulator::wgmma(
      {kEmulatedType<T>, 2 * kCount, d, kAdd, nullptr, a, whole_descriptor(b), true, false});
}

}  // namespace tercet::gpu
