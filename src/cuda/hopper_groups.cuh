// A thin wrapper for kernels that keep more than one group of products in flight.
#pragma once

#include "cuda/hopper.cuh"

namespace tercet::gpu {

// Waits for every committed group of products but the last.
TERCET_DEVICE void wgmma_wait_earlier() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

}  // namespace tercet::gpu
