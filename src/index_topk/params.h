#pragma once

#include <cstring>

#include "core/indexer.h"
#include "core/launch.h"

namespace tercet::index_topk {

struct Params : IndexerParams {
  int topk;
  bool by_score;
  Rows indices;  // int32
  Rows scores;   // fp32, optional
};

// An integer that orders scores as top-k does: the two zeros tie, and every NaN is highest.
TERCET_HOST_DEVICE uint32_t rank_of(float score) {
  constexpr uint32_t kSign = 0x80000000U, kInfinity = 0x7f800000U;
  uint32_t bits = 0;
  std::memcpy(&bits, &score, sizeof bits);
  const uint32_t magnitude = bits & ~kSign;
  if (magnitude > kInfinity) return ~0U;
  return bits & kSign ? kSign - magnitude : kSign + magnitude;
}

void run_cpu(const Params& p, Launch& launch);
void run_cuda(const Params& p, Launch& launch);
void run_sm90(const Params& p, Launch& launch);

}  // namespace tercet::index_topk
