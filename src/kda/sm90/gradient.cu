// KDA's gradients on Hopper, once the sweeps have left R, Y and the states at each chunk's ends.
// Chunks are then independent. With Z = beta R, dv = beta Y and D_ij the decay from token j to i:
//
//   dP_ij = s dO_i . Z_j      dN_ij = -dv_i . Z_j      dbeta_i = Y_i . R_i
//   dq_i = s E_i S dO_i  + sum_j dP_ij D_ij k_j
//   ka_i =  -E_i S dv_i  + sum_j dN_ij D_ij k_j
//   kb_j =   F_j dS Z_j  + sum_i D_ij (dP_ij q_i + dN_ij k_i)        dk = ka + kb
//   dg_t = dg_0 - sum_(j < t) q_j dq_j + k_j (ka_j - kb_j)
//
// The sums run by Horner's rule, so that only decays are multiplied and no gate can overflow: from
// run to run on the tensor cores, then from token to token in fp32.
//
// Most terms of dg cancel, and must do so exactly, or their rounding would swamp a strong decay's
// small gradient. So dP_ii stays out, and the terms between runs are counted with the same
// rounded operands on both sides.
//
// A block takes items of one chunk and head in turn; each of its two warpgroups has 64 channels.
// While it computes, the next item's states are on their way. chunk.cuh has the layout.
//
// Unrolled, the main loop would outgrow the instruction cache, so each part is a rolled loop.
#include <algorithm>

#include "cuda/launch.cuh"
#include "kda/sm90/chunk.cuh"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

using Values = Accumulator<kChunkTokens>;

// A thread has two channels, its rows, of one run in each half of the chunk.
TERCET_DEVICE int own_run(int half) { return 4 * half + lane_index() % 4; }

TERCET_DEVICE constexpr int place(int half, int row, int position) {
  return 16 * half + position / 2 * 4 + row * 2 + position % 2;
}

TERCET_DEVICE float from_quad_lane(float x, int lane) { return __shfl_sync(kAllLanes, x, lane, 4); }

// A square product's entry on the diagonal, in one of this thread's rows.
TERCET_DEVICE float diagonal(const Values& square, int row) {
  const int quad = lane_index() / 4;
  float own = 0;
#pragma unroll
  for (int warp = 0; warp < 4; ++warp) {
    const float either =
        quad % 2 == 0 ? square[8 * warp + 6 * row] : square[8 * warp + 6 * row + 1];
    own = warp == warp_index() % 4 ? either : own;
  }
  return from_quad_lane(own, quad / 2);
}

// Starts d = a b over all 128 value channels.
template <class T, bool kDownA, bool kDownB>
TERCET_DEVICE void over_values(Values& d, Operand<kDownA> a, Operand<kDownB> b) {
  multiply<T, Into::kReplace>(d, a, b);
  multiply<T>(d, a + 1, b + 1);
}

// Shares out dP or dN: between runs for the tensor cores, and within them in fp32.
template <class T>
TERCET_DEVICE void publish_scores(Values& scores, int which, ChunkStorage& shared) {
  const int quad = lane_index() / 4, warp = warp_index() % 4, row_run = warp / 2 * 4 + quad / 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2, row = i % 2;
    Octet run;
    run.transform([&](float /*old*/, int t) { return scores[place(half, row, t)]; });
    float* near = shared.near[row_run].at[which][warp % 2 * 4 + row * 2 + quad % 2];
    if (own_run(half) == row_run) store_floats(near, run);
  }
  RegisterPanel far = RegisterPanel::round<T>(scores);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    uint32_t& pair = far.steps[i / 4].pairs[i % 4];
    pair = own_run(i / 8) < row_run ? pair : 0;
  }
  far.store(shared.far[which]);
  fence_proxy_async();
}

// One channel of one run.
template <class T>
class Strip {
 public:
  Octet q, k, decay;
  Octet before;  // the decay from before the run to each token
  Octet after;   // and from each token to the run's end

