// Sparse attention forward on Hopper: out = softmax(scale q k^T) v over gathered keys.
//
// A block takes items of one query and 64 heads, 64 keys at a time. Its four warpgroups form a
// pipeline, which runs on from one item into the next:
//
//   loader       gathers q and the keys, half a tile at a time, into a ring      56 registers
//   scorer       s = q k^T and the online softmax; publishes p                  136
//   2 x mixer    out += p v for 256 channels each; writes out                   160
//
// The first mixer starts on p at once. The second is held back until the scorer has issued the next
// tile's product, so that the tensor cores have work during that tile's softmax.
//
// The front half of q passes through the ring into the scorer's registers. That leaves shared
// memory to the rest of q (40 KiB), the ring (5 x 32) and three panels that hold a tile's RoPE
// channels and then its p (3 x 8). Only p and the result are rounded to 16 bits.
#include "sparse_attention/sm90/items.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

constexpr int kThreads = 4 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 128;
constexpr int kHalfPanels = kLatentPanels / 2;
constexpr int kHalfWidth = kLatentWidth / 2;
constexpr int kRingHalves = 5;
constexpr int kTilesInFlight = 3;  // the ring holds parts of at most this many
constexpr int kPrefetchTiles = 3;  // before an item's end, the next q starts on its way to L2
constexpr int kScorerBarrier = 1;

struct TileState {
  float rescale[kPanelSide];      // for the output so far
  float inverse_sum[kPanelSide];  // in an item's last tile
  uint64_t live;
  Barrier p_full[2];  // for each mixer
};

template <bool kRope>
struct Storage {
  Panel q_back[kHalfPanels + kRope];
  Panel ring[kRingHalves][kHalfPanels];
  Panel rope_then_p[kTilesInFlight];
  TileState tiles[kTilesInFlight];

  Barrier q_full, q_empty;
  Barrier ring_full[kRingHalves], ring_empty[kRingHalves];
};

using HalfCursor = Cursor<kRingHalves>;
using TileCursor = Cursor<kTilesInFlight>;

template <class T, bool kRope>
TERCET_DEVICE void load(const ForwardParams& p, const UsedSlots* all_used, Storage<kRope>& shared) {
  using Copy = Gather<4>;
  HalfCursor half;
  TileCursor tile;
  int q_phase = 0;

  // Fills the ring's next half, and whatever `also` adds under the same barrier.
  const auto push = [&](const T* from, auto also) {
    shared.ring_empty[half.index].wait(half.phase - 1);
    Copy::copy<kHalfPanels>(shared.ring[half.index], from);
    also();
    shared.ring_full[half.index].arrive_after_copies();
    shared.ring_full[half.index].arrive();
    ++half;
  };

  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    const Item item(p.queries, p.heads, number);
    const auto q_row = [&](const Rows& rows, int channel) {
      return head_row<const T>(rows, item.query, item.first_head + Copy::row(), p.heads, channel);
    };
    const int tiles = used.pieces(kPanelSide), batch = item.query.batch;
    if (tiles > 0) push(q_row(p.q.latent, 0), [] {});
    int done = 0;
#pragma unroll 1
    for (int set = 0; set < kKeySets; ++set) {
      const int slots = set == 0 ? used.of_set[0] : used.of_set[1];
      if (slots == 0) continue;
      const SplitRows& rows = p.sets[set].rows;
      const KeyList list = p.sets[set].selection[item.query];
      int next_key = list.fetch(Copy::row());
      for (int first_slot = 0; first_slot < slots; first_slot += kPanelSide, ++done, ++tile) {
        const int key = list.filter(next_key);
        next_key = list.fetch(first_slot + kPanelSide + Copy::row());
        push(key_row<T>(rows.latent, batch, key), [&] {
          if (kRope)
            Copy::copy<1>(&shared.rope_then_p[tile.index], key_row<T>(rows.rope, batch, key));
          Copy::write_mask(shared.tiles[tile.index].live, key >= 0);
        });
        push(key_row<T>(rows.latent, batch, key, kHalfWidth), [] {});

        if (done == 0) {  // after the first keys, whose place is free sooner
          shared.q_empty.wait(q_phase++ - 1);
          Copy::copy<kHalfPanels>(shared.q_back, q_row(p.q.latent, kHalfWidth));
          if (kRope) Copy::copy<1>(shared.q_back + kHalfPanels, q_row(p.q.rope, 0));
          shared.q_full.arrive_after_copies();
        }
        if (done == max(tiles - kPrefetchTiles, 0)) prefetch_q<T, kRope>(p, number + gridDim.x);
      }
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}

// The running softmax of a thread's two rows, in base 2. Each lane of a quad has part of the sum.
struct Softmax {
  // The reference logit moves only for a key this far above it, which spares the mixers most of
  // their rescaling. A key with over 80% of the weight is always that far, so its p is exactly 1.
  static constexpr float kSlackLog2 = 2;

  float max[2];
  float sum[2];
  float top[2] = {-kInfinity, -kInfinity};  // the keys' true maximum

  TERCET_DEVICE Softmax(const Inputs& p, int first_head) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int head = first_head + accumulator_row(2 * row);
      max[row] = p.sinks && head < p.heads ? p.sinks[head] * kLog2E : -kInfinity;
      sum[row] = max[row] != -kInfinity && lane_index() % 4 == 0 ? 1 : 0;
    }
  }

  // Turns logits into unnormalised probabilities, and gives the factor for the earlier ones.
  TERCET_DEVICE void update(Accumulator<64>& s, float (&rescale)[2]) {
    float shift[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) top[own_row(i)] = fmaxf(top[own_row(i)], s[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      top[row] = max_lanes<4>(top[row]);
      const float new_max = top[row] > max[row] + kSlackLog2 ? top[row] : max[row];
      shift[row] = new_max == -kInfinity ? 0 : new_max;
      rescale[row] = ex2(max[row] - shift[row]);
      max[row] = new_max;
      sum[row] *= rescale[row];
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      s[i] = ex2(s[i] - shift[own_row(i)]);
      sum[own_row(i)] += s[i];
    }
  }
};

