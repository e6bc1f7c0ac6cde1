// The dense loss's gradients on Hopper, from a slab of dI. With a = q k^T:
//
//   for queries   u = (dI where a > 0) k         d_q = w u       d_w = q . u
//   for keys      d_k = (dI w where a > 0)^T q
//
// Both have one form: hold 128 rows x, stream tiles y, and add up gate(x y^T) y. The rows of q are
// pairs of a query and a head, in groups of 16 that share a query. Finding a twice costs a fourth
// product, but needs no atomics. A block for keys takes one tile, and leaves its sums where that
// tile's target was.
//
//   loader          copies y, its dI and its weights into a ring (5 x 37 KiB)        56 registers
//   2 x multiplier  holds 64 rows of x and their sums                               224
//
// The multipliers take turns on the tensor cores, each for one tile's second product and the next
// one's first. Only the gated gradient is rounded to 16 bits.
#include "dense_loss/sm90/kernels.cuh"

namespace tercet::dense_loss::sm90 {
namespace {

constexpr int kGroups = kSide / kGroupHeads;  // in 128 pairs
constexpr int kTurnBarrier = 1;               // and 2

enum class For : uint8_t { kQueries, kKeys };

struct Stage {
  Panel y[2][kIndexerPanels];
  alignas(16) float d_scores[kGroups][kSide];
  alignas(16) float weights[kSide];  // for keys
};

struct Storage : Ring<Stage, 5> {
  int2 keys[kSide];  // of the strip's queries

  [[nodiscard]] TERCET_DEVICE Span keys_of(int query) const {
    return {keys[query].x, keys[query].y};
  }
};

// A block's first step. Later ones advance through the keys, or through the groups.
struct Work {
  int first_row;  // of the strip
  Token first_query;
  int groups_per_query;
  int group;
  int key;
  int steps;

