// A chunk of 64 tokens in the gradient kernel's shared memory, and the ways in and out of it.
//
// The kernel's products have channels on their rows and tokens on their columns. Tokens are stored
// in an order that gives each lane of a quad one whole block of 16, so that sums and decays along a
// block stay inside a thread. Memory is read and written the other way round, 16 lanes to a token,
// and that is where the activations and their derivatives are applied.
#pragma once

#include "cuda/panel.cuh"
#include "kda/sm90/activations.cuh"
#include "kda/sm90/kernels.h"

namespace tercet::kda::sm90 {

inline constexpr int kChunkThreads = 2 * gpu::kWarpgroupThreads;
inline constexpr int kChunkWarps = kChunkThreads / gpu::kWarpThreads;
inline constexpr int kBlocks = kChunkTokens / kBlockTokens;

// 64 tokens by 128 channels.
struct TokenTile {
  gpu::Panel halves[2];

  TERCET_DEVICE uint4& octet(int block, int position, int index) {
    return halves[index / 8].chunk(position / 2 * 8 + block * 2 + position % 2, index % 8);
  }
};

// A transposed state, as [half of the keys][half of the values].
using StateTile = gpu::Panel[2][2];

// dP and dN within one block. Padding keeps the four blocks on different banks.
struct NearScores {
  alignas(16) float at[2][kBlockTokens][kBlockTokens];
  float padding[4];
};

struct BlockGates {
  alignas(16) float at[kBlockTokens][kWidth];
  float padding[8];
};

// One head of one chunk.
struct Work {
  int item;
  int head;
  Piece chunk;

  // The first item from this one on, in the block's own sequence, that has tokens.
  static TERCET_DEVICE Work from(const Inputs& p, int64_t item) {
    const Pieces chunks = Checkpoints::chunks(p);
    for (; item < chunks.count() * p.heads; item += gridDim.x) {
      const int own = static_cast<int>(item);
      const Piece chunk = chunks[own / p.heads];
      if (chunk.span.length() > 0) return {own, own % p.heads, chunk};
    }
    return {};
  }
};

struct ChunkStorage {
  // The first products' operands. Once those are done, the next chunk's take their place.
  StateTile state, d_state;
  TokenTile d_out, errors, solved;

  TokenTile q, k;     // normalised, then their gradients
  gpu::Panel far[2];  // dP and dN between blocks
  NearScores near[kBlocks];
  BlockGates gates[kBlocks];  // each token's decay, then the gradient of its logarithm
  alignas(16) float beta[kChunkTokens];
  float inverse_norms[2][kChunkTokens];
  float sums[kChunkWarps][GradientScratch::kSums];
  Work work[2];  // this item and the next, by turns; here they take no registers
};

// A thread's part of a chunk in memory: eight channels of the same position in each block.
template <class T>
class ChunkRows {
 public:
  TERCET_DEVICE ChunkRows(const BackwardParams& p, const GradientScratch& scratch, const Work& work,
                          ChunkStorage& shared)
      : p_(p), scratch_(scratch), work_(work), shared_(shared) {}

  // Starts copying the first products' operands, and the rest on its way to L2.
  TERCET_DEVICE void fetch() const {
    const Span& span = work_.chunk.span;
    copy_state(shared_.state, work_.chunk.first, p_.initial, scratch_.states, span[0]);
    copy_state(shared_.d_state, work_.chunk.last, p_.d_final, scratch_.d_states,
               span[span.length()]);
    copy(shared_.d_out, p_.d_out);
    copy(shared_.errors, scratch_.errors);
    copy(shared_.solved, p_.dv);
    gpu::cp_async_commit();

    const int token = thread_ / 4, quarter = thread_ % 4 * (kWidth / 4);
    if (token >= span.length()) return;
    gpu::prefetch_line(p_.q.at<T>(span[token], p_.key_head(work_.head)) + quarter);
    gpu::prefetch_line(p_.k.at<T>(span[token], p_.key_head(work_.head)) + quarter);
    if (p_.gate_dtype == DType::kFloat32) {
      gpu::prefetch_line(p_.g.at<float>(span[token], work_.head) + quarter);
    } else {
      gpu::prefetch_line(p_.g.at<T>(span[token], work_.head) + quarter);
    }
  }

  // The inputs as they are in memory. Tokens that do not exist are zeros.
  struct Raw {
    uint4 q[kBlocks], k[kBlocks];
    uint4 g[kBlocks][2];
  };

