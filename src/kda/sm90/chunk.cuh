// A chunk of 64 tokens in the gradient kernel's shared memory, and the ways in and out of it.
//
// The kernel's products have channels on their rows and tokens on their columns. Tokens are stored
// in an order that gives each lane of a quad a whole run of 8, so that sums and decays along a run
// stay inside a thread. Memory is read and written the other way round, 8 lanes to a token.
#pragma once

#include "cuda/bulk.cuh"
#include "cuda/panel.cuh"
#include "kda/sm90/activations.cuh"
#include "kda/sm90/kernels.h"

namespace tercet::kda::sm90 {

inline constexpr int kChunkThreads = 4 * gpu::kWarpgroupThreads;
inline constexpr int kChunkWarps = kChunkThreads / gpu::kWarpThreads;
inline constexpr int kRunTokens = 8;
inline constexpr int kWorkSlots = 3;
inline constexpr int kHalfTokens = kChunkTokens / 2;

// The thread's index, by a way that ptxas cannot see through. It would otherwise share parts of
// addresses between the kernel's phases, and hold them in registers that the products need.
TERCET_DEVICE int opaque_thread() {
  const int thread = gpu::fresh_thread();
  return __shfl_sync(gpu::kAllLanes, thread, thread) & (kChunkThreads - 1);
}

TERCET_DEVICE unsigned row_of_token(unsigned token) {
  return (token & 33) | (token & 6) << 2 | (token & 24) >> 2;
}

// 64 rows by 128 channels.
using Tile128 = gpu::Panel[2];

// A state as a sweep has kept it, in pieces of eight keys.
struct alignas(1024) StateTile {
  uint4 pieces[kWidth / 16][kWidth / 8][16];

  TERCET_DEVICE uint4& at(int value, int octet) { return pieces[value / 16][octet][value % 16]; }
};

// dP and dN within one run. Padding keeps a quad's runs on different banks.
struct RunScores {
  alignas(16) float at[2][kRunTokens][kRunTokens];
  float padding[4];
};

// The tensors that have a vector for each token, in bytes, so that a lane can locate each.
struct TokenTensors {
  enum Name : uint8_t { kQ, kK, kG, kDOut, kErrors, kScales, kDq, kDk, kDv, kDg, kDBeta, kCount };

  Rows rows[kCount];  // NOLINT(modernize-use-default-member-init): it comes from the arguments

  TokenTensors(const BackwardParams& p, const GradientScratch& scratch)
      : rows{p.q,        p.k,        p.g,  p.d_out, scratch.errors, scratch.scales,
             scratch.dq, scratch.dk, p.dv, p.dg,    p.d_beta} {
    rows[kDBeta].head_stride = 1;
    for (int name = 0; name < kCount; ++name) {
      const bool gate = name == kG || name == kDg;
      const DType dtype = name == kDBeta ? p.beta_dtype : gate ? p.gate_dtype : p.dtype;
      const int bytes = name == kScales ? sizeof(TokenScales) : size_bytes(dtype);
      rows[name].batch_stride *= bytes;
      rows[name].row_stride *= bytes;
      rows[name].head_stride *= bytes;
    }
  }
};

// One head of one chunk, worked out once for the whole block.
struct Work {
  std::byte* first_token[TokenTensors::kCount];
  const uint32_t* kept[2];  // S before the chunk and dS after it; null at a document's edge
  Span tokens;              // empty if no work is left
  int item, head, document;
  TokenScales scales[kChunkTokens];  // by row_of_token

  [[nodiscard]] TERCET_DEVICE std::byte* row(const TokenTensors& tensors, int name,
                                             unsigned token) const {
    return first_token[name] + token * static_cast<uint64_t>(tensors.rows[name].row_stride);
  }

  // A warp finds the first item from this one on, in the block's own sequence, that has tokens.
  TERCET_DEVICE void find(const Inputs& p, const GradientScratch& scratch,
                          const TokenTensors& tensors, int64_t from) {
    const Pieces chunks = Checkpoints::chunks(p);
    Piece chunk;
    int found = 0;
    for (; chunk.span.length() == 0 && from < chunks.count() * p.heads; from += gridDim.x) {
      found = static_cast<int>(from);
      chunk = chunks[found / p.heads];
    }
    const int lane = gpu::lane_index(), own_head = found % p.heads;
    if (lane < TokenTensors::kCount) {
      const int of_tensor = lane <= TokenTensors::kK ? p.key_head(own_head) : own_head;
      first_token[lane] = tensors.rows[lane].at<std::byte>(chunk.span[0], of_tensor);
    }
    if (lane < 2) {
      const Checkpoints states = lane == 0 ? scratch.states : scratch.d_states;
      const bool at_edge = chunk.span.length() == 0 || (lane == 0 ? chunk.first : chunk.last);
      kept[lane] =
          at_edge ? nullptr : states.before(p, chunk.span[lane * chunk.span.length()], own_head);
    }
    if (lane > 0) return;
    tokens = chunk.span;
    item = found;
    head = own_head;
    document = chunk.document;
  }
};

// Powers of two that a chunk's numbers are multiplied by (gains.cuh).
struct Gains {
  float operands;  // decayed q and k
  float sums;      // their products with the scores
};

struct ChunkStorage {
  // The first products' operands. Once those are done, the next chunk's take their place.
  StateTile states[2];  // S and dS
  Tile128 upstream[2];  // for each half of the tokens, their dO and below that their Y
  Tile128 errors;

