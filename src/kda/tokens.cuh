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
    // Without a branch, so that a thread's loads are all in flight at once.
    const uint16_t* halves = static_cast<const uint16_t*>(data_) + (index << int{wide});
    const uint32_t low = halves[0], bits = low | uint32_t{halves[int{wide}]} << 16;
    const float single = __uint_as_float(wide ? bits : low << 16);
    const float half = gpu::unpack<gpu::fp16>(bits).x;
    return dtype_ == DType::kFloat16 ? half : single;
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

// A token's activated inputs, which a warp reads. Keys are padded to kWidth.
template <int kWidth>
struct HeldToken {
  static constexpr int kOwn = kWidth / gpu::kWarpThreads;

  float q[kOwn];  // scaled; zero unless asked for
  float k[kOwn];
  float decay[kOwn];
  float beta;

  static TERCET_DEVICE int key(int i) { return i * gpu::kWarpThreads + gpu::lane_index(); }

  TERCET_DEVICE void load(const Inputs& p, Token token, int head, bool with_queries) {
    const Vector queries(with_queries ? p.q : p.k, p.dtype, token, p.key_head(head));
    const Vector keys(p.k, p.dtype, token, p.key_head(head));
    const Vector gates(p.g, p.gate_dtype, token, head);
    float q_squares = 0, k_squares = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const bool real = key(i) < p.key_width;
      const int source = real ? key(i) : 0;
      const float own_query = queries[source], own_key = keys[source];
      q[i] = real && with_queries ? own_query : 0;
      k[i] = real ? own_key : 0;
      decay[i] = gates[source];
      q_squares += q[i] * q[i];
      k_squares += k[i] * k[i];
    }
    beta = load_beta(p, token, head);
    const float q_factor = p.scale * norm_factor(p, q_squares);
    const float k_factor = norm_factor(p, k_squares);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      q[i] *= q_factor;
      k[i] *= k_factor;
      decay[i] = key(i) < p.key_width ? GateValue(p, head, key(i), decay[i]).decay() : 0;
    }
  }
};

// The same in shared memory.
template <int kWidth>
struct alignas(16) StagedToken {
  float q[kWidth];
  float k[kWidth];
  float decay[kWidth];
  float beta;

  TERCET_DEVICE void set(const HeldToken<kWidth>& held) {
#pragma unroll
    for (int i = 0; i < held.kOwn; ++i) {
      q[held.key(i)] = held.q[i];
      k[held.key(i)] = held.k[i];
      decay[held.key(i)] = held.decay[i];
    }
    if (gpu::lane_index() == 0) beta = held.beta;
  }

  TERCET_DEVICE void load(const Inputs& p, Token token, int head, bool with_queries) {
    HeldToken<kWidth> held;
    held.load(p, token, head, with_queries);
    set(held);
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
