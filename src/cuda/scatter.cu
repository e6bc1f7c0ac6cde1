#include <cub/block/block_reduce.cuh>

#include "cuda/launch.cuh"
#include "cuda/scatter.cuh"

namespace tercet::gpu {
namespace {

__global__ void __launch_bounds__(kPassThreads) choose_scale(FixedPoint fixed_point, int queries) {
  using Reduce = cub::BlockReduce<double, kPassThreads>;
  __shared__ Reduce::TempStorage storage;
  double bound = 0;
  for (int64_t i = thread_index(); i < queries; i += kPassThreads) bound += fixed_point.bounds[i];
  bound = Reduce(storage).Sum(bound);
  if (thread_index() != 0) return;
  // The bound lands below 2^61, which leaves a factor of 4 for rounding in the terms.
  int exponent = 0;
  frexp(bound, &exponent);
  *fixed_point.scale = isfinite(bound) ? ldexpf(1, clamped(61 - exponent, -126, 126)) : NAN;
}

// One warp rounds one key's sums.
template <class T>
__global__ void __launch_bounds__(kPassThreads) round_sums(KeySums sums, SplitRows gradient) {
  const int64_t row = warp_in_grid();
  if (row >= sums.keys.count()) return;
  const Token key = sums.keys[static_cast<int>(row)];
  const float unit = sums.scale ? 1 / *sums.scale : 1;
  const auto round = [&](T* to, int width, int64_t first) {
#pragma unroll 4
    for (int i = lane_index(); i < width; i += kWarpThreads) {
      if (sums.scale) {
        const int64_t sum = static_cast<int64_t*>(sums.data)[first + scatter_position(i, false)];
        to[i] = static_cast<T>(static_cast<float>(sum) * unit);
      } else {
        const int position = scatter_position(i, kHasVectorAtomics);
        to[i] = static_cast<T>(static_cast<float*>(sums.data)[first + position]);
      }
    }
  };
  round(gradient.latent.at<T>(key), sums.widths.latent, row * sums.pitch);
  round(gradient.rope.at<T>(key), sums.widths.rope, row * sums.pitch + sums.rope_column);
}

int64_t size_bytes(const KeySums& sums, const Launch& launch) {
  const int64_t element_bytes = launch.deterministic() ? sizeof(int64_t) : sizeof(float);
  return element_bytes * sums.keys.count() * sums.pitch;
}

}  // namespace

FixedPoint FixedPoint::take(Launch& launch, int queries) {
  if (!launch.deterministic()) return {};
  return {launch.take<double>(queries), launch.take<float>(1)};
}

void FixedPoint::choose(const Launch& launch, int queries) const {
  enqueue(launch, choose_scale, {1, kPassThreads}, *this, queries);
}

KeySums KeySums::take(Launch& launch, Tokens keys, Widths widths, const FixedPoint& fixed_point) {
  const int rope_column = round_up(widths.latent, kPanelSide);
  KeySums sums{nullptr, fixed_point.scale, keys,
               widths,  rope_column,       rope_column + round_up(widths.rope, kPanelSide)};
  sums.data = launch.take<std::byte>(size_bytes(sums, launch));
  return sums;
}

void KeySums::clear(const Launch& launch) const {
  if (keys.count() == 0) return;
  auto* stream = static_cast<cudaStream_t>(launch.stream());
  check(cudaMemsetAsync(data, 0, size_bytes(*this, launch), stream));
}

void KeySums::round_into(const Launch& launch, const SplitRows& gradient, DType dtype) const {
  with_float_type(dtype, [&]<class T>() {
    enqueue(launch, round_sums<T>, warp_each(keys.count()), *this, gradient);
  });
}

}  // namespace tercet::gpu
