#include "cpu/convert.h"
#include "cpu/token_runs.h"
#include "gated_rms_norm/params.h"

namespace tercet::gated_rms_norm {
namespace {

using namespace cpu;

class Worker {
 public:
  static constexpr int kRunVectors = 512;

  Worker(const Inputs& p, Launch& scratch)
      : p_(p),
        weight_(p.weight, p.width),
        x_(Panel::take(scratch, p.heads, p.width)),
        gate_(Panel::take(scratch, p.heads, p.width)),
        d_out_(Panel::take(scratch, p.heads, p.width)),
        active_(take_vector(scratch, p.width)) {}

  void forward(const ForwardParams& p, TokenRun run) {
    for_each_token(run, [&](Token token) {
      for (int head = 0; head < p.heads; ++head) {
        Vector x = x_.row(head), gate = gate_.row(head);
        x *= inverse_rms(x) * weight_ / (1 + (-gate).exp());
        if (p.silu) x *= gate;
      }
      operand(p.out).store(token, x_);
    });
  }

  void backward(const BackwardParams& p, TokenRun run, Vector d_weight) {
    for_each_token(run, [&](Token token) {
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
  void for_each_token(TokenRun run, Visit visit) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int i = run.first; i < run.end; ++i) {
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

void forward_cpu(const ForwardParams& p, Launch& launch) { forward_in_runs<Worker>(p, launch); }
void backward_cpu(const BackwardParams& p, Launch& launch) { backward_in_runs<Worker>(p, launch); }

}  // namespace tercet::gated_rms_norm
