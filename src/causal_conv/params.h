#pragma once

#include "causal_conv/runs.h"
#include "core/launch.h"

namespace tercet::causal_conv {

inline constexpr int kMaxWidth = 16;

// A state is `width - 1` rows for each document, so its tokens are {document, row}.
struct Inputs {
  DType dtype;
  Documents documents;
  int channels;
  int width;
  bool silu;
  Rows x;
  Rows weight;        // fp32, a row for each channel
  const float* bias;  // optional
  Rows initial;       // optional

  // Where a row lies in the state that precedes the row `next`. Negative if it is too old.
  [[nodiscard]] TERCET_HOST_DEVICE int state_row(int row, int next) const {
    return row - next + width - 1;
  }

  // The end of the outputs that read a segment's tokens.
  [[nodiscard]] TERCET_HOST_DEVICE int reach(const Segment& segment) const {
    return std::min(segment.end + width - 1, segment.whole.end);
  }
};

struct ForwardParams : Inputs {
  Rows out;
  Rows final;  // optional
};

struct BackwardParams : Inputs {
  Rows d_out;
  Rows d_final;  // optional

  Rows d_x;
  Rows d_weight;
  float* d_bias;   // null where bias is
  Rows d_initial;  // likewise

  // Each run sums the parameters' gradients into [width + 1, channels], the bias's last.
  [[nodiscard]] TERCET_HOST_DEVICE int sums_per_run() const { return (width + 1) * channels; }

  TERCET_HOST_DEVICE void write_sum(int index, float total) const {
    const int tap = index / channels, channel = index % channels;
    if (tap < width) {
      d_weight.at<float>({0, channel})[tap] = total;
    } else if (d_bias) {
      d_bias[channel] = total;
    }
  }
};

void forward_cpu(const ForwardParams& p, Launch& launch);
void forward_gpu(const ForwardParams& p, Launch& launch);

void backward_cpu(const BackwardParams& p, Launch& launch);
void backward_gpu(const BackwardParams& p, Launch& launch);

}  // namespace tercet::causal_conv
