#pragma once

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

struct NormRopeInputs {
  TensorView x;         // bf16, fp16 or fp32, [T, H, D] or [B, T, H, D]
  TensorView cos, sin;  // fp32 [T, R / 2], shared by every batch row, or [B, T, R / 2]; R <= D
  TensorView weight;    // optional, and only with the norm: fp32 [D], shared by the heads
  bool normalize = false;
  double eps = 1e-6;
  bool interleaved = true;  // pairs are neighbours, not one channel from each half of the R
  bool trailing = true;     // the R channels end the head, instead of beginning it
  bool inverse = false;     // negates sin
};

// With n = x (mean(x^2) + eps)^-1/2 weight over each head, or n = x without the norm, out is n with
// each pair (a, b) of its R rotary channels turned to (a cos - b sin, a sin + b cos).
struct NormRope {
  NormRopeInputs inputs;

  TensorView out;  // output, as x
};

// Without the norm, the values of x are not read, so d_out may stand in for it.
struct NormRopeBackward {
  NormRopeInputs inputs;
  TensorView d_out;

  // Outputs, each present exactly when its input is, and of the same shape and type.
  TensorView d_x, d_weight;
};

TERCET_API Plan plan(const NormRope& op, const Options& options = {});
TERCET_API void run(const NormRope& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const NormRopeBackward& op, const Options& options = {});
TERCET_API void run(const NormRopeBackward& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
