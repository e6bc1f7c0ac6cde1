// All arithmetic runs on panels: small fp32 matrices in scratch memory. A panel is padded to whole
// register tiles, so the products need no edge cases, and it starts as zeros.
#pragma once

#define EIGEN_DONT_PARALLELIZE  // the backend has its own threads
#include <Eigen/Core>
#include <algorithm>

#include "core/launch.h"

namespace tercet::cpu {

inline constexpr int kTileRows = 4;
inline constexpr int kLineFloats = 16;  // a cache line, and the widest vector
inline constexpr int kLineBytes = kLineFloats * sizeof(float);

using Vector = Eigen::Map<Eigen::ArrayXf, Eigen::Aligned64>;

inline Vector take_vector(Launch& scratch, int size) { return {scratch.take<float>(size), size}; }

struct Panel {
  float* data = nullptr;
  int64_t rows = 0;
  int columns = 0;
  int64_t stride = 0;

  // Rows lie an odd number of lines apart, which spreads a column over every set of the cache.
  static Panel take(Launch& scratch, int64_t rows, int columns) {
    const int64_t stride = int64_t{ceil_div(columns, kLineFloats) | 1} * kLineFloats;
    return {scratch.take<float>(round_up<int64_t>(rows, kTileRows) * stride), rows, columns,
            stride};
  }

  float* operator[](int64_t row) const { return data + row * stride; }
  [[nodiscard]] Vector row(int index) const { return {(*this)[index], columns}; }

  [[nodiscard]] Panel slice(int64_t first, int64_t count) const {
    return {(*this)[first], count, columns, stride};
  }
  [[nodiscard]] Panel top(int64_t count) const { return slice(0, count); }
  [[nodiscard]] Panel left(int count) const { return {data, rows, count, stride}; }
  [[nodiscard]] Panel from_column(int first) const {
    return {data + first, rows, columns - first, stride};
  }

  void clear() const { std::fill_n(data, rows * stride, 0.0F); }
};

// Rows like a panel's, each of which may lie anywhere.
struct RowList {
  const float* const* data = nullptr;
  int rows = 0;
  int columns = 0;

  const float* operator[](int64_t row) const { return data[row]; }
  [[nodiscard]] RowList left(int count) const { return {data, rows, count}; }
};

}  // namespace tercet::cpu
