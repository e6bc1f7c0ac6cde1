// The key-major half of the backward over ranges: dk = sum over queries of ds^T q + p^T d_out.
//
// A block owns 192 keys by 256 channels for one chunk of 64 queries, which is all that the chunk
// sees through a window of 128. It walks the queries that see its keys, in order, and adds to the
// sums once at the end.
//
//   loader       each query's q and ds, then its d_out and p, into a ring       32 registers
//   3 x adder    dk for 64 keys                                                160
//
// Shared memory holds the ring's four stages (4 x 56 KiB). Nothing is rounded to 16 bits.
#include "sparse_attention/sm90/ranges.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

constexpr int kAdders = 3;
constexpr int kThreads = (kAdders + 1) * kWarpgroupThreads;
constexpr int kLaunchRegisters = 128;
constexpr int kBlockKeys = kAdders * kPanelSide;
constexpr int kBlockPanels = kLatentPanels / 2;
constexpr int kStages = 4;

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
struct Shares {
  int of_set[kKeySets];

  [[nodiscard]] TERCET_HOST_DEVICE int chunk_blocks() const { return 2 * (of_set[0] + of_set[1]); }
};

// A chunk's blocks are adjacent, so that they find each other's operands in L2.
struct Work {
  Token first_query;
  int set;
  int share, shares;
  int channel;

  TERCET_DEVICE Work(const Inputs& p, Slab slab, const Shares& all) {
    const int chunk = slab.first_chunk + block_index() / all.chunk_blocks();
    const int row_chunks = ceil_div(p.queries.length, kChunkQueries);
    const int place = block_index() % all.chunk_blocks() / 2;
    first_query = {chunk / row_chunks, chunk % row_chunks * kChunkQueries};
    set = place < all.of_set[0] ? 0 : 1;
    share = place - set * all.of_set[0];
    shares = set == 0 ? all.of_set[0] : all.of_set[1];
    channel = block_index() % 2 * kBlockPanels * kPanelSide;
  }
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

// A warpgroup starts copying kPanels * 64 elements from each of kRows evenly spaced rows. Those
// outside [low, high) become zeros, and are not read.
template <int kRows, int kPanels, class T>
TERCET_DEVICE void copy_rows(Panel* to, const T* from, int64_t stride, int low, int high) {
  constexpr int kPassRows = kWarpgroupThreads / 8;
  const int thread = thread_index() % kWarpgroupThreads, own = thread / 8;
  const uint32_t place = shared_address(to) + panel_offset_bytes(own, thread % 8);
  from += own * stride + thread % 8 * 8;
#pragma unroll
  for (int row = 0; row < kRows; row += kPassRows, from += kPassRows * stride) {
    const int bytes = low - own <= row && row < high - own ? 16 : 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cp_async(place + row * kPanelRowBytes + panel * kPanelBytes, from + panel * kPanelSide,
               bytes);
    }
  }
}

template <class T>
TERCET_DEVICE void load(const BackwardParams& p, const Records& records, Slab slab,
                        const Work& work, Storage& shared) {
  const int query_items = ceil_div(p.heads, kPanelSide);
  Cursor<kStages> stage;
  for_each_stretch(work, shared, [&](int first_key, int /*end_key*/, uint64_t queries) {
    for (; queries != 0; queries &= queries - 1) {
      const int place = __popcll(~queries & (queries - 1));
      const Token query{work.first_query.batch, work.first_query.row + place};
      const int in_slab = query.batch * p.queries.length + query.row - slab.first_query;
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
      fence_proxy_async();
      begin(dk[0], dk[1]);
      multiply<T>(dk[0], weights, heads);
      multiply<T>(dk[1], weights, heads + 2);
      finish(dk[0], dk[1]);
      shared.empty[stage.index].arrive();
    }

    const int thread = fresh_thread(), key = first_key + thread / kWarpThreads * 16 + thread % 16;
    const int row = sums.row(work.first_query.batch, key < end_key ? key : -1);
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
__global__ void __launch_bounds__(kThreads, 1)
    ranges_dk(const __grid_constant__ BackwardParams p,
              const __grid_constant__ BackwardScratch scratch,
              const __grid_constant__ Records records, Slab slab, Shares shares) {
  auto& shared = shared_storage<Storage>();
  const Work work(p, slab, shares);
  if (const int place = thread_index(); place < kChunkQueries) {
    const Token query{work.first_query.batch, work.first_query.row + place};
    shared.views[place] = view_of(p, records, query, work.set);
  }
  if (thread_index() == 0) {
    for (Barrier& full : shared.full) full.init(kWarpgroupThreads);
    for (Barrier& empty : shared.empty) empty.init(kAdders * kWarpgroupThreads);
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < kAdders) {
    setmaxnreg<160, kLaunchRegisters>();
    add<T, kFixedPoint>(p, scratch.sums[work.set], work, shared, role);
  } else {
    setmaxnreg<32, kLaunchRegisters>();
    load<T>(p, records, slab, work, shared);
  }
}

}  // namespace

void start_ranges_dk(const BackwardParams& p, const BackwardScratch& scratch,
                     const Records& records, Slab slab, const Launch& launch) {
  const auto shares_of = [&](int set) {
    return ceil_div(Records::tiles_for(p.sets[set].selection), kAdders);
  };
  const Shares shares{{shares_of(0), shares_of(1)}};
  const Grid grid{int64_t{slab.chunks} * shares.chunk_blocks(), kThreads, sizeof(Storage)};
  with_half_type(p.dtype, [&]<class T>() {
    enqueue(launch, launch.deterministic() ? ranges_dk<T, true> : ranges_dk<T, false>, grid, p,
            scratch, records, slab, shares);
  });
}

}  // namespace tercet::sparse_attention::sm90
