// A task takes some of the queries of one batch row, for one sink head. The rows of its panels are
// the heads of that group, for as many queries as fit. Everything is fp32 until it is stored.
//
//   forward   z = q k^T, p = keep exp(z - max), out = shares.old out + shares.sinks p v
//   backward  r = exp(z - lse), dz = scale r (D d_out v^T - delta) with D = keep / keep_prob,
//             d_q += dz k, and the task's own sums of d_k = dz^T q and d_v = (r D)^T d_out
#include <cstring>
#include <numeric>

#include "cpu/convert.h"
#include "cpu/products.h"
#include "cpu/tasks.h"
#include "sink_attention/params.h"

namespace tercet::sink_attention {
namespace {

using namespace cpu;

constexpr int kPanelRows = 64;
constexpr int64_t kWantedTasks = 64;

// The tasks do not depend on the number of threads, and so neither does the order of any sum.
struct Tasks {
  int sink_heads;
  int64_t groups;  // of heads, over the batch
  int64_t parts;   // of each group's queries

  explicit Tasks(const Inputs& p)
      : sink_heads(p.sink_heads),
        groups(p.sinks ? int64_t{p.queries.batch} * p.sink_heads : 0),
        parts(std::clamp<int64_t>(int64_t{p.queries.length} * p.group() / (4 * kPanelRows), 1,
                                  ceil_div(kWantedTasks, std::max<int64_t>(groups, 1)))) {}

  [[nodiscard]] int64_t count() const { return groups * parts; }
  [[nodiscard]] int batch(int64_t task) const { return task / parts / sink_heads; }
  [[nodiscard]] int sink_head(int64_t task) const { return task / parts % sink_heads; }
};

// One sink head's keys or values.
class Table {
 public:
  Table(Launch& scratch, int sinks, int width)
      : panel_(Panel::take(scratch, sinks, width)), rows_(scratch.take<const float*>(sinks)) {}

  void load(const Rows& rows, DType dtype, int batch, int sink_head) const {
    Operand{dtype, {from_head(rows, sink_head, dtype)}, {panel_.columns}}.load_run({batch, 0},
                                                                                   panel_);
    for (int sink = 0; sink < panel_.rows; ++sink) rows_[sink] = panel_[sink];
  }

  operator RowList() const { return {rows_, static_cast<int>(panel_.rows), panel_.columns}; }

 private:
  Panel panel_;
  const float** rows_;
};

// What both directions do: load a task's sinks, and walk its live queries a panel at a time.
class Walk {
 protected:
  Walk(const Inputs& p, Launch& scratch)
      : keys_(scratch, p.sinks, p.widths.total()),
        values_(scratch, p.sinks, p.value_dim),
        p_(p),
        capacity_(std::max(kPanelRows / p.group(), 1)),
        queries_(scratch.take<Token>(capacity_)) {}

  [[nodiscard]] Panel take(Launch& scratch, int columns) const {
    return Panel::take(scratch, capacity_ * p_.group(), columns);
  }

  // Calls visit(rows) with the number of rows in use.
  template <class Visit>
  void for_each_panel(int64_t task, Visit visit) {
    const Tasks tasks(p_);
    const int batch = tasks.batch(task);
    keys_.load(p_.keys, p_.dtype, batch, tasks.sink_head(task));
    values_.load(p_.values, p_.dtype, batch, tasks.sink_head(task));
    first_head_ = tasks.sink_head(task) * p_.group();
    const int64_t part = task % tasks.parts, end = p_.queries.length * (part + 1) / tasks.parts;
    for (int row = p_.queries.length * part / tasks.parts; row < end;) {
      int count = 0;
      for (; row < end && count < capacity_; ++row) {
        if (p_.sees_sinks({batch, row})) queries_[count++] = {batch, row};
      }
      if (count > 0) visit(count * p_.group());
    }
  }

  void load(const SplitRows& rows, Widths widths, Panel to) const {
    for (int row = 0; row < to.rows; row += p_.group()) {
      of_group(rows, widths).load(query(row), to.slice(row, p_.group()));
    }
  }

  void store(const SplitRows& rows, Widths widths, Panel from) const {
    for (int row = 0; row < from.rows; row += p_.group()) {
      of_group(rows, widths).store(query(row), from.slice(row, p_.group()));
    }
  }

  [[nodiscard]] float& statistic(const Rows& rows, int row) const {
    return rows.at<float>(query(row))[head(row)];
  }

