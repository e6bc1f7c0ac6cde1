// The gated RMSNorm for every GPU, forward and backward. Memory bounds both.
//
// In the narrow kernels, a head is at most 512 bytes. A power of two of lanes share it, 16 bytes
// each, and a thread issues the loads of several heads before it uses any. The backward keeps the
// weight's gradient in registers over all of a block's heads, and recomputes the norm.
//
// The general kernels take any width and alignment: a warp reads each head twice.
#include <algorithm>
#include <bit>

#include "cuda/elementwise.cuh"
#include "gated_rms_norm/params.h"

namespace tercet::gated_rms_norm {
namespace {

using namespace gpu;

constexpr int kForwardHeads = 4;  // in flight in each thread
constexpr int kBackwardHeads = 3;
constexpr int kBackwardBlocks = 2;  // on each multiprocessor

// A thread's channels of one vector.
template <class T>
struct Place {
  Token token{};
  int head = 0;
  int channel = 0;

  Place() = default;
  TERCET_DEVICE Place(const Inputs& p, unsigned vector, int first_channel) {
    const unsigned index = vector / p.heads, batch = index / p.tokens.length;
    token = {static_cast<int>(batch), static_cast<int>(index - batch * p.tokens.length)};
    head = static_cast<int>(vector - index * p.heads);
    channel = first_channel;
  }

  TERCET_DEVICE T* in(const Rows& rows) const { return rows.at<T>(token, head) + channel; }
};

struct Activation {
  float value, slope;

  TERCET_DEVICE Activation(const Inputs& p, float gate) {
    const float sigmoid = fast_sigmoid(gate);
    value = p.silu ? gate * sigmoid : sigmoid;
    slope = value * (1 - sigmoid) + (p.silu ? sigmoid : 0);
  }
};

TERCET_DEVICE float mean(const Inputs& p, float sum) {
  return __fdividef(sum, static_cast<float>(p.width));
}
TERCET_DEVICE float inverse_rms(const Inputs& p, float squares) {
  return rsqrtf(mean(p, squares) + p.eps);
}

// The lanes that share a vector in a narrow kernel. Those past its width hold zeros.
template <class T>
struct Team {
  static constexpr int kCount = kWide<T>;
  using Row = Floats<kCount>;

  int lanes, channel;
  int index, per_block;
  bool has_channels;
  Row weight;

  TERCET_DEVICE Team(const Inputs& p, int lanes_log2)
      : lanes(1 << lanes_log2),
        channel((thread_index() & (lanes - 1)) * kCount),
        index(thread_index() >> lanes_log2),
        per_block(kPassThreads >> lanes_log2),
        has_channels(channel < p.width) {
    if (!has_channels) return;
#pragma unroll
    for (int c = 0; c < kCount; ++c) weight[c] = p.weight[channel + c];
  }

  [[nodiscard]] TERCET_DEVICE float sum(float x) const {
#pragma unroll
    for (int step = 1; step < kWarpThreads; step *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, x, step);
      x += step < lanes ? other : 0;
    }
    return x;
  }

  [[nodiscard]] TERCET_DEVICE float dot(const Row& a, const Row& b) const {
    float own = 0;
#pragma unroll
    for (int c = 0; c < kCount; ++c) own += a[c] * b[c];
    return sum(own);
  }
};

// The inputs of one vector, still packed, so that loading does not wait for them.
template <class T>
struct Loaded {
  Place<T> place;
  bool live = false;
  uint4 x{}, gate{}, d_out{};

