// Dividing work among blocks, and starting kernels.
#pragma once

#include "core/launch.h"
#include "cuda/status.h"
#include "cuda/warp.cuh"

namespace tercet::gpu {

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster_blocks = 1;  // adjacent blocks that form a cluster; must divide `blocks`
};

// Small passes give each row of their work to one warp.
inline constexpr int kPassWarps = 8;
inline constexpr int kPassThreads = kPassWarps * kWarpThreads;

inline Grid warp_each(int64_t rows) { return {ceil_div<int64_t>(rows, kPassWarps), kPassThreads}; }
TERCET_DEVICE int64_t warp_in_grid() { return int64_t{block_index()} * kPassWarps + warp_index(); }

// The unit of work of a large kernel: up to 64 heads of one query. A query's items are adjacent, so
// that they find each other's keys in L2.
struct Item {
  int index;  // of the query
  Token query;
  int first_head;

  static TERCET_HOST_DEVICE int count(Tokens queries, int heads) {
    return queries.count() * ceil_div(heads, kPanelSide);
  }

  TERCET_DEVICE Item(Tokens queries, int heads, int number)
      : index(number / ceil_div(heads, kPanelSide)),
        query(queries[index]),
        first_head(number % ceil_div(heads, kPanelSide) * kPanelSide) {}
};

// Queues a kernel on the call's stream. An empty grid does nothing.
template <class... Params, class... Args>
void enqueue(const Launch& launch, void (*kernel)(Params...), Grid grid, const Args&... args) {
  if (grid.blocks == 0) return;
  if (grid.shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)));
  }
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(launch.stream()),
                                  .attrs = &cluster,
                                  .numAttrs = grid.cluster_blocks > 1 ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

// Calls function.operator()<T>() with the device type of a 16-bit dtype.
template <class Function>
void with_half_type(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) {
    function.template operator()<bf16>();
  } else {
    function.template operator()<fp16>();
  }
}

template <class Function>
void with_float_type(DType dtype, Function function) {
  if (dtype == DType::kFloat32) {
    function.template operator()<float>();
  } else {
    with_half_type(dtype, function);
  }
}

}  // namespace tercet::gpu
