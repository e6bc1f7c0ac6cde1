// Top-k on a GPU, a slab of queries at a time: a backend's kernel writes the slab's scores to
// scratch, and one block for each query then selects from its row.
#pragma once

#include <functional>

#include "cuda/warp.cuh"
#include "index_topk/params.h"

namespace tercet::index_topk {

// Rows are padded to a multiple of this, so that a kernel may write whole runs of keys.
inline constexpr int kPitchKeys = 256;

// Consecutive groups of queries. A group never spans two batch rows, so its end may be past theirs.
struct Slab {
  float* scores;  // [groups * group_size, pitch]; only the visible keys' entries are defined
  int64_t pitch;
  int group_size;
  int groups_per_batch;
  int first_group;
  int groups;

  [[nodiscard]] TERCET_DEVICE Token query(int row) const {
    const int group = first_group + row / group_size;
    return {group / groups_per_batch, group % groups_per_batch * group_size + row % group_size};
  }
};

// Writes the picks of the slab's queries, and their scores if the call wants them.
void select_rows(const Params& p, const Slab& slab, const Launch& launch);

// Cuts a call's queries into slabs, and takes the scratch for one.
class Slabs {
 public:
  // The backend may keep `own_bytes` for each of a slab's rows, which count against its size.
  Slabs(const Params& p, Launch& launch, int group_size, int64_t own_bytes = 0);

  [[nodiscard]] int64_t rows() const { return int64_t{first_.groups} * first_.group_size; }

  void run(const Params& p, const Launch& launch,
           const std::function<void(const Slab&)>& score) const;

 private:
  Slab first_{};
  int groups_ = 0;  // of the whole call
};

}  // namespace tercet::index_topk
