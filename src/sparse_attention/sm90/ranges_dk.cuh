// The key-major half of the backward over ranges: dk = sum over queries of ds^T q + p^T d_out.
//
// A block owns 192 keys by 256 channels for one chunk of 64 queries, which is all that the chunk
// sees through a window of 128. It walks the queries that see its keys, in order, as soon as each
// has been recorded, and adds to the sums once at the end.
//
//   loader       each query's q and ds, then its d_out and p, into a ring       32 registers
//   3 x adder    dk for 64 keys                                                160
//
// Shared memory holds the ring's four stages (4 x 56 KiB). Nothing is rounded to 16 bits.
#pragma once

#include "sparse_attention/sm90/ranges_team.cuh"

namespace tercet::sparse_attention::sm90::ranges_dk {

inline constexpr int kAdders = 3;
inline constexpr int kBlockKeys = kAdders * kPanelSide;
inline constexpr int kBlockPanels = kLatentPanels / 2;
inline constexpr int kStages = 4;
inline constexpr int kPauseNanoseconds = 200;

// A query's range, which is empty if the records do not hold it.
struct alignas(16) View {
  int start, end;
  int first_slot;  // of its records
};

struct Storage {
  struct Stage {
    Panel heads[kBlockPanels];  // q or d_out
    Panel weights[kAdders];     // ds or p, with a row for each key
  } stages[kStages];
  View views[kChunkQueries];
  Barrier full[kStages], empty[kStages];
};

// Several blocks share the keys of one chunk and set, taking kBlockKeys of them in turn.
struct Work {
  Chunk chunk;
  int set;
  int share, shares;
  int channel;
};

TERCET_DEVICE View view_of(const Inputs& p, const Records& records, Token query, int set) {
  if (query.row >= p.queries.length) return {};
  const KeyList first = p.sets[0].selection[query], second = p.sets[1].selection[query];
  if (!records.hold({{first.slots, second.slots}})) return {};
  if (set == 0) return {first.start, first.end, 0};
  return {second.start, second.end, round_up(first.slots, kPanelSide)};
}

// Calls visit(first key, end key, queries) for each of the block's stretches of keys that any query
// sees. `queries` has a bit for each one that does.
template <class Visit>
TERCET_DEVICE void for_each_stretch(const Work& work, const Storage& shared, Visit visit) {
  int low = kMaxExtent, high = 0;
  for (int query = lane_index(); query < kChunkQueries; query += kWarpThreads) {
    const View view = shared.views[query];
    if (view.start == view.end) continue;
    low = min(low, view.start);
    high = max(high, view.end);
  }
  low = __reduce_min_sync(kAllLanes, low);
  high = __reduce_max_sync(kAllLanes, high);
  for (int first = low + work.share * kBlockKeys; first < high; first += work.shares * kBlockKeys) {
    const auto vote = [&](int first_query) -> uint64_t {
      const View view = shared.views[first_query + fresh_lane()];
      return __ballot_sync(kAllLanes, max(view.start, first) < min(view.end, first + kBlockKeys));
    };
    if (const uint64_t queries = vote(0) | vote(kWarpThreads) << kWarpThreads) {
      visit(first, high, queries);
    }
  }
}

template <class T>
TERCET_DEVICE void load(const BackwardParams& p, const Records& records, const Work& work,
                        Storage& shared) {
  const int query_items = ceil_div(p.heads, kPanelSide);
  Cursor<kStages> stage;
  for_each_stretch(work, shared, [&](int first_key, int /*end_key*/, uint64_t queries) {
    int ready = 0;  // the queries before this one have been recorded
    for (; queries != 0; queries &= queries - 1) {
      const int place = __popcll(~queries & (queries - 1));
      while (ready <= place) {
        const int recorded = read_count(work.chunk.recorded + place + fresh_lane());
        const unsigned pending = __ballot_sync(kAllLanes, recorded < query_items);
        ready = place + __popc(~pending & (pending - 1));
        if (ready == place) __nanosleep(kPauseNanoseconds);
      }
      const Token query{work.chunk.first.batch, work.chunk.first.row + place};
      const int in_slab = work.chunk.in_slab + place;
#pragma unroll 1
      for (int step = 0; step < 2 * query_items; ++step, ++stage) {
        const int item = step / 2, part = step % 2;
        const Rows& heads = part == Records::kDs ? p.q.latent : p.d_out;
        const Rows slots = records.of_item<T>(in_slab * query_items + item, part);
        const View view = shared.views[place];
        Storage::Stage& to = shared.stages[stage.index];
        shared.empty[stage.index].wait(stage.phase - 1);
        copy_rows<kPanelSide, kBlockPanels>(to.heads,
                                            heads.at<T>(query, item * kPanelSide) + work.channel,
                                            heads.head_stride, 0, p.heads - item * kPanelSide);
        copy_rows<kBlockKeys, 1>(to.weights,
                                 slots.at<T>({}, view.first_slot + first_key - view.start),
                                 slots.head_stride, view.start - first_key, view.end - first_key);
        shared.full[stage.index].arrive_after_copies();
      }
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}

template <class T, bool kFixedPoint>
TERCET_DEVICE void add(const Inputs& p, const KeySums& sums, const Work& work, Storage& shared,
                       int adder) {
  Cursor<kStages> stage;
  for_each_stretch(work, shared, [&](int first_key, int end_key, uint64_t queries) {
    // A block of 512 threads may not use one accumulator of this width.
    Accumulator<2 * kPanelSide> dk[2] = {};
    for (int left = __popcll(queries) * 2 * ceil_div(p.heads, kPanelSide); left > 0;
         --left, ++stage) {
      const auto weights = across(shared.stages[stage.index].weights[adder]);
      const auto heads = down(shared.stages[stage.index].heads[0]);
      shared.full[stage.index].wait(stage.phase);
      if (first_key + adder * kPanelSide < end_key) {
        fence_proxy_async();
        begin(dk[0], dk[1]);
        multiply<T>(dk[0], weights, heads);
        multiply<T>(dk[1], weights, heads + 2);
        finish(dk[0], dk[1]);
      }
      shared.empty[stage.index].arrive();
    }

    const int thread = fresh_thread(), key = first_key + thread / kWarpThreads * 16 + thread % 16;
    const int row = sums.row(work.chunk.first.batch, key < end_key ? key : -1);
#pragma unroll
    for (int panel = 0; panel < kBlockPanels; ++panel) {
      Accumulator<64> values;
#pragma unroll
      for (int i = 0; i < 32; ++i) values[i] = dk[panel / 2][panel % 2 * 32 + i];
      KeyUpdate<kFixedPoint>(values).add_to(sums, row, work.channel + panel * kPanelSide,
                                            KeyUpdate<kFixedPoint>::scale(sums));
    }
  });
}

template <class T, bool kFixedPoint>
TERCET_DEVICE void run(const BackwardParams& p, const BackwardScratch& scratch,
                       const Records& records, const Work& work, Storage& shared) {
  if (const int place = thread_index(); place < kChunkQueries) {
    const Token query{work.chunk.first.batch, work.chunk.first.row + place};
    shared.views[place] = view_of(p, records, query, work.set);
  }
  if (thread_index() == 0) {
    for (Barrier& full : shared.full) full.init(kWarpgroupThreads);
    for (Barrier& empty : shared.empty) empty.init(kAdders * kWarpgroupThreads);
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < kAdders) {
    setmaxnreg<160, kRangesLaunchRegisters>();
    add<T, kFixedPoint>(p, scratch.sums[work.set], work, shared, role);
  } else {
    setmaxnreg<32, kRangesLaunchRegisters>();
    load<T>(p, records, work, shared);
  }
}

}  // namespace tercet::sparse_attention::sm90::ranges_dk
