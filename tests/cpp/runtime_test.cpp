// Views, plans and workspace, and the mistakes that only a C++ caller can make.
#include <algorithm>
#include <cmath>
#include <string>

#include "host_tensor.h"

namespace tercet::test {
namespace {

TEST(TensorView, IsAbsentByDefault) { EXPECT_FALSE(TensorView{}.present()); }

TEST(TensorView, IsRowMajorWhenContiguous) {
  const auto view = TensorView::contiguous(nullptr, DType::kBFloat16, {2, 3, 4, 5});
  EXPECT_EQ(view.rank, 4);
  EXPECT_EQ(view.strides, (std::array<int64_t, 4>{60, 20, 5, 1}));
  EXPECT_THROW(TensorView::contiguous(nullptr, DType::kBFloat16, {1, 1, 1, 1, 1}), Error);
}

// docs/architecture.md quotes this call.
TEST(Manual, PlansAndRuns) {
  const Floats queries({1, 1, 1}, {0}), keys({2, 1}, {1, 3}), result({1, 1, 1}), sums({1, 1});
  const TensorView q = queries.view, kv = keys.view, out = result.view, lse = sums.view;
  const Options options;
  std::vector<std::byte> memory(size_t{1} << 24);
  void* scratch = memory.data();
  // clang-format off
  const tercet::SparseAttention op{.inputs = {.q = q, .keys = {.kv = kv}}, .out = out, .lse = lse};
  const tercet::Plan plan = tercet::plan(op, options);  // checks, picks a backend, sizes the scratch
  tercet::run(op, {scratch, plan.workspace_bytes}, options);
  // clang-format on
  expect_near(result, {2});
}

// An overflow on the way shows under `make fuzz`.
TEST(Planning, TakesTheMostTokensOfWideStreams) {
  constexpr int64_t kTokens = int64_t{1} << 30, kWidth = 1 << 14;
  float unread = 0;
  const auto floats = [&](std::initializer_list<int64_t> shape) {
    return TensorView::contiguous(&unread, DType::kFloat32, shape);
  };
  const TensorView x = floats({kTokens, 1, kWidth}), phi = floats({1, kWidth}), one = floats({1});
  const MhcPreBackward op{.inputs = {.x = x, .phi = phi, .alpha = one, .bias = one, .head = true},
                          .projection = floats({kTokens, 1}),
                          .inv_rms = floats({kTokens, 1}),
                          .d_results = {.h_in = floats({kTokens, kWidth})},
                          .d_x = x,
                          .d_phi = phi,
                          .d_alpha = one,
                          .d_bias = one};
  const size_t bytes = plan(op).workspace_bytes;
  EXPECT_GE(bytes, kTokens * sizeof(float));
  EXPECT_LT(bytes, 16 * kTokens * sizeof(float));
}

// Two queries of zeros, which average two keys.
class Calling : public testing::Test {
 protected:
  Floats q{{2, 1, 2}, {0, 0, 0, 0}}, kv{{2, 2}, {1, 2, 3, 4}}, out{{2, 1, 2}}, lse{{2, 1}};
  SparseAttention op{{.q = q.view, .keys = {.kv = kv.view}}, out.view, lse.view};

  void expect_refused(const std::string& message, const Options& options = {}) {
    std::vector<std::byte> scratch(size_t{1} << 24);
    expect_refused_with({scratch.data(), scratch.size()}, message, options);
  }

