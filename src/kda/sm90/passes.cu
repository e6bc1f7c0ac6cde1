// The ordered sums that follow KDA's gradient kernel.
#include "cuda/launch.cuh"
#include "kda/sm90/activations.cuh"
#include "kda/sm90/kernels.h"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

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
