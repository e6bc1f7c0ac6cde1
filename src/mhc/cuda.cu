// mHC on any card, for any stream count, width and type: plain fp32 FMA, one pass for each formula.
// Mixing gives a block one token. The products with phi give a thread a few tokens or rows at once,
// so that each value it loads is used several times.
#include <algorithm>

#include "mhc/passes.cuh"

namespace tercet::mhc {
namespace {

using namespace gpu;

constexpr int kGroup = 8;  // tokens or rows
constexpr int kProjectedTokens = 4;
constexpr int kMaxRuns = 16;

template <class T>
TERCET_DEVICE float element(const Rows& rows, int token, int stream, int channel) {
  return static_cast<float>(rows.at<const T>({0, token}, stream)[channel]);
}

// Sets a vector to start(channel) plus the sum over a token's streams of weight(i) from[i].
template <class T, class Start, class Weight>
TERCET_DEVICE void combine(const Sizes& p, const Rows& from, T* to, Start start, Weight weight) {
  for (int channel = thread_index(); channel < p.width; channel += kPassThreads) {
    float sum = start(channel);
#pragma unroll 4
    for (int i = 0; i < p.streams; ++i) {
      sum += weight(i) * element<T>(from, block_index(), i, channel);
    }
    to[channel] = static_cast<T>(sum);
  }
}

// to[i] = vector . streams[i], a warp for each.
template <class T>
TERCET_DEVICE void dot_with_streams(const Sizes& p, const T* vector, const Rows& streams,
                                    float* to) {
  for (int i = warp_index(); i < p.streams; i += kPassWarps) {
    float sum = 0;
    for_each_element(
        p.width, [&](float a, float b) { sum += a * b; }, vector,
        streams.at<const T>({0, block_index()}, i));
    sum = sum_lanes(sum);
    if (lane_index() == 0) to[i] = sum;
  }
}

struct Zero {
  TERCET_DEVICE float operator()(int /*channel*/) const { return 0; }
};

template <class T>
__global__ void __launch_bounds__(kPassThreads) post(const __grid_constant__ PostParams p) {
  const int token = block_index(), n = p.streams;
  for (int j = 0; j < n; ++j) {
    const float h_post = p.branch.h_post[int64_t{token} * n + j];
    combine(
        p, p.x, p.y.at<T>({0, token}, j),
        [&](int channel) { return h_post * element<T>(p.branch.h_out, token, 0, channel); },
        [&](int i) { return p.branch.mix(token, n, i, j); });
  }
}

template <class T>
__global__ void __launch_bounds__(kPassThreads)
    post_backward(const __grid_constant__ PostBackwardParams p) {
  const int token = block_index(), n = p.streams;
  const int64_t first = int64_t{token} * n;
  for (int i = 0; i < n; ++i) {
    combine(p, p.d_y, p.d_x.at<T>({0, token}, i), Zero{},
            [&](int j) { return p.branch.mix(token, n, i, j); });
    if (!p.d_branch.h_res) continue;
    dot_with_streams(p, p.x.at<const T>({0, token}, i), p.d_y, p.d_branch.h_res + (first + i) * n);
  }
  combine(p, p.d_y, p.d_branch.h_out.at<T>({0, token}), Zero{},
          [&](int j) { return p.branch.h_post[first + j]; });
  dot_with_streams(p, p.branch.h_out.at<const T>({0, token}), p.d_y, p.d_branch.h_post + first);
}

// A warp takes a few tokens and a group of rows. A block's warps share the rows.
template <class T>
__global__ void __launch_bounds__(kPassThreads)
    project(const __grid_constant__ PreParams p, float* sums) {
  const int rows = p.rows(), groups = ceil_div(rows, kGroup);
  const int first_row = block_index() % groups * kGroup;
  const int first = (block_index() / groups * kPassWarps + warp_index()) * kProjectedTokens;
  if (first >= p.tokens) return;
  float m[kProjectedTokens][kGroup] = {}, squares[kProjectedTokens] = {};
  for (int stream = 0; stream < p.streams; ++stream) {
#pragma unroll 2
    for (int channel = lane_index(); channel < p.width; channel += kWarpThreads) {
      float phi[kGroup];
#pragma unroll
      for (int k = 0; k < kGroup; ++k) {
        phi[k] = p.phi[int64_t{min(first_row + k, rows - 1)} * p.columns() +
                       (stream * p.width + channel)];
      }
#pragma unroll
      for (int t = 0; t < kProjectedTokens; ++t) {
        const float u = element<T>(p.u, min(first + t, p.tokens - 1), stream, channel);
        squares[t] += u * u;
#pragma unroll
        for (int k = 0; k < kGroup; ++k) m[t][k] += phi[k] * u;
      }
    }
  }
#pragma unroll
  for (int t = 0; t < kProjectedTokens; ++t) {
    const auto write = [&](float own, int row, bool wanted) {
      const float sum = sum_lanes(own);
      if (!wanted || lane_index() != 0 || first + t >= p.tokens) return;
      sums[int64_t{first + t} * (rows + 1) + row] = sum;
    };
    write(squares[t], rows, first_row == 0);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) write(m[t][k], first_row + k, first_row + k < rows);
  }
}

template <class T>
__global__ void __launch_bounds__(kPassThreads) collapse(const __grid_constant__ PreParams p) {
  const float* weights = p.collapse_weights() + int64_t{block_index()} * p.streams;
  combine(p, p.u, p.out.h_in.at<T>({0, block_index()}), Zero{}, [&](int i) { return weights[i]; });
}

template <class T>
__global__ void __launch_bounds__(kPassThreads)
    collapse_backward(const __grid_constant__ PreBackwardParams p, float* dots) {
  dot_with_streams(p, p.d_out.h_in.at<const T>({0, block_index()}), p.u,
                   dots + int64_t{block_index()} * p.streams);
}

// A thread's column of phi, and which of that column's items its block takes.
struct Column {
  int index, stream, channel, item;

