// The twin of src/cuda/hopper_groups.cuh.
#pragma once

#include "cuda/hopper.cuh"

namespace tercet::gpu {

inline void wgmma_wait_earlier() { emulator::wgmma_wait(1); }

}  // namespace tercet::gpu
