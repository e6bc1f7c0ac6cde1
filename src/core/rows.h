// Checked tensors as kernels see them: a pointer and strides. Packed input is a batch of one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tercet/tensor.h"

#ifdef __CUDACC__
#define TERCET_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TERCET_HOST_DEVICE inline
#endif

namespace tercet {

// Keys, slots and widths stay below this, so that kernels can count them in int with room to spare.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

template <class Int>
TERCET_HOST_DEVICE constexpr Int ceil_div(Int a, Int b) {
  return (a + (b - 1)) / b;  // in this order, two of the largest lengths fit an int
}

template <class Int>
TERCET_HOST_DEVICE constexpr Int round_up(Int a, Int b) {
  return ceil_div(a, b) * b;
}

template <class Int>
TERCET_HOST_DEVICE constexpr Int clamped(Int value, Int low, Int high) {
  if (value < low) return low;
  return value > high ? high : value;
}

TERCET_HOST_DEVICE constexpr int size_bytes(DType dtype) {
  if (dtype == DType::kFloat8E4M3) return 1;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 4;
}

// A query or a key: its batch row, and its position there.
struct Token {
  int batch;
  int row;
};

// `batch` rows of `length` tokens, numbered row by row.
struct Tokens {
  int batch = 1;
  int length = 0;

  [[nodiscard]] TERCET_HOST_DEVICE int count() const { return batch * length; }
  TERCET_HOST_DEVICE Token operator[](int index) const { return {index / length, index % length}; }
};

// Contiguous vectors, one per token or one per token and head. Strides are in elements.
struct Rows {
  void* data = nullptr;  // null if the tensor is absent or empty
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  TERCET_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  [[nodiscard]] TERCET_HOST_DEVICE T* at(Token token, int head = 0) const {
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): absent rows have no strides
    return static_cast<T*>(data) + token.batch * batch_stride + token.row * row_stride +
           head * head_stride;
  }

  // The same rows without their first channels.
  [[nodiscard]] Rows from_channel(int channel, DType dtype) const {
    Rows rest = *this;
    if (data) rest.data = static_cast<std::byte*>(data) + int64_t{channel} * size_bytes(dtype);
    return rest;
  }

  // Whether every vector starts on 16 bytes.
  [[nodiscard]] TERCET_HOST_DEVICE bool aligned(DType dtype) const {
    const int64_t strides_bytes = (batch_stride | row_stride | head_stride) * size_bytes(dtype);
    return (reinterpret_cast<uintptr_t>(data) | strides_bytes) % 16 == 0;
  }
};

// Queries or keys in two parts: the latent channels, which in keys are also the values, and the
// RoPE channels, which are not. They may lie in one tensor or two.
struct SplitRows {
  Rows latent;
  Rows rope;
};

struct Widths {
  int latent = 0;
  int rope = 0;

  [[nodiscard]] TERCET_HOST_DEVICE int total() const { return latent + rope; }
};

}  // namespace tercet
