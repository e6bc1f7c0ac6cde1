// Starting kernels whose blocks work in pairs, through pair.cuh.
#pragma once

#include "cuda/launch.cuh"

namespace tercet::gpu {

// As enqueue(), but blocks 2 n and 2 n + 1 form a cluster. The grid must be even.
template <class... Params, class... Args>
void enqueue_pairs(const Launch& launch, void (*kernel)(Params...), Grid grid,
                   const Args&... args) {
  if (grid.blocks == 0) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(grid.shared_bytes)));
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(launch.stream()),
                                  .attrs = &cluster,
                                  .numAttrs = 1};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace tercet::gpu
