// Sparse attention backward on Hopper.
//
//   p = exp(scale q k^T - lse)      ds = scale p (d_out v^T - delta)
//   dq = ds k                       dk += ds^T q + p^T d_out
//
// A block owns one query and 64 heads, and takes 64 keys at a time. Adding a tile's dk to the sums
// in L2 takes twice as long as all of its products, so one warpgroup does nothing else, and the
// other two stay a tile ahead of it:
//
//   left       gathers keys; p; dq of the first half of the channels        208 registers
//   right      gathers keys; ds; dq of the second half                      208
//   scatter    loads q and d_out; dk, 64 channels at a time, and its adds    88
//
// Shared memory holds q (72 KiB), d_out (64), one key tile (72), p (8) and ds (8). The scatter
// warpgroup does not read the keys, so their next gather hides under it. Only p, ds and the
// results are rounded to 16 bits.
#include "cuda/launch.cuh"
#include "cuda/panel.cuh"
#include "sparse_attention/passes.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

using namespace gpu;

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kLaunchRegisters = 168;
constexpr int kHalfWidth = kLatentWidth / 2;
constexpr int kHalfRopeWidth = kPanelSide / 2;

// Barriers between the left and right warpgroups.
enum PairBarrier : uint8_t { kPWritten = 1, kKeysRead };

template <bool kRope>
struct Storage {
  static constexpr int kPanels = kLatentPanels + kRope;

  Panel q[kPanels];
  Panel d_out[kLatentPanels];
  Panel kv[kPanels];
  Panel p, ds;
  uint64_t live;
  int keys[2][kPanelSide];  // of even and odd tiles, because the scatter runs a tile behind
  float lse_log2[kPanelSide];
  float delta[kPanelSide];

  Barrier q_full;  // and d_out and the statistics
  Barrier kv_full;
  Barrier ds_full;   // and p
  Barrier ds_empty;  // the scatter warpgroup has finished reading both
};

// The key that this lane names for a tile's gather.
TERCET_DEVICE int key_in_tile(const Inputs& p, Token query, UsedSlots used, int tile) {
  const auto [set, first_slot] = used.piece(tile, kPanelSide);
  return p.sets[set].selection[query][first_slot + Gather<8>::row()];
}

template <class T, bool kRope>
TERCET_DEVICE void gather_keys(const Inputs& p, int batch, UsedSlots used, int tile, int key,
                               Storage<kRope>& shared) {
  using Copy = Gather<8>;
  const SplitRows& rows = p.sets[used.piece(tile, kPanelSide).set].rows;
  Copy::copy_split<kRope>(shared.kv, key_row<T>(rows.latent, batch, key),
                          key_row<T>(rows.rope, batch, key));
  shared.kv_full.arrive_after_copies();
  Copy::write_mask(shared.live, key >= 0);
  if (lane_index() < Copy::kWarpRows) shared.keys[tile % 2][Copy::row()] = key;
  shared.kv_full.arrive_warp();
}

template <class T, bool kRope>
TERCET_DEVICE void write_p(float scale, int tile, Storage<kRope>& shared) {
  const auto q = across(shared.q[0]), k = across(shared.kv[0]);
  Accumulator<64> s;
  begin();
  multiply<T, Into::kReplace>(s, q, k);
#pragma unroll
  for (int i = 1; i < Storage<kRope>::kPanels; ++i) multiply<T>(s, q + i, k + i);
  finish(s);
  const float lse[2] = {shared.lse_log2[accumulator_row(0)], shared.lse_log2[accumulator_row(2)]};
#pragma unroll
  for (int i = 0; i < 32; ++i) s[i] = ex2(s[i] * (scale * kLog2E) - lse[own_row(i)]);
  fill_dead_columns(s, shared.live, 0);
  shared.ds_empty.wait(tile - 1);
  RegisterPanel::round<T>(s).store(shared.p);
  fence_proxy_async();
  pair_arrive(kPWritten);
}

template <class T, bool kRope>
TERCET_DEVICE void write_ds(float scale, Storage<kRope>& shared) {
  const auto d_out = across(shared.d_out[0]), v = across(shared.kv[0]);
  Accumulator<64> d;
  begin();
  multiply<T, Into::kReplace>(d, d_out, v);
#pragma unroll
  for (int i = 1; i < kLatentPanels; ++i) multiply<T>(d, d_out + i, v + i);
  finish(d);
  const float delta[2] = {shared.delta[accumulator_row(0)], shared.delta[accumulator_row(2)]};
#pragma unroll
  for (int i = 0; i < 32; ++i) d[i] = scale * (d[i] - delta[own_row(i)]);
  pair_sync(kPWritten);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    Fragment f = ldmatrix(RegisterPanel::address(shared.p, step));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 p = unpack<T>(f.pairs[i]);
      f.pairs[i] = pack<T>(p.x * d[8 * step + 2 * i], p.y * d[8 * step + 2 * i + 1]);
    }
    stmatrix(RegisterPanel::address(shared.ds, step), f);
  }
  fence_proxy_async();
  shared.ds_full.arrive_warp();
}

