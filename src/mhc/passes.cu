#include "mhc/passes.cuh"

namespace tercet::mhc {
namespace {

using namespace gpu;

template <int kStreams>
__global__ void __launch_bounds__(kPassThreads)
    gates(const __grid_constant__ PreParams p, PartialSums sums, int pitch, float* scratch) {
  derive_gates<kStreams>(p, sums, pitch, scratch, block_index());
}

template <int kStreams>
__global__ void __launch_bounds__(kGateTokens)
    gates_backward(const __grid_constant__ PreBackwardParams p, GateGradients gradients,
                   float* scratch) {
  const int token = block_index() * kGateTokens + thread_index();
  if (token >= p.tokens) return;
  Gates<kStreams>(p, token, {scratch + token, p.tokens}).backward(p.d_out, gradients);
}

TERCET_DEVICE void sum_terms(const PreBackwardParams& p, const float* terms, int row) {
  __shared__ float warp_sums[kPassWarps];
  float sum = 0;
#pragma unroll 16
  for (int token = thread_index(); token < p.tokens; token += kPassThreads) {
    sum += terms[int64_t{row} * p.tokens + token];
  }
  sum = sum_lanes(sum);
  if (lane_index() == 0) warp_sums[warp_index()] = sum;
  __syncthreads();
  sum = sum_lanes<kPassWarps>(warp_sums[lane_index() % kPassWarps]);
  if (thread_index() == 0) sum_of_terms(p, row) = sum;
}

// The first blocks take a row of terms each. In the rest, a thread takes one partial sum.
__global__ void __launch_bounds__(kPassThreads)
    totals(const __grid_constant__ PreBackwardParams p, const float* terms, PartialSums d_phi,
           PartialSums d_mixing) {
  const int term_rows = p.rows() + p.parts();
  if (block_index() < term_rows) return sum_terms(p, terms, block_index());
  const int64_t index = int64_t{block_index() - term_rows} * kPassThreads + thread_index();
  if (index < d_mixing.size) {
    store_d_mixing(p.d_previous, index / kUsualMixing, static_cast<int>(index % kUsualMixing),
                   d_mixing.total(index));
  } else if (const int64_t rest = index - d_mixing.size; rest < d_phi.size) {
    p.d_phi[rest] = d_phi.total(rest);
  }
}

}  // namespace

void enqueue_gates(const PreParams& p, PartialSums sums, int pitch, Launch& launch) {
  auto* scratch = launch.take<float>(int64_t{p.tokens} * gate_scratch_floats(p, false));
  if (launch.planning()) return;
  with_streams(p, [&]<int kStreams>() {
    enqueue(launch, gates<kStreams>, {ceil_div(p.tokens, kGateTokens), kPassThreads}, p, sums,
            pitch, scratch);
  });
}

void enqueue_gates_backward(const PreBackwardParams& p, const GateGradients& gradients,
                            Launch& launch) {
  auto* scratch = launch.take<float>(int64_t{p.tokens} * gate_scratch_floats(p, true));
  if (launch.planning()) return;
  with_streams(p, [&]<int kStreams>() {
    enqueue(launch, gates_backward<kStreams>, {ceil_div(p.tokens, kGateTokens), kGateTokens}, p,
            gradients, scratch);
  });
}

void enqueue_totals(const PreBackwardParams& p, const GateGradients& gradients, PartialSums d_phi,
                    PartialSums d_mixing, Launch& launch) {
  if (launch.planning()) return;
  const int64_t blocks =
      p.rows() + p.parts() + ceil_div<int64_t>(d_phi.size + d_mixing.size, kPassThreads);
  enqueue(launch, totals, {blocks, kPassThreads}, p, gradients.terms, d_phi, d_mixing);
}

}  // namespace tercet::mhc
