// Exact selection from a row of scores, one block to a row.
//
// A radix search finds the k-th best rank, 11 bits at a time from the top, and stops as soon as the
// bin that holds it is wanted whole. One more pass writes everything above that threshold, and the
// first ties on it, in index order.
//
// A long row is read only once. The same search over a sample gives a floor that somewhat more than
// k scores should reach, and those candidates go to shared memory, in order. If they turn out too
// few or too many, the search runs on the whole row instead, so the sample never changes the picks.
#include <cub/block/block_scan.cuh>

#include "cuda/launch.cuh"
#include "index_topk/slabs.cuh"

namespace tercet::index_topk {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kRun = 8;  // consecutive scores that one thread takes
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kThreadBins = kBins / kThreads;
constexpr int kCandidates = 4096;
constexpr int kSampleStride = 17;   // in runs; a prime, so that it is in step with few patterns
constexpr int kSharedPicks = 4096;  // the most that are sorted in shared memory

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// The picks are the ranks whose top bits exceed `prefix`, and the first `ties` that equal it.
struct Threshold {
  uint32_t prefix;
  int shift;
  int ties;
  bool settled;
};

struct Candidates {
  alignas(16) float scores[kCandidates];
  int32_t keys[kCandidates];
};

struct Storage {
  union {
    Candidates candidates;
    uint64_t ranked_picks[kSharedPicks];
  };
  alignas(16) int bins[kBins];
  uint32_t words[kThreads];  // a bit for each score that reaches the floor
  Scan::TempStorage scan;
  Threshold threshold;
};

// The inverse of rank_of(). The ranks beyond either infinity's give NaN.
TERCET_DEVICE float score_of(uint32_t rank) {
  constexpr uint32_t kSign = 0x80000000U;
  return __uint_as_float(rank >= kSign ? rank - kSign : kSign | (kSign - rank));
}

// The bits from `start` to `end`, either of which may lie outside the word.
TERCET_DEVICE uint32_t bits_between(int start, int end) {
  const auto below = [](int bit) { return (uint64_t{1} << clamped(bit, 0, 32)) - 1; };
  return static_cast<uint32_t>(below(end) & ~below(start));
}

// One thread's run of scores.
struct Run {
  alignas(16) float scores[kRun];
  uint32_t visible;  // a bit for each

  [[nodiscard]] TERCET_DEVICE bool has(int i) const { return (visible >> i & 1) != 0; }
};

// The scores from `start` to `end`, of which only every `stride`-th run counts.
struct Row {
  const float* scores;
  int start;
  int end;
  int stride = 1;

  [[nodiscard]] TERCET_DEVICE int base() const { return start / kRun * kRun; }

  [[nodiscard]] TERCET_DEVICE Run run(int first) const {
    float4 halves[2] = {};
    Run run{};
    if (first < end) {
      halves[0] = *reinterpret_cast<const float4*>(scores + first);
      halves[1] = *reinterpret_cast<const float4*>(scores + first + 4);
      run.visible = (1U << min(end - first, kRun)) - (1U << max(start - first, 0));
    }
    memcpy(run.scores, halves, sizeof halves);
    return run;
  }

  // Calls visit(run, its first place) in step across the block.
  template <class Visit>
  TERCET_DEVICE void for_each_run(Visit visit) const {
#pragma unroll 1
    for (int from = base(); from < end; from += kThreads * kRun * stride) {
      const int first = from + thread_index() * kRun * stride;
      visit(run(first), first);
    }
  }
};

// Looks at no bit below `last_shift`. The row must have at least `wanted` scores.
TERCET_DEVICE Threshold find_threshold(const Row& row, int wanted, int last_shift,
                                       Storage& shared) {
  Threshold found{0, 32, wanted, false};
  while (!found.settled) {
    const int bits = min(found.shift, kDigitBits), shift = found.shift - bits;
    auto* fours = reinterpret_cast<int4*>(shared.bins);
#pragma unroll
    for (int i = 0; i < kThreadBins / 4; ++i) fours[i * kThreads + thread_index()] = {};
    __syncthreads();
    row.for_each_run([&](const Run& run, int /*first*/) {
      if (run.visible == 0) return;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint32_t bin = (rank_of(run.scores[i]) >> shift) - (found.prefix << bits);
        if (run.has(i) && bin < 1U << bits) atomicAdd(&shared.bins[bin], 1);
      }
    });
    __syncthreads();

    const int top_bin = kBins - 1 - thread_index() * kThreadBins;
    int counts[kThreadBins], own = 0, above = 0, all = 0;
#pragma unroll
    for (int i = 0; i < kThreadBins; ++i) own += counts[i] = shared.bins[top_bin - i];
    Scan(shared.scan).ExclusiveSum(own, above, all);
    if (int ties = found.ties - above; ties > 0 && ties <= own) {
#pragma unroll
      for (int i = 0; i < kThreadBins; ties -= counts[i++]) {
        if (ties <= 0 || ties > counts[i]) continue;
        shared.threshold = {(found.prefix << bits) + top_bin - i, shift, ties,
                            ties == counts[i] || shift <= last_shift};
      }
    }
    __syncthreads();
    found = shared.threshold;
  }
  return found;
}

