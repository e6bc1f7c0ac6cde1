// The indexer's dense warm-up. Every query takes its whole range of keys, and no query-by-key
// matrix is kept beyond a slab of bounded size.
#pragma once

#include "tercet/index_topk.h"

namespace tercet {

// s[h, j] = scale (q[h] . k[j, h2] + q_rope[h] . k_rope[j, h2]), where h2 = h / (H / H2).
struct DenseLogits {
  TensorView q;       // bf16, fp16 or fp32 [T, H, D]
  TensorView q_rope;  // optional, [T, H, R]
  TensorView k;       // [N, H2, D], where H2 divides H
  TensorView k_rope;  // [N, H2, R], with q_rope
  double scale = 1;
};

// Each head's largest visible logit, and its sum of exp(s - max). Both are 0 without keys.
struct AttentionStatistics {
  DenseLogits logits;
  KeyRanges ranges;

  TensorView max, sum;  // outputs, fp32 [T, H]
};

// The same for the indexer's scores.
struct IndexStatistics {
  IndexerInputs inputs;

  TensorView max, sum;  // outputs, fp32 [T]
};

// IndexerLoss over all visible keys, with p[j] = (1 / H) sum_h exp(s[h, j] - lse[h]). Since p is
// not kept, the same call gives the gradients of sum_t d_losses[t] losses[t].
struct DenseLoss {
  IndexerInputs inputs;
  DenseLogits teacher;     // of the indexer's type
  TensorView lse;          // fp32 [T, H]
  TensorView index_lse;    // optional, fp32 [T]: log y = I - index_lse
  bool normalize = false;  // divide p by its sum first
  TensorView d_losses;     // optional, fp32 [T]; by default 1

  TensorView losses;               // output, fp32 [T]
  TensorView d_q, d_k, d_weights;  // optional outputs, all or none: fp32, shaped as their inputs
};

TERCET_API Plan plan(const AttentionStatistics& op, const Options& options = {});
TERCET_API void run(const AttentionStatistics& op, Workspace workspace,
                    const Options& options = {});

TERCET_API Plan plan(const IndexStatistics& op, const Options& options = {});
TERCET_API void run(const IndexStatistics& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const DenseLoss& op, const Options& options = {});
TERCET_API void run(const DenseLoss& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
