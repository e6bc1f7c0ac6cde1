// Thin wrappers for Hopper's FP8 product, and for the copy that brings its scales.
#pragma once

#include "cuda/hopper.cuh"

namespace tercet::gpu {

// Starts a copy of one float, or of a zero if `from` is null.
TERCET_DEVICE void cp_async_float(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(from ? 4 : 0)
               : "memory");
}

// d = a b, or d += a b, for e4m3 operands whose depth of 32 runs along their rows. Those 32 bytes
// lie as a 16-bit operand's do, so the descriptors are the same. Sums keep 14 significant bits.
template <bool kAdd>
TERCET_DEVICE void wgmma_fp8(float (&d)[128], uint32_t a, uint32_t b) {
  asm volatile(
      "{\n"
      ".reg .b64 a, b;\n"
      "mov.b64 a, {%128, %130};\n"
      "mov.b64 b, {%129, %130};\n"
      "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {" TERCET_NAMES_128
      "}, a, b, %131, 1, 1;\n"
      "}"
      : TERCET_VALUES_128(0)
      : "r"(a), "r"(b), "n"(kDescriptorHigh), "n"(int{kAdd}));
}

}  // namespace tercet::gpu
