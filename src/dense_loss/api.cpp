#include "core/indexer.h"
#include "core/operators.h"
#include "dense_loss/params.h"
#include "tercet/dense_loss.h"

namespace tercet {
namespace {

using namespace dense_loss;

constexpr DType kFloat32 = DType::kFloat32;

Heads indexer_heads(Checker& check, const IndexerInputs& inputs) {
  const IndexerParams p = check_indexer(check, inputs, {});
  return {p.dtype,      p.queries, p.selection, p.heads, p.heads,
          {p.width, 0}, {p.q},     {p.k},       1,       p.weights};
}

Heads attention_heads(const Checker& check, const std::string& prefix, const DenseLogits& logits,
                      const Selection& selection) {
  const std::string q = prefix + "q", k = prefix + (prefix.empty() ? "k" : "kv");
  check.limit_heads(q, logits.q);
  const int heads = check.extent(q, logits.q, 2, 1), key_heads = check.extent(k, logits.k, 2, 1);
  if (heads % key_heads != 0) {
    check.fail(k, "have a number of heads that divides " + std::to_string(heads),
               std::to_string(key_heads));
  }
  const Checker::SplitLayout layout =
      check.split_layout(logits.q, logits.q_rope, check.extent(q, logits.q, 1, 1));
  return {
      .dtype = check.dtype(),
      .queries = check.queries(),
      .selection = selection,
      .count = heads,
      .per_key_head = heads / key_heads,
      .widths = layout.widths,
      .q = check.split_rows(q, logits.q, prefix + "q_rope", logits.q_rope, layout,
                            {check.queries().length, heads}),
      .k = check.split_rows(k, logits.k, prefix + "k_rope", logits.k_rope, layout,
                            {selection.keys, key_heads}),
      .scale = check.finite("scale", logits.scale),
  };
}

std::string sm90_obstacle(const Heads& heads) {
  return sm90_operand_obstacle(heads.dtype,
                               {heads.q.latent, heads.q.rope, heads.k.latent, heads.k.rope});
}

}  // namespace

Call prepare(const AttentionStatistics& op, const Options& options) {
  Checker check("attention_statistics", op.logits.q, options);
  const Selection selection = check.selection("", op.ranges, {}, check.extent("k", op.logits.k, 3));
  const Heads heads = attention_heads(check, "", op.logits, selection);
  const int length = heads.queries.length;
  const StatisticsParams p{heads, check.rows("max", op.max, kFloat32, {length, heads.count}),
                           check.rows("sum", op.sum, kFloat32, {length, heads.count})};
  return {std::move(check),
          p,
          {TERCET_GPU(attention_statistics_sm90), TERCET_GPU(attention_statistics_cuda),
           attention_statistics_cpu},
          sm90_obstacle(heads)};
}

Call prepare(const IndexStatistics& op, const Options& options) {
  Checker check("index_statistics", op.inputs.q, options);
  const int length = check.queries().length;
  const StatisticsParams p{indexer_heads(check, op.inputs),
                           check.rows("max", op.max, kFloat32, {length}),
                           check.rows("sum", op.sum, kFloat32, {length})};
  return {
      std::move(check),
      p,
      {TERCET_GPU(index_statistics_sm90), TERCET_GPU(index_statistics_cuda), index_statistics_cpu},
      sm90_obstacle(p.heads)};
}

Call prepare(const DenseLoss& op, const Options& options) {
  Checker check("indexer_loss", op.inputs.q, options);
  const int length = check.queries().length;
  const Heads indexer = indexer_heads(check, op.inputs);
  const int width = indexer.widths.latent;
  LossParams p{indexer, attention_heads(check, "teacher.", op.teacher, indexer.selection)};
  p.teacher.constants = check.rows("teacher.lse", op.lse, kFloat32, {length, p.teacher.count});
  p.index_lse = check.optional_rows("index_lse", op.index_lse, kFloat32, {length});
  p.normalize = op.normalize;
  p.d_losses = check.optional_rows("d_losses", op.d_losses, kFloat32, {length});
  p.losses = check.rows("losses", op.losses, kFloat32, {length});
  p.differentiate = op.d_q.present() || op.d_k.present() || op.d_weights.present();
  if (p.differentiate) {
    p.d_q = check.rows("d_q", op.d_q, kFloat32, {length, indexer.count, width});
    p.d_k = check.rows("d_k", op.d_k, kFloat32, {indexer.selection.keys, width});
    p.d_weights = check.rows("d_weights", op.d_weights, kFloat32, {length, indexer.count});
  }
  const std::string obstacle = sm90_indexer_obstacle(
      indexer.dtype, width, {indexer.q.latent, indexer.k.latent, p.d_q, p.d_k});
  return {std::move(check),
          p,
          {TERCET_GPU(loss_sm90), TERCET_GPU(loss_cuda), loss_cpu},
          obstacle.empty() ? sm90_obstacle(p.teacher) : obstacle};
}

}  // namespace tercet
