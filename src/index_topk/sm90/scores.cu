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
//
// An FP8 row fills one panel rather than two, so the ring is twice as long. The keys' scales travel
// with it, and multiply the finished sums.
#include "cuda/hopper_fp8.cuh"
#include "cuda/launch.cuh"
#include "cuda/panel.cuh"
#include "index_topk/slabs.cuh"

namespace tercet::index_topk::sm90 {
namespace {

using namespace gpu;

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 168;
constexpr int kPairs = 256;  // of one scorer
constexpr int kPairPanels = kPairs / kPanelSide;
constexpr int kTurnBarrier = 1;  // and 2

template <class T>
constexpr bool kFp8 = std::is_same_v<T, Fp8>;
template <class T>
constexpr int kRowPanels = kFp8<T> ? 1 : kIndexerPanels;
template <class T>
constexpr int kStages = 8 / kRowPanels<T>;

template <class T>
struct Storage {
  Panel q[2][kRowPanels<T>][kPairPanels];
  Panel k[kStages<T>][kRowPanels<T>];
  float k_scales[kStages<T>][kPanelSide];
  Barrier q_full[2];
  Barrier k_full[kStages<T>], k_empty[kStages<T>];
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
TERCET_DEVICE void load(const Params& p, const Work& work, Storage<T>& shared) {
  using Copy = Gather<4>;
  const auto load_q = [&](int scorer) {
#pragma unroll 1
    for (int panel = 0; panel < kPairPanels; ++panel) {
      const int pair = scorer * kPairs + panel * kPanelSide + Copy::row();
      Copy::copy<kRowPanels<T>, kPairPanels>(
          &shared.q[scorer][0][panel], pair_row<T, kHeads>(p, work, pair, p.q, p.q.head_stride));
    }
    shared.q_full[scorer].arrive_after_copies();
  };
  load_q(0);
  for (int tile = 0; tile < work.tiles; ++tile) {
    const int stage = tile % kStages<T>, key = work.first_key + tile * kPanelSide + Copy::row();
    const Token place =
        key < p.selection.keys ? p.pages.place_of({work.first_query.batch, key}) : Token{-1, 0};
    shared.k_empty[stage].wait(tile / kStages<T> - 1);
    Copy::copy<kRowPanels<T>>(shared.k[stage], place.batch < 0 ? nullptr : p.k.at<const T>(place));
    if (kFp8<T> && lane_index() < Copy::kWarpRows) {
      cp_async_float(&shared.k_scales[stage][Copy::row()],
                     place.batch < 0 ? nullptr : p.k_scales.at<const float>(place));
    }
    shared.k_full[stage].arrive_after_copies();
    if (tile == 0) load_q(1);
  }
  cp_async_commit();
  cp_async_wait<0>();
}

// Starts a = k q^T.
template <class T>
TERCET_DEVICE void multiply_tile(Accumulator<kPairs>& a, Operand<false> k, Operand<false> q) {
  if constexpr (kFp8<T>) {
    wgmma_fp8<false>(a, k.step(0), q.step(0));
#pragma unroll
    for (int step = 1; step < 4; ++step) wgmma_fp8<true>(a, k.step(step), q.step(step));
  } else {
    multiply<T, Into::kReplace>(a, k, q);
    multiply<T>(a, k + 1, q + kPairPanels);
  }
}

template <class T, int kHeads>
TERCET_DEVICE void score(const Params& p, const Slab& slab, const Work& work, Storage<T>& shared,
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
  const auto await_keys = [&](int tile) {
    shared.k_full[tile % kStages<T>].wait(tile / kStages<T>);
    fence_proxy_async();
  };
  shared.q_full[scorer].wait(0);
  await_keys(0);
  if (scorer == 1) pair_arrive(kTurnBarrier);

  for (int tile = 0; tile < work.tiles; ++tile, scores += kPanelSide) {
    const int stage = tile % kStages<T>;
    const bool more = tile + 1 < work.tiles;
    Accumulator<kPairs> a;
    pair_sync(kTurnBarrier + scorer);
    begin();
    multiply_tile<T>(a, across(shared.k[stage][0]), across(shared.q[scorer][0][0]));
    if (scorer == 0 || more) pair_arrive(kTurnBarrier + 1 - scorer);
    wgmma_commit();

    // All that can happen under the product does, as FP8 leaves little time after it.
    const float* k_scales = &shared.k_scales[stage][accumulator_row(0)];
    const float scales[2] = {kFp8<T> ? k_scales[0] : 1, kFp8<T> ? k_scales[8] : 1};
    if (more) await_keys(tile + 1);
    await(a);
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
        const float sum = scales[row] * sums[row];
        to = work.first_head == 0 ? sum : to + sum;
      }
    }
  }
}

template <class T, int kHeads>
__global__ void __launch_bounds__(kThreads, 1)
    scores(const __grid_constant__ Params p, const __grid_constant__ Slab slab, int first_head) {
  auto& shared = shared_storage<Storage<T>>();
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

template <class T>
void score_slab(const Params& p, const Launch& launch, const Slab& slab) {
  const int heads = padded_heads(p.heads);
  auto* kernel = scores<T, 64>;
  if (heads < 64) kernel = heads == 32 ? scores<T, 32> : scores<T, 16>;
  for (int first_head = 0; first_head < p.heads; first_head += heads) {
    enqueue(launch, kernel, {slab.blocks(), kThreads, sizeof(Storage<T>)}, p, slab, first_head);
  }
}

}  // namespace
}  // namespace tercet::index_topk::sm90

void tercet::index_topk::run_sm90(const Params& p, Launch& launch) {
  const Slabs slabs(p, launch, 2 * sm90::kPairs / sm90::padded_heads(p.heads));
  if (launch.planning()) return;
  slabs.run(p, launch, [&](const Slab& slab) {
    if (p.dtype == DType::kFloat8E4M3) return sm90::score_slab<Fp8>(p, launch, slab);
    gpu::with_half_type(p.dtype, [&]<class T>() { sm90::score_slab<T>(p, launch, slab); });
  });
}
