// Arithmetic, conversions and reductions within a warp.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "core/selection.h"
#include "cuda/layout.h"
#include "cuda/ptx.cuh"

namespace tercet::gpu {

inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLn2 = std::numbers::ln2_v<float>;

TERCET_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TERCET_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpThreads); }
TERCET_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpThreads); }
TERCET_DEVICE int fresh_lane() { return fresh_thread() % kWarpThreads; }
TERCET_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }

// A value that every lane already has. Saying so lets the compiler use uniform registers.
TERCET_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

TERCET_DEVICE float relu(float x) { return max_nan(x, 0.0F); }

template <class T>
TERCET_DEVICE uint32_t pack(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, bf16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&bits, &pair, sizeof bits);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&bits, &pair, sizeof bits);
  }
  return bits;
}

template <class T>
TERCET_DEVICE float2 unpack(uint32_t bits) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  } else {
    __half2 pair;
    memcpy(static_cast<void*>(&pair), &bits, sizeof bits);
    return __half22float2(pair);
  }
}

// The rounded products of two packed pairs.
template <class T>
TERCET_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2> left, right;
  memcpy(static_cast<void*>(&left), &a, sizeof a);
  memcpy(static_cast<void*>(&right), &b, sizeof b);
  left = __hmul2(left, right);
  memcpy(&a, &left, sizeof a);
  return a;
}

// A lane's eight elements of a 16 x 16 result, as the left operand of another product.
template <class T>
TERCET_DEVICE Fragment round_fragment(const float* x) {
  return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
}

// What rounding to T takes from x.
template <class T>
TERCET_DEVICE float rounding_residual(float x) {
  return x - static_cast<float>(static_cast<T>(x));
}

// Over each aligned group of kLanes lanes.
template <int kLanes = kWarpThreads>
TERCET_DEVICE float sum_lanes(float x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

template <int kLanes = kWarpThreads>
TERCET_DEVICE float max_lanes(float x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x = max_nan(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

// One step of a transpose: the lane whose bit is clear gives `high` for its partner's `low`.
template <class Value>
TERCET_DEVICE void trade(Value& low, Value& high, int lane_bit) {
  const bool upper = (lane_index() & lane_bit) != 0;
  const Value received = __shfl_xor_sync(kAllLanes, upper ? low : high, lane_bit);
  low = upper ? received : low;
  high = upper ? high : received;
}

// Sums `values` over the lanes that differ in the bits from kHighBit down to kLowBit, halving them
// at each bit. A lane ends with the part of the sums that its own bits number, in the first places.
template <int kHighBit, int kLowBit, int kCount>
TERCET_DEVICE void sum_and_spread(float* values) {
  const bool upper = (lane_index() & kHighBit) != 0;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const float low = values[i], high = values[i + kCount / 2];
    values[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kHighBit);
  }
  if constexpr (kHighBit > kLowBit) sum_and_spread<kHighBit / 2, kLowBit, kCount / 2>(values);
}

// A lane has two rows of an accumulator and a quarter of its columns. Element i is in these.
TERCET_DEVICE constexpr int own_row(int i) { return i / 2 % 2; }
TERCET_DEVICE constexpr int own_column(int i) { return i / 4 * 2 + i % 2; }

// Given sums for a lane's own 16 columns, returns the warp's for columns 2 lane and 2 lane + 1.
TERCET_DEVICE float2 column_sums(float (&own)[16]) {
  sum_and_spread<16, 4, 16>(own);
  return {own[0], own[1]};
}

// The slots up to the last live one: 0 exactly when the query has no key.
TERCET_DEVICE int used_slots(const KeyList& list) {
  if (!list.indices) return list.slots;
  if (list.start == list.end) return 0;
  constexpr int kLoads = 8;
  for (int end = list.slots; end > 0; end -= kLoads * kWarpThreads) {
    int used = 0;
#pragma unroll
    for (int i = kLoads; i > 0; --i) {
      const int slot = end - i * kWarpThreads + lane_index();
      if (slot >= 0 && list[slot] >= 0) used = slot + 1;
    }
    used = __reduce_max_sync(kAllLanes, used);
    if (used > 0) return used;
  }
  return 0;
}

// Calls visit(x...) with each element, as fp32, of equally long vectors that kLanes lanes share.
template <int kLanes = kWarpThreads, class T, class Visit, class... More>
TERCET_DEVICE void for_each_element(int count, Visit visit, const T* first, const More*... more) {
  constexpr int kPerLoad = 16 / sizeof(T);
  struct alignas(16) Vector {
    T elements[kPerLoad];
  };
  const auto addresses =
      (reinterpret_cast<uintptr_t>(first) | ... | reinterpret_cast<uintptr_t>(more));
  const int vectors = addresses % 16 == 0 ? count / kPerLoad : 0;
  const auto visit_all = [&](const auto... loaded) {
#pragma unroll
    for (int i = 0; i < kPerLoad; ++i) visit(static_cast<float>(loaded.elements[i])...);
  };
  const auto load = [](const T* from, int index) {
    const uint4 bits = reinterpret_cast<const uint4*>(from)[index];
    Vector vector;
    memcpy(static_cast<void*>(&vector), &bits, sizeof bits);
    return vector;
  };
  const int lane = lane_index() % kLanes;
  constexpr int kLoadsInFlight = kLanes == kWarpThreads ? 2 : 8;
#pragma unroll kLoadsInFlight
  for (int i = lane; i < vectors; i += kLanes) {
    visit_all(load(first, i), load(more, i)...);
  }
#pragma unroll 1
  for (int i = vectors * kPerLoad + lane; i < count; i += kLanes) {
    visit(static_cast<float>(first[i]), static_cast<float>(more[i])...);
  }
}

template <class T>
TERCET_DEVICE float max_magnitude(const T* vector, int count) {
  float largest = 0;
  for_each_element(count, [&](float x) { largest = max_nan(largest, fabsf(x)); }, vector);
  return max_lanes(largest);
}

template <class T>
TERCET_DEVICE float sum_magnitudes(const T* vector, int count) {
  float sum = 0;
  for_each_element(count, [&](float x) { sum += fabsf(x); }, vector);
  return sum_lanes(sum);
}

}  // namespace tercet::gpu
