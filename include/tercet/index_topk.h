#pragma once

#include "tercet/key_ranges.h"

namespace tercet {

// The lightning indexer scores key j as I[j] = sum_g weights[g] * max(q[g] . k[j], 0).
struct IndexerInputs {
  TensorView q;        // bf16, fp16 or fp32 [T, G, D]
  TensorView k;        // as q, [N, D]
  TensorView weights;  // fp32 [T, G]
  KeyRanges ranges;
};

// Each query's K best visible keys, exactly. Ties go to the lower index and NaN ranks highest.
struct IndexTopk {
  IndexerInputs inputs;  // q and k may also be e4m3, with q's scales folded into the weights

  // fp32, k's shape without D: a factor on each key's score. Given exactly when k is e4m3.
  TensorView k_scales;

  // Optional, int32 [P]. k is then [blocks, S, D] for the whole batch, and key j of P * S is row
  // j % S of block block_table[j / S]. Only blocks that hold a visible key need exist.
  TensorView block_table;

  bool by_score = false;  // list the best first, rather than by rising index

  TensorView indices;  // output, int32 [T, K]; ends in -1 where fewer keys are visible
  TensorView scores;   // optional output, fp32 [T, K]; -inf beside -1
};

TERCET_API Plan plan(const IndexTopk& op, const Options& options = {});
TERCET_API void run(const IndexTopk& op, Workspace workspace, const Options& options = {});

}  // namespace tercet
