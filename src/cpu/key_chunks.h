// Walks a query's live keys a chunk at a time, as rows of fp32. Dead slots are
// dropped here, so no later step needs a mask.
#pragma once

#include <array>

#include "core/selection.h"
#include "cpu/convert.h"

namespace tercet::cpu {

inline constexpr int kChunkKeys = 64;

struct KeyChunk {
  RowList k;                          // one row for each live key
  std::array<int, kChunkKeys> keys;   // where each came from
  std::array<int, kChunkKeys> slots;  // and its place in the list

  [[nodiscard]] int size() const { return k.rows; }
};

inline bool has_keys(const KeyList& list) {
  for (int slot = 0; slot < list.slots; ++slot) {
    if (list[slot] >= 0) return true;
  }
  return false;
}

class KeyChunks {
 public:
  KeyChunks(Launch& scratch, DType dtype, Widths widths)
      : dtype_(dtype), widths_(widths), panel_(Panel::take(scratch, kChunkKeys, widths.total())) {}

  template <class Body>
  void for_each(const KeySetParams& set, Token query, Body body) const {
    const KeyList list = set.selection[query];
    const Operand keys{dtype_, set.rows, widths_};
    std::array<const float*, kChunkKeys> rows;
    KeyChunk chunk;
    for (int slot = 0; slot < list.slots;) {
      int size = 0;
      for (; slot < list.slots && size < kChunkKeys; ++slot) {
        chunk.keys[size] = list[slot];
        chunk.slots[size] = slot;
        size += chunk.keys[size] >= 0;
      }
      if (size == 0) break;
      keys.gather(query.batch, std::span(chunk.keys).first(size), panel_, rows.data());
      chunk.k = {rows.data(), size, widths_.total()};
      body(chunk);
    }
  }

 private:
  DType dtype_;
  Widths widths_;
  Panel panel_;
};

}  // namespace tercet::cpu
