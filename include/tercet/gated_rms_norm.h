#pragma once

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

struct GatedRmsNormInputs {
  TensorView x;       // bf16, fp16 or fp32, [T, H, D] or [B, T, H, D]
  TensorView gate;    // as x
  TensorView weight;  // fp32 [D], shared by the heads
  double eps = 1e-5;
  bool silu = false;  // instead of the sigmoid
};

// out = x (mean(x^2) + eps)^-1/2 weight sigmoid(gate), with the mean over each head.
struct GatedRmsNorm {
  GatedRmsNormInputs inputs;

  TensorView out;  // output, as x
};

struct GatedRmsNormBackward {
  GatedRmsNormInputs inputs;
  TensorView d_out;

  TensorView d_x, d_gate, d_weight;  // outputs, each of its input's shape and type
};

TERCET_API Plan plan(const GatedRmsNorm& op, const Options& options = {});
TERCET_API void run(const GatedRmsNorm& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const GatedRmsNormBackward& op, const Options& options = {});
TERCET_API void run(const GatedRmsNormBackward& op, Workspace workspace,
                    const Options& options = {});

}  // namespace tercet
