// The indexer's scores on Hopper: I[t, j] = sum_g w[t, g] relu(q[t, g] . k[j]).
//
// A block holds 512 (query, head) pairs in shared memory and streams a chunk of keys past them, 64
// at a time. Keys are the rows of the product and the pairs its columns, so a thread keeps its
// weights in registers and sums over heads almost alone.
//
//   loader        copies q, then key tiles into a ring                       40 registers
//   2 x scorer    a = k q^T for 256 pairs; relu, weights and head sums      232
//
// The scorers take turns on the tensor cores, so that each one's sums hide under the other's
// product. Shared memory holds q (128 KiB) and the ring (4 x 16). Nothing is rounded to 16 bits.
#include "cuda/launch.cuh"
#include "cuda/panel.cuh"
#include "index_topk/slabs.cuh"

namespace tercet::index_topk::sm90 {
namespace {

using namespace gpu;

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 168;
constexpr int kStages = 4;
constexpr int kPairs = 256;  // of one scorer
constexpr int kPairPanels = kPairs / kPanelSide;
constexpr int kTurnBarrier = 1;  // and 2

struct Storage {
  Panel q[2][kIndexerPanels][kPairPanels];
  Panel k[kStages][kIndexerPanels];
  Barrier q_full[2];
  Barrier k_full[kStages], k_empty[kStages];
};

// The heads of one query in the product: the fewest that hold them all, or 64 in several launches.
int padded_heads(int heads) {
  if (heads <= 16) return 16;
  return heads <= 32 ? 32 : 64;
}

struct Work {
  Token first_query;
  int first_row;  // in the slab
  int first_head;
  int first_key;
  int tiles;
};

// The tiles of the block's chunk that any of its queries sees.
TERCET_DEVICE Work find_work(const Params& p, const Slab& slab, int first_head) {
  const int first_row = slab.block_first_row(), chunk = slab.block_first_key();
  const Token first_query = slab.query(first_row);
  const Token query{first_query.batch, first_query.row + lane_index()};
  int start = chunk + kChunkKeys, end = chunk;
  if (lane_index() < slab.group_size && query.row < p.queries.length) {
    const KeyList keys = p.selection[query];
    if (max(keys.start, chunk) < min(keys.end, chunk + kChunkKeys)) {
      start = max(keys.start, chunk);
      end = min(keys.end, chunk + kChunkKeys);
    }
  }
  start = __reduce_min_sync(kAllLanes, start) / kPanelSide * kPanelSide;
  end = __reduce_max_sync(kAllLanes, end);
  return {first_query, first_row, first_head, start, ceil_div(max(end - start, 0), kPanelSide)};
}

// The vector of a (query, head) pair in `rows`, or null if the pair is padding.
template <class T, int kHeads>
TERCET_DEVICE const T* pair_row(const Params& p, const Work& work, int pair, const Rows& rows,
                                int64_t head_stride) {
  const Token query{work.first_query.batch, work.first_query.row + pair / kHeads};
  const int head = work.first_head + pair % kHeads;
  if (query.row >= p.queries.length || head >= p.heads) return nullptr;
  return rows.at<const T>(query) + head * head_stride;
}

template <class T, int kHeads>
TERCET_DEVICE void load(const Params& p, const Work& work, Storage& shared) {
  using Copy = Gather<4>;
  const auto load_q = [&](int scorer) {
#pragma unroll 1
    for (int panel = 0; panel < kPairPanels; ++panel) {
      const int pair = scorer * kPairs + panel * kPanelSide + Copy::row();
      Copy::copy<kIndexerPanels, kPairPanels>(
          &shared.q[scorer][0][panel], pair_row<T, kHeads>(p, work, pair, p.q, p.q.head_stride));
    }
    shared.q_full[scorer].arrive_after_copies();
  };
  load_q(0);
  for (int tile = 0; tile < work.tiles; ++tile) {
    const int stage = tile % kStages, key = work.first_key + tile * kPanelSide + Copy::row();
    shared.k_empty[stage].wait(tile / kStages - 1);
    Copy::copy<kIndexerPanels>(shared.k[stage], key_row<T>(p.k, work.first_query.batch,
                                                           key < p.selection.keys ? key : -1));
    shared.k_full[stage].arrive_after_copies();
    if (tile == 0) load_q(1);
  }
  cp_async_commit();
  cp_async_wait<0>();
}

template <class T, int kHeads>
TERCET_DEVICE void score(const Params& p, const Slab& slab, const Work& work, Storage& shared,
                         int scorer) {
  constexpr int kQueries = kPairs / kHeads;
  constexpr int kQueryValues = kHeads / 2;  // of the accumulator
  float weights[kPairs / 4];
#pragma unroll
  for (int i = 0; i < kPairs / 4; ++i) {
    const int pair = scorer * kPairs + fragment_column(lane_index(), i / 2 * 4 + i % 2);
    const float* weight = pair_row<float, kHeads>(p, work, pair, p.weights, 1);
    weights[i] = weight ? *weight : 0;
  }
  float* scores = slab.scores +
                  (work.first_row + scorer * kQueries + lane_index() % 4) * slab.pitch +
                  work.first_key + accumulator_row(0);
  shared.q_full[scorer].wait(0);
  if (scorer == 1) pair_arrive(kTurnBarrier);

  for (int tile = 0; tile < work.tiles; ++tile, scores += kPanelSide) {
    const int stage = tile % kStages;
    const auto k = across(shared.k[stage][0]), q = across(shared.q[scorer][0][0]);
    Accumulator<kPairs> a;
    shared.k_full[stage].wait(tile / kStages);
    fence_proxy_async();
    pair_sync(kTurnBarrier + scorer);
    begin();
    multiply<T, Into::kReplace>(a, k, q);
    multiply<T>(a, k + 1, q + kPairPanels);
    if (scorer == 0 || tile + 1 < work.tiles) pair_arrive(kTurnBarrier + 1 - scorer);
    finish(a);
    shared.k_empty[stage].arrive();

    // Four queries at a time, so that each lane of a quad ends with one.
#pragma unroll
    for (int first = 0; first < kQueries; first += 4) {
      float sums[8] = {};
#pragma unroll
      for (int i = first * kQueryValues; i < (first + 4) * kQueryValues; ++i) {
        sums[i / kQueryValues % 4 * 2 + own_row(i)] += weights[own_column(i)] * relu(a[i]);
      }
      sum_and_spread<2, 1, 8>(sums);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float& to = scores[first * slab.pitch + 8 * row];
        to = work.first_head == 0 ? sums[row] : to + sums[row];
      }
    }
  }
}

template <class T, int kHeads>
__global__ void __launch_bounds__(kThreads, 1)
    scores(const __grid_constant__ Params p, const __grid_constant__ Slab slab, int first_head) {
  auto& shared = shared_storage<Storage>();
  const Work work = find_work(p, slab, first_head);
  if (work.tiles == 0) return;
  if (thread_index() == 0) {
    for (Barrier& full : shared.q_full) full.init(kWarpgroupThreads);
    for (Barrier& full : shared.k_full) full.init(kWarpgroupThreads);
    for (Barrier& empty : shared.k_empty) empty.init(2 * kWarpgroupThreads);
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < 2) {
    setmaxnreg<232, kLaunchRegisters>();
    score<T, kHeads>(p, slab, work, shared, role);
  } else {
    setmaxnreg<40, kLaunchRegisters>();
    load<T, kHeads>(p, work, shared);
  }
}

void score_slab(const Params& p, const Launch& launch, const Slab& slab) {
  const int heads = padded_heads(p.heads);
  with_half_type(p.dtype, [&]<class T>() {
    auto* kernel = scores<T, 64>;
    if (heads < 64) kernel = heads == 32 ? scores<T, 32> : scores<T, 16>;
    for (int first_head = 0; first_head < p.heads; first_head += heads) {
      enqueue(launch, kernel, {slab.blocks(), kThreads, sizeof(Storage)}, p, slab, first_head);
    }
  });
}

}  // namespace
}  // namespace tercet::index_topk::sm90

void tercet::index_topk::run_sm90(const Params& p, Launch& launch) {
  run_by_slabs(p, launch, 2 * sm90::kPairs / sm90::padded_heads(p.heads), sm90::score_slab);
}
