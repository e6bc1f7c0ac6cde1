// A task takes a fixed number of tokens, one at a time, so that the weight's gradient is summed in
// the same order on any number of threads.
#include "cpu/convert.h"
#include "cpu/tasks.h"
#include "norm_rope/params.h"

namespace tercet::norm_rope {
namespace {

using namespace cpu;

constexpr int kTaskVectors = 256;

int tokens_per_task(const Inputs& p) { return std::max(kTaskVectors / std::max(p.heads, 1), 1); }
int tasks(const Inputs& p) { return p.heads ? ceil_div(p.tokens.count(), tokens_per_task(p)) : 0; }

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
  Worker(const Inputs& p, Launch& scratch)
      : p_(p),
        weight_(p.weight, p.width),
        x_(Panel::take(scratch, 1, p.width)),
        d_out_(Panel::take(scratch, 1, p.width)) {}

  void forward(const ForwardParams& p, int64_t task) {
    for_each_head(task, [&](Token token, int head) {
      Vector x = x_.row(0);
      if (p.normalize) x *= inverse_rms(x);
      if (p.weight) x *= weight_;
      turn(x, token, p.direction);
      operand(p.out, head).store(token, x_);
    });
  }

  // Leaves this task's part of the weight's gradient in its row of `sums`.
  void backward(const BackwardParams& p, int64_t task, Panel sums) {
    if (p.weight) sums.row(static_cast<int>(task)).setZero();
    for_each_head(task, [&](Token token, int head) {
      operand(p.d_out, head).load(token, d_out_);
      Vector n = x_.row(0), u = d_out_.row(0);
      turn(u, token, -p.direction);
      const float r = inverse_rms(n);
      n *= r;
      if (p.weight) {
        sums.row(static_cast<int>(task)) += u * n;
        u *= weight_;
      }
      n = r * (u - n * (u * n).mean());
      operand(p.d_x, head).store(token, x_);
    });
  }

 private:
  [[nodiscard]] Operand operand(Rows rows, int head) const {
    rows.data = static_cast<std::byte*>(rows.data) + head * rows.head_stride * size_bytes(p_.dtype);
    return {p_.dtype, {rows}, {p_.width}};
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
  void for_each_head(int64_t task, Visit visit) {
    const int first = static_cast<int>(task) * tokens_per_task(p_);
    for (int i = first; i < std::min(first + tokens_per_task(p_), p_.tokens.count()); ++i) {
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

void forward_cpu(const ForwardParams& p, Launch& launch) {
  for_each_task<Worker>(p, launch, tasks(p),
                        [&](Worker& worker, int64_t task) { worker.forward(p, task); });
}

void backward_cpu(const BackwardParams& p, Launch& launch) {
  const Panel sums = Panel::take(launch, p.weight ? tasks(p) : 0, p.width);
  for_each_task<Worker>(p, launch, tasks(p),
                        [&](Worker& worker, int64_t task) { worker.backward(p, task, sums); });
  if (launch.planning() || !p.weight) return;
  Eigen::Map<Eigen::ArrayXf> total(p.d_weight, p.width);
  total.setZero();
  for (int task = 0; task < tasks(p); ++task) total += sums.row(task);
}

}  // namespace tercet::norm_rope
