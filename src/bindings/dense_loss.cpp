#include "tercet/dense_loss.h"

#include "bindings/dsa.h"

using namespace tercet;
using namespace tercet::binding;

namespace {

DenseLogits logits(Reader& in) {
  return {in.tensor(), in.tensor(), in.tensor(), in.tensor(), in.real()};
}

}  // namespace

TERCET_OPERATOR(attention_statistics,
                AttentionStatistics{logits(in), ranges(in), in.tensor(), in.tensor()})

TERCET_OPERATOR(index_statistics, IndexStatistics{indexer(in), in.tensor(), in.tensor()})

TERCET_OPERATOR(dense_loss,
                DenseLoss{indexer(in), logits(in), in.tensor(), in.tensor(), in.flag(), in.tensor(),
                          in.tensor(), in.tensor(), in.tensor(), in.tensor()})
