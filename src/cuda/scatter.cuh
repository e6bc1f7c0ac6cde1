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

// A warp's 16 keys by 64 channels, on their way from an accumulator to the sums.
//
// L2 takes atomics fastest in runs of 128 bytes or more, but a key's channels lie in just four
// lanes. So the lanes of neighbouring keys first trade pieces, until 8 or 16 lanes share each key.
template <bool kFixedPoint>
class KeyUpdate {
 public:
  TERCET_DEVICE explicit KeyUpdate(const float (&fragment)[32]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) values_[i] = fragment[i];
#pragma unroll
    for (int bit = 1; bit < kSharedKeys; bit *= 2) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if ((i / 8 & bit) == 0) trade(values_[i], values_[i + 8 * bit], 4 * bit);
      }
    }
    pin(values_);  // the accumulator is free from here on
  }

  // Lane i names the row of the warp's key i. `factor` is scale() or a multiple of it.
  TERCET_DEVICE void add_to(const KeySums& sums, int row, int column, float factor) const {
    using Sum = std::conditional_t<kFixedPoint, int64_t, float>;
    constexpr bool kVectors = !kFixedPoint && kHasVectorAtomics;
    const int lane = lane_index(), quad = lane / 4;
    Sum* first = static_cast<Sum*>(sums.data) + column +
                 scatter_position(quad % kSharedKeys, lane % 4, 0, kVectors);
#pragma unroll
    for (int i = 0; i < 2 * kSharedKeys; ++i) {
      const int half = i / kSharedKeys, neighbour = i % kSharedKeys;
      const int own = __shfl_sync(kAllLanes, row, 8 * half + quad - quad % kSharedKeys + neighbour);
      if (own < 0) continue;
      Sum* row_sums = first + int64_t{own} * sums.pitch;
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
