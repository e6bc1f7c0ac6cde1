// Up to 128 sinks on Hopper, where a head's logits fit in registers: `project`, `weigh` and `mix`
// of products.cuh in one kernel.
#pragma once

#include "sink_attention/passes.cuh"

namespace tercet::sink_attention::sm90 {

inline constexpr int kFusedSinks = 128;

inline bool fuses(const Inputs& p) {
  return p.sinks > 0 && p.sinks <= kFusedSinks && p.queries.count() > 0;
}

void merge_fused(const ForwardParams& p, const Launch& launch);

// Adds the sinks' share to d_q, and fills `terms` for the sinks' own gradients.
void differentiate_fused(const BackwardParams& p, const Launch& launch, Slab slab,
                         const Terms& terms);

}  // namespace tercet::sink_attention::sm90
