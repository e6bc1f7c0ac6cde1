// The query-major half of the backward over ranges: dq = ds k, and the records of p and ds.
//
// An item has few tiles, so memory bounds it: it reads q, d_out and out, and writes dq. A block
// takes items in turn, and one warpgroup keeps memory busy by preparing the next:
//
//   left       p and its record; dq of the first half of the channels       200 registers
//   right      ds and its record; dq of the second half                     200
//   scout      the next item's ranges and delta; brings its q to L2         104
//
// Shared memory holds q (64 KiB), d_out (64), one key tile (64), p (8) and ds (8). An item's dq is
// stored while the next one's operands arrive.
#include "sparse_attention/sm90/ranges.cuh"
#include "sparse_attention/sm90/tile_gradients.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 168;
constexpr int kHalfWidth = kLatentWidth / 2;

// What the scout has found out about an item.
struct Briefing {
  HeadStatistics heads;
  UsedSlots used;
  int start[kKeySets];
  Barrier full, empty;
};

struct Storage {
  TilePanels<false> panels;
  uint64_t live;
  Briefing briefings[2];
  Barrier kv_full;  // with an item's first tile, also q and d_out
  Barrier ds_full;  // and p
};

// The numbers of a slab's items.
struct Items {
  uint32_t first, end;
};

constexpr int kHeadLanes = 8;

// One lane's share of the dot product of two heads. Unlike head_delta, it knows their width and
// alignment, and so has every load in flight at once.
template <class T>
TERCET_DEVICE float partial_dot(const T* left, const T* right) {
  constexpr int kLoads = kLatentWidth * sizeof(T) / sizeof(uint4) / kHeadLanes;
  uint32_t a[4 * kLoads], b[4 * kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int index = i * kHeadLanes + lane_index() % kHeadLanes;
    const uint4 loaded[] = {reinterpret_cast<const uint4*>(left)[index],
                            reinterpret_cast<const uint4*>(right)[index]};
    memcpy(a + 4 * i, &loaded[0], sizeof(uint4));
    memcpy(b + 4 * i, &loaded[1], sizeof(uint4));
  }
  pin(a);
  pin(b);
  float2 sum{};
#pragma unroll
  for (int i = 0; i < 4 * kLoads; ++i) {
    const float2 x = unpack<T>(a[i]), y = unpack<T>(b[i]);
    sum = {sum.x + x.x * y.x, sum.y + x.y * y.y};
  }
  return sum.x + sum.y;
}

template <class T>
TERCET_DEVICE void write_statistics(const BackwardParams& p, float* deltas, const Item& item,
                                    HeadStatistics& heads) {
#pragma unroll 1
  for (int row = thread_index() % kWarpgroupThreads / kHeadLanes; row < kPanelSide;
       row += kWarpgroupThreads / kHeadLanes) {
    const int head = item.first_head + row;
    const bool leads = lane_index() % kHeadLanes == 0;
    const float lse = HeadStatistics::lse_of(p, item.query, head);
    float delta = 0;
    if (head < p.heads) {
      if (p.delta && leads) delta = p.delta.at<float>(item.query)[head];
#pragma unroll 1
      for (int part = 0; part < (p.residual ? 2 : 1); ++part) {
        // d_out changes sides, or ptxas would hold all of it, unpacked, from one part to the next.
        const Rows &left = part == 0 ? p.d_out : p.residual, &right = part == 0 ? p.out : p.d_out;
        delta += partial_dot(left.at<T>(item.query, head), right.at<T>(item.query, head));
      }
    }
    delta = sum_lanes<kHeadLanes>(delta);
    if (leads) heads.set(row, lse, delta, p, deltas, item);
  }
}

template <class T>
TERCET_DEVICE void scout(const BackwardParams& p, float* deltas, const Records& records,
                         Items items, Storage& shared) {
  const int thread = thread_index() % kWarpgroupThreads;
  Cursor<2> turn;
  for (uint32_t number = items.first + blockIdx.x; number < items.end;
       number += gridDim.x, ++turn) {
    const Item item(p.queries, p.heads, static_cast<int>(number));
    const KeyList lists[] = {p.sets[0].selection[item.query], p.sets[1].selection[item.query]};
    const UsedSlots used{{lists[0].slots, lists[1].slots}};
    Briefing& briefing = shared.briefings[turn.index];
    briefing.empty.wait(turn.phase - 1);
    if (thread == 0) {
      briefing.used = used;
      briefing.start[0] = lists[0].start;
      briefing.start[1] = lists[1].start;
    }
    if (records.hold(used) && used.pieces(kPanelSide) > 0) {
      prefetch_heads<T>(p, item);
      write_statistics<T>(p, deltas, item, briefing.heads);
    }
    briefing.full.arrive();
  }
}

