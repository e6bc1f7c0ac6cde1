// The exponential, for loops that want it beside other work.
#pragma once

#include <numbers>

#include "cpu/levels.h"

namespace tercet::cpu {

// Replaces each lane by its exponential, to about an ulp. Subnormal results may
// become zero. With x = n ln 2 + r, that is 2^n times a short series in r.
template <class L>
TERCET_INLINE inline void exp_in_place(typename L::Lanes& x) {
  using Lanes = L::Lanes;
  constexpr float kLn2High = 0x1.62e4p-1F;  // short, so that its multiples are exact
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  constexpr float kRounder = 0x1.8p23F + 127;    // a sum with it ends in the biased exponent of 2^n
  constexpr float kLowest = -88, kHighest = 89;  // where 2^n becomes 0 and infinity
  x = x < kLowest ? kLowest : x;
  x = x > kHighest ? kHighest : x;
  const Lanes rounded = x * std::numbers::log2e_v<float> + kRounder, n = rounded - kRounder;
  const Lanes r = x - n * kLn2High - n * kLn2Low;
  Lanes series = r * (1.0F / 5040) + 1.0F / 720;
  TERCET_UNROLL
  for (const float factorial : {120, 24, 6, 2, 1, 1}) series = series * r + 1 / factorial;
  x = series * reinterpret_cast<Lanes>(reinterpret_cast<L::Bits>(rounded) << 23);
}

}  // namespace tercet::cpu
