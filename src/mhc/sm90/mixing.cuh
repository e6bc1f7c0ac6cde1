// What a thread does with a few neighbouring channels of one token. Merging a branch is a 5 x 4
// product, whose sources are the four streams and the branch's output.
#pragma once

#include "cuda/split.cuh"
#include "mhc/passes.cuh"

namespace tercet::mhc::sm90 {

using namespace gpu;

inline constexpr int kStreams = kUsualStreams;
inline constexpr int kSources = kStreams + 1;

// 16-bit channels that move with one instruction.
template <int kPairs>
struct alignas(4 * kPairs) Packed {
  uint32_t pairs[kPairs];
};

inline constexpr int kChunkChannels = 8;  // 16 bytes
using Chunk = Packed<kChunkChannels / 2>;

// Stores a chunk that L2 need not keep. nvcc would split some plain assignments into four stores.
TERCET_DEVICE void store_streaming(Chunk* to, const Chunk& chunk) {
  const auto& [a, b, c, d] = chunk.pairs;
  __stcs(reinterpret_cast<uint4*>(to), uint4{a, b, c, d});
}

// h_res and then h_post.
struct alignas(16) Mixing {
  float weights[kSources][kStreams];
};

TERCET_DEVICE float2 multiply_add(float weight, float2 x, float2 sum) {
  return {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y)};
}

TERCET_DEVICE float add_dot(float2 a, float2 b, float sum) {
  return fmaf(a.y, b.y, fmaf(a.x, b.x, sum));
}

// The sum over i of weight(i) sources[i], for one pair of channels.
template <class T, int kCount, int kPairs, class Weight>
TERCET_DEVICE float2 weighted_pair(const Packed<kPairs> (&sources)[kCount], int pair,
                                   Weight weight) {
  float2 sum{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    sum = multiply_add(weight(i), unpack<T>(sources[i].pairs[pair]), sum);
  }
  return sum;
}

// The same for all pairs, rounded.
template <class T, int kCount, int kPairs, class Weight>
TERCET_DEVICE Packed<kPairs> weighted_sum(const Packed<kPairs> (&sources)[kCount], Weight weight) {
  Packed<kPairs> result;
#pragma unroll
  for (int k = 0; k < kPairs; ++k) {
    const float2 sum = weighted_pair<T>(sources, k, weight);
    result.pairs[k] = pack<T>(sum.x, sum.y);
  }
  return result;
}

template <class T, int kPairs>
TERCET_DEVICE Packed<kPairs> merged(const Mixing& mixing, const Packed<kPairs> (&sources)[kSources],
                                    int stream) {
  return weighted_sum<T>(sources, [&](int i) { return mixing.weights[i][stream]; });
}

// Replaces the sources by their gradients, and adds to the weights'. d_y(stream, pair) is fp32.
template <class T, int kPairs, class Upstream>
TERCET_DEVICE void merge_backward(const Mixing& mixing, Upstream d_y,
                                  Packed<kPairs> (&sources)[kSources],
                                  float (&d_mixing)[kUsualMixing]) {
#pragma unroll
  for (int k = 0; k < kPairs; ++k) {
#pragma unroll
    for (int i = 0; i < kSources; ++i) {
      const float2 source = unpack<T>(sources[i].pairs[k]);
      float2 sum{};
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        sum = multiply_add(mixing.weights[i][j], d_y(j, k), sum);
        d_mixing[i * kStreams + j] = add_dot(source, d_y(j, k), d_mixing[i * kStreams + j]);
      }
      sources[i].pairs[k] = pack<T>(sum.x, sum.y);
    }
  }
}

// A token's dm for the tensor cores. Rows that the head lacks are zeros.
struct alignas(16) SplitRowGradients {
  bf16 high[kUsualRows], low[kUsualRows];

  TERCET_DEVICE void set(int row, float d_m) {
    const auto kept = static_cast<bf16>(d_m);
    high[row] = kept;
    low[row] = static_cast<bf16>(d_m - static_cast<float>(kept));
  }
};

// A token's row of GateGradients::factors. Two threads each leave a share of the last factor.
struct alignas(16) Factors {
  float weights[kStreams];
  float shares[2];
  float padding[2];
};

// Fills in `gradients` and `d_m`, in tokens.cu. It takes scratch, so call it while planning too.
void enqueue_weight_gradients(const PreBackwardParams& p, const GateGradients& gradients,
                              SplitRowGradients* d_m, Launch& launch);

}  // namespace tercet::mhc::sm90
