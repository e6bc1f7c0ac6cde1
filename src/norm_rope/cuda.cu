// The norm and RoPE for every GPU, forward and backward. Memory bounds both.
//
// A head has two sections, the rotary channels and the rest. In the wide kernels a lane takes 16
// bytes from the same place in each half of one section, so it holds whole pairs under either
// pairing, and only the norm's sums cross lanes. A team of lanes takes up to two heads of one
// token, which share their angles, and issues all its loads before it uses any. The backward
// recomputes the norm, and keeps the weight's gradient in registers over all of a block's heads.
//
// The general kernels take any width and alignment: a warp reads each head twice.
#include <algorithm>
#include <bit>

#include "cuda/elementwise.cuh"
#include "norm_rope/params.h"

namespace tercet::norm_rope {
namespace {

using namespace gpu;

constexpr int kForwardHeads = 2;   // in flight in each thread
constexpr int kForwardBlocks = 4;  // on each multiprocessor

// The same for the backward. A norm with a weight usually has a single head.
TERCET_HOST_DEVICE constexpr int backward_heads(bool weighted) { return weighted ? 1 : 2; }
TERCET_HOST_DEVICE constexpr int backward_blocks(bool weighted) { return weighted ? 3 : 2; }

TERCET_DEVICE float mean(const Inputs& p, float sum) {
  return __fdividef(sum, static_cast<float>(p.width));
}
TERCET_DEVICE float inverse_rms(const Inputs& p, float squares) {
  return rsqrtf(mean(p, squares) + p.eps);
}

// How a wide kernel's threads divide the heads. A job is up to `heads` heads of one token.
struct Teams {
  int lanes = 0;  // of a team; 0 if the wide kernels cannot take the tensors
  int heads = 0;
  int jobs_per_token = 0;
  int jobs = 0;

  Teams(const Inputs& p, int heads_per_job, std::initializer_list<Rows> operands)
      : heads(heads_per_job),
        jobs_per_token(ceil_div(p.heads, heads_per_job)),
        jobs(p.tokens.count() * jobs_per_token) {
    const int per_lane = 32 / size_bytes(p.dtype), needed = p.width / per_lane;
    const auto aligned = [&](const Rows& rows) { return rows.aligned(p.dtype); };
    if (p.width % per_lane == 0 && 2 * p.pairs % per_lane == 0 &&
        needed <= (p.normalize ? kWarpThreads : kPassThreads) &&
        std::ranges::all_of(operands, aligned)) {
      lanes = p.normalize ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(needed))) : needed;
    }
  }

  [[nodiscard]] TERCET_HOST_DEVICE int per_block() const { return kPassThreads / lanes; }
  [[nodiscard]] int blocks() const { return ceil_div(jobs, per_block()); }
};

// A lane's part of one head: still packed, so that loading does not wait for it.
struct Pieces {
  uint4 low{}, high{};
};

// A thread's place in its team, and its two pieces' places in a head.
template <class T>
class Lane {
 public:
  static constexpr int kCount = kWide<T>;
  using Values = Floats<2 * kCount>;

  TERCET_DEVICE Lane(const Inputs& p, const Teams& teams)
      : lanes_(teams.lanes), team_(thread_index() / teams.lanes) {
    const int own = (thread_index() - team_ * lanes_) * kCount;
    const int plain = p.width - 2 * p.pairs;
    active_ = own < p.width / 2 && team_ < teams.per_block();
    rotary_ = own < p.pairs;
    half_ = rotary_ ? p.pairs : plain / 2;
    const int first_plain = p.first_rotary == 0 ? 2 * p.pairs : 0;
    first_ = rotary_ ? p.first_rotary + own : first_plain + own - p.pairs;
  }

  [[nodiscard]] TERCET_DEVICE int team() const { return team_; }
  [[nodiscard]] TERCET_DEVICE bool active() const { return active_; }
  [[nodiscard]] TERCET_DEVICE bool rotary() const { return rotary_; }
  [[nodiscard]] TERCET_DEVICE int channel(int i) const {
    return first_ + (i < kCount ? i : half_ + i - kCount);
  }

