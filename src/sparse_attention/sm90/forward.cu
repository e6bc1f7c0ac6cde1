// Sparse attention forward on Hopper: out = softmax(scale q k^T) v over gathered keys.
//
// A block takes items of one query and 64 heads, 64 keys at a time. Its four warpgroups form a
// pipeline, which runs on from one item into the next:
//
//   loader       gathers q and the keys, half a tile at a time, into a ring      56 registers
//   scorer       s = q k^T and the online softmax; publishes p                  136
//   2 x mixer    out += p v for 256 channels each; writes out                   160
//
// The mixers are held back until the scorer has issued the next tile's product, so that theirs fill
// the tensor cores during that tile's softmax. Each takes a quarter of the channels from the front
// half and then one from the back, which frees the front half early for the next gather.
//
// The front half of q passes through the ring into the scorer's registers. That leaves shared
// memory to the rest of q (40 KiB), the ring (5 x 32) and three panels that hold a tile's RoPE
// channels and then its p (3 x 8). Only p and the result are rounded to 16 bits.
#include "sparse_attention/sm90/forward.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

constexpr int kThreads = 4 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 128;
constexpr int kScorerBarrier = 1;

// A quad of lanes has the same two rows in every warpgroup.
constexpr int kQuads = kWarpgroupThreads / 4;
TERCET_DEVICE int quad_index() { return thread_index() / 4 % kQuads; }

struct TileState {
  float2 rescale[kQuads];      // for the output so far
  float2 inverse_sum[kQuads];  // in an item's last tile
  uint64_t live;
  Barrier p_full;
};

template <bool kRope>
using Storage = ForwardStorage<kRope, TileState>;

TERCET_DEVICE int own_head(int first_head, int row) {
  const int thread = fresh_thread();
  return first_head + thread / kWarpThreads % 4 * 16 + fragment_row(thread % kWarpThreads, 2 * row);
}

TERCET_DEVICE float row_max(const Accumulator<64>& s, int row) {
  float top[4] = {-kInfinity, -kInfinity, -kInfinity, -kInfinity};  // four short chains
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (own_row(i) == row) top[i / 8] = fmaxf(top[i / 8], s[i]);
  }
  return max_lanes<4>(fmaxf(fmaxf(top[0], top[1]), fmaxf(top[2], top[3])));
}

// The running softmax of a thread's two rows, in base 2. The lanes of a quad share a reference
// logit, and each has part of the sum.
//
// A full tile is weighed against the reference as it stands, without looking for its maximum. Only
// if a lane's new keys outweigh all the row's earlier ones is the tile weighed again.
class Softmax {
 public:
  TERCET_DEVICE Softmax(const Inputs& p, int first_head) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      reference_[row] = sink_log2(p, own_head(first_head, row));
      sum_[row] = reference_[row] != -kInfinity && lane_index() % 4 == 0 ? 1 : 0;
    }
  }

  [[nodiscard]] TERCET_DEVICE float total(int row) const { return sum_lanes<4>(sum_[row]); }
  [[nodiscard]] TERCET_DEVICE float lse(int row) const {
    return (reference_[row] + log2f(total(row))) * kLn2;
  }

  // Writes a tile's unnormalised probabilities, and gives the factor for the earlier ones. `totals`
  // are those before this tile.
  template <class T>
  TERCET_DEVICE float2 update(Accumulator<64>& s, uint64_t live, bool first,
                              const float (&totals)[2], Panel& to) {
    float added[2] = {}, rescale[2] = {1, 1};
    bool unsettled[2] = {true, true};
    if (!first && live == ~uint64_t{0}) {
      weigh<T>(s, reference_, added, to);
#pragma unroll
      for (int row = 0; row < 2; ++row)
        unsettled[row] = !(added[row] < fminf(totals[row], kMaxWeight));
    }
    if (__any_sync(kAllLanes, unsettled[0] || unsettled[1])) {
      fill_dead_columns(s, live, -kInfinity);
      float shift[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float top = row_max(s, row), old = reference_[row];
        const bool asked =
            (__ballot_sync(kAllLanes, unsettled[row]) >> (fresh_lane() & ~3) & 15) != 0;
        if (asked && top > old + kSlackLog2) reference_[row] = top;
        shift[row] = reference_[row] == -kInfinity ? 0 : reference_[row];
        const float factor = ex2(old - shift[row]);
        sum_[row] *= factor;
        if (!first) rescale[row] = factor;
      }
      weigh<T>(s, shift, added, to);
    }
    sum_[0] += added[0];
    sum_[1] += added[1];
    return {rescale[0], rescale[1]};
  }

 private:
  template <class T>
  static TERCET_DEVICE void weigh(const Accumulator<64>& s, const float (&shift)[2],
                                  float (&sums)[2], Panel& to) {
    Accumulator<64> weights;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      weights[i] = ex2(s[i] - shift[own_row(i)]);
      sums[own_row(i)] = own_column(i) == 0 ? weights[i] : sums[own_row(i)] + weights[i];
    }
    RegisterPanel::round<T>(weights).store(to);
  }

  float reference_[2];
  float sum_[2];
};

