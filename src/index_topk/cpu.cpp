// One thread takes a block of neighbouring queries and sweeps the keys that they see in chunks,
// transposed so that each key has a vector lane. Each query is one product with its heads as rows,
// whose epilogue applies the ReLU and the weights and sums the rows.
//
// Each query keeps a shortlist, in index order, of the keys that beat its k-th best so far. When
// the list fills, a bisection on the scores' ranks finds the new k-th best and the rest are
// dropped.
#include <array>
#include <bit>
#include <limits>
#include <numeric>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/convert.h"
#include "cpu/products.h"
#include "cpu/tasks.h"
#include "index_topk/params.h"

namespace tercet::index_topk {
namespace {

using namespace cpu;

constexpr int kBlockQueries = 64;

// A chunk stays in L2. The block's queries may not, so each must meet many keys once it is fetched.
constexpr int kSweepKeys = 384;

// The inverse of rank_of().
float score_of(uint32_t rank) {
  constexpr uint32_t kSign = 0x80000000U;
  return std::bit_cast<float>(rank >= kSign ? rank - kSign : kSign | (kSign - rank));
}

#ifdef __AVX2__
// For each mask of eight lanes, the lanes that it sets, a byte each.
constexpr auto kSetLanes = [] {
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
    for (int i = 0; i < size; ++i) count += ranks[i] >= rank;
    return count;
  }

  void keep_best(int topk) {
    if (size <= topk) return;
    // At least topk entries reach `bar`, and only `above` of them reach `bar + 2 * step`.
    int above = 0;
    bar = 0;
    for (uint32_t step = 1U << 31; step > 0; step /= 2) {
      const int count = count_from(bar + step);
      if (count >= topk) bar += step;
      if (count <= topk) above = count;
      if (count == topk) break;
    }
    // Either exactly topk reach the bar, or the first few of those on it make up the number.
    if (above < topk) {
      for (int i = 0, ties = topk - above; i < size; ++i) {
        if (ranks[i] == bar && --ties < 0) ranks[i] = 0;
      }
    }
    append(ranks, keys, std::exchange(size, 0), bar - 1);
  }
};

class Worker {
 public:
  Worker(const Params& p, Launch& scratch)
      : p_(p),
        capacity_(std::min<int64_t>(int64_t{4} * p.topk, p.selection.keys) + kSweepKeys),
        q_(Panel::take(scratch, int64_t{kBlockQueries} * p.heads + kTileRows, p.width)),
        staged_(Panel::take(scratch, kLineFloats, p.width)),
        k_(Panel::take(scratch, p.width, kSweepKeys)),
        scores_(take_vector(scratch, kSweepKeys)),
        scales_(take_vector(scratch, kSweepKeys)),
        ranks_(scratch.take<uint32_t>(kBlockQueries * capacity_)),
        keys_(scratch.take<int>(kBlockQueries * capacity_)),
        order_(scratch.take<int>(capacity_)) {}

  void run(Token first) {
    queries_ = std::min(kBlockQueries, p_.queries.length - first.row);
    for (int i = 0; i < queries_; ++i) load(i, {first.batch, first.row + i});
    int end = 0;
    for (const KeyList& range : std::span(visible_).first(queries_)) end = std::max(end, range.end);
    for (int key = next_visible(0); key < end; key = next_visible(key + kSweepKeys)) {
      load_keys({first.batch, key}, std::min(kSweepKeys, end - key));
      for (int i = 0; i < queries_; ++i) sweep(i, {first.batch, first.row + i}, key);
    }
    for (int i = 0; i < queries_; ++i) store(i, {first.batch, first.row + i});
  }

 private:
  [[nodiscard]] Panel q(int i) const { return q_.slice(int64_t{i} * p_.heads, p_.heads); }

  void load(int i, Token query) {
    visible_[i] = p_.selection[query];
    lists_[i] = {ranks_ + i * capacity_, keys_ + i * capacity_};
    widen(p_.q, query, q(i));
  }

  // A token's heads, one to each row of the panel.
  void widen(const Rows& rows, Token token, Panel to) const {
    if (p_.dtype != DType::kFloat8E4M3)
      return Operand{p_.dtype, {rows}, {p_.width}}.load(token, to);
    for (int head = 0; head < to.rows; ++head) {
      const Fp8* from = rows.at<const Fp8>(token, head);
      std::transform(from, from + p_.width, to[head], [](Fp8 x) { return static_cast<float>(x); });
    }
  }

