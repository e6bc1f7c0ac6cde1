// From a token's projection to its three sets of weights, and back. One thread takes a token, on
// every backend. kStreams is the stream count, which keeps the matrices in registers, or 0 for any.
//
// The backward replays Sinkhorn's steps and notes only their divisors: multiplying by them undoes
// the steps, one by one, as the gradient passes back through.
#pragma once

#include <cmath>

#include "mhc/params.h"

namespace tercet::mhc {

// One token's scratch. On a GPU, the floats of neighbouring tokens are interleaved.
struct Strided {
  float* data;
  int64_t stride;

  TERCET_HOST_DEVICE float& operator[](int index) const { return data[index * stride]; }
  [[nodiscard]] TERCET_HOST_DEVICE Strided from(int index) const {
    return {data + index * stride, stride};
  }
};

template <int kStreams>
struct Square {
  float values[kStreams][kStreams];

  TERCET_HOST_DEVICE Square(Strided /*scratch*/, int /*n*/) {}
  TERCET_HOST_DEVICE float& operator()(int i, int j) { return values[i][j]; }
};

template <>
struct Square<0> {
  Strided values;
  int n;

  TERCET_HOST_DEVICE Square(Strided scratch, int n) : values(scratch), n(n) {}
  TERCET_HOST_DEVICE float& operator()(int i, int j) const { return values[i * n + j]; }
};

// Scratch for one token: the matrix, and in the backward its gradient and the divisors.
inline int gate_scratch_floats(const PreInputs& p, bool backward) {
  if (p.head) return 0;
  const int square = p.streams * p.streams;
  return backward ? 2 * square + 2 * p.iterations * p.streams : square;
}

// What the gates' backward takes and leaves for the passes over the streams. For each token,
//
//   du[i] = (phi^T dm)[i] + factors[i] dh_in + factors[n] u[i].
struct GateGradients {
  float* dots;     // given, [T, n]: dh_in . u[i]
  float* d_m;      // [T, M]
  float* factors;  // [T, factor_pitch]
  float* terms;    // [M + parts, T]: summed over the tokens, they are d_bias and then d_alpha
  int factor_pitch;

  static GateGradients take(const PreBackwardParams& p, Launch& launch) {
    const int64_t tokens = p.tokens;
    const int pitch = round_up(p.streams + 1, 4);
    return {p.d_pre_mix ? p.d_pre_mix : launch.take<float>(tokens * p.streams),
            launch.take<float>(tokens * p.rows()), launch.take<float>(tokens * pitch),
            launch.take<float>(tokens * (p.rows() + p.parts())), pitch};
  }
};

// Where the sum of one row of `terms` goes.
TERCET_HOST_DEVICE float& sum_of_terms(const PreBackwardParams& p, int row) {
  return row < p.rows() ? p.d_bias[row] : p.d_alpha[row - p.rows()];
}

// To 2 ulp on a GPU, where exact division would put a branch into every step of Sinkhorn.
TERCET_HOST_DEVICE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, x);
#else
  return 1 / x;
#endif
}

TERCET_HOST_DEVICE float inverse_rms(const PreInputs& p, float sum_of_squares) {
  const float mean = sum_of_squares / static_cast<float>(p.columns());
  return 1 / (p.megatron ? sqrtf(mean) + p.norm_eps : sqrtf(mean + p.norm_eps));
}

TERCET_HOST_DEVICE float sigmoid(float z) { return reciprocal(1 + expf(-z)); }

TERCET_HOST_DEVICE float pre_weight(const PreInputs& p, float logit) {
  return sigmoid(logit) + p.eps;
}

template <int kStreams>
class Gates {
 public:
  // The token's projection and inverse RMS must be in place.
  TERCET_HOST_DEVICE Gates(const PreInputs& p, int token, Strided scratch)
      : p_(p),
        token_(token),
        m_(p.projection + token_ * p.rows()),
        r_(p.inv_rms[token]),
        scratch_(scratch),
        matrix_(scratch, p.streams) {}

  TERCET_HOST_DEVICE void forward(const PreResults& out, const Trace& trace) {
    for (int i = 0; i < n(); ++i) out.h_pre[own(i)] = pre_weight(p_, logit(kPre, i));
    if (p_.head) return;
    for (int i = 0; i < n(); ++i) out.h_post[own(i)] = 2 * sigmoid(logit(kPost, i));
    if (trace.logits) {
      for_each_cell([&](int i, int j) { trace.logits[own(i) * n() + j] = res_logit(i, j); });
      sinkhorn([&](int step, int line, float divisor) { record(trace, step, line, divisor); });
    } else {
      sinkhorn([](int /*step*/, int /*line*/, float /*divisor*/) {});
    }
    for_each_cell([&](int i, int j) { out.h_res[own(i) * n() + j] = matrix_(i, j); });
  }

