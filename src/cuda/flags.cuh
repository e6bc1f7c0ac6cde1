// Counters in global memory, through which one block hands its writes to another.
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

}  // namespace tercet::gpu
