// Thin wrappers for global memory through which the blocks of a launch talk to each other.
#pragma once

#include "cuda/ptx.cuh"

namespace tercet::gpu {

// Whoever reads the new count sees all that this thread has written, or has waited for.
TERCET_DEVICE void count_up(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

TERCET_DEVICE int read_count(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// These go to L2 every time and order nothing, so each word must show for itself whether it has
// been written.
TERCET_DEVICE float load_relaxed(const float* from) {
  float x;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(x) : "l"(from));
  return x;
}

TERCET_DEVICE float4 load_relaxed(const float4* from) {
  float4 x;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
               : "l"(from));
  return x;
}

TERCET_DEVICE void store_relaxed(float2* to, float2 x) {
  asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x.x), "f"(x.y));
}

}  // namespace tercet::gpu
