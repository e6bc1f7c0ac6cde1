// The sequences of a call, for operators whose tokens depend on the ones before them.
#pragma once

#include "core/rows.h"

namespace tercet {

// Consecutive tokens of one batch row.
struct Span {
  int batch = 0;
  int start = 0;
  int end = 0;

  [[nodiscard]] TERCET_HOST_DEVICE int length() const { return end - start; }
  TERCET_HOST_DEVICE Token operator[](int position) const { return {batch, start + position}; }
};

// Each batch row is a document, unless offsets cut a single row into documents. Tokens before the
// first offset and from the last one on belong to none.
struct Documents {
  Tokens tokens;
  int count = 0;
  const int32_t* offsets = nullptr;  // count + 1 of them, on the tensors' device

  // Offsets are clamped, so that bad ones cannot lead out of bounds.
  [[nodiscard]] TERCET_HOST_DEVICE int offset(int index) const {
    return clamped(offsets[index], 0, tokens.length);
  }

  TERCET_HOST_DEVICE Span operator[](int index) const {
    if (!offsets) return {index, 0, tokens.length};
    const int start = offset(index), end = offset(index + 1);
    return {0, start, end < start ? start : end};
  }

  // The part of a batch row that documents cover.
  [[nodiscard]] TERCET_HOST_DEVICE Span covered(int batch) const {
    return offsets ? Span{0, offset(0), offset(count)} : Span{batch, 0, tokens.length};
  }
};

// Up to `length` consecutive tokens of a document.
struct Piece {
  int document = -1;  // -1 if its number is unused
  Span span;
  bool first = false;  // of its document
  bool last = false;

  TERCET_HOST_DEVICE explicit operator bool() const { return document >= 0; }
};

// Documents cut into pieces of one length, counted from each one's start. An empty document is one
// empty piece. Pieces are numbered without reading the offsets, which leaves some numbers unused.
struct Pieces {
  Documents documents;
  int length = 1;

  [[nodiscard]] TERCET_HOST_DEVICE int count() const {
    return documents.offsets ? documents.tokens.length / length + documents.count
                             : documents.count * per_row();
  }

  TERCET_HOST_DEVICE Piece operator[](int number) const {
    if (documents.count == 0) return {};
    int document = 0, index = 0;
    if (documents.offsets) {
      for (int above = documents.count; above - document > 1;) {
        const int middle = document + (above - document) / 2;
        const bool reached = first_number(middle) <= number;
        document = reached ? middle : document;
        above = reached ? above : middle;
      }
      index = number - first_number(document);
    } else {
      document = number / per_row();
      index = number % per_row();
    }
    const Span whole = documents[document];
    const int left = whole.length() - index * length;
    if (index < 0 || (index > 0 && left <= 0)) return {};
    const int start = whole.start + index * length;
    const bool last = left <= length;
    return {document, {whole.batch, start, last ? whole.end : start + length}, index == 0, last};
  }

  // The places where two pieces of a document meet have numbers of their own, below cuts().
  [[nodiscard]] TERCET_HOST_DEVICE int cuts() const {
    return documents.tokens.batch * (per_row() - 1);
  }
  [[nodiscard]] TERCET_HOST_DEVICE int cut_at(Token next) const {
    return next.batch * (per_row() - 1) + next.row / length - 1;
  }

 private:
  [[nodiscard]] TERCET_HOST_DEVICE int per_row() const {
    return documents.tokens.length == 0 ? 1 : (documents.tokens.length - 1) / length + 1;
  }
  [[nodiscard]] TERCET_HOST_DEVICE int first_number(int document) const {
    return documents.offset(document) / length + document;
  }
};

}  // namespace tercet
