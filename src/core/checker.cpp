#include "core/checker.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <thread>

namespace tercet {

std::string describe(DType dtype) {
  constexpr std::array kNames = {"float32", "bfloat16", "float16", "float8_e4m3fn",
                                 "int32",   "int64",    "float64", "another data type"};
  return kNames[static_cast<size_t>(std::min(dtype, DType::kOther))];
}

namespace {

using tercet::describe;

constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();

// More than any memory holds, and far from overflow in offsets and the sizes of scratch.
constexpr double kMaxElements = int64_t{1} << 48;

std::string describe(Device device) {
  if (device == Device{}) return "cpu";
  if (device.kind > Device::Kind::kCuda) return "another kind of device";
  return (device.kind == Device::Kind::kCpu ? "cpu:" : "cuda:") + std::to_string(device.index);
}

std::string describe(const TensorView& view) {
  if (!view.present()) return "nothing";
  std::string text = describe(view.dtype) + " [";
  for (int dim = 0; dim < std::min(view.rank, TensorView::kMaxRank); ++dim) {
    text += (dim ? ", " : "") + std::to_string(view.shape[dim]);
  }
  return text + (view.rank > TensorView::kMaxRank ? ", ...]" : "]");
}

bool is_empty(const TensorView& view) {
  return std::any_of(view.shape.begin(),
                     view.shape.begin() + std::min(view.rank, TensorView::kMaxRank),
                     [](int64_t size) { return size == 0; });
}

// OpenMP ends the process if it cannot start a thread, and many more than cores never help.
int usable_threads(int threads) {
  constexpr int kAlwaysUsable = 64;
  static const int cores = static_cast<int>(std::thread::hardware_concurrency());
  return std::min(threads, std::max(cores, kAlwaysUsable));
}

void append(TensorView& view, Checker::Shape sizes) {
  for (const int64_t size : sizes) view.shape.at(view.rank++) = size;
}

// The stride of a dimension of size 1 is arbitrary, and must not count as misaligned.
int64_t stride_of(const TensorView& view, int dim) {
  return dim < view.rank && view.shape[dim] > 1 ? view.strides[dim] : 0;
}

}  // namespace

Checker::Checker(const char* op, Device device, const Options& options)
    : op_(op), device_(device), options_(options) {
  options_.threads = usable_threads(in_range("threads", options.threads, 1, 1 << 16));
  (void)in_range("backend", static_cast<int>(options.backend), 0, static_cast<int>(Backend::kCpu));
  if (device.kind > Device::Kind::kCuda) fail("tensors", "be on cpu or cuda", describe(device));
}

Checker::Checker(const char* op, std::string_view name, const TensorView& view,
                 const Options& options, int64_t max_width, Fp8 fp8)
    : Checker(op, view.device, options) {
  const bool floating = view.dtype == DType::kBFloat16 || view.dtype == DType::kFloat16 ||
                        view.dtype == DType::kFloat32 ||
                        (view.dtype == DType::kFloat8E4M3 && fp8 == Fp8::kAccepted);
  if (!floating || (view.rank != 3 && view.rank != 4)) {
    fail(name, "be bfloat16, float16 or float32, [T, H, D] or [B, T, H, D]", describe(view));
  }
  dtype_ = view.dtype;
  batched_ = view.rank == 4;
  queries_ = {batched_ ? extent(name, view, 4) : 1, extent(name, view, 3)};
  limit_heads(name, view, max_width);
}

void Checker::limit_heads(std::string_view name, const TensorView& view, int64_t max_width) const {
  const int64_t count = int64_t{queries_.batch} * queries_.length;
  if (count > kMaxCount || count * extent(name, view, 2, 1) > kMaxCount) {
    fail(name, "have fewer than 2^31 heads over all queries", describe(view));
  }
  if (extent(name, view, 1, 1) > max_width) {
    fail(name, "be at most " + std::to_string(max_width) + " wide", describe(view));
  }
}

void Checker::fail(std::string_view name, std::string_view need, std::string_view actual) const {
  std::string message = op_;
  for (const std::string_view part : {{": "}, name, {" must "}, need, {", got "}, actual}) {
    message += part;
  }
  throw Error(message);
}

int Checker::in_range(std::string_view name, int64_t value, int64_t low, int64_t high) const {
  if (value < low || value > high) {
    fail(name, "be from " + std::to_string(low) + " to " + std::to_string(high),
         std::to_string(value));
  }
  return static_cast<int>(value);
}

float Checker::finite(std::string_view name, double value) const {
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) {
    fail(name, "be finite", std::to_string(value));
  }
  return static_cast<float>(value);
}

