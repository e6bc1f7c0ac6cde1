// One thread takes a whole query, with its heads as the rows of every panel, and walks its live
// keys in chunks. Everything is fp32 until the results are stored.
//
//   forward   s = q k^T, an online softmax that starts from the sink, out += p v
//   backward  [s; dp] = [q k^T; d_out v^T], ds = scale p (dp - delta), d_q += ds k,
//             and d_k += [ds; p]^T [q; d_out] as one product
#include <cmath>
#include <limits>

#include "cpu/key_gradient.h"
#include "cpu/products.h"
#include "cpu/query_product.h"
#include "cpu/tasks.h"
#include "sparse_attention/params.h"

namespace tercet::sparse_attention {
namespace {

using namespace cpu;

using Limits = std::numeric_limits<float>;

bool has_keys(const Inputs& p, Token query) {
  return std::ranges::any_of(p.sets,
                             [&](auto& set) { return cpu::has_keys(set.selection[query]); });
}

Operand values(const Inputs& p, const Rows& rows) { return {p.dtype, {rows}, {p.widths.latent}}; }

class Forward {
 public:
  Forward(const ForwardParams& p, Launch& scratch)
      : p_(p),
        chunks_(scratch, p.dtype, p.widths),
        q_times_(scratch, p.heads, p.widths.total()),
        q_(Panel::take(scratch, p.heads, p.widths.total())),
        s_(Panel::take(scratch, p.heads, kChunkKeys)),
        out_(Panel::take(scratch, p.heads, p.widths.latent)),
        max_(take_vector(scratch, p.heads)),
        sum_(take_vector(scratch, p.heads)),
        max_logits_(take_vector(scratch, p.heads)) {}

  void run(Token query) {
    Operand{p_.dtype, p_.q, p_.widths}.load(query, q_);
    q_times_.set(q_);
    out_.clear();
    for (int h = 0; h < p_.heads; ++h) max_[h] = p_.sinks ? p_.sinks[h] : -Limits::infinity();
    max_logits_ = -Limits::infinity();
    sum_ = 1;  // the sink's share, which the first key cancels if the sink is -inf
    {
      [[maybe_unused]] const FlushSubnormals flush;
      for (const KeySetParams& set : p_.sets) {
        chunks_.for_each(set, query, [&](const KeyChunk& chunk) { attend(chunk); });
      }
    }
    store(query);
  }

 private:
  void attend(const KeyChunk& chunk) {
    const Panel s = s_.left(chunk.size());
    q_times_(chunk.k, s);
    for (int h = 0; h < p_.heads; ++h) {
      max_logits_[h] = std::max((p_.scale * s.row(h)).maxCoeff(), max_logits_[h]);
      const float max = std::max(max_logits_[h], Limits::lowest());
      if (max > max_[h]) {
        const float decay = std::exp(max_[h] - max);
        out_.row(h) *= decay;
        sum_[h] *= decay;
        max_[h] = max;
      }
    }
    exponentiate(s, p_.scale, max_.data());
    for (int h = 0; h < p_.heads; ++h) sum_[h] += s.row(h).sum();
    add_product(s, chunk.k.left(p_.widths.latent), out_);
  }

  void store(Token query) {
    for (int h = 0; h < p_.heads; ++h) {
      out_.row(h) *= 1 / sum_[h];
      p_.lse.at<float>(query)[h] = max_[h] + std::log(sum_[h]);
      if (p_.max_logits) p_.max_logits.at<float>(query)[h] = max_logits_[h];
    }
    values(p_, p_.out).store(query, out_);
    if (!p_.residual) return;
    const Panel rounded = q_.left(p_.widths.latent);
    values(p_, p_.out).load(query, rounded);
    for (int h = 0; h < p_.heads; ++h) out_.row(h) -= rounded.row(h);
    values(p_, p_.residual).store(query, out_);
  }

  const ForwardParams& p_;
  KeyChunks chunks_;
  QueryProduct q_times_;
  Panel q_, s_, out_;
  Vector max_, sum_, max_logits_;
};

// Two panels, one above the other. The lower may start within a tile, and so needs more padding.
Panel take_stacked(Launch& scratch, int64_t rows, int columns) {
  return Panel::take(scratch, 2 * rows + kTileRows, columns).top(2 * rows);
}

using KeyGradients = std::array<KeyGradient, kKeySets>;

class Backward {
 public:
  Backward(const BackwardParams& p, Launch& scratch)
      : p_(p),
        chunks_(scratch, p.dtype, p.widths),
        q_times_(scratch, p.heads, p.widths.total()),
        d_out_times_(scratch, p.heads, p.widths.latent),
        q_and_d_out_(take_stacked(scratch, p.heads, p.widths.total())),
        ds_and_p_(take_stacked(scratch, p.heads, kChunkKeys)),
        d_q_(Panel::take(scratch, p.heads, p.widths.total())),
        spare_(Panel::take(scratch, kChunkKeys, p.widths.total())),
        delta_(take_vector(scratch, p.heads)),
        mean_(take_vector(scratch, kChunkKeys)) {}

