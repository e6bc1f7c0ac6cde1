// One thread takes a whole token, piece by piece.
#include "mhc/cpu.h"

namespace tercet::mhc {
namespace {

using namespace cpu;

class Forward {
 public:
  Forward(const PostParams& p, Launch& scratch)
      : p_(p), x_(p, scratch), spares_(Piece::take(p, scratch, 2)) {}

  void run(int token) {
    const int n = p_.streams;
    const float* h_post = p_.branch.h_post + int64_t{token} * n;
    for (int index = 0; index < Piece::count(p_); ++index) {
      const Piece piece(p_, index);
      const RowList x = x_.read(piece, p_.x, token);
      const float* h_out = piece.row(p_.branch.h_out, token, 0, spares_[0]).read();
      for (int j = 0; j < n; ++j) {
        const StagedRow y = piece.row(p_.y, token, j, spares_[1]);
        set_terms(y.place(), piece.channels, Term{h_post[j], h_out});
        add_rows(x, [&](int i) { return p_.branch.mix(token, n, i, j); }, y.place());
        y.store();
      }
    }
  }

 private:
  const PostParams& p_;
  StreamReader x_;
  Panel spares_;
};

class Backward {
 public:
  Backward(const PostBackwardParams& p, Launch& scratch)
      : p_(p), d_y_(p, scratch), spare_(Piece::take(p, scratch, 1)) {}

  void run(int token) {
    const int n = p_.streams;
    const int64_t first = int64_t{token} * n;
    float* d_post = p_.d_branch.h_post + first;
    float* d_res = p_.d_branch.h_res ? p_.d_branch.h_res + first * n : nullptr;
    std::fill_n(d_post, n, 0.0F);
    if (d_res) std::fill_n(d_res, n * n, 0.0F);
    for (int index = 0; index < Piece::count(p_); ++index) {
      const Piece piece(p_, index);
      const RowList d_y = d_y_.read(piece, p_.d_y, token);
      // Finds the gradient of one stream of an input, and adds to that of its weights.
      const auto differentiate = [&](Rows input, Rows gradient, int stream, float* d_weights,
                                     auto weight) {
        if (d_weights) add_dots(d_y, piece.row(input, token, stream, spare_[0]).read(), d_weights);
        combine(d_y, weight, piece.row(gradient, token, stream, spare_[0]));
      };
      for (int i = 0; i < n; ++i) {
        differentiate(p_.x, p_.d_x, i, d_res ? d_res + int64_t{i} * n : nullptr,
                      [&](int j) { return p_.branch.mix(token, n, i, j); });
      }
      differentiate(p_.branch.h_out, p_.d_branch.h_out, 0, d_post,
                    [&](int j) { return p_.branch.h_post[first + j]; });
    }
  }

 private:
  const PostBackwardParams& p_;
  StreamReader d_y_;
  Panel spare_;
};

}  // namespace

void post_cpu(const PostParams& p, Launch& launch) { run_tasks<Forward>(p, launch, p.tokens); }

void post_backward_cpu(const PostBackwardParams& p, Launch& launch) {
  run_tasks<Backward>(p, launch, p.tokens);
}

}  // namespace tercet::mhc
