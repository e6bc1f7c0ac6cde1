// The small passes around the attention kernels, which both GPU backends share.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/scatter.cuh"
#include "sparse_attention/params.h"

namespace tercet::sparse_attention {

// The slots of each key set that a query's kernel must visit: those up to its last live one.
struct alignas(8) UsedSlots {
  int of_set[kKeySets];

  // In pieces of `size` slots, none of which spans two sets.
  [[nodiscard]] TERCET_HOST_DEVICE int pieces(int size) const {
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

// delta = d_out . out over the first `width` channels of a head, plus the caller's share. kLanes
// neighbouring lanes share it. A width of 0 reads nothing.
template <class T, int kLanes>
TERCET_DEVICE float head_delta(const BackwardParams& p, Token query, int head, int width) {
  const T* d_out = p.d_out.at<T>(query, head);
  const T* out = p.out.at<T>(query, head);
  const bool adds = p.delta && width > 0 && gpu::lane_index() % kLanes == 0;
  float sum = adds ? p.delta.at<float>(query)[head] : 0;
  if (p.residual) {
    gpu::for_each_element<kLanes>(
        width, [&](float d, float o, float residual) { sum += d * (o + residual); }, d_out, out,
        p.residual.at<const T>(query, head));
  } else {
    gpu::for_each_element<kLanes>(width, [&](float d, float o) { sum += d * o; }, d_out, out);
  }
  return gpu::sum_lanes<kLanes>(sum);
}

// A key set's probabilities, averaged over heads. Two atomic adds to a zero commute, so each pair
// of a query's items has a layer of its own. The first is the result, and the rest are added in
// order.
struct HeadMeans {
  static constexpr int kLayerHeads = 2 * gpu::kPanelSide;

  Rows result;   // absent if nobody asked
  Rows further;  // with layers in the place of heads
  int further_layers;
  int slots;
  float share;  // of one head

  static HeadMeans take(const BackwardParams& p, int set, Launch& launch);

  [[nodiscard]] TERCET_DEVICE float* layer(Token query, int number) const {
    return number == 0 ? result.at<float>(query) : further.at<float>(query, number - 1);
  }

  // Takes a slot's sum over an item's heads.
  TERCET_DEVICE void add(const gpu::Item& item, int slot, float sum) const {
    if (slot >= slots) return;
    gpu::red_add(layer(item.query, item.first_head / kLayerHeads) + slot, share * sum);
  }
};

// What a backward kernel needs beside its parameters.
struct BackwardScratch {
  UsedSlots* used;
  float* delta;  // [queries, heads], which the kernel writes for each query that has keys
  float* key_magnitudes[kKeySets];
  unsigned* key_uses[kKeySets] = {};  // if a deterministic caller sets them: slots that name a key
  gpu::FixedPoint fixed_point;
  gpu::KeySums sums[kKeySets];
  HeadMeans means[kKeySets];

  BackwardScratch(const BackwardParams& p, Launch& launch);

  // Before and after the kernel that writes d_q and adds to the sums.
  void prepare(const BackwardParams& p, const Launch& launch) const;
  void finish(const BackwardParams& p, const Launch& launch) const;
};

}  // namespace tercet::sparse_attention
