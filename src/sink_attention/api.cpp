#include <cmath>

#include "core/operators.h"
#include "sink_attention/params.h"
#include "tercet/sink_attention.h"

namespace tercet {
namespace {

using namespace sink_attention;

// Keeps the kernels' counts of a head's scratch, and of the sinks' channels, far from overflow.
constexpr int kMaxSinks = 1 << 16;
constexpr int kMaxValueDim = 1 << 17;

constexpr int kSeedWords = 2;
constexpr int kShardSeedWords = kSeedWords + sizeof(Origin) / sizeof(uint32_t);

Dropout check_dropout(const Checker& check, const SinkInputs& in) {
  if (!(in.keep_prob > 0 && in.keep_prob <= 1)) {
    check.fail("keep_prob", "be above 0 and at most 1", std::to_string(in.keep_prob));
  }
  if (in.keep_prob == 1) return {};
  const bool is_shard = in.seed.rank == 1 && check.extent("seed", in.seed, 1) == kShardSeedWords;
  check.tensor("seed", in.seed, DType::kInt32, {is_shard ? kShardSeedWords : kSeedWords});
  const double kept_words = std::ceil(std::ldexp(in.keep_prob, 32));
  return {static_cast<const uint32_t*>(in.seed.data), is_shard,
          static_cast<uint32_t>(kept_words - 1), check.finite("1 / keep_prob", 1 / in.keep_prob)};
}

Checker::SplitLayout layout_of(const Checker& check, const SinkInputs& in) {
  return check.split_layout(in.q, in.q_rope, check.extent("q", in.q, 1));
}

Inputs check_inputs(const Checker& check, const SinkInputs& in) {
  const Checker::SplitLayout layout = layout_of(check, in);
  const int length = check.queries().length, heads = check.extent("q", in.q, 2);
  const int sinks = check.in_range("the number of sinks",
                                   check.extent("sink_keys", in.sink_keys, 3), 0, kMaxSinks);
  const int sink_heads = check.extent("sink_keys", in.sink_keys, 2, 1);
  if (heads % sink_heads != 0) {
    check.fail("the heads of sink_keys", "divide the " + std::to_string(heads) + " of q",
               std::to_string(sink_heads));
  }
  const int value_dim = check.in_range(
      "the width of sink_values", check.extent("sink_values", in.sink_values, 1), 1, kMaxValueDim);
  const DType dtype = check.dtype();
  return {
      .dtype = dtype,
      .queries = check.queries(),
      .heads = heads,
      .widths = layout.widths,
      .q = check.split_rows("q", in.q, "q_rope", in.q_rope, layout, {length, heads}),
      .sinks = sinks,
      .sink_heads = sink_heads,
      .value_dim = value_dim,
      .keys =
          check.rows("sink_keys", in.sink_keys, dtype, {sinks, sink_heads, layout.widths.total()}),
      .values = check.rows("sink_values", in.sink_values, dtype, {sinks, sink_heads, value_dim}),
      .live = check.optional_rows("live", in.live, DType::kInt32, {length}),
      .dropout = check_dropout(check, in),
      .scale = check.finite("scale", in.scale),
  };
}

std::string sm90_obstacle(const Inputs& p, const Rows& first, const SplitRows& others) {
  if ((p.widths.latent | p.widths.rope | p.value_dim) % 8 != 0) {
    return "sm90 needs widths that are multiples of 8, got " + std::to_string(p.widths.latent) +
           " + " + std::to_string(p.widths.rope) + "/" + std::to_string(p.value_dim);
  }
  return sm90_operand_obstacle(
      p.dtype, {p.q.latent, p.q.rope, p.keys, p.values, first, others.latent, others.rope});
}

}  // namespace

Call prepare(const MergeSinks& op, const Options& options) {
  Checker check("sink_attention", op.inputs.q, options);
  ForwardParams p{check_inputs(check, op.inputs)};
  const int length = p.queries.length;
  p.out = check.rows("out", op.out, p.dtype, {length, p.heads, p.value_dim});
  p.lse = check.rows("lse", op.lse, DType::kFloat32, {length, p.heads});
  p.residual =
      check.optional_rows("residual", op.residual, p.dtype, {length, p.heads, p.value_dim});
  p.written_dim =
      p.value_dim - check.in_range("further_channels", op.further_channels, 0, p.value_dim - 1);
  return {std::move(check),
          p,
          {TERCET_GPU(forward_sm90), TERCET_GPU(forward_cuda), forward_cpu},
          sm90_obstacle(p, p.out, {p.residual})};
}

Call prepare(const AttentionDelta& op, const Options& options) {
  Checker check("attention_delta", "out", op.out, options, kMaxValueDim);
  DeltaParams p{check.dtype(), check.queries(), check.extent("out", op.out, 2),
                check.extent("out", op.out, 1)};
  const Checker::Shape shape = {p.queries.length, p.heads, p.value_dim};
  p.out = check.rows("out", op.out, p.dtype, shape);
  p.residual = check.optional_rows("residual", op.residual, p.dtype, shape);
  p.d_out = check.rows("d_out", op.d_out, p.dtype, shape);
  p.delta = check.rows("delta", op.delta, DType::kFloat32, {p.queries.length, p.heads});
  return {std::move(check),
          p,
          {TERCET_GPU(delta_cuda), TERCET_GPU(delta_cuda), delta_cpu},
          sm90_operand_obstacle(p.dtype, {p.out, p.residual, p.d_out})};
}

Call prepare(const MergeSinksBackward& op, const Options& options) {
  Checker check("sink_attention_backward", op.inputs.q, options);
  BackwardParams p{check_inputs(check, op.inputs)};
  const int length = p.queries.length;
  p.lse = check.rows("lse", op.lse, DType::kFloat32, {length, p.heads});
  p.delta = check.rows("delta", op.delta, DType::kFloat32, {length, p.heads});
  p.d_out = check.rows("d_out", op.d_out, p.dtype, {length, p.heads, p.value_dim});
  p.d_q = check.split_rows("d_q", op.d_q, "d_q_rope", op.d_q_rope, layout_of(check, op.inputs),
                           {length, p.heads});
  p.d_keys =
      check.rows("d_sink_keys", op.d_sink_keys, p.dtype, {p.sinks, p.sink_heads, p.widths.total()});
  p.d_values =
      check.rows("d_sink_values", op.d_sink_values, p.dtype, {p.sinks, p.sink_heads, p.value_dim});
  return {std::move(check),
          p,
          {TERCET_GPU(backward_sm90), TERCET_GPU(backward_cuda), backward_cpu},
          sm90_obstacle(p, p.d_out, p.d_q)};
}

}  // namespace tercet