  TERCET_DEVICE void load(const Inputs& p, const Team<T>& team, int vector) {
    place = {p, static_cast<unsigned>(vector), team.channel};
    live = team.has_channels && vector < p.vectors();
    if (live) x = load_packed<kWide<T>>(place.in(p.x));
    if (live) gate = load_packed<kWide<T>>(place.in(p.gate));
  }
};

template <class T>
__global__ void __launch_bounds__(kPassThreads) normalize_narrow(ForwardParams p, int lanes_log2) {
  constexpr int kCount = kWide<T>;
  const Team<T> team(p, lanes_log2);
  Loaded<T> heads[kForwardHeads];
#pragma unroll
  for (int i = 0; i < kForwardHeads; ++i) {
    heads[i].load(p, team, (block_index() * kForwardHeads + i) * team.per_block + team.index);
  }
#pragma unroll
  for (const Loaded<T>& head : heads) {
    Floats<kCount> x = widen<T, kCount>(head.x);
    const Floats<kCount> gate = widen<T, kCount>(head.gate);
    const float r = inverse_rms(p, team.dot(x, x));
#pragma unroll
    for (int c = 0; c < kCount; ++c) x[c] *= r * team.weight[c] * Activation(p, gate[c]).value;
    if (head.live) store_floats(head.place.in(p.out), x);
  }
}

template <class T, int kCount>
TERCET_DEVICE void differentiate_head(const BackwardParams& p, const Team<T>& team,
                                      const Loaded<T>& head, Floats<kCount>& d_weight) {
  Floats<kCount> n = widen<T, kCount>(head.x), gate = widen<T, kCount>(head.gate);
  Floats<kCount> u = widen<T, kCount>(head.d_out);
  const float squares = team.dot(n, n);
  const float r = head.live ? inverse_rms(p, squares) : 0;  // eps may be 0
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    const Activation active(p, gate[c]);
    n[c] *= r;
    const float d_scale = u[c] * n[c];
    d_weight[c] += d_scale * active.value;
    gate[c] = d_scale * team.weight[c] * active.slope;
    u[c] *= team.weight[c] * active.value;
  }
  if (head.live) store_floats(head.place.in(p.d_gate), gate);
  const float along = mean(p, team.dot(u, n));
#pragma unroll
  for (int c = 0; c < kCount; ++c) u[c] = r * (u[c] - n[c] * along);
  if (head.live) store_floats(head.place.in(p.d_x), u);
}

// Leaves the weight's gradient in sums[block][width].
template <class T>
__global__ void __launch_bounds__(kPassThreads, kBackwardBlocks)
    differentiate_narrow(BackwardParams p, int lanes_log2, float* sums) {
  constexpr int kCount = kWide<T>;
  __shared__ float by_team[kPassThreads * kCount];
  const Team<T> team(p, lanes_log2);
  const int per_step = kBackwardHeads * team.per_block;
  const int stride = static_cast<int>(gridDim.x) * per_step;
  Floats<kCount> d_weight;
  for (int first = block_index() * per_step; first < p.vectors(); first += stride) {
    Loaded<T> heads[kBackwardHeads];
#pragma unroll
    for (int i = 0; i < kBackwardHeads; ++i) {
      heads[i].load(p, team, first + i * team.per_block + team.index);
      if (heads[i].live) heads[i].d_out = load_packed<kCount>(heads[i].place.in(p.d_out));
    }
#pragma unroll
    for (const Loaded<T>& head : heads) differentiate_head(p, team, head, d_weight);
  }

#pragma unroll
  for (int c = 0; c < kCount; ++c) by_team[thread_index() * kCount + c] = d_weight[c];
  __syncthreads();
  if (thread_index() >= p.width) return;
  float total = 0;
  for (int i = 0; i < team.per_block; ++i) {
    total += by_team[i * team.lanes * kCount + thread_index()];
  }
  sums[block_index() * p.width + thread_index()] = total;
}

template <class T>
__global__ void __launch_bounds__(kPassThreads) normalize_general(ForwardParams p) {
  if (warp_in_grid() >= p.vectors()) return;
  const Place<T> place(p, static_cast<unsigned>(warp_in_grid()), 0);
  const T *x = place.in(p.x), *gate = place.in(p.gate);
  float squares = 0;
  for (int c = lane_index(); c < p.width; c += kWarpThreads) {
    const auto value = static_cast<float>(x[c]);
    squares += value * value;
  }
  const float r = inverse_rms(p, sum_lanes(squares));
  for (int c = lane_index(); c < p.width; c += kWarpThreads) {
    const float scale = r * p.weight[c] * Activation(p, static_cast<float>(gate[c])).value;
    place.in(p.out)[c] = static_cast<T>(static_cast<float>(x[c]) * scale);
  }
}

