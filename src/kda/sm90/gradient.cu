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
// block to block on the tensor cores, then from token to token in fp32.
//
// Most terms of dg cancel, and must do so exactly, or their rounding would swamp a strong decay's
// small gradient. So dP_ii stays out, and the terms between blocks are counted with the same
// rounded operands on both sides.
//
// A block takes items of one chunk and head in turn; each of its two warpgroups has 64 channels.
// While it computes, the next item's states are on their way. chunk.cuh has the layout.
#include <algorithm>

#include "cuda/launch.cuh"
#include "kda/sm90/chunk.cuh"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

// A thread's two channels of its block's 16 tokens, placed as in an accumulator.
using Values = Accumulator<kChunkTokens>;

TERCET_DEVICE constexpr int place(int row, int position) {
  return position / 2 * 4 + row * 2 + position % 2;
}

TERCET_DEVICE int own_block() { return lane_index() % 4; }

// The sum over the lanes of earlier blocks.
TERCET_DEVICE float sum_before(float x) {
  float sum = 0;
#pragma unroll
  for (int block = 0; block < kBlocks - 1; ++block) {
    const float other = __shfl_sync(kAllLanes, x, block, kBlocks);
    sum += block < own_block() ? other : 0;
  }
  return sum;
}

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
  return __shfl_sync(kAllLanes, own, quad / 2, 4);
}

// Starts d = a b over all 128 value channels.
template <class T, bool kDownA, bool kDownB>
TERCET_DEVICE void over_values(Values& d, Operand<kDownA> a, Operand<kDownB> b) {
  multiply<T, Into::kReplace>(d, a, b);
  multiply<T>(d, a + 1, b + 1);
}

// Turns the first warpgroup's dO R^T into dP, and the second's Y R^T into dN and dbeta.
template <class T>
TERCET_DEVICE void publish_scores(const BackwardParams& p, const Work& work, Values& scores,
                                  int group, ChunkStorage& shared) {
  const int quad = lane_index() / 4, row_block = quad / 2;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int position = warp_index() % 4 * 4 + row * 2 + quad % 2;
    const int token = row_block * kBlockTokens + position;
    const float beta = shared.beta[token], d_beta = diagonal(scores, row) * beta_slope(p, beta);
    if (group == 1 && own_block() == 0 && token < work.chunk.span.length()) {
      if (p.beta_dtype == DType::kFloat32) {
        p.d_beta.at<float>(work.chunk.span[token])[work.head] = d_beta;
      } else {
        p.d_beta.at<T>(work.chunk.span[token])[work.head] = static_cast<T>(d_beta);
      }
    }
    auto columns = load_floats<kBlockTokens>(shared.beta + own_block() * kBlockTokens);
    const float factor = group == 0 ? p.scale : -beta;
    columns.transform([&](float other, int j) { return scores[place(row, j)] * other * factor; });
    if (own_block() == row_block) store_floats(shared.near[row_block].at[group][position], columns);
#pragma unroll
    for (int j = 0; j < kBlockTokens; ++j) {
      scores[place(row, j)] = own_block() < row_block ? columns[j] : 0;
    }
  }
  RegisterPanel::round<T>(scores).store(shared.far[group]);
  fence_proxy_async();
}

// dq, ka and kb on their way from the states' terms to the results.
template <class T>
class KeyGradients {
 public:
  TERCET_DEVICE KeyGradients(ChunkStorage& shared, int group) : shared_(shared), group_(group) {}

  TERCET_DEVICE void start_state_terms() {
    const auto state = down(shared_.state[group_][0]);
    begin();
    over_values<T>(dq_, state, across(shared_.d_out.halves[0]));
    over_values<T>(ka_, state, across(shared_.solved.halves[0]));
    over_values<T>(kb_, down(shared_.d_state[group_][0]), across(shared_.errors.halves[0]));
    wgmma_commit();
  }