template <class T, bool kRope>
TERCET_DEVICE void score(const ForwardParams& p, const UsedSlots* all_used,
                         Storage<kRope>& shared) {
  const float scale_log2 = p.scale * kLog2E;
  const bool leads_quad = lane_index() % 4 == 0;
  HalfCursor half;
  TileCursor tile;
  int q_phase = 0;
  const auto pop = [&] {
    shared.ring_full[half.index].wait(half.phase);
    const int index = half.index;
    ++half;
    return index;
  };

  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    const Item item(p.queries, p.heads, number);
    const int tiles = used.pieces(kPanelSide);
    Softmax softmax(p, item.first_head);
    RegisterPanel q_front[kHalfPanels];
    if (tiles > 0) {
      const int index = pop();
#pragma unroll
      for (int i = 0; i < kHalfPanels; ++i) q_front[i] = RegisterPanel::load(shared.ring[index][i]);
      shared.ring_empty[index].arrive();
    }

    for (int done = 0; done < tiles; ++done, ++tile) {
      TileState& state = shared.tiles[tile.index];
      const bool last = done == tiles - 1;
      const auto q_back = across(shared.q_back[0]);
      Accumulator<64> s;
      const auto k_front = across(shared.ring[pop()][0]);
      fence_proxy_async();
      begin();
      multiply<T, Into::kReplace>(s, q_front[0], k_front);
#pragma unroll
      for (int i = 1; i < kHalfPanels; ++i) multiply<T>(s, q_front[i], k_front + i);
      shared.q_full.wait(q_phase);
      const auto k_back = across(shared.ring[pop()][0]);
      fence_proxy_async();
      begin();
      if (kRope) multiply<T>(s, q_back + kHalfPanels, across(shared.rope_then_p[tile.index]));
#pragma unroll
      for (int i = 0; i < kHalfPanels; ++i) multiply<T>(s, q_back + i, k_back + i);
      wgmma_commit();
      if (done > 0) shared.tiles[tile.previous_index()].p_full[1].arrive();
      const uint64_t live = state.live;
      await(s);
      if (last) {
        shared.q_empty.arrive();
        ++q_phase;
      }

#pragma unroll
      for (float& logit : s) logit *= scale_log2;
      fill_dead_columns(s, live, -kInfinity);
      float rescale[2];
      softmax.update(s, rescale);

      if (kRope) warpgroup_sync(kScorerBarrier);  // every warp has read the RoPE channels
      RegisterPanel::round<T>(s).store(shared.rope_then_p[tile.index]);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (leads_quad) state.rescale[accumulator_row(2 * row)] = rescale[row];
        if (!last) continue;
        const float sum = sum_lanes<4>(softmax.sum[row]);
        if (leads_quad) state.inverse_sum[accumulator_row(2 * row)] = __fdividef(1, sum);
      }
      fence_proxy_async();
      state.p_full[0].arrive();
      if (last) state.p_full[1].arrive();
    }

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int head = item.first_head + accumulator_row(2 * row);
      const float lse = (softmax.max[row] + log2f(sum_lanes<4>(softmax.sum[row]))) * kLn2;
      if (!leads_quad || head >= p.heads) continue;
      p.lse.at<float>(item.query)[head] = lse;
      if (p.max_logits) p.max_logits.at<float>(item.query)[head] = softmax.top[row] * kLn2;
    }
  });
}

