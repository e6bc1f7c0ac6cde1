#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "key_ranges/params.h"

namespace tercet::key_ranges {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) write_ranges(Params p) {
  const int index = gpu::block_index() * kThreads + gpu::thread_index();
  if (index < p.queries.count()) write_range(p, p.queries[index]);
}

}  // namespace

void run_gpu(const Params& p, Launch& launch) {
  if (launch.planning()) return;
  gpu::enqueue(launch, write_ranges, {ceil_div(p.queries.count(), kThreads), kThreads}, p);
}

}  // namespace tercet::key_ranges
