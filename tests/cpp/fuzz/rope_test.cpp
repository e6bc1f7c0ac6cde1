// Recipes for the RoPE norm and the compressor.
#include "recipe.h"

namespace tercet::fuzz {
namespace {

struct Rotation : Batch {
  explicit Rotation(Trial& t)
      : Batch(t),
        x(typed({length, t.size(0), t.size(1, kMaxWidth)})),
        weight{kFloat32, {x.shape.back()}},
        normalize(t.flip()),
        has_weight(normalize && t.flip()) {}

  NormRopeInputs inputs(Trial& t) const {
    const Shape angles{length, t.integer(0, x.shape.back() / 2)};
    const Spec table{kFloat32, t.flip() ? angles : shape(angles)};
    return {t.input(x), t.input(table),    t.input(table), t.input(weight, has_weight),
            normalize,  t.real({1e-6, 0}), t.flip(),       t.flip(),
            t.flip()};
  }

  Spec x, weight;
  bool normalize, has_weight;
};

TERCET_FUZZ(NormRope) {
  const Rotation r(t);
  return {r.inputs(t), t.output(r.x)};
}

TERCET_FUZZ(NormRopeBackward) {
  const Rotation r(t);
  return {r.inputs(t), t.input(r.x), t.output(r.x), t.output(r.weight, r.has_weight)};
}

struct Compressor : Sequences {
  explicit Compressor(Trial& t)
      : Sequences(t),
        ratio(t.size(1, 1024)),
        width(t.size(1, kMaxWidth)),
        overlap(t.flip()),
        keys(length / std::max<int64_t>(ratio, 1) + t.integer(0, 3) % Trial::kMaxSize),
        x(typed({length, overlap ? 2 * width : width})),
        bias{kFloat32, {ratio, x.shape.back()}},
        out(typed({keys, width})),
        has_bias(t.flip()) {}

  CompressKvInputs inputs(Trial& t) const {
    const std::vector<int64_t> offsets = t.offsets(documents, length);
    std::vector<int64_t> key_offsets = offsets;
    for (int64_t& offset : key_offsets) offset /= std::max<int64_t>(ratio, 1);
    return {t.input(x),
            t.input(x),
            t.input(bias, has_bias),
            t.ints({documents + 1}, offsets, cut),
            t.ints({documents + 1}, key_offsets, cut && t.flip()),
            lengths(t, offsets, length),
            ratio,
            overlap};
  }

  int64_t ratio, width;
  bool overlap;
  int64_t keys;
  Spec x, bias, out;
  bool has_bias;
};

TERCET_FUZZ(CompressKv) {
  const Compressor c(t);
  return {c.inputs(t), t.output(c.out), t.output({DType::kInt32, c.shape({c.keys})})};
}

TERCET_FUZZ(CompressKvBackward) {
  const Compressor c(t);
  return {c.inputs(t), t.input(c.out), t.output(c.x), t.output(c.x), t.output(c.bias, c.has_bias)};
}

}  // namespace
}  // namespace tercet::fuzz
