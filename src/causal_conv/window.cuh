// One thread's view of the convolution: its channels' parameters, their latest tokens, and the rows
// that are on their way from memory.
#pragma once

#include "causal_conv/params.h"
#include "cuda/elementwise.cuh"

namespace tercet::causal_conv {

inline constexpr int kThreads = 128;
inline constexpr int kTunedWidth = 4;

// A tuned kernel takes width 4 and 16 bytes of channels; the other any width and one channel.
template <class Element, bool kIsTuned>
struct Form {
  using T = Element;
  static constexpr bool kTuned = kIsTuned;
  static constexpr int kChannels = kTuned ? gpu::kWide<T> : 1;
  static constexpr int kTaps = kTuned ? kTunedWidth : kMaxWidth;
  static constexpr int kUnroll = kTuned ? kTaps : 1;  // which turns shifts into renamings
  using Row = gpu::Floats<kChannels>;

  // The threads of a run. They fill whole warps, so that a warp never diverges.
  static TERCET_HOST_DEVICE int threads(int channels) {
    return round_up(channels / kChannels, gpu::kWarpThreads);
  }
};

// Moves each row one place towards the front.
template <class Row, int kCount>
TERCET_DEVICE void shift_in(Row (&rows)[kCount], const Row& newest) {
#pragma unroll
  for (int i = 0; i + 1 < kCount; ++i) rows[i] = rows[i + 1];
  rows[kCount - 1] = newest;
}

// Consecutive rows of a tensor, fetched ahead of their use. Each thread has its own column of the
// ring in shared memory, so no barrier is needed. The caller commits and awaits the copies.
template <class F>
class RowQueue {
  using T = F::T;

 public:
  static constexpr int kDepth = 8;
  using Ring = uint4[F::kTuned ? kDepth : 1][kThreads];

  TERCET_DEVICE RowQueue(Ring& ring, const T* first, int64_t stride)
      : column_(&ring[0][gpu::thread_index()]), next_(first), stride_(stride) {}

  // Both must be called with 0, 1, 2 and so on.
  TERCET_DEVICE void fetch(unsigned index) {
    if constexpr (F::kTuned) gpu::cp_async(gpu::shared_address(slot(index)), advance(), 16);
  }
  TERCET_DEVICE F::Row take(unsigned index) {
    if constexpr (F::kTuned) {
      return gpu::widen<T, F::kChannels>(*slot(index));
    } else {
      return gpu::load_floats<1>(advance());
    }
  }

 private:
  TERCET_DEVICE uint4* slot(unsigned index) const { return column_ + index % kDepth * kThreads; }
  TERCET_DEVICE const T* advance() {
    const T* row = next_;
    next_ += stride_;
    return row;
  }

  uint4* column_;
  const T* next_;
  int64_t stride_;
};

// Calls start() once the first copies are under way, then step(index, a row from each queue).
template <class F, class Start, class Step, class... Queues>
TERCET_DEVICE void stream_rows(int count, Start start, Step step, Queues... queues) {
  // One slot stays free, so a copy only overwrites a row that the previous step has used up.
  constexpr int kAhead = RowQueue<F>::kDepth - 1;
  const auto fetch = [&](int index) {
    if (index < count) (queues.fetch(index), ...);
    gpu::cp_async_commit();
  };
#pragma unroll
  for (int index = 0; index < kAhead; ++index) fetch(index);
  start();
  constexpr int kUnroll = F::kUnroll;
#pragma unroll kUnroll
  for (int index = 0; index < count; ++index) {
    fetch(index + kAhead);
    gpu::cp_async_wait<kAhead>();
    step(index, queues.take(index)...);
  }
}

// The newest token is last. A width below kTaps leaves the first taps unused.
template <class F>
struct Window {
  using T = F::T;
  using Row = F::Row;
  static constexpr int kTaps = F::kTaps, kChannels = F::kChannels;

  int run;
  int channel;  // the first; threads past the last channel have no work
  int first_tap;
  Row weight[kTaps], bias, x[kTaps];

  TERCET_DEVICE explicit Window(const Inputs& p) : first_tap(F::kTuned ? 0 : kTaps - p.width) {
    const int64_t thread = int64_t{gpu::block_index()} * kThreads + gpu::thread_index();
    run = static_cast<int>(thread / F::threads(p.channels));
    channel = static_cast<int>(thread % F::threads(p.channels)) * kChannels;
    if (channel >= p.channels) return;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const float* taps = p.weight.at<const float>({0, channel + c});
      if constexpr (F::kTuned) {
        const gpu::Floats<kTaps> loaded = gpu::load_floats<kTaps>(taps);
        for_each_tap([&](int tap) { weight[tap][c] = loaded[tap]; });
      } else {
        for_each_tap([&](int tap) { weight[tap][c] = taps[tap - first_tap]; });
      }
      if (p.bias) bias[c] = p.bias[channel + c];
    }
  }

  template <class Visit>
  TERCET_DEVICE void for_each_tap(Visit visit) const {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (F::kTuned || tap >= first_tap) visit(tap);
    }
  }

  // Visits the taps and rows of the `width - 1` tokens before the row `next`.
  template <class Visit>
  TERCET_DEVICE void for_each_past_row(int next, Visit visit) const {
    for_each_tap([&](int tap) {
      if (tap > first_tap) visit(tap, next - kTaps + tap);
    });
  }

  TERCET_DEVICE T* at(const Rows& rows, Token token) const { return rows.at<T>(token) + channel; }
  TERCET_DEVICE Row load(const Rows& rows, Token token) const {
    return gpu::load_floats<kChannels, T>(at(rows, token));
  }
  TERCET_DEVICE void store(const Rows& rows, Token token, const Row& row) const {
    gpu::store_floats(at(rows, token), row);
  }
  TERCET_DEVICE RowQueue<F> queue(RowQueue<F>::Ring& ring, const Rows& rows, Token first) const {
    return {ring, at(rows, first), rows.row_stride};
  }

  // Loads the rows before a segment.
  TERCET_DEVICE void begin(const Inputs& p, const Segment& segment) {
    for_each_past_row(segment.start, [&](int tap, int row) {
      const Token in_state{segment.document, p.state_row(row, segment.whole.start)};
      const bool inside = row >= segment.whole.start;
      const T* from = inside ? at(p.x, {segment.whole.batch, row}) : at(p.initial, in_state);
      Packed bits{};
      if (inside || p.initial) bits = gpu::load_packed<kChannels>(from);
      x[tap] = gpu::widen<T, kChannels>(bits);
    });
  }

  // The newest token's output, before the activation.
  [[nodiscard]] TERCET_DEVICE Row convolve() const {
    Row z = bias;
    for_each_tap([&](int tap) { add_product(z, weight[tap], x[tap]); });
    return z;
  }

  static TERCET_DEVICE void add_product(Row& sum, const Row& a, const Row& b) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sum[c] += a[c] * b[c];
  }

 private:
  using Packed = gpu::Packed<T, kChannels>;
};

}  // namespace tercet::causal_conv
