#include <algorithm>

#include "index_topk/slabs.cuh"

namespace tercet::index_topk {

constexpr int64_t kSlabBytes = int64_t{256} << 20;

Slabs::Slabs(const Params& p, Launch& launch, int group_size, int64_t own_bytes) {
  if (p.queries.count() == 0 || p.topk == 0) return;
  const int64_t pitch = round_up(std::max(p.selection.keys, 1), kPitchKeys);
  const int groups_per_batch = ceil_div(p.queries.length, group_size);
  groups_ = p.queries.batch * groups_per_batch;
  const int64_t group_bytes = group_size * (pitch * int64_t{sizeof(float)} + own_bytes);
  const auto slabs = ceil_div<int64_t>(groups_, std::max<int64_t>(kSlabBytes / group_bytes, 1));
  const auto slab_groups = ceil_div<int64_t>(groups_, slabs);
  auto* scores = launch.take<float>(slab_groups * group_size * pitch);
  first_ = {scores, pitch, group_size, groups_per_batch, 0, static_cast<int>(slab_groups)};
}

void Slabs::run(const Params& p, const Launch& launch,
                const std::function<void(const Slab&)>& score) const {
  for (Slab slab = first_; slab.first_group < groups_; slab.first_group += slab.groups) {
    slab.groups = std::min(slab.groups, groups_ - slab.first_group);
    score(slab);
    select_rows(p, slab, launch);
  }
}

}  // namespace tercet::index_topk