  [[nodiscard]] TERCET_DEVICE int query(int of_group) const { return of_group / groups_per_query; }
  [[nodiscard]] TERCET_DEVICE int head(int of_group, int row) const {
    return of_group % groups_per_query * kGroupHeads + row;
  }
  [[nodiscard]] TERCET_DEVICE Token token(int query) const {
    return {first_query.batch, first_query.row + query};
  }
};

template <For kFor>
TERCET_DEVICE Work find_work(const Heads& heads, const Slab& slab) {
  Work work{.groups_per_query = slab.padded_heads / kGroupHeads};
  if constexpr (kFor == For::kKeys) {
    const Slab::Corner tile = slab.tile(block_index());
    work.first_row = tile.row;
    work.first_query = slab.query(tile.row);
    work.key = tile.key;
    const int queries = min(heads.queries.length - work.first_query.row, kSide);
    work.steps = slab.sees(tile) ? ceil_div(queries * work.groups_per_query, kGroups) : 0;
  } else {
    const int block = static_cast<int>(gridDim.x) - 1 - block_index();  // causal: longest first
    work.first_row = block / slab.padded_heads * kSide;
    work.first_query = slab.query(work.first_row);
    work.group = block % slab.padded_heads * kGroups;
    const int first = work.query(work.group), last = work.query(work.group + kGroups - 1);
    const Span tiles = tiles_of(heads, work.token(first), last - first + 1);
    work.key = tiles.start;
    work.steps = (tiles.end - tiles.start) / kSide;
  }
  return work;
}

// A row of q, or null for padding.
template <class T>
TERCET_DEVICE const T* pair_row(const Heads& heads, const Work& work, const Storage& shared,
                                int group, int row) {
  const int query = work.query(group);
  if (shared.keys_of(query).empty()) return nullptr;
  return head_row<const T>(heads.q.latent, work.token(query), work.head(group, row), heads.count);
}

// Rows that take no part are loaded as zeros, since they may hold NaN.
template <class T, For kFor>
TERCET_DEVICE void load(const Heads& heads, const Slab& slab, const Work& work, Storage& shared) {
  using Copy = Gather<4>;
  const int lane = lane_index(), warp = warp_index() % 4;
  const int first_query = work.query(work.group), last_query = work.query(work.group + kGroups - 1);
  Cursor<Storage::kStages> position;
  for (int step = 0; step < work.steps; ++step) {
    const int first_group = work.group + (kFor == For::kKeys ? step * kGroups : 0);
    const int first_key = work.key + (kFor == For::kKeys ? 0 : step * kSide);
    shared.fill(position, [&](Stage& stage) {
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const int group = first_group + 4 * half + warp;
        const T* row = nullptr;
        if constexpr (kFor == For::kKeys) {
          row = pair_row<T>(heads, work, shared, group, lane % kGroupHeads);
        } else {
          const int key = first_key + half * kPanelSide + Copy::row();
          bool seen = false;
#pragma unroll 1
          for (int i = first_query; i <= last_query; ++i) seen |= shared.keys_of(i).holds(key);
          row = key_row<T>(heads.k.latent, work.first_query.batch, seen ? key : -1);
        }
        Copy::copy<kIndexerPanels>(stage.y[half], row);
        cp_async(shared_address(&stage.d_scores[4 * half + warp][4 * lane]),
                 slab.scores + slab.place(work.first_row + work.query(group), first_key + 4 * lane),
                 16);
      }
      if (kFor == For::kKeys && warp == 0) {
        const int64_t pair = int64_t{work.first_row} * slab.padded_heads + step * kSide + 4 * lane;
        cp_async(shared_address(&stage.weights[4 * lane]), slab.weights + pair, 16);
      }
    });
  }
}

// Reads this thread's share of its two rows of x straight into registers.
template <class T>
TERCET_DEVICE void hold(RegisterPanel (&x)[kIndexerPanels], const T* upper, const T* lower) {
#pragma unroll
  for (int i = 0; i < kSide / 2; i += 2) {
    const T* row = own_row(i) == 0 ? upper : lower;
    x[i / 32].steps[i / 8 % 4].pairs[i / 2 % 4] =
        row ? *reinterpret_cast<const uint32_t*>(row + fragment_column(lane_index(), i)) : 0;
  }
}

// The rounded gradient of the products with one half of a stage's y.
template <class T, For kFor>
TERCET_DEVICE RegisterPanel gate(const Accumulator<64>& a, const Stage& stage, int half,
                                 float inner) {
  const auto two_at = [&](const float* values, int i) {
    return *reinterpret_cast<const float2*>(values + half * kPanelSide +
                                            fragment_column(lane_index(), i));
  };
  const int own_key = warp_index() * 16 + lane_index() / 4;
  RegisterPanel da;
#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const bool for_keys = kFor == For::kKeys;
    const float2 two = two_at(for_keys ? stage.weights : stage.d_scores[warp_index()], i);
    const float factor =
        for_keys ? inner * stage.d_scores[4 * half + i / 8][own_key + 8 * own_row(i)] : inner;
    da.steps[i / 8].pairs[i / 2 % 4] =
        pack<T>(a[i] > 0 ? factor * two.x : 0, a[i + 1] > 0 ? factor * two.y : 0);
  }
  return da;
}

template <class T, For kFor>
TERCET_DEVICE void add_up(Accumulator<kSide>& sums, RegisterPanel (&x)[kIndexerPanels], float inner,
                          int steps, int role, Storage& shared) {
  Accumulator<64> a[2];
  const auto start_products = [&](const Stage& stage) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      multiply<T, Into::kReplace>(a[half], x[0], across(stage.y[half][0]));
      multiply<T>(a[half], x[1], across(stage.y[half][1]));
    }
  };
  const int own_turn = kTurnBarrier + role, other_turn = kTurnBarrier + 1 - role;
  Cursor<Storage::kStages> position;
  if (role == 1) pair_arrive(other_turn);
  shared.take(position);
  pair_sync(own_turn);
  begin(x[0], x[1]);
  start_products(shared.stages[0]);
  pair_arrive(other_turn);
  finish(a[0], a[1]);

  for (int step = 0; step < steps; ++step) {
    const int index = position.index;
    const Stage& stage = shared.stages[index];
    RegisterPanel da[2] = {gate<T, kFor>(a[0], stage, 0, inner),
                           gate<T, kFor>(a[1], stage, 1, inner)};
    // The last step repeats its own first product, so that no product is under a condition.
    const bool last = step + 1 == steps;
    if (!last) shared.take(++position);
    pair_sync(own_turn);
    begin(sums, da[0], da[1]);
    multiply<T>(sums, da[0], down(stage.y[0][0]));
    multiply<T>(sums, da[1], down(stage.y[1][0]));
    start_products(shared.stages[position.index]);
    if (role == 0 || !last) pair_arrive(other_turn);
    finish(sums, a[0], a[1]);
    shared.empty[index].arrive();
  }
}

