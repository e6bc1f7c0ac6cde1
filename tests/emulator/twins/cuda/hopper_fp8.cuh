// The twin of src/cuda/hopper_fp8.cuh.
#pragma once

#include "cuda/hopper.cuh"
#include "emulator/fp8.h"

namespace tercet::gpu {

template <bool kAdd>
void wgmma_fp8(float (&d)[64], uint32_t a, uint32_t b) {
  emulator::wgmma_e4m3(128, d, kAdd, whole_descriptor(a), whole_descriptor(b));
}

}  // namespace tercet::gpu
