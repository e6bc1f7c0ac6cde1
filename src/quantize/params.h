#pragma once

#include <cmath>
#include <limits>

#include "core/fp8.h"
#include "core/launch.h"

namespace tercet::quantize {

struct Params {
  DType dtype;
  Tokens tokens;
  int heads;
  int width;
  Rows x;
  bool power_of_two;
  Rows values;
  Rows scales;
};

// One vector's scale. Every backend uses this arithmetic, and so gives the same bits.
class Scale {
 public:
  TERCET_HOST_DEVICE Scale(float largest_magnitude, bool power_of_two) {
    constexpr float kFloor = 1e-4F;
    constexpr uint32_t kFraction = 0x7fffffU;
    value_ = fmaxf(largest_magnitude, kFloor) * (1 / Fp8::kLargest);
    if (power_of_two) value_ = float_of((bits_of(value_) + kFraction) & ~kFraction);
    if (!(largest_magnitude <= std::numeric_limits<float>::max())) value_ = float_of(~0U >> 1);
    inverse_ = 1 / value_;
  }

  [[nodiscard]] TERCET_HOST_DEVICE float value() const { return value_; }

  // x / scale: an estimate, corrected by its exact remainder.
  [[nodiscard]] TERCET_HOST_DEVICE float divide(float x) const {
    const float estimate = x * inverse_;
    return copysignf(fmaf(fmaf(-estimate, value_, x), inverse_, estimate), x);
  }

 private:
  float value_, inverse_;
};

void run_cpu(const Params& p, Launch& launch);
void run_gpu(const Params& p, Launch& launch);

}  // namespace tercet::quantize
