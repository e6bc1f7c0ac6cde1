#pragma once

#include "core/documents.h"
#include "core/launch.h"

namespace tercet::kda {

// How g becomes the log decay, with z = g + bias and a = exp(a_log).
enum class Gate : uint8_t {
  kGiven,     // g itself
  kBounded,   // lower_bound sigmoid(a z)
  kSoftplus,  // -a softplus(z)
};

// One fp32 matrix [K, V] for each document and value head. Strides are in elements.
struct States {
  float* data = nullptr;  // null if absent
  int64_t document_stride = 0;
  int64_t head_stride = 0;
  int64_t key_stride = 0;
  int64_t value_stride = 0;

  TERCET_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] TERCET_HOST_DEVICE float& at(int document, int head, int key, int value) const {
    return data[document * document_stride + head * head_stride + key * key_stride +
                value * value_stride];
  }
};

struct Inputs {
  DType dtype;       // of q, k, v, the output and their gradients
  DType gate_dtype;  // of g and its gradient: dtype or fp32
  DType beta_dtype;  // likewise
  Documents documents;
  int key_heads;
  int heads;  // of values; a multiple of key_heads
  int key_width;
  int value_width;

  Rows q, k, v, g;
  Rows beta;  // a token's vector has one element for each head

  float scale;
  bool normalize;  // q and k
  Gate gate;
  float lower_bound;
  const float* a_log;    // [heads], or null for a = 1
  const float* dt_bias;  // [heads * key_width], or null
  float beta_limit;      // beta = beta_limit sigmoid(raw), or raw itself if this is 0

  [[nodiscard]] TERCET_HOST_DEVICE int key_head(int head) const {
    return head / (heads / key_heads);
  }
};

// Tokens outside the documents get zeros in every result.
struct ForwardParams : Inputs {
  States initial;  // optional
  Rows out;
  States final;  // optional

  // Optional: the output and the final state without values, from the identity.
  Rows response;
  States transition;  // only with a response

  // Optional, never with a response: saved_bytes() on 16 bytes, which only sm90 fills and lays out.
  std::byte* saved = nullptr;
};

// Without `saved`, the backward pass rebuilds the states and needs nothing from the forward pass.
struct BackwardParams : Inputs {
  States initial;  // optional
  Rows d_out;
  States d_final;  // optional

  Rows dq, dk, dv, dg, d_beta;
  float* d_a_log;    // null where a_log is
  float* d_dt_bias;  // likewise
  States d_initial;  // optional

  std::byte* saved = nullptr;  // optional, as the forward pass left it; never written
};

// Each document as a map of the state: S_out = M S_in + S_ext, dS_in = M^T dS_out + G_ext. Each
// result is optional, and an input that none of those asked for needs may be absent.
struct SummaryParams : Inputs {
  Rows d_out;
  States state;       // S_ext, which needs v
  States transition;  // M, [K, K]
  States gradient;    // G_ext, which needs q and d_out
};

void forward_cpu(const ForwardParams& p, Launch& launch);
void forward_cuda(const ForwardParams& p, Launch& launch);
void forward_sm90(const ForwardParams& p, Launch& launch);

void backward_cpu(const BackwardParams& p, Launch& launch);
void backward_cuda(const BackwardParams& p, Launch& launch);
void backward_sm90(const BackwardParams& p, Launch& launch);

void summary_cpu(const SummaryParams& p, Launch& launch);
void summary_cuda(const SummaryParams& p, Launch& launch);
void summary_sm90(const SummaryParams& p, Launch& launch);

}  // namespace tercet::kda
