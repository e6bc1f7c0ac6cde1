// What the forward's two kernels share: a ring of half tiles, and the warpgroup that fills it.
#pragma once

#include "sparse_attention/sm90/items.cuh"

namespace tercet::sparse_attention::sm90 {

inline constexpr int kHalfPanels = kLatentPanels / 2;
inline constexpr int kHalfWidth = kLatentWidth / 2;
inline constexpr int kRingHalves = 5;
inline constexpr int kTilesInFlight = 3;  // the ring holds parts of at most this many
inline constexpr int kNarrowHeads = 32;

using HalfCursor = Cursor<kRingHalves>;
using TileCursor = Cursor<kTilesInFlight>;

// A softmax keeps its reference logit until a key's weight exceeds kSlack at least. A key with over
// 80% of the total always becomes the reference, so its p is exactly 1.
inline constexpr float kSlackLog2 = 2, kSlack = 4;
inline constexpr float kMaxWeight = 1024;  // well within fp16

// The first reference, in base 2. That of a head past the last makes its p zero, and products with
// zeros take less power.
TERCET_DEVICE float sink_log2(const Inputs& p, int head) {
  constexpr float kAboveEveryLogit = 256;  // of a q of zeros
  if (head >= p.heads) return kAboveEveryLogit;
  return p.sinks ? p.sinks[head] * kLog2E : -kInfinity;
}

// When the keys outgrow L2, blocks start each round of items together. Ascending lists then make
// them gather from the same stretch of keys at the same time. Results do not depend on the waits,
// which a block gives up if the others do not come.
struct Pace {
  unsigned* items_done = nullptr;  // null if the keys fit

  TERCET_DEVICE void count_item() const {
    if (items_done && thread_index() % kWarpgroupThreads == 0) atomicAdd(items_done, 1);
  }

  // A block that gives up makes every later wait of the call succeed at once.
  TERCET_DEVICE void wait_for_round(int item) const {
    constexpr int kMaxPolls = 300, kPauseNanoseconds = 100;
    if (!items_done) return;
    const volatile unsigned* done = items_done;
    for (int polls = 0; polls < kMaxPolls; ++polls) {
      if (__all_sync(kAllLanes, *done >= item - blockIdx.x)) return;
      __nanosleep(kPauseNanoseconds);
    }
    atomicOr(items_done, 1U << 31);
  }
};

template <bool kRope, class TileState>
struct ForwardStorage {
  static constexpr bool kHasRope = kRope;

  Panel q[kHalfPanels + kRope];
  Panel ring[kRingHalves][kHalfPanels];
  Panel rope_then_p[kTilesInFlight];
  TileState tiles[kTilesInFlight];

  Barrier q_full, q_empty;
  Barrier ring_full[kRingHalves], ring_empty[kRingHalves];

  // `readers` threads release each half.
  TERCET_DEVICE void init(int readers) {
    q_full.init(kWarpgroupThreads);
    q_empty.init(kWarpgroupThreads);
    for (Barrier& full : ring_full) full.init(2 * kWarpgroupThreads);  // copies, and stores
    for (Barrier& empty : ring_empty) empty.init(readers);
    for (TileState& state : tiles) state.p_full.init(kWarpgroupThreads);
  }
};

// The four rows from which a lane copies 16 bytes of each panel, or -1 for zeros. Unlike Gather, it
// trades them among the lanes only once for a tile, and before it waits: shuffles queue behind the
// tensor cores' reads of shared memory.
struct Picks {
  static constexpr int kPasses = 4;

  int of_pass[kPasses];
  int thread;  // read for each tile, or all that follows from it would be held in registers

  // Every lane names the key for Gather<4>::row().
  static TERCET_DEVICE Picks of_keys(int key) {
    Picks picks{.thread = fresh_thread() % kWarpgroupThreads};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      picks.of_pass[pass] = __shfl_sync(kAllLanes, key, 4 * pass + picks.thread / 8 % 4);
    return picks;
  }

  // Starts copying kPanels * 64 elements from each row.
  template <int kPanels, class T>
  TERCET_DEVICE void copy(Panel* to, const T* row_zero, int64_t stride) const {
    const int lane = thread % kWarpThreads, first_row = thread / kWarpThreads * 16;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const T* from = row_zero + static_cast<uint32_t>(of_pass[pass]) * stride + lane % 8 * 8;
      const uint32_t place = shared_address(to) + (first_row + pass / 2 * 8) * kPanelRowBytes +
                             panel_offset_bytes(pass % 2 * 4 + lane / 8, lane % 8);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        cp_async(place + panel * kPanelBytes, from + panel * kPanelSide,
                 of_pass[pass] >= 0 ? 16 : 0);
    }
  }
};

