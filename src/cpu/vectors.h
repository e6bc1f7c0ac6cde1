// Loops over rows of any length and alignment, for use inside `run`.
#pragma once

#include "cpu/levels.h"

namespace tercet::cpu {

// Calls `step(level, channel)` for whole vectors, and then for single channels.
template <class L, class Step>
TERCET_INLINE inline void for_each_vector(L level, int count, Step step) {
  int c = 0;
  for (; c + L::kLanes <= count; c += L::kLanes) step(level, c);
  for (; c < count; ++c) step(Level<1, 1>{}, c);
}

template <int kCount>
TERCET_INLINE inline float sum_of_lanes(const typename Level<kCount, 1>::Lanes& lanes) {
  if constexpr (kCount == 1) {
    return lanes[0];
  } else {
    const auto* halves = reinterpret_cast<const Level<kCount / 2, 1>::Lanes*>(&lanes);
    return sum_of_lanes<kCount / 2>(halves[0] + halves[1]);
  }
}

// The order of the sum does not depend on where the rows lie.
template <class L>
TERCET_INLINE inline float dot(L /*level*/, const float* a, const float* b, int count) {
  typename L::Lanes sums = {};
  int c = 0;
  for (; c + L::kLanes <= count; c += L::kLanes) sums += L::loose(a + c) * L::loose(b + c);
  float sum = sum_of_lanes<L::kLanes>(sums);
  for (; c < count; ++c) sum += a[c] * b[c];
  return sum;
}

}  // namespace tercet::cpu