template <class T, bool kRope>
TERCET_DEVICE void score(const ForwardParams& p, const UsedSlots* all_used,
                         Storage<kRope>& shared) {
  const float scale_log2 = p.scale * kLog2E;
  const bool leads_quad = lane_index() % 4 == 0;
  const int quad = quad_index();
  HalfCursor half;
  TileCursor tile;
  int q_phase = 0;
  const auto wait_for_half = [&] { shared.ring_full[half.index].wait(half.phase); };
  const auto pop = [&] {
    const int index = half.index;
    ++half;
    return index;
  };

  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    const int tiles = used.pieces(kPanelSide);
    Softmax softmax(p, Item(p.queries, p.heads, number).first_head);
    float top[2] = {-kInfinity, -kInfinity};
    RegisterPanel q_front[kHalfPanels];
    if (tiles > 0) {
      wait_for_half();
      const int index = pop();
#pragma unroll
      for (int i = 0; i < kHalfPanels; ++i) q_front[i] = RegisterPanel::load(shared.ring[index][i]);
      shared.ring_empty[index].arrive();  // in the place of both mixers
      shared.ring_empty[index].arrive();
      wait_for_half();
      fence_proxy_async();
    }

    for (int done = 0; done < tiles; ++done, ++tile) {
      TileState& state = shared.tiles[tile.index];
      const bool last = done == tiles - 1;
      const auto q_back = across(shared.q[0]);
      Accumulator<64> s;
      const auto k_front = across(shared.ring[pop()][0]);
      begin();
      multiply<T, Into::kReplace>(s, q_front[0], k_front);
#pragma unroll
      for (int i = 1; i < kHalfPanels; ++i) multiply<T>(s, q_front[i], k_front + i);
      if (done == 0) shared.q_full.wait(q_phase);
      wait_for_half();
      const auto k_back = across(shared.ring[pop()][0]);
      fence_proxy_async();
      const uint64_t live = state.live;
      begin();
      if (kRope) multiply<T>(s, q_back + kHalfPanels, across(shared.rope_then_p[tile.index]));
#pragma unroll
      for (int i = 0; i < kHalfPanels; ++i) multiply<T>(s, q_back + i, k_back + i);
      wgmma_commit();
      if (done > 0) shared.tiles[tile.previous_index()].p_full.arrive();
      float totals[] = {softmax.total(0), softmax.total(1)};
      pin(totals);
      await(s);
      if (last) shared.q_empty.arrive();
      q_phase += last ? 1 : 0;

#pragma unroll
      for (float& logit : s) logit *= scale_log2;
      pin(s);  // rounded, so that the reference's own exponent is exactly 0
      if (kRope) warpgroup_sync(kScorerBarrier);  // every warp has read the RoPE channels
      const float2 rescale =
          softmax.update<T>(s, live, done == 0, totals, shared.rope_then_p[tile.index]);
      if (leads_quad) state.rescale[quad] = rescale;
      if (last) {
        const float2 sums{softmax.total(0), softmax.total(1)};
        if (leads_quad) state.inverse_sum[quad] = {__fdividef(1, sums.x), __fdividef(1, sums.y)};
      } else {
        wait_for_half();  // first, so that one fence serves p and the next keys
      }
      fence_proxy_async();
      if (last) state.p_full.arrive();
      if (p.max_logits) {
#pragma unroll
        for (int row = 0; row < 2; ++row) top[row] = fmaxf(top[row], row_max(s, row));
      }
    }

    const Item item(p.queries, p.heads, uniform(number));  // anew, to spare registers
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int head = own_head(item.first_head, row);
      const float lse = softmax.lse(row);
      if (!leads_quad || head >= p.heads) continue;
      p.lse.at<float>(item.query)[head] = lse;
      if (p.max_logits) p.max_logits.at<float>(item.query)[head] = top[row] * kLn2;
    }
  });
}

