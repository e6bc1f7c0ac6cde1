// Pieces, for every way to cut a short row into three documents.
#include "core/documents.h"

#include <gtest/gtest.h>

#include <array>
#include <set>
#include <tuple>
#include <vector>

namespace tercet {
namespace {

constexpr int kTokens = 13;

using Found = std::tuple<int, int, int, int, bool, bool>;  // the fields of a Piece, in order

std::vector<Found> by_walking(const Pieces& pieces) {
  std::vector<Found> found;
  for (int document = 0; document < pieces.documents.count; ++document) {
    const Span whole = pieces.documents[document];
    for (int start = whole.start; start == whole.start || start < whole.end;
         start += pieces.length) {
      const int end = std::min(start + pieces.length, whole.end);
      found.emplace_back(document, whole.batch, start, end, start == whole.start, end == whole.end);
    }
  }
  return found;
}

void expect_every_piece_and_cut_once(const Pieces& pieces) {
  std::vector<Found> found;
  std::set<int> cuts;
  for (int number = 0; number < pieces.count(); ++number) {
    const auto [document, span, first, last] = pieces[number];
    if (document < 0) continue;
    found.emplace_back(document, span.batch, span.start, span.end, first, last);
    if (first) continue;
    const int cut = pieces.cut_at(span[0]);
    EXPECT_TRUE(cut >= 0 && cut < pieces.cuts() && cuts.insert(cut).second) << cut;
  }
  EXPECT_EQ(found, by_walking(pieces));
}

void expect_in_bounds(const Pieces& pieces) {
  for (int number = 0; number < pieces.count(); ++number) {
    const Piece piece = pieces[number];
    const Span span = piece.span;
    EXPECT_TRUE(span.start >= 0 && span.start <= span.end && span.end <= kTokens);
    EXPECT_LE(span.length(), pieces.length);
    if (!piece || piece.last) continue;
    const int cut = pieces.cut_at(span[span.length()]);
    EXPECT_TRUE(cut >= 0 && cut < pieces.cuts()) << cut;
  }
}

static_assert(ceil_div(1 << 30, 1 << 30) == 1, "an overflow would not be a constant");

TEST(Pieces, CoverBatchRows) {
  for (int tokens = 0; tokens <= kTokens; ++tokens) {
    for (const int batch : {0, 1, 3})
      expect_every_piece_and_cut_once({{{batch, tokens}, batch}, 4});
  }
}

TEST(Pieces, CoverPackedDocumentsAndStayInBoundsOnBadOffsets) {
  for (int a = -1; a <= kTokens + 1; ++a) {
    for (int b = -1; b <= kTokens + 1; ++b) {
      for (int c = -1; c <= kTokens + 1; ++c) {
        const std::array offsets = {0, a, b, c};
        for (const int length : {1, 4, 16}) {
          const Pieces pieces{{{1, kTokens}, 3, offsets.data()}, length};
          expect_in_bounds(pieces);
          if (0 <= a && a <= b && b <= c && c <= kTokens) expect_every_piece_and_cut_once(pieces);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tercet