  // Zeroes what dropout removes from a row of the panel.
  void drop(Panel panel, int row) const {
    for (int first = 0; p_.dropout.seed && first < p_.sinks; first += kDrawSinks) {
      const unsigned kept = p_.kept(query(row), head(row), first);
      for (int i = 0; i < kDrawSinks; ++i) panel[row][first + i] *= kept >> i & 1;
    }
  }

  Table keys_, values_;

 private:
  [[nodiscard]] Token query(int row) const { return queries_[row / p_.group()]; }
  [[nodiscard]] int head(int row) const { return first_head_ + row % p_.group(); }

  [[nodiscard]] Operand of_group(const SplitRows& rows, Widths widths) const {
    return {p_.dtype, from_head(rows, first_head_, p_.dtype), widths};
  }

  const Inputs& p_;
  int capacity_;  // in queries
  Token* queries_;
  int first_head_ = 0;
};

class Forward : Walk {
 public:
  Forward(const ForwardParams& p, Launch& scratch)
      : Walk(p, scratch),
        p_(p),
        q_(take(scratch, p.widths.total())),
        z_(take(scratch, p.sinks)),
        out_(take(scratch, p.value_dim)),
        spare_(take(scratch, p.value_dim)),
        max_(take_vector(scratch, q_.rows)) {}

  void run(int64_t task) {
    for_each_panel(task, [&](int rows) {
      const Panel out = out_.top(rows), spare = spare_.top(rows);
      load(p_.q, p_.widths, q_.top(rows));
      load({p_.out}, {p_.value_dim}, out);
      if (p_.residual) load({p_.residual}, {p_.value_dim}, spare);
      for (int i = 0; p_.residual && i < rows; ++i) out.row(i) += spare.row(i);
      attend(q_.top(rows), z_.top(rows), out);
      store({p_.out}, {p_.value_dim}, out);
      if (!p_.residual) return;
      load({p_.out}, {p_.value_dim}, spare);
      for (int i = 0; i < rows; ++i) out.row(i) -= spare.row(i);
      store({p_.residual}, {p_.value_dim}, out);
    });
  }

 private:
  void attend(Panel q, Panel z, Panel out) {
    [[maybe_unused]] const FlushSubnormals flush;
    multiply_transposed(q, keys_, z);
    for (int i = 0; i < z.rows; ++i) max_[i] = (p_.scale * z.row(i)).maxCoeff();
    exponentiate(z, p_.scale, max_.data());
    for (int i = 0; i < z.rows; ++i) {
      const Shares shares = merge(statistic(p_.lse, i), max_[i], z.row(i).sum(), p_.dropout);
      out.row(i) *= shares.old;
      z.row(i) *= shares.sinks;
      drop(z, i);
    }
    add_product(z, values_, out);
  }

  const ForwardParams& p_;
  Panel q_, z_, out_, spare_;
  Vector max_;
};

class Backward : Walk {
 public:
  Backward(const BackwardParams& p, Launch& scratch)
      : Walk(p, scratch),
        p_(p),
        q_(take(scratch, p.widths.total())),
        d_q_(take(scratch, p.widths.total())),
        d_out_(take(scratch, p.value_dim)),
        r_(take(scratch, p.sinks)),
        weights_(take(scratch, p.sinks)),
        dz_(take(scratch, p.sinks)),
        lse_(take_vector(scratch, q_.rows)),
        in_order_(scratch.take<int>(p.sinks)) {}

  void run(int64_t task, Panel d_keys, Panel d_values) {
    std::iota(in_order_, in_order_ + p_.sinks, 0);
    d_keys.clear();
    d_values.clear();
    for_each_panel(task, [&](int rows) {
      load(p_.q, p_.widths, q_.top(rows));
      load(p_.d_q, p_.widths, d_q_.top(rows));
      load({p_.d_out}, {p_.value_dim}, d_out_.top(rows));
      differentiate(rows, d_keys, d_values);
      store(p_.d_q, p_.widths, d_q_.top(rows));
    });
  }

