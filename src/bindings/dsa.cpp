#include "bindings/python.h"
#include "tercet/tercet.h"

using namespace tercet;
using namespace tercet::binding;

namespace {

KeyRanges ranges(Reader& in) { return {in.tensor(), in.tensor()}; }
KeySet key_set(Reader& in) { return {in.tensor(), in.tensor(), in.tensor(), ranges(in)}; }
IndexerInputs indexer(Reader& in) { return {in.tensor(), in.tensor(), in.tensor(), ranges(in)}; }

AttentionInputs attention(Reader& in) {
  return {in.tensor(), in.tensor(), key_set(in), key_set(in), in.tensor(), in.real()};
}

}  // namespace

TERCET_OPERATOR(key_ranges, BuildKeyRanges{in.tensor(), in.tensor(), in.integer(), in.flag(),
                                           in.integer(), in.integer(), ranges(in)})

TERCET_OPERATOR(index_topk, IndexTopk{indexer(in), in.flag(), in.tensor(), in.tensor()})

TERCET_OPERATOR(sparse_attention,
                SparseAttention{attention(in), in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(sparse_attention_backward,
                SparseAttentionBackward{attention(in), in.tensor(), in.tensor(), in.tensor(),
                                        in.tensor(), in.tensor(), in.tensor(), in.tensor(),
                                        in.tensor(), in.tensor(), in.tensor(), in.tensor()})

TERCET_OPERATOR(attention_target, AttentionTarget{in.tensor(), in.tensor(), key_set(in),
                                                  in.tensor(), in.real(), in.tensor()})

TERCET_OPERATOR(indexer_loss, IndexerLoss{indexer(in), in.tensor(), in.tensor(), in.flag(),
                                          in.tensor(), in.tensor()})

TERCET_OPERATOR(indexer_loss_backward,
                IndexerLossBackward{indexer(in), in.tensor(), in.tensor(), in.tensor(), in.tensor(),
                                    in.tensor(), in.tensor()})
