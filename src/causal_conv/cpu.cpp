// A task takes one run of tokens and a block of channels, and walks the run row by row. The rows of
// x that a token reads, and their gradients, stay in rings of `width` rows.
#include "causal_conv/params.h"
#include "cpu/convert.h"
#include "cpu/tasks.h"

namespace tercet::causal_conv {
namespace {

using namespace cpu;

constexpr int kRunTokens = 128;
constexpr int kBlockChannels = 512;

// What both directions share: the block's parameters and the ring of x.
class Window {
 public:
  Window(const Inputs& p, Launch& scratch)
      : p_(p), taps_(take(scratch, p.width + 1)), x_(take(scratch, p.width)) {}

  static Panel take(Launch& scratch, int rows) {
    return Panel::take(scratch, rows, kBlockChannels);
  }

  void select_block(int block) {
    first_channel_ = block * kBlockChannels;
    channels_ = std::min(p_.channels - first_channel_, kBlockChannels);
    for (int i = 0; i < channels_; ++i) {
      const float* weight = p_.weight.at<const float>({0, first_channel_ + i});
      for (int tap = 0; tap < p_.width; ++tap) taps_[tap][i] = weight[tap];
      taps_[p_.width][i] = p_.bias ? p_.bias[first_channel_ + i] : 0;
    }
  }

  [[nodiscard]] int first_channel() const { return first_channel_; }
  [[nodiscard]] Vector vector(float* data) const { return {data, channels_}; }
  [[nodiscard]] Vector weight(int tap) const { return vector(taps_[tap]); }
  [[nodiscard]] Vector in_ring(Panel ring, int row) const {
    return vector(ring[(row + p_.width) % p_.width]);
  }
  [[nodiscard]] Vector x(int row) const { return in_ring(x_, row); }

  void load(const Rows& from, Token token, Vector to) const {
    block_of(from).load(token, {to.data(), 1, channels_});
  }
  void store(const Rows& to, Token token, Vector from) const {
    block_of(to).store(token, {from.data(), 1, channels_});
  }

  // Loads the rows before a segment.
  void begin(const Segment& segment) const {
    for (int row = segment.start - p_.width + 1; row < segment.start; ++row) {
      if (row >= segment.whole.start) {
        load(p_.x, {segment.whole.batch, row}, x(row));
      } else if (p_.initial) {
        load(p_.initial, {segment.document, p_.state_row(row, segment.whole.start)}, x(row));
      } else {
        x(row).setZero();
      }
    }
  }

  // Loads the next token, and gives its output before the activation.
  void advance(Token token, Vector z) const {
    load(p_.x, token, x(token.row));
    z = weight(p_.width);
    for (int tap = 0; tap < p_.width; ++tap) z += weight(tap) * x(token.row - p_.width + 1 + tap);
  }

 private:
  [[nodiscard]] Operand block_of(const Rows& rows) const {
    return {p_.dtype, {rows.from_channel(first_channel_, p_.dtype)}, {channels_}};
  }

  const Inputs& p_;
  Panel taps_;  // the weights, and then the bias
  Panel x_;
  int first_channel_ = 0, channels_ = 0;
};

class Forward {
 public:
  Forward(const ForwardParams& p, Launch& scratch)
      : p_(p), window_(p, scratch), z_(Window::take(scratch, 1)) {}

  void run(const Runs& runs, int run, int block) {
    window_.select_block(block);
    Vector z = window_.vector(z_[0]);
    z.setZero();
    runs.for_each_outsider(run, [&](Token token) { window_.store(p_.out, token, z); });
    runs.for_each_segment(run, [&](const Segment& segment) {
      window_.begin(segment);
      for (Token token{segment.whole.batch, segment.start}; token.row < segment.end; ++token.row) {
        window_.advance(token, z);
        if (p_.silu) z /= 1 + (-z).exp();
        window_.store(p_.out, token, z);
      }
      if (!p_.final || !segment.last()) return;
      for (int row = segment.end - p_.width + 1; row < segment.end; ++row) {
        window_.store(p_.final, {segment.document, p_.state_row(row, segment.end)}, window_.x(row));
      }
    });
  }

