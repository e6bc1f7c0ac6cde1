// A task takes a tile of channels of a fixed number of keys, so that the bias's gradient is summed
// in the same order on any number of threads. A key takes one pass over its rows, with an online
// softmax, and its gradients a second.
#include <cstring>
#include <limits>

#include "compress_kv/params.h"
#include "cpu/convert.h"
#include "cpu/exp.h"
#include "cpu/tasks.h"
#include "cpu/vectors.h"

namespace tercet::compress_kv {
namespace {

using namespace cpu;

constexpr int kTileChannels = 512;
constexpr int kWantedSlabs = 32;

// Each slab has a sum as large as the bias, which takes about a key's time to clear and add.
int keys_per_slab(const Inputs& p) {
  return std::clamp(p.groups.keys.count() / kWantedSlabs, 4, std::max(1024 / p.groups.ratio, 4));
}

int slabs(const Inputs& p) { return ceil_div(p.groups.keys.count(), keys_per_slab(p)); }

struct Job : Inputs {
  int tile_channels;

  Job(const Inputs& p, const Launch& launch)
      : Inputs(p),
        tile_channels(
            task_size(launch, int64_t{slabs(p)} * p.width, kTileChannels / 4, kTileChannels)) {}

  [[nodiscard]] int tiles() const { return ceil_div(width, tile_channels); }
  [[nodiscard]] int64_t tasks() const { return int64_t{slabs(*this)} * tiles(); }
};

// A row's tile, in fp32.
struct RowInputs {
  const float *x, *logits, *bias;
};

// A key's tile so far: by channel, the largest logit, and the sums of the weights and weighted x.
struct Softmax {
  float *max, *sum, *out;
};

struct RowGradients {
  float *x, *logits, *bias;
};

// Rows that share one rescaling of the sums.
constexpr int kRowsAtOnce = 4;

template <int kRows>
void add_rows(Softmax key, std::array<RowInputs, kRows> rows, int count) {
  run_vectors(count, [=]<class L>(L, int c) TERCET_INLINE {
    typename L::Lanes z[kRows], max = L::at(key.max + c);
    TERCET_UNROLL
    for (int i = 0; i < kRows; ++i) {
      z[i] = L::loose(rows[i].logits + c) + L::loose(rows[i].bias + c);
      max = z[i] > max ? z[i] : max;
    }
    typename L::Lanes decay = L::at(key.max + c) - max;
    exp_in_place<L>(decay);
    typename L::Lanes sum = decay * L::at(key.sum + c), out = decay * L::at(key.out + c);
    TERCET_UNROLL
    for (int i = 0; i < kRows; ++i) {
      typename L::Lanes weight = z[i] - max;
      exp_in_place<L>(weight);
      sum += weight;
      out += weight * L::loose(rows[i].x + c);
    }
    L::at(key.max + c) = max;
    L::at(key.sum + c) = sum;
    L::at(key.out + c) = out;
  });
}

// `scale` is d_out over the sum of the weights.
void differentiate(Softmax key, const float* scale, RowInputs row, RowGradients d, int count) {
  run_vectors(count, [=]<class L>(L, int c) TERCET_INLINE {
    typename L::Lanes weight =
        L::loose(row.logits + c) + L::loose(row.bias + c) - L::at(key.max + c);
    exp_in_place<L>(weight);
    const typename L::Lanes d_x = weight * L::at(scale + c);
    const typename L::Lanes d_logit = d_x * (L::loose(row.x + c) - L::at(key.out + c));
    L::loose(d.x + c) = d_x;
    L::loose(d.logits + c) = d_logit;
    L::loose(d.bias + c) += d_logit;
  });
}

class Worker {
 public:
  Worker(const Job& p, Launch& scratch)
      : p_(p), by_channel_(Panel::take(scratch, kVectors, std::min(p.width, p.tile_channels))) {}

  void forward(const ForwardParams& p, int64_t task) {
    select_tile(task);
    for_each_key(task, [&](Token key, Group group) {
      if (first_channel_ == 0) *p.starts.at<int32_t>(key) = group.start;
      if (group) {
        pool(key.batch, group);
      } else {
        by_channel_.row(kOut).setZero();
      }
      like_keys(p.out).store(key, by_channel_.slice(kOut, 1));
    });
  }

