// The KV compressor for every GPU, forward and backward. Memory bounds both.
//
// A thread holds two runs of four tokens in registers: four channels of each, or one where the
// tensors are not aligned for that. At V4's ratio of 4 they are a key's two groups. A longer key is
// shared by a team's "row lanes", which join their softmaxes through shared memory. So each pass
// reads its inputs once, and the backward needs nothing from the forward.
//
// A block keeps one tile of channels over all its keys. The bias's gradient therefore stays in
// registers until the block ends, and a second kernel adds up the blocks in order.
#include <algorithm>
#include <bit>
#include <cfloat>

#include "compress_kv/params.h"
#include "core/ordered_offsets.h"
#include "cuda/elementwise.cuh"

namespace tercet::compress_kv {
namespace {

using namespace gpu;

constexpr int kRunRows = 4;
constexpr int kRows = 2 * kRunRows;  // of a thread
constexpr int kWideChannels = 4;
static_assert(2 * kMaxRatio <= kRows * kPassThreads);

// On each multiprocessor.
template <class T>
constexpr int kForwardBlocks = sizeof(T) == 2 ? 3 : 2;
template <class T>
constexpr int kBackwardBlocks = sizeof(T) == 2 ? 2 : 1;

// A block's threads are [team][row lane][column lane], all powers of two, and a team takes a key at
// a time. Blocks are [slab][tile of channels], and the slabs take turns at the keys.
struct Tiling {
  int row_lanes, column_lanes, teams;
  int tiles, slabs;

  Tiling(const Inputs& p, int channels_per_thread, int max_blocks)
      : row_lanes(
            static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(p.span(), kRows))))),
        column_lanes(std::min(kWarpThreads, kPassThreads / row_lanes)),
        teams(kPassThreads / (row_lanes * column_lanes)),
        tiles(ceil_div(p.width, column_lanes * channels_per_thread)),
        slabs(std::max(std::min(ceil_div(p.groups.keys.count(), teams), max_blocks / tiles), 1)) {}

  [[nodiscard]] Grid grid() const { return {int64_t{slabs} * tiles, kPassThreads}; }
  [[nodiscard]] TERCET_DEVICE int team_threads() const { return row_lanes * column_lanes; }
};

// A thread's place in the tiling. With the overlap, its first run lies in the previous group and
// its second at the same place in the key's own. Otherwise the second follows the first.
template <int kCount>
struct Seat {
  int slab, team;
  int first_row;  // in a group
  int channel;    // of a key

  TERCET_DEVICE Seat(const Inputs& p, const Tiling& tiling)
      : slab(block_index() / tiling.tiles),
        team(thread_index() / tiling.team_threads()),
        first_row(thread_index() % tiling.team_threads() / tiling.column_lanes *
                  (p.overlap ? kRunRows : kRows)),
        channel((block_index() % tiling.tiles * tiling.column_lanes +
                 thread_index() % tiling.column_lanes) *
                kCount) {}

  // A run's first row in its group, its number of rows, and its channel in the inputs.
  [[nodiscard]] TERCET_DEVICE int row(const Inputs& p, int run) const {
    return first_row + (p.overlap ? 0 : run * kRunRows);
  }
  [[nodiscard]] TERCET_DEVICE int rows(const Inputs& p, int run) const {
    return channel < p.width ? p.groups.ratio - row(p, run) : 0;
  }
  [[nodiscard]] TERCET_DEVICE int input_channel(const Inputs& p, int run) const {
    return channel + run * p.own_channel();
  }
};

// One channel's softmax over some rows: the sums of e = exp(logit - max) and of e x.
struct Partial {
  float max = -FLT_MAX, sum = 0, weighted = 0;  // so that no row, or one of -inf, weighs nothing
};

TERCET_DEVICE float exp_below(float logit, float max) { return ex2((logit - max) * kLog2E); }

