// How a block's threads share keys, and pool one.
//
// A thread holds two runs of four tokens in registers: four channels of each, or one where the
// tensors are not aligned for that. At V4's ratio of 4 they are a key's two groups. A longer key is
// shared by a team's "row lanes", which join their softmaxes through shared memory. Meanwhile the
// next key's 16-bit rows are on their way there.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>

#include "compress_kv/params.h"
#include "cuda/elementwise.cuh"

namespace tercet::compress_kv {

using namespace gpu;

inline constexpr int kRunRows = 4;
inline constexpr int kRows = 2 * kRunRows;  // of a thread
inline constexpr int kWideChannels = 4;
static_assert(2 * kMaxRatio <= kRows * kPassThreads);

// A block's threads are [team][row lane][column lane], all powers of two, and a team takes a key at
// a time. Blocks are [slab][tile of channels], and the slabs take turns at the keys.
struct Tiling {
  int row_lanes, column_lanes, teams;
  int tiles, slabs;

  Tiling(const Inputs& p, int channels_per_thread, int max_blocks)
      : row_lanes(row_lanes_for(p)),
        column_lanes(std::min(kWarpThreads, kPassThreads / row_lanes)),
        teams(kPassThreads / (row_lanes * column_lanes)),
        tiles(ceil_div(p.width, column_lanes * channels_per_thread)),
        slabs(std::max(std::min(ceil_div(p.groups.keys.count(), teams), max_blocks / tiles), 1)) {}

  static int row_lanes_for(const Inputs& p) {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(p.span(), kRows))));
  }

  [[nodiscard]] Grid grid() const { return {int64_t{slabs} * tiles, kPassThreads}; }
  [[nodiscard]] TERCET_DEVICE int team_threads() const { return row_lanes * column_lanes; }
};

// A thread's rows of one tensor, in turn.
class Cursor {
 public:
  TERCET_DEVICE Cursor(void* first, int64_t row_bytes, int64_t run_bytes)
      : at_(static_cast<std::byte*>(first)),
        row_bytes_(row_bytes),
        jump_bytes_(run_bytes - (kRunRows - 1) * row_bytes) {}

  // Row i, which must be the next.
  template <class T>
  TERCET_DEVICE T* take(int i) {
    T* row = reinterpret_cast<T*>(at_);
    at_ += i == kRunRows - 1 ? jump_bytes_ : row_bytes_;
    return row;
  }

 private:
  std::byte* at_;
  int64_t row_bytes_, jump_bytes_;
};

// A thread's place in the tiling. With the overlap, its first run lies in the previous group and
// its second at the same place in the key's own. Otherwise the second follows the first.
struct Seat {
  int slab, team, column_lane;
  int first_row;  // in a group
  int channel;    // of a key

  TERCET_DEVICE Seat(const Inputs& p, const Tiling& tiling, int channels_per_thread)
      : slab(block_index() / tiling.tiles),
        team(thread_index() / tiling.team_threads()),
        column_lane(thread_index() % tiling.column_lanes),
        first_row(thread_index() % tiling.team_threads() / tiling.column_lanes *
                  (p.overlap ? kRunRows : kRows)),
        channel((block_index() % tiling.tiles * tiling.column_lanes + column_lane) *
                channels_per_thread) {}

  // Bit i says whether the tensors have the thread's row i.
  [[nodiscard]] TERCET_DEVICE unsigned rows(const Inputs& p) const {
    const int left = channel < p.width ? p.groups.ratio - first_row : 0;
    const unsigned first = (1U << clamped(left, 0, p.overlap ? kRunRows : kRows)) - 1;
    return p.overlap ? first | first << kRunRows : first;
  }

  // Its rows of a key's tokens.
  template <class T>
  [[nodiscard]] TERCET_DEVICE Cursor in_tokens(const Inputs& p, const Rows& rows,
                                               Token start) const {
    return cursor<T>(p, rows, {start.batch, start.row - p.own_row() + first_row}, p.own_row());
  }

  // Its rows of a matrix that is shaped as the bias.
  [[nodiscard]] TERCET_DEVICE Cursor in_bias(const Inputs& p, const Rows& rows) const {
    return cursor<float>(p, rows, {0, first_row}, 0);
  }

