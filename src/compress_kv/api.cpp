#include "compress_kv/params.h"
#include "core/checker_for_x.h"
#include "core/operators.h"
#include "tercet/compress_kv.h"

namespace tercet {
namespace {

using namespace compress_kv;

constexpr int64_t kMaxChannels = 1 << 17;

Rows check_tokens(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  return check.rows(name, view, p.dtype, {p.groups.documents.tokens.length, p.channels()});
}

Rows check_keys(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  return check.rows(name, view, p.dtype, {p.groups.keys.length, p.width});
}

Rows check_bias(const Checker& check, const char* name, const TensorView& view, const Inputs& p) {
  check.tensor(name, view, DType::kFloat32, {p.groups.ratio, p.channels()});
  return {.data = view.data, .row_stride = p.groups.ratio > 1 ? view.strides[0] : 0};
}

const int32_t* check_counts(const Checker& check, const char* name, const TensorView& view,
                            int count) {
  if (!view.present()) return nullptr;
  check.tensor(name, view, DType::kInt32, {count});
  return static_cast<const int32_t*>(view.data);
}

std::vector<int32_t> read(const Checker& check, const TensorView& view) {
  if (!view.present()) return {};
  return check.read({view.data}, {1, 1}, static_cast<int>(view.shape[0]));
}

// No length passes its document's end, and every key has a row.
void check_values(const Checker& check, const CompressKvInputs& in, const Groups& groups) {
  const auto offsets = read(check, in.offsets), key_offsets = read(check, in.key_offsets);
  const auto lengths = read(check, in.lengths);
  int first_key = 0;
  for (int i = 0; i < groups.documents.count; ++i) {
    const auto fail = [&](const char* name, const std::string& need, int actual) {
      check.fail(name, need + " for document " + std::to_string(i), std::to_string(actual));
    };
    const int size = offsets.empty() ? groups.documents.tokens.length : offsets[i + 1] - offsets[i];
    const int used = lengths.empty() ? size : lengths[i], keys = used / groups.ratio;
    if (used < 0 || used > size) fail("lengths", "be from 0 to " + std::to_string(size), used);
    if (!key_offsets.empty()) {
      const int rows = key_offsets[i + 1] - key_offsets[i];
      if (rows < keys) fail("key_offsets", "leave " + std::to_string(keys) + " rows", rows);
    } else if (keys > 0 && first_key + keys > groups.keys.length) {
      fail("num_keys", "be at least " + std::to_string(first_key + keys), groups.keys.length);
    }
    if (!offsets.empty()) first_key += size / groups.ratio;
  }
}

Groups check_groups(Checker& check, const CompressKvInputs& in, int keys) {
  Groups groups{
      .documents = check.documents("offsets", in.offsets),
      .keys = {check.queries().batch, keys},
      .ratio = check.in_range("ratio", in.ratio, 1, kMaxRatio),
  };
  (void)check.in_range("the keys of all rows", int64_t{groups.keys.batch} * keys, 0, kMaxExtent);
  const int documents = groups.documents.count;
  groups.lengths = check_counts(check, "lengths", in.lengths, documents);
  if (in.key_offsets.present()) {
    if (!in.offsets.present()) check.fail("key_offsets", "come with offsets", "none");
    groups.key_offsets = check_counts(check, "key_offsets", in.key_offsets, documents + 1);
    check.offsets("key_offsets", in.key_offsets, keys);
  }
  check.also_check([in, groups](const Checker& values) { check_values(values, in, groups); });
  return groups;
}

Inputs check_inputs(Checker& check, const CompressKvInputs& in, int keys) {
  const int channels =
      check.in_range("the channels of x", check.extent("x", in.x, 1), 1, kMaxChannels);
  if (in.overlap && channels % 2 != 0) {
    check.fail("x", "have an even number of channels for the overlap", std::to_string(channels));
  }
  Inputs p{
      .dtype = check.dtype(),
      .groups = check_groups(check, in, keys),
      .width = in.overlap ? channels / 2 : channels,
      .overlap = in.overlap,
  };
  p.x = check_tokens(check, "x", in.x, p);
  p.logits = check_tokens(check, "logits", in.logits, p);
  if (in.bias.present()) p.bias = check_bias(check, "bias", in.bias, p);
  return p;
}

}  // namespace

Call prepare(const CompressKv& op, const Options& options) {
  Checker check = checker_for_x("compress_kv", op.inputs.x, 2, options);
  ForwardParams p{check_inputs(check, op.inputs, check.extent("out", op.out, 2))};
  p.out = check_keys(check, "out", op.out, p);
  p.starts = check.rows("starts", op.starts, DType::kInt32, {p.groups.keys.length});
  return {std::move(check), p, {TERCET_GPU(forward_gpu), TERCET_GPU(forward_gpu), forward_cpu}, ""};
}

Call prepare(const CompressKvBackward& op, const Options& options) {
  Checker check = checker_for_x("compress_kv_backward", op.inputs.x, 2, options);
  BackwardParams p{check_inputs(check, op.inputs, check.extent("d_out", op.d_out, 2))};
  p.d_out = check_keys(check, "d_out", op.d_out, p);
  p.d_x = check_tokens(check, "d_x", op.d_x, p);
  p.d_logits = check_tokens(check, "d_logits", op.d_logits, p);
  if (check.has_gradient("bias", op.inputs.bias, op.d_bias)) {
    p.d_bias = check_bias(check, "d_bias", op.d_bias, p);
  }
  return {
      std::move(check), p, {TERCET_GPU(backward_gpu), TERCET_GPU(backward_gpu), backward_cpu}, ""};
}

}  // namespace tercet