  TERCET_DEVICE Strip(ChunkStorage& shared, int half, int row)
      : shared_(shared), half_(half), row_(row) {
    q = load(shared.q);
    k = load(shared.k);
    decay.transform([&](float /*old*/, int t) { return gate(t); });
    before.transform(
        [&](float /*old*/, int t) { return t == 0 ? decay[0] : before[t - 1] * decay[t]; });
    after[kRunTokens - 1] = 1;
#pragma unroll
    for (int t = kRunTokens - 1; t > 0; --t) after[t - 1] = after[t] * decay[t];
  }

  [[nodiscard]] TERCET_DEVICE float total() const { return before[kRunTokens - 1]; }

  // The operands between runs.
  [[nodiscard]] TERCET_DEVICE Octet qe() const { return product(q, before); }
  [[nodiscard]] TERCET_DEVICE Octet ke() const { return product(k, before); }
  [[nodiscard]] TERCET_DEVICE Octet kf() const { return product(k, after); }

  [[nodiscard]] TERCET_DEVICE Octet of(const Values& values) const {
    Octet own;
    own.transform([&](float /*old*/, int t) {
      const float first = row_ == 0 ? values[place(0, 0, t)] : values[place(0, 1, t)];
      const float second = row_ == 0 ? values[place(1, 0, t)] : values[place(1, 1, t)];
      return half_ == 0 ? first : second;
    });
    return own;
  }

  [[nodiscard]] TERCET_DEVICE float& gate(int position) const {
    const int channel = warp_index() * 16 + row_ * 8 + lane_index() / 4;
    return shared_.gates[own_run(half_)].at[position][channel];
  }

  TERCET_DEVICE void store(const Octet& x, TokenTile& to) const {
    const uint4 bits = narrow<T>(x);
    stmatrix<true>(address(to), {bits.x, bits.y, bits.z, bits.w});
  }

 private:
  static TERCET_DEVICE Octet product(Octet a, const Octet& b) {
    a.transform([&](float x, int t) { return x * b[t]; });
    return a;
  }

  [[nodiscard]] TERCET_DEVICE uint32_t address(TokenTile& tile) const {
    Panel& panel = tile.halves[warp_index() / 4];
    return shared_address(&panel.chunk(32 * half_ + lane_index(), warp_index() % 4 * 2 + row_));
  }

  [[nodiscard]] TERCET_DEVICE Octet load(TokenTile& from) const {
    const Fragment f = ldmatrix<true>(address(from));
    return widen<T, kRunTokens>({f.pairs[0], f.pairs[1], f.pairs[2], f.pairs[3]});
  }

  ChunkStorage& shared_;
  int half_, row_;
};

// Half of a chunk's Qe, Ke or Kf, as the left operand of two steps.
template <class T>
struct HalfOperand {
  Fragment steps[2];

  TERCET_DEVICE void set_row(int row, const Octet& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      steps[i / 2].pairs[i % 2 * 2 + row] = pack<T>(x[2 * i], x[2 * i + 1]);
  }

  // Zero outside the run of one lane in each quad.
  [[nodiscard]] TERCET_DEVICE HalfOperand only(int quad_lane) const {
    HalfOperand run;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      run.steps[i / 4].pairs[i % 4] = lane_index() % 4 == quad_lane ? steps[i / 4].pairs[i % 4] : 0;
    }
    return run;
  }

  template <bool kDown>
  TERCET_DEVICE void multiply(Values& d, Operand<kDown> scores, int half) const {
    wgmma<T, true, kDown>(d, steps[0], scores.step(2 * half));
    wgmma<T, true, kDown>(d, steps[1], scores.step(2 * half + 1));
  }

  friend TERCET_DEVICE void pin(HalfOperand& operand) {
    gpu::pin(operand.steps[0].pairs);
    gpu::pin(operand.steps[1].pairs);
  }
};

// dq, ka and kb, on their way from the states' terms to the results.
struct KeyGradients {
  Values dq, ka, kb;
};

template <class T>
TERCET_DEVICE Octet rounded(const Octet& x) {
  return widen<T, kRunTokens>(narrow<T>(x));
}

