// Recipes for KDA, its convolution and its norm.
#include "recipe.h"

namespace tercet::fuzz {
namespace {

struct Delta : Sequences {
  Delta(Trial& t, const Sequences& sequences)
      : Sequences(sequences),
        key_heads(t.size(1)),
        heads(key_heads * t.between(1, 3)),
        key_width(t.size(1, 256, 2)),
        value_width(t.size(1, kMaxWidth)),
        g{t.flip() ? dtype : kFloat32, shape({length, heads, key_width})},
        beta{t.flip() ? dtype : kFloat32, shape({length, heads})},
        gate(t.one_up_to(KdaGate::kSoftplus)),
        has_a_log(gate != KdaGate::kGiven && t.flip()),
        has_dt_bias(gate != KdaGate::kGiven && t.flip()) {}
  explicit Delta(Trial& t) : Delta(t, Sequences(t)) {}

  [[nodiscard]] Spec keys() const { return typed({length, key_heads, key_width}); }
  [[nodiscard]] Spec values() const { return typed({length, heads, value_width}); }
  [[nodiscard]] Spec a_log() const { return {kFloat32, {heads}}; }
  [[nodiscard]] Spec dt_bias() const { return {kFloat32, {times(heads, key_width)}}; }
  [[nodiscard]] Spec state() const {
    return {kFloat32, {documents, heads, key_width, value_width}, Layout::kAny};
  }
  [[nodiscard]] Spec transition() const {
    return {kFloat32, {documents, heads, key_width, key_width}, Layout::kAny};
  }
  [[nodiscard]] Spec saved() const {
    const int64_t size = times(times(rows, length), times(heads, value_width)) & (INT64_MAX >> 3);
    return {dtype, {3 * size + std::min<int64_t>(size, (32 << 20) / element_bytes(dtype))}};
  }

  KdaInputs inputs(Trial& t, bool has_q = true, bool has_v = true) const {
    return {t.input(keys(), has_q),
            t.input(keys()),
            t.input(values(), has_v),
            t.input(g),
            t.input(beta),
            t.input(a_log(), has_a_log),
            t.input(dt_bias(), has_dt_bias),
            offsets(t),
            t.real({1, 0.1}),
            t.flip(),
            gate,
            t.real({-5, -100}),
            t.real({0, 1, 2})};
  }

  int64_t key_heads, heads, key_width, value_width;
  Spec g, beta;
  KdaGate gate;
  bool has_a_log, has_dt_bias;
};

TERCET_FUZZ(Kda) {
  const Delta d(t);
  const bool responds = t.flip();
  return {d.inputs(t),
          t.input(d.state(), t.flip()),
          t.output(d.values()),
          t.output(d.state(), t.flip()),
          t.output({d.dtype, d.g.shape}, responds),
          t.output(d.transition(), responds && t.flip()),
          t.scratch(d.saved(), !responds && t.flip())};
}

TERCET_FUZZ(KdaBackward) {
  const Delta d(t);
  return {d.inputs(t),
          t.input(d.state(), t.flip()),
          t.input(d.values()),
          t.input(d.state(), t.flip()),
          t.scratch(d.saved(), t.flip()),
          t.output(d.keys()),
          t.output(d.keys()),
          t.output(d.values()),
          t.output(d.g),
          t.output(d.beta),
          t.output(d.a_log(), d.has_a_log),
          t.output(d.dt_bias(), d.has_dt_bias),
          t.output(d.state(), t.flip())};
}

TERCET_FUZZ(KdaSummary) {
  const Delta d(t);
  const bool state = t.flip(), gradient = t.flip();
  return {d.inputs(t, gradient || t.flip(), state || t.flip()),
          t.input(d.values(), gradient || t.flip()), t.output(d.state(), state),
          t.output(d.transition(), t.flip()), t.output(d.state(), gradient)};
}

TERCET_FUZZ(KdaStep) {
  Sequences tokens(t);
  tokens.batched = tokens.cut = false;
  tokens.documents = tokens.length;
  const Delta d(t, tokens);
  const bool in_place = t.flip();
  KdaStep op{d.inputs(t), in_place ? t.updated(d.state()) : t.input(d.state()),
             t.output(d.values())};
  op.next_state = in_place ? op.state : t.output(d.state());
  return op;
}

struct Convolution : Sequences {
  explicit Convolution(Trial& t)
      : Sequences(t),
        channels(t.size(0, 1 << 24)),
        width(t.size(1, 16)),
        x(typed({length, channels})),
        weight{kFloat32, {channels, width}},
        bias{kFloat32, {channels}},
        state{dtype, {documents, width - 1, channels}},
        has_bias(t.flip()),
        has_state(t.flip()) {}

  CausalConvInputs inputs(Trial& t) const {
    return {t.input(x), t.input(weight),           t.input(bias, has_bias),
            offsets(t), t.input(state, has_state), t.flip()};
  }

  int64_t channels, width;
  Spec x, weight, bias, state;
  bool has_bias, has_state;
};

TERCET_FUZZ(CausalConv) {
  const Convolution c(t);
  return {c.inputs(t), t.output(c.x), t.output(c.state, t.flip())};
}

TERCET_FUZZ(CausalConvBackward) {
  const Convolution c(t);
  return {c.inputs(t),
          t.input(c.x),
          t.input(c.state, t.flip()),
          t.output(c.x),
          t.output(c.weight),
          t.output(c.bias, c.has_bias),
          t.output(c.state, c.has_state)};
}

struct Norm : Batch {
  explicit Norm(Trial& t)
      : Batch(t),
        x(typed({length, t.size(0), t.size(1, kMaxWidth)})),
        weight{kFloat32, {x.shape.back()}} {}

  GatedRmsNormInputs inputs(Trial& t) const {
    return {t.input(x), t.input(x), t.input(weight), t.real({1e-5, 0}), t.flip()};
  }

  Spec x, weight;
};

TERCET_FUZZ(GatedRmsNorm) {
  const Norm n(t);
  return {n.inputs(t), t.output(n.x)};
}

TERCET_FUZZ(GatedRmsNormBackward) {
  const Norm n(t);
  return {n.inputs(t), t.input(n.x), t.output(n.x), t.output(n.x), t.output(n.weight)};
}

}  // namespace
}  // namespace tercet::fuzz
