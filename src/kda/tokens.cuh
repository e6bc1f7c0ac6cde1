// Reading and activating KDA's inputs in the portable kernels, whose types are run-time values.
#pragma once

#include "cuda/launch.cuh"
#include "kda/common.h"

namespace tercet::kda {

// A token's vector for one head.
class Vector {
 public:
  TERCET_DEVICE Vector(const Rows& rows, DType dtype, Token token, int head = 0)
      : data_(dtype == DType::kFloat32 ? static_cast<void*>(rows.at<float>(token, head))
                                       : rows.at<uint16_t>(token, head)),
        dtype_(dtype) {}

  TERCET_DEVICE float operator[](int index) const {
    const bool wide = dtype_ == DType::kFloat32;
    const uint32_t bits =
        wide ? static_cast<uint32_t*>(data_)[index] : static_cast<uint16_t*>(data_)[index];
    const float narrow = dtype_ == DType::kBFloat16 ? gpu::unpack<gpu::bf16>(bits).x
                                                    : gpu::unpack<gpu::fp16>(bits).x;
    return wide ? __uint_as_float(bits) : narrow;
  }

  TERCET_DEVICE void set(int index, float x) const {
    if (dtype_ == DType::kFloat32) {
      static_cast<float*>(data_)[index] = x;
    } else {
      static_cast<uint16_t*>(data_)[index] = static_cast<uint16_t>(
          dtype_ == DType::kBFloat16 ? gpu::pack<gpu::bf16>(x, 0) : gpu::pack<gpu::fp16>(x, 0));
    }
  }

 private:
  void* data_;
  DType dtype_;
};

TERCET_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// What normalising multiplies a vector by, given each lane's share of its squares.
TERCET_DEVICE float norm_factor(const Inputs& p, float squares) {
  return p.normalize ? 1 / sqrtf(gpu::sum_lanes(squares) + kNormEpsilon) : 1;
}

TERCET_DEVICE float load_beta(const Inputs& p, Token token, int head) {
  const float raw = Vector(p.beta, p.beta_dtype, token)[head];
  return p.beta_limit == 0 ? raw : p.beta_limit * sigmoid(raw);
}

// One channel of one token's gate.
struct GateValue {
  float rate;  // exp(a_log)
  float z;     // the input plus its bias
  float log_decay;

  TERCET_DEVICE GateValue(const Inputs& p, int head, int key, float raw)
      : rate(p.a_log ? expf(p.a_log[head]) : 1),
        z(raw + (p.dt_bias ? p.dt_bias[int64_t{head} * p.key_width + key] : 0)),
        log_decay(z) {
    if (p.gate == Gate::kBounded) log_decay = p.lower_bound * sigmoid(rate * z);
    if (p.gate == Gate::kSoftplus) log_decay = -rate * (fmaxf(z, 0) + log1pf(expf(-fabsf(z))));
  }

  // Near 1, expf errs to one side, which thousands of slow steps would add up.
  [[nodiscard]] TERCET_DEVICE float decay() const {
    return log_decay > -0.5F ? 1 + expm1f(log_decay) : expf(log_decay);
  }
};

// A token's activated inputs in shared memory, with keys padded to kWidth.
template <int kWidth>
struct alignas(16) StagedToken {
  float q[kWidth];  // scaled
  float k[kWidth];
  float decay[kWidth];
  float beta;

  // A warp loads it. Queries are zero unless asked for.
  TERCET_DEVICE void load(const Inputs& p, Token token, int head, bool with_queries) {
    constexpr int kOwn = kWidth / gpu::kWarpThreads;
    const Vector queries(p.q, p.dtype, token, p.key_head(head));
    const Vector keys(p.k, p.dtype, token, p.key_head(head));
    const Vector gates(p.g, p.gate_dtype, token, head);
    float own_q[kOwn], own_k[kOwn], own_g[kOwn], q_squares = 0, k_squares = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int key = i * gpu::kWarpThreads + gpu::lane_index();
      const bool real = key < p.key_width;
      own_q[i] = real && with_queries ? queries[key] : 0;
      own_k[i] = real ? keys[key] : 0;
      own_g[i] = real ? gates[key] : 0;
      q_squares += own_q[i] * own_q[i];
      k_squares += own_k[i] * own_k[i];
    }
    if (gpu::lane_index() == 0) beta = load_beta(p, token, head);
    const float q_factor = p.scale * norm_factor(p, q_squares),
                k_factor = norm_factor(p, k_squares);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int key = i * gpu::kWarpThreads + gpu::lane_index();
      q[key] = q_factor * own_q[i];
      k[key] = k_factor * own_k[i];
      decay[key] = key < p.key_width ? GateValue(p, head, key, own_g[i]).decay() : 0;
    }
  }
};

// A block has 32 columns of a state in registers, and 8 threads share the keys of each.
inline constexpr int kBlockColumns = gpu::kWarpThreads;
inline constexpr int kColumnThreads = 8;
inline constexpr int kBlockThreads = kBlockColumns * kColumnThreads;

struct StateTile {
  int item;  // a document, or a piece of one
  int head;
  int first_column;

  static gpu::Grid grid(const Inputs& p, int64_t items) {
    return {items * p.heads * ceil_div(p.value_width, kBlockColumns), kBlockThreads};
  }

  TERCET_DEVICE explicit StateTile(const Inputs& p) {
    const int tiles = ceil_div(p.value_width, kBlockColumns);
    item = gpu::block_index() / tiles / p.heads;
    head = gpu::block_index() / tiles % p.heads;
    first_column = gpu::block_index() % tiles * kBlockColumns;
  }
};

// Calls function.operator()<kWidth>() with a padded width that holds the keys.
template <class Function>
void with_padded_width(const Inputs& p, Function function) {
  if (p.key_width <= 32) {
    function.template operator()<32>();
  } else if (p.key_width <= 128) {
    function.template operator()<128>();
  } else {
    function.template operator()<kMaxKeyWidth>();
  }
}

}  // namespace tercet::kda
