// A task takes a tile of channels of a fixed number of keys, so that the bias's gradient is summed
// in the same order on any number of threads.
#include <cstring>
#include <limits>

#include "compress_kv/params.h"
#include "cpu/convert.h"
#include "cpu/tasks.h"

namespace tercet::compress_kv {
namespace {

using namespace cpu;

constexpr int kTileChannels = 256;
constexpr int kTaskTokens = 512;

int keys_per_slab(const Inputs& p) { return std::max(kTaskTokens / p.groups.ratio, 4); }
int slabs(const Inputs& p) { return ceil_div(p.groups.keys.count(), keys_per_slab(p)); }
int tiles(const Inputs& p) { return ceil_div(p.width, kTileChannels); }
int64_t tasks(const Inputs& p) { return int64_t{slabs(p)} * tiles(p); }

class Worker {
 public:
  Worker(const Inputs& p, Launch& scratch)
      : p_(p),
        x_(Panel::take(scratch, p.span(), std::min(p.width, kTileChannels))),
        weights_(Panel::take(scratch, p.span(), x_.columns)),
        by_channel_(Panel::take(scratch, kVectors, x_.columns)) {}

  void forward(const ForwardParams& p, int64_t task) {
    select_tile(task);
    for_each_key(task, [&](Token key, Group group) {
      if (first_channel_ == 0) *p.starts.at<int32_t>(key) = group.start;
      if (group) {
        pool(key.batch, group);
      } else {
        by_channel_.row(kOut).setZero();
      }
      operand(p.out, 0).store(key, by_channel_.slice(kOut, 1));
    });
  }

  // Leaves this task's part of the bias's gradient in its slab's `ratio` rows of `sums`.
  void backward(const BackwardParams& p, int64_t task, Panel sums) {
    select_tile(task);
    Rows d_bias{.row_stride = sums.stride};
    if (p.bias) {
      d_bias.data = sums[task / tiles(p) * p.groups.ratio];
      for (int row = 0; row < p.span(); ++row) like_bias(d_bias, row).setZero();
    }
    for_each_key(task, [&](Token key, Group group) {
      if (!group) return;
      pool(key.batch, group);
      Vector scale = by_channel_.row(kScale);
      operand(p.d_out, 0).load(key, by_channel_.slice(kScale, 1));
      scale /= by_channel_.row(kSum);
      for (int row = first_row(group); row < p.span(); ++row) {
        Vector d_x = weights_.row(row), d_logits = x_.row(row);
        d_x *= scale;
        d_logits = d_x * (d_logits - by_channel_.row(kOut));
        if (p.bias) like_bias(d_bias, row) += d_logits;
      }
      for_each_part(key.batch, group, [&](Token first, int channel, int row) {
        operand(p.d_x, channel).store(first, weights_.slice(row, p.groups.ratio));
        operand(p.d_logits, channel).store(first, x_.slice(row, p.groups.ratio));
      });
    });
  }

 private:
  enum : uint8_t { kMax, kSum, kOut, kScale, kVectors };

  // Loads a key's rows. Leaves their exponentials in weights_, and their sum and the key by
  // channel.
  void pool(int batch, Group group) {
    for_each_part(batch, group, [&](Token first, int channel, int row) {
      operand(p_.x, channel).load(first, x_.slice(row, p_.groups.ratio));
      operand(p_.logits, channel).load(first, weights_.slice(row, p_.groups.ratio));
    });
    Vector max = by_channel_.row(kMax), sum = by_channel_.row(kSum), out = by_channel_.row(kOut);
    max.setConstant(std::numeric_limits<float>::lowest());
    for (int row = first_row(group); row < p_.span(); ++row) {
      Vector z = weights_.row(row);
      if (p_.bias) z += like_bias(p_.bias, row);
      max = max.max(z);
    }
    sum.setZero();
    out.setZero();
    for (int row = first_row(group); row < p_.span(); ++row) {
      Vector z = weights_.row(row);
      z = (z - max).exp();
      sum += z;
      out += z * x_.row(row);
    }
    out /= sum;
  }

  [[nodiscard]] int first_row(Group group) const { return group.follows ? 0 : p_.own_row(); }

