#include <algorithm>

#include "core/operators.h"
#include "mhc/params.h"
#include "tercet/mhc.h"

namespace tercet {
namespace {

using namespace mhc;

constexpr int kMaxStreams = 256;
constexpr int kMaxIterations = 1 << 16;

// Checks tensors against the tokens, the type and the widths of x.
class StreamChecker : public Checker {
 public:
  StreamChecker(const char* op, const TensorView& x, const Options& options)
      : Checker(op, x.device, options), token_rank_(x.rank == 4 ? 2 : 1) {
    const bool half = x.dtype == DType::kBFloat16 || x.dtype == DType::kFloat16;
    length_ = extent("x", x, 3);
    batch_ = token_rank_ == 2 ? extent("x", x, 4) : 1;
    sizes_ = {half ? x.dtype : DType::kFloat32,
              in_range("the number of tokens", batch_ * length_, 0, kMaxExtent),
              in_range("the number of streams", x.shape.at(token_rank_), 1, kMaxStreams)};
    sizes_.width = in_range("the width of x", extent("x", x, 1), 1, kMaxExtent / sizes_.streams);
  }

  [[nodiscard]] const Sizes& sizes() const { return sizes_; }

  [[nodiscard]] Rows streams(std::string_view name, const TensorView& view) const {
    Rows rows = per_token(name, view, sizes_.dtype, sizes_.streams, sizes_.width);
    if (rows && sizes_.streams > 1) rows.head_stride = view.strides.at(token_rank_);
    return rows;
  }

  [[nodiscard]] Rows vectors(std::string_view name, const TensorView& view) const {
    return per_token(name, view, sizes_.dtype, sizes_.width);
  }

  // Contiguous fp32 values, in this shape for each token.
  template <class... Extents>
  [[nodiscard]] float* weights(std::string_view name, const TensorView& view,
                               Extents... extents) const {
    static_cast<void>(per_token(name, view, DType::kFloat32, extents...));
    return contiguous(name, view);
  }

  template <class... Extents>
  [[nodiscard]] float* optional_weights(std::string_view name, const TensorView& view,
                                        Extents... extents) const {
    return view.present() ? weights(name, view, extents...) : nullptr;
  }

  [[nodiscard]] float* floats(std::string_view name, const TensorView& view, Shape shape) const {
    tensor(name, view, DType::kFloat32, shape);
    return contiguous(name, view);
  }

  [[nodiscard]] Branch branch(const std::string& prefix, const MhcBranch& branch,
                              bool mixes) const {
    const int n = sizes_.streams;
    if (!mixes) unused(prefix + "h_res", {branch.h_res}, "without h_res");
    return {vectors(prefix + "h_out", branch.h_out), weights(prefix + "h_post", branch.h_post, n),
            mixes ? weights(prefix + "h_res", branch.h_res, n, n) : nullptr};
  }

  [[nodiscard]] float epsilon(std::string_view name, double value) const {
    if (value < 0) fail(name, "be at least 0", std::to_string(value));
    return finite(name, value);
  }

 private:
  template <class... Extents>
  [[nodiscard]] Rows per_token(std::string_view name, const TensorView& view, DType dtype,
                               Extents... extents) const {
    if (token_rank_ == 2) {
      tensor(name, view, dtype, {batch_, length_, extents...});
    } else {
      tensor(name, view, dtype, {length_, extents...});
    }
    if (sizes_.tokens <= 1) return {sizes_.tokens ? view.data : nullptr};
    const int64_t stride = view.strides.at(length_ > 1 ? token_rank_ - 1 : 0);
    if (batch_ > 1 && view.strides[0] != length_ * stride) {
      fail(name, "have batch stride " + std::to_string(length_ * stride),
           std::to_string(view.strides[0]));
    }
    return {view.data, 0, stride};
  }