  [[nodiscard]] TERCET_DEVICE Pieces load(const T* head) const {
    return {load_packed<kCount>(head + first_), load_packed<kCount>(head + first_ + half_)};
  }

  static TERCET_DEVICE Values widened(const Pieces& pieces) {
    const Floats<kCount> low = widen<T, kCount>(pieces.low), high = widen<T, kCount>(pieces.high);
    Values x;
    x.transform([&](float, int i) { return i < kCount ? low[i % kCount] : high[i % kCount]; });
    return x;
  }

  TERCET_DEVICE void store(T* head, const Values& x) const {
    Floats<kCount> low, high;
    low.transform([&](float, int i) { return x[i]; });
    high.transform([&](float, int i) { return x[kCount + i]; });
    store_floats(head + first_, low);
    store_floats(head + first_ + half_, high);
  }

  TERCET_DEVICE void weigh(const Inputs& p, Values& x) const {
    if (!active_) return;
    const Floats<kCount> low = load_floats<kCount>(p.weight + first_);
    const Floats<kCount> high = load_floats<kCount>(p.weight + first_ + half_);
    x.transform([&](float value, int i) { return value * (i < kCount ? low : high)[i % kCount]; });
  }

  // Over the team. Every lane of the warp must call it.
  [[nodiscard]] TERCET_DEVICE float sum(float x) const {
#pragma unroll
    for (int step = 1; step < kWarpThreads; step *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, x, step);
      x += step < lanes_ ? other : 0;
    }
    return x;
  }

 private:
  int lanes_, team_;
  int first_, half_;  // the low piece's channel, and the distance to the high one
  bool active_, rotary_;
};

// A lane's view of one job: where its heads lie, and the angles of its pairs.
template <class T>
class Job {
 public:
  static constexpr int kCount = kWide<T>;

  TERCET_DEVICE Job(const Inputs& p, const Teams& teams, const Lane<T>& lane, int number) {
    if (!lane.active() || number >= teams.jobs) return;
    const int index = number / teams.jobs_per_token;
    token_ = p.tokens[index];
    first_head_ = (number - index * teams.jobs_per_token) * teams.heads;
    heads_ = p.heads - first_head_;
    if (!lane.rotary()) return;
    // The first pairs of the lane's two halves of angles.
    const int place = lane.channel(0) - p.first_rotary;
    const int low = p.interleaved ? place / 2 : place;
    const int high = low + (p.interleaved ? p.pairs : kCount) / 2;
    const float *cos = p.cos.at<const float>(token_), *sin = p.sin.at<const float>(token_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int pair = (i < kCount / 2 ? low : high) + i % (kCount / 2);
      cos_[i] = cos[pair];
      sin_[i] = sin[pair];
    }
  }

  [[nodiscard]] TERCET_DEVICE bool has(int head) const { return head < heads_; }
  [[nodiscard]] TERCET_DEVICE T* at(const Rows& rows, int head) const {
    return rows.at<T>(token_, first_head_ + head);
  }

  TERCET_DEVICE void turn(const Inputs& p, Floats<2 * kCount>& x, float direction) const {
    const auto turn_pair = [&](int i, float& a, float& b) {
      const float first = a, sine = direction * sin_[i];
      a = first * cos_[i] - b * sine;
      b = first * sine + b * cos_[i];
    };
    if (p.interleaved) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) turn_pair(i, x[2 * i], x[2 * i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) turn_pair(i, x[i], x[kCount + i]);
    }
  }

 private:
  Token token_{};
  int first_head_ = 0, heads_ = 0;
  Floats<kCount> cos_, sin_;
};

