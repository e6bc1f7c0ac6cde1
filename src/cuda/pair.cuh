// Thin wrappers for a cluster of two blocks, which write to each other's shared memory. A barrier
// that is said to be the partner's is named by the same one in this block.
#pragma once

#include "cuda/hopper.cuh"

namespace tercet::gpu {

TERCET_DEVICE int rank_in_pair() { return block_index() % 2; }

// The same place in the other block.
TERCET_DEVICE uint32_t in_partner(const void* place) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(place)), "r"(rank_in_pair() ^ 1));
  return address;
}

// __syncthreads for both blocks. It also shows each the other's initialised barriers.
TERCET_DEVICE void sync_with_partner() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

TERCET_DEVICE void arrive_at_partner(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_partner(&barrier))
               : "memory");
}

// A remote arrival can overtake this thread's loads from its own shared memory, unless this stands
// between them.
TERCET_DEVICE void fence_before_partner() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// An arrival that also makes the phase last until the partner has sent this many more bytes.
TERCET_DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

// Both of these write at a partner's address, and count their bytes at the partner's barrier.
TERCET_DEVICE void send(uint32_t to, float4 x, Barrier& barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(in_partner(&barrier))
      : "memory");
}

// The source needs a fence_proxy_async, as wgmma's operands do. The destination does not.
TERCET_DEVICE void send_bulk(uint32_t to, const void* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(to), "r"(shared_address(from)), "r"(bytes), "r"(in_partner(&barrier))
      : "memory");
}

}  // namespace tercet::gpu
