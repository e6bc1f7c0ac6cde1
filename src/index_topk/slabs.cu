// Exact selection from a row of scores.
//
// A radix search finds the k-th best rank, 11 bits at a time from the top, and stops as soon as the
// bin that holds it is wanted whole. One more pass writes everything above that threshold, and the
// first ties on it, in index order.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "cuda/launch.cuh"
#include "index_topk/slabs.cuh"

namespace tercet::index_topk {
namespace {

using namespace gpu;

constexpr int64_t kSlabBytes = int64_t{256} << 20;
constexpr int kThreads = 512;
constexpr int kRun = 8;  // consecutive keys that one thread takes
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kThreadBins = kBins / kThreads;
constexpr int kSharedPicks = 2048;  // the most that are sorted in shared memory

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// The picks are the ranks whose top bits exceed `prefix`, and the first `ties` that equal it.
struct Threshold {
  uint32_t prefix;
  int shift;
  int ties;
  bool settled;
};

struct Storage {
  Scan::TempStorage scan;
  union {
    int bins[kBins];
    uint64_t ranked_picks[kSharedPicks];
  };
  Threshold threshold;
};

// One thread's run of a row.
struct Run {
  uint32_t ranks[kRun];
  uint32_t visible = 0;  // a bit for each

  TERCET_DEVICE Run(const float* row, const KeyList& keys, int first) {
    float4 halves[2] = {};
    if (first < keys.end) {
      halves[0] = *reinterpret_cast<const float4*>(row + first);
      halves[1] = *reinterpret_cast<const float4*>(row + first + 4);
      visible = (1U << min(keys.end - first, kRun)) - (1U << max(keys.start - first, 0));
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) ranks[i] = rank_of(reinterpret_cast<float*>(halves)[i]);
  }

  [[nodiscard]] TERCET_DEVICE bool has(int i) const { return (visible >> i & 1) != 0; }
};

// Calls visit(run, its first key) in step across the block.
template <class Visit>
TERCET_DEVICE void for_each_run(const float* row, const KeyList& keys, Visit visit) {
  for (int base = keys.start / kRun * kRun; base < keys.end; base += kThreads * kRun) {
    const int first = base + thread_index() * kRun;
    visit(Run(row, keys, first), first);
  }
}

TERCET_DEVICE Threshold find_threshold(const float* row, const KeyList& keys, int topk,
                                       Storage& shared) {
  Threshold found{0, 32, topk, false};
  while (!found.settled) {
    const int bits = min(found.shift, kDigitBits), shift = found.shift - bits;
    for (int bin = thread_index(); bin < kBins; bin += kThreads) shared.bins[bin] = 0;
    __syncthreads();
    for_each_run(row, keys, [&](const Run& run, int /*first*/) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint32_t bin = (run.ranks[i] >> shift) - (found.prefix << bits);
        if (run.has(i) && bin < 1U << bits) atomicAdd(&shared.bins[bin], 1);
      }
    });
    __syncthreads();

    const int top_bin = kBins - 1 - thread_index() * kThreadBins;
    int counts[kThreadBins], above[kThreadBins];
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) counts[i] = shared.bins[top_bin - i];
    Scan(shared.scan).ExclusiveSum(counts, above);
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) {
      if (const int ties = found.ties - above[i]; ties > 0 && ties <= counts[i]) {
        shared.threshold = {(found.prefix << bits) + top_bin - i, shift, ties,
                            ties == counts[i] || shift == 0};
      }
    }
    __syncthreads();
    found = shared.threshold;
  }
  return found;
}

TERCET_DEVICE void write_picks(const float* row, const KeyList& keys, Threshold threshold,
                               int32_t* picks, Storage& shared) {
  int all_above = 0, all_ties = 0;
  for_each_run(row, keys, [&](const Run& run, int first) {
    uint32_t is_above = 0, is_tie = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const uint32_t top = run.ranks[i] >> threshold.shift;
      is_above |= top > threshold.prefix ? 1U << i : 0;
      is_tie |= top == threshold.prefix ? 1U << i : 0;
    }
    is_above &= run.visible;
    is_tie &= run.visible;

    int before = 0, total = 0;  // both counts, in 16 bits each
    Scan(shared.scan).ExclusiveSum(__popc(is_above) | __popc(is_tie) << 16, before, total);
    int ties = all_ties + (before >> 16);
    int position = all_above + (before & 0xffff) + min(ties, threshold.ties);
    for (uint32_t left = is_above | is_tie; left != 0; left &= left - 1) {
      const int i = __ffs(static_cast<int>(left)) - 1;
      if ((is_above >> i & 1) != 0 || ties++ < threshold.ties) picks[position++] = first + i;
    }
    all_above += total & 0xffff;
    all_ties += total >> 16;
    __syncthreads();  // before the scan's storage is used again
  });
}

// A bitonic sort in which every comparison points the same way, so any count works in place.
template <class Item, class Key>
TERCET_DEVICE void sort_falling(Item* items, int count, Key key_of) {
  for (int half = 1; half < count; half *= 2) {
    for (int step = half; step > 0; step /= 2) {
      for (int pair = thread_index();; pair += kThreads) {
        const int low = pair + (pair & -step), high = low ^ (step == half ? 2 * half - 1 : step);
        if (low >= count) break;
        if (high >= count) continue;
        const Item first = items[low], second = items[high];
        if (key_of(second) > key_of(first)) {
          items[low] = second;
          items[high] = first;
        }
      }
      __syncthreads();
    }
  }
}

TERCET_DEVICE void sort_by_score(const float* row, int32_t* picks, int count, Storage& shared) {
  const auto ranked = [row](int32_t pick) {
    return uint64_t{rank_of(row[pick])} << 32 | ~static_cast<uint32_t>(pick);
  };
  if (count > kSharedPicks) return sort_falling(picks, count, ranked);
  for (int i = thread_index(); i < count; i += kThreads) shared.ranked_picks[i] = ranked(picks[i]);
  __syncthreads();
  sort_falling(shared.ranked_picks, count, [](uint64_t item) { return item; });
  for (int i = thread_index(); i < count; i += kThreads) {
    picks[i] = static_cast<int32_t>(~shared.ranked_picks[i]);
  }
}

__global__ void __launch_bounds__(kThreads, 3) select_picks(Params p, Slab slab) {
  __shared__ Storage shared;
  const Token query = slab.query(block_index());
  if (query.row >= p.queries.length) return;
  const float* row = slab.scores + block_index() * slab.pitch;
  const KeyList keys = p.selection[query];
  auto* picks = p.indices.at<int32_t>(query);

  if (keys.slots > p.topk) {
    write_picks(row, keys, find_threshold(row, keys, p.topk, shared), picks, shared);
  } else {
    for (int slot = thread_index(); slot < p.topk; slot += kThreads) picks[slot] = keys[slot];
    __syncthreads();
  }
  if (p.by_score) sort_by_score(row, picks, min(keys.slots, p.topk), shared);
  if (!p.scores) return;
  for (int slot = thread_index(); slot < p.topk; slot += kThreads) {
    p.scores.at<float>(query)[slot] = picks[slot] < 0 ? -kInfinity : row[picks[slot]];
  }
}

}  // namespace

Slabs::Slabs(const Params& p, Launch& launch, int group_size, int64_t own_bytes) {
  if (p.queries.count() == 0 || p.topk == 0) return;
  const int64_t pitch = round_up(std::max(p.selection.keys, 1), kPanelSide);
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
    enqueue(launch, select_picks, {int64_t{slab.groups} * slab.group_size, kThreads}, p, slab);
  }
}

}  // namespace tercet::index_topk