// Leaves the weight's gradient in sums[warp][width].
template <class T>
__global__ void __launch_bounds__(kPassThreads)
    differentiate_general(BackwardParams p, float* sums) {
  sums += warp_in_grid() * p.width;
  for (int c = lane_index(); c < p.width; c += kWarpThreads) sums[c] = 0;
  for (int64_t vector = warp_in_grid(); vector < p.vectors(); vector += gridDim.x * kPassWarps) {
    const Place<T> place(p, static_cast<unsigned>(vector), 0);
    const auto for_each_channel = [&](auto visit) {
      for (int c = lane_index(); c < p.width; c += kWarpThreads) {
        const auto read = [&](const Rows& rows) { return static_cast<float>(place.in(rows)[c]); };
        visit(c, read(p.x), Activation(p, read(p.gate)), read(p.d_out));
      }
    };
    float squares = 0, products = 0;
    for_each_channel([&](int c, float x, Activation active, float d_out) {
      squares += x * x;
      products += d_out * p.weight[c] * active.value * x;
    });
    const float r = inverse_rms(p, sum_lanes(squares)), along = r * mean(p, sum_lanes(products));
    for_each_channel([&](int c, float x, Activation active, float d_out) {
      const float n = r * x, weighted = d_out * p.weight[c];
      place.in(p.d_x)[c] = static_cast<T>(r * (weighted * active.value - n * along));
      place.in(p.d_gate)[c] = static_cast<T>(weighted * n * active.slope);
      sums[c] += d_out * n * active.value;
    });
  }
}

// The base-2 logarithm of a team's lanes, or -1 if the narrow kernels cannot take these tensors.
int team_lanes_log2(const Inputs& p, std::initializer_list<Rows> more) {
  const auto aligned = [&](const Rows& rows) { return rows.aligned(p.dtype); };
  const int bytes = p.width * size_bytes(p.dtype);
  const bool narrow = bytes % 16 == 0 && bytes <= 16 * kWarpThreads && aligned(p.x) &&
                      aligned(p.gate) && std::ranges::all_of(more, aligned);
  return narrow ? static_cast<int>(std::bit_width(static_cast<unsigned>(bytes / 16 - 1))) : -1;
}

}  // namespace

void forward_gpu(const ForwardParams& p, Launch& launch) {
  if (launch.planning()) return;
  const int lanes_log2 = team_lanes_log2(p, {p.out});
  with_float_type(p.dtype, [&]<class T>() {
    if (lanes_log2 < 0) return enqueue(launch, normalize_general<T>, warp_each(p.vectors()), p);
    const int blocks = ceil_div(p.vectors(), kForwardHeads * (kPassThreads >> lanes_log2));
    enqueue(launch, normalize_narrow<T>, {blocks, kPassThreads}, p, lanes_log2);
  });
}

void backward_gpu(const BackwardParams& p, Launch& launch) {
  const int lanes_log2 = team_lanes_log2(p, {p.d_out, p.d_x, p.d_gate});
  const bool narrow = lanes_log2 >= 0;
  const int per_step = narrow ? kBackwardHeads * (kPassThreads >> lanes_log2) : kPassWarps;
  const int blocks =
      std::min(ceil_div(p.vectors(), per_step), kBackwardBlocks * launch.multiprocessors());
  const int rows = narrow ? blocks : blocks * kPassWarps;
  float* sums = launch.take<float>(int64_t{rows} * p.width);
  if (launch.planning()) return;
  with_float_type(p.dtype, [&]<class T>() {
    if (narrow) {
      enqueue(launch, differentiate_narrow<T>, {blocks, kPassThreads}, p, lanes_log2, sums);
    } else {
      enqueue(launch, differentiate_general<T>, {blocks, kPassThreads}, p, sums);
    }
  });
  write_column_sums(launch, p, sums, rows, p.width);
}

}  // namespace tercet::gated_rms_norm