// Half of the output. A block of 512 threads may not use one accumulator of this width.
struct Output {
  static constexpr int kPartWidth = kHalfWidth / 2;
  Accumulator<kPartWidth> parts[2] = {};

  template <class Function>
  TERCET_DEVICE void transform(Function function) {
#pragma unroll
    for (auto& part : parts) {
#pragma unroll
      for (int i = 0; i < kPartWidth / 2; ++i) part[i] = function(part[i], own_row(i));
    }
  }

  TERCET_DEVICE void scale(float2 rows) {
    transform([rows](float x, int row) { return x * (row == 0 ? rows.x : rows.y); });
  }

  template <class T>
  TERCET_DEVICE void store(const Rows& to, const Item& item, int heads, int half) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      store_heads<T>(parts[i], to, item.query, item.first_head, heads, (2 * half + i) * kPartWidth);
    }
  }
};

TERCET_DEVICE float2 own_rows(const float (&values)[kPanelSide]) {
  return {values[accumulator_row(0)], values[accumulator_row(2)]};
}

template <class T, bool kRope>
TERCET_DEVICE void mix(const ForwardParams& p, const UsedSlots* all_used, Storage<kRope>& shared,
                       int mixer) {
  HalfCursor half;
  TileCursor tile;
  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    const int tiles = used.pieces(kPanelSide);
    if (tiles > 0) ++half;  // q
    Output out;
    float2 inverse_sum{};
    for (int left = tiles; left > 0; --left, ++tile) {
      const int front = half.index, back = (++half).index, own = mixer == 0 ? front : back;
      ++half;
      TileState& state = shared.tiles[tile.index];
      state.p_full[mixer].wait(tile.phase);
      const float2 rescale = own_rows(state.rescale);
      if (__any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1)) out.scale(rescale);
      const auto weights = across(shared.rope_then_p[tile.index]);
      const auto v = down(shared.ring[own][0]);
      begin(out.parts[0], out.parts[1]);
      multiply<T>(out.parts[0], weights, v);
      multiply<T>(out.parts[1], weights, v + 2);
      finish(out.parts[0], out.parts[1]);
      if (left == 1) inverse_sum = own_rows(state.inverse_sum);
      shared.ring_empty[own].arrive();
    }

    const Item item(p.queries, p.heads, number);
    out.scale(inverse_sum);
    out.store<T>(p.out, item, p.heads, mixer);
    if (!p.residual) return;
    out.transform([](float x, int /*row*/) { return rounding_residual<T>(x); });
    out.store<T>(p.residual, item, p.heads, mixer);
  });
}

template <class T, bool kRope>
__global__ void __launch_bounds__(kThreads, 1)
    forward(const __grid_constant__ ForwardParams p, const UsedSlots* used) {
  auto& shared = shared_storage<Storage<kRope>>();
  if (thread_index() == 0) {
    shared.q_full.init(kWarpgroupThreads);
    shared.q_empty.init(kWarpgroupThreads);
    for (Barrier& full : shared.ring_full) full.init(2 * kWarpgroupThreads);  // copies, and stores
    for (Barrier& empty : shared.ring_empty) empty.init(kWarpgroupThreads);
    for (TileState& state : shared.tiles) {
      for (Barrier& full : state.p_full) full.init(kWarpgroupThreads);
    }
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < 2) {
    setmaxnreg<160, kLaunchRegisters>();
    mix<T>(p, used, shared, role);
  } else if (role == 2) {
    setmaxnreg<136, kLaunchRegisters>();
    score<T>(p, used, shared);
  } else {
    setmaxnreg<56, kLaunchRegisters>();
    load<T>(p, used, shared);
  }
}

template <class T, bool kRope>
void start(const ForwardParams& p, const Launch& launch, const UsedSlots* used) {
  const Grid grid{persistent_blocks(p, launch), kThreads, sizeof(Storage<kRope>)};
  enqueue(launch, forward<T, kRope>, grid, p, used);
}

}  // namespace
}  // namespace tercet::sparse_attention::sm90

void tercet::sparse_attention::forward_sm90(const ForwardParams& p, Launch& launch) {
  auto* used = launch.take<UsedSlots>(p.queries.count());
  if (launch.planning()) return;
  count_slots(p, launch, used);
  gpu::with_half_type(p.dtype, [&]<class T>() {
    (p.widths.rope ? sm90::start<T, true> : sm90::start<T, false>)(p, launch, used);
  });
}
