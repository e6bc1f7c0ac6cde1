// How every backend divides the tokens: into runs of one length, whatever the documents are. So the
// work is even, and the number of partial parameter gradients does not grow with the documents.
#pragma once

#include <algorithm>

#include "core/documents.h"

namespace tercet::causal_conv {

// The rows of a document that lie in a run.
struct Segment {
  int document;
  Span whole;
  int start;
  int end;

  [[nodiscard]] TERCET_HOST_DEVICE bool first() const { return start == whole.start; }
  [[nodiscard]] TERCET_HOST_DEVICE bool last() const { return end == whole.end; }
};

// Tokens are counted through the whole batch. An empty document belongs to the run in which it
// starts, so the runs also cover the place after the last token.
struct Runs {
  Documents documents;
  int length = 1;

  [[nodiscard]] TERCET_HOST_DEVICE int count() const {
    return documents.tokens.count() / length + 1;
  }

  template <class Visit>
  TERCET_HOST_DEVICE void for_each_segment(int run, Visit visit) const {
    const int start = run * length, end = start + length;
    for (int document = first_document(start); document < documents.count; ++document) {
      const Span whole = documents[document];
      const int origin = whole.batch * documents.tokens.length;
      if (origin + whole.start >= end) return;
      visit(Segment{document, whole, clamped(start - origin, whole.start, whole.end),
                    clamped(end - origin, whole.start, whole.end)});
    }
  }

  // Visits the run's tokens that belong to no document.
  template <class Visit>
  TERCET_HOST_DEVICE void for_each_outsider(int run, Visit visit) const {
    if (!documents.offsets) return;
    const Span covered = documents.covered(0);
    const int start = run * length, end = std::min(start + length, documents.tokens.length);
    for (int row = start; row < std::min(end, covered.start); ++row) visit(Token{0, row});
    for (int row = std::max(start, covered.end); row < end; ++row) visit(Token{0, row});
  }

 private:
  // The first document that does not lie wholly before a token.
  [[nodiscard]] TERCET_HOST_DEVICE int first_document(int token) const {
    int low = 0;
    for (int high = documents.count; low < high;) {
      const int middle = low + (high - low) / 2;
      const Span whole = documents[middle];
      const int row = token - whole.batch * documents.tokens.length;
      if (whole.start < row && whole.end <= row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace tercet::causal_conv
