#include "bindings/dsa.h"
#include "tercet/quantize.h"

using namespace tercet;
using namespace tercet::binding;

TERCET_OPERATOR(key_ranges, BuildKeyRanges{in.tensor(), in.tensor(), in.integer(), in.tensor(),
                                           in.tensor(), in.tensor(), in.flag(), in.integer(),
                                           in.integer(), in.integer(), ranges(in)})

TERCET_OPERATOR(quantize_fp8, QuantizeFp8{in.tensor(), in.flag(), in.tensor(), in.tensor()})

TERCET_OPERATOR(index_topk, IndexTopk{indexer(in), in.tensor(), in.tensor(), in.flag(), in.tensor(),
                                      in.tensor()})

TERCET_OPERATOR(indexer_loss, IndexerLoss{indexer(in), in.tensor(), in.tensor(), in.flag(),
                                          in.tensor(), in.tensor(), in.optional_tensor()})

TERCET_OPERATOR(indexer_loss_backward,
                IndexerLossBackward{indexer(in), in.tensor(), in.tensor(), in.tensor(), in.tensor(),
                                    in.tensor(), in.tensor()})