// Replaces each thread's partials by those of its whole team. Every thread must call it.
template <int kCount>
TERCET_DEVICE void join_row_lanes(const Tiling& tiling, Partial (&own)[kCount]) {
  constexpr int kSize = kPassThreads * kCount;
  __shared__ float parts[3][kSize], joined[3][kSize / 2];
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    const int place = thread_index() * kCount + c;
    parts[0][place] = own[c].max;
    parts[1][place] = own[c].sum;
    parts[2][place] = own[c].weighted;
  }
  __syncthreads();  // also, the last call's results have been read

  const int columns = tiling.column_lanes * kCount;
  for (int place = thread_index(); place < tiling.teams * columns; place += kPassThreads) {
    const int column = place & (columns - 1), first = (place - column) * tiling.row_lanes + column;
    Partial all;
#pragma unroll 8
    for (int lane = 0; lane < tiling.row_lanes; ++lane) {
      all.max = fmaxf(all.max, parts[0][first + lane * columns]);
    }
#pragma unroll 8
    for (int lane = 0; lane < tiling.row_lanes; ++lane) {
      const float scale = exp_below(parts[0][first + lane * columns], all.max);
      all.sum += scale * parts[1][first + lane * columns];
      all.weighted += scale * parts[2][first + lane * columns];
    }
    joined[0][place] = all.max;
    joined[1][place] = all.sum;
    joined[2][place] = all.weighted;
  }
  __syncthreads();  // also, the parts may be written again

  const int team = thread_index() / tiling.team_threads();
  const int first = team * columns + (thread_index() * kCount & (columns - 1));
#pragma unroll
  for (int c = 0; c < kCount; ++c) {
    own[c] = {joined[0][first + c], joined[1][first + c], joined[2][first + c]};
  }
}

template <class T, int kCount>
TERCET_DEVICE void store(T* to, const Floats<kCount>& x) {
  if constexpr (kCount * sizeof(T) == 8) {
    *reinterpret_cast<uint2*>(to) = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3])};
  } else {
    store_floats(to, x);
  }
}

// A thread's share of one key.
template <class T, int kCount>
struct Pool {
  Token key{};
  Group group;
  Packed<T, kCount> x[kRows] = {};
  Floats<kCount> weights[kRows];  // times `scale`, they are the softmax
  Floats<kCount> scale, out;

  TERCET_DEVICE Pool(const Inputs& p, int index) {
    if (index >= p.groups.keys.count()) return;
    key = p.groups.keys[index];
    group = p.groups.of_key(key);
  }

  // Whether the key has the thread's row i, and where that lies.
  [[nodiscard]] TERCET_DEVICE bool has(const Inputs& p, const Seat<kCount>& seat, int i) const {
    const int run = i / kRunRows;
    const bool exists = group && (run == 1 || !p.overlap || group.follows);
    return i % kRunRows < (exists ? seat.rows(p, run) : 0);
  }
  [[nodiscard]] TERCET_DEVICE T* at(const Inputs& p, const Rows& rows, const Seat<kCount>& seat,
                                    int i) const {
    const int run = i / kRunRows, start = group.start - (run == 0 ? p.own_row() : 0);
    T* first = rows.at<T>({key.batch, start + seat.row(p, run)}) + seat.input_channel(p, run);
    return first + i % kRunRows * rows.row_stride;
  }

  // Every thread must call it.
  TERCET_DEVICE void compute(const Inputs& p, const Tiling& tiling, const Seat<kCount>& seat) {
    Packed<T, kCount> logits[kRows] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int run = i / kRunRows;
      const bool live = has(p, seat, i);
      const T *own_x = at(p, p.x, seat, i), *own_logits = at(p, p.logits, seat, i);
      const float* bias = p.bias.at<const float>({0, seat.row(p, run)}) +
                          seat.input_channel(p, run) + i % kRunRows * p.bias.row_stride;
      weights[i].transform([&](float, int) { return live ? 0 : -kInfinity; });
      if (live) x[i] = load_packed<kCount>(own_x);
      if (live) logits[i] = load_packed<kCount>(own_logits);
      if (live && p.bias) weights[i] = load_floats<kCount>(bias);
    }

    Partial partials[kCount];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Floats<kCount> logit = widen<T, kCount>(logits[i]);
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        weights[i][c] += logit[c];
        partials[c].max = fmaxf(partials[c].max, weights[i][c]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Floats<kCount> value = widen<T, kCount>(x[i]);
#pragma unroll
      for (int c = 0; c < kCount; ++c) {
        weights[i][c] = exp_below(weights[i][c], partials[c].max);
        partials[c].sum += weights[i][c];
        partials[c].weighted += weights[i][c] * value[c];
      }
    }

