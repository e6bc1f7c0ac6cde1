// The passes that need no phi: post, its backward, and the collapse's. A thread loads 16 bytes of
// every vector of a token before it uses any, and several blocks share an SM.
//
// The collapse's backward takes the tokens last to first, between passes that go first to last, so
// each finds in L2 what the one before read last.
#include "mhc/sm90/mixing.cuh"

namespace tercet::mhc {
namespace sm90 {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpThreads;
constexpr int kSpan = kThreads * kChunkChannels;
constexpr int kBackwardBlocks = 512 / kThreads;  // on one SM, which allows 128 registers
constexpr int kDotBlocks = 1024 / kThreads;      // and 64

struct Place {
  int token;
  int channel;

  // The forward has no sums over channels, so its blocks take one span each.
  static Grid grid(const Sizes& p) {
    return {int64_t{p.tokens} * ceil_div(p.width, kSpan), kThreads};
  }
  static TERCET_DEVICE Place in_grid(const Sizes& p) {
    const int spans = ceil_div(p.width, kSpan);
    return {block_index() / spans, block_index() % spans * kSpan + thread_index() * kChunkChannels};
  }

  [[nodiscard]] TERCET_DEVICE Chunk* in(const Rows& rows, int stream = 0) const {
    return reinterpret_cast<Chunk*>(rows.at<uint16_t>({0, token}, stream) + channel);
  }

  TERCET_DEVICE void store(const Chunk& chunk, const Rows& rows, int stream = 0) const {
    store_streaming(in(rows, stream), chunk);
  }

