// A chunk of 64 tokens in the gradient kernel's shared memory, and the ways in and out of it.
//
// The kernel's products have channels on their rows and tokens on their columns. Tokens are stored
// in an order that gives each lane of a quad whole runs of 8, so that sums and decays along a run
// stay inside a thread. Memory is read and written the other way round, 16 lanes to a token, and
// that is where the activations and their derivatives are applied.
#pragma once

#include "cuda/panel.cuh"
#include "kda/sm90/activations.cuh"
#include "kda/sm90/kernels.h"

namespace tercet::kda::sm90 {

inline constexpr int kChunkThreads = 2 * gpu::kWarpgroupThreads;
inline constexpr int kChunkWarps = kChunkThreads / gpu::kWarpThreads;
inline constexpr int kRunTokens = 8;
inline constexpr int kRuns = kChunkTokens / kRunTokens;

// 64 tokens by 128 channels.
struct TokenTile {
  gpu::Panel halves[2];

  TERCET_DEVICE uint4& octet(unsigned token, unsigned index) {
    const unsigned row = (token & 33) | (token & 6) << 2 | (token & 24) >> 2;
    return halves[index / 8].chunk(row, index % 8);
  }
};

// A transposed state, as [half of the keys][half of the values].
using StateTile = gpu::Panel[2][2];

// dP and dN within one run. Padding keeps a quad's runs on different banks.
struct RunScores {
  alignas(16) float at[2][kRunTokens][kRunTokens];
  float padding[4];
};

struct RunGates {
  alignas(16) float at[kRunTokens][kWidth];
  float padding[8];
};

// The tensors that have a vector for each token, in bytes, so that a lane can locate each.
struct TokenTensors {
  enum Name : uint8_t { kQ, kK, kG, kDOut, kErrors, kDq, kDk, kDv, kDg, kDBeta, kCount };

  Rows rows[kCount];  // NOLINT(modernize-use-default-member-init): it comes from the arguments

