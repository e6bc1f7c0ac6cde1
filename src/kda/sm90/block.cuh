// Everything about 16 tokens that does not depend on the state, prepared by one warp.
//
// With D_ij the decay from token j to token i, E from before the block to a token, and F from a
// token to the block's end:
//
//   Qe = s q E      Ke = -a E      Kf = b F
//   P_ij = s q_i . b_j D_ij  (j <= i)      N_ij = -a_i . b_j D_ij  (j < i)
//
// The key that writes to the state holds beta: a = k and b = beta k, or in reverse the other way.
//
// A product on tensor cores needs D_ij as a factor of i times a factor of j, and neither may
// overflow. So the block is halved again and again. Each pair of tokens is parted at one level, and
// there D_ij is the decay from j to the parting times the decay from the parting to i. Every factor
// is a product of decays, at most 1, so one path is exact and equally fast for any gate.
//
// A quad of lanes holds two neighbouring tokens, and each of its lanes a quarter of their channels.
#pragma once

#include "cuda/panel.cuh"
#include "cuda/split.cuh"
#include "kda/sm90/activations.cuh"
#include "kda/sm90/kernels.h"
#include "kda/sm90/square.cuh"

namespace tercet::kda::sm90 {

// A stage's four tiles of 16 tokens by 128 channels, and what each holds before and after.
enum Tile : uint8_t {
  kKeys,     // k, then Ke
  kQueries,  // q, then Qe. Without queries, what rounding has taken from Kf
  kEndKeys,  // g, then Kf. Of an fp32 g, the first four of every eight channels
  kValues,   // the rest of an fp32 g, then v or d_out, then the sweep's results
};

template <class T>
struct Stage {
  Square<T> scores;                                            // P
  Square<T> inverse;                                           // of I - N, transposed
  alignas(16) float overlaps[kBlockTokens][kBlockTokens + 4];  // N
  alignas(16) float block_decay[kWidth];                       // placed by decay_position
  alignas(16) float2 key_factors[kBlockTokens];                // from k as given to -a and to b
  TokenScales scales[kBlockTokens];                            // in reverse only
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

TERCET_DEVICE Quartet operator*(Quartet a, const Quartet& b) {
  a.transform([&](float x, int i) { return x * b[i]; });
  return a;
}

TERCET_DEVICE Quartet operator*(const Quartet& a, float b) { return a * Quartet{b, b, b, b}; }

// Forward substitution in fp32, a lane to each column.
template <class T>
TERCET_DEVICE void invert(Stage<T>& stage) {
  const int lane = gpu::fresh_lane();
  const int column = lane % kBlockTokens;
  Octet solved[2];
#pragma unroll
  for (int row = 0; row < kBlockTokens; ++row) {
    float sum = row == column ? 1 : 0;
#pragma unroll
    for (int j = 0; j < row; ++j) sum += stage.overlaps[row][j] * solved[j / 8][j % 8];
    solved[row / 8][row % 8] = sum;
  }
  const int half = lane / kBlockTokens;
  reinterpret_cast<uint4*>(stage.inverse.at[column])[half] =
      half == 0 ? gpu::narrow<T>(solved[0]) : gpu::narrow<T>(solved[1]);
}

template <class T, Mode kMode>
class BlockFactors {
 public:
  // Replaces q, k and g in `stage` by Qe, Ke and Kf. `shifts` are the gate's, for every channel.
  // `beta` is that of the token with the lane's number.
  TERCET_DEVICE BlockFactors(const Inputs& p, const HeadGate& gate, const float* shifts, float beta,
                             int live, Stage<T>& stage)
      : stage_(stage) {
    measure(p, beta);
    lane_ = gpu::fresh_lane();
    __syncwarp();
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

  // Leaves P and the inverse in the stage.
  TERCET_DEVICE void solve() {
    lane_ = gpu::fresh_lane();
    write_products();
    __syncwarp();
    invert(stage_);
  }

 private:
  static constexpr bool kHasQueries = has_queries(kMode), kReverse = kMode == Mode::kReverse;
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
      const int row = (lane_ % 2 == 0 ? kEndKeys : kValues) * kBlockTokens + token(own);
      const int offset = gpu::panel_offset_bytes(row, lane_ / 2 % 2) ^ step % 4 * 32;
      return gpu::widen<float, 4>(*reinterpret_cast<uint4*>(stage_.tiles[step / 4].bytes + offset));
    };
    const Decays raw{wide(0), wide(1)};
    __syncwarp();  // a neighbour's Kf will replace some of them
    return raw;
  }

  // The norms and the diagonal of P. Tensor cores find them exactly, without unpacking anything.
  TERCET_DEVICE void measure(const Inputs& p, float lane_beta) {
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
      const float beta = __shfl_sync(gpu::kAllLanes, lane_beta, token(own));
      const float k_squares = diagonal(kk[own] + 2 * own, lane_);
      const float k_inverse_norm = inverse_norm(p, k_squares);
      const float2 factors{-k_inverse_norm * (kReverse ? beta : 1),
                           k_inverse_norm * (kReverse ? 1 : beta)};
      if (lane_ % 4 == 0) stage_.key_factors[token(own)] = factors;
      if (!kHasQueries) continue;
      const float q_squares = diagonal(qq[own] + 2 * own, lane_);
      const float q_inverse_norm = inverse_norm(p, q_squares);
      q_scale_[own] = p.scale * q_inverse_norm;
      const float score = diagonal(qk[own] + 2 * own, lane_) * q_scale_[own] * factors.y;
      if (lane_ % 4 > 0) continue;
      stage_.scores.at[token(own)][token(own)] = static_cast<T>(score);
      if (!kReverse) continue;
      const float bound = fmaxf(norm(q_squares, q_scale_[own]), norm(k_squares, factors.x));
      stage_.scales[token(own)] = {q_inverse_norm, k_inverse_norm, beta, bound};
    }
  }

