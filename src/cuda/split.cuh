// Operands for the tensor cores that keep more bits than one 16-bit number has.
#pragma once

#include "cuda/warp.cuh"

namespace tercet::gpu {

// Two numbers as high and low parts. In bf16 their sum keeps 16 bits and the range of fp32.
struct SplitPair {
  uint32_t high, low;
};

template <class T>
TERCET_DEVICE void split(float first, float second, uint32_t& high, uint32_t& low) {
  high = pack<T>(first, second);
  const float2 kept = unpack<T>(high);
  low = pack<T>(first - kept.x, second - kept.y);
}

TERCET_DEVICE SplitPair split(float first, float second) {
  SplitPair parts;
  split<bf16>(first, second, parts.high, parts.low);
  return parts;
}

}  // namespace tercet::gpu
