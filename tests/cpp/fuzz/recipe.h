// What the operators' recipes share.
#pragma once

#include <algorithm>

#include "fuzz.h"

// Fuzzes the operator whose valid arguments the following block returns.
#define TERCET_FUZZ(Operator)                                           \
  Operator draw_##Operator(Trial& t);                                   \
  Call call_##Operator(Trial& t) { return draw_##Operator(t); }         \
  const bool added_##Operator = add_recipe(#Operator, call_##Operator); \
  Operator draw_##Operator(Trial& t)

namespace tercet::fuzz {

inline constexpr DType kFloat32 = DType::kFloat32;
inline constexpr int64_t kMaxWidth = 1 << 16;

// Wraps, as sizes may be absurd.
inline int64_t times(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

// A call's floating type and its tokens, packed or batched.
struct Batch {
  explicit Batch(Trial& t)
      : dtype(t.floating()), batched(t.flip()), rows(batched ? t.size(0) : 1), length(t.size(0)) {}

  [[nodiscard]] Shape shape(Shape packed) const {
    if (batched) packed.insert(packed.begin(), rows);
    return packed;
  }
  [[nodiscard]] Spec typed(const Shape& packed) const { return {dtype, shape(packed)}; }
  [[nodiscard]] Spec floats(const Shape& packed) const { return {kFloat32, shape(packed)}; }

  DType dtype;
  bool batched;
  int64_t rows, length;
};

// The same, cut into documents by offsets or by batch rows.
struct Sequences : Batch {
  explicit Sequences(Trial& t)
      : Batch(t), cut(rows == 1 && t.flip()), documents(cut ? t.size(0) : rows) {}

  TensorView offsets(Trial& t) const {
    return t.ints({documents + 1}, t.offsets(documents, length), cut);
  }

  // Optional counts that stay within the documents of these offsets, or else within `limit`.
  TensorView lengths(Trial& t, const std::vector<int64_t>& offsets, int64_t limit) const {
    std::vector<int64_t> used = t.values(0, limit);
    if (cut && offsets.size() > 1) {
      used.resize(offsets.size() - 1);
      for (size_t i = 0; i < used.size(); ++i) used[i] = t.between(0, offsets[i + 1] - offsets[i]);
    }
    return t.ints({documents}, used, t.flip());
  }

  bool cut;
  int64_t documents;
};

}  // namespace tercet::fuzz
