// Each operator through the C++ API, on values worked by hand.
#include <cmath>

#include "host_tensor.h"

namespace tercet::test {
namespace {

TEST(BuildKeyRanges, MasksDocumentsAndPadding) {
  const Ints offsets({3}, {0, 2, 5}), start({6}), end({6});
  run_on_host(BuildKeyRanges{.offsets = offsets.view,
                             .key_offsets = offsets.view,
                             .window = 2,
                             .ranges = {start.view, end.view}});
  EXPECT_EQ(start.values, (std::vector{0, 0, 2, 2, 3, 0}));
  EXPECT_EQ(end.values, (std::vector{1, 2, 3, 4, 5, 0}));
}

TEST(IndexTopk, ListsTheBestVisibleKeysInEitherOrder) {
  constexpr float kNone = -std::numeric_limits<float>::infinity();
  const Floats q({2, 1, 1}, {1, 1}), k({5, 1}, {3, -1, 5, 3, 3}), weights({2, 1}, {2, 1});
  const Ints start({2}, {0, 1}), end({2}, {5, 3}), indices({2, 3});
  const Floats scores({2, 3});
  IndexTopk op{.inputs = {q.view, k.view, weights.view, {start.view, end.view}},
               .indices = indices.view};
  run_on_host(op);
  EXPECT_EQ(indices.values, (std::vector{0, 2, 3, 1, 2, -1}));

  op.by_score = true;
  op.scores = scores.view;
  run_on_host(op);
  EXPECT_EQ(indices.values, (std::vector{2, 0, 3, 2, 1, -1}));
  EXPECT_EQ(scores.values, (std::vector<float>{10, 6, 6, 5, 0, kNone}));
}

// One query of zeros, so its two listed keys, its extra key and its sink each take a quarter. The
// second channel is not a value.
class Attention : public testing::Test {
 protected:
  const Floats q{{1, 1, 2}, {0, 0}}, kv{{3, 2}, {4, 1, NAN, NAN, 8, 0}}, extra_kv{{1, 2}, {12, 0}};
  const Floats sinks = Floats({1}, {0});
  const Floats out{{1, 1, 1}}, lse{{1, 1}};
  const Ints indices{{1, 3}, {2, -1, 0}};
  const AttentionInputs inputs{.q = q.view,
                               .keys = {.kv = kv.view, .indices = indices.view},
                               .extra_keys = {.kv = extra_kv.view},
                               .sinks = sinks.view};

  void SetUp() override { run_on_host(SparseAttention{inputs, out.view, lse.view}); }
};

TEST_F(Attention, SharesOneSoftmax) {
  expect_near(out, {6});
  expect_near(lse, {std::log(4)});
}

TEST_F(Attention, HasAGradientForEachInput) {
  const Floats d_out({1, 1, 1}, {1}), d_q({1, 1, 2}), d_kv({3, 2}), d_extra({1, 2}), d_sinks({1});
  run_on_host(SparseAttentionBackward{.inputs = inputs,
                                      .out = out.view,
                                      .lse = lse.view,
                                      .d_out = d_out.view,
                                      .d_q = d_q.view,
                                      .d_kv = d_kv.view,
                                      .d_extra_kv = d_extra.view,
                                      .d_sinks = d_sinks.view},
              {.deterministic = true, .threads = 2});
  expect_near(d_q, {20, -0.5});  // the logits' gradients are -0.5, 0.5 and 1.5
  expect_near(d_kv, {0.25, 0, 0, 0, 0.25, 0});
  expect_near(d_extra, {0.25, 0});
  expect_near(d_sinks, {-1.5});
}

TEST_F(Attention, GivesTheIndexerItsTarget) {
  const Floats target({1, 3});
  run_on_host(
      AttentionTarget{.q = q.view, .keys = inputs.keys, .lse = lse.view, .target = target.view});
  expect_near(target, {0.25, 0, 0.25});
}

TEST(IndexerLoss, IsTheDivergenceFromTheTarget) {
  // Both keys score 2, so the indexer's distribution is uniform.
  const Floats q({1, 1, 2}, {1, 1}), k({2, 2}, {1, 0, 0, 1}), weights({1, 1}, {2});
  const Floats target({1, 2}, {1, 0}), losses({1}), d_scores({1, 2});
  const Ints indices({1, 2}, {0, 1});
  const IndexerInputs inputs{q.view, k.view, weights.view};
  run_on_host(IndexerLoss{inputs, indices.view, target.view, false, losses.view, d_scores.view});
  expect_near(losses, {std::log(2)});
  expect_near(d_scores, {-0.5, 0.5});

  const Floats d_losses({1}, {3}), d_q({1, 1, 2}), d_k({2, 2}), d_weights({1, 1});
  run_on_host(IndexerLossBackward{inputs, indices.view, d_scores.view, d_losses.view, d_q.view,
                                  d_k.view, d_weights.view});
  expect_near(d_q, {-3, 3});
  expect_near(d_k, {-3, -3, 3, 3});
  expect_near(d_weights, {0});
}

}  // namespace
}  // namespace tercet::test
