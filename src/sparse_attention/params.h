#pragma once

#include "core/launch.h"
#include "core/selection.h"

namespace tercet::sparse_attention {

inline constexpr int kKeySets = 2;

struct Inputs {
  DType dtype;
  Tokens queries;
  int heads;
  Widths widths;
  SplitRows q;
  KeySetParams sets[kKeySets];
  const float* sinks;  // optional
  float scale;
};

struct ForwardParams : Inputs {
  Rows out;
  Rows lse;         // fp32
  Rows residual;    // optional
  Rows max_logits;  // optional, fp32
};

struct BackwardParams : ForwardParams {
  Rows d_out;
  SplitRows d_q;
  SplitRows d_keys[kKeySets];
  float* d_sinks;                // present with sinks
  Rows delta;                    // optional, fp32
  Rows probabilities[kKeySets];  // optional, fp32
};

void forward_cpu(const ForwardParams& p, Launch& launch);
void forward_cuda(const ForwardParams& p, Launch& launch);
void forward_sm90(const ForwardParams& p, Launch& launch);

void backward_cpu(const BackwardParams& p, Launch& launch);
void backward_cuda(const BackwardParams& p, Launch& launch);
void backward_sm90(const BackwardParams& p, Launch& launch);

}  // namespace tercet::sparse_attention