  Tile128 q, k, g;  // as given; dg replaces g. An fp32 g stays in memory

  // Scores have dP above dN. In these the halves of the tokens stand side by side.
  gpu::Panel between_runs, between_pairs;
  union {
    struct {
      gpu::Panel scores;
      uint4 operands[3][2][kChunkThreads / 2];  // as they lie in registers
    } between_halves;
    Tile128 results[2];  // dq and dk, before the norm's derivative
  };
  RunScores near[kChunkTokens / kRunTokens];
  alignas(16) float2 factors[kChunkTokens];  // of q and k, by row_of_token
  float largest_scores[kChunkWarps];
  Gains gains;
  float2 crossings[2][kWidth];  // what the halves of a channel tell each other
  float2 sums[2][kWidth];       // their shares of the gradients of dt_bias and a_log
  gpu::Barrier states_full;
  gpu::Barrier halves_joined;  // between_halves is free
  Work work[kWorkSlots];  // the last item, this and the next, by turns; here they take no registers
};

// A thread's part of a chunk in memory: eight channels in each half of one token.
template <class T>
class ChunkRows {
 public:
  using enum TokenTensors::Name;

  TERCET_DEVICE ChunkRows(const BackwardParams& p, const TokenTensors& tensors, Work& work,
                          ChunkStorage& shared)
      : p_(p), tensors_(tensors), work_(work), shared_(shared) {}

  // Starts copying the states that sweeps have kept at the chunk's ends.
  TERCET_DEVICE void fetch_states() const {
    if (thread_ >= 2) return;
    if (!work_.kept[thread_]) return shared_.states_full.arrive();
    gpu::load_bulk(&shared_.states[thread_], work_.kept[thread_], sizeof(StateTile),
                   shared_.states_full);
  }

  // At a document's edges, the states are the caller's, or zero.
  TERCET_DEVICE void load_edge_states() const {
#pragma unroll 1
    for (int end = 0; end < 2; ++end) {
      if (work_.kept[end] || length_ == 0) continue;
      const States& given = end == 0 ? p_.initial : p_.d_final;
      const int octet = thread_ / 16 % 16;
#pragma unroll 1
      for (int value = thread_ / 256 * 16 + thread_ % 16; value < kWidth; value += 32) {
        Octet keys{};
        keys.transform([&](float /*old*/, int key) {
          return given ? given.at(work_.document, work_.head, 8 * octet + key, value) : 0;
        });
        shared_.states[end].at(value, octet) = gpu::narrow<T>(keys);
      }
    }
  }

  // Starts copying the rest of the first products' operands, and q, k and g on their way to L2.
  TERCET_DEVICE void fetch_values() const {
    copy(upstream(0), kDOut);
    copy(upstream(1), kDv);
    copy(own(shared_.errors), kErrors);
    if (index() == 0) {
      gpu::cp_async(gpu::shared_address(&scales()), at(kScales), exists() ? 16 : 0);
    }
    const int name = min(index() / 2, int{kG}), line = index() - 2 * name;
    if (exists() && (line < 2 || wide_gates())) {
      gpu::prefetch_line(work_.row(tensors_, name, token()) + 128 * line);
    }
  }

  TERCET_DEVICE void fetch_keys() const {
    copy(own(shared_.q), kQ);
    copy(own(shared_.k), kK);
    if (!wide_gates()) copy(own(shared_.g), kG);
  }

  // dv = beta Y
  TERCET_DEVICE void write_dv() const {
    const float beta = scales().beta;
    write(kDv, [&](int half) { return gpu::narrow<T>(load(upstream(1), half), beta); });
  }