// Writes key_at(place) for the row's `topk` best places, in order.
template <class KeyAt>
TERCET_DEVICE void write_picks(const Row& row, int topk, KeyAt key_at, int32_t* picks,
                               Storage& shared) {
  const Threshold threshold = find_threshold(row, topk, 0, shared);
  int all_above = 0, all_ties = 0;
  row.for_each_run([&](const Run& run, int first) {
    uint32_t is_above = 0, is_tie = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const uint32_t top = rank_of(run.scores[i]) >> threshold.shift;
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
      if ((is_above >> i & 1) != 0 || ties++ < threshold.ties)
        picks[position++] = key_at(first + i);
    }
    all_above += total & 0xffff;
    all_ties += total >> 16;
    __syncthreads();  // before the scan's storage is used again
  });
}

// Keeps the scores that are not below `floor`, and returns their number, or 0 if they do not fit.
//
// A warp loads 1024 scores in order and turns them into bits, which its lanes trade so that each
// has 32 consecutive ones. The few scores that are kept are then fetched again, from L2.
TERCET_DEVICE int keep_candidates(const Row& row, float floor, Storage& shared) {
  constexpr int kRuns = 32 / kRun, kWarpRun = kWarpThreads * kRun;
  Candidates& kept = shared.candidates;
  uint32_t* words = shared.words;
  auto* own_bytes = reinterpret_cast<uint8_t*>(words + warp_index() * kWarpThreads) + lane_index();
  Run runs[kRuns];
  const auto load = [&](int from) {
    const int first = from + warp_index() * kRuns * kWarpRun + lane_index() * kRun;
#pragma unroll
    for (int n = 0; n < kRuns; ++n) runs[n] = row.run(first + n * kWarpRun);
  };
  int count = 0;
  load(row.base());
#pragma unroll 1
  for (int from = row.base(); from < row.end; from += 32 * kThreads) {
#pragma unroll
    for (int n = 0; n < kRuns; ++n) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (!(runs[n].scores[i] < floor)) bits |= 1U << i;
      }
      own_bytes[n * kWarpThreads] = static_cast<uint8_t>(bits);
    }
    load(from + 32 * kThreads);
    __syncwarp();
    const int first = from + 32 * thread_index();
    uint32_t bits = words[thread_index()] & bits_between(row.start - first, row.end - first);
    int place = 0, added = 0;
    Scan(shared.scan).ExclusiveSum(__popc(bits), place, added);
    if (count + added > kCandidates) return 0;
    for (place += count; bits != 0; bits &= bits - 1) {
      kept.keys[place++] = first + __ffs(static_cast<int>(bits)) - 1;
    }
    __syncthreads();
    for (int i = count + thread_index(); i < count + added; i += kThreads) {
      cp_async_float(&kept.scores[i], row.scores + kept.keys[i]);
    }
    count += added;
  }
  return count;
}

// The number of candidates, or 0 if the row is short or the list is long.
TERCET_DEVICE int find_candidates(const Row& row, int topk, Storage& shared) {
  // For independent scores, this is at least four standard deviations above topk.
  const int aim = topk + topk / 4 + 20 * kSampleStride;
  if (row.end - row.start <= kCandidates || aim > kCandidates / 4 * 3) return 0;
  const Threshold estimate = find_threshold({row.scores, row.start, row.end, kSampleStride},
                                            aim / kSampleStride, 32 - 2 * kDigitBits, shared);
  const int count = keep_candidates(row, score_of(estimate.prefix << estimate.shift), shared);
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  return count;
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

__global__ void __launch_bounds__(kThreads, 4) select_picks(Params p, Slab slab) {
  __shared__ Storage shared;
  const Token query = slab.query(block_index());
  if (query.row >= p.queries.length) return;
  const KeyList keys = p.selection[query];
  const Row row{slab.scores + block_index() * slab.pitch, keys.start, keys.end};
  auto* picks = p.indices.at<int32_t>(query);

  if (keys.slots <= p.topk) {
    for (int slot = thread_index(); slot < p.topk; slot += kThreads) picks[slot] = keys[slot];
    __syncthreads();
  } else if (const int count = find_candidates(row, p.topk, shared); count >= p.topk) {
    const auto key_at = [](int place) { return shared.candidates.keys[place]; };
    write_picks({shared.candidates.scores, 0, count}, p.topk, key_at, picks, shared);
  } else {
    write_picks(row, p.topk, [](int place) { return place; }, picks, shared);
  }
  if (p.by_score) sort_by_score(row.scores, picks, min(keys.slots, p.topk), shared);
  if (!p.scores) return;
  for (int slot = thread_index(); slot < p.topk; slot += kThreads) {
    p.scores.at<float>(query)[slot] = picks[slot] < 0 ? -kInfinity : row.scores[picks[slot]];
  }
}

}  // namespace

void select_rows(const Params& p, const Slab& slab, const Launch& launch) {
  enqueue(launch, select_picks, {int64_t{slab.groups} * slab.group_size, kThreads}, p, slab);
}

}  // namespace tercet::index_topk