// Starts copying kPanels * 64 channels of an item's heads. Rows past the first kHeads start again
// at the first head, half a vector on. The loop stays rolled, for the loader has few registers.
template <class T, int kPanels, int kHeads = kPanelSide>
TERCET_DEVICE void copy_q(Panel* to, const Rows& rows, const Item& item, int heads, int channel) {
  const int thread = fresh_thread() % kWarpgroupThreads;
#pragma unroll 1
  for (int row = thread / 8; row < kPanelSide; row += kWarpgroupThreads / 8) {
    const int head = item.first_head + row % kHeads;
    const T* from =
        rows.at<T>(item.query, head) + channel + row / kHeads * kHalfWidth + thread % 8 * 8;
    const uint32_t place = shared_address(to) + panel_offset_bytes(row, thread % 8);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      cp_async(place + panel * kPanelBytes, from + panel * kPanelSide, head < heads ? 16 : 0);
  }
}

// The loader. With 64 heads, the front half of q passes through the ring and the back half stays in
// shared.q. With 32, the upper rows of shared.q hold the front half and the lower rows the back.
template <class T, int kHeads, class Storage>
TERCET_DEVICE void load_items(const ForwardParams& p, const UsedSlots* all_used, Pace pace,
                              Storage& shared) {
  using Copy = Gather<4>;
  constexpr bool kRope = Storage::kHasRope;
  constexpr int kLeadTiles =
      3;  // before an item's end, it counts as done and the next q is fetched
  HalfCursor half;
  TileCursor tile;
  int q_phase = 0;

  const auto push = [&](auto fill) {
    shared.ring_empty[half.index].wait(half.phase - 1);
    fill(shared.ring[half.index]);
    shared.ring_full[half.index].arrive_after_copies();
    shared.ring_full[half.index].arrive();
    ++half;
  };

  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    const int tiles = used.pieces(kPanelSide);
    if (tiles == 0) return pace.count_item();
    // The loader has few registers, so uniform() makes it derive values where it needs them.
    const auto item = [&] { return Item(p.queries, p.heads, uniform(number)); };
    if (kHeads == kPanelSide)
      push([&](Panel* to) { copy_q<T, kHalfPanels>(to, p.q.latent, item(), p.heads, 0); });
    pace.wait_for_round(number);

    int done = 0;
#pragma unroll 1
    for (int set = 0; set < kKeySets; ++set) {
      const int slots = set == 0 ? used.of_set[0] : used.of_set[1];
      if (slots == 0) continue;
      const Token query = item().query;
      const KeyList list = p.sets[set].selection[query];
      int next_key = list.fetch(Copy::row());
      for (int first_slot = 0; first_slot < slots; first_slot += kPanelSide, ++done, ++tile) {
        const int key = list.filter(next_key);
        next_key = list.fetch(first_slot + kPanelSide + Copy::row());
        const SplitRows& rows = p.sets[uniform(set)].rows;
        const T* latent = rows.latent.at<T>({query.batch, 0});
        const T* rope = rows.rope.at<T>({query.batch, 0});
        const Picks picks = Picks::of_keys(key);
        push([&](Panel* to) {
          picks.copy<kHalfPanels>(to, latent, rows.latent.row_stride);
          if (kRope) picks.copy<1>(&shared.rope_then_p[tile.index], rope, rows.rope.row_stride);
          Copy::write_mask(shared.tiles[tile.index].live, key >= 0);
        });
        push([&](Panel* to) {
          picks.copy<kHalfPanels>(to, latent + kHalfWidth, rows.latent.row_stride);
        });

        if (done == 0) {  // after the first keys, whose place is free sooner
          const Item own = item();
          shared.q_empty.wait(q_phase++ - 1);
          copy_q<T, kHalfPanels, kHeads>(shared.q, p.q.latent, own, p.heads,
                                         kHeads == kPanelSide ? kHalfWidth : 0);
          if (kRope) copy_q<T, 1>(shared.q + kHalfPanels, p.q.rope, own, p.heads, 0);
          shared.q_full.arrive_after_copies();
        }
        if (done == max(tiles - kLeadTiles, 0)) {
          pace.count_item();
          prefetch_q<T, kRope>(p, number + gridDim.x);
        }
      }
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}

void start_narrow_forward(const ForwardParams& p, const Launch& launch, const UsedSlots* used,
                          Pace pace);

}  // namespace tercet::sparse_attention::sm90
