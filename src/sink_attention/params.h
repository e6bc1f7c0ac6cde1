#pragma once

#include <cmath>

#include "core/launch.h"
#include "sink_attention/dropout.h"

namespace tercet::sink_attention {

struct Inputs {
  DType dtype;
  Tokens queries;
  int heads;
  Widths widths;  // of q and q_rope
  SplitRows q;
  int sinks;
  int sink_heads;
  int value_dim;
  Rows keys, values;
  Rows live;  // optional, int32
  Dropout dropout;
  float scale;

  // The heads that share one sink head.
  [[nodiscard]] TERCET_HOST_DEVICE int group() const { return heads / sink_heads; }

  [[nodiscard]] TERCET_HOST_DEVICE bool sees_sinks(Token query) const {
    return !live || *live.at<const int32_t>(query) != 0;
  }

  [[nodiscard]] TERCET_HOST_DEVICE unsigned kept(Token query, int head, int first_sink) const {
    return dropout.kept(query, queries.length, head, first_sink);
  }
};

struct ForwardParams : Inputs {
  Rows out;
  Rows lse;         // fp32
  Rows residual;    // optional
  int written_dim;  // the channels of out and residual that hold something yet
};

struct DeltaParams {
  DType dtype;
  Tokens queries;
  int heads;
  int value_dim;
  Rows out, residual, d_out;
  Rows delta;  // fp32
};

struct BackwardParams : Inputs {
  Rows lse, delta;  // fp32
  Rows d_out;
  SplitRows d_q;
  Rows d_keys, d_values;
};

// What a head's old output and its sinks' weighted values are multiplied by.
struct alignas(8) Shares {
  float old = 1;
  float sinks = 0;
};

// Moves lse on to include sinks whose weights exp(z - max) add up to `sum`.
TERCET_HOST_DEVICE Shares merge(float& lse, float max, float sum, const Dropout& dropout) {
  const float top = fmaxf(lse, max), old = expf(lse - top), added = expf(max - top);
  const float total = old + added * sum;
  lse = top + logf(total);
  return {old / total, added / total * dropout.factor};
}

void forward_cpu(const ForwardParams& p, Launch& launch);
void forward_cuda(const ForwardParams& p, Launch& launch);
void forward_sm90(const ForwardParams& p, Launch& launch);

void delta_cpu(const DeltaParams& p, Launch& launch);
void delta_cuda(const DeltaParams& p, Launch& launch);

void backward_cpu(const BackwardParams& p, Launch& launch);
void backward_cuda(const BackwardParams& p, Launch& launch);
void backward_sm90(const BackwardParams& p, Launch& launch);

}  // namespace tercet::sink_attention
