// The forward for up to 32 heads, with every product transposed: the rows of a wgmma are keys or
// channels, and its columns are heads. That halves the products and the softmax of forward.cu.
//
//   loader       gathers q and the keys, half a tile at a time, into a ring     120 registers
//   scorer       s = k q^T and the online softmax; publishes p                  168
//   mixer        out^T += v^T p; writes out                                     216
//
// Shared memory holds q (40 KiB), the ring (5 x 32) and three panels that hold a tile's RoPE
// channels and then its p (3 x 8). Only p and the result are rounded to 16 bits.
#include "sparse_attention/sm90/forward.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

constexpr int kHeads = kNarrowHeads;
constexpr int kOwnHeads = kHeads / 4;  // of a thread
constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 168;
constexpr int kScorerBarrier = 1;

using PerHead = float[kOwnHeads];

// A value for each head. Lanes at the same place in their quads have the same heads.
struct alignas(16) HeadValues {
  PerHead of_lane[4];

  TERCET_DEVICE void write(const PerHead& values) {
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) of_lane[lane_index() % 4][i] = values[i];
  }
  TERCET_DEVICE float operator[](int i) const { return of_lane[lane_index() % 4][i]; }
};

struct TileState {
  HeadValues rescale;      // for the output so far, if any warp asked
  HeadValues inverse_sum;  // in an item's last tile
  uint8_t asks[4];         // whether each scorer warp wants a reference to move
  uint64_t live;
  Barrier p_full;

  [[nodiscard]] TERCET_DEVICE bool moves() const {
    uint32_t all;
    memcpy(&all, __builtin_assume_aligned(asks, 4), sizeof all);
    return uniform(static_cast<int>(all)) != 0;
  }
};

template <bool kRope>
struct Storage : ForwardStorage<kRope, TileState> {
  HeadValues of_warp[4];
};

