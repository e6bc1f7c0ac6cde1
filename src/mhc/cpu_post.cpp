// One thread takes a whole token, piece by piece.
#include "mhc/cpu.h"

namespace tercet::mhc {
namespace {

using namespace cpu;

class Forward {
 public:
  Forward(const PostParams& p, Launch& scratch)
      : p_(p),
        x_(Piece::take(p, scratch, p.streams)),
        h_out_(Piece::take(p, scratch, 1)),
        y_(Piece::take(p, scratch, p.streams)) {}

  void run(int token) {
    const int n = p_.streams;
    const float* h_post = p_.branch.h_post + int64_t{token} * n;
    for (int index = 0; index < Piece::count(p_); ++index) {
      const Piece piece(p_, index);
      const Panel x = piece.load(p_.x, token, x_), y = y_.left(piece.channels);
      const Vector h_out = piece.load(p_.branch.h_out, token, h_out_).row(0);
      for (int j = 0; j < n; ++j) {
        y.row(j) = h_post[j] * h_out;
        add_rows(x, [&](int i) { return p_.branch.mix(token, n, i, j); }, y.row(j));
      }
      piece.of(p_.y).store({0, token}, y);
    }
  }

 private:
  const PostParams& p_;
  Panel x_, h_out_, y_;
};

class Backward {
 public:
  Backward(const PostBackwardParams& p, Launch& scratch)
      : p_(p),
        x_(Piece::take(p, scratch, p.streams)),
        h_out_(Piece::take(p, scratch, 1)),
        d_y_(Piece::take(p, scratch, p.streams)) {}

  void run(int token) {
    const int n = p_.streams;
    const int64_t first = int64_t{token} * n;
    float* d_post = p_.d_branch.h_post + first;
    float* d_res = p_.d_branch.h_res ? p_.d_branch.h_res + first * n : nullptr;
    std::fill_n(d_post, n, 0.0F);
    if (d_res) std::fill_n(d_res, n * n, 0.0F);
    for (int index = 0; index < Piece::count(p_); ++index) {
      const Piece piece(p_, index);
      const Panel d_y = piece.load(p_.d_y, token, d_y_);
      // Turns a row of the inputs into its gradient, and adds to that of its weights.
      const auto differentiate = [&](Vector row, float* d_weights, auto weight) {
        for (int j = 0; d_weights && j < n; ++j) d_weights[j] += dot(row, d_y.row(j));
        row = 0;
        add_rows(d_y, weight, row);
      };
      const Panel x = piece.load(p_.x, token, x_);
      for (int i = 0; i < n; ++i) {
        differentiate(x.row(i), d_res ? d_res + int64_t{i} * n : nullptr,
                      [&](int j) { return p_.branch.mix(token, n, i, j); });
      }
      piece.of(p_.d_x).store({0, token}, x);
      const Panel h_out = piece.load(p_.branch.h_out, token, h_out_);
      differentiate(h_out.row(0), d_post, [&](int j) { return p_.branch.h_post[first + j]; });
      piece.of(p_.d_branch.h_out).store({0, token}, h_out);
    }
  }

 private:
  const PostBackwardParams& p_;
  Panel x_, h_out_, d_y_;
};

}  // namespace

void post_cpu(const PostParams& p, Launch& launch) { run_tasks<Forward>(p, launch, p.tokens); }

void post_backward_cpu(const PostBackwardParams& p, Launch& launch) {
  run_tasks<Backward>(p, launch, p.tokens);
}

}  // namespace tercet::mhc
