// Eight lanes take a vector. Each keeps its first two pieces in registers, which is all of a 16-bit
// vector of 128, and reads any others twice.
#include "cuda/elementwise.cuh"
#include "cuda/fp8.cuh"
#include "quantize/params.h"

namespace tercet::quantize {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kLanes = 8;
constexpr int kBlockVectors = kThreads / kLanes;

template <int kCount>
TERCET_DEVICE void store(Fp8* to, const Floats<kCount>& x, const Scale& scale) {
  const auto four_from = [&](int i) {
    return pack_fp8(scale.divide(x[i]), scale.divide(x[i + 1])) |
           pack_fp8(scale.divide(x[i + 2]), scale.divide(x[i + 3])) << 16;
  };
  if constexpr (kCount == 1) {
    *to = Fp8::round(scale.divide(x[0]));
  } else if constexpr (kCount == 4) {
    *reinterpret_cast<uint32_t*>(to) = four_from(0);
  } else {
    *reinterpret_cast<uint2*>(to) = {four_from(0), four_from(4)};
  }
}

template <class T, int kCount>
__global__ void __launch_bounds__(kThreads) round_vectors(const __grid_constant__ Params p) {
  constexpr int kStep = kLanes * kCount;
  // Lanes past the end repeat the last vector without storing it, so that shuffles stay whole.
  const int wanted = block_index() * kBlockVectors + thread_index() / kLanes;
  const int vector = min(wanted, p.tokens.count() * p.heads - 1), head = vector % p.heads;
  const Token token = p.tokens[vector / p.heads];
  const T* x = p.x.at<const T>(token, head);
  const int first = lane_index() % kLanes * kCount;

  const auto load = [&](int channel) {
    return widen<T, kCount>(channel < p.width ? load_packed<kCount>(x + channel)
                                              : Packed<T, kCount>{});
  };
  float largest = 0;
  const auto measure = [&](const Floats<kCount>& piece) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest = max_nan(largest, fabsf(piece[i]));
  };
  const Floats<kCount> held[2] = {load(first), load(first + kStep)};
  measure(held[0]);
  measure(held[1]);
#pragma unroll 2
  for (int at = first + 2 * kStep; at < p.width; at += kStep) measure(load(at));
  const Scale scale(max_lanes<kLanes>(largest), p.power_of_two);
  if (vector != wanted) return;

  if (first == 0) p.scales.at<float>(token)[head] = scale.value();
  Fp8* values = p.values.at<Fp8>(token, head);
  if (first < p.width) store(values + first, held[0], scale);
  if (first + kStep < p.width) store(values + first + kStep, held[1], scale);
#pragma unroll 1
  for (int at = first + 2 * kStep; at < p.width; at += kStep) store(values + at, load(at), scale);
}

}  // namespace

void run_gpu(const Params& p, Launch& launch) {
  if (launch.planning()) return;
  const int64_t vectors = int64_t{p.tokens.count()} * p.heads;
  const bool aligned = p.x.aligned(p.dtype) && p.values.aligned(DType::kFloat8E4M3);
  with_float_type(p.dtype, [&]<class T>() {
    const bool wide = aligned && p.width % kWide<T> == 0;
    enqueue(launch, wide ? round_vectors<T, kWide<T>> : round_vectors<T, 1>,
            {ceil_div<int64_t>(vectors, kBlockVectors), kThreads}, p);
  });
}

}  // namespace tercet::quantize