template <class T, bool kRope>
TERCET_DEVICE void differentiate_q(const BackwardParams& p, const Item& item, UsedSlots used,
                                   Storage<kRope>& shared, int half) {
  const int tiles = used.pieces(kPanelSide);
  Accumulator<kHalfWidth> dq = {};
  Accumulator<kHalfRopeWidth> dq_rope = {};
  if (tiles > 0) {
    gather_keys<T>(p, item.query.batch, used, 0, key_in_tile(p, item.query, used, 0), shared);
    shared.q_full.wait(0);
  }
  for (int tile = 0; tile < tiles; ++tile) {
    const int next_key = key_in_tile(p, item.query, used, tile + 1);
    shared.kv_full.wait(tile);
    X_FENCE;
    if (half == 0) {
      write_p<T>(p.scale, tile, shared);
    } else {
      write_ds<T>(p.scale, shared);
    }

    shared.ds_full.wait(tile);
    begin();
    multiply<T>(dq, across(shared.ds), down(shared.kv[half * kLatentPanels / 2]));
    if constexpr (kRope) {
      multiply<T>(dq_rope, across(shared.ds), down(shared.kv[kLatentPanels], half * kHalfRopeWidth));
    }
    if constexpr (kRope) {
      finish(dq, dq_rope);
    } else {
      finish(dq);
    }
    if (tile + 1 == tiles) break;
    pair_sync(kKeysRead);
    gather_keys<T>(p, item.query.batch, used, tile + 1, next_key, shared);
  }

  store_heads<T>(dq, p.d_q.latent, item.query, item.first_head, p.heads, half * kHalfWidth);
  if constexpr (kRope) {
    store_heads<T>(dq_rope, p.d_q.rope, item.query, item.first_head, p.heads, half * kHalfRopeWidth);
  }
}

// A head past the last has zeros for q and d_out and an infinite lse, and so adds nothing.
template <class T, bool kRope>
TERCET_DEVICE void load_heads(const BackwardParams& p, const float* delta, const Item& item,
                              Storage<kRope>& shared) {
  using Copy = Gather<4>;
  const int row = Copy::row(), head = item.first_head + row;
  const auto of_head = [&](const Rows& rows) {
    return head_row<const T>(rows, item.query, head, p.heads);
  };
  Copy::copy_split<kRope>(shared.q, of_head(p.q.latent), of_head(p.q.rope));
  Copy::copy<kLatentPanels>(shared.d_out, of_head(p.d_out));
  shared.q_full.arrive_after_copies();
  if (lane_index() < Copy::kWarpRows) {
    const bool real = head < p.heads;
    shared.lse_log2[row] = real ? p.lse.at<float>(item.query)[head] * kLog2E : kInfinity;
    shared.delta[row] = real ? delta[item.index * p.heads + head] : 0;
  }
  shared.q_full.arrive_warp();
}

template <class T, bool kRope, bool kFixedPoint>
TERCET_DEVICE void differentiate_keys(const BackwardParams& p, const BackwardScratch& scratch,
                                      const Item& item, UsedSlots used, Storage<kRope>& shared) {
  using Update = KeyUpdate<kFixedPoint>;
  constexpr int kPanels = Storage<kRope>::kPanels;
  const int tiles = used.pieces(kPanelSide);
  if (tiles == 0) return;
  load_heads<T>(p, scratch.delta, item, shared);
  const float factor = Update::scale(scratch.sums[0]);
  shared.q_full.wait(0);
  fence_proxy_async();

  for (int tile = 0; tile < tiles; ++tile) {
    const KeySums& sums = scratch.sums[used.piece(tile, kPanelSide).set];
    shared.ds_full.wait(tile);
    const int row = sums.row(item.query.batch, shared.keys[tile % 2][Gather<4>::row()]);

    // From the last panel to the first. Each is multiplied while the one before it is added.
    Accumulator<64> dk;
    const auto start_panel = [&](int panel, bool has_values) {
      begin();
      multiply<T, Into::kReplace>(dk, down(shared.ds), down(shared.q[0]) + panel);
      if (has_values) multiply<T>(dk, down(shared.p), down(shared.d_out[0]) + panel);
      wgmma_commit();
    };
    start_panel(kPanels - 1, !kRope);
    await(dk);
#pragma unroll 1
    for (int panel = kPanels - 1; panel > 0; --panel) {
      const Update update(dk);
      start_panel(panel - 1, true);
      update.add_to(sums, row, panel * kPanelSide, factor);
      await(dk);
    }
    shared.ds_empty.arrive_warp();
    Update(dk).add_to(sums, row, 0, factor);
  }
}

template <class T, bool kRope, bool kFixedPoint>
__global__ void __launch_bounds__(kThreads, 1)
    backward(const __grid_constant__ BackwardParams p,
             const __grid_constant__ BackwardScratch scratch) {
  auto& shared = shared_storage<Storage<kRope>>();
  const Item item(p.queries, p.heads, block_index());
  const UsedSlots used = scratch.used[item.index];
  if (thread_index() == 0) {
    shared.q_full.init(kWarpgroupThreads + 4);  // each thread's copies, and each warp's stores
    shared.kv_full.init(2 * kWarpgroupThreads + 8);
    shared.ds_full.init(4);
    shared.ds_empty.init(4);
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < 2) {
    setmaxnreg<208, kLaunchRegisters>();
    differentiate_q<T>(p, item, used, shared, role);
  } else {
    setmaxnreg<88, kLaunchRegisters>();
    differentiate_keys<T, kRope, kFixedPoint>(p, scratch, item, used, shared);
  }
}

template <class T, bool kRope>
void start(const BackwardParams& p, const Launch& launch, const BackwardScratch& scratch) {
  enqueue(launch, launch.deterministic() ? backward<T, kRope, true> : backward<T, kRope, false>,
          {Item::count(p.queries, p.heads), kThreads, sizeof(Storage<kRope>)}, p, scratch);
}

}  // namespace
}  // namespace tercet::sparse_attention::sm90

void tercet::sparse_attention::backward_sm90(const BackwardParams& p, Launch& launch) {
  const BackwardScratch scratch(p, launch);
  if (launch.planning()) return;
  scratch.prepare(p, launch);
  gpu::with_half_type(p.dtype, [&]<class T>() {
    (p.widths.rope ? sm90::start<T, true> : sm90::start<T, false>)(p, launch, scratch);
  });
  scratch.finish(p, launch);
}
