// Views of the caller's memory. Tercet never owns, allocates or frees a tensor.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "tercet/error.h"

namespace tercet {

enum class DType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat8E4M3,  // finite up to 448, with NaN and no infinity
  kInt32,
  // The rest are never valid; they let an error name what it was given.
  kInt64,
  kFloat64,
  kOther,
};

struct Device {
  enum class Kind : uint8_t { kCpu, kCuda };
  Kind kind = Kind::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

// A strided view whose last dimension is contiguous. A default-constructed view is absent.
struct TensorView {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = -1;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  // in elements

  [[nodiscard]] bool present() const { return rank >= 0; }

  // A row-major view.
  static TensorView contiguous(void* data, DType dtype, std::initializer_list<int64_t> shape,
                               Device device = {}) {
    if (shape.size() > kMaxRank) throw Error("TensorView: shape must have at most 4 dimensions");
    TensorView view{data, dtype, device, static_cast<int>(shape.size())};
    int64_t stride = 1;
    for (int dim = view.rank - 1; dim >= 0; --dim) {
      view.shape[dim] = shape.begin()[dim];
      view.strides[dim] = stride;
      stride *= view.shape[dim];
    }
    return view;
  }
};

}  // namespace tercet
