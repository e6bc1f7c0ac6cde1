// Sparse attention forward on Hopper: out = softmax(scale q k^T) v over gathered keys.
//
// One persistent block on each SM takes items of one query and 64 heads, 64 keys at a time. Its
// four warpgroups form a pipeline, which runs on from one item into the next:
//
//   loader       gathers q, and key tiles into two stages, each in two halves     56 registers
//   scorer       s = q k^T and the online softmax; publishes p                   136
//   2 x mixer    out += p v for 256 channels each; writes out                    160
//
// While the mixers multiply one tile, the scorer works on the next. Shared memory holds q (72 KiB),
// the stages (2 x 72) and p (8). Only p and the result are rounded to 16 bits.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/panel.cuh"
#include "sparse_attention/passes.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

using namespace gpu;

constexpr int kThreads = 4 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 128;
constexpr int kStages = 2;
constexpr int kHalfPanels = kLatentPanels / 2;
constexpr int kHalfWidth = kLatentWidth / 2;
constexpr int kPrefetchTiles = 3;  // before an item's end, the next q starts on its way to L2

template <bool kRope>
struct Storage {
  static constexpr int kPanels = kLatentPanels + kRope;

  Panel q[kPanels];
  Panel kv[kStages][kPanels];  // the first half also has the RoPE panel
  Panel p;
  float rescale[kPanelSide];      // for the output so far, beside each p
  float inverse_sum[kPanelSide];  // beside an item's last p
  uint64_t live[kStages];

  Barrier q_full, q_empty;
  Barrier kv_full[kStages][2];
  Barrier kv_empty[kStages][2];  // that half's mixer has finished with the tile, and so with its p
  Barrier p_full;
};

// Counts a block's tiles, to name their stage and the phase of its barriers.
struct Step {
  uint32_t count = 0;

  [[nodiscard]] TERCET_DEVICE int stage() const { return static_cast<int>(count % kStages); }
  [[nodiscard]] TERCET_DEVICE int phase() const { return static_cast<int>(count / kStages); }
  [[nodiscard]] TERCET_DEVICE Step previous() const { return {count - 1}; }
};

// Calls visit(item, used slots) for each of the block's items, loading the slots one item ahead.
template <class Visit>
TERCET_DEVICE void for_each_item(const Inputs& p, const UsedSlots* used, Visit visit) {
  const auto items = static_cast<uint32_t>(Item::count(p.queries, p.heads));
  const auto fetch = [&](uint32_t item) {
    return item < items ? used[item / ceil_div(p.heads, kPanelSide)] : UsedSlots{};
  };
  UsedSlots next = fetch(blockIdx.x);
  for (uint32_t item = blockIdx.x; item < items; item += gridDim.x) {
    const UsedSlots current{{uniform(next.of_set[0]), uniform(next.of_set[1])}};
    next = fetch(item + gridDim.x);
    visit(static_cast<int>(item), current);
  }
}

template <class T, bool kRope>
TERCET_DEVICE void prefetch_q(const Inputs& p, uint32_t next_item) {
  if (next_item >= static_cast<uint32_t>(Item::count(p.queries, p.heads))) return;
  const Item item(p.queries, p.heads, static_cast<int>(next_item));
  const int head = item.first_head + Gather<4>::row();
  if (head >= p.heads) return;
  if (lane_index() < 16) {
    prefetch_l2(p.q.latent.at<T>(item.query, head), kLatentWidth * sizeof(T));
  } else if (kRope) {
    prefetch_l2(p.q.rope.at<T>(item.query, head), kPanelRowBytes);
  }
}

