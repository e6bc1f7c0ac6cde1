// The lightning indexer's operands, which top-k and the loss share.
#pragma once

#include "core/selection.h"

namespace tercet {

class Checker;
struct IndexerInputs;

struct IndexerParams {
  DType dtype;
  Tokens queries;
  int heads;
  int width;
  Rows q;
  Rows k;
  Rows weights;  // fp32
  Selection selection;
};

IndexerParams check_indexer(Checker& check, const IndexerInputs& inputs, const TensorView& indices);

// The same without k, which lies in some other way and stands for this many keys.
IndexerParams check_indexer_queries(Checker& check, const IndexerInputs& inputs,
                                    const TensorView& indices, int keys);

}  // namespace tercet