  // Adds the part's sink gradients to `d_sinks`.
  void run(Part part, const KeyGradients& d_keys, double* d_sinks) {
    for (int64_t row = part.first; row < p_.queries.length; row += part.step) {
      const Token query{part.batch, static_cast<int>(row)};
      const bool live = has_keys(p_, query);
      if (live) load(query);
      d_q_.clear();
      for (int set = 0; set < kKeySets; ++set) {
        if (const Rows& rows = p_.probabilities[set])
          std::fill_n(rows.at<float>(query), p_.sets[set].selection.slots, 0.0F);
      }
      if (live) {
        [[maybe_unused]] const FlushSubnormals flush;
        const float* lse = p_.lse.at<const float>(query);
        for (int set = 0; set < kKeySets; ++set) {
          chunks_.for_each(p_.sets[set], query, [&](const KeyChunk& chunk) {
            const Panel both = differentiate(chunk, lse);
            if (const Rows& rows = p_.probabilities[set]) {
              average(both.slice(p_.heads, p_.heads), chunk, rows.at<float>(query));
            }
            d_keys[set].add(part, chunk, both, q_and_d_out_, spare_);
          });
        }
        for (int h = 0; p_.sinks && h < p_.heads; ++h) {
          d_sinks[h] -= std::exp(p_.sinks[h] - lse[h]) * delta_[h];
        }
      }
      Operand{p_.dtype, p_.d_q, p_.widths}.store(query, d_q_);
    }
  }

 private:
  [[nodiscard]] Panel q() const { return q_and_d_out_.top(p_.heads); }
  [[nodiscard]] Panel d_out() const {
    return q_and_d_out_.slice(p_.heads, p_.heads).left(p_.widths.latent);
  }

  // Borrows d_q for the two parts of the output.
  void load(Token query) {
    Operand{p_.dtype, p_.q, p_.widths}.load(query, q());
    values(p_, p_.d_out).load(query, d_out());
    q_times_.set(q());
    d_out_times_.set(d_out());
    const Panel out = d_q_.left(p_.widths.latent);
    for (int h = 0; h < p_.heads; ++h) delta_[h] = p_.delta ? p_.delta.at<float>(query)[h] : 0;
    for (const Rows& rows : {p_.out, p_.residual}) {
      if (!rows) continue;
      values(p_, rows).load(query, out);
      for (int h = 0; h < p_.heads; ++h) delta_[h] += (d_out().row(h) * out.row(h)).sum();
    }
  }

  // Adds to d_q, and returns [ds; p].
  Panel differentiate(const KeyChunk& chunk, const float* lse) {
    const Panel both = ds_and_p_.left(chunk.size());
    const Panel ds = both.top(p_.heads), p = both.slice(p_.heads, p_.heads);
    d_out_times_(chunk.k, ds);  // first, since its padding rows reach into p
    q_times_(chunk.k, p);
    exponentiate(p, p_.scale, lse);
    for (int h = 0; h < p_.heads; ++h) {
      ds.row(h) = p_.scale * p.row(h) * (ds.row(h) - delta_[h]);
    }
    add_product(ds, chunk.k, d_q_);
    return both;
  }

  // Writes the mean over heads to the chunk's slots.
  void average(Panel p, const KeyChunk& chunk, float* to) {
    auto mean = mean_.head(chunk.size());
    mean = 0;
    for (int h = 0; h < p_.heads; ++h) mean += p.row(h);
    mean /= static_cast<float>(p_.heads);
    for (int i = 0; i < chunk.size(); ++i) to[chunk.slots[i]] = mean[i];
  }

  const BackwardParams& p_;
  KeyChunks chunks_;
  QueryProduct q_times_, d_out_times_;
  Panel q_and_d_out_, ds_and_p_, d_q_, spare_;
  Vector delta_, mean_;
};

}  // namespace

void forward_cpu(const ForwardParams& p, Launch& launch) { for_each_query<Forward>(p, launch); }

void backward_cpu(const BackwardParams& p, Launch& launch) {
  const int64_t keys = int64_t{p.sets[0].selection.keys} + p.sets[1].selection.keys;
  const Partition partition(launch, p.queries, keys * round_up(p.widths.total(), kLineFloats));
  const auto gradient = [&](int set) {
    return KeyGradient(launch, partition, p.sets[set].selection.keys,
                       {p.dtype, p.d_keys[set], p.widths});
  };
  const KeyGradients d_keys = {gradient(0), gradient(1)};
  auto* d_sinks = launch.take<double>(partition.tasks() * p.heads);

  for_each_task<Backward>(p, launch, partition.tasks(), [&](Backward& worker, int64_t task) {
    std::fill_n(d_sinks + task * p.heads, p.heads, 0.0);
    worker.run(partition[task], d_keys, d_sinks + task * p.heads);
  });
  if (launch.planning()) return;

  for (const KeyGradient& d_k : d_keys) d_k.store(launch);
  for (int h = 0; p.sinks && h < p.heads; ++h) {
    double sum = 0;
    for (int64_t task = 0; task < partition.tasks(); ++task) sum += d_sinks[task * p.heads + h];
    p.d_sinks[h] = static_cast<float>(sum);
  }
}

}  // namespace tercet::sparse_attention
