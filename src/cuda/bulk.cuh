// Thin wrappers for bulk copies of operands that lie in memory as the tensor cores will read them.
#pragma once

#include "cuda/hopper.cuh"

namespace tercet::gpu {

// Starts a copy, which is one arrival at `full` once it has landed. A product then needs no fence.
TERCET_DEVICE void load_bulk(void* to, const void* from, int bytes, Barrier& full) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%2], [%3], %1, [%0];"
      :
      : "r"(shared_address(&full)), "r"(bytes), "r"(shared_address(to)), "l"(from)
      : "memory");
}

// clang-format off
#define TERCET_WGMMA_UNSWIZZLED(type, shape, count, A, B, ADD)                            \
  asm volatile(                                                                           \
      "{\n"                                                                               \
      ".reg .b64 a, b;\n"                                                                 \
      "mov.b64 a, {" A "};\n"                                                             \
      "mov.b64 b, {" B "};\n"                                                             \
      "wgmma.mma_async.sync.aligned." shape ".f32." type "." type                         \
      " {" TERCET_NAMES_##count "}, a, b, " ADD ", 1, 1, 1, 0;\n"                         \
      "}"                                                                                 \
      : TERCET_VALUES_##count(0)                                                          \
      : "r"(a), "n"(kUnswizzledHigh), "r"(b), "n"(kDescriptorHigh), "n"(int{kAdd}))

#define TERCET_WGMMA_UNSWIZZLED_ANY_WIDTH(type)                                           \
  if constexpr (kCount == 16) {                                                           \
    TERCET_WGMMA_UNSWIZZLED(type, "m64n32k16", 16, "%16, %17", "%18, %19", "%20");        \
  } else {                                                                                \
    static_assert(kCount == 32);                                                          \
    TERCET_WGMMA_UNSWIZZLED(type, "m64n64k16", 32, "%32, %33", "%34, %35", "%36");        \
  }
// clang-format on

// As wgmma, where a is 8 pieces of 16 x 8 elements in a row, each summed down its columns.
template <class T, bool kAdd, int kCount>
TERCET_DEVICE void wgmma_unswizzled(float (&d)[kCount], uint32_t a_address, uint32_t b) {
  constexpr uint32_t kUnswizzledHigh = 256 >> 4;
  const uint32_t a = (a_address & 0x3ffffU) >> 4 | (128 >> 4) << 16;
  if constexpr (std::is_same_v<T, bf16>) {
    TERCET_WGMMA_UNSWIZZLED_ANY_WIDTH("bf16")
  } else {
    TERCET_WGMMA_UNSWIZZLED_ANY_WIDTH("f16")
  }
}

}  // namespace tercet::gpu