  static int64_t blocks(const Sizes& p, int items) {
    return int64_t{ceil_div(p.columns(), kPassThreads)} * items;
  }

  explicit TERCET_DEVICE Column(const Sizes& p)
      : index(block_index() % ceil_div(p.columns(), kPassThreads) * kPassThreads + thread_index()),
        stream(index / p.width),
        channel(index % p.width),
        item(block_index() / ceil_div(p.columns(), kPassThreads)) {}
};

// An item is a group of tokens.
template <class T>
__global__ void __launch_bounds__(kPassThreads)
    stream_gradients(const __grid_constant__ PreBackwardParams p, GateGradients g, Rows d_u) {
  const Column column(p);
  if (column.index >= p.columns()) return;
  const int first = column.item * kGroup, rows = p.rows();
  const auto token_at = [&](int t) { return min(first + t, p.tokens - 1); };
  float sums[kGroup];
#pragma unroll
  for (int t = 0; t < kGroup; ++t) {
    const int token = token_at(t);
    const float* factors = g.factors + int64_t{token} * g.factor_pitch;
    sums[t] = factors[column.stream] * element<T>(p.d_out.h_in, token, 0, column.channel) +
              factors[p.streams] * element<T>(p.u, token, column.stream, column.channel);
    if (p.d_out.streams) {
      sums[t] += element<T>(p.d_out.streams, token, column.stream, column.channel);
    }
  }
#pragma unroll 4
  for (int row = 0; row < rows; ++row) {
    const float phi = p.phi[int64_t{row} * p.columns() + column.index];
#pragma unroll
    for (int t = 0; t < kGroup; ++t) sums[t] += phi * g.d_m[int64_t{token_at(t)} * rows + row];
  }
#pragma unroll
  for (int t = 0; t < kGroup; ++t) {
    if (first + t >= p.tokens) break;
    d_u.at<T>({0, first + t}, column.stream)[column.channel] = static_cast<T>(sums[t]);
  }
}

// An item is a group of rows over a run of tokens.
template <class T>
__global__ void __launch_bounds__(kPassThreads)
    phi_gradients(const __grid_constant__ PreBackwardParams p, const float* d_m,
                  PartialSums d_phi) {
  const Column column(p);
  if (column.index >= p.columns()) return;
  const int rows = p.rows(), groups = ceil_div(rows, kGroup);
  const int first_row = column.item % groups * kGroup, run = column.item / groups;
  float sums[kGroup] = {};
#pragma unroll 4
  for (int token = run; token < p.tokens; token += d_phi.parts) {
    const float u = element<T>(p.u, token, column.stream, column.channel);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      sums[k] += u * d_m[int64_t{token} * rows + min(first_row + k, rows - 1)];
    }
  }
#pragma unroll
  for (int k = 0; k < kGroup; ++k) {
    if (first_row + k >= rows) break;
    d_phi.part(run)[int64_t{first_row + k} * p.columns() + column.index] = sums[k];
  }
}

}  // namespace

void post_cuda(const PostParams& p, Launch& launch) {
  if (launch.planning()) return;
  with_float_type(p.dtype,
                  [&]<class T>() { enqueue(launch, post<T>, {p.tokens, kPassThreads}, p); });
}

void post_backward_cuda(const PostBackwardParams& p, Launch& launch) {
  if (launch.planning()) return;
  with_float_type(
      p.dtype, [&]<class T>() { enqueue(launch, post_backward<T>, {p.tokens, kPassThreads}, p); });
}

void pre_cuda(const PreParams& p, Launch& launch) {
  const int pitch = p.rows() + 1;
  const PartialSums sums = PartialSums::take(launch, 1, int64_t{p.tokens} * pitch);
  const int64_t blocks =
      int64_t{ceil_div(p.tokens, kPassWarps * kProjectedTokens)} * ceil_div(p.rows(), kGroup);
  if (p.merges) post_cuda(p.post(), launch);
  with_float_type(p.dtype, [&]<class T>() {
    if (!launch.planning()) enqueue(launch, project<T>, {blocks, kPassThreads}, p, sums.data);
    enqueue_gates(p, sums, pitch, launch);
    if (!launch.planning()) enqueue(launch, collapse<T>, {p.tokens, kPassThreads}, p);
  });
}

void pre_backward_cuda(const PreBackwardParams& p, Launch& launch) {
  const GateGradients g = GateGradients::take(p, launch);
  const Rows d_u = p.take_d_u(launch);
  const int runs = std::min(ceil_div(p.tokens, kWarpThreads), kMaxRuns);
  const PartialSums d_phi = PartialSums::take(launch, runs, int64_t{p.rows()} * p.columns());
  with_float_type(p.dtype, [&]<class T>() {
    if (!launch.planning())
      enqueue(launch, collapse_backward<T>, {p.tokens, kPassThreads}, p, g.dots);
    enqueue_gates_backward(p, g, launch);
    if (launch.planning()) return;
    enqueue(launch, stream_gradients<T>,
            {Column::blocks(p, ceil_div(p.tokens, kGroup)), kPassThreads}, p, g, d_u);
    enqueue(launch, phi_gradients<T>,
            {Column::blocks(p, runs * ceil_div(p.rows(), kGroup)), kPassThreads}, p, g.d_m, d_phi);
  });
  enqueue_totals(p, g, d_phi, {}, launch);
  if (p.merges) post_backward_cuda(p.post(d_u), launch);
}

}  // namespace tercet::mhc