  TERCET_HOST_DEVICE void backward(const PreResults& d_out, const GateGradients& g) {
    const auto keep = [&](int row, float d_m) { g.d_m[token_ * p_.rows() + row] = d_m; };
    const float share = p_.head ? 0 : mixing_backward(d_out, g, keep);
    float d_alpha = 0;
    for (int i = 0; i < n(); ++i) d_alpha += pre_backward(d_out, g, keep, i, g.dots[own(i)]);
    g.factors[token_ * g.factor_pitch + n()] = share + finish_pre(g, d_alpha);
  }

  // The rest are its steps, which different threads may take. keep(row, dm) takes their results.

  // The post and res rows, which need no dots. Returns their share of factors[n].
  template <class Keep>
  TERCET_HOST_DEVICE float mixing_backward(const PreResults& d_out, const GateGradients& g,
                                           Keep keep) {
    float d_alpha = 0;
    for (int i = 0; i < n(); ++i) {
      const float d_z = given(d_out.h_post, own(i)) * 2 * sigmoid_slope(logit(kPost, i));
      d_alpha += set_d_logit(g, keep, kPost, i, d_z);
    }
    const float of_post = finish_part(g, kPost, d_alpha);
    Square<kStreams> d(scratch_.from(n() * n()), n());
    for_each_cell([&](int i, int j) { d(i, j) = given(d_out.h_res, own(i) * n() + j); });
    sinkhorn_backward(d);
    d_alpha = 0;
    for_each_cell(
        [&](int i, int j) { d_alpha += set_d_logit(g, keep, kRes, i * n() + j, d(i, j)); });
    return of_post + finish_part(g, kRes, d_alpha);
  }

  // One pre row, and factors[i]. Returns the row's share of d_alpha.
  template <class Keep>
  TERCET_HOST_DEVICE float pre_backward(const PreResults& d_out, const GateGradients& g, Keep keep,
                                        int i, float dot) {
    const float z = logit(kPre, i), d_h = given(d_out.h_pre, own(i)) + (p_.pre_mix ? 0 : dot);
    g.factors[token_ * g.factor_pitch + i] = p_.pre_mix ? p_.pre_mix[own(i)] : pre_weight(p_, z);
    return set_d_logit(g, keep, kPre, i, d_h * sigmoid_slope(z));
  }

  // Returns the pre rows' share of factors[n].
  TERCET_HOST_DEVICE float finish_pre(const GateGradients& g, float d_alpha) {
    return finish_part(g, kPre, d_alpha);
  }

 private:
  enum Part : uint8_t { kPre, kPost, kRes };

  static TERCET_HOST_DEVICE float sigmoid_slope(float z) {
    const float small = sigmoid(-fabsf(z));
    return small * (1 - small);
  }
  static TERCET_HOST_DEVICE float given(const float* gradient, int64_t index) {
    return gradient ? gradient[index] : 0;
  }

  // Element k of a row, or of a column.
  template <bool kColumn>
  static TERCET_HOST_DEVICE float& along(Square<kStreams>& square, int line, int k) {
    return kColumn ? square(k, line) : square(line, k);
  }

  [[nodiscard]] TERCET_HOST_DEVICE int n() const { return kStreams ? kStreams : p_.streams; }
  [[nodiscard]] TERCET_HOST_DEVICE int64_t own(int i) const { return token_ * n() + i; }
  [[nodiscard]] TERCET_HOST_DEVICE float& term(const GateGradients& g, int row) const {
    return g.terms[int64_t{row} * p_.tokens + token_];
  }

  // Returns the row's share of its part's d_alpha.
  template <class Keep>
  [[nodiscard]] TERCET_HOST_DEVICE float set_d_logit(const GateGradients& g, Keep keep, Part part,
                                                     int index, float d_z) const {
    const int row = part * n() + index;
    const float share = d_z * m_[row] * r_;
    keep(row, r_ * p_.alpha[part] * d_z);
    term(g, row) = d_z;
    return share;
  }

  // Returns the part's share of factors[n], which is the gradient through the RMS.
  [[nodiscard]] TERCET_HOST_DEVICE float finish_part(const GateGradients& g, Part part,
                                                     float d_alpha) const {
    const float dm_dot_m = p_.alpha[part] * d_alpha;
    term(g, p_.rows() + part) = d_alpha;
    return -dm_dot_m * r_ * inverse_root() / static_cast<float>(p_.columns());
  }

  // The inverse of the square root inside r.
  [[nodiscard]] TERCET_HOST_DEVICE float inverse_root() const {
    if (!p_.megatron) return r_;
    const float rms = 1 / r_ - p_.norm_eps;
    return rms > 0 ? 1 / rms : 0;
  }

  [[nodiscard]] TERCET_HOST_DEVICE float logit(Part part, int index) const {
    const int row = part * n() + index;
    return p_.alpha[part] * m_[row] * r_ + p_.bias[row];
  }
  [[nodiscard]] TERCET_HOST_DEVICE float res_logit(int i, int j) const {
    return logit(kRes, i * n() + j);
  }