    Floats<kCount> own_max;
    own_max.transform([&](float, int c) { return partials[c].max; });
    if (tiling.row_lanes > 1) join_row_lanes(tiling, partials);
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const float inverse = rcp(partials[c].sum);
      scale[c] = exp_below(own_max[c], partials[c].max) * inverse;
      out[c] = group ? partials[c].weighted * inverse : 0;
    }
  }
};

template <class T, int kCount>
__global__ void __launch_bounds__(kPassThreads, kForwardBlocks<T>)
    compress(ForwardParams p, Tiling tiling) {
  const Seat<kCount> seat(p, tiling);
  const int keys = p.groups.keys.count();
  for (int first = seat.slab * tiling.teams; first < keys; first += tiling.slabs * tiling.teams) {
    Pool<T, kCount> pool(p, first + seat.team);
    pool.compute(p, tiling, seat);
    if (first + seat.team >= keys || seat.first_row > 0 || seat.channel >= p.width) continue;
    store(p.out.at<T>(pool.key) + seat.channel, pool.out);
    if (seat.channel == 0) *p.starts.at<int32_t>(pool.key) = pool.group.start;
  }
}

// Zeroes the gradients that no key writes. A warp looks at 32 tokens at a time.
template <class T, int kCount>
TERCET_DEVICE void clear_unread(const BackwardParams& p) {
  const Tokens tokens = p.groups.documents.tokens;
  const int64_t stride = int64_t{gridDim.x} * kPassThreads;
  for (int64_t first = warp_in_grid() * kWarpThreads; first < tokens.count(); first += stride) {
    const int index = static_cast<int>(first) + lane_index();
    const int unread = index < tokens.count() ? p.unread_channels(tokens[index]) : 0;
    for (unsigned left = __ballot_sync(kAllLanes, unread > 0); left != 0; left &= left - 1) {
      const int lane = __ffs(static_cast<int>(left)) - 1;
      const int channels = __shfl_sync(kAllLanes, unread, lane);
      const Token token = tokens[static_cast<int>(first) + lane];
      for (int c = lane_index() * kCount; c < channels; c += kWarpThreads * kCount) {
        store(p.d_x.at<T>(token) + c, Floats<kCount>{});
        store(p.d_logits.at<T>(token) + c, Floats<kCount>{});
      }
    }
  }
}

// Adds up the teams' gradients of the bias, in order, into sums[slab][ratio][channels].
template <int kCount>
TERCET_DEVICE void write_slab_sums(const Inputs& p, const Tiling& tiling, const Seat<kCount>& seat,
                                   Floats<kCount> (&d_bias)[kRows], float* sums) {
  __shared__ float by_thread[kCount][kPassThreads];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    __syncthreads();  // the last row has been read
#pragma unroll
    for (int c = 0; c < kCount; ++c) by_thread[c][thread_index()] = d_bias[i][c];
    __syncthreads();
    const int run = i / kRunRows;
    if (seat.team > 0 || i % kRunRows >= seat.rows(p, run)) continue;
#pragma unroll 1
    for (int team = 1; team < tiling.teams; ++team) {
      const int thread = team * tiling.team_threads() + thread_index();
      d_bias[i].transform([&](float sum, int c) { return sum + by_thread[c][thread]; });
    }
    const int64_t row = int64_t{seat.slab} * p.groups.ratio + seat.row(p, run) + i % kRunRows;
    store(sums + row * p.channels() + seat.input_channel(p, run), d_bias[i]);
  }
}

template <class T, int kCount>
__global__ void __launch_bounds__(kPassThreads, kBackwardBlocks<T>)
    differentiate(BackwardParams p, Tiling tiling, float* sums) {
  clear_unread<T, kCount>(p);
  const Seat<kCount> seat(p, tiling);
  const int keys = p.groups.keys.count();
  Floats<kCount> d_bias[kRows];
  for (int first = seat.slab * tiling.teams; first < keys; first += tiling.slabs * tiling.teams) {
    Pool<T, kCount> pool(p, first + seat.team);
    Packed<T, kCount> d_out{};
    if (pool.group && seat.channel < p.width) {
      d_out = load_packed<kCount>(p.d_out.at<const T>(pool.key) + seat.channel);
    }
    pool.compute(p, tiling, seat);
    Floats<kCount> scale = widen<T, kCount>(d_out);
    scale.transform([&](float value, int c) { return value * pool.scale[c]; });
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      T *to_x = pool.at(p, p.d_x, seat, i), *to_logits = pool.at(p, p.d_logits, seat, i);
      if (!pool.has(p, seat, i)) continue;
      Floats<kCount> d_x = pool.weights[i], d_logits = widen<T, kCount>(pool.x[i]);
      d_x.transform([&](float weight, int c) { return weight * scale[c]; });
      d_logits.transform([&](float x, int c) { return d_x[c] * (x - pool.out[c]); });
      d_bias[i].transform([&](float sum, int c) { return sum + d_logits[c]; });
      store(to_x, d_x);
      store(to_logits, d_logits);
    }
  }
  if (p.bias) write_slab_sums(p, tiling, seat, d_bias, sums);
}