// A mixer's two quarters of the output. A block of 512 threads may not join them in one
// accumulator.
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
  TERCET_DEVICE void store(const Rows& to, const Item& item, int heads, int mixer) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      store_heads<T>(parts[i], to, item.query, item.first_head, heads,
                     (2 * i + mixer) * kPartWidth);
    }
  }
};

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
      const int front = half.index, back = (++half).index;
      ++half;
      TileState& state = shared.tiles[tile.index];
      state.p_full.wait(tile.phase);
      const float2 rescale = state.rescale[quad_index()];
      if (__any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1)) out.scale(rescale);
      const auto weights = across(shared.rope_then_p[tile.index]);
      if (left == 1) inverse_sum = state.inverse_sum[quad_index()];
      begin(out.parts[0], out.parts[1]);
      multiply<T>(out.parts[0], weights, down(shared.ring[front][2 * mixer]));
      wgmma_commit();
      multiply<T>(out.parts[1], weights, down(shared.ring[back][2 * mixer]));
      wgmma_commit();
      wgmma_wait_earlier();
      shared.ring_empty[front].arrive();
      await(out.parts[0], out.parts[1]);
      shared.ring_empty[back].arrive();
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
    forward(const __grid_constant__ ForwardParams p, const UsedSlots* used, Pace pace) {
  auto& shared = held_storage<Storage<kRope>>();
  if (thread_index() == 0) shared.init(2 * kWarpgroupThreads);
  __syncthreads();

  const int role = warpgroup_index();
  if (role < 2) {
    setmaxnreg<160, kLaunchRegisters>();
    mix<T, kRope>(p, used, shared, role);
  } else if (role == 2) {
    setmaxnreg<136, kLaunchRegisters>();
    score<T, kRope>(p, used, shared);
  } else {
    setmaxnreg<56, kLaunchRegisters>();
    load_items<T, kPanelSide>(p, used, pace, shared);
  }
}

template <class T, bool kRope>
void start(const ForwardParams& p, const Launch& launch, const UsedSlots* used, Pace pace) {
  const Grid grid{persistent_blocks(p, launch), kThreads, sizeof(Storage<kRope>)};
  enqueue(launch, forward<T, kRope>, grid, p, used, pace);
}

void start_forward(const ForwardParams& p, Launch& launch) {
  constexpr int64_t kPacedBytes = int64_t{64} << 20;  // L2 has 50 MiB
  constexpr int kNarrowSlots = 512;  // with fewer, the narrow kernel's cost for each item prevails
  int64_t listed_bytes = 0, listed_slots = 0;
  for (const KeySetParams& set : p.sets) {
    if (!set.selection.listed) continue;
    listed_bytes += int64_t{set.selection.keys} * p.widths.total() * size_bytes(p.dtype);
    listed_slots += set.selection.slots;
  }
  auto* used = launch.take<UsedSlots>(p.queries.count());
  const Pace pace{listed_bytes > kPacedBytes ? launch.take<unsigned>(1) : nullptr};
  if (launch.planning()) return;

  count_slots(p, launch, used);
  if (pace.items_done)
    check(cudaMemsetAsync(pace.items_done, 0, sizeof(unsigned),
                          static_cast<cudaStream_t>(launch.stream())));
  if (p.heads <= kNarrowHeads && listed_slots >= kNarrowSlots) {
    start_narrow_forward(p, launch, used, pace);
  } else {
    with_half_type(p.dtype, [&]<class T>() {
      (p.widths.rope ? start<T, true> : start<T, false>)(p, launch, used, pace);
    });
  }
}

}  // namespace
}  // namespace tercet::sparse_attention::sm90

void tercet::sparse_attention::forward_sm90(const ForwardParams& p, Launch& launch) {
  sm90::start_forward(p, launch);
}