template <class T, bool kRope>
TERCET_DEVICE void load(const ForwardParams& p, const UsedSlots* all_used, Storage<kRope>& shared) {
  using Copy = Gather<4>;
  Step step;
  int q_phase = 0;
  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    const Item item(p.queries, p.heads, number);
    const int tiles = used.pieces(kPanelSide);
    int tile = 0;
#pragma unroll 1
    for (int set = 0; set < kKeySets; ++set) {
      const int slots = set == 0 ? used.of_set[0] : used.of_set[1];
      if (slots == 0) continue;
      const SplitRows& rows = p.sets[set].rows;
      const KeyList list = p.sets[set].selection[item.query];
      int next_key = list.fetch(Copy::row());
      for (int first_slot = 0; first_slot < slots; first_slot += kPanelSide, ++tile, ++step.count) {
        const int key = list.filter(next_key), batch = item.query.batch, stage = step.stage();
        next_key = list.fetch(first_slot + kPanelSide + Copy::row());
        Panel* kv = shared.kv[stage];

        shared.kv_empty[stage][0].wait(step.phase() - 1);
        Copy::copy<kHalfPanels>(kv, key_row<T>(rows.latent, batch, key));
        if constexpr (kRope) Copy::copy<1>(kv + kLatentPanels, key_row<T>(rows.rope, batch, key));
        shared.kv_full[stage][0].arrive_after_copies();
        Copy::write_mask(shared.live[stage], key >= 0);
        shared.kv_full[stage][0].arrive_warp();

        shared.kv_empty[stage][1].wait(step.phase() - 1);
        Copy::copy<kHalfPanels>(kv + kHalfPanels, key_row<T>(rows.latent, batch, key, kHalfWidth));
        shared.kv_full[stage][1].arrive_after_copies();

        if (tile == 0) {  // after the keys, whose stage is free sooner than q
          const int head = item.first_head + Copy::row();
          shared.q_empty.wait(q_phase++ - 1);
          Copy::copy_split<kRope>(shared.q, head_row<const T>(p.q.latent, item.query, head, p.heads),
                                  head_row<const T>(p.q.rope, item.query, head, p.heads));
          shared.q_full.arrive_after_copies();
        }
        if (tile == max(tiles - kPrefetchTiles, 0)) prefetch_q<T, kRope>(p, number + gridDim.x);
      }
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}

// The running softmax of a thread's two rows, in base 2. Each lane of a quad has part of the sum.
struct Softmax {
  float max[2];
  float sum[2];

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
    float tile_max[2] = {max[0], max[1]}, shift[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) tile_max[own_row(i)] = fmaxf(tile_max[own_row(i)], s[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_max = max_lanes<4>(tile_max[row]);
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
  Step step;
  int q_phase = 0;
  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    const Item item(p.queries, p.heads, number);
    const int tiles = used.pieces(kPanelSide);
    Softmax softmax(p, item.first_head);

    // A 64 x 64 product of two shared operands takes all of shared memory's bandwidth, so as much
    // of q as fits stays in registers.
    RegisterPanel q_front[kHalfPanels];
    if (tiles > 0) {
      shared.q_full.wait(q_phase++);
#pragma unroll
      for (int i = 0; i < kHalfPanels; ++i) q_front[i] = RegisterPanel::load(shared.q[i]);
    }

    for (int tile = 0; tile < tiles; ++tile, ++step.count) {
      const int stage = step.stage();
      const bool last = tile == tiles - 1;
      const auto q = across(shared.q[0]), k = across(shared.kv[stage][0]);
      Accumulator<64> s;
      shared.kv_full[stage][0].wait(step.phase());
      X_FENCE;
      begin();
      multiply<T, Into::kReplace>(s, q_front[0], k);
#pragma unroll
      for (int i = 1; i < kHalfPanels; ++i) multiply<T>(s, q_front[i], k + i);
      if constexpr (kRope) multiply<T>(s, q + kLatentPanels, k + kLatentPanels);
      shared.kv_full[stage][1].wait(step.phase());
      X_FENCE;
      begin();
#pragma unroll
      for (int i = kHalfPanels; i < kLatentPanels; ++i) multiply<T>(s, q + i, k + i);
      const uint64_t live = shared.live[stage];
      finish(s);
      if (last) shared.q_empty.arrive_warp();

#pragma unroll
      for (float& logit : s) logit *= scale_log2;
      fill_dead_columns(s, live, -kInfinity);
      float rescale[2];
      softmax.update(s, rescale);

      for (Barrier& mixed : shared.kv_empty[step.previous().stage()]) {
        mixed.wait(step.previous().phase());
      }
      RegisterPanel::round<T>(s).store(shared.p);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (leads_quad) shared.rescale[accumulator_row(2 * row)] = rescale[row];
        if (!last) continue;
        const float sum = sum_lanes<4>(softmax.sum[row]);
        if (leads_quad) shared.inverse_sum[accumulator_row(2 * row)] = __fdividef(1, sum);
      }
      fence_proxy_async();
      shared.p_full.arrive_warp();
    }

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int head = item.first_head + accumulator_row(2 * row);
      const float lse = (softmax.max[row] + log2f(sum_lanes<4>(softmax.sum[row]))) * kLn2;
      if (leads_quad && head < p.heads) p.lse.at<float>(item.query)[head] = lse;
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
                       int half) {
  Step step;
  for_each_item(p, all_used, [&](int number, UsedSlots used) {
    Output out;
    float2 inverse_sum{};
    for (int left = used.pieces(kPanelSide); left > 0; --left, ++step.count) {
      shared.p_full.wait(static_cast<int>(step.count));
      const float2 rescale = own_rows(shared.rescale);
      if (__any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1)) out.scale(rescale);
      const auto v = down(shared.kv[step.stage()][half * kHalfPanels]);
      begin(out.parts[0], out.parts[1]);
      multiply<T>(out.parts[0], across(shared.p), v);
      multiply<T>(out.parts[1], across(shared.p), v + 2);
      finish(out.parts[0], out.parts[1]);
      if (left == 1) inverse_sum = own_rows(shared.inverse_sum);
      shared.kv_empty[step.stage()][half].arrive_warp();
    }

    const Item item(p.queries, p.heads, number);
    out.scale(inverse_sum);
    out.store<T>(p.out, item, p.heads, half);
    if (!p.residual) return;
    out.transform([](float x, int /*row*/) { return rounding_residual<T>(x); });
    out.store<T>(p.residual, item, p.heads, half);
  });
}

template <class T, bool kRope>
__global__ void __launch_bounds__(kThreads, 1)
    forward(const __grid_constant__ ForwardParams p, const UsedSlots* used) {
  auto& shared = shared_storage<Storage<kRope>>();
  if (thread_index() == 0) {
    shared.q_full.init(kWarpgroupThreads);
    shared.q_empty.init(4);
    shared.p_full.init(4);
    for (int stage = 0; stage < kStages; ++stage) {
      shared.kv_full[stage][0].init(kWarpgroupThreads + 4);  // the copies, and the mask's parts
      shared.kv_full[stage][1].init(kWarpgroupThreads);
      for (Barrier& empty : shared.kv_empty[stage]) empty.init(4);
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
  const Grid grid{std::min(Item::count(p.queries, p.heads), launch.multiprocessors()), kThreads,
                  sizeof(Storage<kRope>)};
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
