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

}  // namespace tercet