 private:
  template <class T>
  [[nodiscard]] TERCET_DEVICE Cursor cursor(const Inputs& p, const Rows& rows, Token first,
                                            int rows_to_own_group) const {
    constexpr int64_t kBytes = sizeof(T);
    const int64_t run =
        p.overlap ? rows_to_own_group * rows.row_stride + p.width : kRunRows * rows.row_stride;
    return {rows.at<T>(first) + channel, rows.row_stride * kBytes, run * kBytes};
  }
};

// One of a team's keys. It may lie past the last, and then has no group.
struct Key {
  Token place{};  // in the result
  Group group;

  TERCET_DEVICE Key(const Inputs& p, int index) {
    if (index >= p.groups.keys.count()) return;
    place = p.groups.keys[index];
    group = p.groups.of_key(place);
  }

  [[nodiscard]] TERCET_DEVICE Token start() const { return {place.batch, group.start}; }

  // Which of a seat's rows it has.
  [[nodiscard]] TERCET_DEVICE unsigned rows(const Inputs& p, const Seat& seat) const {
    const unsigned lacking = p.overlap && !group.follows ? (1U << kRunRows) - 1 : 0;
    return group ? seat.rows(p) & ~lacking : 0;
  }
};

TERCET_DEVICE bool has(unsigned rows, int i) { return (rows >> i & 1) != 0; }

// A thread's rows of the inputs, still packed. Those that its key lacks are zeros.
template <class T, int kCount>
struct Loaded {
  Packed<T, kCount> x[kRows] = {}, logits[kRows] = {};
};

// Hands a thread its rows of each key in turn. Wide 16-bit rows come through shared memory, one key
// ahead: half of a row's column lanes copy x and half the logits, 16 bytes each.
template <class T, int kCount>
class Feed {
 public:
  static constexpr bool kStaged = sizeof(T) * kCount == 8;

  TERCET_DEVICE Feed(const Tiling& tiling, const Seat& seat)
      : seat_(seat), copier_(seat), half_(tiling.column_lanes / 2) {
    const int piece = seat.column_lane - (seat.column_lane < half_ ? 0 : half_);
    copier_.channel += (2 * piece - seat.column_lane) * kCount;
  }

  // The previous key must have been taken.
  TERCET_DEVICE void request(const Inputs& p, const Key& key) const {
    if constexpr (kStaged) {
      const Rows source = seat_.column_lane < half_ ? p.x : p.logits;
      Cursor from = copier_.in_tokens<T>(p, source, key.start());
      const unsigned rows = key.rows(p, copier_);
      const uint32_t to = shared_address(stage(0) + 2 * thread_index());
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        cp_async(to + i * kPassThreads * 16, from.take<T>(i), has(rows, i) ? 16 : 0);
      }
      cp_async_commit();
    }
  }

  // The key must be the one last requested. Every lane must call it.
  [[nodiscard]] TERCET_DEVICE Loaded<T, kCount> take(const Inputs& p, const Key& key) const {
    Loaded<T, kCount> loaded;
    if constexpr (kStaged) {
      cp_async_wait<0>();
      __syncwarp();  // the other lanes' copies have arrived
      const int own = 2 * thread_index() - seat_.column_lane;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        loaded.x[i] = stage(i)[own];
        loaded.logits[i] = stage(i)[own + 2 * half_];
      }
      __syncwarp();  // the stage may be filled again
    } else {
      const unsigned rows = key.rows(p, seat_);
      Cursor x = seat_.in_tokens<T>(p, p.x, key.start());
      Cursor logits = seat_.in_tokens<T>(p, p.logits, key.start());
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const T *x_row = x.take<T>(i), *logits_row = logits.take<T>(i);
        if (has(rows, i)) loaded.x[i] = load_packed<kCount>(x_row);
        if (has(rows, i)) loaded.logits[i] = load_packed<kCount>(logits_row);
      }
    }
    return loaded;
  }

 private:
  static TERCET_DEVICE uint2* stage(int row) {
    __shared__ uint4 pieces[kRows][kPassThreads];
    return reinterpret_cast<uint2*>(pieces[row]);
  }

  Seat seat_, copier_;
  int half_;  // of the column lanes
};

// Three floats for each channel of each thread.
template <int kCount>
TERCET_DEVICE float* exchange(int plane) {
  __shared__ float4 planes[3][kPassThreads * kCount / 4];
  return reinterpret_cast<float*>(planes[plane]);
}

