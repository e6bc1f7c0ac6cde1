// One thread takes a block of neighbouring queries, transposed so that each has a vector lane, and
// sweeps the keys that they see in chunks. Each head is one product, whose epilogue applies the
// ReLU and the weight and adds to the chunk's scores.
//
// Each query keeps a shortlist, in index order, of the keys that beat its k-th best so far. When
// the list fills, a bisection on the scores' ranks finds the new k-th best and the rest are
// dropped.
#include <bit>
#include <limits>
#include <numeric>

#include "cpu/key_chunks.h"
#include "cpu/products.h"
#include "cpu/tasks.h"
#include "index_topk/params.h"

namespace tercet::index_topk {
namespace {

using namespace cpu;

constexpr int kBlockQueries = 64;

// The inverse of rank_of().
float score_of(uint32_t rank) {
  constexpr uint32_t kSign = 0x80000000U;
  return std::bit_cast<float>(rank >= kSign ? rank - kSign : kSign | (kSign - rank));
}

struct Shortlist {
  uint32_t* ranks;
  int* keys;
  int64_t size = 0;
  uint32_t bar = 0;  // what a later key must beat; every rank is above 0

  void offer(int key, uint32_t rank) {
    ranks[size] = rank;
    keys[size] = key;
    size += rank > bar;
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
    int ties = above == topk ? topk : topk - above, kept = 0;
    for (int i = 0; i < size; ++i) {
      const uint32_t rank = ranks[i];
      ranks[kept] = rank;
      keys[kept] = keys[i];
      ties -= rank == bar;
      kept += static_cast<int>(rank > bar) | (static_cast<int>(rank == bar) & (ties >= 0));
    }
    size = kept;
  }
};

class Worker {
 public:
  Worker(const Params& p, Launch& scratch)
      : p_(p),
        capacity_(std::min<int64_t>(int64_t{4} * p.topk, p.selection.keys) + kChunkKeys),
        q_(Panel::take(scratch, int64_t{p.heads} * p.width, kBlockQueries)),
        weights_(Panel::take(scratch, p.heads, kBlockQueries)),
        k_(Panel::take(scratch, kChunkKeys, p.width)),
        scores_(Panel::take(scratch, kChunkKeys, kBlockQueries)),
        ranks_(scratch.take<uint32_t>(kBlockQueries * capacity_)),
        keys_(scratch.take<int>(kBlockQueries * capacity_)),
        order_(scratch.take<int>(capacity_)) {}

  void run(Token first) {
    queries_ = std::min(kBlockQueries, p_.queries.length - first.row);
    for (int i = 0; i < queries_; ++i) load(i, {first.batch, first.row + i});
    transpose(first);
    for (int key = next_visible(0); key < p_.selection.keys; key = next_visible(key + kChunkKeys)) {
      score(first.batch, key);
      for (int i = 0; i < queries_; ++i) select(i, key);
    }
    for (int i = 0; i < queries_; ++i) store(i, {first.batch, first.row + i});
  }

 private:
  [[nodiscard]] Panel transposed(int head) const {
    return q_.slice(int64_t{head} * p_.width, p_.width).left(queries_);
  }

  void load(int i, Token query) {
    visible_[i] = p_.selection[query];
    lists_[i] = {ranks_ + i * capacity_, keys_ + i * capacity_};
    for (int g = 0; g < p_.heads; ++g) weights_[g][i] = p_.weights.at<const float>(query)[g];
  }

  // A head at a time, so that the transposition stays in L1. Borrows k.
  void transpose(Token first) const {
    static_assert(kBlockQueries <= kChunkKeys);
    const Panel head = k_.top(queries_);
    for (int g = 0; g < p_.heads; ++g) {
      Operand{p_.dtype, {p_.q}, {p_.width}}.load_run(first, g, head);
      const Panel q = transposed(g);
      for (int d = 0; d < p_.width; ++d) {
        for (int i = 0; i < head.rows; ++i) q[d][i] = head[i][d];
      }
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

  void score(int batch, int first_key) {
    const Panel k = k_.top(std::min(kChunkKeys, p_.selection.keys - first_key));
    Operand{p_.dtype, {p_.k}, {p_.width}}.load_run({batch, first_key}, 0, k);
    scores_.clear();
    for (int g = 0; g < p_.heads; ++g) {
      add_rectified_product(k, transposed(g), weights_[g], scores_);
    }
    for (int key = 0; key < kChunkKeys; ++key) {
      std::transform(scores_[key], scores_[key] + kBlockQueries, chunk_ranks_[key].data(), rank_of);
    }
  }

  void select(int i, int first_key) {
    Shortlist list = lists_[i];
    if (list.size + kChunkKeys > capacity_) list.keep_best(p_.topk);
    const int end = std::min(visible_[i].end, first_key + kChunkKeys);
    for (int key = std::max(visible_[i].start, first_key); key < end; ++key) {
      list.offer(key, chunk_ranks_[key - first_key][i]);
    }
    lists_[i] = list;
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
  Panel q_, weights_, k_, scores_;
  uint32_t* ranks_;
  int *keys_, *order_;
  int queries_ = 0;
  std::array<std::array<uint32_t, kBlockQueries>, kChunkKeys> chunk_ranks_{};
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
