// The small passes around KDA's two Hopper kernels.
#include "cuda/launch.cuh"
#include "kda/sm90/activations.cuh"
#include "kda/sm90/kernels.h"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

constexpr int kChainColumns = 8;
constexpr int kChainParts = kWidth / kChainColumns;
constexpr int kChainThreads = kWidth * kChainColumns;

// state[next cut] += M state[cut] along a batch row, in fp32; in reverse with M^T. A block takes
// eight columns of one head's state. Eight lanes share a row's products, and end with a column
// each.
__global__ void __launch_bounds__(kChainThreads)
    chain_segments(const __grid_constant__ Sweeps sweeps, const __grid_constant__ Segments segments, int heads) {
  alignas(16) __shared__ float entering[kWidth][kChainColumns + 4];
  const int row = thread_index() / kChainColumns, own = thread_index() % kChainColumns;
  const int column = block_index() % kChainParts * kChainColumns + own;
  const int head = block_index() / kChainParts % heads, rest = block_index() / kChainParts / heads;
  const Sweep& sweep = sweeps.list[rest % sweeps.count];
  const States& transitions = segments.transitions;
  const bool reverse = sweep.mode == Mode::kReverse;
  const int cuts = segments.pieces.cuts() / segments.pieces.documents.tokens.batch;

  for (int step = 0; step < cuts - 1; ++step) {
    const int cut = rest / sweeps.count * cuts + (reverse ? cuts - 2 - step : step);
    if (segments.joined[cut] == 0) continue;
    Floats<kWidth / kChainColumns> weights;
    const float* first = &transitions.at(cut, head, reverse ? own : row, reverse ? row : own);
    weights.transform([&](float /*old*/, int i) {  // M's columns are contiguous
      return reverse ? first[i * kChainColumns] : first[i * kChainColumns * kWidth];
    });
    float& leaving = sweep.cuts.at(reverse ? cut : cut + 1, head, row, column);
    const float added = leaving, given = sweep.cuts.at(reverse ? cut + 1 : cut, head, row, column);
    __syncthreads();
    entering[row][own] = given;
    __syncthreads();
    Octet sums;
#pragma unroll
    for (int i = 0; i < kWidth / kChainColumns; ++i) {
      const Octet other = load_floats<kChainColumns>(entering[i * kChainColumns + own]);
      sums.transform([&](float sum, int j) { return sum + weights[i] * other[j]; });
    }
    sum_and_spread<kChainColumns / 2, 1, kChainColumns>(sums.values);
    leaving = added + sums[0];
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

void chain(const Inputs& p, const Sweeps& sweeps, const Segments& segments, const Launch& launch) {
  const int64_t states = int64_t{p.documents.tokens.batch} * sweeps.count * p.heads;
  gpu::enqueue(launch, chain_segments, {states * kChainParts, kChainThreads}, sweeps, segments, p.heads);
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
