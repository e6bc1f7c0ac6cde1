// The backward for windows and fully visible keys, whose neighbouring queries share nearly all of
// their keys. Each chunk of queries has a team of blocks, of two kinds that run side by side:
//
//   ranges_dq.cuh   query-major: p, ds and dq. It records p and ds, an eighth of the bytes of dk
//   ranges_dk.cuh   key-major: dk from those records, summed in registers over the chunk
//
// The host does not know the ranges. It gives every item the same room for records, and a query
// whose ranges need more is left to backward.cu.
#pragma once

#include "sparse_attention/sm90/items.cuh"

namespace tercet::sparse_attention::sm90 {

inline constexpr int kChunkQueries = 64;

struct Records {
  // A slot holds one key's ds for an item's heads, and then its p.
  enum Part : uint8_t { kDs, kP };
  static constexpr int kSlotElements = 2 * kPanelSide;

  void* data = nullptr;     // [items of a slab, tiles * 64 slots, kSlotElements]
  int tiles = -1;           // of one item; negative if the call does not take this path
  int slab_chunks = 0;      // a slab is the chunks of one launch
  int* counters = nullptr;  // the blocks that have started, then each query's recorded items

  static Records take(const Inputs& p, Launch& launch);

  // The tiles that a set is expected to need: all of a small one, or else a window's.
  static int tiles_for(const Selection& set) {
    constexpr int kSmallSetKeys = 2048, kWindowKeys = 256;
    return ceil_div(set.keys <= kSmallSetKeys ? set.keys : kWindowKeys, kPanelSide);
  }

  [[nodiscard]] TERCET_HOST_DEVICE bool hold(UsedSlots used) const {
    return used.pieces(kPanelSide) <= tiles;
  }

  // One part of an item's slots, which stand in the place of heads.
  template <class T>
  [[nodiscard]] TERCET_DEVICE Rows of_item(int number_in_slab, int part) const {
    const int64_t first_slot = int64_t{number_in_slab} * tiles * kPanelSide;
    return {static_cast<T*>(data) + first_slot * kSlotElements + part * kPanelSide, 0, 0,
            kSlotElements};
  }
};

// Writes d_q and adds to the sums, for every query that the records hold.
void differentiate_ranges(const BackwardParams& p, const BackwardScratch& scratch,
                          const Records& records, const Launch& launch);

}  // namespace tercet::sparse_attention::sm90
