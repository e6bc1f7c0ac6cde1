// The indexer's side of the KL loss on Hopper.
//
//   forward     a = k q^T               I = sum_g w relu(a)
//   backward    da = dI w [a > 0]       dq = da^T k       dk += da q       dw = sum_j dI relu(a)
//
// A block is one warpgroup with one query and 64 heads, and takes 64 gathered keys at a time. Both
// directions are bound by L2, the forward by its gather and the backward by its adds to dk, so
// several simple blocks share an SM and hide each other's waits. Keys are the rows of a: da then
// feeds dk straight from registers. Only da and the results are rounded to 16 bits.
#include "cuda/launch.cuh"
#include "cuda/panel.cuh"
#include "indexer_loss/passes.cuh"

namespace tercet::indexer_loss::sm90 {
namespace {

using namespace gpu;
using Copy = Gather<4>;

template <int kStages>
struct Operands {
  Panel q[kIndexerPanels];
  Panel k[kStages][kIndexerPanels];
};

// Calls visit(first slot, this lane's key, the tile of keys, a) for each tile of a query's list.
// Every warp has finished the previous tile by then.
template <class T, int kStages, class Visit>
TERCET_DEVICE void for_each_tile(const IndexerParams& p, Token query, int first_head, int used,
                                 Operands<kStages>& shared, Visit visit) {
  const KeyList list = p.selection[query];
  const int tiles = ceil_div(used, kPanelSide);
  int keys[kStages + 1];  // of the current tile and the next ones
  const auto gather = [&](int tile, int key) {
    if (tile < tiles) {
      Copy::copy<kIndexerPanels>(shared.k[tile % kStages], key_row<T>(p.k, query.batch, key));
    }
    cp_async_commit();
  };
  if (tiles == 0) return;
  Copy::copy<kIndexerPanels>(shared.q,
                             head_row<const T>(p.q, query, first_head + Copy::row(), p.heads));
#pragma unroll
  for (int tile = 0; tile < kStages; ++tile)
    keys[tile] = list.fetch(tile * kPanelSide + Copy::row());
#pragma unroll
  for (int tile = 0; tile < kStages - 1; ++tile) gather(tile, list.filter(keys[tile]));

  for (int tile = 0; tile < tiles; ++tile) {
    cp_async_wait<kStages - 2>();
    fence_proxy_async();
    __syncthreads();
    keys[kStages] = list.fetch((tile + kStages) * kPanelSide + Copy::row());
    gather(tile + kStages - 1, list.filter(keys[kStages - 1]));

    const Panel* k = shared.k[tile % kStages];
    Accumulator<64> a;
    begin();
    multiply<T, Into::kReplace>(a, across(k[0]), across(shared.q[0]));
    multiply<T>(a, across(k[1]), across(shared.q[1]));
    finish(a);
    visit(tile * kPanelSide, list.filter(keys[0]), k, a);
#pragma unroll
    for (int i = 0; i < kStages; ++i) keys[i] = keys[i + 1];
  }
}

// The weights of this thread's 16 heads.
struct Weights {
  float values[16];

  TERCET_DEVICE Weights(const IndexerParams& p, Token query, int first_head, float factor) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int head = first_head + fragment_column(lane_index(), i / 2 * 4 + i % 2);
      values[i] = head < p.heads ? factor * p.weights.at<float>(query)[head] : 0;
    }
  }
};

using ForwardStorage = Operands<2>;

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, 4)
    forward(const __grid_constant__ ForwardParams p, int first_head) {
  const Token query = p.queries[block_index()];
  const int used = used_slots(p.selection[query]);
  const Weights weights(p, query, first_head, 1);
  float* scores = p.d_scores.at<float>(query);
  const auto sum_heads = [&](int first_slot, int /*key*/, const Panel* /*k*/, Accumulator<64>& a) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[own_row(i)] += weights.values[own_column(i)] * relu(a[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = sum_lanes<4>(sums[row]);
      const int slot = first_slot + accumulator_row(2 * row);
      if (lane_index() % 4 != row || slot >= used) continue;
      scores[slot] = first_head == 0 ? sum : scores[slot] + sum;
    }
  };
  for_each_tile<T>(p, query, first_head, used, shared_storage<ForwardStorage>(), sum_heads);
}

struct BackwardStorage : Operands<3> {
  Panel da;
  float d_weights[4][kPanelSide];  // over each warp's keys
};

