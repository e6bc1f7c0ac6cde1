// The small passes between the sweeps over the streams, which both GPU backends share.
#pragma once

#include "cuda/launch.cuh"
#include "mhc/gates.h"

namespace tercet::mhc {

template <int kCount>
struct alignas(kCount * sizeof(float)) Floats {
  float values[kCount];
};

// Sums that blocks have left in parts, [parts, size]. They are added up in order.
struct PartialSums {
  float* data = nullptr;
  int parts = 0;
  int64_t size = 0;

  static PartialSums take(Launch& launch, int parts, int64_t size) {
    return {launch.take<float>(parts * size), parts, size};
  }

  [[nodiscard]] TERCET_DEVICE float* part(int index) const { return data + index * size; }

  // Of kCount neighbours. The loads are unconditional, or the compiler may await them one by one.
  template <int kCount>
  [[nodiscard]] TERCET_DEVICE Floats<kCount> totals(int64_t index) const {
    constexpr int kLoadsInFlight = 16;
    Floats<kCount> sum{};
#pragma unroll 1
    for (int first = 0; first < parts; first += kLoadsInFlight) {
      Floats<kCount> loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        loaded[i] =
            *reinterpret_cast<const Floats<kCount>*>(part(min(first + i, parts - 1)) + index);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight * kCount; ++i) {
        sum.values[i % kCount] +=
            first + i / kCount < parts ? loaded[i / kCount].values[i % kCount] : 0;
      }
    }
    return sum;
  }

  [[nodiscard]] TERCET_DEVICE float total(int64_t index) const {
    return totals<1>(index).values[0];
  }
};

// The rows of phi for the usual streams, and the weights that merge a branch into them.
inline constexpr int kUsualRows = kUsualStreams * (kUsualStreams + 2);
inline constexpr int kUsualMixing = kUsualStreams * (kUsualStreams + 1);

// Writes one of the gradients of those weights, which are numbered with h_res first.
TERCET_DEVICE void store_d_mixing(const Branch& d_branch, int64_t token, int index, float value) {
  constexpr int kCells = kUsualStreams * kUsualStreams;
  if (index >= kCells) {
    d_branch.h_post[token * kUsualStreams + (index - kCells)] = value;
  } else if (d_branch.h_res) {
    d_branch.h_res[token * kCells + index] = value;
  }
}

// Sinkhorn is a long chain of short steps, so its warps are spread over many blocks.
inline constexpr int kGateTokens = gpu::kWarpThreads;

// Finishes the projection of a block's tokens and derives their weights. `sums` has `pitch` values
// for each token: the rows first, and the squares last. The usual streams need no scratch.
template <int kStreams, int kPerLoad = 1>
TERCET_DEVICE void derive_gates(const PreParams& p, PartialSums sums, int pitch, float* scratch,
                                int block) {
  const int first = block * kGateTokens, count = min(kGateTokens, p.tokens - first);
  for (int i = gpu::thread_index() * kPerLoad; i < count * pitch;
       i += static_cast<int>(blockDim.x) * kPerLoad) {
    const int64_t token = first + i / pitch;
    const auto totals = sums.totals<kPerLoad>(int64_t{first} * pitch + i);
#pragma unroll
    for (int k = 0; k < kPerLoad; ++k) {
      const int row = i % pitch + k;
      if (row < p.rows()) p.projection[token * p.rows() + row] = totals.values[k];
      if (row == pitch - 1) p.inv_rms[token] = inverse_rms(p, totals.values[k]);
    }
  }
  __syncthreads();
  if (gpu::thread_index() >= count) return;
  const int token = first + gpu::thread_index();
  const Strided own = kStreams ? Strided{} : Strided{scratch + token, p.tokens};
  Gates<kStreams>(p, token, own).forward(p.out, p.trace);
}

// Each of these takes its own scratch, and so must also be called while planning.

// Runs derive_gates for all tokens.
void enqueue_gates(const PreParams& p, PartialSums sums, int pitch, Launch& launch);

// Fills in `gradients` from their dots.
void enqueue_gates_backward(const PreBackwardParams& p, const GateGradients& gradients,
                            Launch& launch);

// Finishes the parameters' gradients, and the previous branch's weights' if `d_mixing` is given.
void enqueue_totals(const PreBackwardParams& p, const GateGradients& gradients, PartialSums d_phi,
                    PartialSums d_mixing, Launch& launch);

}  // namespace tercet::mhc
