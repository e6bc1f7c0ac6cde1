// Thin wrappers for instructions on single 32-bit words, which every supported card has.
#pragma once

#include "cuda/ptx.cuh"

namespace tercet::gpu {

// Starts a copy of one float, or of a zero if `from` is null.
TERCET_DEVICE void cp_async_float(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(from ? 4 : 0)
               : "memory");
}

// Fills the result's low half with the top bit of one byte of `word`, and its high half likewise.
TERCET_DEVICE uint32_t spread_top_bits(uint32_t word, int low_byte, int high_byte) {
  uint32_t halves;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(halves)
      : "r"(word), "r"(0x8888 + 0x11 * low_byte + 0x1100 * high_byte));
  return halves;
}

}  // namespace tercet::gpu
