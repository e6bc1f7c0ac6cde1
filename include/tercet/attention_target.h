#pragma once

#include "tercet/sparse_attention.h"

namespace tercet {

// The indexer's training target: p[j] = (1 / H) sum_h exp(scale q[h] . k[j] - lse[h]).
struct AttentionTarget {
  TensorView q;       // as in AttentionInputs
  TensorView q_rope;  // optional
  KeySet keys;        // with indices
  TensorView lse;     // fp32 [T, H]
  double scale = 1;

  TensorView target;  // output, fp32 [T, K]; 0 in dead slots
};

TERCET_API Plan plan(const AttentionTarget& op, const Options& options = {});
TERCET_API void run(const AttentionTarget& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