template <class T>
__global__ void __launch_bounds__(kPassThreads, kForwardBlocks)
    turn_wide(ForwardParams p, Teams teams) {
  const Lane<T> lane(p, teams);
  const Job<T> job(p, teams, lane, block_index() * teams.per_block() + lane.team());
  Pieces heads[kForwardHeads];
#pragma unroll
  for (int head = 0; head < kForwardHeads; ++head) {
    if (job.has(head)) heads[head] = lane.load(job.at(p.x, head));
  }
#pragma unroll
  for (int head = 0; head < kForwardHeads; ++head) {
    if (head == p.heads) break;
    auto x = lane.widened(heads[head]);
    if (p.normalize) {
      const float r = inverse_rms(p, lane.sum(x.dot(x)));
      x.transform([&](float value, int) { return value * r; });
      if (p.weight) lane.weigh(p, x);
    }
    if (lane.rotary()) job.turn(p, x, p.direction);
    if (job.has(head)) lane.store(job.at(p.out, head), x);
  }
}

// Adds up the teams' gradients of the weight, in order, into sums[block][width].
template <class T, int kCount>
TERCET_DEVICE void write_block_sums(const Inputs& p, const Teams& teams, const Lane<T>& lane,
                                    const Floats<kCount>& d_weight, float* sums) {
  __shared__ float by_team[kPassThreads * kCount];
  if (lane.active()) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) by_team[lane.team() * p.width + lane.channel(i)] = d_weight[i];
  }
  __syncthreads();
  for (int channel = thread_index(); channel < p.width; channel += kPassThreads) {
    float total = 0;
    for (int team = 0; team < teams.per_block(); ++team) total += by_team[team * p.width + channel];
    sums[block_index() * p.width + channel] = total;
  }
}

template <class T, bool kWeighted>
__global__ void __launch_bounds__(kPassThreads, backward_blocks(kWeighted))
    differentiate_wide(BackwardParams p, Teams teams, float* sums) {
  constexpr int kHeads = backward_heads(kWeighted);
  const Lane<T> lane(p, teams);
  const int stride = static_cast<int>(gridDim.x) * teams.per_block();
  typename Lane<T>::Values d_weight;
  for (int first = block_index() * teams.per_block(); first < teams.jobs; first += stride) {
    const Job<T> job(p, teams, lane, first + lane.team());
    Pieces x[kHeads], d_out[kHeads];
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (job.has(head)) x[head] = lane.load(job.at(p.x, head));
      if (job.has(head)) d_out[head] = lane.load(job.at(p.d_out, head));
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      auto n = lane.widened(x[head]), u = lane.widened(d_out[head]);
      if (lane.rotary()) job.turn(p, u, -p.direction);
      const float squares = lane.sum(n.dot(n));
      const float r = job.has(head) ? inverse_rms(p, squares) : 0;  // eps may be 0
      n.transform([&](float value, int) { return value * r; });
      if constexpr (kWeighted) {
        if (job.has(head)) d_weight.transform([&](float sum, int i) { return sum + u[i] * n[i]; });
        lane.weigh(p, u);
      }
      const float along = mean(p, lane.sum(u.dot(n)));
      u.transform([&](float value, int i) { return r * (value - n[i] * along); });
      if (job.has(head)) lane.store(job.at(p.d_x, head), u);
    }
    if constexpr (!kWeighted) return;  // the grid covers every job
  }
  if constexpr (kWeighted) write_block_sums(p, teams, lane, d_weight, sums);
}

// One head, as a general kernel's warp sees it.
template <class T>
struct Head {
  Token token;
  int head;

  TERCET_DEVICE Head(const Inputs& p, int vector)
      : token(p.tokens[vector / p.heads]), head(vector % p.heads) {}

  [[nodiscard]] TERCET_DEVICE float read(const Rows& rows, int channel) const {
    return static_cast<float>(rows.at<const T>(token, head)[channel]);
  }
  TERCET_DEVICE void write(const Rows& rows, int channel, float value) const {
    rows.at<T>(token, head)[channel] = static_cast<T>(value);
  }

  // One channel of the turned vector whose channels `value` gives.
  template <class Value>
  TERCET_DEVICE float turned(const Inputs& p, int channel, float direction, Value value) const {
    const int place = channel - p.first_rotary;
    if (place < 0 || place >= 2 * p.pairs) return value(channel);
    const bool second = p.interleaved ? place % 2 == 1 : place >= p.pairs;
    const int step = p.interleaved ? 1 : p.pairs;
    const int pair = p.interleaved ? place / 2 : place - (second ? step : 0);
    const float partner = second ? value(channel - step) : -value(channel + step);
    return value(channel) * p.cos.at<const float>(token)[pair] +
           partner * direction * p.sin.at<const float>(token)[pair];
  }
};

