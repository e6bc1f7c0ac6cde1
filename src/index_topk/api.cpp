#include "core/operators.h"
#include "index_topk/params.h"
#include "tercet/index_topk.h"

namespace tercet {
namespace {

using namespace index_topk;

// The blocks of a pool, as if they were batch rows.
Rows pool_rows(const Checker& check, const char* name, const TensorView& view, DType dtype,
               Checker::Shape shape) {
  check.tensor(name, view, dtype, shape);
  const auto stride = [&](int dim) { return view.shape[dim] > 1 ? view.strides[dim] : 0; };
  return {view.data, stride(0), stride(1)};
}

// Every block that holds a visible key must exist.
void check_table(const Checker& check, const Params& p) {
  const int entries = p.selection.keys / p.pages.size;
  const auto table = check.read(p.pages.table, {p.queries.batch, 1}, entries);
  const bool masked = static_cast<bool>(p.selection.start);
  const auto starts = check.read(p.selection.start, p.queries, masked ? 1 : 0);
  const auto ends = check.read(p.selection.end, p.queries, masked ? 1 : 0);
  for (int index = 0; index < p.queries.count(); ++index) {
    const int start = masked ? starts[index] : 0, end = masked ? ends[index] : p.selection.keys;
    if (start == end) continue;
    const int row = p.queries[index].batch;
    for (int entry = start / p.pages.size; entry <= (end - 1) / p.pages.size; ++entry) {
      const int block = table[int64_t{row} * entries + entry];
      if (block >= 0 && block < p.pages.blocks) continue;
      check.fail("block_table",
                 "be from 0 to " + std::to_string(p.pages.blocks - 1) + " where keys are visible",
                 std::to_string(block) + " at entry " + std::to_string(entry) +
                     (p.queries.batch > 1 ? " of batch row " + std::to_string(row) : ""));
    }
  }
}

Params check_paged_inputs(Checker& check, const IndexTopk& op) {
  const TensorView& k = op.inputs.k;
  const int entries = check.extent("block_table", op.block_table, 1);
  const int blocks = check.extent("k", k, 3), size = check.extent("k", k, 2, 1);
  const int keys =
      check.in_range("the number of paged keys", int64_t{entries} * size, 0, kMaxExtent);
  Params p{check_indexer_queries(check, op.inputs, {}, keys)};
  p.k = pool_rows(check, "k", k, p.dtype, {blocks, size, p.width});
  p.pages = {check.rows("block_table", op.block_table, DType::kInt32, {entries}), size, blocks};
  if (op.k_scales.present()) {
    p.k_scales = pool_rows(check, "k_scales", op.k_scales, DType::kFloat32, {blocks, size});
  }
  check.also_check([p](const Checker& values) { check_table(values, p); });
  return p;
}

Params check_inputs(Checker& check, const IndexTopk& op) {
  if ((check.dtype() == DType::kFloat8E4M3) != op.k_scales.present()) {
    check.fail("k_scales", "be given exactly when q and k are float8_e4m3fn",
               op.k_scales.present() ? "them with another type" : "nothing");
  }
  if (op.block_table.present()) return check_paged_inputs(check, op);
  Params p{check_indexer(check, op.inputs, {})};
  p.k_scales = check.optional_rows("k_scales", op.k_scales, DType::kFloat32, {p.selection.keys});
  return p;
}

}  // namespace

Call prepare(const IndexTopk& op, const Options& options) {
  Checker check("index_topk", op.inputs.q, options, Checker::Fp8::kAccepted);
  const int length = check.queries().length;
  const int topk = check.extent("indices", op.indices, 1);
  Params p = check_inputs(check, op);
  p.topk = topk;
  p.by_score = op.by_score;
  p.indices = check.rows("indices", op.indices, DType::kInt32, {length, topk});
  p.scores = check.optional_rows("scores", op.scores, DType::kFloat32, {length, topk});
  return {std::move(check),
          p,
          {TERCET_GPU(run_sm90), TERCET_GPU(run_cuda), run_cpu},
          sm90_indexer_obstacle(p.dtype, p.width, {p.q, p.k})};
}

}  // namespace tercet
