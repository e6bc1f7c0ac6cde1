#pragma once

#include "core/launch.h"

namespace tercet::mhc {

// The stream count of every published model, for which loops are unrolled.
inline constexpr int kUsualStreams = 4;

// In `Rows` here, the tokens are one batch row and the streams are heads.
struct Sizes {
  DType dtype;
  int tokens;
  int streams;
  int width;

  [[nodiscard]] TERCET_HOST_DEVICE int columns() const { return streams * width; }
};

struct Branch {
  Rows h_out;
  float* h_post = nullptr;
  float* h_res = nullptr;

  // The weight from stream i to stream j, of n.
  [[nodiscard]] TERCET_HOST_DEVICE float mix(int64_t token, int n, int i, int j) const {
    return h_res ? h_res[(token * n + i) * n + j] : static_cast<float>(i == j);
  }
};

struct PostParams : Sizes {
  Rows x;
  Branch branch;
  Rows y;
};

struct PostBackwardParams : Sizes {
  Rows x;
  Branch branch;
  Rows d_y, d_x;
  Branch d_branch;
};

struct PreInputs : Sizes {
  Rows x;
  bool merges;  // whether there is a previous branch
  Branch previous;
  Rows u;  // the streams that are projected and collapsed: x, or x with the branch merged in
  const float *pre_mix, *phi, *alpha, *bias;
  bool head;
  int iterations;
  float eps, norm_eps, clamp_min, clamp_max;
  bool megatron;
  float *projection, *inv_rms;

  // The rows of phi, and the parts that they fall into: pre, post and res.
  [[nodiscard]] TERCET_HOST_DEVICE int rows() const {
    return head ? streams : streams * (streams + 2);
  }
  [[nodiscard]] TERCET_HOST_DEVICE int parts() const { return head ? 1 : 3; }
};

struct PreResults {
  Rows streams, h_in;
  float *h_post, *h_res, *h_pre;
};

struct Trace {
  float *logits, *sums, *matrices;
};

struct PreParams : PreInputs {
  PreResults out;
  Trace trace;

  [[nodiscard]] PostParams post() const { return {*this, x, previous, u}; }
  [[nodiscard]] TERCET_HOST_DEVICE const float* collapse_weights() const {
    return pre_mix ? pre_mix : out.h_pre;
  }
};

struct PreBackwardParams : PreInputs {
  PreResults d_out;
  Rows d_x;
  Branch d_previous;
  float *d_pre_mix, *d_phi, *d_alpha, *d_bias;

  // Where the gradient of u goes if the previous branch's backward is a pass of its own.
  [[nodiscard]] Rows take_d_u(Launch& launch) const {
    if (!merges) return d_x;
    return {launch.take<std::byte>(int64_t{tokens} * columns() * size_bytes(dtype)), 0, columns(),
            width};
  }
  [[nodiscard]] PostBackwardParams post(Rows d_u) const {
    return {*this, x, previous, d_u, d_x, d_previous};
  }
};

void post_cpu(const PostParams& p, Launch& launch);
void post_cuda(const PostParams& p, Launch& launch);
void post_sm90(const PostParams& p, Launch& launch);

void post_backward_cpu(const PostBackwardParams& p, Launch& launch);
void post_backward_cuda(const PostBackwardParams& p, Launch& launch);
void post_backward_sm90(const PostBackwardParams& p, Launch& launch);

void pre_cpu(const PreParams& p, Launch& launch);
void pre_cuda(const PreParams& p, Launch& launch);
void pre_sm90(const PreParams& p, Launch& launch);

void pre_backward_cpu(const PreBackwardParams& p, Launch& launch);
void pre_backward_cuda(const PreBackwardParams& p, Launch& launch);
void pre_backward_sm90(const PreBackwardParams& p, Launch& launch);

}  // namespace tercet::mhc