// The slots that a record has room for are those of whole tiles, so dead ones are written too.
template <class T>
TERCET_DEVICE void record(const Panel& panel, const Rows& to, int tile) {
  const auto by_key = RegisterPanel::load<true>(panel);
  Accumulator<64> values;
#pragma unroll
  for (int i = 0; i < 32; ++i) values[i] = by_key.at<T>(i);
  store_heads<T>(values, to, {}, tile * kPanelSide, (tile + 1) * kPanelSide, 0);
}

template <class T>
TERCET_DEVICE void differentiate_q(const BackwardParams& p, const Records& records, Items items,
                                   Storage& shared, int half) {
  TilePanels<false>& panels = shared.panels;
  const auto load_tile = [&](const Briefing& briefing, int batch, int tile) {
    const auto [set, first_slot] = briefing.used.piece(tile, kPanelSide);
    const int slot = first_slot + Copy::row();
    const int key = slot < briefing.used.of_set[set] ? briefing.start[set] + slot : -1;
    load_keys<T>(p.sets[set].rows, batch, key, shared.live, panels);
  };
  // Starts loading an item, and returns its tiles, or -1 if it is not this kernel's.
  const auto open = [&](uint32_t number, Cursor<2> turn) {
    if (number >= items.end) return -1;
    Briefing& briefing = shared.briefings[turn.index];
    briefing.full.wait(turn.phase);
    const int tiles = uniform(records.hold(briefing.used) ? briefing.used.pieces(kPanelSide) : -1);
    if (tiles <= 0) return tiles;
    const Item item(p.queries, p.heads, static_cast<int>(number));
    load_tile(briefing, item.query.batch, 0);
    load_heads<T>(p, item, panels);
    announce_loads(shared.kv_full);
    return tiles;
  };

  int phase = 0;
  Cursor<2> turn;
  int next_tiles = open(items.first + blockIdx.x, turn);
  for (uint32_t number = items.first + blockIdx.x; number < items.end; number += gridDim.x) {
    const Item item(p.queries, p.heads, static_cast<int>(number));
    Briefing& briefing = shared.briefings[turn.index];
    const int tiles = next_tiles;
    Accumulator<kHalfWidth> dq = {};
    for (int tile = 0; tile < tiles; ++tile, phase ^= 1) {
      shared.kv_full.wait(phase);
      fence_proxy_async();
      if (half == 0) {
        Accumulator<64> probabilities;
        find_p<T>(probabilities, p.scale, briefing.heads, shared.live, panels);
        write_p<T>(probabilities, panels.p);
      } else {
        write_ds<T>(p.scale, briefing.heads, panels);
      }
      shared.ds_full.arrive();
      shared.ds_full.wait(phase);
      begin();
      multiply<T>(dq, across(panels.ds), down(panels.kv[half * kLatentPanels / 2]));
      wgmma_commit();
      const int part = half == 0 ? Records::kP : Records::kDs;
      record<T>(half == 0 ? panels.p : panels.ds,
                records.of_item<T>(static_cast<int>(number - items.first), part), tile);
      await(dq);
      if (tile + 1 == tiles) continue;
      load_tile(briefing, item.query.batch, tile + 1);
      announce_loads(shared.kv_full);
    }
    briefing.empty.arrive();
    next_tiles = open(number + gridDim.x, ++turn);
    if (tiles < 0) continue;
    store_heads<T>(dq, p.d_q.latent, item.query, item.first_head, p.heads, half * kHalfWidth);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    ranges_dq(const __grid_constant__ BackwardParams p, float* deltas,
              const __grid_constant__ Records records, Items items) {
  auto& shared = shared_storage<Storage>();
  if (thread_index() == 0) {
    shared.kv_full.init(4 * kWarpgroupThreads);
    shared.ds_full.init(2 * kWarpgroupThreads);
    for (Briefing& briefing : shared.briefings) {
      briefing.full.init(kWarpgroupThreads);
      briefing.empty.init(2 * kWarpgroupThreads);
    }
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < 2) {
    setmaxnreg<200, kLaunchRegisters>();
    differentiate_q<T>(p, records, items, shared, role);
  } else {
    setmaxnreg<104, kLaunchRegisters>();
    scout<T>(p, deltas, records, items, shared);
  }
}

}  // namespace

void start_ranges_dq(const BackwardParams& p, const BackwardScratch& scratch,
                     const Records& records, Slab slab, const Launch& launch) {
  const uint32_t query_items = ceil_div(p.heads, kPanelSide);
  const Items items{slab.first_query * query_items, slab.end_query * query_items};
  const Grid grid{std::min<int64_t>(items.end - items.first, launch.multiprocessors()), kThreads,
                  sizeof(Storage)};
  with_half_type(p.dtype, [&]<class T>() {
    enqueue(launch, ranges_dq<T>, grid, p, scratch.delta, records, items);
  });
}

}  // namespace tercet::sparse_attention::sm90