// A softmax over some rows, by channel: the sums of e = exp(logit - max) and of e x.
template <int kCount>
struct Partial {
  Floats<kCount> max, sum, weighted;
};

// Where a maximum starts, so that rows of -inf weigh nothing.
inline constexpr float kLowest = -FLT_MAX;

TERCET_DEVICE float exp_below(float logit, float max) { return ex2((logit - max) * kLog2E); }

// The partial of a thread's whole team. Every thread must call it.
template <int kCount>
TERCET_DEVICE Partial<kCount> join_row_lanes(const Tiling& tiling, const Seat& seat,
                                             const Partial<kCount>& own) {
  float *max = exchange<kCount>(0), *sum = exchange<kCount>(1), *weighted = exchange<kCount>(2);
  store_floats(max + thread_index() * kCount, own.max);
  store_floats(sum + thread_index() * kCount, own.sum);
  store_floats(weighted + thread_index() * kCount, own.weighted);
  __syncthreads();

  // A thread joins one channel of one team, into the place of the first row lane.
  const int columns = tiling.column_lanes * kCount;
#pragma unroll 1
  for (int place = thread_index(); place < tiling.teams * columns; place += kPassThreads) {
    const int column = place & (columns - 1), first = (place - column) * tiling.row_lanes + column;
    float all_max = kLowest, all_sum = 0, all_weighted = 0;
#pragma unroll 8
    for (int lane = 0; lane < tiling.row_lanes; ++lane) {
      all_max = fmaxf(all_max, max[first + lane * columns]);
    }
#pragma unroll 8
    for (int lane = 0; lane < tiling.row_lanes; ++lane) {
      const float scale = exp_below(max[first + lane * columns], all_max);
      all_sum += scale * sum[first + lane * columns];
      all_weighted += scale * weighted[first + lane * columns];
    }
    max[first] = all_max;
    sum[first] = all_sum;
    weighted[first] = all_weighted;
  }
  __syncthreads();

  const int first = (seat.team * tiling.team_threads() + seat.column_lane) * kCount;
  const Partial<kCount> all{load_floats<kCount>(max + first), load_floats<kCount>(sum + first),
                            load_floats<kCount>(weighted + first)};
  __syncthreads();  // the exchange may be written again
  return all;
}

// A thread's share of one key.
template <class T, int kCount>
struct Pool {
  Loaded<T, kCount> loaded;
  Floats<kCount> weights[kRows];  // times `scale`, they are the softmax
  Floats<kCount> scale, out;

  // Also requests the next key. Every thread must call it.
  TERCET_DEVICE Pool(const Inputs& p, const Tiling& tiling, const Seat& seat,
                     const Feed<T, kCount>& feed, const Key& key, const Key& next) {
    const unsigned rows = key.rows(p, seat), bias_rows = p.bias ? rows : 0;
    Cursor bias = seat.in_bias(p, p.bias);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float* row = bias.take<float>(i);
      weights[i].transform([&](float, int) { return has(rows, i) ? 0 : -kInfinity; });
      if (has(bias_rows, i)) weights[i] = load_floats<kCount>(row);
    }
    loaded = feed.take(p, key);
    feed.request(p, next);

    const Partial<kCount> own = exponentiate();
    const Partial<kCount> all = tiling.row_lanes > 1 ? join_row_lanes(tiling, seat, own) : own;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float inverse = rcp(all.sum[c]);
      scale[c] = exp_below(own.max[c], all.max[c]) * inverse;
      out[c] = key.group ? all.weighted[c] * inverse : 0;
    }
  }

 private:
  // Turns the weights from the bias into the exponentials.
  TERCET_DEVICE Partial<kCount> exponentiate() {
    Partial<kCount> own;
    own.max.transform([](float, int) { return kLowest; });
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Floats<kCount> logit = widen<T, kCount>(loaded.logits[i]);
      weights[i].transform([&](float bias, int c) { return bias + logit[c]; });
      own.max.transform([&](float max, int c) { return fmaxf(max, weights[i][c]); });
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Floats<kCount> x = widen<T, kCount>(loaded.x[i]);
      weights[i].transform([&](float logit, int c) { return exp_below(logit, own.max[c]); });
      own.sum.transform([&](float sum, int c) { return sum + weights[i][c]; });
      own.weighted.transform([&](float sum, int c) { return sum + weights[i][c] * x[c]; });
    }
    return own;
  }
};

}  // namespace tercet::compress_kv
