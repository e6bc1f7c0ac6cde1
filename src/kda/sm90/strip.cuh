// One channel of one run of 8 tokens: the part of KDA's gradients that a thread works out in fp32.
// gradient.cu has the letters.
#pragma once

#include "kda/sm90/chunk.cuh"

namespace tercet::kda::sm90 {

// Where a thread stands in a chunk. Each warpgroup has half of the channels of half of the tokens,
// and each thread two channels, its rows, of one run.
struct Place {
  int thread = opaque_thread();

  [[nodiscard]] TERCET_DEVICE int lane() const { return thread % gpu::kWarpThreads; }
  [[nodiscard]] TERCET_DEVICE int warp() const { return thread / gpu::kWarpThreads % 8; }
  [[nodiscard]] TERCET_DEVICE int half() const { return thread / (kChunkThreads / 2); }
  [[nodiscard]] TERCET_DEVICE int run() const { return 4 * half() + thread % 4; }
  [[nodiscard]] TERCET_DEVICE int channel(int row) const {
    return 16 * warp() + 8 * row + lane() / 4;
  }
};

// One row of a thread's 16 results of a product.
TERCET_DEVICE Octet row_of(const float* values, int row) {
  Octet own;
  own.transform([&](float /*old*/, int t) { return values[t / 2 * 4 + 2 * row + t % 2]; });
  return own;
}

// dq and ka at the start of the run, kb at its end, and the terms of dg that pass over all of it.
struct StripGradients {
  Octet dq, ka, kb;
  float unit;  // what those three must be multiplied by
  float passing;
};

template <class T>
class Strip {
 public:
  Octet q, k, decay;  // q and k with their scales

  TERCET_DEVICE Strip(const BackwardParams& p, const TokenTensors& tensors, const Work& work,
                      ChunkStorage& shared, const HeadGate& gate, float shift, int row)
      : p_(p),
        tensors_(tensors),
        work_(work),
        shared_(shared),
        gate_(gate),
        shift_(shift),
        row_(row) {
    const Octet g = raw_gates();
    gate.with_decay([&](auto decay_of) {
      decay.transform([&](float /*old*/, int t) { return decay_of(g[t], shift, t < live_); });
    });
    const float2* factors = shared.factors + row_of_token(kRunTokens * place_.run());
    q = load(shared.q);
    k = load(shared.k);
    q.transform([&](float x, int t) { return x * factors[row_of_token(t)].x; });
    k.transform([&](float x, int t) { return x * factors[row_of_token(t)].y; });
  }

  // Adds the pairs of tokens within the run, and leaves the gradients in shared memory.
  TERCET_DEVICE void finish(StripGradients d) const {
    Octet dg;
    dg[0] = first_gate(d);
    const Octet terms = add_near_pairs(d);
    store(d.dq, shared_.results[0]);
    store(d.kb, shared_.results[1]);
#pragma unroll
    for (int t = 1; t < kRunTokens; ++t) dg[t] = dg[t - 1] - terms[t - 1];
    write_gates(dg);
  }

 private:
  // All that comes from before the run passes its first gate.
  [[nodiscard]] TERCET_DEVICE float first_gate(const StripGradients& d) const {
    float sum = 0;
#pragma unroll
    for (int t = kRunTokens - 1; t >= 0; --t) {
      sum = (sum + q[t] * d.dq[t] - k[t] * d.ka[t]) * decay[t];
    }
    return d.passing + sum * d.unit;
  }

  // Completes dq, turns kb into dk, and returns by how much dg falls after each token.
  TERCET_DEVICE Octet add_near_pairs(StripGradients& d) const {
    const RunScores& near = shared_.near[place_.run()];
    const float first_decay = decay[0] * d.unit;
    d.kb.transform([&](float x, int /*t*/) { return x * d.unit; });
    Octet terms;
#pragma unroll
    for (int t = kRunTokens - 1; t >= 0; --t) {
      const Octet dp = gpu::load_floats<kRunTokens>(near.at[0][t]);
      const Octet dn = gpu::load_floats<kRunTokens>(near.at[1][t]);
      float dq = d.dq[t] * first_decay, ka = d.ka[t] * first_decay;
#pragma unroll
      for (int u = 0; u < t; ++u) {
        dq = (dq + dp[u] * k[u]) * decay[u + 1];
        ka = (ka + dn[u] * k[u]) * decay[u + 1];
        d.kb[u] = (d.kb[u] + dp[u] * q[t] - dn[u] * k[t]) * decay[t];
      }
      // A token's product with itself has no decay, so it must not round the terms.
      terms[t] = q[t] * dq - k[t] * (ka + d.kb[t]);
      d.dq[t] = dq + dp[t] * k[t];
      d.kb[t] += dp[t] * q[t] - ka;
    }
    return terms;
  }

  // Takes dg back through the gate.
  TERCET_DEVICE void write_gates(Octet dg) const {
    dg.transform([&](float x, int t) { return t < live_ ? x : 0; });
    const float d_a_log = gate_.backward(raw_gates(), shift_, dg);
    float d_bias = 0;
#pragma unroll
    for (const float x : dg.values) d_bias += x;
    const float2 sums{gpu::sum_lanes<4>(d_bias), gpu::sum_lanes<4>(d_a_log)};
    if (place_.lane() % 4 == 0) shared_.sums[place_.half()][place_.channel(row_)] = sums;
    if (!wide_gates()) return store(dg, shared_.g);
    for_each_wide(TokenTensors::kDg, [&](float& to, int t) { to = dg[t]; });
  }

  [[nodiscard]] TERCET_DEVICE bool wide_gates() const { return p_.gate_dtype == DType::kFloat32; }

  [[nodiscard]] TERCET_DEVICE Octet raw_gates() const {
    if (!wide_gates()) return load(shared_.g);
    Octet g;
    for_each_wide(TokenTensors::kG, [&](const float& from, int t) { g[t] = from; });
    return g;
  }

  // Calls visit(element, position) for the strip's live elements of an fp32 tensor.
  template <class Visit>
  TERCET_DEVICE void for_each_wide(TokenTensors::Name name, Visit visit) const {
    std::byte* element = work_.row(tensors_, name, kRunTokens * place_.run());
    element += sizeof(float) * place_.channel(row_);
#pragma unroll
    for (int t = 0; t < kRunTokens; ++t) {
      if (t < live_) visit(*reinterpret_cast<float*>(element), t);
      element += tensors_.rows[name].row_stride;
    }
  }

  [[nodiscard]] TERCET_DEVICE uint32_t address(Tile128& tile) const {
    const int row = kHalfTokens * place_.half() + place_.lane();
    return gpu::shared_address(&tile[place_.warp() / 4].chunk(row, place_.warp() % 4 * 2 + row_));
  }

  [[nodiscard]] TERCET_DEVICE Octet load(Tile128& from) const {
    const gpu::Fragment f = gpu::ldmatrix<true>(address(from));
    return gpu::widen<T, kRunTokens>({f.pairs[0], f.pairs[1], f.pairs[2], f.pairs[3]});
  }

  TERCET_DEVICE void store(const Octet& x, Tile128& to) const {
    const uint4 bits = gpu::narrow<T>(x);
    gpu::stmatrix<true>(address(to), {bits.x, bits.y, bits.z, bits.w});
  }

  const BackwardParams& p_;
  const TokenTensors& tensors_;
  const Work& work_;
  ChunkStorage& shared_;
  const HeadGate& gate_;
  float shift_;
  int row_;
  Place place_;
  int live_ = work_.tokens.length() - kRunTokens * place_.run();
};

}  // namespace tercet::kda::sm90
