#include "core/operators.h"
#include "key_ranges/params.h"
#include "tercet/key_ranges.h"

namespace tercet {
namespace {

using key_ranges::Params;

const int32_t* values_of(const TensorView& view) { return static_cast<const int32_t*>(view.data); }

// An optional number for each document, from 0 to its size in `offsets`, or else to `limit`.
const int32_t* per_document(Checker& check, const char* name, const TensorView& view, int documents,
                            const TensorView& offsets, int64_t limit) {
  if (!view.present()) return nullptr;
  check.tensor(name, view, DType::kInt32, {documents});
  check.also_check([=](const Checker& values) {
    const auto numbers = values.read({view.data}, {1, 1}, documents);
    const auto bounds = values.read({offsets.data}, {1, 1}, offsets.present() ? documents + 1 : 0);
    for (int i = 0; i < documents; ++i) {
      const int64_t most = bounds.empty() ? limit : bounds[i + 1] - bounds[i];
      if (numbers[i] >= 0 && numbers[i] <= most) continue;
      values.fail(name, "be from 0 to " + std::to_string(most),
                  std::to_string(numbers[i]) + " for document " + std::to_string(i));
    }
  });
  return values_of(view);
}

Rows bound(const Checker& check, const char* name, const TensorView& view, Tokens queries,
           bool batched) {
  if (!batched) {
    check.tensor(name, view, DType::kInt32, {queries.length});
    return {view.data, 0, 1};
  }
  check.tensor(name, view, DType::kInt32, {queries.batch, queries.length});
  return {view.data, view.strides[0], 1};
}

}  // namespace

Call prepare(const BuildKeyRanges& op, const Options& options) {
  Checker check("key_ranges", op.ranges.start.device, options);
  const bool packed = op.offsets.present() || op.key_offsets.present();
  const bool batched = !packed && op.ranges.start.rank == 2;
  const Tokens queries{batched ? check.extent("start", op.ranges.start, 2) : 1,
                       check.extent("start", op.ranges.start, 1)};
  (void)check.in_range("the number of queries", int64_t{queries.batch} * queries.length, 0,
                       kMaxExtent);
  const int documents = packed ? check.extent("offsets", op.offsets, 1, 1) - 1 : queries.batch;
  if (packed) {
    check.tensor("offsets", op.offsets, DType::kInt32, {documents + 1});
    check.tensor("key_offsets", op.key_offsets, DType::kInt32, {documents + 1});
    check.offsets("offsets", op.offsets, queries.length);
    check.offsets("key_offsets", op.key_offsets, kMaxExtent);
  }
  const int keys = check.in_range("num_keys", op.num_keys, 0, kMaxExtent);
  const int ratio = check.in_range("ratio", op.ratio, 1, kMaxExtent);
  const Params params{
      .offsets = packed ? values_of(op.offsets) : nullptr,
      .key_offsets = values_of(op.key_offsets),
      .lengths = per_document(check, "lengths", op.lengths, documents, op.offsets, queries.length),
      .key_lengths =
          per_document(check, "key_lengths", op.key_lengths, documents, op.key_offsets, keys),
      .remainders = per_document(check, "remainders", op.remainders, documents, {}, ratio - 1),
      .documents = documents,
      .queries = queries,
      .keys = keys,
      .causal = op.causal,
      .window = check.in_range("window", op.window, 0, kMaxExtent),
      .lookahead = check.in_range("lookahead", op.lookahead, 0, kMaxExtent),
      .ratio = ratio,
      .start = bound(check, "start", op.ranges.start, queries, batched),
      .end = bound(check, "end", op.ranges.end, queries, batched),
  };
  if (op.window && !op.causal) check.fail("window", "come with a causal mask", "a full one");
  using namespace key_ranges;
  return {std::move(check), params, {TERCET_GPU(run_gpu), TERCET_GPU(run_gpu), run_cpu}, ""};
}

}  // namespace tercet
