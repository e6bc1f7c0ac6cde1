// A task takes a fixed number of tokens, one at a time, so that the weight's gradient is summed in
// the same order on any number of threads.
#include "cpu/convert.h"
#include "cpu/tasks.h"
#include "gated_rms_norm/params.h"

namespace tercet::gated_rms_norm {
namespace {

using namespace cpu;

constexpr int kTaskVectors = 512;

int tokens_per_task(const Inputs& p) { return std::max(kTaskVectors / std::max(p.heads, 1), 1); }
int tasks(const Inputs& p) { return p.heads ? ceil_div(p.tokens.count(), tokens_per_task(p)) : 0; }

class Worker {
 public:
  Worker(const Inputs& p, Launch& scratch)
      : p_(p),
        weight_(p.weight, p.width),
        x_(Panel::take(scratch, p.heads, p.width)),
        gate_(Panel::take(scratch, p.heads, p.width)),
        d_out_(Panel::take(scratch, p.heads, p.width)),
        active_(take_vector(scratch, p.width)) {}

  void forward(const ForwardParams& p, int64_t task) {
    for_each_token(task, [&](Token token) {
      for (int head = 0; head < p.heads; ++head) {
        Vector x = x_.row(head), gate = gate_.row(head);
        x *= inverse_rms(x) * weight_ / (1 + (-gate).exp());
        if (p.silu) x *= gate;
      }
      operand(p.out).store(token, x_);
    });
  }

  void backward(const BackwardParams& p, int64_t task, Vector d_weight) {
    d_weight.setZero();
    for_each_token(task, [&](Token token) {
      operand(p.d_out).load(token, d_out_);
      for (int head = 0; head < p.heads; ++head) {
        Vector n = x_.row(head), gate = gate_.row(head), d_out = d_out_.row(head);
        const float r = inverse_rms(n);
        n *= r;
        activate(gate);
        gate *= d_out * weight_ * n;
        d_out *= active_;
        d_weight += d_out * n;
        d_out *= weight_;
        n = r * (d_out - n * (d_out * n).mean());
      }
      operand(p.d_x).store(token, x_);
      operand(p.d_gate).store(token, gate_);
    });
  }

 private:
  [[nodiscard]] Operand operand(const Rows& rows) const { return {p_.dtype, {rows}, {p_.width}}; }
  [[nodiscard]] float inverse_rms(const Vector& x) const {
    return 1 / std::sqrt(x.square().mean() + p_.eps);
  }

  // Keeps the activated gate, and replaces the gate by the activation's slope.
  void activate(Vector gate) {
    active_ = (1 + (-gate).exp()).inverse();
    if (p_.silu) {
      for (int i = 0; i < p_.width; ++i) {
        const float sigmoid = active_[i];
        active_[i] *= gate[i];
        gate[i] = sigmoid + active_[i] * (1 - sigmoid);
      }
    } else {
      gate = active_ * (1 - active_);
    }
  }

  // Loads x and the gate before each visit.
  template <class Visit>
  void for_each_token(int64_t task, Visit visit) {
    [[maybe_unused]] const FlushSubnormals flush;
    const int first = static_cast<int>(task) * tokens_per_task(p_);
    for (int i = first; i < std::min(first + tokens_per_task(p_), p_.tokens.count()); ++i) {
      operand(p_.x).load(p_.tokens[i], x_);
      operand(p_.gate).load(p_.tokens[i], gate_);
      visit(p_.tokens[i]);
    }
  }

  const Inputs& p_;
  Eigen::Map<const Eigen::ArrayXf> weight_;
  Panel x_, gate_, d_out_;
  Vector active_;
};

}  // namespace

void forward_cpu(const ForwardParams& p, Launch& launch) {
  for_each_task<Worker>(p, launch, tasks(p),
                        [&](Worker& worker, int64_t task) { worker.forward(p, task); });
}

void backward_cpu(const BackwardParams& p, Launch& launch) {
  const Panel sums = Panel::take(launch, tasks(p), p.width);
  for_each_task<Worker>(p, launch, tasks(p), [&](Worker& worker, int64_t task) {
    worker.backward(p, task, sums.row(static_cast<int>(task)));
  });
  if (launch.planning()) return;
  Eigen::Map<Eigen::ArrayXf> total(p.d_weight, p.width);
  total.setZero();
  for (int task = 0; task < tasks(p); ++task) total += sums.row(task);
}

}  // namespace tercet::gated_rms_norm