 private:
  const ForwardParams& p_;
  Window window_;
  Panel z_;
};

class Backward {
 public:
  Backward(const BackwardParams& p, Launch& scratch)
      : p_(p),
        window_(p, scratch),
        d_x_(Window::take(scratch, p.width)),
        sums_(Window::take(scratch, p.width + 1)),
        spare_(Window::take(scratch, 3)) {}

  void run(const Runs& runs, int run, int block, float* run_sums) {
    window_.select_block(block);
    sums_.clear();
    runs.for_each_outsider(run, [&](Token token) { window_.store(p_.d_x, token, sum(0)); });
    runs.for_each_segment(run, [&](const Segment& segment) { walk(segment); });
    for (int tap = 0; tap <= p_.width; ++tap) {
      std::ranges::copy(sum(tap), run_sums + tap * p_.channels + window_.first_channel());
    }
  }

 private:
  [[nodiscard]] Vector sum(int tap) const { return window_.vector(sums_[tap]); }
  [[nodiscard]] Vector d_x(int row) const { return window_.in_ring(d_x_, row); }

  void walk(const Segment& segment) const {
    Vector z = window_.vector(spare_[0]), s = window_.vector(spare_[1]);
    Vector d_z = window_.vector(spare_[2]);
    const int reach = p_.reach(segment), history = p_.width - 1;
    window_.begin(segment);
    d_x_.clear();
    for (Token token{segment.whole.batch, segment.start}; token.row < reach; ++token.row) {
      window_.advance(token, z);
      window_.load(p_.d_out, token, d_z);
      if (p_.silu) {
        s = (1 + (-z).exp()).inverse();
        d_z *= s * (1 + z * (1 - s));
      }
      const int oldest = token.row - history;
      for (int tap = 0; tap < p_.width; ++tap) d_x(oldest + tap) += window_.weight(tap) * d_z;
      finish(segment, oldest);
      if (token.row >= segment.end) continue;
      for (int tap = 0; tap < p_.width; ++tap) sum(tap) += window_.x(oldest + tap) * d_z;
      sum(p_.width) += d_z;
    }
    for (int row = reach - history; row < segment.end; ++row) {  // the rows of the final state
      if (p_.d_final) {
        window_.load(p_.d_final, {segment.document, p_.state_row(row, reach)}, d_z);
        d_x(row) += d_z;
      }
      finish(segment, row);
    }
  }

  // Stores a row's gradient if it is this segment's, and frees its place in the ring.
  void finish(const Segment& segment, int row) const {
    if (row >= segment.start) {
      window_.store(p_.d_x, {segment.whole.batch, row}, d_x(row));
    } else if (segment.first() && p_.d_initial) {
      window_.store(p_.d_initial, {segment.document, p_.state_row(row, segment.start)}, d_x(row));
    }
    d_x(row).setZero();
  }

  const BackwardParams& p_;
  Window window_;
  Panel d_x_, sums_, spare_;
};

// Calls body(worker, run, block).
template <class Worker, class Params, class Body>
void for_each_block(const Params& p, Launch& launch, const Runs& runs, Body body) {
  const int64_t blocks = ceil_div(p.channels, kBlockChannels);
  for_each_task<Worker>(p, launch, runs.count() * blocks, [&](Worker& worker, int64_t task) {
    body(worker, static_cast<int>(task / blocks), static_cast<int>(task % blocks));
  });
}

}  // namespace

void forward_cpu(const ForwardParams& p, Launch& launch) {
  const Runs runs{p.documents, kRunTokens};
  for_each_block<Forward>(
      p, launch, runs, [&](Forward& worker, int run, int block) { worker.run(runs, run, block); });
}

void backward_cpu(const BackwardParams& p, Launch& launch) {
  const Runs runs{p.documents, kRunTokens};
  const int64_t stride = p.sums_per_run();
  float* sums = launch.take<float>(runs.count() * stride);
  for_each_block<Backward>(p, launch, runs, [&](Backward& worker, int run, int block) {
    worker.run(runs, run, block, sums + run * stride);
  });
  if (launch.planning()) return;
  const Eigen::Map<Eigen::ArrayXXf> by_run(sums, stride, runs.count());
  Eigen::Map<Eigen::ArrayXf> total(sums, stride);
  for (int run = 1; run < runs.count(); ++run) total += by_run.col(run);
  for (int i = 0; i < stride; ++i) p.write_sum(i, total[i]);
}

}  // namespace tercet::causal_conv
