// The backward pass. A task is one key head of one document, with all of its value heads. It keeps
// the state at the start of each segment, then visits the segments in reverse and rebuilds their
// chunks. The gate's gradient follows the running products back, so none of its terms cancel.
#include <array>

#include "cpu/products.h"
#include "cpu/tasks.h"
#include "kda/cpu_chunk.h"

namespace tercet::kda {
namespace {

using namespace cpu;

constexpr int kSegmentChunks = 8;
constexpr int kSegment = kSegmentChunks * kChunk;

// A document's share of one channel's parameter gradients.
struct ParameterSums {
  double bias = 0;
  double rate = 0;
};

void copy(const Panel& from, const Panel& to) {
  std::copy_n(from.data, from.rows * from.stride, to.data);
}

// Turns the gradient of y = scale * factor * x into that of x.
void undo_normalizing(const Panel& y, const float* factors, bool normalize, float scale,
                      const Panel& gradient) {
  for (int i = 0; i < y.rows; ++i) {
    if (normalize && scale != 0) {
      const float along = (y.row(i) * gradient.row(i)).sum() / scale / scale;
      gradient.row(i) -= along * y.row(i);
    }
    gradient.row(i) *= scale * factors[i];
  }
}

class Worker {
 public:
  Worker(const BackwardParams& params, Launch& scratch)
      : p(params),
        group_(p.heads / p.key_heads),
        segments_(std::max(ceil_div(p.documents.tokens.length, kSegment), 1)),
        checkpoints_(
            Panel::take(scratch, int64_t{group_} * segments_ * p.key_width, p.value_width)),
        carried_(Panel::take(scratch, int64_t{group_} * p.key_width, p.value_width)),
        d_state_(Matrix::take(scratch, p.key_width, p.value_width)),
        dq_(Panel::take(scratch, kSegment, p.key_width)),
        dk_(Panel::take(scratch, kSegment, p.key_width)) {
    for (Chunk& chunk : chunks_) chunk = Chunk::take(p, scratch);
    for (Matrix& state : states_) state = Matrix::take(scratch, p.key_width, p.value_width);
    for (Matrix* matrix : {&d_out_, &d_writes_, &minus_dv_}) {
      *matrix = Matrix::take(scratch, kChunk, p.value_width);
    }
    for (Matrix* matrix : {&d_q_from_start_, &d_k_from_start_, &d_k_to_end_, &dg_, &d_total_}) {
      *matrix = Matrix::take(scratch, kChunk, p.key_width);
    }
    d_query_overlaps_ = Matrix::take(scratch, kChunk, kChunk);
    d_key_overlaps_ = Matrix::take(scratch, kChunk, kChunk);
  }

  // `sums` has the document's heads and channels, or is null.
  void run(int document, int key_head, ParameterSums* sums) {
    const Span span = p.documents[document];
    const int first_head = key_head * group_;
    for (int head = first_head; head < first_head + group_; ++head) {
      save_checkpoints(document, head);
      d_state_.load(p.d_final, document, head);
      copy(d_state_, carried(head));
    }
    for (int segment = ceil_div(span.length(), kSegment) - 1; segment >= 0; --segment) {
      const int start = span.start + segment * kSegment;
      const Span tokens{span.batch, start, std::min(start + kSegment, span.end)};
      dq_.clear();
      dk_.clear();
      for (int head = first_head; head < first_head + group_; ++head) {
        copy(checkpoint(head, segment), states_[0]);
        copy(carried(head), d_state_);
        reverse_segment(tokens, head, sums ? sums + int64_t{head} * p.key_width : nullptr);
        copy(d_state_, carried(head));
      }
      store_key_gradients(tokens, key_head);
    }
    for (int head = first_head; head < first_head + group_; ++head) {
      Matrix{carried(head)}.store(p.d_initial, document, head);
    }
  }

 private:
  [[nodiscard]] Panel checkpoint(int head, int segment) const {
    return checkpoints_.slice((int64_t{head % group_} * segments_ + segment) * p.key_width,
                              p.key_width);
  }
  [[nodiscard]] Panel carried(int head) const {
    return carried_.slice(int64_t{head % group_} * p.key_width, p.key_width);
  }

