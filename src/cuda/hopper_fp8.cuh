// A thin wrapper for Hopper's FP8 product.
#pragma once

#include "cuda/hopper.cuh"

namespace tercet::gpu {

// d = a b, or d += a b, for e4m3 operands whose depth of 32 runs along their rows. Those 32 bytes
// lie as a 16-bit operand's do, so the descriptors are the same. Sums keep 14 significant bits.
template <bool kAdd>
TERCET_DEVICE void wgmma_fp8(float (&d)[64], uint32_t a, uint32_t b) {
  asm volatile(
      "{\n"
      ".reg .b64 a, b;\n"
      "mov.b64 a, {%64, %66};\n"
      "mov.b64 b, {%65, %66};\n"
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" TERCET_NAMES_64
      "}, a, b, %67, 1, 1;\n"
      "}"
      : TERCET_VALUES_64(0)
      : "r"(a), "r"(b), "n"(kDescriptorHigh), "n"(int{kAdd}));
}

}  // namespace tercet::gpu
