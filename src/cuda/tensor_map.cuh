// Thin wrappers for Hopper's tensor copies (TMA), between consecutive tokens and panels.
#pragma once

#include <cuda.h>

#include "cuda/hopper.cuh"
#include "cuda/status.h"

namespace tercet::gpu {

// 16-bit vectors, one for each token and head. A kernel must take it as a __grid_constant__.
template <int kTokens>
class TensorMap {
 public:
  TensorMap() = default;

  TensorMap(const Rows& rows, Tokens tokens, int heads, int width) {
    if (!rows) return;
    static const auto encode = [] {
      void* function = nullptr;
      check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                             cudaEnableDefault));
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const auto wide = [](int64_t count) { return static_cast<cuuint64_t>(count); };
    const cuuint64_t extents[] = {wide(width), wide(tokens.length), wide(heads),
                                  wide(tokens.batch)};
    const cuuint64_t strides_bytes[] = {wide(2 * rows.row_stride), wide(2 * rows.head_stride),
                                        wide(2 * rows.batch_stride)};
    const cuuint32_t box[] = {kPanelSide, kTokens, 1, 1}, steps[] = {1, 1, 1, 1};
    const CUresult result =
        encode(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, rows.data, extents, strides_bytes, box,
               steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    check(result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue);
  }

  // Starts copying 64 channels of kTokens tokens, with zeros past either end. It is one arrival at
  // `full` once they have landed, and a product then needs no fence to read them.
  TERCET_DEVICE void load(void* to, Token first, int head, int channel, Barrier& full) const {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%2], [%3, {%4, %5, %6, %7}], [%0];" ::"r"(shared_address(&full)),
        "n"(kTokens * kPanelRowBytes), "r"(shared_address(to)), "l"(&map_), "r"(channel),
        "r"(first.row), "r"(head), "r"(first.batch)
        : "memory");
  }

  // The reverse, which leaves out what lies past either end. It returns once `from` has been read,
  // whose writers must have called fence_proxy_async.
  TERCET_DEVICE void store(const void* from, Token first, int head, int channel) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
        "cp.async.bulk.commit_group;\n"
        "cp.async.bulk.wait_group.read 0;" ::"l"(&map_),
        "r"(channel), "r"(first.row), "r"(head), "r"(first.batch), "r"(shared_address(from))
        : "memory");
  }

 private:
  CUtensorMap map_{};
};

}  // namespace tercet::gpu
