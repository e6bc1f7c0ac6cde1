// KDA's fused activations, on the few neighbouring channels of a token that a lane holds.
#pragma once

#include "cuda/elementwise.cuh"
#include "kda/common.h"

namespace tercet::kda::sm90 {

using Quartet = gpu::Floats<4>;
using Octet = gpu::Floats<8>;

TERCET_DEVICE float inverse_norm(const Inputs& p, float squares) {
  return gpu::rsqrt(p.normalize ? squares + kNormEpsilon : 1);
}

// One head's gate. Every kind is decay = 2^(factor f(x)), with x = slope (g + bias).
class HeadGate {
 public:
  TERCET_DEVICE HeadGate(const Inputs& p, int head)
      : kind_(p.gate), rate_(p.a_log ? expf(p.a_log[head]) : 1), lower_bound_(p.lower_bound) {}

  // The bias's share of x, from a channel on.
  template <int kCount>
  [[nodiscard]] TERCET_DEVICE gpu::Floats<kCount> shifts(const Inputs& p, int head,
                                                         int first) const {
    gpu::Floats<kCount> shifts{};
    if (!p.dt_bias) return shifts;
    const float* bias = p.dt_bias + head * p.key_width + first;
    shifts.transform([&](float /*old*/, int i) { return slope() * bias[i]; });
    return shifts;
  }

  // Turns g into exp(log decay), and into 1 in the tokens from `live` on.
  template <int kTokens, int kCount>
  TERCET_DEVICE void decays(gpu::Floats<kCount> (&g)[kTokens], const gpu::Floats<kCount>& shifts,
                            int live) const {
    const auto apply = [&](float factor, auto f) {
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        const float own_factor = token < live ? factor : 0;
        g[token].transform(
            [&](float raw, int i) { return gpu::ex2(own_factor * f(raw * slope() + shifts[i])); });
      }
    };
    if (kind_ == Gate::kBounded) {
      apply(lower_bound_ * gpu::kLog2E, [](float x) { return gpu::rcp(1 + gpu::ex2(x)); });
    } else if (kind_ == Gate::kSoftplus) {
      apply(-rate_, [](float x) { return softplus_log2(x); });
    } else {
      apply(1, [](float x) { return x; });
    }
  }

  // Turns the log decay's gradient into the raw gate's, and returns its share of a_log's.
  TERCET_DEVICE float backward(const Octet& g, const Octet& shifts, Octet& gradient) const {
    const auto apply = [&](auto f) {
      gradient.transform([&](float dg, int i) { return f(g[i] * slope() + shifts[i], dg); });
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

template <class T>
TERCET_DEVICE float raw_beta(const Inputs& p, Token token, int head) {
  return p.beta_dtype == DType::kFloat32 ? p.beta.at<float>(token)[head]
                                         : static_cast<float>(p.beta.at<T>(token)[head]);
}

TERCET_DEVICE float activate_beta(const Inputs& p, float raw) {
  return p.beta_limit == 0 ? raw : p.beta_limit * gpu::rcp(1 + gpu::ex2(-raw * gpu::kLog2E));
}

// The derivative of that, from its result.
TERCET_DEVICE float beta_slope(const Inputs& p, float beta) {
  return p.beta_limit == 0 ? 1 : beta * (1 - __fdividef(beta, p.beta_limit));
}

}  // namespace tercet::kda::sm90
