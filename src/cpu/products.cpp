// Two register tiles serve every product:
//
//   dot tile    4 rows of a by lanes / 4 rows of b. Vectors run along the summed dimension, and a
//               tree of shuffles folds the accumulators into one vector of results.
//   outer tile  4 or 6 rows of a by a few vectors of b's columns. Elements of a are broadcast, so a
//               may be transposed for free. An epilogue takes the finished tile.
#include "cpu/products.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "cpu/exp.h"

namespace tercet::cpu {
namespace {

// Leaves the total of sums[i] in lane i of sums[0].
template <class L, int kHalf = L::kLanes / 2, int... kLane>
TERCET_INLINE inline void fold(typename L::Lanes* sums,
                               std::integer_sequence<int, kLane...> lanes) {
  TERCET_UNROLL
  for (int i = 0; i < kHalf; ++i) {
    const typename L::Lanes low = sums[i], high = sums[i + kHalf];
    sums[i] =
        __builtin_shufflevector(low, high, (kLane & kHalf ? L::kLanes : 0) + kLane...) +
        __builtin_shufflevector(low, high, (kLane & kHalf ? L::kLanes : 0) + (kLane ^ kHalf)...);
  }
  if constexpr (kHalf > 1) fold<L, kHalf / 2>(sums, lanes);
}

template <class L>
TERCET_INLINE inline void dot_tile(const Panel& a, const RowList& b, const Panel& c, int row,
                                   int column) {
  constexpr int kColumns = L::kLanes / kTileRows;
  typename L::Lanes sums[L::kLanes] = {};
  const float *a_rows = a[row], *b_rows[kColumns];
  TERCET_UNROLL
  for (int j = 0; j < kColumns; ++j) b_rows[j] = b[std::min(column + j, b.rows - 1)];
  // The tiles down a column share the fetching of the next column's rows of b.
  const float* upcoming = b[std::min(column + kColumns + row / kTileRows % kColumns, b.rows - 1)];
  for (int k = 0; k < a.columns; k += L::kLanes) {
    prefetch_to_l2(upcoming + k);
    TERCET_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      typename L::Lanes a_part = L::at(a_rows + i * a.stride + k);
#ifdef __AVX__
      if constexpr (kColumns == 2) asm("" : "+x"(a_part));  // or GCC loads it once for each use
#endif
      TERCET_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        sums[i * kColumns + j] += a_part * L::at(b_rows[j] + k);
      }
    }
  }
  fold<L>(sums, std::make_integer_sequence<int, L::kLanes>{});
  typedef float Part __attribute__((vector_size(4 * kColumns), may_alias));  // NOLINT: as Lanes
  const typename L::Lanes totals = sums[0];
  TERCET_UNROLL
  for (int i = 0; i < kTileRows; ++i) {
    *reinterpret_cast<Part*>(c[row + i] + column) = reinterpret_cast<const Part*>(&totals)[i];
  }
}

// For a b that comes from L2, which a taller tile reads less often.
constexpr int kTallRows = 6;

// A panel read as its transpose.
struct Transposed {
  const float* data;
  int rows;
  int64_t stride;

  const float* operator[](int row) const { return data + row; }
};

// Adds steps `first` to `last` of the summed dimension to an outer tile.
template <class L, int kRows, int kVectors, class Left, class Right>
TERCET_INLINE inline void accumulate(typename L::Lanes (&sums)[kRows][kVectors],
                                     const float* const* a_rows, const Left& a, const Right& b,
                                     int column, int64_t first, int64_t last) {
  int64_t a_step = 1;
  if constexpr (std::is_same_v<Left, Transposed>) a_step = a.stride;
#pragma GCC unroll 1
  for (int64_t k = first; k < last; ++k) {
    const float* b_row = b[k] + column;
    asm("" : "+r"(b_row));  // or GCC spends a register on the offset of each vector
    TERCET_UNROLL
    for (int i = 0; i < kRows; ++i) {
      TERCET_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] += a_rows[i][k * a_step] * L::at(b_row + j * L::kLanes);
      }
    }
  }
}