  template <class Visit>
  TERCET_HOST_DEVICE void for_each_cell(Visit visit) const {
    for (int i = 0; i < n(); ++i) {
      for (int j = 0; j < n(); ++j) visit(i, j);
    }
  }

  // Sets a row to the softmax of its clamped logits, and returns the divisor.
  TERCET_HOST_DEVICE float softmax(int i) {
    float largest = -INFINITY, sum = 0;
    for (int j = 0; j < n(); ++j) {
      matrix_(i, j) = clamped(res_logit(i, j), p_.clamp_min, p_.clamp_max);
      largest = matrix_(i, j) > largest ? matrix_(i, j) : largest;
    }
    for (int j = 0; j < n(); ++j) {
      matrix_(i, j) = expf(matrix_(i, j) - largest);
      sum += matrix_(i, j);
    }
    const float inverse = reciprocal(sum);
    for (int j = 0; j < n(); ++j) matrix_(i, j) *= inverse;
    return sum;
  }

  template <bool kColumns, class Note>
  TERCET_HOST_DEVICE void normalize(int step, Note note) {
    for (int line = 0; line < n(); ++line) {
      float sum = 0;
      for (int k = 0; k < n(); ++k) sum += along<kColumns>(matrix_, line, k);
      const float divisor = sum + p_.eps, inverse = reciprocal(divisor);
      for (int k = 0; k < n(); ++k) along<kColumns>(matrix_, line, k) *= inverse;
      note(step, line, divisor);
    }
  }

  // Calls note(step, line, divisor) after each row or column: odd steps take columns.
  template <class Note>
  TERCET_HOST_DEVICE void sinkhorn(Note note) {
    for (int i = 0; i < n(); ++i) {
      const float sum = softmax(i);
      for (int j = 0; j < n(); ++j) matrix_(i, j) += p_.eps;
      note(0, i, sum + p_.eps);
    }
    for (int step = 1;; step += 2) {
      normalize<true>(step, note);
      if (step + 1 == 2 * p_.iterations) break;
      normalize<false>(step + 1, note);
    }
  }

  TERCET_HOST_DEVICE void record(const Trace& trace, int step, int line, float divisor) {
    const int64_t first = (int64_t{step} * p_.tokens + token_) * n();
    trace.sums[first + line] = divisor;
    if (line + 1 < n()) return;
    for_each_cell([&](int i, int j) { trace.matrices[(first + i) * n() + j] = matrix_(i, j); });
  }

  template <bool kColumns>
  TERCET_HOST_DEVICE void undo(Square<kStreams>& d, Strided divisors) {
    for (int line = 0; line < n(); ++line) {
      const float divisor = divisors[line], inverse = reciprocal(divisor);
      float through_sum = 0;
      for (int k = 0; k < n(); ++k) {
        through_sum += along<kColumns>(d, line, k) * along<kColumns>(matrix_, line, k);
      }
      for (int k = 0; k < n(); ++k) {
        along<kColumns>(d, line, k) = (along<kColumns>(d, line, k) - through_sum) * inverse;
        along<kColumns>(matrix_, line, k) *= divisor;
      }
    }
  }

  // Turns the gradient of the matrix into that of its logits.
  TERCET_HOST_DEVICE void sinkhorn_backward(Square<kStreams>& d) {
    const Strided divisors = scratch_.from(2 * n() * n());
    sinkhorn([&](int step, int line, float divisor) { divisors[step * n() + line] = divisor; });
    for (int step = 2 * p_.iterations - 1;; step -= 2) {
      undo<true>(d, divisors.from(step * n()));
      if (step == 1) break;
      undo<false>(d, divisors.from((step - 1) * n()));
    }
    for (int i = 0; i < n(); ++i) {
      softmax(i);  // afresh: subtracting eps would lose the small entries
      float through_sum = 0;
      for (int j = 0; j < n(); ++j) through_sum += d(i, j) * matrix_(i, j);
      for (int j = 0; j < n(); ++j) {
        const float z = res_logit(i, j);
        const bool held = z < p_.clamp_min || z > p_.clamp_max;
        d(i, j) = held ? 0 : matrix_(i, j) * (d(i, j) - through_sum);
      }
    }
  }

  const PreInputs& p_;
  int64_t token_;
  const float* m_;
  float r_;
  Strided scratch_;
  Square<kStreams> matrix_;
};

// Calls function.operator()<kStreams>() with the best form of Gates for these sizes.
template <class Function>
void with_streams(const Sizes& sizes, Function function) {
  if (sizes.streams == kUsualStreams) {
    function.template operator()<kUsualStreams>();
  } else {
    function.template operator()<0>();
  }
}

}  // namespace tercet::mhc
