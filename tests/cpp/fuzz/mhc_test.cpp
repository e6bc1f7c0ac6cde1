// Recipes for mHC.
#include "recipe.h"

namespace tercet::fuzz {
namespace {

Spec dense(const Shape& shape) { return {kFloat32, shape, Layout::kDense}; }

struct Streams : Batch {
  explicit Streams(Trial& t)
      : Batch(t),
        n(t.flip() ? 4 : t.size(1, 256, 3)),
        width(t.size(1, 1 << 22)),
        x{dtype, shape({length, n, width}), Layout::kPaddedRows},
        vector{dtype, shape({length, width}), Layout::kPaddedRows},
        per_stream(dense(shape({length, n}))),
        matrix(dense(shape({length, n, n}))) {}

  MhcBranch branch(Trial& t, bool present, bool mixes) const {
    return {t.input(vector, present), t.input(per_stream, present), t.input(matrix, mixes)};
  }
  MhcBranch d_branch(Trial& t, bool present, bool mixes) const {
    return {t.output(vector, present), t.output(per_stream, present), t.output(matrix, mixes)};
  }

  int64_t n, width;
  Spec x, vector, per_stream, matrix;
};

TERCET_FUZZ(MhcPost) {
  const Streams s(t);
  return {t.input(s.x), s.branch(t, true, t.flip()), t.output(s.x)};
}

TERCET_FUZZ(MhcPostBackward) {
  const Streams s(t);
  const bool mixes = t.flip();
  return {t.input(s.x), s.branch(t, true, mixes), t.input(s.x), t.output(s.x),
          s.d_branch(t, true, mixes)};
}

struct Pre : Streams {
  explicit Pre(Trial& t)
      : Streams(t),
        merges(t.flip()),
        has_pre_mix(t.flip()),
        head(t.flip()),
        iterations(t.size(1, 1 << 16)),
        phi(dense({head ? n : n * (n + 2), n * width})),
        alpha(dense({head ? 1 : 3})),
        bias(dense({phi.shape[0]})),
        projection(dense(shape({length, phi.shape[0]}))),
        inv_rms(dense(shape({length, 1}))) {}

  MhcPreInputs inputs(Trial& t) const {
    const MhcPreInputs usual;
    return {t.input(x),
            branch(t, merges, merges),
            t.input(per_stream, has_pre_mix),
            t.input(phi),
            t.input(alpha),
            t.input(bias),
            head,
            iterations,
            t.real({usual.eps, 0}),
            t.real({usual.norm_eps, 0}),
            t.real({usual.clamp_min, -1, 0}),
            t.real({usual.clamp_max, 1, 0}),
            t.one_up_to(MhcVariant::kMegatron)};
  }

  bool merges, has_pre_mix, head;
  int64_t iterations;
  Spec phi, alpha, bias, projection, inv_rms;
};

TERCET_FUZZ(MhcPre) {
  const Pre p(t);
  const bool traced = !p.head && t.flip();
  const int64_t tokens = p.rows * p.length, steps = 2 * p.iterations;
  return {
      p.inputs(t),
      {t.output(p.x, p.merges), t.output(p.vector), t.output(p.per_stream, !p.head),
       t.output(p.matrix, !p.head), t.output(p.per_stream)},
      t.output(p.projection),
      t.output(p.inv_rms),
      {t.output(dense({tokens, p.n, p.n}), traced), t.output(dense({steps, tokens, p.n}), traced),
       t.output(dense({steps, tokens, p.n, p.n}), traced)}};
}

TERCET_FUZZ(MhcPreBackward) {
  const Pre p(t);
  return {p.inputs(t),
          t.input(p.x, p.merges),
          t.input(p.projection),
          t.input(p.inv_rms),
          {t.input(p.x, t.flip()), t.input(p.vector), t.input(p.per_stream, !p.head && t.flip()),
           t.input(p.matrix, !p.head && t.flip()), t.input(p.per_stream, t.flip())},
          t.output(p.x),
          p.d_branch(t, p.merges, p.merges),
          t.output(p.per_stream, p.has_pre_mix),
          t.output(p.phi),
          t.output(p.alpha),
          t.output(p.bias)};
}

}  // namespace
}  // namespace tercet::fuzz
