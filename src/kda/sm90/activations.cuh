// KDA's fused activations, on the few elements that a lane holds.
#pragma once

#include "cuda/elementwise.cuh"
#include "kda/common.h"

namespace tercet::kda::sm90 {

using Quartet = gpu::Floats<4>;
using Octet = gpu::Floats<8>;

TERCET_DEVICE float inverse_norm(const Inputs& p, float squares) {
  return gpu::rsqrt(p.normalize ? squares + kNormEpsilon : 1);
}

TERCET_DEVICE float a_log_of(const Inputs& p, int head) { return p.a_log ? p.a_log[head] : 0; }

TERCET_DEVICE float bias_of(const Inputs& p, int head, int channel) {
  return p.dt_bias ? p.dt_bias[head * p.key_width + channel] : 0;
}

// One head's gate. Every kind is decay = 2^(factor f(x)), with x = slope (g + bias).
class HeadGate {
 public:
  TERCET_DEVICE HeadGate(const Inputs& p, float a_log)
      : kind_(p.gate), rate_(expf(a_log)), lower_bound_(p.lower_bound) {}

  // The bias's share of x.
  [[nodiscard]] TERCET_DEVICE float shift(float bias) const { return slope() * bias; }

  // Calls use(decay) with this kind's decay(g, shift, live), which is 1 for a token that is not
  // live.
  template <class Use>
  TERCET_DEVICE void with_decay(Use use) const {
    const float slope = this->slope(), factor = this->factor();
    const auto apply = [&](auto f) {
      use([=](float g, float shift, bool live) {
        return gpu::ex2((live ? factor : 0) * f(g * slope + shift));
      });
    };
    if (kind_ == Gate::kBounded) {
      apply([](float x) { return gpu::rcp(1 + gpu::ex2(x)); });
    } else if (kind_ == Gate::kSoftplus) {
      apply([](float x) { return softplus_log2(x); });
    } else {
      apply([](float x) { return x; });
    }
  }

  // Turns the log decay's gradient into the raw gate's, and returns its share of a_log's.
  TERCET_DEVICE float backward(const Octet& g, float shift, Octet& gradient) const {
    const auto apply = [&](auto f) {
      gradient.transform([&](float dg, int i) { return f(g[i] * slope() + shift, dg); });
    };
    float sum = 0;
    if (kind_ == Gate::kBounded) {
      apply([&](float x, float dg) {
        const float odds = gpu::ex2(-fabsf(x)), share = gpu::rcp(1 + odds);
        const float d_argument = dg * odds * share * share;
        sum += d_argument * x;
        return d_argument * (lower_bound_ * rate_);
      });
      return sum * -lower_bound_ * gpu::kLn2;
    }
    if (kind_ == Gate::kSoftplus) {
      apply([&](float x, float dg) {
        sum += dg * softplus_log2(x);
        return dg * -rate_ * gpu::rcp(1 + gpu::ex2(-x));
      });
    }
    return sum * -rate_ * gpu::kLn2;
  }

 private:
  [[nodiscard]] TERCET_DEVICE float slope() const {
    return kind_ == Gate::kBounded ? -rate_ * gpu::kLog2E : gpu::kLog2E;
  }

  [[nodiscard]] TERCET_DEVICE float factor() const {
    if (kind_ == Gate::kBounded) return lower_bound_ * gpu::kLog2E;
    return kind_ == Gate::kSoftplus ? -rate_ : 1;
  }

  // log2(1 + 2^x). The series keeps slow gates accurate, where lg2 is only so in absolute terms.
  static TERCET_DEVICE float softplus_log2(float x) {
    const float small = gpu::ex2(-fabsf(x));
    const float series = small * (gpu::kLog2E - gpu::kLog2E / 2 * small);
    return fmaxf(x, 0) + (small < 0x1p-7F ? series : gpu::lg2(1 + small));
  }

  Gate kind_;
  float rate_;
  float lower_bound_;
};

// beta as it lies in memory, so that nothing waits for the load until it is activated.
TERCET_DEVICE uint32_t beta_bits(const Inputs& p, Token token, int head) {
  return p.beta_dtype == DType::kFloat32 ? p.beta.at<uint32_t>(token)[head]
                                         : p.beta.at<uint16_t>(token)[head];
}

template <class T>
TERCET_DEVICE float activate_beta(const Inputs& p, uint32_t bits) {
  const float raw =
      p.beta_dtype == DType::kFloat32 ? __uint_as_float(bits) : gpu::unpack<T>(bits).x;
  return p.beta_limit == 0 ? raw : p.beta_limit * gpu::fast_sigmoid(raw);
}

// The derivative of that, from its result.
TERCET_DEVICE float beta_slope(const Inputs& p, float beta) {
  return p.beta_limit == 0 ? 1 : beta * (1 - __fdividef(beta, p.beta_limit));
}

}  // namespace tercet::kda::sm90
