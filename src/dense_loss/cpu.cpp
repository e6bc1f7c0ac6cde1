// One thread takes a group of consecutive queries. The teacher's heads have their own keys, so it
// multiplies the whole group by a chunk of one head's keys at a time. The indexer's heads share
// theirs, so it then takes the queries one by one:
//
//   a = q k^T      I = sum_g w max(a, 0)      da = dI where a > 0
//   u = da k       d_q = w u      d_w = q . u      d_k += da^T (w q)
#include <cmath>
#include <limits>

#include "cpu/key_gradient.h"
#include "cpu/query_product.h"
#include "cpu/tasks.h"
#include "dense_loss/cpu_gates.h"
#include "dense_loss/params.h"

namespace tercet::dense_loss {
namespace {

using namespace cpu;
using Slice = Eigen::Map<Eigen::ArrayXf>;

constexpr int kGroupQueries = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

Tokens groups_of(Tokens queries) {
  return {queries.batch, ceil_div(queries.length, kGroupQueries)};
}

struct Group {
  Token first;
  int size;
  std::array<KeyList, kGroupQueries> keys{};

  Group(const Heads& heads, Token group)
      : first{group.batch, group.row * kGroupQueries},
        size(std::min(heads.queries.length - first.row, kGroupQueries)) {
    for (int i = 0; i < size; ++i) keys[i] = heads.selection[(*this)[i]];
  }

  Token operator[](int i) const { return {first.batch, first.row + i}; }

  // The first key from `key` on that any query sees, or -1.
  [[nodiscard]] int next_key(int key) const {
    int next = -1;
    for (const KeyList& list : keys) {
      const int own = std::max(key, list.start);
      if (own < list.end && (next < 0 || own < next)) next = own;
    }
    return next;
  }
};

struct Softmax {
  float max = -kInfinity;
  float sum = 0;

  void add(const Slice& logits) {
    const float top = std::max(logits.maxCoeff<Eigen::PropagateNaN>(), max);
    sum = sum * std::exp(max - top) + (logits - top).exp().sum();
    max = top;
  }

  void store(const StatisticsParams& p, Token query, int head) const {
    p.max.at<float>(query)[head] = sum == 0 ? 0 : max;
    p.sum.at<float>(query)[head] = sum;
  }
};

// The products of one teacher head.
class Logits {
 public:
  Logits(const Heads& heads, Launch& scratch)
      : heads_(heads),
        q_times_(scratch, kGroupQueries, heads.widths.total()),
        q_(Panel::take(scratch, kGroupQueries, heads.widths.total())),
        k_(Panel::take(scratch, kChunkKeys, heads.widths.total())),
        s_(Panel::take(scratch, kGroupQueries, kChunkKeys)) {}

  // For each chunk of keys, calls `prepare(products)` and then, for each query that sees any of
  // them, `visit(its place in the group, its first key there, its visible products)`.
  template <class Prepare, class Visit>
  void for_each(const Group& group, int head, Prepare prepare, Visit visit) {
    head_of(heads_.q, head).load_run(group.first, q_.top(group.size));
    q_times_.set(q_.top(group.size));
    const Operand k = head_of(heads_.k, head / heads_.per_key_head);
    std::array<const float*, kChunkKeys> rows;
    for (int i = 0; i < kChunkKeys; ++i) rows[i] = k_[i];

    for (int key = group.next_key(0); key >= 0; key = group.next_key(key + kChunkKeys)) {
      const int count = std::min(heads_.selection.keys - key, kChunkKeys);
      const Panel s = s_.top(group.size).left(count);
      k.load_run({group.first.batch, key}, k_.top(count));
      q_times_({rows.data(), count, k_.columns}, s);
      prepare(s);
      for (int i = 0; i < group.size; ++i) {
        const int first = std::max(group.keys[i].start, key);
        const int end = std::min(group.keys[i].end, key + count);
        if (first < end) visit(i, first, Slice(s[i] + (first - key), end - first));
      }
    }
  }

 private:
  [[nodiscard]] Operand head_of(const SplitRows& rows, int head) const {
    return {heads_.dtype, from_head(rows, head, heads_.dtype), heads_.widths};
  }

