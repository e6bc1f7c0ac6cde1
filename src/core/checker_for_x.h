#pragma once

#include <algorithm>
#include <string>

#include "core/checker.h"

namespace tercet {

// A checker that takes the device, the floating type and the layout from an input named x, which
// has `packed_rank` dimensions, tokens first, or one more if it is batched.
inline Checker checker_for_x(const char* op, const TensorView& x, int packed_rank,
                             const Options& options) {
  const Checker check(op, x.device, options);
  if (x.dtype > DType::kFloat16)
    check.fail("x", "be bfloat16, float16 or float32", describe(x.dtype));
  if (x.rank != packed_rank && x.rank != packed_rank + 1) {
    check.fail("x", "have " + std::to_string(packed_rank) + " dimensions, or one more if batched",
               std::to_string(std::max(x.rank, 0)));
  }
  const int64_t length = check.extent("x", x, packed_rank);
  if (x.rank == packed_rank) {
    return {op, TensorView::contiguous(nullptr, x.dtype, {length, 1, 1}, x.device), options};
  }
  const int64_t batch = check.extent("x", x, x.rank);
  (void)check.in_range("the tokens of x", batch * length, 0, kMaxExtent);
  return {op, TensorView::contiguous(nullptr, x.dtype, {batch, length, 1, 1}, x.device), options};
}

}  // namespace tercet
