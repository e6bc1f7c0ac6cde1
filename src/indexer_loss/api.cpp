#include "core/operators.h"
#include "indexer_loss/params.h"
#include "tercet/indexer_loss.h"

namespace tercet {

using namespace indexer_loss;

Call prepare(const IndexerLoss& op, const Options& options) {
  Checker check("indexer_loss", op.inputs.q, options);
  const int length = check.queries().length;
  const int slots = check.extent("indices", op.indices, 1);
  const ForwardParams p{
      check_indexer(check, op.inputs, op.indices),
      check.rows("target", op.target, DType::kFloat32, {length, slots}),
      op.normalize,
      check.rows("losses", op.losses, DType::kFloat32, {length}),
      check.rows("d_scores", op.d_scores, DType::kFloat32, {length, slots}),
      check.optional_rows("softmax", op.softmax, DType::kFloat32, {length, slots})};
  return {std::move(check),
          p,
          {TERCET_GPU(forward_sm90), TERCET_GPU(forward_cuda), forward_cpu},
          sm90_indexer_obstacle(p.dtype, p.width, {p.q, p.k})};
}

Call prepare(const IndexerLossBackward& op, const Options& options) {
  Checker check("indexer_loss_backward", op.inputs.q, options);
  const int length = check.queries().length;
  const int slots = check.extent("indices", op.indices, 1);
  BackwardParams p{check_indexer(check, op.inputs, op.indices)};
  p.d_scores = check.rows("d_scores", op.d_scores, DType::kFloat32, {length, slots});
  p.d_losses = check.rows("d_losses", op.d_losses, DType::kFloat32, {length});
  p.d_q = check.rows("d_q", op.d_q, p.dtype, {length, p.heads, p.width});
  p.d_k = check.rows("d_k", op.d_k, p.dtype, {p.selection.keys, p.width});
  p.d_weights = check.rows("d_weights", op.d_weights, DType::kFloat32, {length, p.heads});
  return {std::move(check),
          p,
          {TERCET_GPU(backward_sm90), TERCET_GPU(backward_cuda), backward_cpu},
          sm90_indexer_obstacle(p.dtype, p.width, {p.q, p.k, p.d_q})};
}

}  // namespace tercet
