// The schedule of the query-major Hopper kernels: one block on each SM, taking items in turn.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/panel.cuh"
#include "sparse_attention/passes.cuh"

namespace tercet::sparse_attention::sm90 {

using namespace gpu;

inline int persistent_blocks(const Inputs& p, const Launch& launch) {
  return std::min(Item::count(p.queries, p.heads), launch.multiprocessors());
}

// Calls visit(item number, used slots) for the block's items, loading the slots one item ahead.
template <class Visit>
TERCET_DEVICE void for_each_item(const Inputs& p, const UsedSlots* used, Visit visit) {
  const auto items = static_cast<uint32_t>(Item::count(p.queries, p.heads));
  const auto fetch = [&](uint32_t number) {
    return number < items ? used[number / ceil_div(p.heads, kPanelSide)] : UsedSlots{};
  };
  UsedSlots next = fetch(blockIdx.x);
  for (uint32_t number = blockIdx.x; number < items; number += gridDim.x) {
    const UsedSlots current{{uniform(next.of_set[0]), uniform(next.of_set[1])}};
    next = fetch(number + gridDim.x);
    visit(static_cast<int>(number), current);
  }
}

// A warpgroup starts an item's q on its way to L2.
template <class T, bool kRope>
TERCET_DEVICE void prefetch_q(const Inputs& p, uint32_t number) {
  if (number >= static_cast<uint32_t>(Item::count(p.queries, p.heads))) return;
  const Item item(p.queries, p.heads, static_cast<int>(number));
  const int head = item.first_head + Gather<4>::row();
  if (head >= p.heads) return;
  if (lane_index() < Gather<4>::kWarpRows) {
    prefetch_l2(p.q.latent.at<T>(item.query, head), kLatentWidth * sizeof(T));
  } else if (kRope) {
    prefetch_l2(p.q.rope.at<T>(item.query, head), kPanelRowBytes);
  }
}

}  // namespace tercet::sparse_attention::sm90
