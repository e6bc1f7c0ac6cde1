// Recipes for masks, the indexer, attention and their losses.
#include "recipe.h"

namespace tercet::fuzz {
namespace {

KeyRanges ranges(Trial& t, const Batch& b, int64_t keys) {
  const std::vector<int64_t> starts = t.values(0, t.flip() ? keys : 0);
  std::vector<int64_t> ends = starts;
  for (int64_t& end : ends) end = t.flip() ? keys : t.between(end, keys);
  const bool masked = t.flip();
  const Shape shape = t.flip() ? b.shape({b.length}) : Shape{b.length};
  return {t.ints(shape, starts, masked), t.ints(shape, ends, masked)};
}

TensorView indices(Trial& t, const Batch& b, int64_t slots, int64_t keys, bool present = true) {
  return t.ints(b.shape({b.length, slots}), t.values(-1, keys - 1), present);
}

TERCET_FUZZ(BuildKeyRanges) {
  const Sequences s(t);
  const int64_t keys = t.integer(0, t.flip() ? 100 : Trial::kMaxSize);
  const int64_t ratio = t.integer(1, t.flip() ? 4 : Trial::kMaxSize);
  const auto within = [](int64_t value) { return std::clamp<int64_t>(value, 1, Trial::kMaxSize); };
  const int64_t key_limit = keys == 0 ? 0 : within(keys);
  const auto offsets = t.offsets(s.documents, s.length);
  const auto key_offsets = t.offsets(s.documents, key_limit);
  const bool causal = t.flip();
  const Spec bounds{DType::kInt32, s.cut ? Shape{s.length} : s.shape({s.length})};
  return {t.ints({s.documents + 1}, offsets, s.cut),
          t.ints({s.documents + 1}, key_offsets, s.cut),
          keys,
          s.lengths(t, offsets, s.length),
          s.lengths(t, key_offsets, key_limit),
          t.ints({s.documents}, t.values(0, within(ratio) - 1), t.flip()),
          causal,
          t.integer(0, causal ? t.pick<int64_t>({0, 9, Trial::kMaxSize}) : 0),
          t.integer(0, t.pick<int64_t>({0, 9, Trial::kMaxSize})),
          ratio,
          {t.output(bounds), t.output(bounds)}};
}

TERCET_FUZZ(QuantizeFp8) {
  const Batch b(t);
  const int64_t heads = t.size(1), width = t.size(1, kMaxWidth);
  const Spec x = b.typed({b.length, heads, width});
  return {t.input(x), t.flip(), t.output({DType::kFloat8E4M3, x.shape}),
          t.output(b.floats({b.length, heads}))};
}

struct Indexer : Batch {
  explicit Indexer(Trial& t)
      : Batch(t),
        keys(t.size_like(512, 0)),
        heads(t.size_like(32, 1)),
        width(t.size_like(64, 1, kMaxWidth)) {}

  [[nodiscard]] Spec q() const { return typed({length, heads, width}); }
  [[nodiscard]] Spec k() const { return typed({keys, width}); }
  [[nodiscard]] Spec weights() const { return floats({length, heads}); }
  IndexerInputs inputs(Trial& t) const {
    return {t.input(q()), t.input(k()), t.input(weights()), ranges(t, *this, keys)};
  }

