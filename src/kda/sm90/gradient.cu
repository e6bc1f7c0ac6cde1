// KDA's gradients on Hopper, once the sweeps have left R, Y and the states at each chunk's ends.
// Chunks are then independent. Here q holds the scale and k holds beta. With D_ij the decay from
// token j to i, E from before the chunk and F to its end:
//
//   dP_ij = dO_i . R_j      dN_ij = Y_i . R_j      dbeta_i = dN_ii      dv_i = beta_i Y_i
//   dq_i = E_i S dO_i + sum_(j <= i) dP_ij D_ij k_j
//   ka_i = E_i S Y_i  + sum_(j < i)  dN_ij D_ij k_j
//   kb_j = F_j dS R_j + sum_i D_ij (dP_ij q_i - dN_ij k_i)        dk = kb - ka
//
// The sums run by Horner's rule, so that only decays are multiplied and no gate can overflow. The
// chunk is halved three times. At each level the tensor cores add the pairs of tokens that it
// parts, in fp16 (gains.cuh), and strip.cuh does those within a run of 8 in fp32.
//
// dg_t is the sum of the terms above, times their q or k, that pass token t's gate. Taken as a
// difference of running sums it would drown in their rounding under strong decay. So each level
// adds to a group just the terms that pass over it on their way to or from its sibling.
//
// A block takes items of one chunk and head in turn, and copies the next while it computes.
#include <algorithm>

#include "cuda/launch.cuh"
#include "kda/sm90/gains.cuh"
#include "kda/sm90/square.cuh"
#include "kda/sm90/strip.cuh"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

using Reads = Accumulator<2 * kHalfTokens>;  // dq, then ka
using Writes = Accumulator<kHalfTokens>;     // kb

// Each level joins two groups of tokens.
enum Level : uint8_t { kRuns, kPairs, kHalves };

TERCET_DEVICE int channel_half() { return uniform(fresh_thread() / kWarpgroupThreads) & 1; }
TERCET_DEVICE int token_half() { return uniform(fresh_thread() / (kChunkThreads / 2)); }

// These start d = a b^T over all 128 value channels.
template <class T, int kCount>
TERCET_DEVICE void over_values(float (&d)[kCount], Operand<false> a, Operand<false> b) {
  multiply<T, Into::kReplace>(d, a, b);
  multiply<T>(d, a + 1, b + 1);
}

template <class T, int kCount>
TERCET_DEVICE void over_values(float (&d)[kCount], StateTile& a, int key_half, Operand<false> b) {
  const auto keys = [&](int step) { return shared_address(&a.at(16 * step, 8 * key_half)); };
  wgmma_unswizzled<T, false>(d, keys(0), b.step(0));
#pragma unroll
  for (int step = 1; step < 8; ++step) {
    wgmma_unswizzled<T, true>(d, keys(step), (b + step / 4).step(step % 4));
  }
}

// Shares out a warpgroup's quarter of dP and dN: to the levels that part its pairs, and the rest to
// the runs in fp32.
TERCET_DEVICE void publish(const Accumulator<kHalfTokens>& scores, float gain,
                           ChunkStorage& shared) {
  const Place place;
  const int quad = place.lane() / 4, row_run = quad / 2, column_run = place.lane() % 4;
  Accumulator<kHalfTokens> scaled;
#pragma unroll
  for (int i = 0; i < kHalfTokens / 2; ++i) scaled[i] = scores[i] * gain;
  const auto store = [&](Panel& to, int side, bool parted) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const int row = place.warp() % 4 * 16 + place.lane() % 16;
      stmatrix(shared_address(&to.chunk(row, 4 * side + 2 * step + place.lane() / 16)),
               parted ? round_fragment<fp16>(scaled + 8 * step) : Fragment{});
    }
  };
  if (channel_half() == 1) {
    if (token_half() == 0) store(shared.between_halves.scores, 0, true);
    return;
  }
  store(shared.between_pairs, place.half(), row_run / 2 > column_run / 2);
  store(shared.between_runs, place.half(), row_run == column_run + 1 && row_run % 2 == 1);
  if (row_run != column_run) return;
  auto& near = shared.near[place.run()].at[place.warp() / 2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    store_floats(near[place.warp() % 2 * 4 + 2 * row + quad % 2], row_of(scores, row));
  }
}

// A thread's two strips as the left operand of a product.
struct RunOperand {
  uint32_t pairs[8];

  TERCET_DEVICE void set(int row, const Octet& x) {
#pragma unroll
    for (int t = 0; t < kRunTokens; t += 2) pairs[t + row] = pack<fp16>(x[t], x[t + 1]);
  }