  const Heads& heads_;
  QueryProduct q_times_;
  Panel q_, k_, s_;
};

// The indexer's side of one query.
class Student {
 public:
  Student(const Heads& heads, Launch& scratch)
      : heads_(heads),
        chunks_(scratch, heads.dtype, heads.widths),
        q_times_(scratch, heads.count, heads.widths.total()),
        q_(Panel::take(scratch, heads.count, heads.widths.total())),
        a_(Panel::take(scratch, heads.count, kChunkKeys)),
        scores_(scratch.take<float>(heads.selection.keys)) {}

  [[nodiscard]] Panel q() const { return q_; }

  // Turns to a query, and returns the scores of its visible keys. `gates` may be null.
  Slice score(Token query, const Gates* gates) {
    Operand{heads_.dtype, heads_.q, heads_.widths}.load(query, q_);
    q_times_.set(q_);
    const float* weights = heads_.constants.at<const float>(query);
    for_each_chunk(query, [&](const KeyChunk& chunk) {
      const Panel a = a_.left(chunk.size());
      q_times_(chunk.k, a);
      if (gates) gates->record(chunk, a);
      std::array<float, kChunkKeys> sums{};
      for (int g = 0; g < heads_.count; ++g) {
        for (int i = 0; i < kChunkKeys; ++i) sums[i] += weights[g] * (a[g][i] < 0 ? 0 : a[g][i]);
      }
      std::copy_n(sums.begin(), chunk.size(), scores_ + chunk.slots[0]);
    });
    return {scores_, heads_.selection[query].slots};
  }

  template <class Body>
  void for_each_chunk(Token query, Body body) const {
    chunks_.for_each({heads_.k, heads_.selection}, query, body);
  }

 private:
  const Heads& heads_;
  KeyChunks chunks_;
  QueryProduct q_times_;
  Panel q_, a_;
  float* scores_;
};

class Loss {
 public:
  Loss(const LossParams& p, Launch& scratch)
      : p_(p),
        logits_(p.teacher, scratch),
        student_(p.indexer, scratch),
        targets_(Panel::take(scratch, kGroupQueries, p.indexer.selection.keys)),
        work_(scratch.take<float>(p.indexer.selection.keys)),
        gates_(scratch, p.indexer.count, p.indexer.widths.latent, p.indexer.selection.keys),
        u_(take_vector(scratch, p.indexer.widths.latent)),
        spare_(Panel::take(scratch, kChunkKeys, p.indexer.widths.latent)) {}

  void run(Part part, const KeyGradient& d_k) {
    [[maybe_unused]] const FlushSubnormals flush;
    // Groups are dealt back and forth, which evens out a causal mask.
    for (int turn = 0;; ++turn) {
      const int row = turn * part.step + (turn % 2 ? part.step - 1 - part.first : part.first);
      if (row >= groups_of(p_.indexer.queries).length) break;
      const Group group(p_.indexer, {part.batch, row});
      teach(group);
      for (int i = 0; i < group.size; ++i) {
        const Token query = group[i];
        if (const int keys = group.keys[i].slots; keys > 0) {
          const Slice scores = student_.score(query, p_.differentiate ? &gates_ : nullptr);
          *p_.losses.at<float>(query) = compare(query, scores, {targets_[i], keys});
          if (p_.differentiate) differentiate(query, part, d_k);
        } else {
          pad(query);
        }
      }
    }
  }

 private:
  // Sums each query's probabilities over the heads, from its first key on.
  void teach(const Group& group) {
    for (int i = 0; i < group.size; ++i) std::fill_n(targets_[i], group.keys[i].slots, 0.0F);
    std::array<float, kGroupQueries> lse{};
    for (int head = 0; head < p_.teacher.count; ++head) {
      for (int i = 0; i < group.size; ++i) lse[i] = p_.teacher.constants.at<float>(group[i])[head];
      logits_.for_each(
          group, head, [&](Panel s) { exponentiate(s, p_.teacher.scale, lse.data()); },
          [&](int i, int key, const Slice& p) {
            Slice(targets_[i] + (key - group.keys[i].start), p.size()) += p;
          });
    }
  }

