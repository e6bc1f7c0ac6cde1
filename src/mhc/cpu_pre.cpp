// The forward gives a thread a group of tokens, which share each piece of phi. The backward first
// finds every token's dm. Then a thread takes one piece of one stream through a run of tokens, and
// keeps its part of d_phi. The runs depend on the sizes alone, so the sums have a fixed order.
#include <numeric>

#include "cpu/products.h"
#include "mhc/cpu.h"
#include "mhc/gates.h"

namespace tercet::mhc {
namespace {

using namespace cpu;

constexpr int kGroupTokens = 32;
constexpr int kWantedTasks = 64;

// A piece of phi, with the list of its rows that the products take.
class PhiPiece {
 public:
  PhiPiece(const PreInputs& p, Launch& scratch)
      : p_(p),
        panel_(Piece::take(p, scratch, p.rows())),
        rows_(scratch.take<const float*>(p.rows())) {}

  RowList load(const Piece& piece, int stream) {
    const Rows phi{const_cast<float*>(p_.phi), 0, p_.columns(), p_.width};
    Piece floats = piece;
    floats.dtype = DType::kFloat32;
    const Panel panel = floats.load_run(phi, stream, 0, panel_);
    for (int row = 0; row < p_.rows(); ++row) rows_[row] = panel[row];
    return {rows_, p_.rows(), piece.channels};
  }

 private:
  const PreInputs& p_;
  Panel panel_;
  const float** rows_;
};

struct ForwardJob : PreParams {
  int group_tokens;
};

class Forward {
 public:
  Forward(const ForwardJob& p, Launch& scratch)
      : p_(p),
        phi_(p, scratch),
        u_(Piece::take(p, scratch, kGroupTokens)),
        part_(Panel::take(scratch, kGroupTokens, p.rows())),
        m_(Panel::take(scratch, kGroupTokens, p.rows())),
        squares_(take_vector(scratch, kGroupTokens)),
        streams_(p, scratch),
        h_in_(Piece::take(p, scratch, 1)),
        gate_scratch_{scratch.take<float>(gate_scratch_floats(p, false)), 1} {}

  void run(int group) {
    const int first = group * p_.group_tokens;
    const int count = std::min(p_.group_tokens, p_.tokens - first);
    project(first, count);
    for (int i = 0; i < count; ++i) {
      const int token = first + i;
      std::copy_n(m_[i], p_.rows(), p_.projection + int64_t{token} * p_.rows());
      p_.inv_rms[token] = inverse_rms(p_, squares_[i]);
      with_streams(p_, [&]<int kStreams>() {
        Gates<kStreams>(p_, token, gate_scratch_).forward(p_.out, p_.trace);
      });
      collapse(token);
    }
  }

 private:
  void project(int first, int count) {
    m_.clear();
    squares_ = 0;
    for (int stream = 0; stream < p_.streams; ++stream) {
      for (int index = 0; index < Piece::count(p_); ++index) {
        const Piece piece(p_, index);
        const Panel u = piece.load_run(p_.u, stream, first, u_.top(count));
        multiply_transposed(u, phi_.load(piece, stream), part_);
        for (int i = 0; i < count; ++i) {
          m_.row(i) += part_.row(i);
          squares_[i] += u.row(i).square().sum();
        }
      }
    }
  }

  void collapse(int token) {
    const float* weights = p_.collapse_weights() + int64_t{token} * p_.streams;
    for (int index = 0; index < Piece::count(p_); ++index) {
      const Piece piece(p_, index);
      const StagedRow h_in = piece.row(p_.out.h_in, token, 0, h_in_[0]);
      combine(streams_.read(piece, p_.u, token), [&](int i) { return weights[i]; }, h_in);
    }
  }

  const ForwardJob& p_;
  PhiPiece phi_;
  Panel u_, part_, m_;
  Vector squares_;
  StreamReader streams_;
  Panel h_in_;
  Strided gate_scratch_;
};

struct BackwardJob : PreBackwardParams {
  GateGradients gradients;
  Rows d_u;
  int run_tokens;
  float* d_phi_runs;  // [runs, M, n C]
};

class TokenBackward {
 public:
  TokenBackward(const BackwardJob& p, Launch& scratch)
      : p_(p),
        u_(p, scratch),
        d_h_in_(Piece::take(p, scratch, 1)),
        gate_scratch_{scratch.take<float>(gate_scratch_floats(p, true)), 1} {}

  void run(int token) {
    float* dots = p_.gradients.dots + int64_t{token} * p_.streams;
    std::fill_n(dots, p_.streams, 0.0F);
    for (int index = 0; index < Piece::count(p_); ++index) {
      const Piece piece(p_, index);
      const float* d_h_in = piece.row(p_.d_out.h_in, token, 0, d_h_in_[0]).read();
      add_dots(u_.read(piece, p_.u, token), d_h_in, dots);
    }
    with_streams(p_, [&]<int kStreams>() {
      Gates<kStreams>(p_, token, gate_scratch_).backward(p_.d_out, p_.gradients);
    });
  }