  // Consecutive keys. One without a block is hidden, so its row may keep what it held.
  void load_run(Token first, Panel to, float* scales) const {
    if (!p_.k_scales && !p_.pages.table) {
      return Operand{p_.dtype, {p_.k}, {p_.width}}.load_run(first, to);
    }
    for (int i = 0; i < to.rows; ++i) {
      const Token place = p_.pages.place_of({first.batch, first.row + i});
      if (place.batch < 0) continue;
      widen(p_.k, place, to.slice(i, 1));
      if (p_.k_scales) scales[i] = *p_.k_scales.at<const float>(place);
    }
  }

  // A few keys at a time, so that the copy that is transposed stays in L1.
  void load_keys(Token first, int count) {
    for (int column = 0; column < count; column += kLineFloats) {
      const Panel keys = staged_.top(std::min(kLineFloats, count - column));
      load_run({first.batch, first.row + column}, keys, &scales_[column]);
      transpose(keys, k_.from_column(column));
    }
  }

  // The first key from `key` on that some query sees.
  [[nodiscard]] int next_visible(int key) const {
    int next = p_.selection.keys;
    for (const KeyList& range : std::span(visible_).first(queries_)) {
      if (const int first = std::max(key, range.start); first < range.end) {
        next = std::min(next, first);
      }
    }
    return next;
  }

  // Scores the keys of the chunk that the query sees, and offers them to its shortlist.
  void sweep(int i, Token query, int first_key) {
    const int start = std::max(visible_[i].start - first_key, 0);
    const int end = std::min(visible_[i].end - first_key, kSweepKeys);
    if (start >= end) return;
    const int column = start / kLineFloats * kLineFloats;
    const Panel k = k_.left(end).from_column(column);
    scores_ = 0;
    add_rectified_rows(q(i), k, p_.weights.at<const float>(query), &scores_[column]);
    if (p_.k_scales) scores_ *= scales_;

    std::array<uint32_t, kSweepKeys> ranks;
    std::array<int, kSweepKeys> keys;
    for (int j = start; j < end; ++j) {
      ranks[j] = rank_of(scores_[j]);
      keys[j] = first_key + j;
    }
    Shortlist& list = lists_[i];
    if (list.size + end - start > capacity_) list.keep_best(p_.topk);
    list.append(&ranks[start], &keys[start], end - start, list.bar);
  }

  void store(int i, Token query) {
    Shortlist& list = lists_[i];
    list.keep_best(p_.topk);
    std::iota(order_, order_ + list.size, 0);
    if (p_.by_score) {
      std::sort(order_, order_ + list.size, [&](int a, int b) {
        return list.ranks[a] != list.ranks[b] ? list.ranks[a] > list.ranks[b] : a < b;
      });
    }
    int* indices = p_.indices.at<int>(query);
    for (int slot = 0; slot < list.size; ++slot) indices[slot] = list.keys[order_[slot]];
    std::fill(indices + list.size, indices + p_.topk, -1);
    if (!p_.scores) return;
    float* scores = p_.scores.at<float>(query);
    for (int slot = 0; slot < list.size; ++slot) scores[slot] = score_of(list.ranks[order_[slot]]);
    std::fill(scores + list.size, scores + p_.topk, -std::numeric_limits<float>::infinity());
  }

  const Params& p_;
  int64_t capacity_;  // of a shortlist
  Panel q_, staged_, k_;
  Vector scores_, scales_;
  uint32_t* ranks_;
  int *keys_, *order_;
  int queries_ = 0;
  std::array<KeyList, kBlockQueries> visible_{};
  std::array<Shortlist, kBlockQueries> lists_{};
};

}  // namespace

void run_cpu(const Params& p, Launch& launch) {
  if (p.topk == 0) return;
  const auto blocks_per_row = static_cast<int>(ceil_div<int64_t>(p.queries.length, kBlockQueries));
  const Tokens blocks{p.queries.batch, blocks_per_row};
  for_each_task<Worker>(p, launch, blocks.count(), [&](Worker& worker, int64_t task) {
    // Last first: under a causal mask, the longest tasks then start earliest.
    const Token block = blocks[blocks.count() - 1 - static_cast<int>(task)];
    worker.run({block.batch, block.row * kBlockQueries});
  });
}

}  // namespace tercet::index_topk
