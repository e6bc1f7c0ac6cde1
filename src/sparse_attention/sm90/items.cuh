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

// The kernel's shared memory, at an address that ptxas keeps instead of deriving it in every loop.
template <class Storage>
TERCET_DEVICE Storage& held_storage() {
  auto* bytes = reinterpret_cast<std::byte*>(&shared_storage<Storage>());
  const auto address = static_cast<int>(shared_address(bytes));
  return *reinterpret_cast<Storage*>(bytes + (uniform(address) - address));
}

// A warpgroup starts an item's q on its way to L2. A warp issues its lanes' prefetches one by one,
// so heads that lie close together share one.
template <class T, bool kRope>
TERCET_DEVICE void prefetch_q(const Inputs& p, uint32_t number) {
  if (number >= static_cast<uint32_t>(Item::count(p.queries, p.heads))) return;
  const Item item(p.queries, p.heads, static_cast<int>(number));
  const int lane = fresh_lane(), first = item.first_head + Gather<4>::first_row();
  const int heads = min(p.heads - first, Gather<4>::kWarpRows);
  const auto prefetch = [&](const Rows& rows, int width) {
    const bool close = 0 <= rows.head_stride && rows.head_stride <= kLatentWidth + kPanelSide;
    const int span = width + (close ? (heads - 1) * static_cast<int>(rows.head_stride) : 0);
    if (lane < (close ? min(heads, 1) : heads))
      prefetch_l2(rows.at<T>(item.query, first + lane), span * sizeof(T));
  };
  prefetch(p.q.latent, kLatentWidth);
  if (kRope) prefetch(p.q.rope, kPanelSide);
}

}  // namespace tercet::sparse_attention::sm90
