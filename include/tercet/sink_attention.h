// Parameter sinks: M learned keys and values that join the softmax of an attention.
//
//   forward    SparseAttention into the leading channels of `out`, then MergeSinks
//   backward   AttentionDelta; SparseAttentionBackward with the merged lse and that delta;
//              then MergeSinksBackward
#pragma once

#include "tercet/runtime.h"
#include "tercet/tensor.h"

namespace tercet {

struct SinkInputs {
  TensorView q;            // bf16, fp16 or fp32 [T, H, D]
  TensorView q_rope;       // optional, as q, [T, H, R]
  TensorView sink_keys;    // as q, [M, S, D + R]; head h reads sink head h / (H / S)
  TensorView sink_values;  // as q, [M, S, V]
  TensorView live;         // optional, int32 [T]; a query with 0 sees no sink, whatever it holds
  // int32 [2], dropout's Philox key; needed if keep_prob < 1. A shard of a larger call gets that
  // call's mask by appending its first query, the queries of a whole batch row, and its first head.
  TensorView seed;
  double scale = 1;
  double keep_prob = 1;  // above 0
};

// With z[m] = scale q . sink_keys[m], this replaces lse by L = log(exp(lse) + sum_m exp(z[m])), and
// out by exp(lse - L) out + sum_m exp(z[m] - L) keep[m] / keep_prob sink_values[m].
struct MergeSinks {
  SinkInputs inputs;

  TensorView out;       // updated, as q, [T, H, V]
  TensorView lse;       // updated, fp32 [T, H]
  TensorView residual;  // optional and updated, as out: what rounding took from it

  // The last channels of out and residual, which the attention left unwritten. They count as zero.
  int64_t further_channels = 0;
};

// delta = d_out . (out + residual)
struct AttentionDelta {
  TensorView out;       // bf16, fp16 or fp32 [T, H, V]
  TensorView residual;  // optional, as out
  TensorView d_out;     // as out

  TensorView delta;  // output, fp32 [T, H]
};

// The sums run in a fixed order, so the results always have the same bits.
struct MergeSinksBackward {
  SinkInputs inputs;
  TensorView lse;    // as merged
  TensorView delta;  // of the merged output
  TensorView d_out;

  TensorView d_q, d_q_rope;               // the sinks' share is added to them
  TensorView d_sink_keys, d_sink_values;  // outputs
};

TERCET_API Plan plan(const MergeSinks& op, const Options& options = {});
TERCET_API void run(const MergeSinks& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const AttentionDelta& op, const Options& options = {});
TERCET_API void run(const AttentionDelta& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const MergeSinksBackward& op, const Options& options = {});
TERCET_API void run(const MergeSinksBackward& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