// `c(row)` locates a row of the result, which is fetched while the tile computes, and
// `finish(to, sum, row)` is the epilogue.
template <class L, int kRows, int kVectors, class Left, class Right, class Locate, class Finish>
TERCET_INLINE inline void outer_tile(const Left& a, const Right& b, const Locate& c,
                                     const Finish& finish, int row, int column) {
  const auto real = [&](int i) TERCET_INLINE { return std::min<int>(row + i, a.rows - 1); };
  constexpr bool kListed = std::is_same_v<Left, RowList>;  // and so not padded
  static_assert(kRows == kTileRows || !std::is_same_v<Left, Panel>, "past the padding");
  const float* a_rows[kRows];
  TERCET_UNROLL
  for (int i = 0; i < kRows; ++i) {
    a_rows[i] = a[kListed ? real(i) : row + i];
    const float* to = c(real(i)) + column;
    TERCET_UNROLL
    for (int j = 0; j < kVectors * L::kLanes; j += kLineFloats) __builtin_prefetch(to + j);
  }
  typename L::Lanes sums[kRows][kVectors] = {};
  if constexpr (kListed) {
    // Listed rows are far apart and cold, so the next tile's are fetched line by line.
    for (int64_t k = 0; k < b.rows; k += kLineFloats) {
      TERCET_UNROLL
      for (int i = 0; i < kRows; ++i) prefetch_to_l2(a[real(kRows + i)] + k);
      accumulate<L>(sums, a_rows, a, b, column, k, std::min<int64_t>(k + kLineFloats, b.rows));
    }
  } else {
    accumulate<L>(sums, a_rows, a, b, column, 0, b.rows);
  }
  TERCET_UNROLL
  for (int i = 0; i < kRows; ++i) {
    if (row + i >= a.rows) break;
    float* to = c(row + i) + column;
    TERCET_UNROLL
    for (int j = 0; j < kVectors; ++j) finish(L::at(to + j * L::kLanes), sums[i][j], row + i);
  }
}

// Covers b's columns from `column` on with tiles of kVectors, then the rest with narrower ones.
// The slice of b under a tile stays in cache while the tile moves down a.
template <class L, int kRows = kTileRows, int kVectors = L::kSums / kRows, class Left, class Right,
          class Locate, class Finish>
TERCET_INLINE inline void outer_tiles(Left a, Right b, Locate c, Finish finish, int column = 0) {
  for (; column + (kVectors - 1) * L::kLanes < b.columns; column += kVectors * L::kLanes) {
    int row = 0;
    if constexpr (kRows > kTileRows) {
      for (; a.rows - row > kTileRows; row += kRows)
        outer_tile<L, kRows, kVectors>(a, b, c, finish, row, column);
    }
    for (; row < a.rows; row += kTileRows) {
      outer_tile<L, kTileRows, kVectors>(a, b, c, finish, row, column);
    }
  }
  if constexpr (kVectors > 1) outer_tiles<L, kRows, kVectors - 1>(a, b, c, finish, column);
}

// Covers kRows rows of a with tiles from `column` on. Those rows stay in cache while b streams by.
template <class L, int kRows, int kVectors = L::kSums / kRows, class Left, class Right,
          class Locate, class Finish>
TERCET_INLINE inline void row_of_tiles(Left a, Right b, Locate c, Finish finish, int row,
                                       int column = 0) {
  for (; column + (kVectors - 1) * L::kLanes < b.columns; column += kVectors * L::kLanes) {
    outer_tile<L, kRows, kVectors>(a, b, c, finish, row, column);
  }
  if constexpr (kVectors > 1) row_of_tiles<L, kRows, kVectors - 1>(a, b, c, finish, row, column);
}

constexpr auto kSet = [](auto& to, const auto& sum, int /*row*/) TERCET_INLINE { to = sum; };
constexpr auto kAdd = [](auto& to, const auto& sum, int /*row*/) TERCET_INLINE { to += sum; };

// Transposes a square of vectors: swaps its off-diagonal quarters, then theirs, and so on.
template <class L, int kHalf = L::kLanes / 2, int... kLane>
TERCET_INLINE inline void flip(typename L::Lanes* rows,
                               std::integer_sequence<int, kLane...> lanes) {
  TERCET_UNROLL
  for (int i = 0; i < L::kLanes; ++i) {
    if (i & kHalf) continue;
    const typename L::Lanes low = rows[i], high = rows[i + kHalf];
    rows[i] =
        __builtin_shufflevector(low, high, kLane + (kLane & kHalf ? L::kLanes - kHalf : 0)...);
    rows[i + kHalf] =
        __builtin_shufflevector(low, high, kLane + (kLane & kHalf ? L::kLanes : kHalf)...);
  }
  if constexpr (kHalf > 1) flip<L, kHalf / 2>(rows, lanes);
}

}  // namespace

