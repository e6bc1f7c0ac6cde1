#pragma once

#include "core/launch.h"
#include "core/selection.h"

namespace tercet::dense_loss {

// Heads that multiply each query by its whole range of keys: the teacher's, or the indexer's.
struct Heads {
  DType dtype;
  Tokens queries;
  Selection selection;  // never listed
  int count;
  int per_key_head;
  Widths widths;
  SplitRows q;
  SplitRows k;
  float scale;
  Rows constants;  // fp32, one for each query and head: the teacher's lse, or the weights
};

// What a head adds to a sum over heads, given its product x and its constant c.
enum class Term : uint8_t {
  kProbability,  // exp(scale x - c) / heads
  kScore,        // c max(x, 0)
};

struct StatisticsParams {
  Heads heads;
  Rows max;
  Rows sum;
};

// All the rows are fp32.
struct LossParams {
  Heads indexer;
  Heads teacher;
  Rows index_lse;  // optional
  bool normalize;
  Rows d_losses;  // optional
  Rows losses;
  bool differentiate;
  Rows d_q;
  Rows d_k;
  Rows d_weights;
};

void attention_statistics_cpu(const StatisticsParams& p, Launch& launch);
void attention_statistics_cuda(const StatisticsParams& p, Launch& launch);
void attention_statistics_sm90(const StatisticsParams& p, Launch& launch);

void index_statistics_cpu(const StatisticsParams& p, Launch& launch);
void index_statistics_cuda(const StatisticsParams& p, Launch& launch);
void index_statistics_sm90(const StatisticsParams& p, Launch& launch);

void loss_cpu(const LossParams& p, Launch& launch);
void loss_cuda(const LossParams& p, Launch& launch);
void loss_sm90(const LossParams& p, Launch& launch);

}  // namespace tercet::dense_loss
