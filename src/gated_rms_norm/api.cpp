#include "core/checker_for_x.h"
#include "core/operators.h"
#include "gated_rms_norm/params.h"
#include "tercet/gated_rms_norm.h"

namespace tercet {
namespace {

using namespace gated_rms_norm;

Rows check_heads(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  return check.rows(name, view, p.dtype, {p.tokens.length, p.heads, p.width});
}

Inputs check_inputs(const Checker& check, const GatedRmsNormInputs& in) {
  Inputs p{
      .dtype = check.dtype(),
      .tokens = check.queries(),
      .heads = check.extent("x", in.x, 2),
      .width = check.in_range("the width of x", check.extent("x", in.x, 1), 1, Checker::kMaxWidth),
      .weight = static_cast<const float*>(in.weight.data),
      .eps = check.finite("eps", in.eps),
      .silu = in.silu,
  };
  (void)check.in_range("the heads of all tokens", int64_t{p.tokens.count()} * p.heads, 0,
                       kMaxExtent);
  if (p.eps < 0) check.fail("eps", "be at least 0", std::to_string(in.eps));
  p.x = check_heads(check, "x", in.x, p);
  p.gate = check_heads(check, "gate", in.gate, p);
  check.tensor("weight", in.weight, DType::kFloat32, {p.width});
  return p;
}

}  // namespace

Call prepare(const GatedRmsNorm& op, const Options& options) {
  Checker check = checker_for_x("gated_rms_norm", op.inputs.x, 3, options);
  ForwardParams p{check_inputs(check, op.inputs)};
  p.out = check_heads(check, "out", op.out, p);
  return {std::move(check), p, {TERCET_GPU(forward_gpu), TERCET_GPU(forward_gpu), forward_cpu}, ""};
}

Call prepare(const GatedRmsNormBackward& op, const Options& options) {
  Checker check = checker_for_x("gated_rms_norm_backward", op.inputs.x, 3, options);
  BackwardParams p{check_inputs(check, op.inputs)};
  p.d_out = check_heads(check, "d_out", op.d_out, p);
  p.d_x = check_heads(check, "d_x", op.d_x, p);
  p.d_gate = check_heads(check, "d_gate", op.d_gate, p);
  check.tensor("d_weight", op.d_weight, DType::kFloat32, {p.width});
  p.d_weight = static_cast<float*>(op.d_weight.data);
  return {
      std::move(check), p, {TERCET_GPU(backward_gpu), TERCET_GPU(backward_gpu), backward_cpu}, ""};
}

}  // namespace tercet