  void expect_refused_with(Workspace workspace, const std::string& message,
                           const Options& options = {}) {
    try {
      run(op, workspace, options);
      ADD_FAILURE() << "no error for: " << message;
    } catch (const Error& error) {
      EXPECT_EQ(error.what(), "sparse_attention: " + message);
    }
    const auto is_untouched = [](float value) { return std::isnan(value); };
    EXPECT_TRUE(std::ranges::all_of(out.values, is_untouched));
    EXPECT_TRUE(std::ranges::all_of(lse.values, is_untouched));
  }
};

TEST_F(Calling, PlansTheCpuForHostTensors) {
  const Plan chosen = plan(op);
  EXPECT_STREQ(name(chosen.backend), "cpu");
  EXPECT_EQ(chosen.reason, "the tensors are on the CPU");
  EXPECT_FALSE(chosen.missed_sm90);
}

TEST_F(Calling, WritesOnlyInsideAStridedOutput) {
  const Floats wide({2, 3}, {9, 9, 9, 9, 9, 9});
  op.out.data = wide.view.data;
  op.out.strides[0] = 3;
  run_on_host(op);
  expect_near(wide, {2, 3, 9, 2, 3, 9});
}

TEST_F(Calling, RefusesTooLittleWorkspace) {
  const size_t bytes = plan(op).workspace_bytes;
  ASSERT_GT(bytes, 0U);
  std::vector<std::byte> scratch(bytes - 1);
  const std::string need = "workspace must hold " + std::to_string(bytes) + " bytes, got ";
  expect_refused_with({scratch.data(), scratch.size()}, need + std::to_string(bytes - 1));
  expect_refused_with({nullptr, bytes}, need + "0");
}

TEST_F(Calling, RefusesAMissingOutput) {
  op.lse = {};
  expect_refused("lse must be float32 [2, 1], got nothing");
}

TEST_F(Calling, RefusesBadPointers) {
  op.inputs.keys.kv.data = nullptr;
  expect_refused("kv must point to its elements, got a null pointer");
  op.inputs.keys.kv.data = static_cast<std::byte*>(kv.view.data) + 1;
  expect_refused("kv must point to its elements, got a misaligned pointer");
}

TEST_F(Calling, RefusesBadStrides) {
  op.inputs.keys.kv.strides = {1, 2};
  expect_refused("kv must have stride 1 in its last dimension, got 2");
  op.inputs.keys.kv.strides = {-2, 1};
  expect_refused("kv must have no negative stride, got -2");
}

TEST_F(Calling, RefusesStridesPastAnyMemory) {
  op.inputs.keys.kv.strides = {std::numeric_limits<int64_t>::max(), 1};
  expect_refused("kv must span at most 2^48 elements, got larger strides");
}

TEST_F(Calling, RefusesATensorThatItWouldIgnore) {
  const Ints indices({2, 1}, {0, 1});
  op.inputs.extra_keys.indices = indices.view;
  expect_refused("the rest of extra_keys must be absent without kv, got int32 [2, 1]");
}

TEST_F(Calling, StartsNoMoreThreadsThanCouldHelp) {
  run_on_host(op, {.threads = 1 << 16});
  expect_near(out, {2, 3, 2, 3});
}

TEST_F(Calling, RefusesTensorsOnTwoDevices) {
  op.inputs.keys.kv.device = {Device::Kind::kCuda, 1};
  expect_refused("kv must be on cpu, got cuda:1");
}

TEST_F(Calling, RefusesSizesPastTheLimitsAtOnce) {
  op.inputs.q.shape = {int64_t{1} << 30, 2, 2};
  expect_refused(
      "q must have fewer than 2^31 heads over all queries, got float32 [1073741824, 2, 2]");
}

TEST_F(Calling, RefusesABadIndexInTheLastRow) {
  const Ints indices({2, 1}, {0, 2});
  op.inputs.keys.indices = indices.view;
  expect_refused("indices must be from -1 to 1, got 2 at query 1");
}

TEST_F(Calling, RefusesBadOptions) {
  expect_refused("threads must be from 1 to 65536, got 0", {.threads = 0});
  expect_refused("backend must be from 0 to 3, got 4", {.backend = Backend{4}});
  expect_refused("backend must be cpu for tensors on the CPU, got cuda",
                 {.backend = Backend::kCuda});
}

}  // namespace
}  // namespace tercet::test
