#pragma once

#include "tercet/index_topk.h"

namespace tercet {

// loss = sum_j p[j] (log(p[j] / Z) - log y[j]) over a query's live slots, where y is the softmax
// of the indexer's scores I and Z = sum_j p[j].
struct IndexerLoss {
  IndexerInputs inputs;
  TensorView indices;      // int32 [T, K]
  TensorView target;       // p, fp32 [T, K]; ignored in dead slots
  bool normalize = false;  // divide p by Z first

  TensorView losses;    // output, fp32 [T]
  TensorView d_scores;  // output, fp32 [T, K]: dloss/dI = Z y - p, and 0 in dead slots
  TensorView softmax;   // optional output, fp32 [T, K]: y, and 0 in dead slots
};

struct IndexerLossBackward {
  IndexerInputs inputs;
  TensorView indices;
  TensorView d_scores;  // from IndexerLoss
  TensorView d_losses;  // fp32 [T]

  TensorView d_q, d_k, d_weights;  // outputs, as their inputs
};

TERCET_API Plan plan(const IndexerLoss& op, const Options& options = {});
TERCET_API void run(const IndexerLoss& op, Workspace workspace, const Options& options = {});

TERCET_API Plan plan(const IndexerLossBackward& op, const Options& options = {});
TERCET_API void run(const IndexerLossBackward& op, Workspace workspace,
                    const Options& options = {});

}  // namespace tercet
