// The small passes around the attention kernels, which both GPU backends share.
#pragma once

#include "cuda/scatter.cuh"
#include "sparse_attention/params.h"

namespace tercet::sparse_attention {

// The slots of each key set that a query's kernel must visit: those up to its last live one.
struct alignas(8) UsedSlots {
  int of_set[kKeySets];

  // In pieces of `size` slots, none of which spans two sets.
  [[nodiscard]] TERCET_DEVICE int pieces(int size) const {
    return ceil_div(of_set[0], size) + ceil_div(of_set[1], size);
  }

  struct Piece {
    int set;
    int first_slot;
  };
  [[nodiscard]] TERCET_DEVICE Piece piece(int index, int size) const {
    const int in_first = ceil_div(of_set[0], size);
    return index < in_first ? Piece{0, index * size} : Piece{1, (index - in_first) * size};
  }
};

void count_slots(const Inputs& p, const Launch& launch, UsedSlots* used);

// What a backward kernel needs beside its parameters.
struct BackwardScratch {
  UsedSlots* used;
  float* delta;  // d_out . out, [queries, heads]; 0 for a query without keys
  float* key_magnitudes[kKeySets];
  gpu::FixedPoint fixed_point;
  gpu::KeySums sums[kKeySets];

  BackwardScratch(const BackwardParams& p, Launch& launch);

  // Before and after the kernel that writes d_q and adds to the sums.
  void prepare(const BackwardParams& p, const Launch& launch) const;
  void finish(const BackwardParams& p, const Launch& launch) const;
};

}  // namespace tercet::sparse_attention
