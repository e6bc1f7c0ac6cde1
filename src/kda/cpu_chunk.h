// KDA on a CPU, 16 tokens of one head at a time. With D(i, j) the decay from token j to token i,
// and E and F the decays from the chunk's start and to its end:
//
//   P(i, j) = q_i . k_j D(i, j), j <= i       N(i, j) = k_i . k_j D(i, j), j < i
//   U = v - (k E) S - N Z    Z = beta U       out = (q E) S + P Z    S = E_last S + (k F)^T Z
//
// Every decay is a running product of factors up to 1, so no gate overflows or cancels.
#pragma once

#include "cpu/panel.h"
#include "kda/common.h"

namespace tercet::kda {

inline constexpr int kChunk = 16;

// A panel that can be either operand of a product.
struct Matrix : cpu::Panel {
  const float** list = nullptr;

  static Matrix take(Launch& scratch, int rows, int columns);

  [[nodiscard]] Matrix corner(int height, int width) const {
    return {top(height).left(width), list};
  }
  operator cpu::RowList() const { return {list, static_cast<int>(rows), columns}; }

  // An absent state is zero when loaded, and is not stored.
  void load(const States& states, int document, int head) const;
  void store(const States& states, int document, int head) const;
};

inline int chunks_in(Span span) { return ceil_div(span.length(), kChunk); }

inline Span chunk_of(Span span, int index) {
  const int start = span.start + index * kChunk;
  return {span.batch, start, std::min(start + kChunk, span.end)};
}

// One head of a tensor, a token to each row of the panel.
void load_tokens(const Rows& rows, DType dtype, Span span, int head, cpu::Panel to);
void store_tokens(const Rows& rows, DType dtype, Span span, int head, cpu::Panel from);

// A chunk's activated inputs, and what follows from them. Rows are tokens.
struct Chunk {
  Span span;
  Matrix q, k;  // normalised, and q scaled
  Matrix z;     // the raw gate plus its bias
  Matrix g, decay;
  Matrix total_decay;                        // one row
  float q_factor[kChunk], k_factor[kChunk];  // what normalising multiplied by
  float beta[kChunk];
  float beta_slope[kChunk];

  Matrix q_from_start, k_from_start, k_to_end;
  Matrix query_overlaps, key_overlaps;  // P and N
  Matrix residuals, writes;             // U and Z

  static Chunk take(const Inputs& p, Launch& scratch);

  // Without queries, whatever depends on them means nothing.
  void load(const Inputs& p, Span tokens, int head, bool with_queries);

  // Finds U and Z from the entering state. Absent values are zero.
  void solve(const Inputs& p, int head, const Matrix& state) const;

  // These two follow solve(). `next` may be `state`.
  void output(const Matrix& state, const Matrix& out) const;
  void advance(const Matrix& state, const Matrix& next) const;

  // Moving the state's gradient back has two steps, between which it is still the leaving state's.
  // The first finds the gradient of Z, and the negated gradient of v.
  void solve_reverse(const Matrix& d_out, const Matrix& d_state, const Matrix& d_writes,
                     const Matrix& minus_dv) const;
  void retreat(const Matrix& d_out, const Matrix& minus_dv, const Matrix& d_state) const;

  // The rows of a matrix that this chunk uses.
  [[nodiscard]] Matrix used(const Matrix& matrix) const {
    return matrix.corner(span.length(), matrix.columns);
  }

 private:
  void activate_gate(const Inputs& p, int head) const;
  void activate_beta(const Inputs& p, int head);
  void decay_and_overlap() const;
};

// The channels that fill a cache line. Padding makes every row a whole number of them.
using Line = Eigen::Array<float, cpu::kLineFloats, 1>;

inline Eigen::Map<Line, Eigen::Aligned64> line(const cpu::Panel& panel, int row, int column) {
  return Eigen::Map<Line, Eigen::Aligned64>(panel[row] + column);
}

// Accurate in relative terms at both ends, unlike Eigen's own.
template <class Array>
auto sigmoid(const Array& x) {
  return (1 + (-x).exp()).inverse();
}

inline float gate_rate(const Inputs& p, int head) { return p.a_log ? std::exp(p.a_log[head]) : 1; }

}  // namespace tercet::kda
