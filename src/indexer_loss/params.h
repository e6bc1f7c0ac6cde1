#pragma once

#include "core/indexer.h"
#include "core/launch.h"

namespace tercet::indexer_loss {

// The selection is always listed. Every tensor but q, k and their gradients is fp32.
struct ForwardParams : IndexerParams {
  Rows target;
  bool normalize;
  Rows losses;
  Rows d_scores;
  Rows softmax;  // optional
};

struct BackwardParams : IndexerParams {
  Rows d_scores;
  Rows d_losses;
  Rows d_q;
  Rows d_k;
  Rows d_weights;
};

void forward_cpu(const ForwardParams& p, Launch& launch);
void forward_cuda(const ForwardParams& p, Launch& launch);
void forward_sm90(const ForwardParams& p, Launch& launch);

void backward_cpu(const BackwardParams& p, Launch& launch);
void backward_cuda(const BackwardParams& p, Launch& launch);
void backward_sm90(const BackwardParams& p, Launch& launch);

}  // namespace tercet::indexer_loss
