// The powers of two that bring a chunk's scores, and its decayed q and k, into fp16's range.
//
// Where keys are alike, the terms of the gate's gradient cancel, and bf16 is too coarse for their
// factors. Those are the gradient kernel's own, so they can be fp16 whatever the inputs are.
#pragma once

#include "kda/sm90/chunk.cuh"

namespace tercet::kda::sm90 {

// The sums also hold the states' terms, which must not overflow where the rest is zero.
inline constexpr float kMostOperandGain = 0x1p32F, kMostSumGain = 0x1p64F;

// Magnitudes are ordered as their bits are.
TERCET_DEVICE float largest_in_warp(float magnitude) {
  return __uint_as_float(__reduce_max_sync(gpu::kAllLanes, __float_as_uint(magnitude)));
}

// Takes a magnitude to between 2^13 and 2^14.
TERCET_DEVICE float gain_for(float magnitude) {
  constexpr uint32_t kExponentBits = 0x7f800000;
  return 0x1p13F * gpu::rcp(__uint_as_float(__float_as_uint(magnitude) & kExponentBits));
}

// One warp finds each token's factors, and the operands' gain.
TERCET_DEVICE void measure_tokens(const Inputs& p, const Work& work, ChunkStorage& shared) {
  const int lane = gpu::fresh_lane();
  float bound = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = kHalfTokens * half + lane;
    const TokenScales own = work.scales[row];
    shared.factors[row] = {own.q_inverse_norm * p.scale, own.k_inverse_norm * own.beta};
    bound = fmaxf(bound, own.bound);
  }
  const float gain = fminf(gain_for(largest_in_warp(bound)), kMostOperandGain);
  if (lane == 0) shared.gains.operands = gain;
}

TERCET_DEVICE void measure_scores(const gpu::Accumulator<kHalfTokens>& scores,
                                  ChunkStorage& shared) {
  float own = 0;
#pragma unroll
  for (const float score : scores) own = fmaxf(own, fabsf(score));
  const float largest = largest_in_warp(own);
  const int thread = gpu::fresh_thread();
  if (thread % gpu::kWarpThreads == 0) shared.largest_scores[thread / gpu::kWarpThreads] = largest;
}

// Returns the scores' gain, and leaves that of the sums. A barrier must follow the measurements.
TERCET_DEVICE float settle_gains(ChunkStorage& shared) {
  const int thread = gpu::fresh_thread();
  const float largest = largest_in_warp(shared.largest_scores[thread % kChunkWarps]);
  const float operands = shared.gains.operands;
  const float gain = fminf(gain_for(largest), kMostSumGain * gpu::rcp(operands));
  if (thread == 0) shared.gains.sums = operands * gain;
  return gain;
}

}  // namespace tercet::kda::sm90
