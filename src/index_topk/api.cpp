#include "core/dispatch.h"
#include "index_topk/params.h"
#include "tercet/index_topk.h"

namespace tercet {
namespace {

Call prepare(const IndexTopk& op, const Options& options) {
  using namespace index_topk;
  Checker check("index_topk", op.inputs.q, options);
  const int length = check.queries().length;
  const int topk = check.extent("indices", op.indices, 1);
  const Params p{check_indexer(check, op.inputs, {}), topk, op.by_score,
                 check.rows("indices", op.indices, DType::kInt32, {length, topk}),
                 check.optional_rows("scores", op.scores, DType::kFloat32, {length, topk})};
  return {std::move(check),
          p,
          {TERCET_GPU(run_sm90), TERCET_GPU(run_cuda), run_cpu},
          sm90_indexer_obstacle(p.dtype, p.width, {p.q, p.k})};
}

}  // namespace

Plan plan(const IndexTopk& op, const Options& options) { return prepare(op, options).plan(); }

void run(const IndexTopk& op, Workspace workspace, const Options& options) {
  prepare(op, options).run(workspace);
}

}  // namespace tercet
