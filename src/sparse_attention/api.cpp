#include "core/operators.h"
#include "sparse_attention/params.h"
#include "tercet/sparse_attention.h"

namespace tercet {
namespace {

using namespace sparse_attention;

float* check_sinks(const Checker& check, const char* name, const TensorView& sinks, int heads) {
  check.tensor(name, sinks, DType::kFloat32, {heads});
  return static_cast<float*>(sinks.data);
}

Rows optional_statistic(const Checker& check, const char* name, const TensorView& view,
                        const Inputs& p) {
  return check.optional_rows(name, view, DType::kFloat32, {p.queries.length, p.heads});
}

Rows check_probabilities(const Checker& check, const char* name, const TensorView& view,
                         const Selection& selection) {
  if (view.present() && !selection.listed)
    check.fail(name, "belong to a key set with indices", "none");
  return check.optional_rows(name, view, DType::kFloat32,
                             {check.queries().length, selection.slots});
}

// The fields that both directions share.
template <class Op>
ForwardParams check_forward(Checker& check, const Op& op, Checker::SplitLayout layout) {
  const AttentionInputs& in = op.inputs;
  const int length = check.queries().length;
  const int heads = check.extent("q", in.q, 2);
  const int value_dim = layout.widths.latent;
  if (const KeySet& extra = in.extra_keys; !extra.kv.present()) {
    check.unused("the rest of extra_keys",
                 {extra.k_rope, extra.indices, extra.ranges.start, extra.ranges.end}, "without kv");
  }
  const Inputs inputs{
      .dtype = check.dtype(),
      .queries = check.queries(),
      .heads = heads,
      .widths = layout.widths,
      .q = check.split_rows("q", in.q, "q_rope", in.q_rope, layout, {length, heads}),
      .sets = {check.key_set("", in.keys, layout),
               in.extra_keys.kv.present() ? check.key_set("extra_keys.", in.extra_keys, layout)
                                          : KeySetParams{}},
      .sinks = in.sinks.present() ? check_sinks(check, "sinks", in.sinks, heads) : nullptr,
      .scale = check.finite("scale", in.scale),
  };
  return {inputs, check.rows("out", op.out, check.dtype(), {length, heads, value_dim}),
          check.rows("lse", op.lse, DType::kFloat32, {length, heads}),
          check.optional_rows("residual", op.residual, check.dtype(), {length, heads, value_dim})};
}

template <class Op>
Checker::SplitLayout layout_of(const Checker& check, const Op& op) {
  return check.split_layout(op.inputs.q, op.inputs.q_rope, check.extent("out", op.out, 1));
}

std::string sm90_obstacle(const ForwardParams& p, const Rows& d_out = {},
                          const SplitRows& d_q = {}) {
  return sm90_attention_obstacle(
      p.dtype, p.widths,
      {p.q.latent, p.q.rope, p.sets[0].rows.latent, p.sets[0].rows.rope, p.sets[1].rows.latent,
       p.sets[1].rows.rope, p.out, p.residual, d_out, d_q.latent, d_q.rope});
}

}  // namespace

Call prepare(const SparseAttention& op, const Options& options) {
  Checker check("sparse_attention", op.inputs.q, options);
  ForwardParams p = check_forward(check, op, layout_of(check, op));
  p.max_logits = optional_statistic(check, "max", op.max, p);
  return {std::move(check),
          p,
          {TERCET_GPU(forward_sm90), TERCET_GPU(forward_cuda), forward_cpu},
          sm90_obstacle(p)};
}

Call prepare(const SparseAttentionBackward& op, const Options& options) {
  Checker check("sparse_attention_backward", op.inputs.q, options);
  const Checker::SplitLayout layout = layout_of(check, op);
  BackwardParams p{check_forward(check, op, layout)};
  const int length = p.queries.length;
  p.d_out = check.rows("d_out", op.d_out, p.dtype, {length, p.heads, p.widths.latent});
  p.d_q = check.split_rows("d_q", op.d_q, "d_q_rope", op.d_q_rope, layout, {length, p.heads});
  p.d_keys[0] = check.split_rows("d_kv", op.d_kv, "d_k_rope", op.d_k_rope, layout,
                                 {p.sets[0].selection.keys});
  if (op.inputs.extra_keys.kv.present()) {
    p.d_keys[1] = check.split_rows("d_extra_kv", op.d_extra_kv, "d_extra_k_rope", op.d_extra_k_rope,
                                   layout, {p.sets[1].selection.keys});
  } else {
    check.unused("d_extra_kv and d_extra_k_rope", {op.d_extra_kv, op.d_extra_k_rope},
                 "without extra_keys");
  }
  if (check.has_gradient("sinks", op.inputs.sinks, op.d_sinks)) {
    p.d_sinks = check_sinks(check, "d_sinks", op.d_sinks, p.heads);
  }
  p.delta = optional_statistic(check, "delta", op.delta, p);
  p.probabilities[0] =
      check_probabilities(check, "probabilities", op.probabilities, p.sets[0].selection);
  p.probabilities[1] = check_probabilities(check, "extra_probabilities", op.extra_probabilities,
                                           p.sets[1].selection);
  return {std::move(check),
          p,
          {TERCET_GPU(backward_sm90), TERCET_GPU(backward_cuda), backward_cpu},
          sm90_obstacle(p, p.d_out, p.d_q)};
}

}  // namespace tercet
