// The keys that may yet be among a query's best, in index order, each with the rank of its score.
// When the list fills, a bisection on the ranks finds the k-th best and the rest are dropped.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "index_topk/params.h"

namespace tercet::index_topk {

// The inverse of rank_of().
inline float score_of(uint32_t rank) {
  constexpr uint32_t kSign = 0x80000000U;
  return std::bit_cast<float>(rank >= kSign ? rank - kSign : kSign | (kSign - rank));
}

#ifdef __AVX2__
// For each mask of eight lanes, the lanes that it sets, a byte each.
inline constexpr auto kSetLanes = [] {
  std::array<uint64_t, 256> table{};
  for (unsigned mask = 1; mask < table.size(); ++mask) {
    table[mask] = table[mask & (mask - 1)] << 8 | std::countr_zero(mask);
  }
  return table;
}();
#endif

struct Shortlist {
  uint32_t* ranks;
  int* keys;
  int64_t size = 0;
  uint32_t bar = 0;  // what a later key must beat; every rank is above 0

  // Appends the entries that beat `floor`. They may lie in this list, from its end on.
  void append(const uint32_t* new_ranks, const int* new_keys, int64_t count, uint32_t floor) {
    int64_t i = 0, end = size;
#ifdef __AVX2__
    using Eight = uint32_t __attribute__((vector_size(32), aligned(4), may_alias));
    for (; i + 8 <= count; i += 8) {
      const auto beats = *reinterpret_cast<const Eight*>(new_ranks + i) > floor;
      const unsigned mask = _mm256_movemask_ps(std::bit_cast<__m256>(beats));
      const __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadu_si64(&kSetLanes[mask]));
      const auto pack = [lanes](const void* from, void* to) {
        const __m256i all = _mm256_loadu_si256(static_cast<const __m256i_u*>(from));
        _mm256_storeu_si256(static_cast<__m256i_u*>(to), _mm256_permutevar8x32_epi32(all, lanes));
      };
      pack(new_ranks + i, ranks + end);
      pack(new_keys + i, keys + end);
      end += std::popcount(mask);
    }
#endif
    for (; i < count; ++i) {
      const uint32_t rank = ranks[end] = new_ranks[i];
      keys[end] = new_keys[i];
      end += rank > floor;
    }
    size = end;
  }

  [[nodiscard]] int count_from(uint32_t rank) const {
    int count = 0;
#pragma GCC unroll 4
    for (int64_t i = 0; i < size; ++i) count += ranks[i] >= rank;
    return count;
  }

  // A rank that at least `topk` entries reach and at most `topk` beat. The list must be longer.
  [[nodiscard]] uint32_t cut(int topk) const {
    uint32_t rank = 0;
    for (uint32_t step = 1U << 31; step > 0; step /= 2) {
      const int count = count_from(rank + step);
      if (count >= topk) rank += step;
      if (count == topk) break;
    }
    return rank;
  }

  void keep_from(uint32_t rank) { append(ranks, keys, std::exchange(size, 0), rank - 1); }

  // Of the entries that tie, the first stay.
  void keep_best(int topk) {
    if (size <= topk) return;
    bar = cut(topk);
    for (int64_t i = size - 1, excess = count_from(bar) - topk; excess > 0; --i) {
      if (ranks[i] != bar) continue;
      ranks[i] = 0;
      --excess;
    }
    keep_from(bar);
  }

  // For finite estimates: keeps every entry that `margin` could lift among the best.
  void keep_near_best(int topk, float margin) {
    if (size <= topk) return;
    bar = cut(topk);
    keep_from(bar_moved_by(-margin));
  }

  [[nodiscard]] uint32_t bar_moved_by(float score) const {
    return bar == 0 ? 0 : rank_of(score_of(bar) + score);
  }
};

}  // namespace tercet::index_topk