  TokenTensors(const BackwardParams& p, const GradientScratch& scratch)
      : rows{p.q, p.k, p.g, p.d_out, scratch.errors, scratch.dq, scratch.dk, p.dv, p.dg, p.d_beta} {
    rows[kDBeta].head_stride = 1;
    for (int name = 0; name < kCount; ++name) {
      const bool gate = name == kG || name == kDg;
      const int bytes = size_bytes(name == kDBeta ? p.beta_dtype : gate ? p.gate_dtype : p.dtype);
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
      const bool at_edge = (lane == 0 && chunk.first) || (lane == 1 && chunk.last);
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

struct ChunkStorage {
  // The first products' operands. Once those are done, the next chunk's take their place.
  StateTile states[2];  // S and dS
  TokenTile d_out;
  TokenTile updates;   // R, then Z
  TokenTile d_values;  // Y, then -dv

  TokenTile q, k;     // normalised and scaled, then their gradients
  gpu::Panel far[2];  // dP and dN between runs
  RunScores near[kRuns];
  RunGates gates[kRuns];  // each token's decay, then the gradient of its logarithm
  float beta[kChunkTokens];
  float2 inverse_norms[kChunkTokens];  // of q and k
  alignas(16) float sums[kChunkWarps][GradientScratch::kSums];
  Work work[2];  // this item and the next, by turns; here they take no registers
};

// A thread's part of a chunk in memory: eight channels of every 16th token.
template <class T>
class ChunkRows {
 public:
  using enum TokenTensors::Name;

  TERCET_DEVICE ChunkRows(const BackwardParams& p, const TokenTensors& tensors, const Work& work,
                          ChunkStorage& shared)
      : p_(p), tensors_(tensors), work_(work), shared_(shared) {}

  // Starts copying the first products' operands, and the rest on its way to L2. Returns the raw
  // beta of the token that has the thread's number.
  [[nodiscard]] TERCET_DEVICE float fetch() const {
#pragma unroll 1
    for (int end = 0; end < 2; ++end) {
      copy_state(shared_.states[end], work_.kept[end], end == 0 ? p_.initial : p_.d_final);
    }
    for_each_token([&](int token) {
      const auto copy = [&](TokenTile& to, TokenTensors::Name name) {
        gpu::cp_async(gpu::shared_address(&to.octet(token, index())), at(name, token),
                      exists(token) ? 16 : 0);
      };
      copy(shared_.d_out, kDOut);
      copy(shared_.updates, kErrors);
      copy(shared_.d_values, kDv);
      if (!exists(token) || index() % 4 != 0) return;
      gpu::prefetch_line(at(kQ, token));
      gpu::prefetch_line(at(kK, token));
      gpu::prefetch_line(gate_at(kG, token));
    });
    gpu::cp_async_commit();
    return exists(thread_) ? raw_beta<T>(p_, work_.tokens[thread_], work_.head) : 0;
  }

  // Z = beta R, dv = beta Y and dbeta = Y . R. A thread reads only what it has copied itself.
  TERCET_DEVICE void apply_beta() const {
    for_each_token([&](int token) {
      uint4 &update = shared_.updates.octet(token, index()),
            &d_value = shared_.d_values.octet(token, index());
      const Octet errors = gpu::widen<T, 8>(update), solved = gpu::widen<T, 8>(d_value);
      const float beta = shared_.beta[token];
      const float d_beta = gpu::sum_lanes<16>(errors.dot(solved)) * beta_slope(p_, beta);
      const uint4 dv = gpu::narrow<T>(solved, beta);
      constexpr uint32_t kSigns = 0x80008000;
      update = gpu::narrow<T>(errors, beta);
      d_value = {dv.x ^ kSigns, dv.y ^ kSigns, dv.z ^ kSigns, dv.w ^ kSigns};
      if (!exists(token)) return;
      __stcs(at(kDv, token), dv);
      if (index() > 0) return;
      if (p_.beta_dtype == DType::kFloat32) {
        *reinterpret_cast<float*>(at(kDBeta, token)) = d_beta;
      } else {
        *reinterpret_cast<T*>(at(kDBeta, token)) = static_cast<T>(d_beta);
      }
    });
  }

  // Fills q, k and gates.
  TERCET_DEVICE void activate() const {
    const HeadGate gate(p_, work_.head);
    const Octet shifts = gate.shifts<8>(p_, work_.head, 8 * index());
    for_each_input([&](int token, const Octet& q, const Octet& k, const Octet& g) {
      const float2 norms{inverse_norm(p_, gpu::sum_lanes<16>(q.dot(q))),
                         inverse_norm(p_, gpu::sum_lanes<16>(k.dot(k)))};
      shared_.q.octet(token, index()) = gpu::narrow<T>(q, norms.x * p_.scale);
      shared_.k.octet(token, index()) = gpu::narrow<T>(k, norms.y);
      if (index() == 0) shared_.inverse_norms[token] = norms;
      Octet decays[1] = {g};
      gate.decays(decays, shifts, int{exists(token)});
      gpu::store_floats(gates(token), decays[0]);
    });
  }

  // Takes the gradients in q, k and gates back through the activations, and writes them.
  TERCET_DEVICE void write_gradients(float* sums) const {
    const HeadGate gate(p_, work_.head);
    const Octet shifts = gate.shifts<8>(p_, work_.head, 8 * index());
    Octet d_bias;
    float d_a_log = 0;
    for_each_input([&](int token, const Octet& q, const Octet& k, const Octet& g) {
      const float2 norms = shared_.inverse_norms[token];
      const uint4 dq = through_norm(q, shared_.q.octet(token, index()), norms.x, p_.scale);
      const uint4 dk = through_norm(k, shared_.k.octet(token, index()), norms.y, 1);
      if (!exists(token)) return;
      __stcs(at(kDq, token), dq);
      __stcs(at(kDk, token), dk);
      Octet dg = gpu::load_floats<8>(gates(token));
      d_a_log += gate.backward(g, shifts, dg);
      d_bias.transform([&](float sum, int i) { return sum + dg[i]; });
      if (wide_gates()) {
        gpu::store_floats(reinterpret_cast<float*>(gate_at(kDg, token)), dg);
      } else {
        __stcs(gate_at(kDg, token), gpu::narrow<T>(dg));
      }
    });
    if (sums) write_sums(d_bias, d_a_log, sums);
  }

 private:
  static constexpr int kPassTokens = kChunkThreads / 16;

  [[nodiscard]] TERCET_DEVICE int index() const { return thread_ % 16; }
  [[nodiscard]] TERCET_DEVICE bool exists(int token) const { return token < length_; }
  [[nodiscard]] TERCET_DEVICE bool wide_gates() const { return p_.gate_dtype == DType::kFloat32; }

  [[nodiscard]] TERCET_DEVICE float* gates(unsigned token) const {
    return shared_.gates[token / kRunTokens].at[token % kRunTokens] + 8 * index();
  }

  [[nodiscard]] TERCET_DEVICE uint4* at(TokenTensors::Name name, unsigned token) const {
    const uint64_t offset_bytes = token * static_cast<uint64_t>(tensors_.rows[name].row_stride);
    return reinterpret_cast<uint4*>(work_.first_token[name] + offset_bytes) + index();
  }

  [[nodiscard]] TERCET_DEVICE uint4* gate_at(TokenTensors::Name name, int token) const {
    return at(name, token) + (wide_gates() ? index() : 0);
  }

  template <class Visit>
  TERCET_DEVICE void for_each_token(Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < kChunkTokens; first += kPassTokens) visit(first + thread_ / 16);
  }

  // Calls visit(token, q, k, g) with the raw inputs, or zeros, which it reads one token ahead.
  template <class Visit>
  TERCET_DEVICE void for_each_input(Visit visit) const {
    struct Raw {
      uint4 q, k, g[2];
    } next{};
#pragma unroll 1
    for (int first = -kPassTokens; first < kChunkTokens; first += kPassTokens) {
      const Raw raw = next;
      next = {};
      if (const int token = first + kPassTokens + thread_ / 16; exists(token)) {
        const uint4* g = gate_at(kG, token);
        next = {__ldg(at(kQ, token)), __ldg(at(kK, token)), __ldg(g)};
        if (wide_gates()) next.g[1] = __ldg(g + 1);
      }
      if (first < 0) continue;
      Octet g = gpu::widen<T, 8>(raw.g[0]);
      if (wide_gates()) memcpy(g.values, raw.g, sizeof g);
      visit(first + thread_ / 16, gpu::widen<T, 8>(raw.q), gpu::widen<T, 8>(raw.k), g);
    }
  }

  // At a document's edge the state is the caller's, or zero. Within it, a sweep has kept it.
  TERCET_DEVICE void copy_state(StateTile& to, const uint32_t* kept, const States& given) const {
    constexpr int kWarpValues = 16;
    const int octet = thread_ / kWarpValues, first_value = thread_ % kWarpValues;
    const auto place = [&](int value) -> uint4& {
      return to[octet / 8][value / 64].chunk(value % 64, octet % 8);
    };
    if (!kept && given) {
#pragma unroll 1
      for (int value = first_value; value < kWidth; value += kWarpValues) {
        Octet keys{};
        keys.transform([&](float /*old*/, int i) {
          return given.at(work_.document, work_.head, 8 * octet + i, value);
        });
        place(value) = gpu::narrow<T>(keys);
      }
      return;
    }
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): a copy of no bytes reads nothing
    const auto* from = reinterpret_cast<const uint4*>(kept) + thread_;
#pragma unroll
    for (int warp = 0; warp < kWidth / kWarpValues; ++warp) {
      gpu::cp_async(gpu::shared_address(&place(warp * kWarpValues | first_value)),
                    from + warp * kChunkThreads, kept ? 16 : 0);
    }
  }

  // The gradient of x, from that of scale y, with y = r x: scale r (dy - y (y . dy)).
  [[nodiscard]] TERCET_DEVICE uint4 through_norm(const Octet& x, uint4 gradient, float r,
                                                 float scale) const {
    Octet dy = gpu::widen<T, 8>(gradient);
    const float along = gpu::sum_lanes<16>(x.dot(dy)) * r * r;
    const float removed = p_.normalize ? along : 0;
    dy.transform([&](float value, int i) { return value - x[i] * removed; });
    return gpu::narrow<T>(dy, r * scale);
  }

  TERCET_DEVICE void write_sums(Octet d_bias, float d_a_log, float* to) const {
    const auto both_tokens = [](float x, int /*i*/ = 0) {
      return x + __shfl_xor_sync(gpu::kAllLanes, x, 16);
    };
    d_bias.transform(both_tokens);
    d_a_log = both_tokens(d_a_log);
    if (thread_ % gpu::kWarpThreads < 16) {
      float* own = shared_.sums[thread_ / gpu::kWarpThreads];
      gpu::store_floats(own + 8 * index(), d_bias);
      own[kWidth + index()] = d_a_log;
    }
    __syncthreads();
    if (thread_ >= GradientScratch::kSums) return;
    float sum = 0;
#pragma unroll
    for (const auto& sums : shared_.sums) sum += sums[thread_];
    to[int64_t{work_.item} * GradientScratch::kSums + thread_] = sum;
  }

  const BackwardParams& p_;
  const TokenTensors& tensors_;
  const Work& work_;
  ChunkStorage& shared_;
  int length_ = work_.tokens.length();
  int thread_ = gpu::fresh_thread();
};

}  // namespace tercet::kda::sm90