  [[nodiscard]] TERCET_DEVICE Raw read() const {
    Raw raw{};
    const int key_head = p_.key_head(work_.head);
    for_each<T>(p_.q, key_head, [&](int block, const uint4* from) { raw.q[block] = *from; });
    for_each<T>(p_.k, key_head, [&](int block, const uint4* from) { raw.k[block] = *from; });
    if (p_.gate_dtype == DType::kFloat32) {
      for_each<float>(p_.g, work_.head, [&](int block, const uint4* from) {
        raw.g[block][0] = from[0];
        raw.g[block][1] = from[1];
      });
    } else {
      for_each<T>(p_.g, work_.head, [&](int block, const uint4* from) { raw.g[block][0] = *from; });
    }
    return raw;
  }

  // Fills q, k, gates and beta.
  TERCET_DEVICE void activate(const Raw& raw) const {
    const bool has_beta = thread_ < work_.chunk.span.length();
    const float beta = has_beta ? raw_beta<T>(p_, work_.chunk.span[thread_], work_.head) : 0;
    const HeadGate gate(p_, work_.head);
    const Octet shifts = gate.shifts<8>(p_, work_.head, 8 * index());
    Octet decays[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      normalize(raw.q[block], block, shared_.q, shared_.inverse_norms[0]);
      normalize(raw.k[block], block, shared_.k, shared_.inverse_norms[1]);
      decays[block] = gates(raw, block);
    }
    gate.decays(decays, shifts, live_blocks());
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      gpu::store_floats(gate_place(block), decays[block]);
    if (thread_ < kChunkTokens) shared_.beta[thread_] = activate_beta(p_, beta);
  }

  // dv = beta Y
  TERCET_DEVICE void write_dv() const {
    for_each<T>(p_.dv, work_.head, [&](int block, uint4* to) {
      const Octet solved = gpu::widen<T, 8>(shared_.solved.octet(block, position(), index()));
      *to = gpu::narrow<T>(solved, shared_.beta[token(block)]);
    });
  }

  // Takes the gradients in q, k and gates back through the activations, and writes them.
  TERCET_DEVICE void write_gradients(const Raw& raw) const {
    write_normalized(raw.q, shared_.q, shared_.inverse_norms[0], scratch_.dq);
    write_normalized(raw.k, shared_.k, shared_.inverse_norms[1], scratch_.dk);

    const HeadGate gate(p_, work_.head);
    const Octet shifts = gate.shifts<8>(p_, work_.head, 8 * index());
    Octet g[kBlocks], dg[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      g[block] = gates(raw, block);
      dg[block] = block < live_blocks() ? gpu::load_floats<8>(gate_place(block)) : Octet{};
    }
    const float d_a_log = gate.backward(g, shifts, dg);
    if (p_.gate_dtype == DType::kFloat32) {
      for_each<float>(p_.dg, work_.head, [&](int block, uint4* to) {
        gpu::store_floats(reinterpret_cast<float*>(to), dg[block]);
      });
    } else {
      for_each<T>(p_.dg, work_.head,
                  [&](int block, uint4* to) { *to = gpu::narrow<T>(dg[block]); });
    }
    if (scratch_.sums) write_sums(dg, d_a_log);
  }

 private:
  [[nodiscard]] TERCET_DEVICE int position() const { return thread_ / 16; }
  [[nodiscard]] TERCET_DEVICE int index() const { return thread_ % 16; }
  [[nodiscard]] TERCET_DEVICE int token(int block) const {
    return block * kBlockTokens + position();
  }
  [[nodiscard]] TERCET_DEVICE int live_blocks() const {
    return (work_.chunk.span.length() - position() + kBlockTokens - 1) >> 4;
  }
  [[nodiscard]] TERCET_DEVICE float* gate_place(int block) const {
    return shared_.gates[block].at[position()] + 8 * index();
  }

  // Calls visit(block, address) for the thread's tokens that exist.
  template <class Element, class Visit>
  TERCET_DEVICE void for_each(const Rows& rows, int head, Visit visit) const {
    Element* address = rows.at<Element>(work_.chunk.span[position()], head) + 8 * index();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block, address += kBlockTokens * rows.row_stride) {
      if (block < live_blocks()) visit(block, reinterpret_cast<uint4*>(address));
    }
  }

