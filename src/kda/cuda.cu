// The forward pass and the summaries on any card: each result is one sweep.
#include "kda/sweep.cuh"

namespace tercet::kda {

void forward_cuda(const ForwardParams& p, Launch& launch) {
  if (launch.planning()) return;
  sweep(p, {.values = p.v, .out = p.out, .from = p.initial, .to = p.final}, launch);
  clear_padding_gpu(p.documents, token_results(p), launch);
  if (!p.response && !p.transition) return;
  sweep(without_values(p), {.out = p.response, .from_identity = true, .to = p.transition}, launch);
}

void summary_cuda(const SummaryParams& p, Launch& launch) {
  if (launch.planning()) return;
  if (p.state) sweep(p, {.values = p.v, .to = p.state}, launch);
  if (p.transition) sweep(without_values(p), {.from_identity = true, .to = p.transition}, launch);
  if (p.gradient) {
    sweep(p, {.direction = TokenSweep::Direction::kReverse, .values = p.d_out, .to = p.gradient},
          launch);
  }
}

}  // namespace tercet::kda
