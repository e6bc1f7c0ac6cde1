// Everything about 16 tokens that does not depend on the state, prepared by one warp.
//
// With D_ij the decay from token j to token i, E from before the block to a token, and F from a
// token to the block's end:
//
//   Qe = s q E      Ke = k E      Kf = k F
//   P_ij = s q_i . k_j D_ij  (j <= i)      N_ij = k_i . k_j D_ij  (j < i)
//
// A product on tensor cores needs D_ij as a factor of i times a factor of j, and neither may
// overflow. So the block is halved again and again. Each pair of tokens is parted at one level, and
// there D_ij is the decay from j to the parting times the decay from the parting to i. Every factor
// is a product of decays, at most 1, so one path is exact and equally fast for any gate.
//
// A quad of lanes holds two neighbouring tokens, and each of its lanes a quarter of their channels.
#pragma once

#include "cuda/panel.cuh"
#include "kda/sm90/activations.cuh"
#include "kda/sm90/kernels.h"
#include "kda/sm90/square.cuh"

namespace tercet::kda::sm90 {

// A stage's four tiles of 16 tokens by 128 channels, and what each holds before and after.
enum Tile : uint8_t {
  kKeys,     // k, then Ke
  kQueries,  // q, then Qe
  kEndKeys,  // g, then Kf. Of an fp32 g, the first four of every eight channels
  kValues,   // the rest of an fp32 g, then v or d_out, then the sweep's results
};

template <class T>
struct Stage {
  Square<T> scores;   // P
  Square<T> inverse;  // transposed: of I + N beta, or in reverse of I + beta N
  alignas(16) float overlaps[kBlockTokens][kBlockTokens + 4];  // N
  alignas(16) float block_decay[kWidth];                       // placed by decay_position
  alignas(16) float beta[kBlockTokens];
  float2 inverse_norms[kBlockTokens];  // of q and k
  gpu::Barrier full, empty;
  gpu::Panel tiles[2];  // 64 channels each

  TERCET_DEVICE uint4& octet(Tile tile, int token, int index) {
    return tiles[index / 8].chunk(kBlockTokens * tile + token, index % 8);
  }

  // Among 16 channels, puts the four that a lane has in an accumulator side by side.
  static TERCET_DEVICE int decay_position(int channel) {
    return channel / 2 % 4 * 4 + channel / 8 % 2 * 2;
  }
};

TERCET_DEVICE float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
TERCET_DEVICE float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }

// Forward substitution in fp32, a lane to each column.
template <bool kScalesRows, class T>
TERCET_DEVICE void invert(Stage<T>& stage) {
  const int lane = gpu::fresh_lane();
  const int column = lane % kBlockTokens;
  Octet solved[2];
  float weighted[kBlockTokens];
#pragma unroll
  for (int row = 0; row < kBlockTokens; ++row) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < row; ++j) sum += stage.overlaps[row][j] * weighted[j];
    const float beta = stage.beta[row];
    const float value = (row == column ? 1.0F : 0.0F) - (kScalesRows ? beta * sum : sum);
    solved[row / 8][row % 8] = value;
    weighted[row] = kScalesRows ? value : beta * value;
  }
  const int half = lane / kBlockTokens;
  reinterpret_cast<uint4*>(stage.inverse.at[column])[half] =
      half == 0 ? gpu::narrow<T>(solved[0]) : gpu::narrow<T>(solved[1]);
}

