#include "cuda/launch.cuh"
#include "indexer_loss/passes.cuh"

namespace tercet::indexer_loss {
namespace {

using namespace gpu;

__global__ void __launch_bounds__(kPassThreads) find_divergences(ForwardParams p) {
  if (warp_in_grid() >= p.queries.count()) return;
  const Token query = p.queries[static_cast<int>(warp_in_grid())];
  const KeyList keys = p.selection[query];
  const float* target = p.target.at<float>(query);
  float* scores = p.d_scores.at<float>(query);
  const auto for_each_slot = [&](auto visit) {
#pragma unroll 4
    for (int slot = lane_index(); slot < keys.slots; slot += kWarpThreads) {
      visit(slot, keys[slot] >= 0, scores[slot], target[slot]);
    }
  };

  float top = -kInfinity, sum = 0, mass = 0;
  for_each_slot([&](int /*slot*/, bool live, float score, float probability) {
    if (!live) return;
    const float new_top = max_nan(top, score);
    sum = sum * expf(top - new_top) + expf(score - new_top);
    top = new_top;
    mass += probability;
  });
  const float row_top = max_lanes(top);
  const float log_sum = logf(sum_lanes(sum == 0 ? 0 : sum * expf(top - row_top)));
  mass = sum_lanes(mass);

  float loss = 0;
  const float row_weight = p.normalize && mass != 0 ? 1 : mass;
  for_each_slot([&](int slot, bool live, float score, float probability) {
    const float log_y = score - row_top - log_sum;
    const float share = mass == 0 ? 0 : probability / mass;
    if (live && share != 0) loss += share * (logf(share) - log_y);
    const float y = live ? expf(log_y) : 0;
    scores[slot] = live ? row_weight * (y - share) : 0;
    if (p.probabilities) p.probabilities.at<float>(query)[slot] = y;
  });
  loss = row_weight * sum_lanes(loss);
  if (lane_index() == 0) *p.losses.at<float>(query) = loss;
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
  enqueue(launch, find_divergences, warp_each(p.queries.count()), p);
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
