#include <cub/block/block_reduce.cuh>

#include "cuda/launch.cuh"
#include "sparse_attention/passes.cuh"

namespace tercet::sparse_attention {
namespace {

using namespace gpu;

__global__ void __launch_bounds__(kPassThreads) find_used_slots(Inputs p, UsedSlots* used) {
  if (warp_in_grid() >= p.queries.count()) return;
  const int index = static_cast<int>(warp_in_grid());
  const Token query = p.queries[index];
  const UsedSlots found{
      {used_slots(p.sets[0].selection[query]), used_slots(p.sets[1].selection[query])}};
  if (lane_index() == 0) used[index] = found;
}

__global__ void __launch_bounds__(kPassThreads) clear_layers(HeadMeans means, Tokens queries) {
  if (warp_in_grid() >= queries.count()) return;
  const Token query = queries[static_cast<int>(warp_in_grid())];
  for (int number = 0; number <= means.further_layers; ++number) {
    float* layer = means.layer(query, number);
    for (int slot = lane_index(); slot < means.slots; slot += kWarpThreads) layer[slot] = 0;
  }
}

__global__ void __launch_bounds__(kPassThreads) add_layers(HeadMeans means, Tokens queries) {
  if (warp_in_grid() >= queries.count()) return;
  const Token query = queries[static_cast<int>(warp_in_grid())];
  float* result = means.layer(query, 0);
  for (int number = 1; number <= means.further_layers; ++number) {
    const float* layer = means.layer(query, number);
    for (int slot = lane_index(); slot < means.slots; slot += kWarpThreads)
      result[slot] += layer[slot];
  }
}

// One block sums one head, in a fixed order. So few blocks need many threads to hide their loads.
constexpr int kSinkThreads = 1024;

__global__ void __launch_bounds__(kSinkThreads)
    sum_d_sinks(BackwardParams p, BackwardScratch scratch) {
  using Reduce = cub::BlockReduce<float, kSinkThreads>;
  __shared__ Reduce::TempStorage storage;
  const int head = block_index();
  float sum = 0;
#pragma unroll 4
  for (int64_t index = thread_index(); index < p.queries.count(); index += kSinkThreads) {
    const float delta = scratch.delta[index * p.heads + head];
    const float lse = p.lse.at<float>(p.queries[static_cast<int>(index)])[head];
    sum -= scratch.used[index].pieces(1) == 0 ? 0 : expf(p.sinks[head] - lse) * delta;
  }
  sum = Reduce(storage).Sum(sum);
  if (thread_index() == 0) p.d_sinks[head] = sum;
}

template <class T>
TERCET_DEVICE float largest_channel(const SplitRows& rows, Widths widths, Token token, int head) {
  return max_nan(max_magnitude(rows.latent.at<const T>(token, head), widths.latent),
                 max_magnitude(rows.rope.at<const T>(token, head), widths.rope));
}

template <class T>
__global__ void __launch_bounds__(kPassThreads)
    find_key_magnitudes(SplitRows rows, Tokens keys, Widths widths, float* magnitudes,
                        unsigned* uses) {
  if (warp_in_grid() >= keys.count()) return;
  const int index = static_cast<int>(warp_in_grid());
  const float largest = largest_channel<T>(rows, widths, keys[index], 0);
  if (lane_index() != 0) return;
  magnitudes[index] = largest;
  if (uses) uses[index] = 0;
}

// A head's probabilities sum to at most 1, so it adds to no channel of any key more than
//
//   |scale| max|q| (|d_out|_1 max|v| + |delta|) + |d_out|_1.
//
// Unless the output has further terms, |delta| is at most |d_out|_1 max|v| too. Only live keys
// count, because padding may hold anything. One warp bounds one query.
template <class T>
__global__ void __launch_bounds__(kPassThreads)
    bound_sums(BackwardParams p, BackwardScratch scratch) {
  if (warp_in_grid() >= p.queries.count()) return;
  const int index = static_cast<int>(warp_in_grid());
  const Token query = p.queries[index];
  const UsedSlots used = scratch.used[index];
  float largest_key = 0;
#pragma unroll
  for (int set = 0; set < kKeySets; ++set) {
    const KeyList list = p.sets[set].selection[query];
#pragma unroll 4
    for (int slot = lane_index(); slot < used.of_set[set]; slot += kWarpThreads) {
      const int row = scratch.sums[set].row(query.batch, list[slot]);
      if (row < 0) continue;
      largest_key = max_nan(largest_key, __ldg(scratch.key_magnitudes[set] + row));
      if (scratch.key_uses[set]) atomicAdd(scratch.key_uses[set] + row, 1);
    }
  }
  largest_key = max_lanes(largest_key);
  double bound = 0;
  for (int head = 0; head < p.heads && used.pieces(1) > 0; ++head) {
    const double d_out = sum_magnitudes(p.d_out.at<const T>(query, head), p.widths.latent);
    const double largest_q = largest_channel<T>(p.q, p.widths, query, head);
    const double delta = p.delta
                             ? fabsf(head_delta<T, kWarpThreads>(p, query, head, p.widths.latent))
                             : d_out * largest_key;
    bound += fabsf(p.scale) * largest_q * (d_out * largest_key + delta) + d_out;
  }
  if (lane_index() == 0) scratch.fixed_point.bounds[index] = bound;
}

}  // namespace

void count_slots(const Inputs& p, const Launch& launch, UsedSlots* used) {
  enqueue(launch, find_used_slots, warp_each(p.queries.count()), p, used);
}

HeadMeans HeadMeans::take(const BackwardParams& p, int set, Launch& launch) {
  if (!p.probabilities[set]) return {};
  const int further_layers = (p.heads - 1) / kLayerHeads, slots = p.sets[set].selection.slots;
  const int64_t pitch = int64_t{further_layers} * slots;
  const Rows further{launch.take<float>(p.queries.count() * pitch), p.queries.length * pitch, pitch,
                     slots};
  return {p.probabilities[set], further, further_layers, slots, 1 / static_cast<float>(p.heads)};
}

BackwardScratch::BackwardScratch(const BackwardParams& p, Launch& launch)
    : used(launch.take<UsedSlots>(p.queries.count())),
      delta(launch.take<float>(int64_t{p.queries.count()} * p.heads)),
      fixed_point(FixedPoint::take(launch, p.queries.count())) {
  for (int set = 0; set < kKeySets; ++set) {
    const Tokens keys{p.queries.batch, p.sets[set].selection.keys};
    key_magnitudes[set] = launch.take<float>(launch.deterministic() ? keys.count() : 0);
    sums[set] = KeySums::take(launch, keys, p.widths, fixed_point);
    means[set] = HeadMeans::take(p, set, launch);
  }
}

void BackwardScratch::prepare(const BackwardParams& p, const Launch& launch) const {
  const int queries = p.queries.count();
  count_slots(p, launch, used);
  for (const KeySums& of_set : sums) of_set.clear(launch);
  for (const HeadMeans& of_set : means) {
    if (of_set.result) enqueue(launch, clear_layers, warp_each(queries), of_set, p.queries);
  }
  if (!launch.deterministic()) return;
  with_float_type(p.dtype, [&]<class T>() {
    for (int set = 0; set < kKeySets; ++set) {
      enqueue(launch, find_key_magnitudes<T>, warp_each(sums[set].keys.count()), p.sets[set].rows,
              sums[set].keys, p.widths, key_magnitudes[set], key_uses[set]);
    }
    enqueue(launch, bound_sums<T>, warp_each(queries), p, *this);
  });
  fixed_point.choose(launch, queries);
}

void BackwardScratch::finish(const BackwardParams& p, const Launch& launch) const {
  for (int set = 0; set < kKeySets; ++set) sums[set].round_into(launch, p.d_keys[set], p.dtype);
  for (const HeadMeans& of_set : means) {
    if (of_set.further_layers > 0)
      enqueue(launch, add_layers, warp_each(p.queries.count()), of_set, p.queries);
  }
  if (p.sinks) enqueue(launch, sum_d_sinks, {p.heads, kSinkThreads}, p, *this);
}

}  // namespace tercet::sparse_attention