  static TERCET_DEVICE float norm(float squares, float scale) {
    return fabsf(scale) * gpu::rcp(gpu::rsqrt(squares));
  }

  static TERCET_DEVICE uint2 round(const Quartet& x) {
    return {gpu::pack<T>(x[0], x[1]), gpu::pack<T>(x[2], x[3])};
  }

  // Each quad gives two rows of the left operand and one column of the right. A sum over channels
  // may take them in any order.
  static TERCET_DEVICE void add_product(float* sums, uint2 upper, uint2 lower, uint2 column) {
    gpu::mma<T>(sums, {upper.x, lower.x, upper.y, lower.y}, column.x, column.y);
  }

  // Replaces 16 channels of q and k by Qe, Ke and Kf, and adds their share of P and N.
  TERCET_DEVICE void scale_channels(int step, const Quartet (&decays)[2]) {
    const auto given = [&](Tile tile, int own) {
      return tile == kKeys || kHasQueries ? quartet(tile, step, own) : uint2{};
    };
    const auto q = [&](int own) { return gpu::widen<T, 4>(given(kQueries, own)) * q_scale_[own]; };
    const auto k = [&](int own) { return gpu::widen<T, 4>(given(kKeys, own)); };
    const float2 factors[2] = {stage_.key_factors[token(0)], stage_.key_factors[token(1)]};

    // Decayed from the start of the quad's two tokens (in), or to their end (out).
    Quartet total = decays[0] * decays[1];
    const Quartet q_in[2] = {q(0) * decays[0], q(1) * total};
    const Quartet k_in[2] = {k(0) * factors[0].x * decays[0], k(1) * factors[1].x * total};
    const Quartet k_out[2] = {k(0) * factors[0].y * decays[1], k(1) * factors[1].y};
    add_product(neighbours_, given(kQueries, 1), given(kKeys, 1), round(k_out[0]));

    // The decay over the quads before and after this one, in a group that doubles each level.
    Quartet before{1, 1, 1, 1}, after = before;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const int bit = 4 << level;
      const bool later = (lane_ & bit) != 0;
      const auto partner = [bit](auto x) { return __shfl_xor_sync(gpu::kAllLanes, x, bit); };
      const auto times = [level](const Quartet& x, const Quartet& factor) {
        const uint2 a = round(x), b = round(factor);
        if (level == 0) return a;
        return uint2{gpu::multiply_pairs<T>(a.x, b.x), gpu::multiply_pairs<T>(a.y, b.y)};
      };
      // Eight columns suffice if each later quad stands in for its partner's second token.
      const uint2 first = times(k_out[0], after), second = times(k_out[1], after);
      const uint2 seconds{partner(second.x), partner(second.y)};
      const uint2 earlier{later ? seconds.x : first.x, later ? seconds.y : first.y};
      add_product(overlaps_[level], times(k_in[0], before), times(k_in[1], before), earlier);
      if (kHasQueries) {
        add_product(scores_[level], times(q_in[0], before), times(q_in[1], before), earlier);
      }

      Quartet other = total;
      other.transform([&](float x, int /*i*/) { return partner(x); });
      before.transform([&](float x, int i) { return later ? x * other[i] : x; });
      after.transform([&](float x, int i) { return later ? x : x * other[i]; });
      total = total * other;
    }
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      if (kHasQueries) quartet(kQueries, step, own) = round(q_in[own] * before);
      quartet(kKeys, step, own) = round(k_in[own] * before);
      const Quartet end_keys = k_out[own] * after;
      uint2 high, low;
      gpu::split<T>(end_keys[0], end_keys[1], high.x, low.x);
      gpu::split<T>(end_keys[2], end_keys[3], high.y, low.y);
      quartet(kEndKeys, step, own) = high;
      if (!kHasQueries) quartet(kQueries, step, own) = low;
    }
    if (quad() > 0) return;
    float* place = stage_.block_decay + 16 * step + Stage<T>::decay_position(channel(0));
    *reinterpret_cast<float2*>(place) = {total[0], total[1]};
    *reinterpret_cast<float2*>(place + 4) = {total[2], total[3]};
  }

  // Each level's products are right for the pairs of tokens that it parts.
  TERCET_DEVICE void write_products() const {
    const auto write = [&](int row, int column, float score, float overlap) {
      if (kHasQueries) stage_.scores.at[row][column] = static_cast<T>(score);
      stage_.overlaps[row][column] = overlap;
    };
    const float score = diagonal(neighbours_, lane_), overlap = diagonal(neighbours_ + 2, lane_);
    if (lane_ % 4 == 0) {
      write(token(1), token(0), score * q_scale_[1], overlap * stage_.key_factors[token(1)].x);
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
  int lane_ = gpu::fresh_lane();  // read anew for each phase, so that they share no registers
  float q_scale_[2] = {};
  float neighbours_[4] = {};  // a quad's second query and key, unscaled, with its first key
  float scores_[kLevels][4] = {}, overlaps_[kLevels][4] = {};
};

}  // namespace tercet::kda::sm90
