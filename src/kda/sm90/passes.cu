// The small passes around KDA's two Hopper kernels.
#include "cuda/launch.cuh"
#include "kda/sm90/activations.cuh"
#include "kda/sm90/kernels.h"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

constexpr int kChainColumns = 8;
constexpr int kChainParts = kWidth / kChainColumns;

// state[next cut] += M state[cut] along a batch row, in fp32; in reverse with M^T. A block takes
// some columns of one head's state, and a thread one row of them.
__global__ void __launch_bounds__(kWidth)
    chain_segments(const __grid_constant__ Sweeps sweeps, int heads) {
  alignas(16) __shared__ Octet entering[kWidth];
  const int row = thread_index(), first_column = block_index() % kChainParts * kChainColumns;
  const int head = block_index() / kChainParts % heads, rest = block_index() / kChainParts / heads;
  const Sweep& sweep = sweeps.list[rest % (sweeps.count - 1)];
  const States& transitions = sweeps.list[sweeps.count - 1].cuts;
  const bool reverse = sweep.mode == Mode::kReverse;
  const int64_t stride = reverse ? transitions.key_stride : transitions.value_stride;
  const int cuts = sweeps.segments.cuts() / sweeps.segments.documents.tokens.batch;

  for (int step = 0; step < cuts - 1; ++step) {
    const int cut = rest / (sweeps.count - 1) * cuts + (reverse ? cuts - 2 - step : step);
    if (sweeps.joined[cut] == 0) continue;
    const auto element = [&](bool leaving, int column) -> float& {
      return sweep.cuts.at(cut + int{leaving != reverse}, head, row, first_column + column);
    };
    Octet sums{};
    sums.transform([&](float /*old*/, int column) { return element(true, column); });
    __syncthreads();
    entering[row].transform([&](float /*old*/, int column) { return element(false, column); });
    __syncthreads();
    const float* weights = &transitions.at(cut, head, reverse ? 0 : row, reverse ? row : 0);
    float own[kWidth];
#pragma unroll
    for (int other = 0; other < kWidth; ++other) own[other] = weights[other * stride];
    pin(own);  // all in flight at once
#pragma unroll
    for (int other = 0; other < kWidth; ++other) {
      sums.transform(
          [&](float sum, int column) { return sum + own[other] * entering[other][column]; });
    }
#pragma unroll
    for (int column = 0; column < kChainColumns; ++column) element(true, column) = sums[column];
  }
}

// A warp takes one key head of a token: half of it dq, and half dk.
template <class T>
__global__ void __launch_bounds__(kPassThreads)
    sum_groups(const __grid_constant__ BackwardParams p,
               const __grid_constant__ GradientScratch scratch) {
  const int64_t number = warp_in_grid();
  if (number >= int64_t{p.documents.tokens.count()} * p.key_heads) return;
  const Token token = p.documents.tokens[static_cast<int>(number / p.key_heads)];
  const Span covered = p.documents.covered(token.batch);
  if (token.row < covered.start || token.row >= covered.end) return;
  const int key_head = static_cast<int>(number % p.key_heads), group = p.heads / p.key_heads;
  const bool keys = lane_index() >= 16;
  const Rows &from = keys ? scratch.dk : scratch.dq, &to = keys ? p.dk : p.dq;
  Octet sums{};
  for (int head = key_head * group; head < (key_head + 1) * group; ++head) {
    const Octet part =
        widen<T, 8>(reinterpret_cast<const uint4*>(from.at<T>(token, head))[lane_index() % 16]);
    sums.transform([&](float sum, int i) { return sum + part[i]; });
  }
  reinterpret_cast<uint4*>(to.at<T>(token, key_head))[lane_index() % 16] = narrow<T>(sums);
}

constexpr int kSumWarps = 32;
constexpr int kSumColumns = 16;
constexpr int kSumParts = GradientScratch::kSums / kSumColumns;

// A block takes 16 of a head's sums, and each half of a warp some of the chunks.
__global__ void __launch_bounds__(kSumWarps* kWarpThreads)
    sum_parameters(const __grid_constant__ BackwardParams p, const float* sums) {
  __shared__ float partial[2 * kSumWarps][kSumColumns];
  const int head = block_index() / kSumParts, own = thread_index() % kSumColumns;
  const int column = block_index() % kSumParts * kSumColumns + own;
  const Pieces chunks = Checkpoints::chunks(p);
  float sum = 0;
  for (int chunk = thread_index() / kSumColumns; chunk < chunks.count(); chunk += 2 * kSumWarps) {
    if (chunks[chunk].span.length() == 0) continue;
    sum += sums[(int64_t{chunk} * p.heads + head) * GradientScratch::kSums + column];
  }
  partial[thread_index() / kSumColumns][own] = sum;
  __syncthreads();
  if (warp_index() > 0) return;
  sum = 0;
  for (const auto& part : partial) sum += part[own];
  const float total = sum_lanes<kSumColumns>(sum);
  if (column < kWidth && p.d_dt_bias && lane_index() == own)
    p.d_dt_bias[head * kWidth + column] = sum;
  if (column == kWidth && p.d_a_log && lane_index() == 0) p.d_a_log[head] = total;
}

}  // namespace

void chain(const Inputs& p, const Sweeps& summaries, const Launch& launch) {
  const int64_t states = int64_t{p.documents.tokens.batch} * (summaries.count - 1) * p.heads;
  gpu::enqueue(launch, chain_segments, {states * kChainParts, kWidth}, summaries, p.heads);
}

void sum_gradients(const BackwardParams& p, const GradientScratch& scratch, const Launch& launch) {
  if (p.heads != p.key_heads) {
    gpu::with_half_type(p.dtype, [&]<class T>() {
      const int64_t rows = int64_t{p.documents.tokens.count()} * p.key_heads;
      gpu::enqueue(launch, sum_groups<T>, gpu::warp_each(rows), p, scratch);
    });
  }
  if (p.d_a_log || p.d_dt_bias) {
    const gpu::Grid grid{p.heads * kSumParts, kSumWarps * gpu::kWarpThreads};
    gpu::enqueue(launch, sum_parameters, grid, p, scratch.sums);
  }
}

}  // namespace tercet::kda::sm90
