#include "core/indexer.h"

#include "core/checker.h"
#include "tercet/index_topk.h"

namespace tercet {

IndexerParams check_indexer(Checker& check, const IndexerInputs& inputs,
                            const TensorView& indices) {
  const int keys = check.extent("k", inputs.k, 2);
  IndexerParams p = check_indexer_queries(check, inputs, indices, keys);
  p.k = check.rows("k", inputs.k, p.dtype, {keys, p.width});
  return p;
}

IndexerParams check_indexer_queries(Checker& check, const IndexerInputs& inputs,
                                    const TensorView& indices, int keys) {
  const int length = check.queries().length;
  const int heads = check.extent("q", inputs.q, 2);
  const int width = check.extent("q", inputs.q, 1);
  return {
      .dtype = check.dtype(),
      .queries = check.queries(),
      .heads = heads,
      .width = width,
      .q = check.rows("q", inputs.q, check.dtype(), {length, heads, width}),
      .weights = check.rows("weights", inputs.weights, DType::kFloat32, {length, heads}),
      .selection = check.selection("", inputs.ranges, indices, keys),
  };
}

}  // namespace tercet
