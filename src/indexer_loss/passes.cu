#include "cuda/launch.cuh"
#include "indexer_loss/passes.cuh"

namespace tercet::indexer_loss {
namespace {

using namespace gpu;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kOwnSlots = 16;
constexpr int kBatchSlots = kOwnSlots * kThreads;

// A thread's slots, whose loads are all in flight at once. Dead ones add nothing to any sum.
struct Batch {
  float scores[kOwnSlots];
  float target[kOwnSlots];
  uint32_t live;  // a bit for each

  static TERCET_DEVICE int slot(int number, int i) {
    return number * kBatchSlots + i * kThreads + thread_index();
  }

  TERCET_DEVICE void load(const KeyList& keys, const float* all_scores, const float* all_target,
                          int number) {
    int listed[kOwnSlots];
#pragma unroll
    for (int i = 0; i < kOwnSlots; ++i) {
      const bool exists = slot(number, i) < keys.slots;
      // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): slots that exist are listed
      listed[i] = exists ? keys.indices[slot(number, i)] : -1;
      scores[i] = exists ? all_scores[slot(number, i)] : 0;
      target[i] = exists ? all_target[slot(number, i)] : 0;
    }
    live = 0;
#pragma unroll
    for (int i = 0; i < kOwnSlots; ++i) {
      const bool is_live = keys.filter(listed[i]) >= 0;
      live |= is_live ? 1U << i : 0;
      scores[i] = is_live ? scores[i] : -kInfinity;
      target[i] = is_live ? target[i] : 0;
    }
  }
};

TERCET_DEVICE float weight(float score, float top) {
  return expf(score - (top == -kInfinity ? 0 : top));
}

// A block takes one query. The last batch stays in registers, so up to 2048 slots are read once.
__global__ void __launch_bounds__(kThreads) find_divergences(ForwardParams p) {
  __shared__ struct {
    float tops[kWarps], sums[kWarps], masses[kWarps], losses[kWarps];
  } shared;
  const Token query = p.queries[block_index()];
  const KeyList keys = p.selection[query];
  float* scores = p.d_scores.at<float>(query);
  const float* target = p.target.at<float>(query);

  Batch batch{};
  float top = -kInfinity, sum = 0, mass = 0;
  const int batches = ceil_div(keys.slots, kBatchSlots);
  for (int number = 0; number < batches; ++number) {
    batch.load(keys, scores, target, number);
    const float previous = top;
#pragma unroll
    for (const float score : batch.scores) top = max_nan(top, score);
    sum *= weight(previous, top);
#pragma unroll
    for (int i = 0; i < kOwnSlots; ++i) {
      sum += weight(batch.scores[i], top);
      mass += batch.target[i];
    }
  }
  const float warp_top = max_lanes(top);
  sum = sum_lanes(sum * weight(top, warp_top));
  mass = sum_lanes(mass);
  if (lane_index() == 0) {
    shared.tops[warp_index()] = warp_top;
    shared.sums[warp_index()] = sum;
    shared.masses[warp_index()] = mass;
  }
  __syncthreads();
  const int warp = lane_index() % kWarps;
  top = max_lanes<kWarps>(shared.tops[warp]);
  const float log_sum = logf(sum_lanes<kWarps>(shared.sums[warp] * weight(shared.tops[warp], top)));
  mass = sum_lanes<kWarps>(shared.masses[warp]);

  float loss = 0;
  const float row_weight = p.normalize && mass != 0 ? 1 : mass;
  for (int number = batches - 1; number >= 0; --number) {
    if (number < batches - 1) batch.load(keys, scores, target, number);
#pragma unroll
    for (int i = 0; i < kOwnSlots; ++i) {
      const int slot = Batch::slot(number, i);
      if (slot >= keys.slots) break;
      const bool live = (batch.live >> i & 1) != 0;
      const float log_y = batch.scores[i] - top - log_sum;
      const float share = mass == 0 || !live ? 0 : batch.target[i] / mass;
      if (share != 0) loss += share * (logf(share) - log_y);
      const float y = live ? expf(log_y) : 0;
      scores[slot] = live ? row_weight * (y - share) : 0;
      if (p.softmax) p.softmax.at<float>(query)[slot] = y;
    }
  }
  loss = sum_lanes(loss);
  if (lane_index() == 0) shared.losses[warp_index()] = loss;
  __syncthreads();
  loss = sum_lanes<kWarps>(shared.losses[warp]);
  if (thread_index() == 0) *p.losses.at<float>(query) = row_weight * loss;
}

// A query adds to no channel of any key more than |d_loss| |d_scores|_1 sum_g |w[g]| max|q[g]|.
template <class T>
__global__ void __launch_bounds__(kPassThreads) bound_sums(BackwardParams p, double* bounds) {
  if (warp_in_grid() >= p.queries.count()) return;
  const Token query = p.queries[static_cast<int>(warp_in_grid())];
  double bound = 0;
  if (const int used = used_slots(p.selection[query]); used > 0) {
    for (int head = 0; head < p.heads; ++head) {
      const double weight = fabsf(p.weights.at<float>(query)[head]);
      bound += weight * max_magnitude(p.q.at<const T>(query, head), p.width);
    }
    bound *= sum_magnitudes(p.d_scores.at<const float>(query), used);
    bound *= fabsf(*p.d_losses.at<float>(query));
  }
  if (lane_index() == 0) bounds[warp_in_grid()] = bound;
}

}  // namespace

void compare_with_target(const ForwardParams& p, const Launch& launch) {
  enqueue(launch, find_divergences, {p.queries.count(), kThreads}, p);
}

BackwardScratch::BackwardScratch(const BackwardParams& p, Launch& launch)
    : fixed_point(FixedPoint::take(launch, p.queries.count())),
      sums(KeySums::take(launch, {p.queries.batch, p.selection.keys}, {p.width, 0}, fixed_point)) {}

void BackwardScratch::prepare(const BackwardParams& p, const Launch& launch) const {
  sums.clear(launch);
  if (!launch.deterministic()) return;
  with_float_type(p.dtype, [&]<class T>() {
    enqueue(launch, bound_sums<T>, warp_each(p.queries.count()), p, fixed_point.bounds);
  });
  fixed_point.choose(launch, p.queries.count());
}

void BackwardScratch::finish(const BackwardParams& p, const Launch& launch) const {
  sums.round_into(launch, {p.d_k, {}}, p.dtype);
}

}  // namespace tercet::indexer_loss
