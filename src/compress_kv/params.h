#pragma once

#include "compress_kv/groups.h"
#include "core/launch.h"

namespace tercet::compress_kv {

inline constexpr int kMaxRatio = 1024;

struct Inputs {
  DType dtype;
  Groups groups;
  int width;  // of a key
  bool overlap;
  Rows x, logits;
  Rows bias;  // may be absent

  // The rows that a key pools, and the first of them that lies in its own group.
  [[nodiscard]] TERCET_HOST_DEVICE int span() const { return own_row() + groups.ratio; }
  [[nodiscard]] TERCET_HOST_DEVICE int own_row() const { return overlap ? groups.ratio : 0; }

  // Likewise for the inputs' channels.
  [[nodiscard]] TERCET_HOST_DEVICE int channels() const { return own_channel() + width; }
  [[nodiscard]] TERCET_HOST_DEVICE int own_channel() const { return overlap ? width : 0; }

  // How many of a token's first channels no key pools.
  [[nodiscard]] TERCET_HOST_DEVICE int unread_channels(Token token) const {
    const Place place = groups.place_of(token);
    if (place == Place::kOutside) return channels();
    return place == Place::kInLastGroup ? own_channel() : 0;
  }
};

struct ForwardParams : Inputs {
  Rows out;
  Rows starts;
};

// With the softmax s: d_x = s d_out, d_logits = d_x (x - out), and d_bias sums that over the keys.
// Each element of x belongs to at most one key.
struct BackwardParams : Inputs {
  Rows d_out;
  Rows d_x, d_logits;
  Rows d_bias;

  TERCET_HOST_DEVICE void write_sum(int element, float total) const {
    d_bias.at<float>({0, element / channels()})[element % channels()] = total;
  }
};

void forward_cpu(const ForwardParams& p, Launch& launch);
void forward_gpu(const ForwardParams& p, Launch& launch);

void backward_cpu(const BackwardParams& p, Launch& launch);
void backward_gpu(const BackwardParams& p, Launch& launch);

}  // namespace tercet::compress_kv