int Checker::extent(std::string_view name, const TensorView& view, int from_end,
                    int64_t least) const {
  if (view.rank < from_end || view.rank > TensorView::kMaxRank) {
    fail(name, "have " + std::to_string(from_end) + " to 4 dimensions", describe(view));
  }
  const int dim = view.rank - from_end;
  if (view.shape[dim] < least || view.shape[dim] > kMaxExtent) {
    fail(name,
         "have a size from " + std::to_string(least) + " to 2^30 in dimension " +
             std::to_string(dim),
         describe(view));
  }
  return static_cast<int>(view.shape[dim]);
}

void Checker::expect(std::string_view name, const TensorView& view, DType dtype,
                     const TensorView& wanted, bool unit_stride) const {
  if (view.dtype != dtype || view.rank != wanted.rank ||
      !std::equal(view.shape.begin(), view.shape.begin() + view.rank, wanted.shape.begin())) {
    TensorView typed = wanted;
    typed.dtype = dtype;
    fail(name, "be " + describe(typed), describe(view));
  }
  if (view.device != device_) fail(name, "be on " + describe(device_), describe(view.device));
  if (is_empty(view)) return;
  if (!view.data || reinterpret_cast<uintptr_t>(view.data) % size_bytes(dtype) != 0) {
    fail(name, "point to its elements", view.data ? "a misaligned pointer" : "a null pointer");
  }
  double elements = 1, span = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    const bool last = unit_stride && dim == view.rank - 1;
    if (view.shape[dim] > 1 && (last ? view.strides[dim] != 1 : view.strides[dim] < 0)) {
      fail(name, last ? "have stride 1 in its last dimension" : "have no negative stride",
           std::to_string(view.strides[dim]));
    }
    elements *= static_cast<double>(view.shape[dim]);
    span += static_cast<double>(view.shape[dim] - 1) * static_cast<double>(view.strides[dim]);
  }
  if (elements > kMaxElements) fail(name, "have at most 2^48 elements", describe(view));
  if (span > kMaxElements) fail(name, "span at most 2^48 elements", "larger strides");
}

void Checker::unused(std::string_view name, std::initializer_list<TensorView> views,
                     std::string_view reason) const {
  for (const TensorView& view : views) {
    if (!view.present() || is_empty(view)) continue;
    fail(name, "be absent " + std::string(reason), describe(view));
  }
}

bool Checker::has_gradient(std::string_view name, const TensorView& input,
                           const TensorView& gradient) const {
  if (!input.present() && gradient.present()) {
    unused("d_" + std::string(name), {gradient}, "without " + std::string(name));
  }
  return input.present();
}

void Checker::tensor(std::string_view name, const TensorView& view, DType dtype,
                     Shape shape) const {
  TensorView wanted{.rank = 0};
  append(wanted, shape);
  expect(name, view, dtype, wanted);
}

void Checker::strided(std::string_view name, const TensorView& view, DType dtype,
                      Shape shape) const {
  TensorView wanted{.rank = 0};
  append(wanted, shape);
  expect(name, view, dtype, wanted, false);
}

Rows Checker::rows(std::string_view name, const TensorView& view, DType dtype, Shape tokens,
                   Shape rest) const {
  TensorView wanted{.rank = 0};
  if (batched_) append(wanted, {queries_.batch});
  append(wanted, tokens);
  append(wanted, rest);
  expect(name, view, dtype, wanted);
  if (is_empty(view)) return {};
  const int row_dim = batched_ ? 1 : 0;
  const bool has_heads = view.rank == row_dim + 3;
  return {view.data, batched_ ? stride_of(view, 0) : 0, stride_of(view, row_dim),
          has_heads ? stride_of(view, row_dim + 1) : 0};
}

