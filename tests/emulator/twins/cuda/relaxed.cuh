// The twin of src/cuda/relaxed.cuh.
#pragma once

#include "cuda/ptx.cuh"

namespace tercet::gpu {

inline float load_relaxed(const float* from) { return *from; }
inline float4 load_relaxed(const float4* from) { return *from; }
inline void store_relaxed(float2* to, float2 x) { *to = x; }

}  // namespace tercet::gpu
