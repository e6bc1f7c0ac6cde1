#pragma once

#include "core/launch.h"

namespace tercet::gated_rms_norm {

struct Inputs {
  DType dtype;
  Tokens tokens;
  int heads;
  int width;
  Rows x, gate;
  const float* weight;
  float eps;
  bool silu;

  // One vector is one head of one token. They are numbered token by token.
  [[nodiscard]] TERCET_HOST_DEVICE int vectors() const { return tokens.count() * heads; }
};

struct ForwardParams : Inputs {
  Rows out;
};

// With r = (mean(x^2) + eps)^-1/2, n = r x, the activated gate a and u = d_out weight a:
// d_x = r (u - n mean(u n)), d_gate = d_out weight n a' and d_weight = sum(d_out n a).
struct BackwardParams : Inputs {
  Rows d_out;
  Rows d_x, d_gate;
  float* d_weight;

  TERCET_HOST_DEVICE void write_sum(int channel, float total) const { d_weight[channel] = total; }
};

void forward_cpu(const ForwardParams& p, Launch& launch);
void forward_gpu(const ForwardParams& p, Launch& launch);

void backward_cpu(const BackwardParams& p, Launch& launch);
void backward_gpu(const BackwardParams& p, Launch& launch);

}  // namespace tercet::gated_rms_norm