  // Leaves this task's part of the bias's gradient in its slab's `ratio` rows of `sums`.
  void backward(const BackwardParams& p, int64_t task, Panel sums) {
    select_tile(task);
    Rows d_bias{.row_stride = sums.stride};
    if (p.bias) {
      d_bias.data = sums[task / p_.tiles() * p.groups.ratio];
      for_each_row(0, {0, true},
                   [&](Row row) { std::fill_n(like_bias(d_bias, row), columns(), 0); });
    }
    for_each_key(task, [&](Token key, Group group) {
      if (!group) return;
      pool(key.batch, group);
      Vector scale = by_channel_.row(kScale);
      like_keys(p.d_out).load(key, by_channel_.slice(kScale, 1));
      scale /= by_channel_.row(kSum);
      for_each_row(key.batch, group, [&](Row row) {
        const StagedRow d_x = tile(p.d_x, row, kDx), d_logits = tile(p.d_logits, row, kDLogits);
        const RowGradients d{d_x.place(), d_logits.place(),
                             p.bias ? like_bias(d_bias, row) : by_channel_[kDiscarded]};
        differentiate(softmax(), scale.data(), read(row, 0), d, columns());
        d_x.store();
        d_logits.store();
      });
    });
  }

 private:
  enum : uint8_t {
    kMax,
    kSum,
    kOut,
    kScale,
    kDx,
    kDLogits,
    kZeros,
    kDiscarded,
    kRead,
    kVectors = kRead + 2 * kRowsAtOnce
  };

  // One of the rows that a key pools.
  struct Row {
    int position;  // in its group
    Token token;
    int channel;  // where the inputs' part for this key begins
  };

  [[nodiscard]] Softmax softmax() const {
    return {by_channel_[kMax], by_channel_[kSum], by_channel_[kOut]};
  }

  // Leaves the key in kOut, beside its softmax's maximum and sum.
  void pool(int batch, Group group) {
    by_channel_.row(kMax).setConstant(std::numeric_limits<float>::lowest());
    by_channel_.slice(kSum, 2).clear();
    std::array<RowInputs, kRowsAtOnce> rows{};
    int waiting = 0;
    for_each_row(batch, group, [&](Row row) {
      rows[waiting] = read(row, waiting);
      if (++waiting < kRowsAtOnce) return;
      add_rows<kRowsAtOnce>(softmax(), rows, columns());
      waiting = 0;
    });
    for (int i = 0; i < waiting; ++i) add_rows<1>(softmax(), {rows[i]}, columns());
    by_channel_.row(kOut) /= by_channel_.row(kSum);
  }

  template <class Visit>
  void for_each_row(int batch, Group group, Visit visit) const {
    const int ratio = p_.groups.ratio;
    if (p_.overlap && group.follows) {
      for (int i = 0; i < ratio; ++i) visit(Row{i, {batch, group.start - ratio + i}, 0});
    }
    for (int i = 0; i < ratio; ++i) {
      visit(Row{i, {batch, group.start + i}, p_.own_channel()});
    }
  }

  [[nodiscard]] StagedRow tile(const Rows& rows, Row row, int spare) const {
    return {p_.dtype, rows.from_channel(row.channel + first_channel_, p_.dtype), row.token,
            columns(), by_channel_[spare]};
  }

  [[nodiscard]] RowInputs read(Row row, int slot) const {
    const int spare = kRead + 2 * slot;
    return {tile(p_.x, row, spare).read(), tile(p_.logits, row, spare + 1).read(),
            p_.bias ? like_bias(p_.bias, row) : by_channel_[kZeros]};
  }

  [[nodiscard]] int columns() const { return by_channel_.columns; }

  // The tile of a tensor that is shaped as the keys.
  [[nodiscard]] Operand like_keys(const Rows& rows) const {
    return {p_.dtype, {rows.from_channel(first_channel_, p_.dtype)}, {columns()}};
  }

  // A row's tile of a matrix that is shaped as the bias.
  [[nodiscard]] float* like_bias(const Rows& matrix, Row row) const {
    return matrix.at<float>({0, row.position}) + row.channel + first_channel_;
  }

  void select_tile(int64_t task) {
    first_channel_ = static_cast<int>(task % p_.tiles()) * p_.tile_channels;
    by_channel_.columns = std::min(p_.width - first_channel_, p_.tile_channels);
  }

  template <class Visit>
  void for_each_key(int64_t task, Visit visit) const {
    [[maybe_unused]] const FlushSubnormals flush;
    const Tokens keys = p_.groups.keys;
    const int first = static_cast<int>(task / p_.tiles()) * keys_per_slab(p_);
    for (int i = first; i < std::min(first + keys_per_slab(p_), keys.count()); ++i) {
      visit(keys[i], p_.groups.of_key(keys[i]));
    }
  }

  const Job& p_;
  Panel by_channel_;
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
  const Job job(p, launch);
  for_each_task<Worker>(job, launch, job.tasks(),
                        [&](Worker& worker, int64_t task) { worker.forward(p, task); });
}

void backward_cpu(const BackwardParams& given, Launch& launch) {
  const BackwardParams p = with_key_offsets(given, launch);
  const int ratio = p.groups.ratio;
  const Panel sums = Panel::take(launch, p.bias ? int64_t{slabs(p)} * ratio : 0, p.channels());
  const Job job(p, launch);
  for_each_task<Worker>(job, launch, job.tasks(),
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
