// Sparse attention backward on Hopper.
//
//   p = exp(scale q k^T - lse)      ds = scale p (d_out v^T - delta)
//   dq = ds k                       dk += ds^T q + p^T d_out
//
// A block takes items of one query and 64 heads, 64 keys at a time. Adding a tile's dk to the sums
// in L2 takes twice as long as all of its products, so one warpgroup does nothing else. The other
// two do all the loading, and stay a tile ahead of it, from one item into the next:
//
//   left       p; dq of the first half of the channels                      208 registers
//   right      ds; dq of the second half                                    208
//   scatter    dk, 64 channels at a time, and its adds                       88
//
// Shared memory holds q (72 KiB), d_out (64), one key tile (72), p (8) and ds (8). The scatter
// warpgroup does not read the keys, so their next gather hides under it, as does the next item's
// delta. Only p, ds and the results are rounded to 16 bits.
//
// It skips the queries that the kernels of ranges.cuh take.
#include "sparse_attention/sm90/ranges.cuh"
#include "sparse_attention/sm90/sweep.cuh"
#include "sparse_attention/sm90/tile_gradients.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 168;
constexpr int kHalfWidth = kLatentWidth / 2;
constexpr int kHalfRopeWidth = kPanelSide / 2;

template <bool kRope>
struct Storage {
  TilePanels<kRope> panels;
  uint64_t live;
  int keys[2][kPanelSide];  // of even and odd tiles, because the scatter runs a tile behind
  HeadStatistics heads;
  float2 p_sums[4][kWarpThreads];  // over each left warp's heads
  bool keeps_step;

  Barrier kv_full;   // with an item's first tile, also q, d_out and the statistics
  Barrier ds_full;   // and p
  Barrier ds_empty;  // the scatter warpgroup has finished reading both
};

// An item's tiles, in the order of its sweep.
struct Tiles {
  UsedSlots used;
  int count;
  bool backwards;

  TERCET_DEVICE Tiles(UsedSlots slots, bool reversed)
      : used(slots), count(slots.pieces(kPanelSide)), backwards(reversed) {}

  TERCET_DEVICE UsedSlots::Piece operator[](int tile) const {
    return used.piece(backwards ? count - 1 - tile : tile, kPanelSide);
  }

  // The key that this lane names for a tile's gather.
  [[nodiscard]] TERCET_DEVICE int key(const Inputs& p, Token query, int tile) const {
    if (tile >= count) return -1;
    const auto [set, first_slot] = (*this)[tile];
    return p.sets[set].selection[query][first_slot + Copy::row()];
  }
};

template <class T, bool kRope>
TERCET_DEVICE void gather_keys(const SplitRows& rows, int batch, int key, int phase,
                               Storage<kRope>& shared) {
  load_keys<T>(rows, batch, key, shared.live, shared.panels);
  if (lane_index() < Copy::kWarpRows) shared.keys[phase][Copy::row()] = key;
}

template <class T>
TERCET_DEVICE void write_statistics(const BackwardParams& p, float* deltas, const Item& item,
                                    HeadStatistics& heads) {
  const int row = thread_index() / 4, head = item.first_head + row;
  const float lse = HeadStatistics::lse_of(p, item.query, head);
  const float delta = head_delta<T, 4>(p, item.query, head, head < p.heads ? kLatentWidth : 0);
  if (lane_index() % 4 == 0) heads.set(row, lse, delta, p, deltas, item);
}

// The left warpgroup does this while it would wait for ds.
template <bool kRope>
TERCET_DEVICE void add_to_means(const Accumulator<64>& p, const HeadMeans& means, const Item& item,
                                int first_slot, Storage<kRope>& shared) {
  float own[16] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) own[own_column(i)] += p[i];
  const int thread = fresh_thread();
  shared.p_sums[thread / kWarpThreads][thread % kWarpThreads] = column_sums(own);
  warpgroup_sync(kSumsWritten);
  if (thread >= kPanelSide) return;
  float sum = 0;