  void save_checkpoints(int document, int head) {
    const Span span = p.documents[document];
    const Matrix& state = states_[0];
    Chunk& chunk = chunks_[0];
    state.load(p.initial, document, head);
    for (int index = 0;; ++index) {
      if (index % kSegmentChunks == 0) {
        copy(state, checkpoint(head, index / kSegmentChunks));
        if (index + kSegmentChunks >= chunks_in(span)) return;
      }
      chunk.load(p, chunk_of(span, index), head, false);
      chunk.solve(p, head, state);
      chunk.advance(state, state);
    }
  }

  void reverse_segment(Span tokens, int head, ParameterSums* sums) {
    const int count = chunks_in(tokens);
    for (int index = 0; index < count; ++index) {
      chunks_[index].load(p, chunk_of(tokens, index), head, true);
      chunks_[index].solve(p, head, states_[index]);
      if (index + 1 < count) chunks_[index].advance(states_[index], states_[index + 1]);
    }
    for (int index = count - 1; index >= 0; --index) {
      const Chunk& chunk = chunks_[index];
      load_tokens(p.d_out, p.dtype, chunk.span, head, d_out_);
      chunk.solve_reverse(d_out_, d_state_, d_writes_, minus_dv_);
      reverse_products(chunk, states_[index]);
      chunk.retreat(d_out_, minus_dv_, d_state_);
      for (int c = 0; c < p.key_width; c += kLineFloats) {
        reverse_decays(chunk, c, dq_.slice(index * kChunk, kChunk),
                       dk_.slice(index * kChunk, kChunk));
      }
      store_gate_gradient(chunk, head, sums);
      store_value_gradients(chunk, head);
    }
  }

  void reverse_products(const Chunk& chunk, const Matrix& state) const {
    const Matrix d_out = chunk.used(d_out_), minus_dv = chunk.used(minus_dv_);
    const Matrix writes = chunk.used(chunk.writes);
    multiply_transposed(d_out, state, d_q_from_start_);
    multiply_transposed(minus_dv, state, d_k_from_start_);
    multiply_transposed(writes, d_state_, d_k_to_end_);
    multiply_transposed(d_out, writes, d_query_overlaps_);
    multiply_transposed(minus_dv, writes, d_key_overlaps_);
    for (int key = 0; key < p.key_width; ++key) {
      d_total_[0][key] = (state.row(key) * d_state_.row(key)).sum();
    }
  }

  // The entering state, and then each key, decays from token to token and meets queries and keys on
  // its way. A token's gate gets the decayed value there times its gradient from there on.
  void reverse_decays(const Chunk& chunk, int c, const Panel& dq, const Panel& dk) const {
    const int length = chunk.span.length();
    Line decayed[kChunk];
    const auto follow = [&](int first, Line value, Line gradient, auto to_query, auto to_key) {
      for (int i = first; i < length; ++i) {
        decayed[i] = value *= line(chunk.decay, i, c);
        line(dq, i, c) += to_query(i) * value;
        line(dk, i, c) += to_key(i) * value;
      }
      for (int i = length - 1; i >= first; --i) {
        gradient += to_query(i) * line(chunk.q, i, c) + to_key(i) * line(chunk.k, i, c);
        line(dg_, i, c) += decayed[i] * gradient;
        gradient *= line(chunk.decay, i, c);
      }
      return gradient;
    };
    for (int i = 0; i < length; ++i) line(dg_, i, c).setZero();
    follow(
        0, Line::Ones(), line(d_total_, 0, c), [&](int i) { return line(d_q_from_start_, i, c); },
        [&](int i) { return line(d_k_from_start_, i, c); });
    for (int j = 0; j < length; ++j) {
      const Line later = follow(
          j + 1, line(chunk.k, j, c), line(d_k_to_end_, j, c),
          [&](int i) { return d_query_overlaps_[i][j]; },
          [&](int i) { return d_key_overlaps_[i][j]; });
      line(dk, j, c) += later + d_query_overlaps_[j][j] * line(chunk.q, j, c);
      line(dq, j, c) += d_query_overlaps_[j][j] * line(chunk.k, j, c);
    }
  }