int vector_lanes() {
  int lanes = 0;
  run([&]<class L>(L) TERCET_INLINE { lanes = L::kLanes; });
  return lanes;
}

void multiply_transposed(Panel a, RowList b, Panel c) {
  run([=]<class L>(L) TERCET_INLINE {
    constexpr int kColumns = L::kLanes / kTileRows;
    for (int column = 0; column < b.rows; column += kColumns) {
      for (int row = 0; row < a.rows; row += kTileRows) dot_tile<L>(a, b, c, row, column);
    }
  });
}

void multiply(RowList a, Panel b, Panel c) {
  const auto locate = [c](int row) { return c[row]; };
  run([=]<class L>(L) TERCET_INLINE { outer_tiles<L, kTallRows>(a, b, locate, kSet); });
}

// Listed rows crowd into a few sets of L1, so a slice of b that many tiles read is copied first.
void add_product(Panel a, RowList b, Panel c) {
  constexpr int kManyRows = 64, kMaxDepth = 96;
  run([=]<class L>(L) TERCET_INLINE {
    constexpr int kVectors = L::kSums / kTileRows, kWidth = kVectors * L::kLanes;
    int column = 0;
    if (a.rows >= kManyRows && b.rows <= kMaxDepth) {
      typename L::Lanes copy[kMaxDepth][kVectors];
      const Panel slice{reinterpret_cast<float*>(copy), b.rows, kWidth, kWidth};
      for (; column + kWidth <= b.columns; column += kWidth) {
        for (int k = 0; k < b.rows; ++k) {
          TERCET_UNROLL
          for (int j = 0; j < kVectors; ++j) copy[k][j] = L::at(b[k] + column + j * L::kLanes);
        }
        const auto locate = [c, column](int row) { return c[row] + column; };
        for (int row = 0; row < a.rows; row += kTileRows) {
          outer_tile<L, kTileRows, kVectors>(a, slice, locate, kAdd, row, 0);
        }
      }
    }
    outer_tiles<L>(a, b, [c](int row) { return c[row]; }, kAdd, column);
  });
}

// The rows of c are cold, so each is visited once, from end to end.
void scatter_product(Panel a, Panel b, Panel c, const int* rows) {
  const Transposed left{a.data, a.columns, a.stride};
  const auto locate = [c, rows](int row) { return c[rows[row]]; };
  run([=]<class L>(L) TERCET_INLINE {
    int row = 0;
    for (; left.rows - row > kTileRows; row += kTallRows) {
      row_of_tiles<L, kTallRows>(left, b, locate, kAdd, row);
    }
    if (row < left.rows) row_of_tiles<L, kTileRows>(left, b, locate, kAdd, row);
  });
}

void add_rectified_rows(Panel a, Panel b, const float* weights, float* c) {
  const auto locate = [c](int /*row*/) { return c; };
  run([=]<class L>(L) TERCET_INLINE {
    const auto add = [weights](auto& to, const auto& sum, int row) TERCET_INLINE {
      const typename L::Lanes zero = {};
      to += weights[row] * (sum < zero ? zero : sum);
    };
    outer_tiles<L>(a, b, locate, add);
  });
}

void exponentiate(Panel s, float scale, const float* shifts) {
  run([=]<class L>(L) TERCET_INLINE {
    for (int row = 0; row < s.rows; ++row) {
      for (int column = 0; column < s.columns; column += L::kLanes) {
        typename L::Lanes x = scale * L::at(s[row] + column) - shifts[row];
        exp_in_place<L>(x);
        L::at(s[row] + column) = x;
      }
    }
  });
}

void transpose(Panel from, Panel to) {
  run([=]<class L>(L) TERCET_INLINE {
    for (int row = 0; row < from.rows; row += L::kLanes) {
      for (int column = 0; column < from.columns; column += L::kLanes) {
        typename L::Lanes square[L::kLanes];
        TERCET_UNROLL
        for (int i = 0; i < L::kLanes; ++i) {
          square[i] = L::at(from[std::min<int>(row + i, from.rows - 1)] + column);
        }
        flip<L>(square, std::make_integer_sequence<int, L::kLanes>{});
        TERCET_UNROLL
        for (int i = 0; i < L::kLanes; ++i) {
          if (column + i < from.columns) L::at(to[column + i] + row) = square[i];
        }
      }
    }
  });
}

}  // namespace tercet::cpu
