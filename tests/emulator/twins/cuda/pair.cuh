// The twin of src/cuda/pair.cuh.
#pragma once

#include <vector>

#include "cuda/hopper.cuh"
#include "emulator/state.h"

namespace tercet::gpu {

inline int rank_in_pair() { return emulator::cluster_rank(); }

inline uint32_t in_partner(const void* place) {
  return emulator::address_in_cluster(shared_address(place), rank_in_pair() ^ 1);
}

inline void* partners_barrier(Barrier& barrier) {
  return emulator::shared_pointer(in_partner(&barrier), sizeof barrier, sizeof barrier);
}

inline void sync_with_partner() {
  emulator::cluster_arrive();
  emulator::cluster_wait();
}

inline void arrive_at_partner(Barrier& barrier) {
  emulator::mbarrier_arrive(partners_barrier(barrier));
}

inline void fence_before_partner() {}

inline void arrive_expecting(Barrier& barrier, int bytes) {
  emulator::mbarrier_expect_bytes(&barrier, bytes);
  barrier.arrive();
}

inline void send(uint32_t to, float4 x, Barrier& barrier) {
  emulator::bulk_load(to, &x, sizeof x, partners_barrier(barrier));
}

inline void send_bulk(uint32_t to, const void* from, int bytes, Barrier& barrier) {
  std::vector<std::byte> data(bytes);
  emulator::read_through_async_proxy(data.data(), from, bytes);
  emulator::bulk_load(to, data.data(), bytes, partners_barrier(barrier));
}

}  // namespace tercet::gpu
