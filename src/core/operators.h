// The list of operators. Each checks its arguments in prepare(), from which operators.cpp derives
// its public plan() and run(). The Python binding needs both, and checks only once.
#pragma once

#include "core/dispatch.h"

// clang-format off
#define TERCET_FOR_EACH_OPERATOR(X) \
  X(IndexTopk) X(BuildKeyRanges) X(QuantizeFp8) \
  X(AttentionTarget) X(SparseAttention) X(SparseAttentionBackward) \
  X(MergeSinks) X(AttentionDelta) X(MergeSinksBackward) \
  X(IndexerLoss) X(IndexerLossBackward) \
  X(AttentionStatistics) X(IndexStatistics) X(DenseLoss) \
  X(CompressKv) X(CompressKvBackward) X(NormRope) X(NormRopeBackward) \
  X(Kda) X(KdaBackward) X(KdaSummary) X(KdaStep) \
  X(CausalConv) X(CausalConvBackward) X(GatedRmsNorm) X(GatedRmsNormBackward) \
  X(MhcPost) X(MhcPostBackward) X(MhcPre) X(MhcPreBackward)
// clang-format on

namespace tercet {

#define TERCET_DECLARE(Op) \
  struct Op;               \
  Call prepare(const Op& op, const Options& options);
TERCET_FOR_EACH_OPERATOR(TERCET_DECLARE)
#undef TERCET_DECLARE

}  // namespace tercet
