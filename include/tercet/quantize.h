#pragma once

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

// Rounds each vector to FP8: scale = max(max |x|, 1e-4) / 448, and values = x / scale. A vector
// that is not finite gets NaN for both.
struct QuantizeFp8 {
  TensorView x;               // bf16, fp16 or fp32 [T, H, D]
  bool power_of_two = false;  // round each scale up to a power of two

  TensorView values;  // output, e4m3 [T, H, D]
  TensorView scales;  // output, fp32 [T, H]
};

TERCET_API Plan plan(const QuantizeFp8& op, const Options& options = {});
TERCET_API void run(const QuantizeFp8& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
