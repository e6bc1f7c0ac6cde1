// Sparse attention from C++, on the CPU: the indexer picks two keys for each query, and attention
// averages them. On a GPU the same calls take device pointers, and a stream in tercet::Options.
#include <tercet/tercet.h>

#include <cstddef>
#include <cstdint>
#include <iostream>
#include <vector>

namespace {

using tercet::DType;
using tercet::TensorView;

// The caller owns all memory, scratch included.
template <class Operator>
void run_with_scratch(const Operator& op) {
  std::vector<std::byte> scratch(tercet::plan(op).workspace_bytes);
  tercet::run(op, {scratch.data(), scratch.size()});
}

void pick_and_attend() {
  constexpr int64_t kTokens = 4, kHeads = 1, kWidth = 1, kPicks = 2;

  std::vector<int32_t> start(kTokens), end(kTokens);
  const tercet::KeyRanges causal{TensorView::contiguous(start.data(), DType::kInt32, {kTokens}),
                                 TensorView::contiguous(end.data(), DType::kInt32, {kTokens})};
  run_with_scratch(tercet::BuildKeyRanges{.num_keys = kTokens, .ranges = causal});

  // With queries and weights of one, a key's score is the key itself.
  std::vector<float> ones(kTokens, 1), keys = {6, 2, 8, 4};
  std::vector<int32_t> picks(kTokens * kPicks);
  const auto k = TensorView::contiguous(keys.data(), DType::kFloat32, {kTokens, kWidth});
  const auto indices = TensorView::contiguous(picks.data(), DType::kInt32, {kTokens, kPicks});
  const auto per_head = [](std::vector<float>& data) {
    return TensorView::contiguous(data.data(), DType::kFloat32, {kTokens, kHeads});
  };
  const auto per_channel = [](std::vector<float>& data) {
    return TensorView::contiguous(data.data(), DType::kFloat32, {kTokens, kHeads, kWidth});
  };
  run_with_scratch(tercet::IndexTopk{
      .inputs = {.q = per_channel(ones), .k = k, .weights = per_head(ones), .ranges = causal},
      .indices = indices,
  });

  // Queries of zero weigh their keys equally.
  std::vector<float> zeros(kTokens), out(kTokens), lse(kTokens);
  run_with_scratch(tercet::SparseAttention{
      .inputs = {.q = per_channel(zeros), .keys = {.kv = k, .indices = indices}},
      .out = per_channel(out),
      .lse = per_head(lse),
  });

  std::cout << "Tercet " << tercet::version() << " gives";
  for (const float value : out) std::cout << ' ' << value;  // 6 4 7 7
  std::cout << '\n';
}

}  // namespace

int main() {
  try {
    pick_and_attend();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