TERCET_DEVICE int own_head(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

// Combines each head's values over the warpgroup, and gives the results to all.
template <class Combine>
TERCET_DEVICE void over_keys(PerHead& values, HeadValues (&of_warp)[4], Combine combine) {
#pragma unroll
  for (int step = 4; step < kWarpThreads; step *= 2) {
#pragma unroll
    for (float& value : values) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  warpgroup_sync(kScorerBarrier);  // the last results have been read
  if (lane_index() < 4) of_warp[warp_index() % 4].write(values);
  warpgroup_sync(kScorerBarrier);
#pragma unroll
  for (int i = 0; i < kOwnHeads; ++i) {
    values[i] =
        combine(combine(of_warp[0][i], of_warp[1][i]), combine(of_warp[2][i], of_warp[3][i]));
  }
}

// A head's keys are spread over the whole warpgroup, so its maximum is dear. Each thread instead
// sums its own keys, and asks for a new reference only for one that far outweighs that sum.
template <class T, bool kRope>
TERCET_DEVICE void score(const ForwardParams& p, const UsedSlots* all_used,
                         Storage<kRope>& shared) {
  const float scale_log2 = p.scale * kLog2E;
  const bool reports = thread_index() % kWarpgroupThreads < 4;
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  HalfCursor half;
  TileCursor tile;
  int q_phase = 0;
  const auto pop = [&] {
    shared.ring_full[half.index].wait(half.phase);
    const auto keys = across(shared.ring[half.index][0]);
    ++half;
    fence_proxy_async();
    return keys;
  };

  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    const int tiles = used.pieces(kPanelSide);
    PerHead reference, sum, top;
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      reference[i] = sink_log2(p, own_head(i));
      sum[i] = reports && reference[i] != -kInfinity ? 1 : 0;
      top[i] = -kInfinity;
    }
    if (tiles > 0) shared.q_full.wait(q_phase);
    q_phase += tiles > 0 ? 1 : 0;

    for (int done = 0; done < tiles; ++done, ++tile) {
      TileState& state = shared.tiles[tile.index];
      Panel& rope_then_p = shared.rope_then_p[tile.index];
      const bool last = done == tiles - 1;
      const auto q_front = across(shared.q[0]), q_back = across(shared.q[0], kHeads);
      Accumulator<kHeads> s;
      const auto k_front = pop();
      begin();
      multiply<T, Into::kReplace>(s, k_front, q_front);
#pragma unroll
      for (int i = 1; i < kHalfPanels; ++i) multiply<T>(s, k_front + i, q_front + i);
      if (kRope) multiply<T>(s, across(rope_then_p), q_front + kHalfPanels);
      const auto k_back = pop();
      const uint64_t live = state.live >> accumulator_row(0);
      begin();
#pragma unroll
      for (int i = 0; i < kHalfPanels; ++i) multiply<T>(s, k_back + i, q_back + i);
      wgmma_commit();
      PerHead limit;
#pragma unroll
      for (int i = 0; i < kOwnHeads; ++i)
        limit[i] = reference[i] + lg2(fminf(kSlack * fmaxf(sum[i], 1), kMaxWeight));
      pin(limit);
      await(s);
      if (last) shared.q_empty.arrive();

#pragma unroll
      for (int i = 0; i < kHeads / 2; ++i)
        s[i] = (live >> 8 * own_row(i) & 1) != 0 ? s[i] * scale_log2 : -kInfinity;
      pin(s);
      PerHead highest;
      bool asks = false;
#pragma unroll
      for (int i = 0; i < kOwnHeads; ++i) {
        highest[i] = fmaxf(s[i / 2 * 4 + i % 2], s[i / 2 * 4 + i % 2 + 2]);
        top[i] = fmaxf(top[i], highest[i]);
        asks |= highest[i] > limit[i];
      }
      asks = __any_sync(kAllLanes, asks);
      if (lane_index() == 0) state.asks[warp_index() % 4] = asks ? 1 : 0;
      warpgroup_sync(kScorerBarrier);  // also, every warp has read the RoPE channels

      if (state.moves()) {
#pragma unroll
        for (int i = 0; i < kOwnHeads; ++i)
          highest[i] = highest[i] > limit[i] ? highest[i] : reference[i];
        over_keys(highest, shared.of_warp, larger);
        PerHead rescale;
#pragma unroll
        for (int i = 0; i < kOwnHeads; ++i) {
          rescale[i] = highest[i] == reference[i] ? 1 : ex2(reference[i] - highest[i]);
          reference[i] = highest[i];
          sum[i] *= rescale[i];
        }
        if (reports) state.rescale.write(rescale);
        __syncwarp();
      }
#pragma unroll
      for (int i = 0; i < kHeads / 2; ++i) {
        const float shift = reference[own_column(i)];
        s[i] = ex2(s[i] - (shift == -kInfinity ? 0 : shift));
        sum[own_column(i)] += s[i];
      }
#pragma unroll
      for (int step = 0; step < kHeads / 16; ++step)
        stmatrix<true>(RegisterPanel::address<true>(rope_then_p, step),
                       round_fragment<T>(s + 8 * step));
      if (last) {
        over_keys(sum, shared.of_warp, [](float a, float b) { return a + b; });
        PerHead inverse;
#pragma unroll
        for (int i = 0; i < kOwnHeads; ++i) inverse[i] = __fdividef(1, sum[i]);
        if (reports) state.inverse_sum.write(inverse);
        __syncwarp();
      }
      fence_proxy_async();
      state.p_full.arrive();
    }

    if (p.max_logits) over_keys(top, shared.of_warp, larger);
    const Token query = p.queries[number];
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      const float lse = (reference[i] + log2f(sum[i])) * kLn2;
      if (!reports || own_head(i) >= p.heads) continue;
      p.lse.at<float>(query)[own_head(i)] = lse;
      if (p.max_logits) p.max_logits.at<float>(query)[own_head(i)] = top[i] * kLn2;
    }
  });
}

