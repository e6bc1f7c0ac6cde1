// What the checks, the CPU backend and the portable kernels share beyond the parameters.
#pragma once

#include <algorithm>

#include <array>
#include <span>

#include "kda/params.h"

namespace tercet::kda {

inline constexpr int kMaxKeyWidth = 256;
inline constexpr float kNormEpsilon = 1e-6F;

// The inputs whose recurrence takes the identity to the transition matrix.
inline Inputs without_values(Inputs p) {
  p.v = {};
  p.value_width = p.key_width;
  return p;
}

// The size of what a forward pass may keep for its backward pass.
inline int64_t saved_bytes(const Inputs& p) {
  const int64_t size =
      int64_t{p.documents.tokens.count()} * p.heads * p.value_width * size_bytes(p.dtype);
  return 3 * size + std::min(size, int64_t{32} << 20);
}

// A result with a row for each token, which is zero where no document has the token.
struct TokenResult {
  Rows rows;  // optional
  DType dtype;
  int heads, width;
};

inline std::array<TokenResult, 2> token_results(const ForwardParams& p) {
  return {{{p.out, p.dtype, p.heads, p.value_width}, {p.response, p.dtype, p.heads, p.key_width}}};
}

inline std::array<TokenResult, 5> token_results(const BackwardParams& p) {
  return {{{p.dq, p.dtype, p.key_heads, p.key_width},
           {p.dk, p.dtype, p.key_heads, p.key_width},
           {p.dv, p.dtype, p.heads, p.value_width},
           {p.dg, p.gate_dtype, p.heads, p.key_width},
           {p.d_beta, p.beta_dtype, 1, p.heads}}};
}

void clear_padding_cpu(const Documents& documents, std::span<const TokenResult> results);
void clear_padding_gpu(const Documents& documents, std::span<const TokenResult> results,
                       const Launch& launch);

// The forward pass for documents of one token, whose two states are given and may be the same.
void step_gpu(const ForwardParams& p, Launch& launch);

}  // namespace tercet::kda