  [[nodiscard]] TERCET_DEVICE Octet row(int row) const {
    return widen<fp16, kRunTokens>({pairs[row], pairs[row + 2], pairs[row + 4], pairs[row + 6]});
  }

  [[nodiscard]] TERCET_DEVICE RunOperand times(const float (&by_row)[2]) const {
    RunOperand product;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      product.pairs[i] = multiply_pairs<fp16>(pairs[i], pack<fp16>(by_row[i % 2], by_row[i % 2]));
    }
    return product;
  }

  template <int kCount, bool kDown>
  TERCET_DEVICE void multiply(float (&d)[kCount], Operand<kDown> scores, int first_step) const {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const uint32_t* own = pairs + 4 * step;
      wgmma<fp16, true, kDown>(d, {own[0], own[1], own[2], own[3]}, scores.step(first_step + step));
    }
  }

  TERCET_DEVICE void store(uint4 (&to)[2][kChunkThreads / 2], int slot) const {
    to[0][slot] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    to[1][slot] = {pairs[4], pairs[5], pairs[6], pairs[7]};
  }

  static TERCET_DEVICE RunOperand load(const uint4 (&from)[2][kChunkThreads / 2], int slot) {
    const uint4 a = from[0][slot], b = from[1][slot];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }
};

// A thread's sums on their way from the states' terms down to its own run.
template <class T>
class Descent {
 public:
  // The sums hold the states' terms, once those have been awaited.
  TERCET_DEVICE Descent(Reads& reads, Writes& writes, ChunkStorage& shared)
      : reads_(reads), writes_(writes), shared_(shared) {}

