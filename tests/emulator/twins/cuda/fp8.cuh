// The twin of src/cuda/fp8.cuh.
#pragma once

#include "core/fp8.h"

namespace tercet::gpu {

inline uint32_t pack_fp8(float low, float high) {
  return Fp8::round(low).bits | Fp8::round(high).bits << 8;
}

}  // namespace tercet::gpu
