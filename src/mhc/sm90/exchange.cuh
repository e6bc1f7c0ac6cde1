// How the blocks of a run find a token's collapse weights while they still hold the token. Each
// posts its slice's part of the pre rows and of the squares in global memory, and adds up
// everyone's.
//
// The board starts as NaN, so a weight that comes out as a number has had every part, and no flag
// or fence is needed.
#pragma once

#include "cuda/between_blocks.cuh"
#include "mhc/sm90/sweep.cuh"

namespace tercet::mhc::sm90 {

struct Board {
  // One sector, which a mover writes whole. It is the pre rows, and twice a zero and the squares.
  struct Note {
    float2 pairs[4];
  };

  Note* notes;  // [tokens, slices]
  int slices;

  static Board take(const PreParams& p, int slices, Launch& launch) {
    return {launch.take<Note>(p.pre_mix ? 0 : int64_t{p.tokens} * slices), slices};
  }

  void enqueue_clear(const PreParams& p, const Launch& launch) const {
    if (p.pre_mix) return;
    check(cudaMemsetAsync(notes, 0xff, sizeof(Note) * p.tokens * slices,
                          static_cast<cudaStream_t>(launch.stream())));
  }

  [[nodiscard]] TERCET_DEVICE Note& at(int token, int slice) const {
    return (notes + slice)[int64_t{token} * slices];
  }
};

// A mover's reading of the board. Its lanes share the slices, and lane i ends with weight i % 4.
class Weigher {
 public:
  TERCET_DEVICE Weigher(const PreParams& p, const Board& board)
      : p_(p), board_(board), alpha_(p.alpha[0]), bias_(p.bias[own_stream()]) {}

  // Starts the reads, whose results stay in registers until `weight` needs them.
  TERCET_DEVICE void request(int token) {
#pragma unroll
    for (int i = 0; i < kHeldParts; ++i) held_[i] = read(token, mover_lane() + i * kMoverLanes);
    if (p_.pre_mix && token < p_.tokens) {
      held_[0].squares = p_.pre_mix[int64_t{token} * kStreams + own_stream()];
    }
  }

  // The whole warp must call it. Every block gets the same bits, as all add in the same order.
  [[nodiscard]] TERCET_DEVICE float weight(int token) const {
    if (p_.pre_mix) return held_[0].squares;
    Part sum = held_[0];
#pragma unroll
    for (int i = 1; i < kHeldParts; ++i) sum += held_[i];
#pragma unroll 1
    for (int first = kHeldParts * kMoverLanes; first < board_.slices; first += kMoverLanes) {
      sum += read(token, first + mover_lane());
    }
    sum_and_spread<2, 1, kStreams>(sum.rows);
    float m = sum.rows[0];
#pragma unroll
    for (int step = kStreams; step < kMoverLanes; step *= 2) {
      m += __shfl_xor_sync(kAllLanes, m, step);
    }
    const float r = quick_inverse_rms(sum_lanes<kMoverLanes>(sum.squares));
    return token < p_.tokens ? pre_weight(p_, fmaf(alpha_ * m, r, bias_)) : 0;
  }

 private:
  static constexpr int kHeldParts = 2;

  struct Part {
    float rows[kStreams], squares;

    TERCET_DEVICE void operator+=(const Part& other) {
#pragma unroll
      for (int i = 0; i < kStreams; ++i) rows[i] += other.rows[i];
      squares += other.squares;
    }
  };

  static TERCET_DEVICE int own_stream() { return mover_lane() % kStreams; }

  // To a few ulp, as the mover waits for it in every step.
  [[nodiscard]] TERCET_DEVICE float quick_inverse_rms(float squares) const {
    if (p_.megatron) return inverse_rms(p_, squares);
    return rsqrtf(fmaf(squares, rcp(static_cast<float>(p_.columns())), p_.norm_eps));
  }

  [[nodiscard]] TERCET_DEVICE Part read(int token, int slice) const {
    if (p_.pre_mix || token >= p_.tokens || slice >= board_.slices) return {};
    const float2* pairs = board_.at(token, slice).pairs;
    const float4 rows = load_relaxed(reinterpret_cast<const float4*>(pairs));
    return {{rows.x, rows.y, rows.z, rows.w}, load_relaxed(&pairs[2].y)};
  }

  const PreParams& p_;
  const Board& board_;
  float alpha_, bias_;
  Part held_[kHeldParts];
};

}  // namespace tercet::mhc::sm90
