#include "attention_target/params.h"
#include "core/operators.h"
#include "tercet/attention_target.h"

namespace tercet {

Call prepare(const AttentionTarget& op, const Options& options) {
  using namespace attention_target;
  Checker check("attention_target", op.q, options);
  const int length = check.queries().length;
  const int heads = check.extent("q", op.q, 2);
  const int width = check.extent("q", op.q, 1);
  const int slots = check.extent("indices", op.keys.indices, 1);
  // There are no values here, so joined rows may split wherever the sm90 kernel likes.
  const bool splits = width == 576 && !op.q_rope.present();
  const Checker::SplitLayout layout = check.split_layout(op.q, op.q_rope, splits ? 512 : width);
  const Params p{
      .dtype = check.dtype(),
      .queries = check.queries(),
      .heads = heads,
      .widths = layout.widths,
      .q = check.split_rows("q", op.q, "q_rope", op.q_rope, layout, {length, heads}),
      .keys = check.key_set("", op.keys, layout),
      .lse = check.rows("lse", op.lse, DType::kFloat32, {length, heads}),
      .scale = check.finite("scale", op.scale),
      .target = check.rows("target", op.target, DType::kFloat32, {length, slots}),
  };
  return {std::move(check),
          p,
          {TERCET_GPU(run_sm90), TERCET_GPU(run_cuda), run_cpu},
          sm90_attention_obstacle(p.dtype, p.widths,
                                  {p.q.latent, p.q.rope, p.keys.rows.latent, p.keys.rows.rope})};
}

}  // namespace tercet
