// The twin of src/cuda/hopper_fp8.cuh.
#pragma once

#include "cuda/hopper.cuh"
#include "emulator/fp8.h"

namespace tercet::gpu {

inline void cp_async_float(float* to, const float* from) {
  emulator::copy_async(shared_address(to), from, 4, from ? 4 : 0);
}

template <bool kAdd>
void wgmma_fp8(float (&d)[128], uint32_t a, uint32_t b) {
  emulator::wgmma_e4m3(256, d, kAdd, whole_descriptor(a), whole_descriptor(b));
}

}  // namespace tercet::gpu