  int64_t keys, heads, width;
};

TERCET_FUZZ(IndexTopk) {
  Indexer x(t);
  const bool fp8 = t.flip(), paged = t.flip();
  if (fp8) x.dtype = DType::kFloat8E4M3;
  const int64_t pages = paged ? t.size(0) : 0, blocks = t.integer(1, 3) & 0xffffffff;
  const int64_t page_size = std::max<int64_t>(x.keys, 1);
  const Shape per_key = paged ? Shape{blocks, page_size} : x.shape({x.keys});
  const Spec k = paged ? Spec{x.dtype, {blocks, page_size, x.width}} : x.k();
  const Spec scores = x.floats({x.length, t.size(0)});
  return {{t.input(x.q()), t.input(k), t.input(x.weights()),
           ranges(t, x, paged ? pages * page_size : x.keys)},
          t.input({kFloat32, per_key}, fp8),
          t.ints(x.shape({pages}), t.values(0, blocks - 1), paged),
          t.flip(),
          t.output({DType::kInt32, scores.shape}),
          t.output(scores, t.flip())};
}

TERCET_FUZZ(IndexerLoss) {
  const Indexer x(t);
  const int64_t slots = t.size(0);
  const Spec list = x.floats({x.length, slots});
  return {x.inputs(t),
          indices(t, x, slots, x.keys),
          t.input(list),
          t.flip(),
          t.output(x.floats({x.length})),
          t.output(list),
          t.output(list, t.flip())};
}

TERCET_FUZZ(IndexerLossBackward) {
  const Indexer x(t);
  const int64_t slots = t.size(0);
  return {x.inputs(t),
          indices(t, x, slots, x.keys),
          t.input(x.floats({x.length, slots})),
          t.input(x.floats({x.length})),
          t.output(x.q()),
          t.output(x.k()),
          t.output(x.weights())};
}

// Queries whose RoPE channels follow the others or stand apart.
struct Queries : Batch {
  Queries(Trial& t, const Batch& batch)
      : Batch(batch),
        key_heads(t.size_like(8, 1)),
        heads(key_heads * t.between(1, 3)),
        latent(t.size_like(128, 1, kMaxWidth / 2)),
        rope(t.size(0, kMaxWidth / 2)),
        split(t.flip()),
        width(split ? latent : latent + rope) {}
  explicit Queries(Trial& t) : Queries(t, Batch(t)) {}

  [[nodiscard]] Spec per_head(int64_t size) const { return typed({length, heads, size}); }
  [[nodiscard]] Spec lse() const { return floats({length, heads}); }
  static double scale(Trial& t) { return t.real({1, 0.1, -2, 0}); }

  int64_t key_heads, heads, latent, rope;
  bool split;
  int64_t width;
};

struct Keys {
  Keys(Trial& t, const Queries& q, bool present, bool listed)
      : present(present),
        listed(present && listed),
        count(present ? t.size_like(160, 0) : 1),
        slots(this->listed ? t.size_like(96, 0) : 1),
        kv(q.typed({count, q.width})),
        k_rope(q.typed({count, q.rope})),
        list(q.floats({q.length, slots})) {}

  KeySet set(Trial& t, const Queries& q) const {
    return {t.input(kv, present), t.input(k_rope, present && q.split),
            indices(t, q, slots, count, listed), present ? ranges(t, q, count) : KeyRanges{}};
  }

  bool present, listed;
  int64_t count, slots;
  Spec kv, k_rope, list;
};

struct Attention : Queries {
  explicit Attention(Trial& t)
      : Queries(t),
        keys(t, *this, true, t.flip()),
        extra{t, *this, t.flip(), t.flip()},
        has_sinks(t.flip()) {}

  AttentionInputs inputs(Trial& t) const {
    return {t.input(per_head(width)), t.input(per_head(rope), split),          keys.set(t, *this),
            extra.set(t, *this),      t.input({kFloat32, {heads}}, has_sinks), scale(t)};
  }