TERCET_DEVICE float weight_of(const Inputs& p, int channel) {
  return p.weight ? p.weight[channel] : 1;
}

template <class T>
__global__ void __launch_bounds__(kPassThreads) turn_general(ForwardParams p) {
  if (warp_in_grid() >= p.vectors()) return;
  const Head<T> head(p, static_cast<int>(warp_in_grid()));
  float r = 1;
  if (p.normalize) {
    float squares = 0;
    for (int c = lane_index(); c < p.width; c += kWarpThreads) {
      squares += head.read(p.x, c) * head.read(p.x, c);
    }
    r = inverse_rms(p, sum_lanes(squares));
  }
  const auto normalized = [&](int c) { return head.read(p.x, c) * r * weight_of(p, c); };
  for (int c = lane_index(); c < p.width; c += kWarpThreads) {
    head.write(p.out, c, head.turned(p, c, p.direction, normalized));
  }
}

// Leaves the weight's gradient, if there is one, in sums[warp][width].
template <class T>
__global__ void __launch_bounds__(kPassThreads)
    differentiate_general(BackwardParams p, float* sums) {
  if (p.weight) {
    sums += warp_in_grid() * p.width;
    for (int c = lane_index(); c < p.width; c += kWarpThreads) sums[c] = 0;
  }
  for (int64_t vector = warp_in_grid(); vector < p.vectors(); vector += gridDim.x * kPassWarps) {
    const Head<T> head(p, static_cast<int>(vector));
    const auto for_each_channel = [&](auto visit) {
      const auto d_out = [&](int c) { return head.read(p.d_out, c); };
      for (int c = lane_index(); c < p.width; c += kWarpThreads) {
        visit(c, head.read(p.x, c), head.turned(p, c, -p.direction, d_out));
      }
    };
    float squares = 0, products = 0;
    for_each_channel([&](int c, float x, float g) {
      squares += x * x;
      products += g * weight_of(p, c) * x;
    });
    const float r = inverse_rms(p, sum_lanes(squares)), along = r * mean(p, sum_lanes(products));
    for_each_channel([&](int c, float x, float g) {
      head.write(p.d_x, c, r * (g * weight_of(p, c) - r * x * along));
      if (p.weight) sums[c] += g * r * x;
    });
  }
}

}  // namespace

void forward_gpu(const ForwardParams& p, Launch& launch) {
  if (launch.planning()) return;
  const Teams teams(p, kForwardHeads, {p.x, p.out, Rows{p.weight}});
  with_float_type(p.dtype, [&]<class T>() {
    if (teams.lanes == 0) return enqueue(launch, turn_general<T>, warp_each(p.vectors()), p);
    enqueue(launch, turn_wide<T>, {teams.blocks(), kPassThreads}, p, teams);
  });
}

void backward_gpu(const BackwardParams& p, Launch& launch) {
  const Teams teams(p, backward_heads(p.weight != nullptr), {p.x, p.d_out, p.d_x, Rows{p.weight}});
  const bool wide = teams.lanes > 0;
  int blocks = wide ? teams.blocks() : ceil_div(p.vectors(), kPassWarps), rows = 0;
  if (p.weight) {
    blocks = std::min(blocks, backward_blocks(true) * launch.multiprocessors());
    rows = wide ? blocks : blocks * kPassWarps;
  }
  float* sums = launch.take<float>(int64_t{rows} * p.width);
  if (launch.planning()) return;
  with_float_type(p.dtype, [&]<class T>() {
    const Grid grid{blocks, kPassThreads};
    if (!wide) return enqueue(launch, differentiate_general<T>, grid, p, sums);
    const auto kernel = p.weight ? differentiate_wide<T, true> : differentiate_wide<T, false>;
    enqueue(launch, kernel, grid, p, teams, sums);
  });
  if (p.weight) write_column_sums(launch, p, sums, rows, p.width);
}

}  // namespace tercet::norm_rope
