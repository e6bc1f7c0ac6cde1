// Tensors in host memory, for calling the C++ API.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "tercet/tercet.h"

namespace tercet::test {

template <class T>
struct HostTensor {
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  static constexpr T kGarbage =
      kIsFloat ? std::numeric_limits<T>::quiet_NaN() : std::numeric_limits<T>::max();

  // Without values it is an output, and holds garbage.
  explicit HostTensor(std::initializer_list<int64_t> shape, std::vector<T> initial = {})
      : values(std::move(initial)) {
    values.resize(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{}), kGarbage);
    view = TensorView::contiguous(values.data(), kIsFloat ? DType::kFloat32 : DType::kInt32, shape);
  }
  HostTensor(const HostTensor&) = delete;
  HostTensor& operator=(const HostTensor&) = delete;

  std::vector<T> values;
  TensorView view;
};

using Floats = HostTensor<float>;
using Ints = HostTensor<int32_t>;

// Runs on scratch of exactly the planned size that is misaligned and full of NaN.
template <class Operator>
void run_on_host(const Operator& op, const Options& options = {}) {
  constexpr size_t kMarginBytes = 257;
  constexpr std::byte kGarbage{0xff};
  const size_t bytes = plan(op, options).workspace_bytes;
  std::vector<std::byte> scratch(bytes + 2 * kMarginBytes, kGarbage);
  run(op, {scratch.data() + kMarginBytes, bytes}, options);
  for (size_t i = 0; i < kMarginBytes; ++i) {
    ASSERT_EQ(scratch[i], kGarbage) << "written before the workspace";
    ASSERT_EQ(scratch[kMarginBytes + bytes + i], kGarbage) << "written after the workspace";
  }
}

inline void expect_near(const Floats& actual, const std::vector<double>& expected) {
  ASSERT_EQ(actual.values.size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_NEAR(actual.values[i], expected[i], 1e-5) << "at " << i;
  }
}

}  // namespace tercet::test