#pragma unroll
  for (const auto& of_warp : shared.p_sums) sum += reinterpret_cast<const float*>(of_warp)[thread];
  means.add(item, first_slot + thread, sum);
}

template <class T, bool kRope>
TERCET_DEVICE void differentiate_q(const BackwardParams& p, const BackwardScratch& scratch,
                                   const Records& records, const Sweep& sweep,
                                   Storage<kRope>& shared, int half) {
  int phase = 0;
  TilePanels<kRope>& panels = shared.panels;
  for_each_item(p, scratch.used, [&](int number, UsedSlots used) {
    if (!kRope && records.hold(used)) return;
    const Item item(p.queries, p.heads, number);
    const Tiles tiles(used, sweep.backwards(number));
    const int batch = item.query.batch;
    if (tiles.count > 0) {
      const int key = tiles.key(p, item.query, 0);
      if (half == 0) prefetch_q<T, kRope>(p, number);
      write_statistics<T>(p, scratch.delta, item, shared.heads);
      sweep.wait_for_round(number, shared.keeps_step);
      gather_keys<T>(p.sets[tiles[0].set].rows, batch, key, phase, shared);
      shared.ds_empty.wait(phase - 1);  // the last item's q and d_out have been read too
      load_heads<T>(p, item, panels);
      announce_loads(shared.kv_full);
    } else {
      sweep.count_item();
    }

    Accumulator<kHalfWidth> dq = {};
    Accumulator<kHalfRopeWidth> dq_rope = {};
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int next_key = tiles.key(p, item.query, tile + 1);
      if (tile == max(tiles.count - Sweep::kLeadTiles, 0)) sweep.count_item();
      shared.kv_full.wait(phase);
      fence_proxy_async();
      if (half == 0) {
        Accumulator<64> probabilities;
        find_p<T>(probabilities, p.scale, shared.heads, shared.live, panels);
        shared.ds_empty.wait(phase - 1);
        write_p<T>(probabilities, panels.p);
        shared.ds_full.arrive();
        const auto [set, first_slot] = tiles[tile];
        if (const HeadMeans& means = scratch.means[set]; means.result) {
          add_to_means(probabilities, means, item, first_slot, shared);
        }
      } else {
        write_ds<T>(p.scale, shared.heads, panels);
        shared.ds_full.arrive();
      }

      shared.ds_full.wait(phase);
      phase ^= 1;
      begin();
      multiply<T>(dq, across(panels.ds), down(panels.kv[half * kLatentPanels / 2]));
      if constexpr (kRope) {
        multiply<T>(dq_rope, across(panels.ds),
                    down(panels.kv[kLatentPanels], half * kHalfRopeWidth));
        finish(dq, dq_rope);
      } else {
        finish(dq);
      }
      if (tile + 1 == tiles.count) break;
      gather_keys<T>(p.sets[tiles[tile + 1].set].rows, batch, next_key, phase, shared);
      announce_loads(shared.kv_full);
    }

    store_heads<T>(dq, p.d_q.latent, item.query, item.first_head, p.heads, half * kHalfWidth);
    if constexpr (kRope) {
      store_heads<T>(dq_rope, p.d_q.rope, item.query, item.first_head, p.heads,
                     half * kHalfRopeWidth);
    }
  });
}

// From the last panel of a tile's dk to the first. Each is multiplied while the one before is
// added.
template <class T, bool kRope, bool kFixedPoint>
TERCET_DEVICE void scatter_tile(const KeySums& sums, int row, float factor,
                                Storage<kRope>& shared) {
  using Update = KeyUpdate<kFixedPoint>;
  constexpr int kPanels = TilePanels<kRope>::kPanels;
  const TilePanels<kRope>& panels = shared.panels;
  Accumulator<64> dk;
  const auto start_panel = [&](int panel, bool has_values) {
    begin();
    multiply<T, Into::kReplace>(dk, down(panels.ds), down(panels.q[0]) + panel);
    if (has_values) multiply<T>(dk, down(panels.p), down(panels.d_out[0]) + panel);
    wgmma_commit();
  };
  start_panel(kPanels - 1, !kRope);
  await(dk);
#pragma unroll 1
  for (int panel = kPanels - 1; panel > 0; --panel) {
    const Update update(dk);
    start_panel(panel - 1, true);
    update.add_to(sums, row, panel * kPanelSide, factor);
    await(dk);
  }
  shared.ds_empty.arrive();
  Update(dk).add_to(sums, row, 0, factor);
}

