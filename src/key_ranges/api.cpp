#include "core/dispatch.h"
#include "key_ranges/params.h"
#include "tercet/key_ranges.h"

namespace tercet {
namespace {

Call prepare(const BuildKeyRanges& op, const Options& options) {
  Checker check("key_ranges", op.ranges.start.device, options);
  const int queries = check.extent("start", op.ranges.start, 1);
  check.tensor("start", op.ranges.start, DType::kInt32, {queries});
  check.tensor("end", op.ranges.end, DType::kInt32, {queries});
  int documents = 1;
  if (op.offsets.present() || op.key_offsets.present()) {
    documents = check.extent("offsets", op.offsets, 1, 1) - 1;
    check.tensor("offsets", op.offsets, DType::kInt32, {documents + 1});
    check.tensor("key_offsets", op.key_offsets, DType::kInt32, {documents + 1});
    check.offsets("offsets", op.offsets, queries);
    check.offsets("key_offsets", op.key_offsets, kMaxExtent);
  }
  const key_ranges::Params params{
      .offsets = op.offsets.present() ? static_cast<const int32_t*>(op.offsets.data) : nullptr,
      .key_offsets = static_cast<const int32_t*>(op.key_offsets.data),
      .documents = documents,
      .queries = queries,
      .keys = check.in_range("num_keys", op.keys, 0, kMaxExtent),
      .causal = op.causal,
      .window = check.in_range("window", op.window, 0, kMaxExtent),
      .ratio = check.in_range("ratio", op.ratio, 1, kMaxExtent),
      .start = static_cast<int32_t*>(op.ranges.start.data),
      .end = static_cast<int32_t*>(op.ranges.end.data),
  };
  if (op.window && !op.causal) check.fail("window", "come with a causal mask", "a full one");
  using namespace key_ranges;
  return {std::move(check), params, {TERCET_GPU(run_gpu), TERCET_GPU(run_gpu), run_cpu}, ""};
}

}  // namespace

Plan plan(const BuildKeyRanges& op, const Options& options) { return prepare(op, options).plan(); }

void run(const BuildKeyRanges& op, Workspace workspace, const Options& options) {
  prepare(op, options).run(workspace);
}

}  // namespace tercet
