#include "core/checker_for_x.h"
#include "core/operators.h"
#include "norm_rope/params.h"
#include "tercet/norm_rope.h"

namespace tercet {
namespace {

using namespace norm_rope;

Rows check_heads(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  return check.rows(name, view, p.dtype, {p.tokens.length, p.heads, p.width});
}

Rows check_table(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  if (view.rank != 2) return check.rows(name, view, DType::kFloat32, {p.tokens.length, p.pairs});
  check.tensor(name, view, DType::kFloat32, {p.tokens.length, p.pairs});
  return {.data = view.data, .row_stride = view.strides[0]};
}

float* check_weight(const Checker& check, const char* name, const TensorView& view,
                    const Inputs& p) {
  check.tensor(name, view, DType::kFloat32, {p.width});
  return static_cast<float*>(view.data);
}

Inputs check_inputs(const Checker& check, const NormRopeInputs& in) {
  Inputs p{
      .dtype = check.dtype(),
      .tokens = check.queries(),
      .heads = check.extent("x", in.x, 2),
      .width = check.in_range("the width of x", check.extent("x", in.x, 1), 1, Checker::kMaxWidth),
      .pairs = check.extent("cos", in.cos, 1),
      .normalize = in.normalize,
      .eps = check.finite("eps", in.eps),
      .interleaved = in.interleaved,
      .direction = in.inverse ? -1.0F : 1.0F,
  };
  (void)check.in_range("the heads of all tokens", int64_t{p.tokens.count()} * p.heads, 0,
                       kMaxExtent);
  if (p.pairs > p.width / 2) {
    check.fail("cos",
               "have a column for each pair of channels, so at most " + std::to_string(p.width / 2),
               std::to_string(p.pairs));
  }
  if (p.eps < 0) check.fail("eps", "be at least 0", std::to_string(in.eps));
  p.first_rotary = in.trailing ? p.width - 2 * p.pairs : 0;
  p.x = check_heads(check, "x", in.x, p);
  p.cos = check_table(check, "cos", in.cos, p);
  p.sin = check_table(check, "sin", in.sin, p);
  if (in.weight.present()) {
    if (!in.normalize) check.fail("weight", "come with the norm's eps", "no norm");
    p.weight = check_weight(check, "weight", in.weight, p);
  }
  return p;
}

Call forward(Checker check, const ForwardParams& p) {
  return {std::move(check), p, {TERCET_GPU(forward_gpu), TERCET_GPU(forward_gpu), forward_cpu}, ""};
}

}  // namespace

Call prepare(const NormRope& op, const Options& options) {
  Checker check = checker_for_x("norm_rope", op.inputs.x, 3, options);
  ForwardParams p{check_inputs(check, op.inputs)};
  p.out = check_heads(check, "out", op.out, p);
  return forward(std::move(check), p);
}

Call prepare(const NormRopeBackward& op, const Options& options) {
  Checker check = checker_for_x("norm_rope_backward", op.inputs.x, 3, options);
  BackwardParams p{check_inputs(check, op.inputs)};
  p.d_out = check_heads(check, "d_out", op.d_out, p);
  p.d_x = check_heads(check, "d_x", op.d_x, p);
  if (check.has_gradient("weight", op.inputs.weight, op.d_weight)) {
    p.d_weight = check_weight(check, "d_weight", op.d_weight, p);
  }
  if (!p.normalize) {  // the gradient of a turn is the opposite turn
    ForwardParams opposite{p, p.d_x};
    opposite.x = p.d_out;
    opposite.direction = -p.direction;
    return forward(std::move(check), opposite);
  }
  return {
      std::move(check), p, {TERCET_GPU(backward_gpu), TERCET_GPU(backward_gpu), backward_cpu}, ""};
}

}  // namespace tercet