template <class T, bool kRope, bool kFixedPoint>
TERCET_DEVICE void differentiate_keys(const BackwardParams& p, const BackwardScratch& scratch,
                                      const Records& records, const Sweep& sweep,
                                      Storage<kRope>& shared) {
  const float factor = KeyUpdate<kFixedPoint>::scale(scratch.sums[0]);
  int phase = 0;
  for_each_item(p, scratch.used, [&](int number, UsedSlots used) {
    if (!kRope && records.hold(used)) return;
    const int batch = Item(p.queries, p.heads, number).query.batch;
    // A deterministic sweep never turns.
    const Tiles tiles(used, !kFixedPoint && sweep.backwards(number));
    for (int tile = 0; tile < tiles.count; ++tile, phase ^= 1) {
      const KeySums& sums = scratch.sums[tiles[tile].set];
      shared.ds_full.wait(phase);
      const int thread = fresh_thread(), slot = thread / kWarpThreads % 4 * 16 + thread % 16;
      const int row = sums.row(batch, shared.keys[phase][slot]);
      scatter_tile<T, kRope, kFixedPoint>(sums, row, factor, shared);
    }
  });
}

template <class T, bool kRope, bool kFixedPoint>
__global__ void __launch_bounds__(kThreads, 1)
    backward(const __grid_constant__ BackwardParams p,
             const __grid_constant__ BackwardScratch scratch,
             const __grid_constant__ Records records, const __grid_constant__ Sweep sweep) {
  auto& shared = shared_storage<Storage<kRope>>();
  if (thread_index() == 0) {
    shared.kv_full.init(4 * kWarpgroupThreads);
    shared.ds_full.init(2 * kWarpgroupThreads);
    shared.ds_empty.init(kWarpgroupThreads);
    shared.keeps_step = true;
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < 2) {
    setmaxnreg<208, kLaunchRegisters>();
    differentiate_q<T>(p, scratch, records, sweep, shared, role);
  } else {
    setmaxnreg<88, kLaunchRegisters>();
    differentiate_keys<T, kRope, kFixedPoint>(p, scratch, records, sweep, shared);
  }
}

template <class T, bool kRope>
void start(const BackwardParams& p, const Launch& launch, const BackwardScratch& scratch,
           const Records& records, const Sweep& sweep) {
  if (records.hold({{p.sets[0].selection.keys, p.sets[1].selection.keys}})) return;
  enqueue(launch, launch.deterministic() ? backward<T, kRope, true> : backward<T, kRope, false>,
          {persistent_blocks(p, launch), kThreads, sizeof(Storage<kRope>)}, p, scratch, records,
          sweep);
}

}  // namespace
}  // namespace tercet::sparse_attention::sm90

void tercet::sparse_attention::backward_sm90(const BackwardParams& p, Launch& launch) {
  const BackwardScratch scratch(p, launch);
  const auto sweep = sm90::Sweep::take(p, launch);
  const auto records = sm90::Records::take(p, launch);
  if (launch.planning()) return;
  scratch.prepare(p, launch);
  sm90::differentiate_ranges(p, scratch, records, launch);
  sweep.reset(launch);
  gpu::with_half_type(p.dtype, [&]<class T>() {
    (p.widths.rope ? sm90::start<T, true> : sm90::start<T, false>)(p, launch, scratch, records,
                                                                   sweep);
  });
  scratch.finish(p, launch);
}
