// The e4m3 format: a sign, four bits of exponent with a bias of 7, and three of fraction.
#pragma once

#include <cstring>

#include "core/rows.h"

namespace tercet {

TERCET_HOST_DEVICE uint32_t bits_of(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

TERCET_HOST_DEVICE float float_of(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

struct Fp8 {
  static constexpr float kLargest = 448;

  uint8_t bits;

  // Rounds to nearest even, and saturates.
  static TERCET_HOST_DEVICE Fp8 round(float value) {
    const uint32_t sign = bits_of(value) >> 24 & kSign, magnitude = bits_of(value) << 1 >> 1;
    // Adding this number leaves the count of subnormal steps, 2^-9 each, in the lowest bits.
    constexpr float kShifter = 0x1p14F;
    const uint32_t subnormal = bits_of(float_of(magnitude) + kShifter) - bits_of(kShifter);
    const uint32_t normal = ((magnitude + 0x7ffffU + (magnitude >> 20 & 1)) >> 20) - kRebias;
    uint32_t code = magnitude < bits_of(0x1p-6F) ? subnormal : normal;
    code = code < kNan ? code : kNan - 1;
    return {static_cast<uint8_t>(sign | (magnitude > kWideInfinity ? kNan : code))};
  }

  TERCET_HOST_DEVICE explicit operator float() const {
    const uint32_t code = bits & ~kSign;
    const uint32_t finite =
        code < 8 ? bits_of(static_cast<float>(code) * 0x1p-9F) : (code + kRebias) << 20;
    return float_of((bits & kSign) << 24 | (code == kNan ? ~0U >> 1 : finite));
  }

 private:
  static constexpr uint32_t kSign = 0x80, kNan = 0x7f;
  static constexpr uint32_t kRebias = (127 - 7) << 3;
  static constexpr uint32_t kWideInfinity = 0x7f800000U;
};

}  // namespace tercet
