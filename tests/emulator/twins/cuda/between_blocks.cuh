// The twin of src/cuda/between_blocks.cuh.
#pragma once

#include "cuda/ptx.cuh"

namespace tercet::gpu {

inline void count_up(int* counter) { ++*counter; }
inline int read_count(const int* counter) { return *counter; }

inline float load_relaxed(const float* from) { return *from; }
inline float4 load_relaxed(const float4* from) { return *from; }
inline void store_relaxed(float2* to, float2 x) { *to = x; }

}  // namespace tercet::gpu