 private:
  void differentiate(int rows, Panel d_keys, Panel d_values) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Panel q = q_.top(rows), d_out = d_out_.top(rows);
    const Panel r = r_.top(rows), weights = weights_.top(rows), dz = dz_.top(rows);
    multiply_transposed(q, keys_, r);
    multiply_transposed(d_out, values_, dz);
    for (int i = 0; i < rows; ++i) lse_[i] = statistic(p_.lse, i);
    exponentiate(r, p_.scale, lse_.data());
    for (int i = 0; i < rows; ++i) {
      weights.row(i) = p_.dropout.factor * r.row(i);
      drop(weights, i);
      dz.row(i) = p_.scale * (weights.row(i) * dz.row(i) - r.row(i) * statistic(p_.delta, i));
    }
    add_product(dz, keys_, d_q_.top(rows));
    scatter_product(dz, q, d_keys, in_order_);
    scatter_product(weights, d_out, d_values, in_order_);
  }

  const BackwardParams& p_;
  Panel q_, d_q_, d_out_, r_, weights_, dz_;
  Vector lse_;
  int* in_order_;
};

void clear_further_channels(const ForwardParams& p, const Launch& launch) {
  const size_t bytes = static_cast<size_t>(p.value_dim - p.written_dim) * size_bytes(p.dtype);
  for (const Rows& rows : {p.out, p.residual}) {
    if (!rows || bytes == 0) continue;
    const Rows further = rows.from_channel(p.written_dim, p.dtype);
    parallel_for(launch.threads(), p.queries.count(), [&](int64_t index) {
      const Token query = p.queries[static_cast<int>(index)];
      for (int head = 0; head < p.heads; ++head) {
        if (p.dtype == DType::kFloat32) {
          std::memset(further.at<float>(query, head), 0, bytes);
        } else {
          std::memset(further.at<uint16_t>(query, head), 0, bytes);
        }
      }
    });
  }
}

// Adds up each group's parts of `sums`, and rounds them into the gradient.
void store_sums(const Inputs& p, const Launch& launch, Panel sums, const Rows& gradient) {
  const Tasks tasks(p);
  parallel_for(launch.threads(), tasks.groups * p.sinks, [&](int64_t index) {
    const int64_t first_task = index / p.sinks * tasks.parts;
    const int sink = index % p.sinks;
    const auto of_part = [&](int64_t part) {
      return sums.slice((first_task + part) * p.sinks + sink, 1);
    };
    for (int64_t part = 1; part < tasks.parts; ++part) of_part(0).row(0) += of_part(part).row(0);
    const Operand to{
        p.dtype, {from_head(gradient, tasks.sink_head(first_task), p.dtype)}, {sums.columns}};
    to.store({tasks.batch(first_task), sink}, of_part(0));
  });
}

class Delta {
 public:
  Delta(const DeltaParams& p, Launch& scratch)
      : p_(p),
        d_out_(Panel::take(scratch, p.heads, p.value_dim)),
        out_(Panel::take(scratch, p.heads, p.value_dim)) {}

  void run(Token query) const {
    Operand{p_.dtype, {p_.d_out}, {p_.value_dim}}.load(query, d_out_);
    float* delta = p_.delta.at<float>(query);
    std::fill_n(delta, p_.heads, 0.0F);
    for (const Rows& rows : {p_.out, p_.residual}) {
      if (!rows) continue;
      Operand{p_.dtype, {rows}, {p_.value_dim}}.load(query, out_);
      for (int h = 0; h < p_.heads; ++h) delta[h] += (d_out_.row(h) * out_.row(h)).sum();
    }
  }

 private:
  const DeltaParams& p_;
  Panel d_out_, out_;
};

}  // namespace

void forward_cpu(const ForwardParams& p, Launch& launch) {
  if (!launch.planning()) clear_further_channels(p, launch);
  for_each_task<Forward>(p, launch, Tasks(p).count(),
                         [](Forward& worker, int64_t task) { worker.run(task); });
}

void delta_cpu(const DeltaParams& p, Launch& launch) { for_each_query<Delta>(p, launch); }

void backward_cpu(const BackwardParams& p, Launch& launch) {
  const int64_t tasks = Tasks(p).count();
  const Panel d_keys = Panel::take(launch, tasks * p.sinks, p.widths.total());
  const Panel d_values = Panel::take(launch, tasks * p.sinks, p.value_dim);
  for_each_task<Backward>(p, launch, tasks, [&](Backward& worker, int64_t task) {
    worker.run(task, d_keys.slice(task * p.sinks, p.sinks),
               d_values.slice(task * p.sinks, p.sinks));
  });
  if (launch.planning()) return;
  store_sums(p, launch, d_keys, p.d_keys);
  store_sums(p, launch, d_values, p.d_values);
}

}  // namespace tercet::sink_attention
