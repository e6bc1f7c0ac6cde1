// What the checks, the CPU backend and the portable kernels share beyond the parameters.
#pragma once

#include <algorithm>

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

// The forward pass for documents of one token, whose two states are given and may be the same.
void step_gpu(const ForwardParams& p, Launch& launch);

}  // namespace tercet::kda