 private:
  const BackwardJob& p_;
  StreamReader u_;
  Panel d_h_in_;
  Strided gate_scratch_;
};

class PieceBackward {
 public:
  PieceBackward(const BackwardJob& p, Launch& scratch)
      : p_(p),
        phi_(p, scratch),
        d_phi_(Piece::take(p, scratch, p.rows())),
        u_(Piece::take(p, scratch, kGroupTokens)),
        projected_(Piece::take(p, scratch, kGroupTokens)),
        spares_(Piece::take(p, scratch, 3)),
        d_m_(Panel::take(scratch, kGroupTokens, p.rows())),
        every_row_(scratch.take<int>(p.rows())) {}

  void run(int task) {
    const int pieces = Piece::count(p_), stream = task / pieces % p_.streams;
    const int64_t run = task / pieces / p_.streams;
    const Piece piece(p_, task % pieces);
    const RowList phi = phi_.load(piece, stream);
    std::iota(every_row_, every_row_ + p_.rows(), 0);
    d_phi_.clear();
    const int start = static_cast<int>(run) * p_.run_tokens;
    const int end = std::min(start + p_.run_tokens, p_.tokens);
    for (int first = start; first < end; first += kGroupTokens) {
      take_group(piece, stream, phi, first, std::min(kGroupTokens, end - first));
    }
    for (int row = 0; row < p_.rows(); ++row) {
      float* to = p_.d_phi_runs + ((run * p_.rows() + row) * p_.streams + stream) * p_.width;
      std::copy_n(d_phi_[row], piece.channels, to + piece.first);
    }
  }

 private:
  void take_group(const Piece& piece, int stream, RowList phi, int first, int count) {
    const GateGradients& g = p_.gradients;
    const Panel u = piece.load_run(p_.u, stream, first, u_.top(count));
    const float* d_m = g.d_m + int64_t{first} * p_.rows();
    for (int i = 0; i < count; ++i, d_m += p_.rows()) std::copy_n(d_m, p_.rows(), d_m_[i]);
    scatter_product(d_m_.top(count), u, d_phi_, every_row_);
    const Panel projected = projected_.top(count).left(piece.channels);
    projected.clear();
    add_product(d_m_.top(count), phi, projected);
    for (int i = 0; i < count; ++i) {
      const int token = first + i;
      const float* factors = g.factors + int64_t{token} * g.factor_pitch;
      const StagedRow d_u = piece.row(p_.d_u, token, stream, spares_[0]);
      const Term by_projection{1, projected[i]}, by_norm{factors[p_.streams], u[i]};
      const Term by_h_in{factors[stream], piece.row(p_.d_out.h_in, token, 0, spares_[1]).read()};
      if (p_.d_out.streams) {
        const Term passed{1, piece.row(p_.d_out.streams, token, stream, spares_[2]).read()};
        set_terms(d_u.place(), piece.channels, by_projection, by_norm, by_h_in, passed);
      } else {
        set_terms(d_u.place(), piece.channels, by_projection, by_norm, by_h_in);
      }
      d_u.store();
    }
  }

  const BackwardJob& p_;
  PhiPiece phi_;
  Panel d_phi_, u_, projected_, spares_, d_m_;
  int* every_row_;
};

void sum_over_tokens(const BackwardJob& p, int runs, int threads) {
  using Floats = Eigen::Map<Eigen::ArrayXf>;
  parallel_for(threads, p.rows() + p.parts(), [&](int64_t row) {
    const float* terms = p.gradients.terms + row * p.tokens;
    sum_of_terms(p, static_cast<int>(row)) =
        static_cast<float>(std::accumulate(terms, terms + p.tokens, 0.0));
    if (row >= p.rows()) return;
    Floats d_phi(p.d_phi + row * p.columns(), p.columns());
    d_phi = 0;
    for (int64_t run = 0; run < runs; ++run) {
      d_phi += Floats(p.d_phi_runs + (run * p.rows() + row) * p.columns(), p.columns());
    }
  });
}

}  // namespace

void pre_cpu(const PreParams& p, Launch& launch) {
  if (p.merges) post_cpu(p.post(), launch);
  const ForwardJob job{p, task_size(launch, p.tokens, kGroupTokens / 2, kGroupTokens)};
  run_tasks<Forward>(job, launch, ceil_div(p.tokens, job.group_tokens));
}

void pre_backward_cpu(const PreBackwardParams& p, Launch& launch) {
  const int pieces = p.streams * Piece::count(p);
  const int share = ceil_div(std::max(p.tokens, 1), ceil_div(kWantedTasks, pieces));
  const int run_tokens = round_up(share, kGroupTokens);
  const auto runs = static_cast<int>(ceil_div<int64_t>(p.tokens, run_tokens));
  const BackwardJob job{p, GateGradients::take(p, launch), p.take_d_u(launch), run_tokens,
                        launch.take<float>(int64_t{runs} * p.rows() * p.columns())};
  run_tasks<TokenBackward>(job, launch, p.tokens);
  run_tasks<PieceBackward>(job, launch, int64_t{runs} * pieces);
  if (!launch.planning()) sum_over_tokens(job, runs, launch.threads());
  if (p.merges) post_backward_cpu(p.post(job.d_u), launch);
}

}  // namespace tercet::mhc
