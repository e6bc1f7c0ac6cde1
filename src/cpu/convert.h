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

}  // namespace tercet::cpu
