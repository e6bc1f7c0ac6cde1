#pragma once

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

// Batched input puts B before the shapes of x, out and their gradients. N is the number of
// documents: those of the offsets, or else one for each batch row.
struct CausalConvInputs {
  TensorView x;              // bf16, fp16 or fp32 [T, C]
  TensorView weight;         // fp32 [C, W], with W from 1 to 16
  TensorView bias;           // optional, fp32 [C]
  TensorView offsets;        // optional, int32 [N + 1]
  TensorView initial_state;  // optional, as x, [N, W - 1, C]: the tokens before each document
  bool silu = false;
};

// out[t] = activation(bias + sum_i weight[:, i] x[t - W + 1 + i]) within each document. Tokens
// outside the documents are not read, and get zeros.
struct CausalConv {
  CausalConvInputs inputs;

  TensorView out;          // output, as x
  TensorView final_state;  // optional output, as initial_state: each document's last W - 1 tokens
};

struct CausalConvBackward {
  CausalConvInputs inputs;
  TensorView d_out;
  TensorView d_final_state;  // optional

  // Outputs, each present exactly when its input is, and of the same shape and type.
  TensorView d_x, d_weight, d_bias, d_initial_state;
};

TERCET_API Plan plan(const CausalConv& op, const Options& options = {});
TERCET_API void run(const CausalConv& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const CausalConvBackward& op, const Options& options = {});
TERCET_API void run(const CausalConvBackward& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
