// Loops over rows of any length and alignment. Those that take a level are for use inside `run`.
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

// The same from outside `run`.
template <class Step>
void run_vectors(int count, Step step) {
  run([=](auto level) TERCET_INLINE { for_each_vector(level, count, step); });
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
  constexpr int kLanes = L::kLanes;
  typename L::Lanes even = {}, odd = {};
  int c = 0;
  for (; c + 2 * kLanes <= count; c += 2 * kLanes) {
    even += L::loose(a + c) * L::loose(b + c);
    odd += L::loose(a + c + kLanes) * L::loose(b + c + kLanes);
  }
  for (; c + kLanes <= count; c += kLanes) even += L::loose(a + c) * L::loose(b + c);
  float sum = sum_of_lanes<kLanes>(even + odd);
  for (; c < count; ++c) sum += a[c] * b[c];
  return sum;
}

}  // namespace tercet::cpu