// dg_0 of each row, from the sum of S dS over the values: all that the entering state does passes
// the first token's gate.
template <class T>
TERCET_DEVICE float2 first_gates(const KeyGradients& d, float2 sums, ChunkStorage& shared) {
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const Strip<T> strip(shared, 1 - i / 2, i % 2);
    const float reads =
        rounded<T>(strip.qe()).dot(strip.of(d.dq)) + rounded<T>(strip.ke()).dot(strip.of(d.ka));
    float sum = sums.x;
#pragma unroll
    for (int lane = 3; lane >= 0; --lane) sum = from_quad_lane(reads + strip.total() * sum, lane);
    sums = {sums.y, sum};
  }
  return sums;
}

// Brings dq and ka to the start of their run, and kb to its end.
template <class T>
TERCET_DEVICE void add_other_runs(KeyGradients& d, ChunkStorage& shared) {
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    HalfOperand<T> kf, qe, ke;
    float earlier_total[2], later_total[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Strip<T> earlier(shared, half, row), later(shared, 1 - half, row);
      kf.set_row(row, earlier.kf());
      qe.set_row(row, later.qe());
      ke.set_row(row, later.ke());
      earlier_total[row] = earlier.total();
      later_total[row] = later.total();
    }
#pragma unroll 1
    for (int lane = 0; lane < 4 - half; ++lane) {
      const int earlier = 4 * half + lane, later = kRuns - 1 - earlier;
      const float forwards[2] = {from_quad_lane(earlier_total[0], lane),
                                 from_quad_lane(earlier_total[1], lane)};
      const float backwards[2] = {from_quad_lane(later_total[0], 3 - lane),
                                  from_quad_lane(later_total[1], 3 - lane)};
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float factor = own_run(i / 16) > earlier ? forwards[own_row(i)] : 1;
        d.dq[i] *= factor;
        d.ka[i] *= factor;
        d.kb[i] *= own_run(i / 16) < later ? backwards[own_row(i)] : 1;
      }
      HalfOperand<T> keys = kf.only(lane), queries = qe.only(3 - lane), readers = ke.only(3 - lane);
      begin(d.dq, d.ka, d.kb, keys, queries, readers);
      keys.multiply(d.dq, across(shared.far[0]), half);
      keys.multiply(d.ka, across(shared.far[1]), half);
      queries.multiply(d.kb, down(shared.far[0]), 1 - half);
      readers.multiply(d.kb, down(shared.far[1]), 1 - half);
      finish(d.dq, d.ka, d.kb);
    }
  }
}

// Leaves dq, dk and dg in shared memory. `starts` is each row's dg at the chunk's first token.
template <class T>
TERCET_DEVICE void add_own_runs(const KeyGradients& d, float2 starts, ChunkStorage& shared) {
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const Strip<T> strip(shared, i / 2, i % 2);
    const Octet &q = strip.q, &k = strip.k, &decay = strip.decay;
    Octet dq = strip.of(d.dq), ka = strip.of(d.ka), kb = strip.of(d.kb);

    // Each token's term of dg. It starts as what the operands' rounding adds.
    const Octet qe = strip.qe(), ke = strip.ke(), kf = strip.kf();
    const Octet used_qe = rounded<T>(qe), used_ke = rounded<T>(ke), used_kf = rounded<T>(kf);
    Octet terms;
    terms.transform([&](float /*old*/, int t) {
      return (used_qe[t] - qe[t]) * dq[t] + (used_ke[t] - ke[t]) * ka[t] -
             (used_kf[t] - kf[t]) * kb[t];
    });

    const RunScores& near = shared.near[own_run(i / 2)];
#pragma unroll
    for (int t = kRunTokens - 1; t >= 0; --t) {
      const Octet dp = load_floats<kRunTokens>(near.at[0][t]),
                  dn = load_floats<kRunTokens>(near.at[1][t]);
      dq[t] *= decay[0];
      ka[t] *= decay[0];
#pragma unroll
      for (int u = 0; u < t; ++u) {
        dq[t] = (dq[t] + dp[u] * k[u]) * decay[u + 1];
        ka[t] = (ka[t] + dn[u] * k[u]) * decay[u + 1];
        kb[u] = (kb[u] + dp[u] * q[t] + dn[u] * k[t]) * decay[t];
      }
      terms[t] += q[t] * dq[t] + k[t] * (ka[t] - kb[t]);
      dq[t] += dp[t] * k[t];
      kb[t] += ka[t] + dp[t] * q[t];
    }
    strip.store(dq, shared.q);
    strip.store(kb, shared.k);

    terms.transform([&](float term, int t) { return t == 0 ? term : terms[t - 1] + term; });
    float next = starts.x, start = next;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      next -= from_quad_lane(terms[kRunTokens - 1], lane);
      start = lane < lane_index() % 4 ? next : start;
    }
