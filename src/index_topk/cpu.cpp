// One thread takes a block of neighbouring queries and sweeps the keys that they see in chunks,
// transposed so that each key has a vector lane. Each query is one product with its heads as rows,
// whose epilogue applies the ReLU and the weights and sums the rows. It keeps a shortlist of the
// keys that beat its k-th best so far.
//
// Where it pays, the sweep only estimates the scores, and just the keys that the estimates leave in
// doubt are scored. A query with too many of those is swept again, in fp32. A score does not depend
// on its lane, so the results are the same either way.
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "cpu/convert.h"
#include "cpu/products.h"
#include "cpu/tasks.h"
#include "index_topk/cpu_screen.h"
#include "index_topk/cpu_shortlist.h"
#include "index_topk/params.h"

namespace tercet::index_topk {
namespace {

using namespace cpu;

// Each query's keys in one sweep. Those that take no part have none.
using Ranges = std::array<KeyList, kBlockQueries>;

// The first key from `key` on that lies in some range, or -1.
int next_key(const Ranges& ranges, int64_t key) {
  int next = -1;
  for (const KeyList& range : ranges) {
    const int64_t own = std::max<int64_t>(key, range.start);
    if (own < range.end && (next < 0 || own < next)) next = static_cast<int>(own);
  }
  return next;
}

struct Job : Params {
  int block_queries;
};

class Worker {
 public:
  Worker(const Job& p, Launch& scratch)
      : p_(p),
        capacity_(std::min<int64_t>(int64_t{4} * p.topk + kSweepKeys, p.selection.keys) +
                  kSweepKeys),
        q_(Panel::take(scratch, int64_t{p.block_queries} * p.heads + kTileRows, p.width)),
        staged_(Panel::take(scratch, kLineFloats, p.width)),
        k_(Panel::take(scratch, p.width, kSweepKeys)),
        scores_(take_vector(scratch, kSweepKeys)),
        scales_(take_vector(scratch, kSweepKeys)),
        ranks_(scratch.take<uint32_t>(p.block_queries * capacity_)),
        keys_(scratch.take<int>(p.block_queries * capacity_)),
        order_(scratch.take<int>(capacity_)) {
    if (Screen::suits(p)) screen_.emplace(p, scratch);
  }

  void run(Token first) {
    first_ = first;
    queries_ = std::min(p_.block_queries, p_.queries.length - first.row);
    to_screen_ = to_score_ = {};
    if (screen_) screen_->restart();
    for (int i = 0; i < queries_; ++i) load(i);
    if (screen_) screen_all();
    score_all();
    for (int i = 0; i < queries_; ++i) store(i);
  }

 private:
  [[nodiscard]] Token token(int i) const { return {first_.batch, first_.row + i}; }
  [[nodiscard]] Panel q(int i) const { return q_.slice(int64_t{i} * p_.heads, p_.heads); }
  [[nodiscard]] const float* weights(int i) const { return p_.weights.at<const float>(token(i)); }
  [[nodiscard]] bool wants_scores() const { return p_.scores || p_.by_score; }