template <class T, bool kFixedPoint>
__global__ void __launch_bounds__(kWarpgroupThreads, 2)
    backward(const __grid_constant__ BackwardParams p, const __grid_constant__ KeySums sums) {
  using Update = KeyUpdate<kFixedPoint>;
  auto& shared = shared_storage<BackwardStorage>();
  const Item item(p.queries, p.heads, block_index());
  const int used = used_slots(p.selection[item.query]);
  const Factors factors = Factors::of<T>(p, item.query, used);
  const float dk_factor = factors.outer * Update::scale(sums);
  const Weights weights(p, item.query, item.first_head, factors.inner);

  // A lane loads the gradient of the slot that it gathers, one tile ahead.
  const auto fetch_d_score = [&](int first_slot) {
    const int slot = first_slot + Copy::row();
    return slot < used ? p.d_scores.at<float>(item.query)[slot] : 0;
  };
  float next_d_score = fetch_d_score(0);
  Accumulator<128> dq = {};
  float d_weights[16] = {};

  const auto differentiate = [&](int first_slot, int key, const Panel* k, Accumulator<64>& a) {
    const float d_scores[2] = {__shfl_sync(kAllLanes, next_d_score, lane_index() / 4),
                               __shfl_sync(kAllLanes, next_d_score, lane_index() / 4 + 8)};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      d_weights[own_column(i)] += d_scores[own_row(i)] * relu(a[i]);
      a[i] = a[i] > 0 ? d_scores[own_row(i)] * weights.values[own_column(i)] : 0;
    }
    const auto da = RegisterPanel::round<T>(a);
    da.store(shared.da);
    fence_proxy_async();
    __syncthreads();
    next_d_score = fetch_d_score(first_slot + kPanelSide);

    Accumulator<64> dk[kIndexerPanels];
    begin(dq);
    multiply<T, Into::kReplace>(dk[0], da, down(shared.q[0]));
    multiply<T, Into::kReplace>(dk[1], da, down(shared.q[1]));
    multiply<T>(dq, down(shared.da), down(k[0]));
    finish(dk[0], dk[1], dq);
#pragma unroll
    for (int panel = 0; panel < kIndexerPanels; ++panel) {
      Update(dk[panel]).add_to(sums, sums.row(item.query.batch, key), panel * kPanelSide,
                               dk_factor);
    }
  };
  for_each_tile<T>(p, item.query, item.first_head, used, shared, differentiate);

#pragma unroll
  for (float& value : dq) value *= factors.outer;
  store_heads<T>(dq, p.d_q, item.query, item.first_head, p.heads, 0);

  reinterpret_cast<float2*>(shared.d_weights[warp_index()])[lane_index()] = column_sums(d_weights);
  __syncthreads();
  if (const int i = thread_index(); i < kPanelSide && item.first_head + i < p.heads) {
    float sum = 0;
    for (const auto& of_warp : shared.d_weights) sum += of_warp[i];
    p.d_weights.at<float>(item.query)[item.first_head + i] = factors.d_loss * sum;
  }
}

}  // namespace
}  // namespace tercet::indexer_loss::sm90

namespace tercet::indexer_loss {

void forward_sm90(const ForwardParams& p, Launch& launch) {
  if (launch.planning()) return;
  const gpu::Grid grid{p.queries.count(), gpu::kWarpgroupThreads, sizeof(sm90::ForwardStorage)};
  gpu::with_half_type(p.dtype, [&]<class T>() {
    for (int head = 0; head < p.heads; head += gpu::kPanelSide) {
      gpu::enqueue(launch, sm90::forward<T>, grid, p, head);
    }
  });
  compare_with_target(p, launch);
}

void backward_sm90(const BackwardParams& p, Launch& launch) {
  const BackwardScratch scratch(p, launch);
  if (launch.planning()) return;
  scratch.prepare(p, launch);
  const gpu::Grid grid{gpu::Item::count(p.queries, p.heads), gpu::kWarpgroupThreads,
                       sizeof(sm90::BackwardStorage)};
  gpu::with_half_type(p.dtype, [&]<class T>() {
    auto* kernel = launch.deterministic() ? sm90::backward<T, true> : sm90::backward<T, false>;
    gpu::enqueue(launch, kernel, grid, p, scratch.sums);
  });
  scratch.finish(p, launch);
}

}  // namespace tercet::indexer_loss