  template <int kCount>
  TERCET_DEVICE void load_streams(const Rows& rows, Chunk (&to)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) to[i] = *in(rows, i);
  }
};

TERCET_DEVICE Mixing load_mixing(const Branch& branch, int64_t token) {
  Mixing mixing;
#pragma unroll
  for (int i = 0; i < kSources; ++i) {
    float4 row{i == 0 ? 1.0F : 0, i == 1 ? 1.0F : 0, i == 2 ? 1.0F : 0, i == 3 ? 1.0F : 0};
    if (i == kStreams) {
      row = reinterpret_cast<const float4*>(branch.h_post)[token];
    } else if (branch.h_res) {
      row = reinterpret_cast<const float4*>(branch.h_res)[token * kStreams + i];
    }
    memcpy(mixing.weights[i], &row, sizeof row);
  }
  return mixing;
}

// Returns, in thread k, the block's sum of values[k].
template <int kCount>
TERCET_DEVICE float sum_over_block(float (&values)[kCount]) {
  __shared__ float warp_sums[kWarps][kCount];
  sum_and_spread<2, 1, kCount>(values);
#pragma unroll
  for (int k = 0; k < kCount / 4; ++k) {
#pragma unroll
    for (int step = 4; step < kWarpThreads; step *= 2) {
      values[k] += __shfl_xor_sync(kAllLanes, values[k], step);
    }
    if (lane_index() < 4) warp_sums[warp_index()][lane_index() * (kCount / 4) + k] = values[k];
  }
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (const auto& own : warp_sums) sum += own[thread_index() % kCount];
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads) post(const __grid_constant__ PostParams p) {
  const Place place = Place::in_grid(p);
  if (place.channel >= p.width) return;
  Chunk sources[kSources];
  place.load_streams(p.x, sources);
  sources[kStreams] = *place.in(p.branch.h_out);
  const Mixing mixing = load_mixing(p.branch, place.token);
#pragma unroll
  for (int j = 0; j < kStreams; ++j) place.store(merged<T>(mixing, sources, j), p.y, j);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    post_backward(const __grid_constant__ PostBackwardParams p) {
  Place place{block_index(), thread_index() * kChunkChannels};
  const Mixing mixing = load_mixing(p.branch, place.token);
  float d_mixing[kUsualMixing] = {};
#pragma unroll 1
  for (; place.channel < p.width; place.channel += kSpan) {
    Chunk sources[kSources], d_y[kStreams];
    place.load_streams(p.d_y, d_y);
    place.load_streams(p.x, sources);
    sources[kStreams] = *place.in(p.branch.h_out);
    merge_backward<T>(
        mixing, [&](int j, int k) { return unpack<T>(d_y[j].pairs[k]); }, sources, d_mixing);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) place.store(sources[i], p.d_x, i);
    place.store(sources[kStreams], p.d_branch.h_out);
  }
  const float sum = sum_over_block(d_mixing);
  if (thread_index() < kUsualMixing) store_d_mixing(p.d_branch, place.token, thread_index(), sum);
}

// The dots dh_in . u[i], and from them the pre rows' gradients. The first blocks meanwhile take the
// other rows' back through Sinkhorn, whose long chain of short steps would leave the card idle.
template <class T>
__global__ void __launch_bounds__(kThreads, kDotBlocks)
    collapse_backward(const __grid_constant__ PreBackwardParams p, GateGradients gradients,
                      SplitRowGradients* d_m, float* scratch) {
  auto* factors = reinterpret_cast<Factors*>(gradients.factors);
  const auto keep_for = [d_m](int token) {
    return [&own = d_m[token]](int row, float value) { own.set(row, value); };
  };
  const int gate_blocks = ceil_div(p.tokens, kThreads);
  if (block_index() < gate_blocks) {
    const int token = block_index() * kThreads + thread_index();
    if (token >= p.tokens) return;
    for (int row = p.rows(); row < kUsualRows; ++row) d_m[token].set(row, 0);
    Gates<kStreams> gates(p, token, {scratch + token, p.tokens});
    factors[token].shares[1] =
        p.head ? 0 : gates.mixing_backward(p.d_out, gradients, keep_for(token));
    return;
  }
  Place place{p.tokens - 1 - (block_index() - gate_blocks), thread_index() * kChunkChannels};
  float sums[kStreams] = {};
#pragma unroll 1
  for (; place.channel < p.width; place.channel += kSpan) {
    Chunk u[kStreams];
    place.load_streams(p.u, u);
    const Chunk d_h_in = *place.in(p.d_out.h_in);
#pragma unroll
    for (int k = 0; k < kChunkChannels / 2; ++k) {
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        sums[i] = add_dot(unpack<T>(u[i].pairs[k]), unpack<T>(d_h_in.pairs[k]), sums[i]);
      }
    }
  }
  const float dot = sum_over_block(sums);
  if (warp_index() > 0) return;
  Gates<kStreams> gates(p, place.token, {});
  float d_alpha = 0;
  if (const int stream = lane_index(); stream < kStreams) {
    d_alpha = gates.pre_backward(p.d_out, gradients, keep_for(place.token), stream, dot);
    gradients.dots[int64_t{place.token} * kStreams + stream] = dot;
  }
  d_alpha = sum_lanes<kStreams>(d_alpha);
  if (lane_index() == 0) factors[place.token].shares[0] = gates.finish_pre(gradients, d_alpha);
}

}  // namespace

void enqueue_weight_gradients(const PreBackwardParams& p, const GateGradients& gradients,
                              SplitRowGradients* d_m, Launch& launch) {
  auto* scratch = launch.take<float>(int64_t{p.tokens} * gate_scratch_floats(p, true));
  if (launch.planning()) return;
  with_half_type(p.dtype, [&]<class T>() {
    enqueue(launch, collapse_backward<T>,
            {int64_t{p.tokens} + ceil_div(p.tokens, kThreads), kThreads}, p, gradients, d_m,
            scratch);
  });
}

}  // namespace sm90

void post_sm90(const PostParams& p, Launch& launch) {
  using namespace sm90;
  if (launch.planning()) return;
  with_half_type(p.dtype, [&]<class T>() { enqueue(launch, post<T>, Place::grid(p), p); });
}

void post_backward_sm90(const PostBackwardParams& p, Launch& launch) {
  using namespace sm90;
  if (launch.planning()) return;
  with_half_type(p.dtype,
                 [&]<class T>() { enqueue(launch, post_backward<T>, {p.tokens, kThreads}, p); });
}

}  // namespace tercet::mhc
