#pragma once

#include "core/fp8.h"
#include "core/indexer.h"
#include "core/launch.h"

namespace tercet::index_topk {

// Where keys lie. Paged keys are in blocks, which stand in the place of batch rows.
struct Pages {
  Rows table;    // int32
  int size = 0;  // of a block; 0 if the keys are not paged
  int blocks = 0;

  // A key's place in k and in k_scales. Its batch is -1 if the table names no block for it.
  [[nodiscard]] TERCET_HOST_DEVICE Token place_of(Token key) const {
    if (size == 0) return key;
    const int block = *table.at<const int32_t>({key.batch, key.row / size});
    return {0 <= block && block < blocks ? block : -1, key.row % size};
  }
};

struct Params : IndexerParams {
  Rows k_scales;  // fp32, with FP8 keys
  Pages pages;
  int topk;
  bool by_score;
  Rows indices;  // int32
  Rows scores;   // fp32, optional
};

// An integer that orders scores as top-k does: the two zeros tie, and every NaN is highest.
TERCET_HOST_DEVICE uint32_t rank_of(float score) {
  constexpr uint32_t kSign = 0x80000000U, kInfinity = 0x7f800000U;
  const uint32_t bits = bits_of(score), magnitude = bits & ~kSign;
  if (magnitude > kInfinity) return ~0U;
  return bits & kSign ? kSign - magnitude : kSign + magnitude;
}

void run_cpu(const Params& p, Launch& launch);
void run_cuda(const Params& p, Launch& launch);
void run_sm90(const Params& p, Launch& launch);

}  // namespace tercet::index_topk
