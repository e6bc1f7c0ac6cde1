#include "causal_conv/params.h"
#include "core/checker_for_x.h"
#include "core/operators.h"
#include "core/ordered_offsets.h"
#include "tercet/causal_conv.h"

namespace tercet {
namespace {

using namespace causal_conv;

constexpr int64_t kMaxChannels = 1 << 24;

Rows check_tokens(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  return check.rows(name, view, p.dtype, {p.documents.tokens.length, p.channels});
}

Rows check_weight(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  check.tensor(name, view, DType::kFloat32, {p.channels, p.width});
  return {.data = view.data, .row_stride = view.strides[0]};
}

float* check_bias(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  check.tensor(name, view, DType::kFloat32, {p.channels});
  return static_cast<float*>(view.data);
}

Rows check_state(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  check.tensor(name, view, p.dtype, {p.documents.count, p.width - 1, p.channels});
  if (p.documents.count == 0 || p.width == 1) return {};
  return {view.data, p.documents.count > 1 ? view.strides[0] : 0, view.strides[1]};
}

Inputs check_inputs(Checker& check, const CausalConvInputs& in) {
  Inputs p{
      .dtype = check.dtype(),
      .documents = check.documents("offsets", in.offsets),
      .channels = check.in_range("the channels of x", check.extent("x", in.x, 1), 0, kMaxChannels),
      .width =
          check.in_range("the width of weight", check.extent("weight", in.weight, 1), 1, kMaxWidth),
      .silu = in.silu,
  };
  p.x = check_tokens(check, "x", in.x, p);
  p.weight = check_weight(check, "weight", in.weight, p);
  if (in.bias.present()) p.bias = check_bias(check, "bias", in.bias, p);
  if (in.initial_state.present()) {
    p.initial = check_state(check, "initial_state", in.initial_state, p);
  }
  return p;
}

}  // namespace

Call prepare(const CausalConv& op, const Options& options) {
  Checker check = checker_for_x("causal_conv", op.inputs.x, 2, options);
  ForwardParams p{check_inputs(check, op.inputs)};
  p.out = check_tokens(check, "out", op.out, p);
  if (op.final_state.present()) p.final = check_state(check, "final_state", op.final_state, p);
  return {std::move(check),
          p,
          {TERCET_GPU(with_ordered_offsets<forward_gpu>),
           TERCET_GPU(with_ordered_offsets<forward_gpu>), forward_cpu},
          ""};
}

Call prepare(const CausalConvBackward& op, const Options& options) {
  Checker check = checker_for_x("causal_conv_backward", op.inputs.x, 2, options);
  BackwardParams p{check_inputs(check, op.inputs)};
  p.d_out = check_tokens(check, "d_out", op.d_out, p);
  if (op.d_final_state.present()) {
    p.d_final = check_state(check, "d_final_state", op.d_final_state, p);
  }
  p.d_x = check_tokens(check, "d_x", op.d_x, p);
  p.d_weight = check_weight(check, "d_weight", op.d_weight, p);
  if (check.has_gradient("bias", op.inputs.bias, op.d_bias)) {
    p.d_bias = check_bias(check, "d_bias", op.d_bias, p);
  }
  if (check.has_gradient("initial_state", op.inputs.initial_state, op.d_initial_state)) {
    p.d_initial = check_state(check, "d_initial_state", op.d_initial_state, p);
  }
  return {std::move(check),
          p,
          {TERCET_GPU(with_ordered_offsets<backward_gpu>),
           TERCET_GPU(with_ordered_offsets<backward_gpu>), backward_cpu},
          ""};
}

}  // namespace tercet