  [[nodiscard]] TERCET_DEVICE Octet gates(const Raw& raw, int block) const {
    if (p_.gate_dtype != DType::kFloat32) return gpu::widen<T, 8>(raw.g[block][0]);
    Octet g;
    memcpy(g.values, raw.g[block], sizeof g);
    return g;
  }

  TERCET_DEVICE void copy(TokenTile& to, const Rows& rows) const {
    const T* from = rows.at<T>(work_.chunk.span[position()], work_.head) + 8 * index();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block, from += kBlockTokens * rows.row_stride) {
      const uint32_t place = gpu::shared_address(&to.octet(block, position(), index()));
      gpu::cp_async(place, from, block < live_blocks() ? 16 : 0);
    }
  }

  // At a document's edge the state is the caller's, or zero. Within it, a sweep has kept it.
  TERCET_DEVICE void copy_state(StateTile& to, bool at_edge, const States& given,
                                const Checkpoints& kept, Token next) const {
    constexpr int kWarpValues = 16;
    const int octet = thread_ / kWarpValues, first_value = thread_ % kWarpValues;
    const auto place = [&](int value) -> uint4& {
      return to[octet / 8][value / 64].chunk(value % 64, octet % 8);
    };
    if (at_edge && given) {
#pragma unroll 1
      for (int value = first_value; value < kWidth; value += kWarpValues) {
        Octet keys{};
        keys.transform([&](float /*old*/, int i) {
          return given.at(work_.chunk.document, work_.head, 8 * octet + i, value);
        });
        place(value) = gpu::narrow<T>(keys);
      }
      return;
    }
    const auto* from = reinterpret_cast<const uint4*>(kept.before(p_, next, work_.head)) + thread_;
#pragma unroll
    for (int warp = 0; warp < kWidth / kWarpValues; ++warp) {
      gpu::cp_async(gpu::shared_address(&place(warp * kWarpValues | first_value)),
                    from + warp * kChunkThreads, at_edge ? 0 : 16);
    }
  }

  TERCET_DEVICE void normalize(uint4 raw, int block, TokenTile& to, float* inverse_norms) const {
    const Octet x = gpu::widen<T, 8>(raw);
    const float factor = inverse_norm(p_, gpu::sum_lanes<16>(x.dot(x)));
    to.octet(block, position(), index()) = gpu::narrow<T>(x, factor);
    if (index() == 0) inverse_norms[token(block)] = factor;
  }

  // dx = r (dy - y (y . dy)), with y = r x
  TERCET_DEVICE void write_normalized(const uint4 (&raw)[kBlocks], TokenTile& gradients,
                                      const float* inverse_norms, const Rows& rows) const {
    uint4 results[kBlocks];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const Octet x = gpu::widen<T, 8>(raw[block]);
      Octet dy = gpu::widen<T, 8>(gradients.octet(block, position(), index()));
      const float r = inverse_norms[token(block)];
      const float along = gpu::sum_lanes<16>(x.dot(dy)) * r * r;
      const float removed = p_.normalize ? along : 0;
      dy.transform([&](float value, int i) { return value - x[i] * removed; });
      results[block] = gpu::narrow<T>(dy, r);
    }
    for_each<T>(rows, work_.head, [&](int block, uint4* to) { *to = results[block]; });
  }

  TERCET_DEVICE void write_sums(const Octet (&dg)[kBlocks], float d_a_log) const {
    const auto both_positions = [](float x) { return x + __shfl_xor_sync(gpu::kAllLanes, x, 16); };
    Octet d_bias = dg[0];
    d_bias.transform(
        [&](float first, int i) { return both_positions(first + dg[1][i] + dg[2][i] + dg[3][i]); });
    d_a_log = both_positions(d_a_log);
    if (position() % 2 == 0) {
      float* own = shared_.sums[position() / 2];
      gpu::store_floats(own + 8 * index(), d_bias);
      own[kWidth + index()] = d_a_log;
    }
    __syncthreads();
    if (thread_ >= GradientScratch::kSums) return;
    float sum = 0;
#pragma unroll
    for (const auto& sums : shared_.sums) sum += sums[thread_];
    scratch_.sums[int64_t{work_.item} * GradientScratch::kSums + thread_] = sum;
  }

  const BackwardParams& p_;
  const GradientScratch& scratch_;
  const Work work_;
  ChunkStorage& shared_;
  int thread_ = gpu::fresh_thread();
};

}  // namespace tercet::kda::sm90
