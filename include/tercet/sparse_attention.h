#pragma once

#include "tercet/key_ranges.h"

namespace tercet {

// The keys that each query takes from one tensor: its whole range, or the slots of its list that
// fall inside that range. Other slots, such as -1, are dead and skipped without a read.
struct KeySet {
  TensorView kv;       // as q, [N, D]; the leading channels are also the values
  TensorView k_rope;   // as q, [N, R]; given exactly when q_rope is
  TensorView indices;  // optional, int32 [T, K]
  KeyRanges ranges;
};

struct AttentionInputs {
  TensorView q;       // bf16, fp16 or fp32 [T, H, D]
  TensorView q_rope;  // optional, as q, [T, H, R]
  KeySet keys;
  KeySet extra_keys;  // optional; shares the softmax
  TensorView sinks;   // optional, fp32 [H]: logits without a value
  double scale = 1;
};

// lse = log(sum_j exp(s[j]) + exp(sink)) and out = sum_j exp(s[j] - lse) v[j], where
// s[j] = scale q . k[j]. A query without keys has zero output and gradients.
struct SparseAttention {
  AttentionInputs inputs;

  TensorView out;       // output, as q, [T, H, V] with V <= D, and V = D beside q_rope
  TensorView lse;       // output, fp32 [T, H]
  TensorView residual;  // optional output, as out: what rounding took from it
  TensorView max;       // optional output, as lse: max_j s[j], or -inf without keys
};

// Given a `delta`, even of zeros, `out` and `lse` may be those of a softmax that has further terms.
// The results are then the shares of these keys and sinks in its gradients.
struct SparseAttentionBackward {
  AttentionInputs inputs;
  TensorView out;
  TensorView lse;
  TensorView residual;  // optional; keeps gradients accurate when one key holds most of the weight
  TensorView d_out;

  // Optional, as lse: added to d_out . out. It stands for further output channels, or for -d_lse.
  TensorView delta;

  // Outputs, each present exactly when its input is, and of the same shape and type.
  TensorView d_q, d_q_rope;
  TensorView d_kv, d_k_rope;
  TensorView d_extra_kv, d_extra_k_rope;
  TensorView d_sinks;

  // Optional outputs, fp32, shaped like a set's indices: (1 / H) sum_h exp(s[j] - lse), or 0 in a
  // dead slot. Their bits always repeat.
  TensorView probabilities, extra_probabilities;
};

TERCET_API Plan plan(const SparseAttention& op, const Options& options = {});
TERCET_API void run(const SparseAttention& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const SparseAttentionBackward& op, const Options& options = {});
TERCET_API void run(const SparseAttentionBackward& op, Workspace workspace,
                    const Options& options = {});

}  // namespace tercet
