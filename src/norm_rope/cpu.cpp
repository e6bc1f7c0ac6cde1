#include "cpu/convert.h"
#include "cpu/token_runs.h"
#include "norm_rope/params.h"

namespace tercet::norm_rope {
namespace {

using namespace cpu;

// Turns the pairs (a[i kStep], b[i kStep]).
template <int kStep>
void turn_pairs(float* a, float* b, const float* cos, const float* sin, float direction,
                int64_t pairs) {
#pragma omp simd
  for (int64_t i = 0; i < pairs; ++i) {
    const float first = a[i * kStep], second = b[i * kStep], sine = direction * sin[i];
    a[i * kStep] = first * cos[i] - second * sine;
    b[i * kStep] = first * sine + second * cos[i];
  }
}

class Worker {
 public:
  static constexpr int kRunVectors = 256;

  Worker(const Inputs& p, Launch& scratch)
      : p_(p),
        weight_(p.weight, p.width),
        x_(Panel::take(scratch, 1, p.width)),
        d_out_(Panel::take(scratch, 1, p.width)) {}

  void forward(const ForwardParams& p, TokenRun run) {
    for_each_head(run, [&](Token token, int head) {
      Vector x = x_.row(0);
      if (p.normalize) x *= inverse_rms(x);
      if (p.weight) x *= weight_;
      turn(x, token, p.direction);
      operand(p.out, head).store(token, x_);
    });
  }

  void backward(const BackwardParams& p, TokenRun run, Vector d_weight) {
    for_each_head(run, [&](Token token, int head) {
      operand(p.d_out, head).load(token, d_out_);
      Vector n = x_.row(0), u = d_out_.row(0);
      turn(u, token, -p.direction);
      const float r = inverse_rms(n);
      n *= r;
      if (p.weight) {
        d_weight += u * n;
        u *= weight_;
      }
      n = r * (u - n * (u * n).mean());
      operand(p.d_x, head).store(token, x_);
    });
  }

 private:
  [[nodiscard]] Operand operand(const Rows& rows, int head) const {
    return {p_.dtype, {from_head(rows, head, p_.dtype)}, {p_.width}};
  }

  [[nodiscard]] float inverse_rms(const Vector& x) const {
    return 1 / std::sqrt(x.square().mean() + p_.eps);
  }

  void turn(Vector x, Token token, float direction) const {
    if (p_.pairs == 0) return;
    float* rotary = x.data() + p_.first_rotary;
    const float *cos = p_.cos.at<const float>(token), *sin = p_.sin.at<const float>(token);
    if (p_.interleaved) {
      turn_pairs<2>(rotary, rotary + 1, cos, sin, direction, p_.pairs);
    } else {
      turn_pairs<1>(rotary, rotary + p_.pairs, cos, sin, direction, p_.pairs);
    }
  }

  // Loads x before each visit. One head at a time stays in the first cache.
  template <class Visit>
  void for_each_head(TokenRun run, Visit visit) {
    for (int i = run.first; i < run.end; ++i) {
      const Token token = p_.tokens[i];
      for (int head = 0; head < p_.heads; ++head) {
        operand(p_.x, head).load(token, x_);
        visit(token, head);
      }
    }
  }

  const Inputs& p_;
  Eigen::Map<const Eigen::ArrayXf> weight_;
  Panel x_, d_out_;
};

}  // namespace

void forward_cpu(const ForwardParams& p, Launch& launch) { forward_in_runs<Worker>(p, launch); }
void backward_cpu(const BackwardParams& p, Launch& launch) { backward_in_runs<Worker>(p, launch); }

}  // namespace tercet::norm_rope