  TERCET_DEVICE void finish_state_terms(float scale) {
    await(dq_, ka_, kb_);
    const auto beta = load_floats<kBlockTokens>(shared_.beta + own_block() * kBlockTokens);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      dq_[i] *= scale;
      ka_[i] *= -beta[own_column(i)];
      kb_[i] *= beta[own_column(i)];
    }
  }

  // Leaves dq, dk and dg in shared memory. `overlap` is the sum of S dS over the values.
  TERCET_DEVICE void finish_chunk(const float (&overlap)[2]) {
    const Ends ends = decay_to_ends();
    const float first[2] = {first_gate(ends, 0, overlap[0]), first_gate(ends, 1, overlap[1])};
    add_other_blocks(ends);
    const Own own = load_own();  // again, for want of registers
    note_rounding(own);
    add_own_block(own);

    RegisterPanel::round<T>(dq_).template store<true>(shared_.q.halves[group_]);
    RegisterPanel::round<T>(kb_).template store<true>(shared_.k.halves[group_]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float before[kBlockTokens + 1] = {};
#pragma unroll
      for (int t = 0; t < kBlockTokens; ++t) before[t + 1] = before[t] + ka_[place(row, t)];
      const float start = first[row] - sum_before(before[kBlockTokens]);
#pragma unroll
      for (int t = 0; t < kBlockTokens; ++t) gate(place(row, t)) = start - before[t];
    }
  }

 private:
  struct Own {
    RegisterPanel q, k;
    Values decays;

    // Calls visit(i, decay from before the block to the token, decay from it to the block's end),
    // and returns the decay over the block.
    template <class Visit>
    TERCET_DEVICE float for_each(int row, Visit visit) const {
      float after[kBlockTokens], before = 1;
      after[kBlockTokens - 1] = 1;
#pragma unroll
      for (int t = kBlockTokens - 1; t > 0; --t) after[t - 1] = after[t] * decays[place(row, t)];
#pragma unroll
      for (int t = 0; t < kBlockTokens; ++t) {
        before *= decays[place(row, t)];
        visit(place(row, t), before, after[t]);
      }
      return before;
    }
  };

  // The block's Qe, Ke and Kf, and every block's decay.
  struct Ends {
    RegisterPanel qe, ke, kf;
    float decay[kBlocks][2];
  };

  [[nodiscard]] TERCET_DEVICE float& gate(int i) const {
    const int channel = warp_index() * 16 + fragment_row(lane_index(), i);
    return shared_.gates[own_block()].at[own_column(i)][channel];
  }

  [[nodiscard]] TERCET_DEVICE Own load_own() const {
    Own own{RegisterPanel::load<true>(shared_.q.halves[group_]),
            RegisterPanel::load<true>(shared_.k.halves[group_])};
#pragma unroll
    for (int i = 0; i < 32; ++i) own.decays[i] = gate(i);
    return own;
  }

  [[nodiscard]] TERCET_DEVICE Ends decay_to_ends() const {
    const Own own = load_own();
    Values qe, ke, kf;
    Ends ends;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = own.for_each(row, [&](int i, float before, float after) {
        qe[i] = own.q.template at<T>(i) * before;
        ke[i] = own.k.template at<T>(i) * before;
        kf[i] = own.k.template at<T>(i) * after;
      });
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ends.decay[block][row] = __shfl_sync(kAllLanes, total, block, kBlocks);
      }
    }
    ends.qe = RegisterPanel::round<T>(qe);
    ends.ke = RegisterPanel::round<T>(ke);
    ends.kf = RegisterPanel::round<T>(kf);
    return ends;
  }

  // dg_0: everything that the entering state does passes the first token's gate.
  [[nodiscard]] TERCET_DEVICE float first_gate(const Ends& ends, int row, float overlap) const {
    float reads = 0;
#pragma unroll
    for (int t = 0; t < kBlockTokens; ++t) {
      const int i = place(row, t);
      reads += ends.qe.template at<T>(i) * dq_[i] + ends.ke.template at<T>(i) * ka_[i];
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      reads *= block < own_block() ? ends.decay[block][row] : 1;
      overlap *= ends.decay[block][row];
    }
    return sum_lanes<kBlocks>(reads) + overlap;
  }

  static TERCET_DEVICE RegisterPanel only_block(int block, RegisterPanel panel) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      uint32_t& pair = panel.steps[i / 4].pairs[i % 4];
      pair = own_block() == block ? pair : 0;
    }
    return panel;
  }

  // Brings dq and ka to the start of their block, and kb to its end.
  TERCET_DEVICE void add_other_blocks(const Ends& ends) {
#pragma unroll
    for (int earlier = 0; earlier < kBlocks - 1; ++earlier) {
      const int later = kBlocks - 1 - earlier;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float forwards = own_block() > earlier ? ends.decay[earlier][own_row(i)] : 1;
        dq_[i] *= forwards;
        ka_[i] *= forwards;
        kb_[i] *= own_block() < later ? ends.decay[later][own_row(i)] : 1;
      }
      RegisterPanel kf = only_block(earlier, ends.kf);
      RegisterPanel qe = only_block(later, ends.qe), ke = only_block(later, ends.ke);
      begin(dq_, ka_, kb_, kf, qe, ke);
      multiply<T>(dq_, kf, across(shared_.far[0]));
      multiply<T>(ka_, kf, across(shared_.far[1]));
      multiply<T>(kb_, qe, down(shared_.far[0]));
      multiply<T>(kb_, ke, down(shared_.far[1]));
      finish(dq_, ka_, kb_);
    }
  }

  // What the operands' rounding adds to each token's term of dg. It waits in the decay's place.
  TERCET_DEVICE void note_rounding(const Own& own) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      own.for_each(row, [&](int i, float before, float after) {
        const float q = own.q.template at<T>(i), k = own.k.template at<T>(i);
        const float3 exact{q * before, k * before, k * after};
        const float2 reads = unpack<T>(pack<T>(exact.x, exact.y));
        const float write = unpack<T>(pack<T>(0, exact.z)).y;
        gate(i) = (reads.x - exact.x) * dq_[i] + (reads.y - exact.y) * ka_[i] -
                  (write - exact.z) * kb_[i];
      });
    }
    __syncwarp();
  }

  // Ends with dk in kb, and each token's term of dg in ka.
  TERCET_DEVICE void add_own_block(const Own& own) {
    const NearScores& near = shared_.near[own_block()];
#pragma unroll
    for (int t = kBlockTokens - 1; t >= 0; --t) {
      const auto dp = load_floats<kBlockTokens>(near.at[0][t]);
      const auto dn = load_floats<kBlockTokens>(near.at[1][t]);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int i = place(row, t);
        const float q = own.q.template at<T>(i), k = own.k.template at<T>(i);
        float dq = dq_[i] * own.decays[place(row, 0)], ka = ka_[i] * own.decays[place(row, 0)];
#pragma unroll
        for (int u = 0; u < t; ++u) {
          const int j = place(row, u);
          const float key = own.k.template at<T>(j), next_decay = own.decays[place(row, u + 1)];
          dq = (dq + dp[u] * key) * next_decay;
          ka = (ka + dn[u] * key) * next_decay;
          kb_[j] = (kb_[j] + dp[u] * q + dn[u] * k) * own.decays[i];
        }
        ka_[i] = gate(i) + q * dq + k * (ka - kb_[i]);
        dq_[i] = dq + dp[t] * k;
        kb_[i] += ka + dp[t] * q;
      }
    }
  }

  ChunkStorage& shared_;
  int group_;
  Values dq_, ka_, kb_;
};

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 1)
    chunk_gradients(const __grid_constant__ BackwardParams p,
                    const __grid_constant__ GradientScratch scratch) {
  auto& shared = shared_storage<ChunkStorage>();
  const int group = warpgroup_index();
  const auto rows = [&](const Work& work) { return ChunkRows<T>(p, scratch, work, shared); };
  const auto look_ahead = [&](int64_t item, Work& to) {
    const Work next = Work::from(p, item);
    if (thread_index() == 0) to = next;
    if (next.chunk) rows(next).fetch();
  };

  look_ahead(block_index(), shared.work[0]);
  __syncthreads();
  for (int turn = 0; shared.work[turn].chunk; turn ^= 1) {
    const Work& work = shared.work[turn];
    const auto raw = rows(work).read();
    cp_async_wait<0>();
    fence_proxy_async();
    __syncthreads();

    Values scores, states;
    begin();
    over_values<T>(scores, across((group == 0 ? shared.d_out : shared.solved).halves[0]),
                   across(shared.errors.halves[0]));
    over_values<T>(states, down(shared.state[group][0]), down(shared.d_state[group][0]));
    wgmma_commit();
    rows(work).activate(raw);
    await(scores, states);
    const float overlap[2] = {diagonal(states, 0), diagonal(states, 1)};
    KeyGradients<T> gradients(shared, group);
    gradients.start_state_terms();
    __syncthreads();  // beta is there

    publish_scores<T>(p, work, scores, group, shared);
    rows(work).write_dv();
    gradients.finish_state_terms(p.scale);
    __syncthreads();  // the scores are there, and the first products' operands are free

    look_ahead(int64_t{work.item} + gridDim.x, shared.work[turn ^ 1]);
    gradients.finish_chunk(overlap);
    const auto raw_again = rows(work).read();
    __syncthreads();
    rows(work).write_gradients(raw_again);
  }
}

}  // namespace

void gradients(const BackwardParams& p, const GradientScratch& scratch, const Launch& launch) {
  const int blocks = std::min(Checkpoints::chunks(p).count() * p.heads, launch.multiprocessors());
  gpu::with_half_type(p.dtype, [&]<class T>() {
    gpu::enqueue(launch, chunk_gradients<T>, {blocks, kChunkThreads, sizeof(ChunkStorage)}, p,
                 scratch);
  });
}

}  // namespace tercet::kda::sm90