// The output's rows are channels. Each warp trades values until a lane has 8 channels of one head.
template <class T>
TERCET_DEVICE void store(const Accumulator<kHeads> (&out)[kLatentPanels], const Rows& rows,
                         Token query, int heads) {
  const int lane = fresh_lane();
  const int head = lane / 4 % 2 + lane % 4 * 2 + lane / 8 * 8;
  T* to = head_row<T>(rows, query, head, heads, warp_index() % 4 * 16);
#pragma unroll
  for (int panel = 0; panel < kLatentPanels; ++panel) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float even = out[panel][4 * i + 2 * row], odd = out[panel][4 * i + 2 * row + 1];
        trade(even, odd, 4);
        pairs[i] = pack<T>(even, odd);
      }
      trade(pairs[0], pairs[1], 8);
      trade(pairs[2], pairs[3], 8);
      trade(pairs[0], pairs[2], 16);
      trade(pairs[1], pairs[3], 16);
      if (to)
        __stcs(reinterpret_cast<uint4*>(to + panel * kPanelSide + 8 * row),
               uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }
}

template <class T, bool kRope>
TERCET_DEVICE void mix(const ForwardParams& p, const UsedSlots* all_used, Storage<kRope>& shared) {
  HalfCursor half;
  TileCursor tile;
  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    Accumulator<kHeads> out[kLatentPanels] = {};
    const auto transform = [&](auto function) {
#pragma unroll
      for (auto& part : out) {
#pragma unroll
        for (int i = 0; i < kHeads / 2; ++i) part[i] = function(part[i], own_column(i));
      }
    };
    PerHead inverse_sum = {};
    for (int left = used.pieces(kPanelSide); left > 0; --left, ++tile) {
      TileState& state = shared.tiles[tile.index];
      state.p_full.wait(tile.phase);
      if (state.moves()) transform([&](float x, int i) { return x * state.rescale[i]; });
      if (left == 1) {
#pragma unroll
        for (int i = 0; i < kOwnHeads; ++i) inverse_sum[i] = state.inverse_sum[i];
      }
      const auto weights = across(shared.rope_then_p[tile.index]);
#pragma unroll
      for (int first = 0; first < kLatentPanels; first += kHalfPanels, ++half) {
        const auto v = down(shared.ring[half.index][0]);
        begin(out[first], out[first + 1], out[first + 2], out[first + 3]);
#pragma unroll
        for (int i = 0; i < kHalfPanels; ++i) multiply<T>(out[first + i], v + i, weights);
        finish(out[first], out[first + 1], out[first + 2], out[first + 3]);
        shared.ring_empty[half.index].arrive();
      }
    }

    transform([&](float x, int i) { return x * inverse_sum[i]; });
    store<T>(out, p.out, p.queries[number], p.heads);
    if (!p.residual) return;
    transform([](float x, int /*head*/) { return rounding_residual<T>(x); });
    store<T>(out, p.residual, p.queries[number], p.heads);
  });
}

template <class T, bool kRope>
__global__ void __launch_bounds__(kThreads, 1)
    forward_narrow(const __grid_constant__ ForwardParams p, const UsedSlots* used, Pace pace) {
  auto& shared = held_storage<Storage<kRope>>();
  if (thread_index() == 0) shared.init(kWarpgroupThreads);
  __syncthreads();

  const int role = warpgroup_index();
  if (role == 0) {
    setmaxnreg<216, kLaunchRegisters>();
    mix<T, kRope>(p, used, shared);
  } else if (role == 1) {
    score<T, kRope>(p, used, shared);
  } else {
    setmaxnreg<120, kLaunchRegisters>();
    load_items<T, kHeads>(p, used, pace, shared);
  }
}

template <class T, bool kRope>
void start(const ForwardParams& p, const Launch& launch, const UsedSlots* used, Pace pace) {
  const Grid grid{persistent_blocks(p, launch), kThreads, sizeof(Storage<kRope>)};
  enqueue(launch, forward_narrow<T, kRope>, grid, p, used, pace);
}

}  // namespace

void start_narrow_forward(const ForwardParams& p, const Launch& launch, const UsedSlots* used,
                          Pace pace) {
  with_half_type(p.dtype, [&]<class T>() {
    (p.widths.rope ? start<T, true> : start<T, false>)(p, launch, used, pace);
  });
}

}  // namespace tercet::sparse_attention::sm90