  Keys keys, extra;
  bool has_sinks;
};

TERCET_FUZZ(SparseAttention) {
  const Attention a(t);
  const Spec out = a.per_head(a.latent);
  return {a.inputs(t), t.output(out), t.output(a.lse()), t.output(out, t.flip()),
          t.output(a.lse(), t.flip())};
}

TERCET_FUZZ(SparseAttentionBackward) {
  const Attention a(t);
  const Spec out = a.per_head(a.latent);
  return {a.inputs(t),
          t.input(out),
          t.input(a.lse()),
          t.input(out, t.flip()),
          t.input(out),
          t.input(a.lse(), t.flip()),
          t.output(a.per_head(a.width)),
          t.output(a.per_head(a.rope), a.split),
          t.output(a.keys.kv),
          t.output(a.keys.k_rope, a.split),
          t.output(a.extra.kv, a.extra.present),
          t.output(a.extra.k_rope, a.extra.present && a.split),
          t.output({kFloat32, {a.heads}}, a.has_sinks),
          t.output(a.keys.list, a.keys.listed && t.flip()),
          t.output(a.extra.list, a.extra.listed && t.flip())};
}

TERCET_FUZZ(AttentionTarget) {
  const Queries q(t);
  const Keys keys(t, q, true, true);
  return {t.input(q.per_head(q.width)),
          t.input(q.per_head(q.rope), q.split),
          keys.set(t, q),
          t.input(q.lse()),
          Queries::scale(t),
          t.output(keys.list)};
}

DenseLogits logits(Trial& t, const Queries& q, int64_t keys) {
  return {t.input(q.per_head(q.width)), t.input(q.per_head(q.rope), q.split),
          t.input(q.typed({keys, q.key_heads, q.width})),
          t.input(q.typed({keys, q.key_heads, q.rope}), q.split), Queries::scale(t)};
}

TERCET_FUZZ(AttentionStatistics) {
  const Queries q(t);
  const int64_t keys = t.size(0);
  return {logits(t, q, keys), ranges(t, q, keys), t.output(q.lse()), t.output(q.lse())};
}

TERCET_FUZZ(IndexStatistics) {
  const Indexer x(t);
  return {x.inputs(t), t.output(x.floats({x.length})), t.output(x.floats({x.length}))};
}

TERCET_FUZZ(DenseLoss) {
  const Indexer x(t);
  const Queries teacher(t, x);
  const Spec per_query = x.floats({x.length});
  const bool differentiate = t.flip();
  return {x.inputs(t),
          logits(t, teacher, x.keys),
          t.input(teacher.lse()),
          t.input(per_query, t.flip()),
          t.flip(),
          t.input(per_query, t.flip()),
          t.output(per_query),
          t.output({kFloat32, x.q().shape}, differentiate),
          t.output({kFloat32, x.k().shape}, differentiate),
          t.output(x.weights(), differentiate)};
}

struct Sinks : Queries {
  explicit Sinks(Trial& t)
      : Queries(t), count(t.size_like(80, 0, 1 << 16)), value_width(t.size(1, 1 << 17)) {}

  [[nodiscard]] Spec keys() const { return typed({count, key_heads, latent + rope}); }
  [[nodiscard]] Spec values() const { return typed({count, key_heads, value_width}); }
  SinkInputs inputs(Trial& t) const {
    const bool dropout = t.flip();
    return {t.input(per_head(width)),
            t.input(per_head(rope), split),
            t.input(keys()),
            t.input(values()),
            t.ints(shape({length}), t.values(0, 2), t.flip()),
            t.ints({t.flip() ? 2 : 5}, t.values(INT32_MIN, INT32_MAX), dropout),
            scale(t),
            dropout ? t.real({0.9, 1e-9}) : t.real({1})};
  }

  int64_t count, value_width;
};

TERCET_FUZZ(MergeSinks) {
  const Sinks s(t);
  const Spec out = s.per_head(s.value_width);
  return {s.inputs(t), t.updated(out), t.updated(s.lse()), t.updated(out, t.flip())};
}

TERCET_FUZZ(AttentionDelta) {
  const Queries q(t);
  const Spec out = q.per_head(q.width);
  return {t.input(out), t.input(out, t.flip()), t.input(out), t.output(q.lse())};
}

TERCET_FUZZ(MergeSinksBackward) {
  const Sinks s(t);
  return {s.inputs(t),
          t.input(s.lse()),
          t.input(s.lse()),
          t.input(s.per_head(s.value_width)),
          t.updated(s.per_head(s.width)),
          t.updated(s.per_head(s.rope), s.split),
          t.output(s.keys()),
          t.output(s.values())};
}

}  // namespace
}  // namespace tercet::fuzz
