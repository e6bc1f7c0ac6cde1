// The KV compressor for every GPU, forward and backward. Memory bounds both.
//
// A team of threads holds all of a key's rows (see pool.cuh), so each pass reads its inputs once,
// and the backward needs nothing from the forward. A block keeps one tile of channels over all its
// keys. The bias therefore stays in L1, and its gradient in registers until the block ends. A
// second kernel adds up the blocks in order.
#include "compress_kv/pool.cuh"
#include "core/ordered_offsets.h"

namespace tercet::compress_kv {
namespace {

// On each multiprocessor.
constexpr int kForwardBlocks = 2;
template <class T>
constexpr int kBackwardBlocks = sizeof(T) == 2 ? 2 : 1;

template <class T, int kCount>
TERCET_DEVICE void store(T* to, const Floats<kCount>& x) {
  if constexpr (kCount * sizeof(T) == 8) {
    *reinterpret_cast<uint2*>(to) = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3])};
  } else {
    store_floats(to, x);
  }
}

template <class T, int kCount>
__global__ void __launch_bounds__(kPassThreads, kForwardBlocks)
    compress(ForwardParams p, Tiling tiling) {
  const Seat seat(p, tiling, kCount);
  const Feed<T, kCount> feed(tiling, seat);
  const int keys = p.groups.keys.count(), step = tiling.slabs * tiling.teams;
  Key key(p, seat.slab * tiling.teams + seat.team);
  feed.request(p, key);
  for (int first = seat.slab * tiling.teams; first < keys; first += step) {
    const Key next(p, first + seat.team + step);
    const Pool<T, kCount> pool(p, tiling, seat, feed, key, next);
    if (first + seat.team < keys && seat.first_row == 0 && seat.channel < p.width) {
      store(p.out.at<T>(key.place) + seat.channel, pool.out);
      if (seat.channel == 0) *p.starts.at<int32_t>(key.place) = key.group.start;
    }
    key = next;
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
TERCET_DEVICE void write_slab_sums(const Inputs& p, const Tiling& tiling, const Seat& seat,
                                   Floats<kCount> (&d_bias)[kRows], float* sums) {
  float* own = exchange<kCount>(0) + thread_index() * kCount;
  const int64_t slab_floats = int64_t{p.groups.ratio} * p.channels();
  Cursor to = seat.in_bias(p, {.data = sums + seat.slab * slab_floats, .row_stride = p.channels()});
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (tiling.teams > 1) {
      __syncthreads();  // the last row has been read
      store_floats(own, d_bias[i]);
      __syncthreads();
    }
    float* row = to.take<float>(i);
    if (seat.team > 0 || !has(seat.rows(p), i)) continue;
#pragma unroll 1
    for (int team = 1; team < tiling.teams; ++team) {
      const auto other = load_floats<kCount>(own + team * tiling.team_threads() * kCount);
      d_bias[i].transform([&](float sum, int c) { return sum + other[c]; });
    }
    store_floats(row, d_bias[i]);
  }
}

template <class T, int kCount>
__global__ void __launch_bounds__(kPassThreads, kBackwardBlocks<T>)
    differentiate(BackwardParams p, Tiling tiling, float* sums) {
  const Seat seat(p, tiling, kCount);
  const Feed<T, kCount> feed(tiling, seat);
  const int keys = p.groups.keys.count(), step = tiling.slabs * tiling.teams;
  Key key(p, seat.slab * tiling.teams + seat.team);
  feed.request(p, key);
  clear_unread<T, kCount>(p);
  Floats<kCount> d_bias[kRows];
  for (int first = seat.slab * tiling.teams; first < keys; first += step) {
    const unsigned rows = key.rows(p, seat);
    Packed<T, kCount> d_out{};
    if (rows != 0) d_out = load_packed<kCount>(p.d_out.at<const T>(key.place) + seat.channel);
    const Key next(p, first + seat.team + step);
    const Pool<T, kCount> pool(p, tiling, seat, feed, key, next);
    Floats<kCount> scale = widen<T, kCount>(d_out);
    scale.transform([&](float value, int c) { return value * pool.scale[c]; });
    Cursor to_x = seat.in_tokens<T>(p, p.d_x, key.start());
    Cursor to_logits = seat.in_tokens<T>(p, p.d_logits, key.start());
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      T *x_row = to_x.take<T>(i), *logits_row = to_logits.take<T>(i);
      if (!has(rows, i)) continue;
      Floats<kCount> d_x = pool.weights[i], d_logits = widen<T, kCount>(pool.loaded.x[i]);
      d_x.transform([&](float weight, int c) { return weight * scale[c]; });
      d_logits.transform([&](float x, int c) { return d_x[c] * (x - pool.out[c]); });
      d_bias[i].transform([&](float sum, int c) { return sum + d_logits[c]; });
      store(x_row, d_x);
      store(logits_row, d_logits);
    }
    key = next;
  }
  if (p.bias) write_slab_sums(p, tiling, seat, d_bias, sums);
}

// For a bias that gives every multiprocessor work, with a thread for each element.
__global__ void __launch_bounds__(kPassThreads)
    add_slabs(BackwardParams p, const float* sums, int slabs, int elements) {
  const int element = block_index() * kPassThreads + thread_index();
  if (element >= elements) return;
  float total = 0;
#pragma unroll 16
  for (int64_t slab = 0; slab < slabs; ++slab) total += sums[slab * elements + element];
  p.write_sum(element, total);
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
  const bool wide = p.width * size_bytes(p.dtype) % 16 == 0 &&
                    Tiling::row_lanes_for(p) < kPassThreads && aligned(p.x) && aligned(p.logits) &&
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
    const Tiling tiling(p, kCount, kForwardBlocks * launch.multiprocessors());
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
    const Grid each{ceil_div(elements, kPassThreads), kPassThreads};
    if (each.blocks < launch.multiprocessors()) {
      write_column_sums(launch, p, sums, tiling.slabs, elements);
    } else {
      enqueue(launch, add_slabs, each, p, sums, tiling.slabs, elements);
    }
  });
}

}  // namespace tercet::compress_kv
