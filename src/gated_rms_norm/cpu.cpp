// With n = x / rms(x) and the activated gate a:
//
//   out = n w a      d_gate = d_out n w a'      d_w += d_out a n
//   u = d_out a w    d_x = (u - n mean(u n)) / rms(x)
#include <cmath>

#include "cpu/convert.h"
#include "cpu/exp.h"
#include "cpu/token_runs.h"
#include "cpu/vectors.h"
#include "gated_rms_norm/params.h"

namespace tercet::gated_rms_norm {
namespace {

using namespace cpu;

template <class L>
struct Activation {
  L::Lanes value, slope;

  TERCET_INLINE Activation(const float* gate, bool silu) {
    typename L::Lanes sigmoid = -L::loose(gate);
    exp_in_place<L>(sigmoid);
    sigmoid = 1 / (1 + sigmoid);
    value = silu ? sigmoid * L::loose(gate) : sigmoid;
    slope = value * (1 - sigmoid);
    if (silu) slope += sigmoid;
  }
};

class Worker {
 public:
  static constexpr int kRunVectors = 512;

  Worker(const Inputs& p, Launch& scratch)
      : p_(p), spares_(Panel::take(scratch, kSpares, p.width)) {}

  void forward(const ForwardParams& p, TokenRun run) {
    const float* weight = p.weight;
    const bool silu = p.silu;
    for_each_head(run, [&](auto level, Head head) TERCET_INLINE {
      const StagedRow out = row(p.out, head, kOut);
      float* to = out.place();
      for_each_vector(level, p.width, [=]<class L>(L, int c) TERCET_INLINE {
        const Activation<L> a(head.gate + c, silu);
        L::loose(to + c) = head.inverse_rms * L::loose(head.x + c) * L::loose(weight + c) * a.value;
      });
      out.store();
    });
  }

  void backward(const BackwardParams& p, TokenRun run, Vector d_weight) {
    const float* weight = p.weight;
    const bool silu = p.silu;
    float *n = spares_[kN], *u = spares_[kU], *d_w = d_weight.data();
    for_each_head(run, [&](auto level, Head head) TERCET_INLINE {
      const StagedRow d_x = row(p.d_x, head, kOut), d_gate = row(p.d_gate, head, kDGate);
      const float* d_out = row(p.d_out, head, kDOut).read();
      for_each_vector(level, p.width, [=, to = d_gate.place()]<class L>(L, int c) TERCET_INLINE {
        const Activation<L> a(head.gate + c, silu);
        const typename L::Lanes d = L::loose(d_out + c), w = L::loose(weight + c);
        const typename L::Lanes normed = head.inverse_rms * L::loose(head.x + c);
        L::loose(to + c) = a.slope * (d * w * normed);
        L::at(d_w + c) += d * a.value * normed;
        L::at(u + c) = d * a.value * w;
        L::at(n + c) = normed;
      });
      const float mean = dot(level, u, n, p.width) / static_cast<float>(p.width);
      for_each_vector(level, p.width, [=, to = d_x.place()]<class L>(L, int c) TERCET_INLINE {
        L::loose(to + c) = head.inverse_rms * (L::at(u + c) - L::at(n + c) * mean);
      });
      d_x.store();
      d_gate.store();
    });
  }

 private:
  enum : uint8_t { kX, kGate, kDOut, kOut, kDGate, kN, kU, kSpares };

  struct Head {
    Token token;
    int index;
    const float *x = nullptr, *gate = nullptr;
    float inverse_rms = 0;
  };

  [[nodiscard]] TERCET_INLINE StagedRow row(const Rows& rows, const Head& head, int spare) const {
    return {p_.dtype, from_head(rows, head.index, p_.dtype), head.token, p_.width, spares_[spare]};
  }

  // Calls `visit(level, head)`.
  template <class Visit>
  void for_each_head(TokenRun tokens, Visit visit) const {
    [[maybe_unused]] const FlushSubnormals flush;
    run([&](auto level) TERCET_INLINE {
      for (int i = tokens.first; i < tokens.end; ++i) {
        for (Head head{p_.tokens[i], 0}; head.index < p_.heads; ++head.index) {
          head.x = row(p_.x, head, kX).read();
          head.gate = row(p_.gate, head, kGate).read();
          const float squares = dot(level, head.x, head.x, p_.width);
          head.inverse_rms = 1 / std::sqrt(squares / static_cast<float>(p_.width) + p_.eps);
          visit(level, head);
        }
      }
    });
  }

  const Inputs& p_;
  Panel spares_;
};

}  // namespace

void forward_cpu(const ForwardParams& p, Launch& launch) { forward_in_runs<Worker>(p, launch); }
void backward_cpu(const BackwardParams& p, Launch& launch) { backward_in_runs<Worker>(p, launch); }

}  // namespace tercet::gated_rms_norm