// One block. A thread takes consecutive documents.
__global__ void __launch_bounds__(kPassThreads) number_keys(Groups groups, int32_t* key_offsets) {
  __shared__ unsigned by_warp[kPassWarps];
  const int documents = groups.documents.count, each = ceil_div(documents, kPassThreads);
  const int first = min(thread_index() * each, documents), end = min(first + each, documents);
  unsigned own = 0;
  for (int i = first; i < end; ++i) own += groups.default_rows(i);
  unsigned total = own;
#pragma unroll
  for (int step = 1; step < kWarpThreads; step *= 2) {
    const unsigned earlier = __shfl_up_sync(kAllLanes, total, step);
    total += lane_index() >= step ? earlier : 0;
  }
  if (lane_index() == kWarpThreads - 1) by_warp[warp_index()] = total;
  __syncthreads();
  total -= own;
  for (int warp = 0; warp < warp_index(); ++warp) total += by_warp[warp];
  if (thread_index() == 0) key_offsets[0] = 0;
  for (int i = first; i < end; ++i) {
    total += groups.default_rows(i);
    key_offsets[i + 1] = static_cast<int32_t>(total);
  }
}

template <class Params>
Params with_key_offsets(Params p, Launch& launch) {
  Documents& documents = p.groups.documents;
  documents = order_offsets_gpu(documents, launch);
  p.groups.key_offsets =
      order_offsets_gpu({p.groups.keys, documents.count, p.groups.key_offsets}, launch).offsets;
  if (!p.groups.lacks_key_offsets()) return p;
  auto* bounds = launch.take<int32_t>(p.groups.documents.count + 1);
  if (!launch.planning()) enqueue(launch, number_keys, {1, kPassThreads}, p.groups, bounds);
  p.groups.key_offsets = bounds;
  return p;
}

// Calls function.operator()<T, kCount>() with the most channels that a thread can take.
template <class Function>
void with_access(const Inputs& p, std::initializer_list<Rows> more, Function function) {
  const auto aligned = [&](const Rows& rows) { return rows.aligned(p.dtype); };
  const bool wide = p.width % kWideChannels == 0 && aligned(p.x) && aligned(p.logits) &&
                    p.bias.aligned(DType::kFloat32) && std::ranges::all_of(more, aligned);
  with_float_type(p.dtype, [&]<class T>() {
    if (wide) return function.template operator()<T, kWideChannels>();
    function.template operator()<T, 1>();
  });
}

}  // namespace

void forward_gpu(const ForwardParams& given, Launch& launch) {
  const ForwardParams p = with_key_offsets(given, launch);
  if (launch.planning()) return;
  with_access(p, {p.out}, [&]<class T, int kCount>() {
    const Tiling tiling(p, kCount, kForwardBlocks<T> * launch.multiprocessors());
    enqueue(launch, compress<T, kCount>, tiling.grid(), p, tiling);
  });
}

void backward_gpu(const BackwardParams& given, Launch& launch) {
  const BackwardParams p = with_key_offsets(given, launch);
  with_access(p, {p.d_out, p.d_x, p.d_logits}, [&]<class T, int kCount>() {
    const Tiling tiling(p, kCount, kBackwardBlocks<T> * launch.multiprocessors());
    const int elements = p.bias ? p.groups.ratio * p.channels() : 0;
    float* sums = launch.take<float>(int64_t{tiling.slabs} * elements);
    if (launch.planning()) return;
    enqueue(launch, differentiate<T, kCount>, tiling.grid(), p, tiling, sums);
    write_column_sums(launch, p, sums, tiling.slabs, elements);
  });
}

}  // namespace tercet::compress_kv