Rows Checker::rows(std::string_view name, const TensorView& view, DType dtype, Shape shape) const {
  return rows(name, view, dtype, shape, {});
}

Rows Checker::optional_rows(std::string_view name, const TensorView& view, DType dtype,
                            Shape shape) const {
  return view.present() ? rows(name, view, dtype, shape) : Rows{};
}

Checker::SplitLayout Checker::split_layout(const TensorView& q, const TensorView& q_rope,
                                           int value_dim) const {
  const int width = extent("q", q, 1);
  if (!q_rope.present()) {
    return {{in_range("value_dim", value_dim, 1, width), width - value_dim}, false};
  }
  if (value_dim != width) {
    fail("value_dim", "be the width of q, " + std::to_string(width) + ", when q_rope is given",
         std::to_string(value_dim));
  }
  return {{width, in_range("the width of q_rope", extent("q_rope", q_rope, 1), 0, kMaxWidth)},
          true};
}

SplitRows Checker::split_rows(std::string_view name, const TensorView& view,
                              std::string_view rope_name, const TensorView& rope,
                              SplitLayout layout, Shape tokens) const {
  const Widths widths = layout.widths;
  if (layout.separate_rope) {
    return {rows(name, view, dtype_, tokens, {widths.latent}),
            rows(rope_name, rope, dtype_, tokens, {widths.rope})};
  }
  if (rope.present()) fail(rope_name, "be absent when q_rope is", describe(rope));
  const Rows joined = rows(name, view, dtype_, tokens, {widths.total()});
  return {joined, widths.rope ? joined.from_channel(widths.latent, dtype_) : Rows{}};
}

Rows Checker::bound(const std::string& name, const TensorView& view) const {
  if (view.rank != 1) return rows(name, view, DType::kInt32, {queries_.length});
  tensor(name, view, DType::kInt32, {queries_.length});
  return {view.data, 0, 1, 0};
}

Selection Checker::selection(const std::string& prefix, const KeyRanges& ranges,
                             const TensorView& indices, int keys) {
  if (int64_t{queries_.batch} * keys > kMaxCount) {
    fail(prefix + "keys", "number fewer than 2^31 over the batch",
         std::to_string(int64_t{queries_.batch} * keys));
  }
  Selection selection;
  selection.keys = keys;
  if (ranges.start.present() || ranges.end.present()) {
    selection.start = bound(prefix + "ranges.start", ranges.start);
    selection.end = bound(prefix + "ranges.end", ranges.end);
  }
  if (indices.present()) {
    const std::string name = prefix + "indices";
    selection.listed = true;
    selection.slots = extent(name, indices, 1);
    selection.indices = rows(name, indices, DType::kInt32, {queries_.length, selection.slots});
  }
  selections_.push_back({prefix, selection});
  return selection;
}

KeySetParams Checker::key_set(const std::string& prefix, const KeySet& keys, SplitLayout layout) {
  const std::string name = prefix + "kv";
  const int count = extent(name, keys.kv, 2);
  return {split_rows(name, keys.kv, prefix + "k_rope", keys.k_rope, layout, {count}),
          selection(prefix, keys.ranges, keys.indices, count)};
}

void Checker::offsets(const char* name, const TensorView& view, int64_t limit) {
  offsets_.push_back({name, view, limit});
}

Documents Checker::documents(const char* name, const TensorView& view) {
  if (!view.present()) return {queries_, queries_.batch};
  if (queries_.batch != 1) {
    fail(name, "come with packed input or a batch of 1",
         "a batch of " + std::to_string(queries_.batch));
  }
  const int count = extent(name, view, 1, 1) - 1;
  tensor(name, view, DType::kInt32, {count + 1});
  offsets(name, view, queries_.length);
  return {queries_, count, static_cast<const int32_t*>(view.data)};
}

}  // namespace tercet
