// Two register tiles serve every product:
//
//   dot tile    4 rows of a by lanes / 4 rows of b. Vectors run along the summed dimension, and a
//               tree of shuffles folds the accumulators into one vector of results.
//   outer tile  4 rows of a by a few vectors of b's columns. Elements of a are broadcast, so a may
//               be transposed for free. An epilogue takes the finished tile.
//
// Both are written once, on the compiler's vector types, and are inlined into one function for the
// build's CPU level and one for AVX-512. All of it has internal linkage, so the linker cannot hand
// AVX-512 code to another caller.
#include "cpu/products.h"

#include <algorithm>
#include <utility>

#define TERCET_INLINE __attribute__((always_inline))
#define TERCET_UNROLL _Pragma("GCC unroll 16")

namespace tercet::cpu {
namespace {

template <int kLaneCount, int kTileVectors>
struct Level {
  static constexpr int kLanes = kLaneCount;
  static constexpr int kVectors = kTileVectors;                             // across an outer tile
  typedef float Lanes __attribute__((vector_size(4 * kLanes), may_alias));  // NOLINT: needs typedef

  TERCET_INLINE static Lanes& at(float* data) { return *reinterpret_cast<Lanes*>(data); }
  TERCET_INLINE static const Lanes& at(const float* data) {
    return *reinterpret_cast<const Lanes*>(data);
  }
};

#ifdef __AVX__
using BuildLevel = Level<8, 3>;
#else
using BuildLevel = Level<4, 2>;
#endif

#if defined(__x86_64__) && !defined(TERCET_NO_AVX512)
template <class Kernel>
__attribute__((target("avx512f"))) void run_avx512(Kernel kernel) {
  kernel(Level<16, 6>{});
}
#endif

template <class Kernel>
void run(Kernel kernel) {
#if defined(__x86_64__) && !defined(TERCET_NO_AVX512)
  if (__builtin_cpu_supports("avx512f")) return run_avx512(kernel);
#endif
  kernel(BuildLevel{});
}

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
TERCET_INLINE inline void dot_tile(const Panel& a, const Panel& b, const Panel& c, int row,
                                   int column) {
  constexpr int kColumns = L::kLanes / kTileRows;
  typename L::Lanes sums[L::kLanes] = {};
  const float *a_rows = a[row], *b_rows = b[column];
  for (int k = 0; k < a.columns; k += L::kLanes) {
    TERCET_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      typename L::Lanes a_part = L::at(a_rows + i * a.stride + k);
#ifdef __AVX__
      if constexpr (kColumns == 2) asm("" : "+x"(a_part));  // or GCC loads it once for each use
#endif
      TERCET_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        sums[i * kColumns + j] += a_part * L::at(b_rows + j * b.stride + k);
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

// The left operand of an outer tile.
struct Strided {
  const float* data;
  int64_t rows;
  int64_t row_stride;
  int64_t column_stride;
};

// Covers b's columns from `column` on with tiles of kVectors, then the rest with narrower ones.
// The slice of b under a tile stays in L1 while the tile moves down a. `c(row)` locates a row of
// the result, which is fetched while the tile computes, and `add(to, sum, column)` is the epilogue.
template <class L, int kVectors = L::kVectors, class Locate, class Add>
TERCET_INLINE inline void outer_tiles(Strided a, Panel b, Locate c, Add add, int column = 0) {
  for (; column + (kVectors - 1) * L::kLanes < b.columns; column += kVectors * L::kLanes) {
    for (int row = 0; row < a.rows; row += kTileRows) {
      TERCET_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        const float* to = c(std::min<int>(row + i, a.rows - 1)) + column;
        TERCET_UNROLL
        for (int j = 0; j < kVectors * L::kLanes; j += kLineFloats) __builtin_prefetch(to + j);
      }
      typename L::Lanes sums[kTileRows][kVectors] = {};
      const float *a_column = a.data + row * a.row_stride, *b_row = b.data + column;
      for (const float* end = b[b.rows] + column; b_row != end;
           a_column += a.column_stride, b_row += b.stride) {
        TERCET_UNROLL
        for (int i = 0; i < kTileRows; ++i) {
          TERCET_UNROLL
          for (int j = 0; j < kVectors; ++j) {
            sums[i][j] += a_column[i * a.row_stride] * L::at(b_row + j * L::kLanes);
          }
        }
      }
      TERCET_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        if (row + i >= a.rows) break;
        float* to = c(row + i) + column;
        TERCET_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          add(L::at(to + j * L::kLanes), sums[i][j], column + j * L::kLanes);
        }
      }
    }
  }
  if constexpr (kVectors > 1) outer_tiles<L, kVectors - 1>(a, b, c, add, column);
}

constexpr auto kAdd = [](auto& to, const auto& sum, int /*column*/) TERCET_INLINE { to += sum; };

}  // namespace

void multiply_transposed(Panel a, Panel b, Panel c) {
  run([=]<class L>(L) TERCET_INLINE {
    for (int row = 0; row < a.rows; row += kTileRows) {
      for (int column = 0; column < b.rows; column += L::kLanes / kTileRows) {
        dot_tile<L>(a, b, c, row, column);
      }
    }
  });
}

void add_product(Panel a, Panel b, Panel c) {
  const auto locate = [c](int row) { return c[row]; };
  run([=]<class L>(L)
          TERCET_INLINE { outer_tiles<L>({a.data, a.rows, a.stride, 1}, b, locate, kAdd); });
}

void scatter_product(Panel a, Panel b, Panel c, const int* rows) {
  const auto locate = [c, rows](int row) { return c[rows[row]]; };
  run([=]<class L>(L)
          TERCET_INLINE { outer_tiles<L>({a.data, a.columns, 1, a.stride}, b, locate, kAdd); });
}

void add_rectified_product(Panel a, Panel b, const float* weights, Panel c) {
  const auto locate = [c](int row) { return c[row]; };
  run([=]<class L>(L) TERCET_INLINE {
    const auto add = [weights](auto& to, const auto& sum, int column) TERCET_INLINE {
      const typename L::Lanes zero = {};
      to += L::at(weights + column) * (sum < zero ? zero : sum);
    };
    outer_tiles<L>({a.data, a.rows, a.stride, 1}, b, locate, add);
  });
}

}  // namespace tercet::cpu
