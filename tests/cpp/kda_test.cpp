// Kimi Delta Attention through the C++ API, on values worked by hand.
#include "tercet/kda.h"

#include <cmath>

#include "host_tensor.h"

namespace tercet::test {
namespace {

// Two tokens of one head. The first leaves the state (2, 0). That decays to (1, 0) and recalls 0.6,
// so the second key writes 2.
class TwoTokens : public testing::Test {
 protected:
  const float half = std::log(0.5F), quarter = std::log(0.25F);
  const Floats q{{2, 1, 2}, {1, 1, 2, 1}}, k{{2, 1, 2}, {1, 0, 0.6F, 0.8F}};
  const Floats v{{2, 1, 1}, {4, 2.6F}}, g{{2, 1, 2}, {half, quarter, half, quarter}};
  const Floats beta{{2, 1}, {0.5F, 1}}, d_out{{2, 1, 1}, {0, 1}};
  const KdaInputs inputs{q.view, k.view, v.view, g.view, beta.view};
};

TEST_F(TwoTokens, Forward) {
  const Floats out({2, 1, 1}), state({1, 1, 2, 1});
  run_on_host(Kda{.inputs = inputs, .out = out.view, .final_state = state.view});
  expect_near(out, {2, 6});
  expect_near(state, {2.2, 1.6});
}

// The first token takes the identity to diag(0.25, 0.25), and the second to the transition.
TEST_F(TwoTokens, Response) {
  const Floats out({2, 1, 1}), response({2, 1, 2}), transition({1, 1, 2, 2});
  run_on_host(Kda{
      .inputs = inputs, .out = out.view, .response = response.view, .transition = transition.view});
  expect_near(out, {2, 6});
  expect_near(response, {0.25, 0.25, 0.1, -0.0375});
  expect_near(transition, {0.08, -0.03, -0.06, 0.0225});
  EXPECT_THROW(plan(Kda{.inputs = inputs, .out = out.view, .transition = transition.view}), Error);
}

// v has two elements, so `saved` has eight. The CPU neither fills nor reads it.
TEST_F(TwoTokens, Saved) {
  const Floats out({2, 1, 1}), response({2, 1, 2}), saved({8}), longer({9});
  const Floats dq({2, 1, 2}), dk({2, 1, 2}), dv({2, 1, 1}), dg({2, 1, 2}), d_beta({2, 1});
  Kda forward{.inputs = inputs, .out = out.view, .saved = saved.view};
  KdaBackward backward{.inputs = inputs,
                       .d_out = d_out.view,
                       .saved = saved.view,
                       .d_q = dq.view,
                       .d_k = dk.view,
                       .d_v = dv.view,
                       .d_g = dg.view,
                       .d_beta = d_beta.view};
  run_on_host(forward);
  run_on_host(backward);
  expect_near(out, {2, 6});
  expect_near(dv, {0.2, 2});

  TensorView misaligned = saved.view;
  misaligned.data = static_cast<float*>(longer.view.data) + 1;
  for (const TensorView& bad : {longer.view, misaligned}) {
    forward.saved = backward.saved = bad;
    EXPECT_THROW(plan(forward), Error);
    EXPECT_THROW(plan(backward), Error);
  }
  forward.saved = saved.view;
  forward.response = response.view;
  EXPECT_THROW(plan(forward), Error);
}

// The second query meets its key with weight 2, which leaves (0.8, -0.6) for the decayed state.
TEST_F(TwoTokens, Backward) {
  const Floats dq({2, 1, 2}), dk({2, 1, 2}), dv({2, 1, 1}), dg({2, 1, 2}), d_beta({2, 1});
  const Floats d_state({1, 1, 2, 1});
  run_on_host(KdaBackward{.inputs = inputs,
                          .d_out = d_out.view,
                          .d_q = dq.view,
                          .d_k = dk.view,
                          .d_v = dv.view,
                          .d_g = dg.view,
                          .d_beta = d_beta.view,
                          .d_initial_state = d_state.view});
  expect_near(dq, {0, 0, 2.2, 1.6});
  expect_near(dk, {0.8, -0.3, 2, 2});
  expect_near(dv, {0.2, 2});
  expect_near(dg, {0, 0, 0.8, 0});
  expect_near(d_beta, {1.6, 4});
  expect_near(d_state, {0.1, -0.0375});
}

TEST_F(TwoTokens, Summary) {
  const Floats state({1, 1, 2, 1}), transition({1, 1, 2, 2}), gradient({1, 1, 2, 1});
  run_on_host(KdaSummary{inputs, d_out.view, state.view, transition.view, gradient.view});
  expect_near(state, {2.2, 1.6});
  expect_near(transition, {0.08, -0.03, -0.06, 0.0225});
  expect_near(gradient, {0.1, -0.0375});
}

TEST_F(TwoTokens, StepInPlaceAsTwoSequences) {
  const Floats out({2, 1, 1}), state({2, 1, 2, 1}, {0, 0, 2, 0});
  run_on_host(KdaStep{inputs, state.view, out.view, state.view});
  expect_near(out, {2, 6});
  expect_near(state, {2, 0, 2.2, 1.6});
}

TEST_F(TwoTokens, AResultWithoutItsInputIsRefused) {
  const Floats gradient({1, 1, 2, 1});
  EXPECT_THROW(plan(KdaSummary{.inputs = inputs, .gradient = gradient.view}), Error);
}

}  // namespace
}  // namespace tercet::test
