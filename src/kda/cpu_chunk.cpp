#include "kda/cpu_chunk.h"

#include <array>
#include <cstring>
#include <numeric>

#include "cpu/convert.h"
#include "cpu/products.h"

namespace tercet::kda {
namespace {

using namespace cpu;

constexpr auto kInOrder = [] {
  std::array<int, kMaxKeyWidth> rows{};
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}();

// c += a^T b
void add_transposed_product(const Panel& a, const Panel& b, const Panel& c) {
  scatter_product(a, b, c, kInOrder.data());
}

// One head as an operand whose "heads" are the tokens from a given one on.
Operand along_tokens(const Rows& rows, DType dtype, int head, int width) {
  Rows tokens = from_head(rows, head, dtype);
  tokens.head_stride = rows.row_stride;
  return {dtype, {tokens}, {width}};
}

void normalize_rows(const Panel& x, bool normalize, float scale, float* factors) {
  for (int i = 0; i < x.rows; ++i) {
    factors[i] = normalize ? 1 / std::sqrt(x.row(i).square().sum() + kNormEpsilon) : 1;
    x.row(i) *= scale * factors[i];
  }
}

void scale_rows(const Panel& from, const float* factors, const Panel& to) {
  for (int i = 0; i < from.rows; ++i) {
    for (int c = 0; c < from.columns; c += kLineFloats) {
      line(to, i, c) = factors[i] * line(from, i, c);
    }
  }
}

}  // namespace

Matrix Matrix::take(Launch& scratch, int rows, int columns) {
  const Matrix matrix{Panel::take(scratch, rows, columns), scratch.take<const float*>(rows)};
  for (int row = 0; matrix.list && row < rows; ++row) matrix.list[row] = matrix[row];
  return matrix;
}

void Matrix::load(const States& states, int document, int head) const {
  clear();
  for (int key = 0; states && key < rows; ++key) {
    const float* from = &states.at(document, head, key, 0);
    for (int c = 0; c < columns; ++c) (*this)[key][c] = from[c * states.value_stride];
  }
}

void Matrix::store(const States& states, int document, int head) const {
  for (int key = 0; states && key < rows; ++key) {
    float* to = &states.at(document, head, key, 0);
    for (int c = 0; c < columns; ++c) to[c * states.value_stride] = (*this)[key][c];
  }
}

void load_tokens(const Rows& rows, DType dtype, Span span, int head, Panel to) {
  along_tokens(rows, dtype, head, to.columns).load(span[0], to.top(span.length()));
}

void store_tokens(const Rows& rows, DType dtype, Span span, int head, Panel from) {
  along_tokens(rows, dtype, head, from.columns).store(span[0], from.top(span.length()));
}

void clear_padding_cpu(const Documents& documents, std::span<const TokenResult> results) {
  if (!documents.offsets) return;
  for (const auto& [rows, dtype, heads, width] : results) {
    const int64_t bytes = size_bytes(dtype);
    for (int row = documents.covered(0).end; rows && row < documents.tokens.length; ++row) {
      for (int head = 0; head < heads; ++head) {
        const int64_t offset = row * rows.row_stride + head * rows.head_stride;
        std::memset(static_cast<std::byte*>(rows.data) + offset * bytes, 0, width * bytes);
      }
    }
  }
}

Chunk Chunk::take(const Inputs& p, Launch& scratch) {
  Chunk c{};
  for (Matrix* matrix :
       {&c.q, &c.k, &c.z, &c.g, &c.decay, &c.q_from_start, &c.k_from_start, &c.k_to_end}) {
    *matrix = Matrix::take(scratch, kChunk, p.key_width);
  }
  c.total_decay = Matrix::take(scratch, 1, p.key_width);
  c.query_overlaps = Matrix::take(scratch, kChunk, kChunk);
  c.key_overlaps = Matrix::take(scratch, kChunk, kChunk);
  c.residuals = Matrix::take(scratch, kChunk, p.value_width);
  c.writes = Matrix::take(scratch, kChunk, p.value_width);
  return c;
}

void Chunk::load(const Inputs& p, Span tokens, int head, bool with_queries) {
  span = tokens;
  if (with_queries) {
    load_tokens(p.q, p.dtype, span, p.key_head(head), q);
    normalize_rows(used(q), p.normalize, p.scale, q_factor);
  }
  load_tokens(p.k, p.dtype, span, p.key_head(head), k);
  normalize_rows(used(k), p.normalize, 1, k_factor);
  activate_gate(p, head);
  activate_beta(p, head);
  decay_and_overlap();
}

void Chunk::activate_gate(const Inputs& p, int head) const {
  load_tokens(p.g, p.gate_dtype, span, head, z);
  for (int i = 0; p.dt_bias && i < span.length(); ++i) {
    z.row(i) += Eigen::ArrayXf::Map(p.dt_bias + int64_t{head} * p.key_width, p.key_width);
  }
  const float rate = gate_rate(p, head);
  for (int c = 0; c < p.key_width; c += kLineFloats) {
    Line total = Line::Zero();
    for (int i = 0; i < span.length(); ++i) {
      Line x = line(z, i, c);
      if (p.gate == Gate::kBounded) x = p.lower_bound * sigmoid(rate * x);
      if (p.gate == Gate::kSoftplus) x = -rate * (x.max(0.0F) + (-x.abs()).exp().log1p());
      line(g, i, c) = x;
      total += x;
    }
    line(total_decay, 0, c) = total.exp();  // rounds less than a product would
  }
  constexpr float kNoShifts[kChunk] = {};
  std::copy_n(g.data, span.length() * g.stride, decay.data);
  exponentiate(used(decay), 1, kNoShifts);
}

void Chunk::activate_beta(const Inputs& p, int head) {
  const Panel column{beta, kChunk, 1, 1};
  load_tokens(p.beta.from_channel(head, p.beta_dtype), p.beta_dtype, span, 0, column);
  const Line raw = Line::Map(beta);
  Line::Map(beta_slope).setOnes();
  if (p.beta_limit == 0) return;
  Line::Map(beta) = p.beta_limit * sigmoid(raw);
  Line::Map(beta_slope) = Line::Map(beta) * sigmoid(-raw);
}

// At token i, each earlier row of k_to_end has decayed as far as i.
void Chunk::decay_and_overlap() const {
  const int length = span.length();
  for (int c = 0; c < k.columns; c += kLineFloats) {
    Line from_start = Line::Ones();
    for (int i = 0; i < length; ++i) {
      from_start *= line(decay, i, c);
      line(q_from_start, i, c) = from_start * line(q, i, c);
      line(k_from_start, i, c) = from_start * line(k, i, c);
      line(k_to_end, i, c) = line(k, i, c);
    }
  }
  for (int i = 0; i < length; ++i) {
    for (int j = 0; j < i; ++j) {
      Line with_query = Line::Zero(), with_key = Line::Zero();
      for (int c = 0; c < k.columns; c += kLineFloats) {
        const Line decayed = line(k_to_end, j, c) * line(decay, i, c);
        with_query += decayed * line(q, i, c);
        with_key += decayed * line(k, i, c);
        line(k_to_end, j, c) = decayed;
      }
      query_overlaps[i][j] = with_query.sum();
      key_overlaps[i][j] = with_key.sum();
    }
    query_overlaps[i][i] = (q.row(i) * k.row(i)).sum();
  }
}

void Chunk::solve(const Inputs& p, int head, const Matrix& state) const {
  residuals.clear();  // the padding too, where another document may have left NaN
  if (p.v) load_tokens(p.v, p.dtype, span, head, residuals);
  multiply(used(k_from_start), state, writes);
  for (int c = 0; c < state.columns; c += kLineFloats) {
    for (int i = 0; i < span.length(); ++i) {
      Line residual = line(residuals, i, c) - line(writes, i, c);
      for (int j = 0; j < i; ++j) residual -= key_overlaps[i][j] * line(writes, j, c);
      line(residuals, i, c) = residual;
      line(writes, i, c) = beta[i] * residual;
    }
  }
}

void Chunk::output(const Matrix& state, const Matrix& out) const {
  multiply(used(q_from_start), state, out);
  add_product(used(query_overlaps), used(writes), out);
}

void Chunk::advance(const Matrix& state, const Matrix& next) const {
  scale_rows(state, total_decay.data, next);
  add_transposed_product(k_to_end, used(writes), next);
}

void Chunk::solve_reverse(const Matrix& d_out, const Matrix& d_state, const Matrix& d_writes,
                          const Matrix& minus_dv) const {
  const int length = span.length();
  multiply(used(k_to_end), d_state, d_writes);
  add_transposed_product(query_overlaps.left(length), used(d_out), d_writes);
  for (int c = 0; c < d_state.columns; c += kLineFloats) {
    for (int j = length - 1; j >= 0; --j) {
      Line sum = line(d_writes, j, c);
      for (int i = length - 1; i > j; --i) sum += key_overlaps[i][j] * line(minus_dv, i, c);
      line(d_writes, j, c) = sum;
      line(minus_dv, j, c) = -beta[j] * sum;
    }
  }
}

void Chunk::retreat(const Matrix& d_out, const Matrix& minus_dv, const Matrix& d_state) const {
  scale_rows(d_state, total_decay.data, d_state);
  add_transposed_product(q_from_start, used(d_out), d_state);
  add_transposed_product(k_from_start, used(minus_dv), d_state);
}

}  // namespace tercet::kda
