// Products of 16 x 16 matrices within a warp.
#pragma once

#include "cuda/warp.cuh"

namespace tercet::kda::sm90 {

// d += a b^T
template <class T>
TERCET_DEVICE void multiply_square(float* d, const gpu::Fragment& a, const gpu::Fragment& b) {
  gpu::mma<T>(d, a, b.pairs[0], b.pairs[2]);
  gpu::mma<T>(d + 4, a, b.pairs[1], b.pairs[3]);
}

// Given a lane's two entries of an 8 x 8 result, returns the one on the diagonal in its quad's row.
TERCET_DEVICE float diagonal(const float* pair, int lane) {
  const int quad = lane / 4;
  return __shfl_sync(gpu::kAllLanes, quad % 2 == 0 ? pair[0] : pair[1], quad / 2, 4);
}

// An operand in shared memory. Its rows are padded, to keep ldmatrix free of bank conflicts.
template <class T>
struct alignas(16) Square {
  T at[16][16 + 8];

  // As a right operand, summed along its rows or down them.
  template <bool kDown>
  [[nodiscard]] TERCET_DEVICE gpu::Fragment fragment() const {
    const int lane = gpu::lane_index(), extent = lane & 8, depth = lane / 16 * 8;
    const T& row = kDown ? at[depth + lane % 8][extent] : at[extent + lane % 8][depth];
    return gpu::ldmatrix<kDown>(gpu::shared_address(&row));
  }
};

}  // namespace tercet::kda::sm90
