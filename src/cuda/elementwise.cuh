// What the memory-bound kernels share: wide loads and stores, the sigmoid, and ordered sums.
#pragma once

#include "cuda/launch.cuh"

namespace tercet::gpu {

// The elements of one 16-byte access.
template <class T>
inline constexpr int kWide = 16 / sizeof(T);

// A thread's consecutive elements, in fp32.
template <int kCount>
struct Floats {
  float values[kCount] = {};

  TERCET_DEVICE float& operator[](int i) { return values[i]; }
  TERCET_DEVICE float operator[](int i) const { return values[i]; }

  // Replaces each element by function(element, index).
  template <class Function>
  TERCET_DEVICE void transform(Function function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = function(values[i], i);
  }

  [[nodiscard]] TERCET_DEVICE float dot(const Floats& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += values[i] * other[i];
    return sum;
  }
};

// The same as they lie in memory: one element, or 8 or 16 aligned bytes.
template <class T, int kCount>
using Packed =
    std::conditional_t<kCount == 1, T, std::conditional_t<kCount * sizeof(T) == 8, uint2, uint4>>;

template <int kCount, class T>
TERCET_DEVICE Packed<T, kCount> load_packed(const T* from) {
  return *reinterpret_cast<const Packed<T, kCount>*>(from);
}

template <class T, int kCount>
TERCET_DEVICE Floats<kCount> widen(Packed<T, kCount> bits) {
  if constexpr (kCount == 1) {
    return {{static_cast<float>(bits)}};
  } else if constexpr (std::is_same_v<T, float>) {
    return {{__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
             __uint_as_float(bits.w)}};
  } else if constexpr (kCount == 4) {
    const float2 a = unpack<T>(bits.x), b = unpack<T>(bits.y);
    return {{a.x, a.y, b.x, b.y}};
  } else {
    const float2 a = unpack<T>(bits.x), b = unpack<T>(bits.y);
    const float2 c = unpack<T>(bits.z), d = unpack<T>(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }
}

// Scales eight elements, and rounds them to 16 bits.
template <class T>
TERCET_DEVICE uint4 narrow(const Floats<8>& x, float factor = 1) {
  const auto pair = [&](int i) { return pack<T>(x[i] * factor, x[i + 1] * factor); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// fp32 elements may take several accesses.
template <int kCount, class T>
TERCET_DEVICE Floats<kCount> load_floats(const T* from) {
  if constexpr (kCount <= kWide<T>) {
    return widen<T, kCount>(load_packed<kCount>(from));
  } else {
    Floats<kCount> x;
#pragma unroll
    for (int i = 0; i < kCount; i += kWide<T>) {
      const Floats<kWide<T>> part = load_floats<kWide<T>>(from + i);
      memcpy(x.values + i, part.values, sizeof part);
    }
    return x;
  }
}

template <class T, int kCount>
TERCET_DEVICE void store_floats(T* to, const Floats<kCount>& x) {
  if constexpr (kCount == 1) {
    *to = static_cast<T>(x[0]);
  } else if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      *reinterpret_cast<float4*>(to + i) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    }
  } else {
    *reinterpret_cast<uint4*>(to) = narrow<T>(x);
  }
}

// Two MUFU operations.
TERCET_DEVICE float fast_sigmoid(float x) { return __fdividef(1.0F, 1 + ex2(-kLog2E * x)); }

// The derivative of x sigmoid(x), given that sigmoid.
TERCET_DEVICE float silu_slope(float x, float sigmoid) {
  return sigmoid + x * sigmoid * (1 - sigmoid);
}

inline constexpr int kSumThreads = 512;

// Calls p.write_sum(column, total) for each column of sums[rows][columns], added in a fixed order.
// A block takes 32 columns, and its warps share the rows.
template <class Params>
__global__ void __launch_bounds__(kSumThreads)
    add_rows(Params p, const float* sums, int rows, int columns) {
  constexpr int kWarps = kSumThreads / kWarpThreads;
  __shared__ float by_warp[kWarps][kWarpThreads];
  const int column = block_index() * kWarpThreads + lane_index();
  float total = 0;
  if (column < columns) {
#pragma unroll 8
    for (int64_t row = warp_index(); row < rows; row += kWarps) {
      total += sums[row * columns + column];
    }
  }
  by_warp[warp_index()][lane_index()] = total;
  __syncthreads();
  if (warp_index() > 0 || column >= columns) return;
  for (int warp = 1; warp < kWarps; ++warp) total += by_warp[warp][lane_index()];
  p.write_sum(column, total);
}

template <class Params>
void write_column_sums(const Launch& launch, const Params& p, const float* sums, int rows,
                       int columns) {
  const Grid grid{ceil_div(columns, kWarpThreads), kSumThreads};
  enqueue(launch, add_rows<Params>, grid, p, sums, rows, columns);
}

}  // namespace tercet::gpu
