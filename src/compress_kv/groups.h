// Which tokens each key pools. Every value is clamped, so that bad ones cannot lead out of bounds.
#pragma once

#include "core/documents.h"

namespace tercet::compress_kv {

// The tokens of one key.
struct Group {
  int start = -1;        // its first token; -1 if the key's row is unused
  bool follows = false;  // another group of its document

  TERCET_HOST_DEVICE explicit operator bool() const { return start >= 0; }
};

// A token's place among its document's whole groups.
enum class Place : uint8_t { kOutside, kInLastGroup, kInEarlierGroup };

struct Groups {
  Documents documents;
  Tokens keys;
  int ratio = 1;
  const int32_t* lengths = nullptr;      // may be null
  const int32_t* key_offsets = nullptr;  // if there are offsets, a backend must fill these in

  [[nodiscard]] TERCET_HOST_DEVICE bool lacks_key_offsets() const {
    return documents.offsets && !key_offsets;
  }

  // The rows that the default key offsets give a document.
  [[nodiscard]] TERCET_HOST_DEVICE int default_rows(int document) const {
    return documents[document].length() / ratio;
  }

  [[nodiscard]] TERCET_HOST_DEVICE Group of_key(Token key) const {
    const Run run = run_at(key_offsets, key);
    const int index = key.row - run.first_key;
    if (index < 0 || index >= run.keys) return {};
    return {run.start + index * ratio, index > 0};
  }

  [[nodiscard]] TERCET_HOST_DEVICE Place place_of(Token token) const {
    const Run run = run_at(documents.offsets, token);
    const int left = run.start + run.keys * ratio - token.row;
    if (token.row < run.start || left <= 0) return Place::kOutside;
    return left <= ratio ? Place::kInLastGroup : Place::kInEarlierGroup;
  }

 private:
  // A document's whole groups.
  struct Run {
    int start = 0;
    int first_key = 0;
    int keys = 0;
  };

  // Those of a batch row, or of the last document that `bounds` starts at or before this row.
  [[nodiscard]] TERCET_HOST_DEVICE Run run_at(const int32_t* bounds, Token at) const {
    if (documents.count == 0) return {};
    int document = at.batch, first_key = 0, end_key = keys.length;
    if (documents.offsets) {
      for (int above = documents.count; above - document > 1;) {
        const int middle = document + (above - document) / 2;
        const bool reached = bounds[middle] <= at.row;
        document = reached ? middle : document;
        above = reached ? above : middle;
      }
      first_key = clamped(key_offsets[document], 0, keys.length);
      end_key = clamped(key_offsets[document + 1], first_key, keys.length);
    }
    const Span span = documents[document];
    const int used = lengths ? clamped(lengths[document], 0, span.length()) : span.length();
    return {span.start, first_key, clamped(used / ratio, 0, end_key - first_key)};
  }
};

}  // namespace tercet::compress_kv
