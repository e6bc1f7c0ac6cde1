// FP8 conversion on any card.
#pragma once

#include <cuda_fp8.h>

#include "cuda/ptx.cuh"

namespace tercet::gpu {

// Two numbers as e4m3 in the low 16 bits, rounded to nearest even and saturated.
TERCET_DEVICE uint32_t pack_fp8(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

}  // namespace tercet::gpu