  void store_gate_gradient(const Chunk& chunk, int head, ParameterSums* sums) const {
    const float rate = gate_rate(p, head);
    for (int c = 0; p.gate != Gate::kGiven && c < p.key_width; c += kLineFloats) {
      Line d_bias = Line::Zero(), d_rate = Line::Zero();
      for (int i = 0; i < chunk.span.length(); ++i) {
        const Line z = line(chunk.z, i, c), relative = line(dg_, i, c) * line(chunk.g, i, c);
        if (p.gate == Gate::kBounded) {
          line(dg_, i, c) = rate * relative * sigmoid(-rate * z);
          d_rate += line(dg_, i, c) * z;
        } else {
          line(dg_, i, c) *= -rate * sigmoid(z);
          d_rate += relative;
        }
        d_bias += line(dg_, i, c);
      }
      for (int lane = 0; sums && lane < std::min(kLineFloats, p.key_width - c); ++lane) {
        sums[c + lane].bias += d_bias[lane];
        sums[c + lane].rate += d_rate[lane];
      }
    }
    store_tokens(p.dg, p.gate_dtype, chunk.span, head, dg_);
  }

  void store_value_gradients(const Chunk& chunk, int head) const {
    float d_beta[kChunk];
    for (int i = 0; i < chunk.span.length(); ++i) {
      d_beta[i] = chunk.beta_slope[i] * (d_writes_.row(i) * chunk.residuals.row(i)).sum();
      d_writes_.row(i) *= chunk.beta[i];
    }
    store_tokens(p.dv, p.dtype, chunk.span, head, d_writes_);
    store_tokens(p.d_beta.from_channel(head, p.beta_dtype), p.beta_dtype, chunk.span, 0,
                 {d_beta, kChunk, 1, 1});
  }

  void store_key_gradients(Span tokens, int key_head) const {
    for (int index = 0; index < chunks_in(tokens); ++index) {
      const Chunk& chunk = chunks_[index];
      undo_normalizing(chunk.used(chunk.q), chunk.q_factor, p.normalize, p.scale,
                       dq_.slice(index * kChunk, kChunk));
      undo_normalizing(chunk.used(chunk.k), chunk.k_factor, p.normalize, 1,
                       dk_.slice(index * kChunk, kChunk));
    }
    store_tokens(p.dq, p.dtype, tokens, key_head, dq_);
    store_tokens(p.dk, p.dtype, tokens, key_head, dk_);
  }

  const BackwardParams& p;
  int group_;
  int segments_;
  Panel checkpoints_;  // for each head of the group, the state that enters each segment
  Panel carried_;      // for each head of the group, the state's gradient
  Matrix d_state_;
  Panel dq_, dk_;  // of a segment
  std::array<Chunk, kSegmentChunks> chunks_;
  std::array<Matrix, kSegmentChunks> states_;
  Matrix d_out_, d_writes_, minus_dv_;
  Matrix d_q_from_start_, d_k_from_start_, d_k_to_end_, dg_, d_total_;
  Matrix d_query_overlaps_, d_key_overlaps_;
};

// Adds the documents in order, whichever threads ran them.
void add_parameter_gradients(const BackwardParams& p, const ParameterSums* sums) {
  const int64_t channels = int64_t{p.heads} * p.key_width;
  for (int head = 0; head < p.heads; ++head) {
    ParameterSums totals[kMaxKeyWidth];
    const int64_t first = int64_t{head} * p.key_width;
    for (int document = 0; document < p.documents.count; ++document) {
      for (int c = 0; c < p.key_width; ++c) {
        totals[c].bias += sums[document * channels + first + c].bias;
        totals[0].rate += sums[document * channels + first + c].rate;
      }
    }
    for (int c = 0; p.d_dt_bias && c < p.key_width; ++c) p.d_dt_bias[first + c] = totals[c].bias;
    if (p.d_a_log) p.d_a_log[head] = totals[0].rate;
  }
}

}  // namespace

void backward_cpu(const BackwardParams& p, Launch& launch) {
  const bool has_parameters = p.a_log || p.dt_bias;
  const int64_t channels = has_parameters ? int64_t{p.heads} * p.key_width : 0;
  auto* sums = launch.take<ParameterSums>(p.documents.count * channels);
  if (!launch.planning()) std::fill_n(sums, p.documents.count * channels, ParameterSums{});
  const int64_t tasks = int64_t{p.documents.count} * p.key_heads;
  for_each_task<Worker>(p, launch, tasks, [&](Worker& worker, int64_t task) {
    const FlushSubnormals flush;
    const int document = task / p.key_heads;
    worker.run(document, task % p.key_heads, has_parameters ? sums + document * channels : nullptr);
  });
  if (launch.planning()) return;

  if (has_parameters) add_parameter_gradients(p, sums);
  clear_padding_cpu(p.documents, token_results(p));
}

}  // namespace tercet::kda
