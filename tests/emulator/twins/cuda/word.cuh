// The twin of src/cuda/word.cuh.
#pragma once

#include "cuda/ptx.cuh"

namespace tercet::gpu {

inline void cp_async_float(float* to, const float* from) {
  emulator::copy_async(shared_address(to), from, 4, from ? 4 : 0);
}

inline uint32_t spread_top_bits(uint32_t word, int low_byte, int high_byte) {
  const auto half = [word](int byte) { return (word >> (8 * byte + 7) & 1) * 0xffff; };
  return half(low_byte) | half(high_byte) << 16;
}

}  // namespace tercet::gpu
