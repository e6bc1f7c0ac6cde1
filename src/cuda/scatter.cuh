// Sums of key gradients, which many queries add to at once.
//
// The sums are fp32, or 64-bit fixed point in deterministic mode: integer adds are exact, so their
// order does not matter. The unit of the fixed point comes from a bound on every sum, so nothing
// can overflow. If that bound is not finite, the whole gradient is NaN.
#pragma once

#include "core/launch.h"
#include "cuda/warp.cuh"

namespace tercet::gpu {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
inline constexpr bool kHasVectorAtomics = true;
#else
inline constexpr bool kHasVectorAtomics = false;
#endif

// Chooses the fixed point. Take it while planning; let a kernel fill `bounds`; then call choose().
struct FixedPoint {
  double* bounds = nullptr;  // for each query, the most that it adds to any one sum
  float* scale = nullptr;    // units per 1.0; null unless the call is deterministic

  static FixedPoint take(Launch& launch, int queries);
  void choose(const Launch& launch, int queries) const;
};

// A row for each key: the latent channels, then the RoPE channels, each padded to whole panels and
// permuted as scatter_position() says.
struct KeySums {
  void* data;
  const float* scale;
  Tokens keys;
  Widths widths;
  int rope_column;
  int pitch;

  static KeySums take(Launch& launch, Tokens keys, Widths widths, const FixedPoint& fixed_point);
  void clear(const Launch& launch) const;
  void round_into(const Launch& launch, const SplitRows& gradient, DType dtype) const;

  // A key's row, or -1 for a dead slot.
  [[nodiscard]] TERCET_DEVICE int row(int batch, int key) const {
    return key < 0 ? -1 : batch * keys.length + key;
  }
};

// A place in a row of sums, given that place in the first. In this form it takes one instruction.
template <class Sum>
TERCET_DEVICE Sum* in_row(Sum* first, uint32_t row, uint32_t pitch) {
  const uint32_t pitch_bytes = pitch * sizeof(Sum);
  return reinterpret_cast<Sum*>(reinterpret_cast<std::byte*>(first) + uint64_t{row} * pitch_bytes);
}

// L2 takes atomics fastest in runs of 128 bytes or more, but an accumulator has a key's channels in
// just four lanes. So the lanes of kKeys neighbouring keys trade pieces, until all share each key.
template <int kKeys>
struct SharedKeys {
  static TERCET_DEVICE void trade_pieces(float (&values)[32]) {
#pragma unroll
    for (int bit = 1; bit < kKeys; bit *= 2) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if ((i / 8 & bit) == 0) trade(values[i], values[i + 8 * bit], 4 * bit);
      }
    }
  }

  // Which of the warp's 16 keys is number i of the 2 kKeys that a lane then has.
  static TERCET_DEVICE int key(int lane, int i) {
    return i / kKeys * 8 + lane / (4 * kKeys) * kKeys + i % kKeys;
  }
};

// A warp's 16 keys by 64 channels, on their way from an accumulator to the sums.
template <bool kFixedPoint>
class KeyUpdate {
 public:
  TERCET_DEVICE explicit KeyUpdate(const float (&fragment)[32]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) values_[i] = fragment[i];
    SharedKeys<kSharedKeys>::trade_pieces(values_);
    pin(values_);  // the accumulator is free from here on
  }

  // Lane i names the row of the warp's key i. `factor` is scale() or a multiple of it.
  TERCET_DEVICE void add_to(const KeySums& sums, int row, int column, float factor) const {
    using Sum = std::conditional_t<kFixedPoint, int64_t, float>;
    constexpr bool kVectors = !kFixedPoint && kHasVectorAtomics;
    const int lane = lane_index(), quad = lane / 4;
    Sum* first = static_cast<Sum*>(sums.data) + column +
                 scatter_position(quad % kSharedKeys, lane % 4, 0, kVectors);
    // A shuffle waits behind every atomic before it, so rows are fetched four at a time.
    int rows[4];
#pragma unroll
    for (int i = 0; i < 2 * kSharedKeys; ++i) {
      if (i % 4 == 0) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          rows[j] = __shfl_sync(kAllLanes, row, SharedKeys<kSharedKeys>::key(lane, i + j));
      }
      if (rows[i % 4] < 0) continue;
      const int half = i / kSharedKeys, neighbour = i % kSharedKeys;
      Sum* row_sums = in_row(first, rows[i % 4], sums.pitch);
#pragma unroll
      for (int piece = 0; piece < 4; piece += kSharedKeys) {
        const float* from = values_ + 8 * (piece + neighbour) + 2 * half;
        const float x[4] = {factor * from[0], factor * from[1], factor * from[4], factor * from[5]};
        Sum* to = row_sums + scatter_position(piece, 0, 0, kVectors);
        if constexpr (kVectors) {
          red_add(to, float4{x[0], x[1], x[2], x[3]});
        } else {
#pragma unroll
          for (int e = 0; e < 4; ++e) red_add(to + scatter_position(0, 0, e, false), to_sum(x[e]));
        }
      }
    }
  }

  static TERCET_DEVICE float scale(const KeySums& sums) { return kFixedPoint ? *sums.scale : 1.0F; }

 private:
  static constexpr int kSharedKeys = kFixedPoint ? 4 : 2;

  static TERCET_DEVICE auto to_sum(float x) {
    if constexpr (kFixedPoint) {
      return static_cast<int64_t>(__float2ll_rn(x));
    } else {
      return x;
    }
  }

  float values_[32];
};

}  // namespace tercet::gpu
