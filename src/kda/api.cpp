#include <limits>

#include "core/operators.h"
#include "core/ordered_offsets.h"
#include "kda/common.h"
#include "tercet/kda.h"

namespace tercet {
namespace {

using namespace kda;

constexpr int kSm90Width = 128;
constexpr int kMaxValueWidth = 1 << 16;

// The type of g or beta.
DType own_or_fp32(const Checker& check, const TensorView& view) {
  return view.dtype == DType::kFloat32 ? view.dtype : check.dtype();
}

float* check_parameter(const Checker& check, const char* name, const TensorView& view,
                       int64_t size) {
  check.tensor(name, view, DType::kFloat32, {size});
  return static_cast<float*>(view.data);
}

void check_activations(const Checker& check, const KdaInputs& in, Inputs& p) {
  p.scale = check.finite("scale", in.scale);
  p.normalize = in.normalize;
  p.gate = static_cast<Gate>(check.in_range("gate", static_cast<int>(in.gate), 0, 2));
  p.lower_bound = check.finite("lower_bound", in.lower_bound);
  if (p.gate == Gate::kBounded && p.lower_bound >= 0) {
    check.fail("lower_bound", "be negative", std::to_string(in.lower_bound));
  }
  p.beta_limit = check.finite("beta_limit", in.beta_limit);
  if (p.beta_limit < 0) check.fail("beta_limit", "be positive", std::to_string(in.beta_limit));

  const auto parameter = [&](const char* name, const TensorView& view, int64_t size) -> float* {
    if (!view.present()) return nullptr;
    if (p.gate == Gate::kGiven) check.fail(name, "come with a bounded or softplus gate", "neither");
    return check_parameter(check, name, view, size);
  };
  p.a_log = parameter("a_log", in.a_log, p.heads);
  p.dt_bias = parameter("dt_bias", in.dt_bias, int64_t{p.heads} * p.key_width);
}

Rows key_rows(const Checker& check, const Inputs& p, const char* name, const TensorView& view) {
  return check.rows(name, view, p.dtype, {check.queries().length, p.key_heads, p.key_width});
}

Rows value_rows(const Checker& check, const Inputs& p, const char* name, const TensorView& view) {
  return check.rows(name, view, p.dtype, {check.queries().length, p.heads, p.value_width});
}

Rows gate_rows(const Checker& check, const Inputs& p, const char* name, const TensorView& view) {
  return check.rows(name, view, p.gate_dtype, {check.queries().length, p.heads, p.key_width});
}

Rows beta_rows(const Checker& check, const Inputs& p, const char* name, const TensorView& view) {
  return check.rows(name, view, p.beta_dtype, {check.queries().length, p.heads});
}

// Everything but q and v. The two named tensors define the sizes of keys and of values.
Inputs check_shared(Checker& check, const KdaInputs& in, const char* keys_name,
                    const TensorView& keys, const char* values_name, const TensorView& values) {
  Inputs p{
      .dtype = check.dtype(),
      .gate_dtype = own_or_fp32(check, in.g),
      .beta_dtype = own_or_fp32(check, in.beta),
      .documents = check.documents("offsets", in.offsets),
      .key_heads = check.extent(keys_name, keys, 2),
      .heads = check.extent(values_name, values, 2, 1),
      .key_width =
          check.in_range("the key width", check.extent(keys_name, keys, 1), 1, kMaxKeyWidth),
      .value_width = check.in_range("the value width", check.extent(values_name, values, 1), 1,
                                    kMaxValueWidth),
  };
  if (p.heads % p.key_heads != 0) {
    check.fail(values_name, "have a multiple of " + std::to_string(p.key_heads) + " heads",
               std::to_string(p.heads));
  }
  const int64_t heads = int64_t{std::max(check.queries().count(), p.documents.count)} * p.heads;
  if (heads > std::numeric_limits<int32_t>::max()) {
    check.fail(values_name, "have fewer than 2^31 heads over all tokens or documents",
               std::to_string(heads));
  }
  p.k = key_rows(check, p, "k", in.k);
  p.g = gate_rows(check, p, "g", in.g);
  p.beta = beta_rows(check, p, "beta", in.beta);
  check_activations(check, in, p);
  return p;
}

Inputs check_inputs(Checker& check, const KdaInputs& in) {
  Inputs p = check_shared(check, in, "q", in.q, "v", in.v);
  p.q = key_rows(check, p, "q", in.q);
  p.v = value_rows(check, p, "v", in.v);
  return p;
}

enum class Use : uint8_t { kRead, kWritten };

States check_states(const Checker& check, const Inputs& p, const char* name, const TensorView& view,
                    int columns, Use use) {
  check.strided(name, view, DType::kFloat32, {p.documents.count, p.heads, p.key_width, columns});
  if (p.documents.count == 0) return {};
  for (int dim = 0; dim < view.rank; ++dim) {
    if (use == Use::kWritten && view.shape[dim] > 1 && view.strides[dim] == 0) {
      check.fail(name, "not overlap itself", "stride 0 in dimension " + std::to_string(dim));
    }
  }
  const auto [document, head, key, value] = view.strides;
  return {static_cast<float*>(view.data), document, head, key, value};
}

States optional_states(const Checker& check, const Inputs& p, const char* name,
                       const TensorView& view, Use use) {
  return view.present() ? check_states(check, p, name, view, p.value_width, use) : States{};
}

std::byte* optional_saved(const Checker& check, const Inputs& p, const TensorView& view) {
  if (!view.present()) return nullptr;
  check.tensor("saved", view, p.dtype, {saved_bytes(p) / size_bytes(p.dtype)});
  if (view.shape[0] == 0) return nullptr;
  if (!Rows{view.data}.aligned(p.dtype)) {
    check.fail("saved", "start on 16 bytes", "a misaligned pointer");
  }
  return static_cast<std::byte*>(view.data);
}

// `operands` are in the type of q, and `d_gate` in the type of g.
std::string sm90_obstacle(const Inputs& p, std::initializer_list<Rows> operands,
                          const Rows& d_gate = {}) {
  if (p.key_width != kSm90Width || p.value_width != kSm90Width) {
    return "sm90 needs key and value widths 128/128, got " + std::to_string(p.key_width) + "/" +
           std::to_string(p.value_width);
  }
  std::string obstacle = sm90_operand_obstacle(p.dtype, operands);
  if (obstacle.empty() && !(p.g.aligned(p.gate_dtype) && d_gate.aligned(p.gate_dtype))) {
    return "sm90 needs gates that start on 16 bytes";
  }
  return obstacle;
}

// A backward pass on sm90 trusts `saved`, so nothing that could differ between the two passes may
// keep the forward pass from filling it.
void check_fills_saved(const Checker& check, Inputs p, const std::string& obstacle) {
  p.g = {};
  const bool could_be_read =
      check.device().kind == Device::Kind::kCuda && sm90_obstacle(p, {}).empty();
  if (!could_be_read) return;
  if (check.options().backend == Backend::kCuda) {
    check.fail("backend", "be sm90 or automatic with saved", "cuda");
  }
  if (!obstacle.empty()) {
    check.fail("q, k, v, g and out", "have rows that start on 16 bytes with saved", "others");
  }
}

}  // namespace

Call prepare(const Kda& op, const Options& options) {
  Checker check("kda", op.inputs.q, options);
  ForwardParams p{check_inputs(check, op.inputs)};
  p.initial = optional_states(check, p, "initial_state", op.initial_state, Use::kRead);
  p.out = value_rows(check, p, "out", op.out);
  p.final = optional_states(check, p, "final_state", op.final_state, Use::kWritten);
  if (op.response.present() || op.transition.present()) {
    p.response = value_rows(check, without_values(p), "response", op.response);
  }
  p.transition =
      optional_states(check, without_values(p), "transition", op.transition, Use::kWritten);
  if (op.saved.present() && op.response.present()) {
    check.fail("saved", "be absent with response", "a tensor");
  }
  p.saved = optional_saved(check, p, op.saved);
  const std::string obstacle = sm90_obstacle(p, {p.q, p.k, p.v, p.out, p.response});
  if (p.saved) check_fills_saved(check, p, obstacle);
  return {std::move(check),
          p,
          {TERCET_GPU(with_ordered_offsets<forward_sm90>),
           TERCET_GPU(with_ordered_offsets<forward_cuda>), forward_cpu},
          obstacle};
}

Call prepare(const KdaBackward& op, const Options& options) {
  Checker check("kda_backward", op.inputs.q, options);
  BackwardParams p{check_inputs(check, op.inputs)};
  p.initial = optional_states(check, p, "initial_state", op.initial_state, Use::kRead);
  p.d_out = value_rows(check, p, "d_out", op.d_out);
  p.d_final = optional_states(check, p, "d_final_state", op.d_final_state, Use::kRead);
  p.dq = key_rows(check, p, "d_q", op.d_q);
  p.dk = key_rows(check, p, "d_k", op.d_k);
  p.dv = value_rows(check, p, "d_v", op.d_v);
  p.dg = gate_rows(check, p, "d_g", op.d_g);
  p.d_beta = beta_rows(check, p, "d_beta", op.d_beta);
  if (check.has_gradient("a_log", op.inputs.a_log, op.d_a_log)) {
    p.d_a_log = check_parameter(check, "d_a_log", op.d_a_log, p.heads);
  }
  if (check.has_gradient("dt_bias", op.inputs.dt_bias, op.d_dt_bias)) {
    p.d_dt_bias = check_parameter(check, "d_dt_bias", op.d_dt_bias, int64_t{p.heads} * p.key_width);
  }
  p.d_initial = optional_states(check, p, "d_initial_state", op.d_initial_state, Use::kWritten);
  p.saved = optional_saved(check, p, op.saved);
  return {std::move(check),
          p,
          {TERCET_GPU(with_ordered_offsets<backward_sm90>),
           TERCET_GPU(with_ordered_offsets<backward_cuda>), backward_cpu},
          sm90_obstacle(p, {p.q, p.k, p.v, p.d_out, p.dq, p.dk, p.dv}, p.dg)};
}

// An input that no result needs is not read. Without values, their width is the keys'.
Call prepare(const KdaSummary& op, const Options& options) {
  const KdaInputs& in = op.inputs;
  Checker check("kda_summary", "k", in.k, options);
  const auto sized_by = [&](const char* name, const TensorView& values) {
    return check_shared(check, in, "k", in.k, name, values);
  };
  SummaryParams p{op.state.present()      ? sized_by("v", in.v)
                  : op.gradient.present() ? sized_by("d_out", op.d_out)
                                          : sized_by("g", in.g)};
  if (op.state.present()) p.v = value_rows(check, p, "v", in.v);
  if (op.gradient.present()) {
    p.q = key_rows(check, p, "q", in.q);
    p.d_out = value_rows(check, p, "d_out", op.d_out);
  }
  p.state = optional_states(check, p, "state", op.state, Use::kWritten);
  p.gradient = optional_states(check, p, "gradient", op.gradient, Use::kWritten);
  if (op.transition.present()) {
    p.transition = check_states(check, p, "transition", op.transition, p.key_width, Use::kWritten);
  }
  return {std::move(check),
          p,
          {TERCET_GPU(with_ordered_offsets<summary_sm90>),
           TERCET_GPU(with_ordered_offsets<summary_cuda>), summary_cpu},
          sm90_obstacle(p, {p.q, p.k, p.v, p.d_out})};
}

// Checked as one packed row, then run as a batch of rows of one token.
Call prepare(const KdaStep& op, const Options& options) {
  Checker check("kda_step", op.inputs.q, options);
  if (op.inputs.q.rank != 3) check.fail("q", "be [N, H, K]", "4 dimensions");
  if (op.inputs.offsets.present()) check.fail("offsets", "be absent", "a tensor");
  ForwardParams p{check_inputs(check, op.inputs)};
  p.out = value_rows(check, p, "out", op.out);
  const int sequences = check.queries().length;
  p.documents = {{sequences, 1}, sequences};
  for (Rows* rows : {&p.q, &p.k, &p.v, &p.g, &p.beta, &p.out}) {
    std::swap(rows->batch_stride, rows->row_stride);
  }
  p.initial = check_states(check, p, "state", op.state, p.value_width, Use::kRead);
  p.final = check_states(check, p, "next_state", op.next_state, p.value_width, Use::kWritten);
  return {std::move(check), p, {TERCET_GPU(step_gpu), TERCET_GPU(step_gpu), forward_cpu}, ""};
}

}  // namespace tercet
