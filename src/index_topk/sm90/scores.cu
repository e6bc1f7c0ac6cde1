// The indexer's scores on Hopper: I[t, j] = sum_g w[t, g] relu(q[t, g] . k[j]).
//
// A block holds 512 (query, head) pairs in shared memory and streams keys past them, 64 at a time.
// Keys are the rows of the product and the pairs its columns, so a thread keeps its weights in
// registers and sums over heads almost alone.
//
//   loader        copies q, then keys into a ring                            32 registers
//   4 x scorer    a = k q^T for 128 pairs; relu, weights and head sums      112
//
// A scorer's sums hide under the others' products. Shared memory holds q (128 KiB) and the ring
// (3 x 32). Nothing is rounded to 16 bits.
//
// An FP8 row fills one panel rather than two, so a stage holds twice the keys. Their scales travel
// with them, and multiply the finished sums.
#include "cuda/hopper_fp8.cuh"
#include "cuda/launch.cuh"
#include "cuda/panel.cuh"
#include "index_topk/slabs.cuh"

namespace tercet::index_topk::sm90 {
namespace {

using namespace gpu;
using Copy = Gather<4>;

constexpr int kScorers = 4;
constexpr int kThreads = (kScorers + 1) * kWarpgroupThreads;
constexpr int kLaunchRegisters = 96;
constexpr int kPairs = 128;  // of one scorer
constexpr int kPairPanels = kPairs / kPanelSide;

template <class T>
constexpr bool kFp8 = std::is_same_v<T, Fp8>;
template <class T>
constexpr int kRowPanels = kFp8<T> ? 1 : kIndexerPanels;
template <class T>
constexpr int kStageTiles = 4 / kRowPanels<T>;
template <class T>
constexpr int kStageKeys = kStageTiles<T> * kPanelSide;
constexpr int kStages = 3;
static_assert(kPitchKeys % kStageKeys<Fp8> == 0);

template <class T>
struct Storage {
  Panel q[kScorers][kRowPanels<T>][kPairPanels];
  Panel k[kStages][kStageTiles<T>][kRowPanels<T>];
  float k_scales[kStages][kStageKeys<T>];
  Barrier q_full[kScorers];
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
  int steps;  // of a stage each
};

// A group's blocks share out the keys that any of its queries sees. The last groups, the longest if
// causal, go first.
template <class T>
TERCET_DEVICE Work find_work(const Params& p, const Slab& slab, int parts, int first_head) {
  const int first_row = (slab.groups - 1 - block_index() / parts) * slab.group_size;
  const Token first_query = slab.query(first_row);
  const Token query{first_query.batch, first_query.row + lane_index()};
  int start = p.selection.keys, end = 0;
  if (lane_index() < slab.group_size && query.row < p.queries.length) {
    if (const KeyList keys = p.selection[query]; keys.slots > 0) {
      start = keys.start;
      end = keys.end;
    }
  }
  start = __reduce_min_sync(kAllLanes, start) / kStageKeys<T>;
  end = ceil_div(__reduce_max_sync(kAllLanes, end), kStageKeys<T>);
  const int share = ceil_div(max(end - start, 0), parts);
  start += block_index() % parts * share;
  return {first_query, first_row, first_head, start * kStageKeys<T>,
          clamped(end - start, 0, share)};
}

template <class T, int kHeads>
TERCET_DEVICE void load_queries(const Params& p, const Work& work, Storage<T>& shared, int scorer) {
#pragma unroll 1
  for (int panel = 0; panel < kPairPanels; ++panel) {
    const int pair = scorer * kPairs + panel * kPanelSide + Copy::row();
    const Token query{work.first_query.batch, work.first_query.row + pair / kHeads};
    const int heads = query.row < p.queries.length ? p.heads : 0;
    Copy::copy<kRowPanels<T>, kPairPanels>(
        &shared.q[scorer][0][panel],
        head_row<const T>(p.q, query, work.first_head + pair % kHeads, heads));
  }
  shared.q_full[scorer].arrive_after_copies();
}

// Keys that may lie in pages, or end early.
template <class T>
TERCET_DEVICE void gather_keys(const Params& p, Token first, Storage<T>& shared, int stage) {
#pragma unroll 1
  for (int tile = 0; tile < kStageTiles<T>; ++tile) {
    const int row = tile * kPanelSide + Copy::row(), key = first.row + row;
    const Token place =
        key < p.selection.keys ? p.pages.place_of({first.batch, key}) : Token{-1, 0};
    if (kFp8<T> && lane_index() < Copy::kWarpRows) {
      cp_async_float(&shared.k_scales[stage][row],
                     place.batch < 0 ? nullptr : p.k_scales.at<const float>(place));
    }
    Copy::copy<kRowPanels<T>>(shared.k[stage][tile],
                              place.batch < 0 ? nullptr : p.k.at<const T>(place));
  }
}

// Consecutive keys take a third of the instructions, whose issue slots the scorers need.
template <class T>
TERCET_DEVICE void copy_keys(const Params& p, Token first, Storage<T>& shared, int stage) {
  constexpr int kPassRows = kWarpgroupThreads / 8;
  const int thread = fresh_thread() % kWarpgroupThreads, row = thread / 8, chunk = thread % 8;
  const uint32_t to = shared_address(shared.k[stage]) + panel_offset_bytes(row, chunk);
  const T* from = p.k.at<const T>({first.batch, first.row + row}) + chunk * (16 / sizeof(T));
#pragma unroll 1
  for (int tile = 0; tile < kStageTiles<T>; ++tile) {
#pragma unroll
    for (int i = 0; i < kPanelSide; i += kPassRows, from += kPassRows * p.k.row_stride) {
#pragma unroll
      for (int panel = 0; panel < kRowPanels<T>; ++panel) {
        cp_async(to + (tile * kRowPanels<T> + panel) * kPanelBytes + i * kPanelRowBytes,
                 from + panel * kPanelSide, 16);
      }
    }
  }
#pragma unroll
  for (int i = 0; kFp8<T> && i < kStageKeys<T>; i += kWarpgroupThreads) {
    cp_async_float(&shared.k_scales[stage][i + thread],
                   p.k_scales.at<const float>({first.batch, first.row + i + thread}));
  }
}

template <class T, int kHeads>
TERCET_DEVICE void load(const Params& p, const Work& work, Storage<T>& shared) {
#pragma unroll 1
  for (int scorer = 0; scorer < kScorers; ++scorer)
    load_queries<T, kHeads>(p, work, shared, scorer);
  Cursor<kStages> stage;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, ++stage) {
    const Token first{work.first_query.batch, work.first_key + step * kStageKeys<T>};
    shared.k_empty[stage.index].wait(stage.phase - 1);
    if (p.pages.size == 0 && first.row + kStageKeys<T> <= p.selection.keys) {
      copy_keys(p, first, shared, stage.index);
    } else {
      gather_keys(p, first, shared, stage.index);
    }
    shared.k_full[stage.index].arrive_after_copies();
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

// The weights of a thread's columns, and the sums over heads that they give.
template <int kHeads>
class Weights {
 public:
  static constexpr int kQueries = kPairs / kHeads;

  TERCET_DEVICE Weights(const Params& p, const Work& work, int scorer) {
    const int own_head = work.first_head + fragment_column(lane_index(), 0);
#pragma unroll
    for (int n = 0; n < kQueries; ++n) {
      const Token query{work.first_query.batch, work.first_query.row + scorer * kQueries + n};
      const int heads_left = query.row < p.queries.length ? p.heads - own_head : 0;
      const float* weights = p.weights.at<const float>(query) + own_head;
#pragma unroll
      for (int i = 0; i < kHeads / 4; ++i) {
        const int head = fragment_column(0, i / 2 * 4 + i % 2);
        values_[n * kHeads / 4 + i] = head < heads_left ? weights[head] : 0;
      }
    }
  }

  // A quad has two keys. Given two queries from `first` on, its lane i returns the score of query
  // i / 2 for key i % 2.
  [[nodiscard]] TERCET_DEVICE float sum(const Accumulator<kPairs>& a, int first) const {
    constexpr int kQueryValues = kHeads / 2;  // of the accumulator
    float sums[4] = {};
#pragma unroll
    for (int i = first * kQueryValues; i < (first + 2) * kQueryValues; ++i) {
      sums[i / kQueryValues % 2 * 2 + own_row(i)] += values_[own_column(i)] * relu(a[i]);
    }
    sum_and_spread<2, 1, 4>(sums);
    return sums[0];
  }

 private:
  float values_[kPairs / 4];
};

template <class T, int kHeads, Into kInto>
TERCET_DEVICE void score(const Params& p, const Slab& slab, const Work& work, Storage<T>& shared,
                         int scorer) {
  constexpr int kQueries = Weights<kHeads>::kQueries;
  const Weights<kHeads> weights(p, work, scorer);
  const int own_key = accumulator_row(lane_index() % 2 * 2);
  float* scores = slab.scores +
                  (work.first_row + scorer * kQueries + lane_index() % 4 / 2) * slab.pitch +
                  work.first_key + own_key;
  shared.q_full[scorer].wait(0);

  Cursor<kStages> stage;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, ++stage) {
    shared.k_full[stage.index].wait(stage.phase);
    fence_proxy_async();
#pragma unroll
    for (int tile = 0; tile < kStageTiles<T>; ++tile, scores += kPanelSide) {
      Accumulator<kPairs> a;
      begin();
      multiply_tile<T>(a, across(shared.k[stage.index][0][0]) + tile * kRowPanels<T>,
                       across(shared.q[scorer][0][0]));
      wgmma_commit();
      const float scale = kFp8<T> ? shared.k_scales[stage.index][tile * kPanelSide + own_key] : 1;
      await(a);
      if (tile + 1 == kStageTiles<T>) shared.k_empty[stage.index].arrive();
#pragma unroll
      for (int first = 0; first < kQueries; first += 2) {
        const float sum = scale * weights.sum(a, first);
        float& to = scores[first * slab.pitch];
        to = kInto == Into::kAdd ? to + sum : sum;
      }
    }
  }
}

template <class T, int kHeads, Into kInto = Into::kReplace>
__global__ void __launch_bounds__(kThreads, 1)
    scores(const __grid_constant__ Params p, const __grid_constant__ Slab slab, int parts,
           int first_head) {
  auto& shared = shared_storage<Storage<T>>();
  const Work work = find_work<T>(p, slab, parts, first_head);
  if (work.steps == 0) return;
  if (thread_index() == 0) {
    for (Barrier& full : shared.q_full) full.init(kWarpgroupThreads);
    for (Barrier& full : shared.k_full) full.init(kWarpgroupThreads);
    for (Barrier& empty : shared.k_empty) empty.init(kScorers * kWarpgroupThreads);
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < kScorers) {
    setmaxnreg<112, kLaunchRegisters>();
    score<T, kHeads, kInto>(p, slab, work, shared, role);
  } else {
    setmaxnreg<32, kLaunchRegisters>();
    load<T, kHeads>(p, work, shared);
  }
}

// Starting a block is slow, so groups are cut into only enough parts to even out the SMs' work.
int count_parts(const Slab& slab, const Launch& launch) {
  constexpr int kWaves = 4;
  constexpr int64_t kFewestKeys = 1024;
  return clamped(kWaves * launch.multiprocessors() / slab.groups, 1,
                 static_cast<int>(ceil_div(slab.pitch, kFewestKeys)));
}

template <class T>
void score_slab(const Params& p, const Launch& launch, const Slab& slab) {
  const int heads = padded_heads(p.heads), parts = count_parts(slab, launch);
  const Grid grid{int64_t{slab.groups} * parts, kThreads, sizeof(Storage<T>)};
  auto* kernel = scores<T, 64>;
  if (heads < 64) kernel = heads == 32 ? scores<T, 32> : scores<T, 16>;
  enqueue(launch, kernel, grid, p, slab, parts, 0);
  for (int first_head = heads; first_head < p.heads; first_head += heads) {
    enqueue(launch, scores<T, 64, Into::kAdd>, grid, p, slab, parts, first_head);
  }
}

}  // namespace
}  // namespace tercet::index_topk::sm90

void tercet::index_topk::run_sm90(const Params& p, Launch& launch) {
  const Slabs slabs(p, launch, sm90::kScorers * sm90::kPairs / sm90::padded_heads(p.heads));
  if (launch.planning()) return;
  slabs.run(p, launch, [&](const Slab& slab) {
    if (p.dtype == DType::kFloat8E4M3) return sm90::score_slab<Fp8>(p, launch, slab);
    gpu::with_half_type(p.dtype, [&]<class T>() { sm90::score_slab<T>(p, launch, slab); });
  });
}
