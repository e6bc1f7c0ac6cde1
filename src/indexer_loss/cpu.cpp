// One thread takes a whole query and walks its live keys in chunks, with a = q k^T for each.
//
//   forward   I = sum_g w max(a, 0), packed with the target; then the softmax and the loss
//   backward  d_w += dI . max(a, 0), da = w dI where a > 0, d_q += da k, d_k += da^T q
#include <cmath>
#include <limits>

#include "cpu/key_gradient.h"
#include "cpu/products.h"
#include "cpu/query_product.h"
#include "cpu/tasks.h"
#include "indexer_loss/params.h"

namespace tercet::indexer_loss {
namespace {

using namespace cpu;

float relu(float a) { return a < 0 ? 0 : a; }  // keeps NaN

// What both directions start from.
class Activations {
 public:
  Activations(const IndexerParams& p, Launch& scratch)
      : p_(p),
        chunks_(scratch, p.dtype, {p.width}),
        q_times_(scratch, p.heads, p.width),
        q_(Panel::take(scratch, p.heads, p.width)),
        a_(Panel::take(scratch, p.heads, kChunkKeys)) {}

  [[nodiscard]] Panel q() const { return q_; }

  // Calls `body(chunk, a)`.
  template <class Body>
  void for_each(Token query, Body body) {
    Operand{p_.dtype, {p_.q}, {p_.width}}.load(query, q_);
    q_times_.set(q_);
    chunks_.for_each({{p_.k}, p_.selection}, query, [&](const KeyChunk& chunk) {
      const Panel a = a_.left(chunk.size());
      q_times_(chunk.k, a);
      body(chunk, a);
    });
  }

 private:
  const IndexerParams& p_;
  KeyChunks chunks_;
  QueryProduct q_times_;
  Panel q_, a_;
};

class Forward {
 public:
  Forward(const ForwardParams& p, Launch& scratch)
      : p_(p),
        activations_(p, scratch),
        slots_(scratch.take<int>(p.selection.slots)),
        scores_(scratch.take<float>(p.selection.slots)),
        target_(scratch.take<float>(p.selection.slots)),
        work_(scratch.take<float>(p.selection.slots)) {}

  void run(Token query) {
    [[maybe_unused]] const FlushSubnormals flush;
    const int live = pack(query);
    *p_.losses.at<float>(query) = live > 0 ? divergence(live) : 0;
    unpack(work_, live, p_.d_scores.at<float>(query));
    if (p_.softmax) unpack(scores_, live, p_.softmax.at<float>(query));
  }

 private:
  void unpack(const float* packed, int live, float* slots) const {
    std::fill_n(slots, p_.selection.slots, 0.0F);
    for (int i = 0; i < live; ++i) slots[slots_[i]] = packed[i];
  }

  // Lists the live slots with their scores and targets, and counts them.
  int pack(Token query) {
    const float* weights = p_.weights.at<const float>(query);
    const float* target = p_.target.at<const float>(query);
    int live = 0;
    activations_.for_each(query, [&](const KeyChunk& chunk, Panel a) {
      std::array<float, kChunkKeys> scores{};  // whole rows, so that it stays in registers
      for (int g = 0; g < p_.heads; ++g) {
        for (int i = 0; i < kChunkKeys; ++i) scores[i] += weights[g] * relu(a[g][i]);
      }
      for (int i = 0; i < chunk.size(); ++i, ++live) {
        slots_[live] = chunk.slots[i];
        scores_[live] = scores[i];
        target_[live] = target[chunk.slots[i]];
      }
    });
    return live;
  }

  // Returns the loss, and leaves its gradient in work_ and the softmax in scores_.
  float divergence(int live) {
    Vector scores(scores_, live), p(target_, live), work(work_, live);
    float mass = p.sum();
    const float divisor = mass != 0 ? mass : 1;
    work = (p / divisor).log();
    if (p_.normalize) {
      p /= divisor;
      mass /= divisor;
    }
    scores -= scores.maxCoeff();
    const float sum = scores.exp().sum();
    work -= scores - std::log(sum);
    for (int i = 0; i < live; ++i) work[i] = p[i] != 0 ? work[i] : 0;  // 0 log 0 = 0
    const float loss = (p * work).sum();
    scores = scores.exp() / sum;
    work = mass * scores - p;
    return loss;
  }

  const ForwardParams& p_;
  Activations activations_;
  int* slots_;
  float *scores_, *target_, *work_;
};

class Backward {
 public:
  Backward(const BackwardParams& p, Launch& scratch)
      : p_(p),
        activations_(p, scratch),
        d_q_(Panel::take(scratch, p.heads, p.width)),
        spare_(Panel::take(scratch, kChunkKeys, p.width)) {}

  void run(Part part, const KeyGradient& d_k) {
    for (int64_t row = part.first; row < p_.queries.length; row += part.step) {
      const Token query{part.batch, static_cast<int>(row)};
      d_q_.clear();
      std::fill_n(p_.d_weights.at<float>(query), p_.heads, 0.0F);
      activations_.for_each(query, [&](const KeyChunk& chunk, Panel a) {
        [[maybe_unused]] const FlushSubnormals flush;
        differentiate(query, chunk, a);
        add_product(a, chunk.k, d_q_);
        d_k.add(part, chunk, a, activations_.q(), spare_);
      });
      Operand{p_.dtype, {p_.d_q}, {p_.width}}.store(query, d_q_);
    }
  }

 private:
  // Adds to d_weights, and replaces a by da.
  void differentiate(Token query, const KeyChunk& chunk, Panel a) const {
    const float d_loss = *p_.d_losses.at<const float>(query);
    const float* saved = p_.d_scores.at<const float>(query);
    const int size = chunk.size();
    Eigen::Array<float, kChunkKeys, 1> d_scores = decltype(d_scores)::Zero();
    for (int i = 0; i < size; ++i) d_scores[i] = d_loss * saved[chunk.slots[i]];
    for (int g = 0; g < p_.heads; ++g) {
      const float weight = p_.weights.at<const float>(query)[g];
      float* row = a[g];
      for (int i = 0; i < kChunkKeys; ++i) row[i] = relu(row[i]);
      p_.d_weights.at<float>(query)[g] += (d_scores.head(size) * a.row(g)).sum();
#pragma omp simd
      for (int i = 0; i < kChunkKeys; ++i) {
        const float slope = row[i] == 0 ? 0 : weight;
        row[i] = slope * d_scores[i];
      }
    }
  }

  const BackwardParams& p_;
  Activations activations_;
  Panel d_q_, spare_;
};

}  // namespace

void forward_cpu(const ForwardParams& p, Launch& launch) { for_each_query<Forward>(p, launch); }

void backward_cpu(const BackwardParams& p, Launch& launch) {
  const int keys = p.selection.keys;
  const Partition partition(launch, p.queries, int64_t{keys} * round_up(p.width, kLineFloats));
  const KeyGradient d_k(launch, partition, keys, {p.dtype, {p.d_k}, {p.width}});
  for_each_task<Backward>(p, launch, partition.tasks(), [&](Backward& worker, int64_t task) {
    worker.run(partition[task], d_k);
  });
  if (!launch.planning()) d_k.store(launch);
}

}  // namespace tercet::indexer_loss