  // Writes what the runs have left in shared memory.
  TERCET_DEVICE void write_gradients(float* sums) const {
    const TokenScales own_scales = scales();
    through_norm(kDq, shared_.q, shared_.results[0], own_scales.q_inverse_norm,
                 own_scales.q_inverse_norm * p_.scale);
    through_norm(kDk, shared_.k, shared_.results[1], own_scales.k_inverse_norm,
                 own_scales.k_inverse_norm * own_scales.beta);
    if (!wide_gates()) write(kDg, [&](int half) { return own(shared_.g)[half * kHalfStride]; });
    if (index() == 0 && exists()) write_d_beta(own_scales.beta);
    if (sums && thread_ < kWidth && length_ > 0)
      write_sums(sums + int64_t{work_.item} * GradientScratch::kSums);
  }

 private:
  static constexpr int kHalfStride = sizeof(gpu::Panel) / sizeof(uint4);

  [[nodiscard]] TERCET_DEVICE int token() const { return thread_ / 8; }
  [[nodiscard]] TERCET_DEVICE int index() const { return thread_ % 8; }
  [[nodiscard]] TERCET_DEVICE bool exists() const { return token() < length_; }
  [[nodiscard]] TERCET_DEVICE bool wide_gates() const { return p_.gate_dtype == DType::kFloat32; }
  [[nodiscard]] TERCET_DEVICE TokenScales& scales() const {
    return work_.scales[row_of_token(token())];
  }

  // These point at the first of the thread's two pieces.
  [[nodiscard]] TERCET_DEVICE uint4* at(TokenTensors::Name name) const {
    return reinterpret_cast<uint4*>(work_.row(tensors_, name, token())) + index();
  }
  [[nodiscard]] TERCET_DEVICE uint4* own(Tile128& tile) const {
    return &tile[0].chunk(row_of_token(token()), index());
  }
  [[nodiscard]] TERCET_DEVICE uint4* upstream(int which) const {
    const int row = row_of_token(token()) % kHalfTokens | which * kHalfTokens;
    return &shared_.upstream[token() / kHalfTokens][0].chunk(row, index());
  }

  static TERCET_DEVICE Octet load(const uint4* first, int half) {
    return gpu::widen<T, 8>(first[half * kHalfStride]);
  }

  TERCET_DEVICE void copy(uint4* to, TokenTensors::Name name) const {
    const uint4* from = at(name);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      gpu::cp_async(gpu::shared_address(to + half * kHalfStride), from + 8 * half,
                    exists() ? 16 : 0);
    }
  }

  template <class Piece>
  TERCET_DEVICE void write(TokenTensors::Name name, Piece piece) const {
    uint4* to = at(name);
    const uint4 pieces[2] = {piece(0), piece(1)};
    if (!exists()) return;
    __stcs(to, pieces[0]);
    __stcs(to + 8, pieces[1]);
  }

  // The gradient of x, from that of scale x, where the scale holds the inverse norm r.
  TERCET_DEVICE void through_norm(TokenTensors::Name name, Tile128& given, Tile128& gradient,
                                  float r, float scale) const {
    const Octet x[2] = {load(own(given), 0), load(own(given), 1)};
    Octet dy[2] = {load(own(gradient), 0), load(own(gradient), 1)};
    const float along = gpu::sum_lanes<8>(x[0].dot(dy[0]) + x[1].dot(dy[1])) * r * r;
    const float removed = p_.normalize ? along : 0;
    write(name, [&](int half) {
      dy[half].transform([&](float value, int i) { return value - x[half][i] * removed; });
      return gpu::narrow<T>(dy[half], scale);
    });
  }

  // dbeta = Y . R, the diagonal of dN.
  TERCET_DEVICE void write_d_beta(float beta) const {
    const int position = token() % kRunTokens;
    const float d_beta =
        shared_.near[token() / kRunTokens].at[1][position][position] * beta_slope(p_, beta);
    if (p_.beta_dtype == DType::kFloat32) {
      *reinterpret_cast<float*>(at(kDBeta)) = d_beta;
    } else {
      *reinterpret_cast<T*>(at(kDBeta)) = static_cast<T>(d_beta);
    }
  }

  TERCET_DEVICE void write_sums(float* to) const {
    const float2 first = shared_.sums[0][thread_], second = shared_.sums[1][thread_];
    to[thread_] = first.x + second.x;
    const float d_a_log = gpu::sum_lanes<8>(first.y + second.y);
    if (index() == 0) to[kWidth + thread_ / 8] = d_a_log;
  }

  const BackwardParams& p_;
  const TokenTensors& tensors_;
  Work& work_;
  ChunkStorage& shared_;
  int length_ = work_.tokens.length();
  int thread_ = opaque_thread();
};

}  // namespace tercet::kda::sm90
