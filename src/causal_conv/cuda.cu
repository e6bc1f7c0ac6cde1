// The causal convolution for every GPU, forward and backward. Memory bounds both.
//
// A thread owns 16 bytes of channels and walks one run of tokens, with the weights and the latest
// tokens in fp32 registers, so each element is loaded and converted once. It keeps seven rows of
// each input in flight with cp.async. The runs are as long as fills the card exactly once.
//
// The backward recomputes the activation. It walks `width - 1` rows past its run, to finish the
// gradients of the run's last tokens, and leaves its sums for the parameters in the workspace.
#include "causal_conv/window.cuh"

namespace tercet::causal_conv {
namespace {

using namespace gpu;

constexpr int kForwardBlocks = 4;  // on each multiprocessor
constexpr int kBackwardBlocks = 2;
constexpr int kShortestRun = 32;  // below which the rows before a run, and its sums, cost too much

template <class F, bool kSilu>
__global__ void __launch_bounds__(kThreads, kForwardBlocks) convolve(ForwardParams p, Runs runs) {
  using Row = F::Row;
  __shared__ typename RowQueue<F>::Ring ring;
  Window<F> window(p);
  if (window.channel >= p.channels || window.run >= runs.count()) return;

  runs.for_each_outsider(window.run, [&](Token token) { window.store(p.out, token, {}); });
  runs.for_each_segment(window.run, [&](const Segment& segment) {
    const Token first{segment.whole.batch, segment.start};
    auto* out = window.at(p.out, first);
    const auto step = [&](int /*index*/, const Row& x) {
      shift_in(window.x, x);
      Row z = window.convolve();
#pragma unroll
      for (float& value : z.values) value *= kSilu ? fast_sigmoid(value) : 1;
      store_floats(out, z);
      out += p.out.row_stride;
    };
    stream_rows<F>(
        segment.end - segment.start, [&] { window.begin(p, segment); }, step,
        window.queue(ring, p.x, first));
    if (!p.final || !segment.last()) return;
    window.for_each_past_row(segment.end, [&](int tap, int row) {
      window.store(p.final, {segment.document, p.state_row(row, segment.end)}, window.x[tap]);
    });
  });
}

template <class F, bool kSilu>
struct Backward {
  using Row = F::Row;
  using Ring = RowQueue<F>::Ring;
  static constexpr int kTaps = F::kTaps;

  Window<F> window;
  Row d_weight[kTaps], d_bias;

  TERCET_DEVICE void walk(const BackwardParams& p, const Segment& segment, Ring (&rings)[2]) {
    const Token first{segment.whole.batch, segment.start};
    const int reach = p.reach(segment), width = kTaps - window.first_tap;
    Row d_x[kTaps];  // of the window's tokens

    const auto store_gradient = [&](int row, const Row& gradient) {
      if (row >= segment.start) {
        window.store(p.d_x, {first.batch, row}, gradient);
      } else if (p.d_initial && segment.first() && row > segment.start - width) {
        window.store(p.d_initial, {segment.document, p.state_row(row, segment.start)}, gradient);
      }
    };
    const auto step = [&](int index, const Row& x, Row d_z) {
      shift_in(window.x, x);
      shift_in(d_x, {});
      if constexpr (kSilu) {
        const Row z = window.convolve();
#pragma unroll
        for (int c = 0; c < F::kChannels; ++c) d_z[c] *= silu_slope(z[c], fast_sigmoid(z[c]));
      }
      window.for_each_tap([&](int tap) { window.add_product(d_x[tap], window.weight[tap], d_z); });
      if (first.row + index < segment.end) add_to_sums(d_z);
      store_gradient(first.row + index - (kTaps - 1), d_x[0]);
    };
    stream_rows<F>(
        reach - first.row, [&] { window.begin(p, segment); }, step,
        window.queue(rings[0], p.x, first), window.queue(rings[1], p.d_out, first));

#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) {
      const int row = reach - kTaps + tap;
      if (row >= segment.end) continue;
      if (p.d_final && tap > window.first_tap) {
        add(d_x[tap], window.load(p.d_final, {segment.document, p.state_row(row, reach)}));
      }
      store_gradient(row, d_x[tap]);
    }
  }

