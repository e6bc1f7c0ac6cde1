// The decoding step on any card. A block holds 32 columns of one state in registers, so the state
// is read and written once. Neighbouring threads take whichever of its dimensions is contiguous.
#include "kda/tokens.cuh"

namespace tercet::kda {
namespace {

using namespace gpu;

// The sum over the threads that share a column.
TERCET_DEVICE float column_sum(float (&shares)[kColumnThreads][kBlockColumns], int part, int column,
                               float own) {
  shares[part][column] = own;
  __syncthreads();
  float sum = 0;
  for (const auto& row : shares) sum += row[column];
  return sum;
}

template <int kWidth>
__global__ void __launch_bounds__(kBlockThreads) step(const __grid_constant__ ForwardParams p) {
  constexpr int kOwn = kWidth / kColumnThreads;
  __shared__ StagedToken<kWidth> staged;
  __shared__ float recalled[kColumnThreads][kBlockColumns], answered[kColumnThreads][kBlockColumns];
  const StateTile tile(p);
  const Token token{tile.item, 0};
  const bool keys_adjacent = p.initial.key_stride < p.initial.value_stride;
  const int part = keys_adjacent ? thread_index() % kColumnThreads : warp_index();
  const int local = keys_adjacent ? thread_index() / kColumnThreads : lane_index();
  const int column = tile.first_column + local;
  const bool real = column < p.value_width;

  float state[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int key = i * kColumnThreads + part;
    state[i] = real && key < p.key_width ? p.initial.at(tile.item, tile.head, key, column) : 0;
  }
  const float value = real ? Vector(p.v, p.dtype, token, tile.head)[column] : 0;
  if (warp_index() == 0) staged.load(p, token, tile.head, true);
  __syncthreads();

  float recall = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    state[i] *= staged.decay[i * kColumnThreads + part];
    recall += state[i] * staged.k[i * kColumnThreads + part];
  }
  const float write = staged.beta * (value - column_sum(recalled, part, local, recall));
  float answer = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int key = i * kColumnThreads + part;
    state[i] += write * staged.k[key];
    answer += state[i] * staged.q[key];
    if (real && key < p.key_width) p.final.at(tile.item, tile.head, key, column) = state[i];
  }
  answer = column_sum(answered, part, local, answer);
  if (real && part == 0) Vector(p.out, p.dtype, token, tile.head).set(column, answer);
}

}  // namespace

void step_gpu(const ForwardParams& p, Launch& launch) {
  if (launch.planning()) return;
  with_padded_width(p, [&]<int kWidth>() {
    enqueue(launch, step<kWidth>, StateTile::grid(p, p.documents.count), p);
  });
}

}  // namespace tercet::kda
