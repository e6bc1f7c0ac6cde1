// Moves rows between the caller's tensors and fp32. Nothing else in the backend depends on the
// tensors' type. An operand without RoPE channels is `{rows}` with widths `{width}`.
#pragma once

#include <span>

#include "cpu/panel.h"

namespace tercet::cpu {

struct Operand {
  DType dtype;
  SplitRows rows;
  Widths widths;

  // A token's heads, one to each row of the panel. Stores round to nearest even.
  void load(Token token, Panel to) const;
  void store(Token token, Panel from) const;

  // Consecutive keys.
  void load_run(Token first, Panel to) const;

  // Points `found` at the given keys of a batch row: where they lie, if they already have the form
  // of a panel's rows, and otherwise at copies in `spare`.
  void gather(int batch, std::span<const int> keys, Panel spare, const float** found) const;
};

// The same rows without their first heads.
inline Rows from_head(Rows rows, int head, DType dtype) {
  auto* bytes = static_cast<std::byte*>(rows.data);
  if (rows) rows.data = bytes + head * rows.head_stride * size_bytes(dtype);
  return rows;
}

inline SplitRows from_head(const SplitRows& rows, int head, DType dtype) {
  return {from_head(rows.latent, head, dtype), from_head(rows.rope, head, dtype)};
}

// One vector of a caller's tensor, for a kernel that would spend its time on copies. fp32 is read
// and written where it lies, which may be anywhere, and other types go through `spare`.
class StagedRow {
 public:
  StagedRow(DType dtype, const Rows& rows, Token token, int width, float* spare)
      : dtype_(dtype),
        data_(static_cast<std::byte*>(rows.data) +
              (token.batch * rows.batch_stride + token.row * rows.row_stride) * size_bytes(dtype)),
        width_(width),
        spare_(spare) {}

  [[nodiscard]] const float* read() const {
    if (!in_place()) load_spare();
    return place();
  }

  // Where to write the values before `store`.
  [[nodiscard]] float* place() const { return in_place() ? static_cast<float*>(data_) : spare_; }

  void store() const {
    if (!in_place()) store_spare();
  }

 private:
  [[nodiscard]] bool in_place() const { return dtype_ == DType::kFloat32; }
  void load_spare() const;
  void store_spare() const;

  DType dtype_;
  void* data_;
  int width_;
  float* spare_;
};

}  // namespace tercet::cpu
