// The small passes around the loss's kernels, which both GPU backends share.
#pragma once

#include "cuda/scatter.cuh"
#include "indexer_loss/params.h"

namespace tercet::indexer_loss {

// Finds each query's loss, given the live slots' scores in d_scores, which it overwrites.
void compare_with_target(const ForwardParams& p, const Launch& launch);

struct BackwardScratch {
  gpu::FixedPoint fixed_point;
  gpu::KeySums sums;

  BackwardScratch(const BackwardParams& p, Launch& launch);

  // Before and after the kernel that writes d_q and d_weights and adds to the sums.
  void prepare(const BackwardParams& p, const Launch& launch) const;
  void finish(const BackwardParams& p, const Launch& launch) const;
};

// The gradient of a head's products, da = d_loss d_score weight, is rounded to T before it is
// multiplied again. It is far too small for fp16, so it is rounded as `inner` d_score weight, and
// the results are then scaled by `outer`. A warp finds the two for one query.
struct Factors {
  float inner = 1;
  float outer = 0;
  float d_loss = 0;

  template <class T>
  static TERCET_DEVICE Factors of(const BackwardParams& p, Token query, int used_slots) {
    if (used_slots == 0) return {};
    const float d_loss = *p.d_losses.at<float>(query);
    if constexpr (std::is_same_v<T, gpu::fp16>) {
      const float largest = gpu::max_magnitude(p.d_scores.at<const float>(query), used_slots) *
                            gpu::max_magnitude(p.weights.at<const float>(query), p.heads);
      constexpr float kSmallest = 1e-30F;
      if (largest > kSmallest) return {__fdividef(1, largest), d_loss * largest, d_loss};
    }
    return {1, d_loss, d_loss};
  }
};

}  // namespace tercet::indexer_loss