template <class T, Mode kMode>
class BlockFactors {
 public:
  // Replaces q, k and g in `stage` by Qe, Ke and Kf. `shifts` are the gate's, for every channel.
  TERCET_DEVICE BlockFactors(const Inputs& p, const HeadGate& gate, const float* shifts, int live,
                             Stage<T>& stage)
      : stage_(stage) {
    measure(p);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      Decays decays = raw_gates(p, step);
      const Quartet shift = gpu::load_floats<4>(shifts + channel(step));
      gate.with_decay([&](auto decay_of) {
#pragma unroll
        for (int own = 0; own < 2; ++own) {
          decays.of[own].transform(
              [&](float g, int i) { return decay_of(g, shift[i], token(own) < live); });
        }
      });
      scale_channels(step, decays.of);
    }
  }

  // Leaves P and the inverse in the stage, which must hold beta.
  TERCET_DEVICE void solve() const {
    write_products();
    __syncwarp();
    invert<kMode == Mode::kReverse>(stage_);
  }

 private:
  static constexpr bool kHasQueries = has_queries(kMode);
  static constexpr int kSteps = kWidth / 16;
  static constexpr int kLevels = 3;  // above the two tokens of a quad

  struct Decays {
    Quartet of[2];
  };

  [[nodiscard]] TERCET_DEVICE int quad() const { return lane_ / 4; }
  [[nodiscard]] TERCET_DEVICE int token(int own) const { return 2 * quad() + own; }
  [[nodiscard]] TERCET_DEVICE int channel(int step) const { return 16 * step + lane_ % 4 * 4; }

  [[nodiscard]] TERCET_DEVICE uint2& quartet(Tile tile, int step, int own) const {
    // The swizzle is an exclusive or, so later steps follow from the first.
    const int first = gpu::panel_offset_bytes(token(own), lane_ / 2 % 2) + lane_ % 2 * 8;
    std::byte* rows = stage_.tiles[step / 4].bytes + tile * kBlockTokens * gpu::kPanelRowBytes;
    return *reinterpret_cast<uint2*>(rows + (first ^ step % 4 * 32));
  }

  [[nodiscard]] TERCET_DEVICE Decays raw_gates(const Inputs& p, int step) const {
    if (p.gate_dtype != DType::kFloat32) {
      return {gpu::widen<T, 4>(quartet(kEndKeys, step, 0)),
              gpu::widen<T, 4>(quartet(kEndKeys, step, 1))};
    }
    const auto wide = [&](int own) {
      const Tile tile = lane_ % 2 == 0 ? kEndKeys : kValues;
      return gpu::widen<float, 4>(stage_.octet(tile, token(own), channel(step) / 8));
    };
    const Decays raw{wide(0), wide(1)};
    __syncwarp();  // a neighbour's Kf will replace some of them
    return raw;
  }

  // A left operand whose first eight rows are the quads' first tokens. A sum over channels may take
  // them in any order, so pair 2 i + own is the i-th pair of this lane's channels.
  [[nodiscard]] TERCET_DEVICE gpu::Fragment load(Tile tile, int step) const {
    if (tile == kQueries && !kHasQueries) return {};
    const uint2 first = quartet(tile, step, 0), second = quartet(tile, step, 1);
    return {first.x, second.x, first.y, second.y};
  }

  TERCET_DEVICE void store(Tile tile, int step, const gpu::Fragment& f) const {
    quartet(tile, step, 0) = {f.pairs[0], f.pairs[2]};
    quartet(tile, step, 1) = {f.pairs[1], f.pairs[3]};
  }

  // The norms and the diagonal of P. Tensor cores find them exactly, without unpacking anything.
  TERCET_DEVICE void measure(const Inputs& p) {
    float kk[2][4] = {}, qq[2][4] = {}, qk[2][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto operand = [&](Tile tile, int own, int half) {
        const uint4& row = stage_.octet(tile, lane_ % 8 * 2 + own, 2 * step + half);
        return gpu::ldmatrix(gpu::shared_address(&row));
      };
      const auto left = [&](Tile tile) { return operand(tile, lane_ / 8 % 2, lane_ / 16); };
      const auto right = [&](Tile tile) { return operand(tile, lane_ / 16, lane_ / 8 % 2); };
      const auto add = [](float (&sums)[2][4], const gpu::Fragment& a, const gpu::Fragment& b) {
        gpu::mma<T>(sums[0], a, b.pairs[0], b.pairs[1]);
        gpu::mma<T>(sums[1], a, b.pairs[2], b.pairs[3]);
      };
      const gpu::Fragment k = right(kKeys);
      add(kk, left(kKeys), k);
      if (!kHasQueries) continue;
      const gpu::Fragment q = left(kQueries);
      add(qq, q, right(kQueries));
      add(qk, q, k);
    }
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      k_scale_[own] = inverse_norm(p, diagonal(kk[own] + 2 * own, lane_));
      if (!kHasQueries) continue;
      const float q_inverse_norm = inverse_norm(p, diagonal(qq[own] + 2 * own, lane_));
      q_scale_[own] = p.scale * q_inverse_norm;
      const float score = diagonal(qk[own] + 2 * own, lane_) * q_scale_[own] * k_scale_[own];
      if (lane_ % 4 > 0) continue;
      stage_.scores.at[token(own)][token(own)] = static_cast<T>(score);
      if (kMode == Mode::kReverse) stage_.inverse_norms[token(own)] = {q_inverse_norm, k_scale_[own]};
    }
  }

  static TERCET_DEVICE uint32_t round(float2 x) { return gpu::pack<T>(x.x, x.y); }

  // Replaces 16 channels of q and k by Qe, Ke and Kf, and adds their share of P and N.
  TERCET_DEVICE void scale_channels(int step, const Quartet (&decays)[2]) {
    const gpu::Fragment k = load(kKeys, step), q = load(kQueries, step);
    gpu::Fragment qe, ke, kf, queries[kLevels], keys[kLevels];
    uint32_t earlier_keys[kLevels][2], first_keys[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto decay = [&](int own) {
        return float2{decays[own][2 * i], decays[own][2 * i + 1]};
      };
      const auto query = [&](int own) {
        return gpu::unpack<T>(q.pairs[2 * i + own]) * q_scale_[own];
      };
      const auto key = [&](int own) {
        return gpu::unpack<T>(k.pairs[2 * i + own]) * k_scale_[own];
      };

      // Decayed from the start of the quad's two tokens (in), or to their end (out).
      float2 total = decay(0) * decay(1);
      const float2 q_in[2] = {query(0) * decay(0), query(1) * total};
      const float2 k_in[2] = {key(0) * decay(0), key(1) * total};
      const float2 k_out[2] = {key(0) * decay(1), key(1)};
      first_keys[i] = round(k_out[0]);

      // The decay over the quads before and after this one, in a group that doubles each level.
      float2 before{1, 1}, after{1, 1};
#pragma unroll
      for (int level = 0; level < kLevels; ++level) {
        const int bit = 4 << level;
        const bool later = (lane_ & bit) != 0;
        const auto times = [level](float2 x, float2 factor) {
          return level == 0 ? round(x) : gpu::multiply_pairs<T>(round(x), round(factor));
        };
#pragma unroll
        for (int own = 0; own < 2; ++own) {
          queries[level].pairs[2 * i + own] = times(q_in[own], before);
          keys[level].pairs[2 * i + own] = times(k_in[own], before);
        }
        // Eight columns suffice if each later quad stands in for its partner's second token.
        const uint32_t second = __shfl_xor_sync(gpu::kAllLanes, times(k_out[1], after), bit);
        earlier_keys[level][i] = later ? second : times(k_out[0], after);

        const float2 other{__shfl_xor_sync(gpu::kAllLanes, total.x, bit),
                           __shfl_xor_sync(gpu::kAllLanes, total.y, bit)};
        before = later ? before * other : before;
        after = later ? after : after * other;
        total = total * other;
      }
#pragma unroll
      for (int own = 0; own < 2; ++own) {
        qe.pairs[2 * i + own] = round(q_in[own] * before);
        ke.pairs[2 * i + own] = round(k_in[own] * before);
        kf.pairs[2 * i + own] = round(k_out[own] * after);
      }
      float* place = stage_.block_decay + 16 * step + Stage<T>::decay_position(channel(0));
      if (quad() == 0) *reinterpret_cast<float2*>(place + 4 * i) = total;
    }

    const gpu::Fragment second_tokens{q.pairs[1], k.pairs[1], q.pairs[3], k.pairs[3]};
    gpu::mma<T>(neighbours_, second_tokens, first_keys[0], first_keys[1]);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const uint32_t* right = earlier_keys[level];
      if (kHasQueries) gpu::mma<T>(scores_[level], queries[level], right[0], right[1]);
      gpu::mma<T>(overlaps_[level], keys[level], right[0], right[1]);
    }
    if (kHasQueries) store(kQueries, step, qe);
    store(kKeys, step, ke);
    store(kEndKeys, step, kf);
  }

  // Each level's products are right for the pairs of tokens that it parts.
  TERCET_DEVICE void write_products() const {
    const auto write = [&](int row, int column, float score, float overlap) {
      if (kHasQueries) stage_.scores.at[row][column] = static_cast<T>(score);
      stage_.overlaps[row][column] = overlap;
    };
    const float score = diagonal(neighbours_, lane_), overlap = diagonal(neighbours_ + 2, lane_);
    if (lane_ % 4 == 0) {
      write(token(1), token(0), score * q_scale_[1], overlap * k_scale_[1]);
    }
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const int bit = 1 << level;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int other = gpu::fragment_column(lane_, i);
        if ((quad() & bit) == 0 || (quad() ^ other) >= 2 * bit) continue;
        const int column = 2 * (other & ~bit) + (other >> level & 1);
        write(token(gpu::own_row(i)), column, scores_[level][i], overlaps_[level][i]);
      }
    }
  }

  Stage<T>& stage_;
  int lane_ = gpu::fresh_lane();
  float q_scale_[2] = {}, k_scale_[2] = {};
  float neighbours_[4] = {};  // a quad's second query and key, unscaled, with its first key
  float scores_[kLevels][4] = {}, overlaps_[kLevels][4] = {};
};

}  // namespace tercet::kda::sm90