#pragma unroll
    for (int t = 0; t < kRunTokens; ++t) strip.gate(t) = t == 0 ? start : start - terms[t - 1];
    starts = {starts.y, next};
  }
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 1)
    chunk_gradients(const __grid_constant__ BackwardParams p,
                    const __grid_constant__ GradientScratch scratch,
                    const __grid_constant__ TokenTensors tensors) {
  auto& shared = shared_storage<ChunkStorage>();
  const int group = warpgroup_index();
  const auto rows = [&](const Work& work) { return ChunkRows<T>(p, tensors, work, shared); };
  const auto fetch = [&](const Work& work) {
    return work.tokens.length() > 0 ? rows(work).fetch() : 0;
  };
  const auto publish_beta = [&](float raw) {
    if (thread_index() < kChunkTokens) shared.beta[thread_index()] = activate_beta(p, raw);
    __syncthreads();
  };

  if (warp_index() == 0) shared.work[0].find(p, scratch, tensors, block_index());
  __syncthreads();
  publish_beta(fetch(shared.work[0]));
  for (int turn = 0; shared.work[turn].tokens.length() > 0; turn ^= 1) {
    Work &work = shared.work[turn], &next = shared.work[turn ^ 1];
    cp_async_wait<0>();
    rows(work).apply_beta();
    fence_proxy_async();
    __syncthreads();

    // The first warpgroup's scores are dP, and the second's dN.
    Values scores, states;
    KeyGradients d;
    const auto state = down(shared.states[0][group][0]), d_state = down(shared.states[1][group][0]);
    const auto d_out = across(shared.d_out.halves[0]), updates = across(shared.updates.halves[0]);
    const auto d_values = across(shared.d_values.halves[0]);
    begin();
    over_values<T>(scores, group == 0 ? d_out : d_values, updates);
    over_values<T>(states, state, d_state);
    over_values<T>(d.dq, state, d_out);
    over_values<T>(d.ka, state, d_values);
    over_values<T>(d.kb, d_state, updates);
    wgmma_commit();
    if (uniform(warp_index()) == 0) next.find(p, scratch, tensors, int64_t{work.item} + gridDim.x);
    rows(work).activate();
    await(scores, states, d.dq, d.ka, d.kb);
    publish_scores<T>(scores, group, shared);
    const float2 overlaps{diagonal(states, 0), diagonal(states, 1)};
    __syncthreads();  // also, the first products' operands are free

    const float next_beta = fetch(next);
    const float2 starts = first_gates<T>(d, overlaps, shared);
    add_other_runs<T>(d, shared);
    add_own_runs<T>(d, starts, shared);
    publish_beta(next_beta);
    rows(work).write_gradients(scratch.sums);
  }
}

}  // namespace

void gradients(const BackwardParams& p, const GradientScratch& scratch, const Launch& launch) {
  const int blocks = std::min(Checkpoints::chunks(p).count() * p.heads, launch.multiprocessors());
  gpu::with_half_type(p.dtype, [&]<class T>() {
    gpu::enqueue(launch, chunk_gradients<T>, {blocks, kChunkThreads, sizeof(ChunkStorage)}, p,
                 scratch, TokenTensors(p, scratch));
  });
}

}  // namespace tercet::kda::sm90
