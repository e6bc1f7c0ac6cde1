// Joins the segments of a sweep: state[next cut] += M state[cut], or in reverse with M^T.
//
// A block takes 16 values of one head's state along a batch row, and each of its warps 16 keys.
// Both factors enter the tensor cores as bf16 high and low parts, which keep 16 bits.
#include "cuda/launch.cuh"
#include "cuda/split.cuh"
#include "kda/sm90/kernels.h"
#include "kda/sm90/square.cuh"

namespace tercet::kda::sm90 {
namespace {

using namespace gpu;

constexpr int kSquares = kWidth / 16;
constexpr int kThreads = kSquares * kWarpThreads;

// Two neighbouring keys, which lie side by side at the cuts.
TERCET_DEVICE float2& key_pair(const States& states, int cut, int head, int key, int value) {
  float* state = &states.at(cut, head, 0, 0);
  return *reinterpret_cast<float2*>(state + value * kWidth + key);
}

__global__ void __launch_bounds__(kThreads, 1)
    chain_segments(const __grid_constant__ Sweeps sweeps, const __grid_constant__ Segments segments,
                   int heads) {
  __shared__ Square<bf16> entering[2][kSquares];  // high and low, with values on the rows
  const int head = block_index() / kSquares % heads, rest = block_index() / kSquares / heads;
  const Sweep& sweep = sweeps.list[rest % sweeps.count];
  const bool reverse = sweep.mode == Mode::kReverse;
  const int cuts = segments.pieces.cuts() / segments.pieces.documents.tokens.batch;

  // A quad's two rows of the product are neighbouring keys.
  const int own_key = lane_index() / 4 * 2, key = 16 * warp_index() + own_key;
  const auto place = [](int i) { return i / 2 * 4 + i % 2; };
  const auto own_value = [&](int i) { return fragment_column(lane_index(), place(i)); };
  const auto state = [&](int cut, int i) -> float2& {
    return key_pair(sweep.cuts, cut, head, key, block_index() % kSquares * 16 + own_value(i));
  };

  for (int step = 0; step < cuts - 1; ++step) {
    const int cut = rest / sweeps.count * cuts + (reverse ? cuts - 2 - step : step);
    if (segments.joined[cut] == 0) continue;
    const int from = reverse ? cut + 1 : cut, to = reverse ? cut : cut + 1;
    float2 weights[2 * kSquares][2], given[4];
    float sums[8];
#pragma unroll
    for (int i = 0; i < 2 * kSquares; ++i) {
      const int inner = fragment_column(lane_index(), 4 * i);
      const int row = reverse ? inner : key, column = reverse ? key : inner;
      weights[i][0] = key_pair(segments.transitions, cut, head, row, column);
      weights[i][1] = key_pair(segments.transitions, cut, head, row, column + 1);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      given[i] = state(from, i);
      const float2 summary = state(to, i);
      sums[place(i)] = summary.x;
      sums[place(i) + 2] = summary.y;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto staged = [&](int part) -> uint32_t& {
        return reinterpret_cast<uint32_t&>(entering[part][warp_index()].at[own_value(i)][own_key]);
      };
      split<bf16>(given[i].x, given[i].y, staged(0), staged(1));
    }
    __syncthreads();

#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      Fragment high, low;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const float2 first = weights[2 * square + i / 2][0],
                     second = weights[2 * square + i / 2][1];
        split<bf16>(first.x, reverse ? first.y : second.x, high.pairs[i], low.pairs[i]);
        split<bf16>(reverse ? second.x : first.y, second.y, high.pairs[i + 1], low.pairs[i + 1]);
      }
      const Fragment state_high = entering[0][square].fragment<false>();
      multiply_square<bf16>(sums, low, state_high);
      multiply_square<bf16>(sums, high, entering[1][square].fragment<false>());
      multiply_square<bf16>(sums, high, state_high);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) state(to, i) = {sums[place(i)], sums[place(i) + 2]};
  }
}

}  // namespace

void chain(const Inputs& p, const Sweeps& sweeps, const Segments& segments, const Launch& launch) {
  const int64_t states = int64_t{p.documents.tokens.batch} * sweeps.count * p.heads;
  gpu::enqueue(launch, chain_segments, {states * kSquares, kThreads}, sweeps, segments, p.heads);
}

}  // namespace tercet::kda::sm90