  // Returns the loss, and leaves dI in work_.
  float compare(Token query, Slice log_y, Slice share) {
    if (p_.index_lse) {
      log_y -= *p_.index_lse.at<float>(query);
    } else {
      log_y -= log_y.maxCoeff();
      log_y -= std::log(log_y.exp().sum());
    }
    const float sum = share.sum();
    if (sum != 0) share /= sum;
    const float mass = p_.normalize && sum != 0 ? 1 : sum / static_cast<float>(p_.teacher.count);
    Slice work(work_, share.size());
    work = share.log() - log_y;
    for (int i = 0; i < work.size(); ++i) work[i] = share[i] != 0 ? work[i] : 0;  // 0 log 0 = 0
    const float loss = mass * (share * work).sum();
    work = (p_.d_losses ? *p_.d_losses.at<float>(query) : 1) * mass * (log_y.exp() - share);
    return loss;
  }

  void differentiate(Token query, Part part, const KeyGradient& d_k) {
    const float* weights = p_.indexer.constants.at<const float>(query);
    const Panel q = student_.q();
    gates_.begin(q, weights);
    student_.for_each_chunk(query, [&](const KeyChunk& chunk) {
      gates_.add_to_u(chunk, work_);
      d_k.add(part, chunk, spare_,
              [&](Panel sums, const int* rows) { gates_.add_to_d_k(chunk, work_, sums, rows); });
    });
    for (int g = 0; g < q.rows; ++g) {
      gates_.find_u(g, u_);
      p_.d_weights.at<float>(query)[g] = (q.row(g) * u_).sum();
      Slice(p_.d_q.at<float>(query, g), q.columns) = weights[g] * u_;
    }
  }

  void pad(Token query) const {
    *p_.losses.at<float>(query) = 0;
    for (int g = 0; p_.differentiate && g < p_.indexer.count; ++g) {
      p_.d_weights.at<float>(query)[g] = 0;
      std::fill_n(p_.d_q.at<float>(query, g), u_.size(), 0.0F);
    }
  }

  const LossParams& p_;
  Logits logits_;
  Student student_;
  Panel targets_;
  float* work_;
  Gates gates_;
  Vector u_;
  Panel spare_;
};

}  // namespace

void attention_statistics_cpu(const StatisticsParams& p, Launch& launch) {
  const Tokens groups = groups_of(p.heads.queries);
  const int64_t tasks = int64_t{groups.count()} * p.heads.count;
  for_each_task<Logits>(p.heads, launch, tasks, [&](Logits& logits, int64_t task) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Group group(p.heads, groups[static_cast<int>(task % groups.count())]);
    const auto head = static_cast<int>(task / groups.count());
    std::array<Softmax, kGroupQueries> rows;
    logits.for_each(
        group, head, [](Panel /*s*/) {},
        [&](int i, int /*key*/, Slice s) { rows[i].add(s *= p.heads.scale); });
    for (int i = 0; i < group.size; ++i) rows[i].store(p, group[i], head);
  });
}

void index_statistics_cpu(const StatisticsParams& p, Launch& launch) {
  const Tokens queries = p.heads.queries;
  for_each_task<Student>(p.heads, launch, queries.count(), [&](Student& student, int64_t task) {
    const Token query = queries[static_cast<int>(task)];
    Softmax softmax;
    if (p.heads.selection[query].slots > 0) softmax.add(student.score(query, nullptr));
    softmax.store(p, query, 0);
  });
}

void loss_cpu(const LossParams& p, Launch& launch) {
  const int keys = p.differentiate ? p.indexer.selection.keys : 0;
  const Widths widths = p.indexer.widths;
  const Partition partition(launch, groups_of(p.indexer.queries),
                            int64_t{keys} * round_up(widths.latent, kLineFloats));
  const KeyGradient d_k(launch, partition, keys, {DType::kFloat32, {p.d_k}, widths});
  for_each_task<Loss>(p, launch, partition.tasks(),
                      [&](Loss& worker, int64_t task) { worker.run(partition[task], d_k); });
  if (!launch.planning()) d_k.store(launch);
}

}  // namespace tercet::dense_loss