  [[nodiscard]] float* contiguous(std::string_view name, const TensorView& view) const {
    if (std::count(view.shape.begin(), view.shape.begin() + view.rank, 0) > 0) return nullptr;
    int64_t stride = 1;
    for (int dim = view.rank - 1; dim >= 0; stride *= view.shape.at(dim--)) {
      if (view.shape.at(dim) > 1 && view.strides.at(dim) != stride) {
        fail(name, "be contiguous", "stride " + std::to_string(view.strides.at(dim)));
      }
    }
    return static_cast<float*>(view.data);
  }

  int token_rank_;
  int64_t batch_, length_;
  Sizes sizes_;
};

std::string sm90_obstacle(const Sizes& sizes, const Branch& branch,
                          std::initializer_list<Rows> operands) {
  if (sizes.streams != kUsualStreams || sizes.width % 8 != 0) {
    return "sm90 needs 4 streams of a width that 8 divides, got " + std::to_string(sizes.streams) +
           " of width " + std::to_string(sizes.width);
  }
  std::string obstacle = sm90_operand_obstacle(sizes.dtype, operands);
  if (!obstacle.empty()) return obstacle;
  return sm90_operand_obstacle(sizes.dtype, {branch.h_out, {branch.h_post}, {branch.h_res}});
}

// The name under which Python offers this use of pre.
const char* name_of(const MhcPreInputs& in, bool backward) {
  if (in.head) return backward ? "mhc_head_backward" : "mhc_head";
  if (in.previous.h_out.present()) return backward ? "mhc_post_pre_backward" : "mhc_post_pre";
  return backward ? "mhc_pre_backward" : "mhc_pre";
}

// The fields that both directions share.
template <class Op>
PreInputs check_inputs(const StreamChecker& check, const Op& op, const TensorView& streams) {
  const MhcPreInputs& in = op.inputs;
  PreInputs p{check.sizes(), check.streams("x", in.x), in.previous.h_out.present()};
  if (p.merges) {
    p.previous = check.branch("", in.previous, true);
  } else {
    check.unused("h_post, h_res and streams", {in.previous.h_post, in.previous.h_res, streams},
                 "without h_out");
  }
  p.u = p.merges ? check.streams("streams", streams) : p.x;
  p.head = in.head;
  p.pre_mix = check.optional_weights("pre_mix", in.pre_mix, p.streams);
  p.phi = check.floats("phi", in.phi, {p.rows(), p.columns()});
  p.alpha = check.floats("alpha", in.alpha, {p.parts()});
  p.bias = check.floats("bias", in.bias, {p.rows()});
  p.iterations = check.in_range("iterations", in.iterations, 1, kMaxIterations);
  p.eps = check.epsilon("eps", in.eps);
  p.norm_eps = check.epsilon("norm_eps", in.norm_eps);
  p.clamp_min = static_cast<float>(in.clamp_min);
  p.clamp_max = static_cast<float>(in.clamp_max);
  if (!(in.clamp_min <= in.clamp_max)) {
    check.fail("clamp", "be a lower and then an upper bound",
               std::to_string(in.clamp_min) + " and " + std::to_string(in.clamp_max));
  }
  (void)check.in_range("variant", static_cast<int>(in.variant), 0, 1);
  p.megatron = in.variant == MhcVariant::kMegatron;
  p.projection = check.weights("projection", op.projection, p.rows());
  p.inv_rms = check.weights("inv_rms", op.inv_rms, 1);
  return p;
}

}  // namespace

Call prepare(const MhcPost& op, const Options& options) {
  const StreamChecker check("mhc_post", op.x, options);
  const PostParams p{check.sizes(), check.streams("x", op.x),
                     check.branch("", op.branch, op.branch.h_res.present()),
                     check.streams("y", op.y)};
  return {check,
          p,
          {TERCET_GPU(post_sm90), TERCET_GPU(post_cuda), post_cpu},
          sm90_obstacle(p, p.branch, {p.x, p.y})};
}

Call prepare(const MhcPostBackward& op, const Options& options) {
  const StreamChecker check("mhc_post_backward", op.x, options);
  const bool mixes = op.branch.h_res.present();
  const PostBackwardParams p{check.sizes(),
                             check.streams("x", op.x),
                             check.branch("", op.branch, mixes),
                             check.streams("d_y", op.d_y),
                             check.streams("d_x", op.d_x),
                             check.branch("d_", op.d_branch, mixes)};
  return {check,
          p,
          {TERCET_GPU(post_backward_sm90), TERCET_GPU(post_backward_cuda), post_backward_cpu},
          sm90_obstacle(p, p.branch, {p.x, p.d_y, p.d_x, p.d_branch.h_out})};
}

Call prepare(const MhcPre& op, const Options& options) {
  const StreamChecker check(name_of(op.inputs, false), op.inputs.x, options);
  PreParams p{check_inputs(check, op, op.results.streams)};
  const int n = p.streams, steps = 2 * p.iterations;
  p.out.h_in = check.vectors("h_in", op.results.h_in);
  p.out.h_pre = check.weights("h_pre", op.results.h_pre, n);
  const MhcTrace& trace = op.trace;
  if (p.head) {
    check.unused("h_post, h_res and the trace",
                 {op.results.h_post, op.results.h_res, trace.logits, trace.sums, trace.matrices},
                 "for the head");
  } else {
    p.out.h_post = check.weights("the new h_post", op.results.h_post, n);
    p.out.h_res = check.weights("the new h_res", op.results.h_res, n, n);
  }
  if (!p.head && (trace.logits.present() || trace.sums.present() || trace.matrices.present())) {
    p.trace = {check.floats("trace.logits", trace.logits, {p.tokens, n, n}),
               check.floats("trace.sums", trace.sums, {steps, p.tokens, n}),
               check.floats("trace.matrices", trace.matrices, {steps, p.tokens, n, n})};
  }
  return {check,
          p,
          {TERCET_GPU(pre_sm90), TERCET_GPU(pre_cuda), pre_cpu},
          sm90_obstacle(p, p.previous, {p.x, p.u, p.out.h_in, {op.inputs.phi.data}})};
}

Call prepare(const MhcPreBackward& op, const Options& options) {
  const StreamChecker check(name_of(op.inputs, true), op.inputs.x, options);
  PreBackwardParams p{check_inputs(check, op, op.streams)};
  const int n = p.streams;
  const MhcPreResults& given = op.d_results;
  p.d_out = {given.streams.present() ? check.streams("d_streams", given.streams) : Rows{},
             check.vectors("d_h_in", given.h_in),
             check.optional_weights("d_h_post", given.h_post, n),
             check.optional_weights("d_h_res", given.h_res, n, n),
             check.optional_weights("d_h_pre", given.h_pre, n)};
  p.d_x = check.streams("d_x", op.d_x);
  if (const MhcBranch& d = op.d_previous; p.merges) {
    p.d_previous = check.branch("d_previous.", d, true);
  } else {
    check.unused("d_previous", {d.h_out, d.h_post, d.h_res}, "without a previous branch");
  }
  if (check.has_gradient("pre_mix", op.inputs.pre_mix, op.d_pre_mix)) {
    p.d_pre_mix = check.weights("d_pre_mix", op.d_pre_mix, n);
  }
  p.d_phi = check.floats("d_phi", op.d_phi, {p.rows(), p.columns()});
  p.d_alpha = check.floats("d_alpha", op.d_alpha, {p.parts()});
  p.d_bias = check.floats("d_bias", op.d_bias, {p.rows()});
  return {check,
          p,
          {TERCET_GPU(pre_backward_sm90), TERCET_GPU(pre_backward_cuda), pre_backward_cpu},
          sm90_obstacle(p, p.previous,
                        {p.x, p.u, p.d_out.streams, p.d_out.h_in, p.d_x, p.d_previous.h_out})};
}

}  // namespace tercet