  // S . dS in each channel, over half of the values.
  TERCET_DEVICE void find_overlaps() {
    const Place place;
    float products[8] = {};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto load = [&](int end) {
        const int value = 64 * place.half() + 16 * step + place.lane() / 16 * 8 + place.lane() % 8;
        const int octet = 2 * place.warp() + place.lane() / 8 % 2;
        return ldmatrix<true>(shared_address(&shared_.states[end].at(value, octet)));
      };
      multiply_square<T>(products, load(0), load(1));
    }
    passing_[0] = diagonal(products, place.lane());
    passing_[1] = diagonal(products + 6, place.lane());
  }

  TERCET_DEVICE void set_row(int row, const Strip<T>& strip) {
    const float gain = shared_.gains.operands;
    Octet before, after, qe, ke, kf;
    before.transform([&](float /*old*/, int t) {
      return t == 0 ? gain * strip.decay[0] : before[t - 1] * strip.decay[t];
    });
    after[kRunTokens - 1] = gain;
#pragma unroll
    for (int t = kRunTokens - 1; t > 0; --t) after[t - 1] = after[t] * strip.decay[t];
    qe.transform([&](float /*old*/, int t) { return strip.q[t] * before[t]; });
    ke.transform([&](float /*old*/, int t) { return -strip.k[t] * before[t]; });
    kf.transform([&](float /*old*/, int t) { return strip.k[t] * after[t]; });
    qe_.set(row, qe);
    ke_.set(row, ke);
    kf_.set(row, kf);
    // These pass the most gates, so they are found before their factors are rounded.
    state_terms_[row] = token_half() == 1
                            ? qe.dot(row_of(reads_, row)) + ke.dot(row_of(reads_ + 16, row))
                            : kf.dot(row_of(writes_, row));
    run_decay_[row] = before[kRunTokens - 1] * rcp(gain);
    sibling_decay_[kRuns][row] = __shfl_xor_sync(kAllLanes, run_decay_[row], 1);
    sibling_decay_[kPairs][row] = __shfl_xor_sync(kAllLanes, group_decay(kPairs, row), 2);
  }

  // Leaves what the other half of the tokens needs from this one.
  TERCET_DEVICE void offer() {
    const Place place;
    const bool later = token_half() == 1;
    const int slot = place.thread % (kChunkThreads / 2);
    const float inner[2] = {inner_decay(kHalves, later, 0), inner_decay(kHalves, later, 1)};
    auto& operands = shared_.between_halves.operands;
    facing(later).times(inner).store(operands[later ? 0 : 2], slot);
    if (later) ke_.times(inner).store(operands[1], slot);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float decay = group_decay(kHalves, row);
      const float crossing =
          sum_lanes<4>(state_terms_[row] * inner[row]) * rcp(shared_.gains.operands);
      if (place.lane() % 4 > 0) continue;
      shared_.crossings[later][place.channel(row)] = {decay, crossing + decay * passing_[row]};
    }
  }

  // Sums take the gain of the products when they first meet one, here or at the next level.
  TERCET_DEVICE void join_halves() {
    const Place place;
    const bool later = token_half() == 1;
    const int slot = place.thread % (kChunkThreads / 2);
    float decays[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float2 other = shared_.crossings[!later][place.channel(row)];
      passing_[row] = group_decay(kHalves, row) * (other.x * passing_[row] + other.y);
      decays[row] = other.x * shared_.gains.sums;
    }
    auto& [scores, operands] = shared_.between_halves;
    if (later) {
      auto keys = RunOperand::load(operands[2], slot);
      scale(reads_, decays);
      begin(reads_, keys.pairs);
      keys.multiply(reads_, across(scores), 0);
      finish(reads_);
    } else {
      auto queries = RunOperand::load(operands[0], slot);
      auto keys = RunOperand::load(operands[1], slot);
      scale(writes_, decays);
      begin(writes_, queries.pairs, keys.pairs);
      queries.multiply(writes_, down(scores), 0);
      keys.multiply(writes_, down(scores), 2);
      finish(writes_);
    }
    shared_.halves_joined.arrive();
  }

  // The scores are zero but for pairs that this level parts. So an earlier group's keys and a later
  // one's queries can share an operand.
  template <Level kLevel>
  TERCET_DEVICE void join(const Panel& scores) {
    const bool later = is_later(kLevel);
    RunOperand either = facing(later), keys = ke_;
    if (kLevel > kRuns) {
      const float inner[2] = {inner_decay(kLevel, later, 0), inner_decay(kLevel, later, 1)};
      either = either.times(inner);
      keys = keys.times(inner);
    }
    const int half = token_half();
    const float gain = kLevel == kPairs ? shared_.gains.sums : 1;
    float for_reads[2], for_writes[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      for_reads[row] = (later ? sibling_decay_[kLevel][row] : 1) * (half == 0 ? gain : 1);
      for_writes[row] = (later ? 1 : sibling_decay_[kLevel][row]) * (half == 0 ? 1 : gain);
    }
    scale(reads_, for_reads);
    scale(writes_, for_writes);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float own =
          outer_terms(either, keys, later, row) * rcp(shared_.gains.sums * shared_.gains.operands);
      passing_[row] += __shfl_xor_sync(kAllLanes, sum_lanes<1 << kLevel>(own), 1 << kLevel);
    }
    __syncwarp();  // or ptxas would move those sums in between the products
    begin(reads_, writes_, either.pairs, keys.pairs);
    either.multiply(reads_, across(scores), 2 * half);
    either.multiply(writes_, down(scores, kHalfTokens * half), 0);
    keys.multiply(writes_, down(scores, kHalfTokens * half), 2);
    finish(reads_, writes_);
  }

  [[nodiscard]] TERCET_DEVICE StripGradients gradients(int row) const {
    return {row_of(reads_, row), row_of(reads_ + 16, row), row_of(writes_, row),
            rcp(shared_.gains.sums), passing_[row]};
  }

 private:
  static TERCET_DEVICE bool is_later(int level) { return (fresh_lane() >> level & 1) != 0; }

  template <int kCount>
  static TERCET_DEVICE void scale(float (&values)[kCount], const float (&by_row)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= by_row[own_row(i)];
  }

  // The decay over the thread's own group at a level.
  [[nodiscard]] TERCET_DEVICE float group_decay(Level level, int row) const {
    float decay = run_decay_[row];
#pragma unroll
    for (int below = 0; below < kHalves; ++below) {
      if (below < level) decay *= sibling_decay_[below][row];
    }
    return decay;
  }

  // The decay between the thread's run and the side of its group that faces the sibling.
  [[nodiscard]] TERCET_DEVICE float inner_decay(Level level, bool later, int row) const {
    float decay = 1;
#pragma unroll
    for (int below = 0; below < kHalves; ++below) {
      if (below < level) decay *= is_later(below) == later ? sibling_decay_[below][row] : 1;
    }
    return decay;
  }

  // A later group's queries, or an earlier one's keys.
  [[nodiscard]] TERCET_DEVICE RunOperand facing(bool later) const {
    RunOperand either;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t query = qe_.pairs[i], key = kf_.pairs[i];
      either.pairs[i] = later ? query : key;
    }
    return either;
  }

  // The terms between the run and what lies beyond the sibling, as far as the sums have come.
  [[nodiscard]] TERCET_DEVICE float outer_terms(const RunOperand& either, const RunOperand& keys,
                                                bool later, int row) const {
    const Octet dq = row_of(reads_, row), kb = row_of(writes_, row);
    Octet sums;
    sums.transform([&](float /*old*/, int t) { return later ? dq[t] : kb[t]; });
    const float through_keys = keys.row(row).dot(row_of(reads_ + 16, row));
    return either.row(row).dot(sums) + (later ? through_keys : 0);
  }

  Reads& reads_;    // from the start of the thread's group
  Writes& writes_;  // from its end
  ChunkStorage& shared_;
  float passing_[2];         // the terms of dg that pass over all of it
  RunOperand qe_, ke_, kf_;  // q and -k from the start of the run, and k to its end
  float state_terms_[2];     // between the run and the state beyond the other half
  float run_decay_[2], sibling_decay_[2][2];
};

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 1)
    chunk_gradients(const __grid_constant__ BackwardParams p,
                    const __grid_constant__ GradientScratch scratch,
                    const __grid_constant__ TokenTensors tensors) {
  auto& shared = shared_storage<ChunkStorage>();
  const auto rows = [&](Work& work) { return ChunkRows<T>(p, tensors, work, shared); };
  const auto finder = [] { return uniform(fresh_thread() / kWarpThreads) == 15; };

  if (thread_index() == 0) {
    shared.states_full.init(2);
    shared.halves_joined.init(kChunkThreads);
    shared.work[kWorkSlots - 1].tokens = {};
    fence_proxy_async();
  }
  if (finder()) shared.work[0].find(p, scratch, tensors, block_index());
  __syncthreads();
  rows(shared.work[0]).fetch_states();
  rows(shared.work[0]).fetch_values();
  cp_async_commit();

  for (int turn = 0;; ++turn) {
    const auto slot = [&](unsigned ahead) -> Work& {
      return shared.work[(turn + ahead) % kWorkSlots];
    };
    Work &work = slot(0), &next = slot(1), &previous = slot(2);
    rows(work).load_edge_states();
    shared.states_full.wait(turn);
    cp_async_wait<0>();
    fence_proxy_async();
    __syncthreads();  // the first products' operands are here, and the last item's runs are done

    // Two warpgroups take the scores within a half, and one those between the halves.
    const int channels = channel_half(), half = token_half();
    const auto errors = across(shared.errors[0], kHalfTokens * half);
    Accumulator<kHalfTokens> scores;
    Reads reads;
    Writes writes;
    begin();
    over_values<T>(scores, across(shared.upstream[half | channels][0]), errors);
    over_values<T>(reads, shared.states[0], channels, across(shared.upstream[half][0]));
    over_values<T>(writes, shared.states[1], channels, errors);
    wgmma_commit();
    rows(previous).write_gradients(scratch.sums);
    rows(work).fetch_keys();
    cp_async_commit();
    const float a_log = a_log_of(p, work.head);
    const float bias[2] = {bias_of(p, work.head, Place{}.channel(0)),
                           bias_of(p, work.head, Place{}.channel(1))};
    rows(work).write_dv();
    Descent<T> descent(reads, writes, shared);
    descent.find_overlaps();
    if (finder()) next.find(p, scratch, tensors, int64_t{work.item} + gridDim.x);
    if (uniform(fresh_thread() / kWarpThreads) == 14) measure_tokens(p, work, shared);
    await(scores, reads, writes);
    measure_scores(scores, shared);
    cp_async_wait<0>();
    if (work.tokens.length() == 0) return;
    __syncthreads();  // q, k and g are here, and the first products' operands are free

    rows(next).fetch_states();
    publish(scores, settle_gains(shared), shared);
    const HeadGate gate(p, a_log);
    const auto strip = [&](int row) {
      const float shift = gate.shift(row == 0 ? bias[0] : bias[1]);
      return Strip<T>(p, tensors, work, shared, gate, shift, row);
    };
    descent.set_row(0, strip(0));
    descent.set_row(1, strip(1));
    fence_proxy_async();  // for the scores
    descent.offer();
    __syncthreads();

    descent.join_halves();
    rows(next).fetch_values();
    cp_async_commit();
    descent.template join<kPairs>(shared.between_pairs);
    descent.template join<kRuns>(shared.between_runs);
    shared.halves_joined.wait(turn);

    StripGradients gradients = descent.gradients(0);
#pragma unroll 1
    for (int row = 0; row < 2; ++row) {
      strip(row).finish(gradients);
      gradients = descent.gradients(1);
    }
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