  // Chooses the query's sweep, if it needs one.
  void load(int i) {
    const KeyList visible = p_.selection[token(i)];
    Shortlist& list = lists_[i] = {ranks_ + i * capacity_, keys_ + i * capacity_};
    if (visible.slots <= p_.topk && !wants_scores()) {
      list.size = visible.slots;
      return std::iota(list.keys, list.keys + list.size, visible.start);
    }
    // Scoring a key on its own costs what the screen saves on about four.
    const int64_t scored = kLineFloats + (wants_scores() ? p_.topk : 0);
    if (screen_ && visible.slots > 5 * scored) {
      screen_->set_query(i, load_alone(i), weights(i));
      to_screen_[i] = visible;
    } else {
      to_score_[i] = visible;
    }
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

  // For each chunk, calls `take(column, keys)` on a few keys at a time, which so stay in L1, and
  // then `visit(query, the chunk's first key, start, end)` with the columns that each query sees.
  template <class Take, class Visit>
  void sweep(const Ranges& ranges, Take take, Visit visit) {
    const int last = std::ranges::max(ranges, {}, &KeyList::end).end;
    for (int key = next_key(ranges, 0); key >= 0;
         key = next_key(ranges, int64_t{key} + kSweepKeys)) {
      const int count = std::min(kSweepKeys, last - key);
      for (int column = 0; column < count; column += kLineFloats) {
        const Panel keys = staged_.top(std::min(kLineFloats, count - column));
        load_run({first_.batch, key + column}, keys, &scales_[column]);
        take(column, keys);
      }
      for (int i = 0; i < queries_; ++i) {
        const int start = std::max(ranges[i].start - key, 0);
        const int end = std::min(ranges[i].end - key, count);
        if (start < end) visit(i, key, start, end);
      }
    }
  }

  // Until the fp32 sweep, every query borrows the first one's rows, which so stay in cache.
  [[nodiscard]] Panel load_alone(int i) const {
    widen(p_.q, token(i), q(0));
    return q(0);
  }

  // Fills scores_ from `start` to `end`.
  void score(int i, Panel heads, int start, int end) {
    const int column = start / kLineFloats * kLineFloats;
    scores_ = 0;
    add_rectified_rows(heads, k_.left(end).from_column(column), weights(i), &scores_[column]);
    if (p_.k_scales) scores_ *= scales_;
  }

  // Appends the keys whose scores_ beat `floor`.
  void offer(Shortlist& list, int first_key, int start, int end, uint32_t floor) const {
    std::array<uint32_t, kSweepKeys> ranks;
    std::array<int, kSweepKeys> keys;
    for (int j = start; j < end; ++j) {
      ranks[j] = rank_of(scores_[j]);
      keys[j] = first_key + j;
    }
    list.append(&ranks[start], &keys[start], end - start, floor);
  }

  void score_all() {
    for (int i = 0; i < queries_; ++i) {
      if (to_score_[i].slots > 0) widen(p_.q, token(i), q(i));
    }
    const auto take = [&](int column, Panel keys) { transpose(keys, k_.from_column(column)); };
    sweep(to_score_, take, [&](int i, int key, int start, int end) {
      Shortlist& list = lists_[i];
      if (list.size + end - start > capacity_) list.keep_best(p_.topk);
      score(i, q(i), start, end);
      offer(list, key, start, end, list.bar);
    });
  }

  void screen_all() {
    const auto take = [&](int column, Panel keys) {
      screen_->set_keys(column, keys, p_.k_scales ? &scales_[column] : nullptr);
    };
    sweep(to_screen_, take, [&](int i, int key, int start, int end) {
      Shortlist& list = lists_[i];
      const float margin = screen_->margin(i);
      const auto full = [&] { return list.size + end - start > capacity_; };
      if (full()) list.keep_near_best(p_.topk, margin);
      if (full() || !std::isfinite(margin)) {
        list = {list.ranks, list.keys};
        to_score_[i] = std::exchange(to_screen_[i], {});
        return;
      }
      screen_->estimate(i, start, end, scores_.data());
      offer(list, key, start, end, list.bar_moved_by(-margin));
      if (key + end == to_screen_[i].end) settle(i, margin);
    });
  }

  // Replaces the estimates by scores, or by the top rank where a key is picked whatever its score.
  void settle(int i, float margin) {
    Shortlist& list = lists_[i];
    list.keep_near_best(p_.topk, margin);
    const uint32_t certain = wants_scores() ? ~0U : list.bar_moved_by(margin);
    int doubts = 0;
    for (int slot = 0; slot < list.size; ++slot) {
      order_[doubts] = slot;
      doubts += std::exchange(list.ranks[slot], ~0U) <= certain;
    }
    for (int done = 0; done < doubts; done += kSweepKeys) {
      const int count = std::min(kSweepKeys, doubts - done);
      const int* slots = order_ + done;
      for (int column = 0; column < count; column += kLineFloats) {
        const Panel keys = staged_.top(std::min(kLineFloats, count - column));
        for (int j = 0; j < keys.rows; ++j) {
          const Token key{first_.batch, list.keys[slots[column + j]]};
          load_run(key, keys.slice(j, 1), &scales_[column + j]);
        }
        transpose(keys, k_.from_column(column));
      }
      score(i, load_alone(i), 0, count);
      for (int j = 0; j < count; ++j) list.ranks[slots[j]] = rank_of(scores_[j]);
    }
  }

  void store(int i) {
    const Token query = token(i);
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

  const Job& p_;
  int64_t capacity_;  // of a shortlist
  Panel q_, staged_, k_;
  Vector scores_, scales_;
  uint32_t* ranks_;
  int *keys_, *order_;
  std::optional<Screen> screen_;
  Token first_{};
  int queries_ = 0;
  Ranges to_screen_{}, to_score_{};
  std::array<Shortlist, kBlockQueries> lists_{};
};

}  // namespace

void run_cpu(const Params& p, Launch& launch) {
  if (p.topk == 0) return;
  const Job job{p, task_size(launch, p.queries.count(), kBlockQueries / 4, kBlockQueries)};
  const Tokens blocks{p.queries.batch, ceil_div(p.queries.length, job.block_queries)};
  for_each_task<Worker>(job, launch, blocks.count(), [&](Worker& worker, int64_t task) {
    // Last first: under a causal mask, the longest tasks then start earliest.
    const Token block = blocks[blocks.count() - 1 - static_cast<int>(task)];
    worker.run({block.batch, block.row * job.block_queries});
  });
}

}  // namespace tercet::index_topk