  // Visits the first token, channel and pooled row of the previous group, if any, and of this one.
  template <class Visit>
  void for_each_part(int batch, Group group, Visit visit) const {
    if (p_.overlap && group.follows) visit(Token{batch, group.start - p_.groups.ratio}, 0, 0);
    visit(Token{batch, group.start}, p_.own_channel(), p_.own_row());
  }

  // The tile of channels from `channel` on. Consecutive tokens take the place of heads.
  [[nodiscard]] Operand operand(const Rows& rows, int channel) const {
    Rows tile = rows.from_channel(channel + first_channel_, p_.dtype);
    tile.head_stride = tile.row_stride;
    return {p_.dtype, {tile}, {x_.columns}};
  }

  // The tile's place for a pooled row, in a matrix that is shaped as the bias.
  [[nodiscard]] Eigen::Map<Eigen::ArrayXf> like_bias(const Rows& matrix, int row) const {
    const bool own = row >= p_.own_row();
    float* start = matrix.at<float>({0, own ? row - p_.own_row() : row});
    return {start + (own ? p_.own_channel() : 0) + first_channel_, x_.columns};
  }

  void select_tile(int64_t task) {
    first_channel_ = static_cast<int>(task % tiles(p_)) * kTileChannels;
    const int columns = std::min(p_.width - first_channel_, kTileChannels);
    x_.columns = weights_.columns = by_channel_.columns = columns;
  }

  template <class Visit>
  void for_each_key(int64_t task, Visit visit) const {
    [[maybe_unused]] const FlushSubnormals flush;
    const Tokens keys = p_.groups.keys;
    const int first = static_cast<int>(task / tiles(p_)) * keys_per_slab(p_);
    for (int i = first; i < std::min(first + keys_per_slab(p_), keys.count()); ++i) {
      visit(keys[i], p_.groups.of_key(keys[i]));
    }
  }

  const Inputs& p_;
  Panel x_, weights_, by_channel_;
  int first_channel_ = 0;
};

template <class Params>
Params with_key_offsets(Params p, Launch& launch) {
  if (!p.groups.lacks_key_offsets()) return p;
  const int documents = p.groups.documents.count;
  auto* bounds = launch.take<int32_t>(documents + 1);
  if (launch.planning()) return p;
  bounds[0] = 0;
  for (int i = 0; i < documents; ++i) bounds[i + 1] = bounds[i] + p.groups.default_rows(i);
  p.groups.key_offsets = bounds;
  return p;
}

void clear_unread(const BackwardParams& p, int threads) {
  const Tokens tokens = p.groups.documents.tokens;
  const int64_t element_bytes = size_bytes(p.dtype);
  parallel_for(threads, tokens.count(), [&](int64_t index) {
    const Token token = tokens[static_cast<int>(index)];
    const int channels = p.unread_channels(token);
    for (const Rows& rows : {p.d_x, p.d_logits}) {
      const int64_t first = token.batch * rows.batch_stride + token.row * rows.row_stride;
      std::memset(static_cast<std::byte*>(rows.data) + first * element_bytes, 0,
                  channels * element_bytes);
    }
  });
}

}  // namespace

void forward_cpu(const ForwardParams& given, Launch& launch) {
  const ForwardParams p = with_key_offsets(given, launch);
  for_each_task<Worker>(p, launch, tasks(p),
                        [&](Worker& worker, int64_t task) { worker.forward(p, task); });
}

void backward_cpu(const BackwardParams& given, Launch& launch) {
  const BackwardParams p = with_key_offsets(given, launch);
  const int ratio = p.groups.ratio;
  const Panel sums = Panel::take(launch, p.bias ? int64_t{slabs(p)} * ratio : 0, p.channels());
  for_each_task<Worker>(p, launch, tasks(p),
                        [&](Worker& worker, int64_t task) { worker.backward(p, task, sums); });
  if (launch.planning()) return;
  clear_unread(p, launch.threads());
  parallel_for(launch.threads(), p.bias ? ratio : 0, [&](int64_t row) {
    Eigen::Map<Eigen::ArrayXf> total(p.d_bias.at<float>({0, static_cast<int>(row)}), p.channels());
    total.setZero();
    for (int64_t slab = 0; slab < slabs(p); ++slab)
      total += sums.slice(slab * ratio + row, 1).row(0);
  });
}

}  // namespace tercet::compress_kv
