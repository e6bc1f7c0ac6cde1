// The indexer's target on Hopper: p[j] = (1 / H) sum_h exp(scale q[h] . k[j] - lse[h]).
//
// Gathering the keys costs more than multiplying them, so a block takes one query and up to 128
// heads, which share each gather. Further heads are further launches.
//
//   loader        gathers tiles into a ring; adds up and writes each tile's result    88 registers
//   2 x scorer    s = q k^T for 64 heads; exponentials and their sums over a warp    208
//
// The scorers' q arrives through the ring, as its first two tiles, and then stays in registers.
// That leaves shared memory to three stages (3 x 72 KiB). Nothing is rounded to 16 bits.
#include "attention_target/params.h"
#include "cuda/launch.cuh"
#include "cuda/panel.cuh"

namespace tercet::attention_target::sm90 {
namespace {

using namespace gpu;

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 168;
constexpr int kStages = 3;
constexpr int kBlockHeads = 2 * kPanelSide;

template <bool kRope>
struct Storage {
  static constexpr int kPanels = kLatentPanels + kRope;

  Panel tiles[kStages][kPanels];
  float sums[kStages][8][kPanelSide];  // over each scoring warp's heads
  Barrier full[kStages];
  Barrier empty[kStages];  // and the stage's sums are written
};

struct Work {
  Token query;
  KeyList keys;
  int first_head;
  int scorers;  // that have any heads; as many steps carry q
  int tiles;
};

template <class T, bool kRope>
TERCET_DEVICE void load(const Params& p, const Work& work, Storage<kRope>& shared) {
  using Copy = Gather<4>;
  for (int step = 0; step < work.scorers; ++step) {
    const int head = work.first_head + step * kPanelSide + Copy::row();
    Copy::copy_split<kRope>(shared.tiles[step],
                            head_row<const T>(p.q.latent, work.query, head, p.heads),
                            head_row<const T>(p.q.rope, work.query, head, p.heads));
    shared.full[step].arrive_after_copies();
  }

  const float share = 1.0F / static_cast<float>(p.heads);
  float* target = p.target.at<float>(work.query);
  uint32_t was_live = 0;  // bit i: this lane's slot, i tiles ago
  int next_key = work.keys.fetch(Copy::row());
  for (int tile = 0; tile < work.tiles + kStages; ++tile) {
    const int step = work.scorers + tile, stage = step % kStages;
    const int key = work.keys.filter(next_key), batch = work.query.batch;
    next_key = work.keys.fetch((tile + 1) * kPanelSide + Copy::row());
    was_live = was_live << 1 | (key >= 0 ? 1 : 0);
    shared.empty[stage].wait(step / kStages - 1);

    // Read the stage's last result before its next tile can overwrite it.
    float sum = 0;
    const bool has_result = tile >= kStages;
    for (int warp = 0; has_result && warp < 4 * work.scorers; ++warp) {
      sum += shared.sums[stage][warp][Copy::row()];
    }
    if (tile < work.tiles) {
      Copy::copy_split<kRope>(shared.tiles[stage], key_row<T>(p.keys.rows.latent, batch, key),
                              key_row<T>(p.keys.rows.rope, batch, key));
      shared.full[stage].arrive_after_copies();
    }
    const int slot = (tile - kStages) * kPanelSide + Copy::row();
    if (has_result && slot < work.keys.slots && lane_index() < Copy::kWarpRows) {
      const float earlier_heads = work.first_head == 0 ? 0 : target[slot];
      target[slot] = (was_live >> kStages & 1) != 0 ? earlier_heads + share * sum : 0;
    }
  }
}

template <class T, bool kRope>
TERCET_DEVICE void score(const Params& p, const Work& work, Storage<kRope>& shared, int scorer) {
  constexpr int kPanels = Storage<kRope>::kPanels;
  float lse_log2[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int head = work.first_head + scorer * kPanelSide + accumulator_row(2 * row);
    lse_log2[row] = head < p.heads ? p.lse.at<float>(work.query)[head] * kLog2E : kInfinity;
  }

  RegisterPanel q[kPanels];
  shared.full[scorer].wait(0);
#pragma unroll
  for (int i = 0; i < kPanels; ++i) q[i] = RegisterPanel::load(shared.tiles[scorer][i]);
  for (int step = 0; step < work.scorers; ++step) {
    shared.full[step].wait(0);  // so that no later wait on it is two phases ahead
    shared.empty[step].arrive();
  }

  for (int step = work.scorers; step < work.scorers + work.tiles; ++step) {
    const int stage = step % kStages;
    const auto k = across(shared.tiles[stage][0]);
    Accumulator<64> s;
    shared.full[stage].wait(step / kStages);
    fence_proxy_async();
    begin();
    multiply<T, Into::kReplace>(s, q[0], k);
#pragma unroll
    for (int i = 1; i < kPanels; ++i) multiply<T>(s, q[i], k + i);
    finish(s);

    float own[16] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      own[own_column(i)] += ex2(s[i] * (p.scale * kLog2E) - lse_log2[own_row(i)]);
    }
    reinterpret_cast<float2*>(shared.sums[stage][warp_index()])[lane_index()] = column_sums(own);
    shared.empty[stage].arrive();
  }
}

template <class T, bool kRope>
__global__ void __launch_bounds__(kThreads, 1)
    target(const __grid_constant__ Params p, int first_head) {
  auto& shared = shared_storage<Storage<kRope>>();
  const Token query = p.queries[block_index()];
  const KeyList keys = p.keys.selection[query];
  const Work work{query, keys, first_head, p.heads - first_head > kPanelSide ? 2 : 1,
                  ceil_div(used_slots(keys), kPanelSide)};
  for (int slot = work.tiles * kPanelSide + thread_index(); slot < keys.slots; slot += kThreads) {
    p.target.at<float>(query)[slot] = 0;
  }
  if (work.tiles == 0) return;
  if (thread_index() == 0) {
    for (Barrier& full : shared.full) full.init(kWarpgroupThreads);
    for (Barrier& empty : shared.empty) empty.init(kWarpgroupThreads * work.scorers);
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < 2) {
    setmaxnreg<208, kLaunchRegisters>();
    if (role < work.scorers) score<T>(p, work, shared, role);
  } else {
    setmaxnreg<88, kLaunchRegisters>();
    load<T>(p, work, shared);
  }
}

template <class T, bool kRope>
void start(const Params& p, const Launch& launch) {
  const Grid grid{p.queries.count(), kThreads, sizeof(Storage<kRope>)};
  for (int head = 0; head < p.heads; head += kBlockHeads) {
    enqueue(launch, target<T, kRope>, grid, p, head);
  }
}

}  // namespace
}  // namespace tercet::attention_target::sm90

void tercet::attention_target::run_sm90(const Params& p, Launch& launch) {
  if (launch.planning()) return;
  gpu::with_half_type(p.dtype, [&]<class T>() {
    (p.widths.rope ? sm90::start<T, true> : sm90::start<T, false>)(p, launch);
  });
}