  TERCET_DEVICE void add_to_sums(const Row& d_z) {
    window.for_each_tap([&](int tap) { window.add_product(d_weight[tap], window.x[tap], d_z); });
    add(d_bias, d_z);
  }

  static TERCET_DEVICE void add(Row& sum, const Row& term) {
#pragma unroll
    for (int c = 0; c < F::kChannels; ++c) sum[c] += term[c];
  }
};

template <class F, bool kSilu>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    differentiate(BackwardParams p, Runs runs, float* sums) {
  __shared__ typename RowQueue<F>::Ring rings[2];
  Backward<F, kSilu> pass{Window<F>(p)};
  const Window<F>& window = pass.window;
  if (window.channel >= p.channels || window.run >= runs.count()) return;

  runs.for_each_outsider(window.run, [&](Token token) { window.store(p.d_x, token, {}); });
  runs.for_each_segment(window.run, [&](const Segment& segment) { pass.walk(p, segment, rings); });
  sums += int64_t{window.run} * p.sums_per_run() + window.channel;
  window.for_each_tap([&](int tap) {
    store_floats(sums + (tap - window.first_tap) * p.channels, pass.d_weight[tap]);
  });
  store_floats(sums + p.width * p.channels, pass.d_bias);
}

// Calls function.operator()<Form, kSilu>() with the fastest form that takes these tensors.
template <class Function>
void with_form(const Inputs& p, std::initializer_list<Rows> more, Function function) {
  const auto aligned = [&](const Rows& rows) { return rows.aligned(p.dtype); };
  const bool tuned = p.width == kTunedWidth && p.channels * size_bytes(p.dtype) % 16 == 0 &&
                     p.weight.aligned(DType::kFloat32) && aligned(p.x) && aligned(p.initial) &&
                     std::ranges::all_of(more, aligned);
  const auto with_activation = [&]<class F>() {
    p.silu ? function.template operator()<F, true>() : function.template operator()<F, false>();
  };
  with_float_type(p.dtype, [&]<class T>() {
    tuned ? with_activation.template operator()<Form<T, true>>()
          : with_activation.template operator()<Form<T, false>>();
  });
}

// As many runs as the card holds at once. Documents shorter than a run each wait for memory anew,
// so they, as in decoding, are spread more thinly.
template <class F>
Runs runs_for(const Inputs& p, int resident_blocks) {
  const int tokens = p.documents.tokens.count();
  const int count = std::max(resident_blocks * kThreads / F::threads(p.channels), 1);
  const int shortest = std::min(tokens / std::max(p.documents.count, 1), kShortestRun);
  return {p.documents, std::max(tokens / count + 1, shortest)};
}

template <class F>
Grid grid_for(const Inputs& p, const Runs& runs) {
  return {ceil_div<int64_t>(int64_t{runs.count()} * F::threads(p.channels), kThreads), kThreads};
}

}  // namespace

void forward_gpu(const ForwardParams& p, Launch& launch) {
  if (launch.planning() || p.channels == 0) return;
  with_form(p, {p.out, p.final}, [&]<class F, bool kSilu>() {
    const Runs runs = runs_for<F>(p, kForwardBlocks * launch.multiprocessors());
    enqueue(launch, convolve<F, kSilu>, grid_for<F>(p, runs), p, runs);
  });
}

void backward_gpu(const BackwardParams& p, Launch& launch) {
  if (p.channels == 0) return;
  with_form(p, {p.d_out, p.d_final, p.d_x, p.d_initial}, [&]<class F, bool kSilu>() {
    const Runs runs = runs_for<F>(p, kBackwardBlocks * launch.multiprocessors());
    float* sums = launch.take<float>(int64_t{runs.count()} * p.sums_per_run());
    if (launch.planning()) return;
    enqueue(launch, differentiate<F, kSilu>, grid_for<F>(p, runs), p, runs, sums);
    write_column_sums(launch, p, sums, runs.count(), p.sums_per_run());
  });
}

}  // namespace tercet::causal_conv