template <class T>
TERCET_DEVICE void sum_for_queries(const LossParams& p, const Slab& slab, const Work& work,
                                   int role, Storage& shared) {
  const int group = work.group + warp_index(), upper = lane_index() / 4;
  const int row = work.first_row + work.query(group);
  const Scaling scaling = Scaling::to_fit(slab.peaks[row].x);
  RegisterPanel q[kIndexerPanels];
  hold(q, pair_row<T>(p.indexer, work, shared, group, upper),
       pair_row<T>(p.indexer, work, shared, group, upper + 8));
  Accumulator<kSide> u = {};
  if (work.steps > 0) add_up<T, For::kQueries>(u, q, scaling.inner, work.steps, role, shared);

  float dots[2] = {};
#pragma unroll
  for (int i = 0; i < kSide / 2; ++i) dots[own_row(i)] += q[i / 32].at<T>(i % 32) * u[i];
  const Token query = work.token(work.query(group));
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const float dot = sum_lanes<4>(dots[n]);
    const int head = work.head(group, upper + 8 * n);
    if (query.row >= p.indexer.queries.length || head >= p.indexer.count) continue;
    const float weight = slab.weights[int64_t{row} * slab.padded_heads + head];
    store_row(u, n, scaling.outer * weight, p.d_q.at<float>(query, head));
    if (lane_index() % 4 == 0) p.d_weights.at<float>(query)[head] = scaling.outer * dot;
  }
}

template <class T>
TERCET_DEVICE void sum_for_keys(const Heads& heads, const Slab& slab, const Work& work, int role,
                                Storage& shared) {
  const int upper = role * kPanelSide + accumulator_row(0);
  const auto row_of = [&](int key) {
    return key_row<T>(heads.k.latent, work.first_query.batch,
                      key < heads.selection.keys ? key : -1);
  };
  RegisterPanel k[kIndexerPanels];
  hold(k, row_of(work.key + upper), row_of(work.key + upper + 8));
  const Scaling scaling = slab.key_scaling(work.first_row);
  Accumulator<kSide> sums = {};
  add_up<T, For::kKeys>(sums, k, scaling.inner, work.steps, role, shared);
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    store_row(sums, n, scaling.outer,
              slab.target + slab.place(work.first_row + upper + 8 * n, work.key));
  }
}

template <class T, For kFor>
__global__ void __launch_bounds__(kThreads, 1)
    gradients(const __grid_constant__ LossParams p, const __grid_constant__ Slab slab) {
  const Work work = find_work<kFor>(p.indexer, slab);
  if (kFor == For::kKeys && work.steps == 0) return;
  auto& shared = shared_storage<Storage>();
  if (thread_index() < kSide) {
    const Span keys = keys_of(p.indexer, work.token(thread_index()));
    shared.keys[thread_index()] = {keys.start, keys.end};
  }
  shared.run([&] { load<T, kFor>(p.indexer, slab, work, shared); },
             [&](int role) {
               if constexpr (kFor == For::kKeys) {
                 sum_for_keys<T>(p.indexer, slab, work, role, shared);
               } else {
                 sum_for_queries<T>(p, slab, work, role, shared);
               }
             });
}

void differentiate(const LossParams& p, const Slab& slab, const Launch& launch) {
  with_half_type(p.indexer.dtype, [&]<class T>() {
    enqueue(launch, gradients<T, For::kQueries>,
            {slab.strips * slab.padded_heads, kThreads, sizeof(Storage)}, p, slab);
    enqueue(launch, gradients<T, For::kKeys>, {slab.tiles(), kThreads, sizeof(Storage)}, p, slab);
  });
  add_key_tiles(p, slab, launch);
}

}  // namespace
}  // namespace tercet::dense_loss::sm90

void tercet::dense_loss::loss_sm90(const LossParams& p, Launch& launch) {
  run_loss(p, launch, sm90::sum_heads,
           [&](const Slab& slab) { sm90::differentiate(p, slab, launch); });
}
