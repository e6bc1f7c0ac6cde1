#pragma once

#include "core/launch.h"

namespace tercet::norm_rope {

struct Inputs {
  DType dtype;
  Tokens tokens;
  int heads;
  int width;
  int pairs;         // of rotary channels
  int first_rotary;  // channel
  Rows x, cos, sin;
  float* weight;  // may be null
  bool normalize;
  float eps;
  bool interleaved;
  float direction;  // multiplies sin: 1, or -1 for the inverse

  // One vector is one head of one token. They are numbered token by token.
  [[nodiscard]] TERCET_HOST_DEVICE int vectors() const { return tokens.count() * heads; }
};

struct ForwardParams : Inputs {
  Rows out;
};

// Always with the norm. Let r = (mean(x^2) + eps)^-1/2, n = r x, g be d_out turned the other way,
// and u = g weight. Then d_x = r (u - n mean(u n)) and d_weight = sum(g n).
struct BackwardParams : Inputs {
  Rows d_out;
  Rows d_x;
  float* d_weight;

  TERCET_HOST_DEVICE void write_sum(int channel, float total) const { d_weight[channel] = total; }
};

void forward_cpu(const ForwardParams& p, Launch& launch);
void forward_gpu(const ForwardParams& p, Launch& launch);

void backward_cpu(const BackwardParams& p, Launch& launch);
void backward_gpu(const BackwardParams& p, Launch& launch);

}  // namespace tercet::norm_rope
