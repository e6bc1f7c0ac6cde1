// The dense loss's gradients on Hopper, from a slab of dI and the gates [q . k > 0] of its scores:
//
//   for queries   u = (dI gate) k         d_q = w u       d_w = q . u
//   for keys      d_k = (dI w gate)^T q
//
// Both have one form: stream tiles y, and add up da y for 256 rows of da, which is made in
// registers. The rows of q are pairs of a query and a head, in groups of 16 that share a query. A
// block for keys takes two tiles, and leaves its sums where their target was, or adds them to d_k
// if the slab has only one strip.
//
//   loader          copies y, its dI, gates and weights into a ring (5 x 45 KiB)     56 registers
//   2 x multiplier  makes 128 rows of da, and holds their sums                      224
//
// Only da is rounded to 16 bits.
#include "dense_loss/sm90/kernels.cuh"

namespace tercet::dense_loss::sm90 {
namespace {

using Copy = Gather<4>;

constexpr int kGroups = kSide / kGroupHeads;  // in 128 pairs

// Each multiplier has its own 128 pairs (for queries) or its own tile (for keys).
struct Stage {
  Panel y[2][kIndexerPanels];
  uint4 gates[2][kSide];
  alignas(16) float d_scores[2 * kGroups][kSide];  // a row for each query, and for keys each tile
  alignas(16) float weights[kSide];                // for keys
};

using Stages = Ring<Stage, 5>;

struct Storage {
  Stage stages[Stages::kStages];
  Stages::Barriers barriers;
  int2 keys[kSide];  // of the strip's queries

  TERCET_DEVICE void init() { barriers.init(kWarpgroupThreads); }
  TERCET_DEVICE Stages ring() { return {stages, barriers}; }
};

// A thread's four rows of da and of the sums: two in each of two products.
using Gradient = RegisterPanel[2][2];
using Sums = Accumulator<kSide>[2];

struct Pair {
  int query;  // in the strip
  int head;
};

// What both kinds of block know about their strip.
template <class T>
struct Strip {
  const LossParams& p;
  const Slab& slab;
  Storage& shared;
  int first_row;
  Token first_query = slab.query(first_row);
  int groups_per_query = slab.padded_heads / kGroupHeads;

  [[nodiscard]] TERCET_DEVICE Pair pair(int group, int row = 0) const {
    return {group / groups_per_query, group % groups_per_query * kGroupHeads + row};
  }
  [[nodiscard]] TERCET_DEVICE Token token(int query) const {
    return {first_query.batch, first_query.row + query};
  }
  [[nodiscard]] TERCET_DEVICE Span keys(int query) const {
    return {shared.keys[query].x, shared.keys[query].y};
  }

  // Null for padding. Rows that take no part are loaded as zeros, since they may hold NaN.
  [[nodiscard]] TERCET_DEVICE const T* q_row(Pair pair) const {
    if (keys(pair.query).empty()) return nullptr;
    return head_row<const T>(p.indexer.q.latent, token(pair.query), pair.head, p.indexer.count);
  }

  // A warp copies one tile of a query's dI.
  TERCET_DEVICE void copy_d_scores(float* to, int query, int key) const {
    const int own = 4 * lane_index();
    cp_async(shared_address(to + own), slab.scores + slab.place(first_row + query, key + own),
             slab.holds(query) ? 16 : 0);
  }

  template <class Load, class Multiply>
  TERCET_DEVICE void run(Load load, Multiply multiply) const {
    if (thread_index() < kSide) {
      const Span own = keys_of(p.indexer, token(thread_index()));
      shared.keys[thread_index()] = {own.start, own.end};
    }
    run_roles<56>(shared, load, multiply);
  }

  // Adds up da y, where gate(stage, da) makes da.
  template <class Gate>
  TERCET_DEVICE void add_up(Sums& sums, int steps, const Turns& turns, Gate gate) const {
    Stages ring = shared.ring();
    for (int step = 0; step < steps; ++step) {
      const int index = ring.take();
      const Stage& stage = shared.stages[index];
      fence_proxy_async();
      Gradient da;
      gate(stage, da);
      begin(sums[0], sums[1], da[0][0], da[0][1], da[1][0], da[1][1]);
      turns.take();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply<T>(sums[0], da[0][half], down(stage.y[half][0]));
        multiply<T>(sums[1], da[1][half], down(stage.y[half][0]));
      }
      turns.pass();
      finish(sums[0], sums[1]);
      ring.release(index);
    }
  }
};

// A block for queries takes 16 groups from `first_group` on, and walks their keys.
template <class T>
struct ForQueries : Strip<T> {
  using Strip<T>::p, Strip<T>::slab, Strip<T>::first_row, Strip<T>::pair, Strip<T>::token;

  int first_group;
  int first = pair(first_group).query;
  int queries = pair(first_group + 2 * kGroups - 1).query - first + 1;
  Span tiles = tiles_of(p.indexer, token(first), queries);

  TERCET_DEVICE void load() const {
    const int own = thread_index() % kSide;
    const uint4* gates[2];
    int gate_bytes[2];
#pragma unroll
    for (int role = 0; role < 2; ++role) {
      const Pair of = pair(first_group + role * kGroups + own / kGroupHeads, own % kGroupHeads);
      gates[role] = slab.gates_of(first_row + of.query, of.head, 0);
      gate_bytes[role] = this->q_row(of) ? 16 : 0;
    }
    const Span one_query = this->keys(first + min(lane_index(), queries - 1));
    Stages ring = this->shared.ring();
    for (int key = tiles.start; key < tiles.end; key += kSide) {
      const bool all_seen =
          __any_sync(kAllLanes, one_query.holds(key) && one_query.holds(key + kSide - 1));
      ring.fill([&](Stage& stage, Barrier& full) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = key + half * kPanelSide + Copy::row();
          bool seen = all_seen;
#pragma unroll 1
          for (int i = 0; !all_seen && i < queries; ++i) seen |= this->keys(first + i).holds(row);
          Copy::copy<kIndexerPanels>(
              stage.y[half], key_row<T>(p.indexer.k.latent, token(0).batch, seen ? row : -1));
          cp_async(shared_address(&stage.gates[half][own]),
                   gates[half] + (slab.gates_of(0, 0, key) - slab.gates), gate_bytes[half]);
        }
#pragma unroll 1
        for (int i = warp_index() % 4; i < queries; i += 4) {
          this->copy_d_scores(stage.d_scores[i], first + i, key);
        }
        full.arrive_after_copies();
      });
    }
    cp_async_commit();
    cp_async_wait<0>();
  }

  TERCET_DEVICE void multiply(int role, const Turns& turns) const {
    const auto own_pair = [&](int product, int row) {
      const int group = first_group + role * kGroups + 4 * product + warp_index() % 4;
      return pair(group, lane_index() / 4 + 8 * row);
    };
    const auto scaling = [&](int query) {
      return Scaling::to_fit(slab.peaks[first_row + query].x);
    };
    const int query[2] = {own_pair(0, 0).query, own_pair(1, 0).query};
    const float inner[2] = {scaling(query[0]).inner, scaling(query[1]).inner};

    Sums u = {};
    this->add_up(
        u, (tiles.end - tiles.start) / kSide, turns, [&](const Stage& stage, Gradient& da) {
#pragma unroll
          for (int n = 0; n < 2; ++n) {
            const auto* d_scores =
                reinterpret_cast<const float2*>(stage.d_scores[query[n] - first]) +
                lane_index() % 4;
            const auto* words =
                reinterpret_cast<const uint32_t*>(&stage.gates[role][n * kPanelSide]) +
                warp_index() % 4 * 64 + lane_index();
            const uint32_t gates[2] = {words[0], words[32]};
#pragma unroll
            for (int i = 0; i < 16; ++i) {
              const int step = i / 2, half = i % 2;
              const float2 two = d_scores[4 * i];
              const uint32_t rounded = pack<T>(inner[n] * two.x, inner[n] * two.y);
#pragma unroll
              for (int row = 0; row < 2; ++row) {
                da[n][step / 4].steps[step % 4].pairs[2 * half + row] =
                    rounded &
                    spread_top_bits(gates[row] << step, gate_byte(half, 0), gate_byte(half, 1));
              }
            }
          }
        });

    float dots[2][2] = {};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const T* q = this->q_row(own_pair(n, row));
        const auto* twos = reinterpret_cast<const uint32_t*>(q) + lane_index() % 4;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float2 two = unpack<T>(q ? twos[4 * i] : 0);
          dots[n][row] += two.x * u[n][4 * i + 2 * row] + two.y * u[n][4 * i + 2 * row + 1];
        }
      }
    }
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const float outer = scaling(query[n]).outer;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float dot = sum_lanes<4>(dots[n][row]);
        const int head = own_pair(n, row).head;
        const Token own = token(query[n]);
        if (own.row >= p.indexer.queries.length || head >= p.indexer.count) continue;
        const float weight = slab.weights[int64_t{first_row + query[n]} * slab.padded_heads + head];
        store_row(u[n], row, outer * weight, p.d_q.template at<float>(own, head));
        if (lane_index() % 4 == 0) p.d_weights.template at<float>(own)[head] = outer * dot;
      }
    }
  }
};

// A block for keys takes two tiles from `first_key` on, and walks the strip's groups.
template <class T>
struct ForKeys : Strip<T> {
  using Strip<T>::p, Strip<T>::slab, Strip<T>::first_row, Strip<T>::pair, Strip<T>::token;

  int first_key;
  int steps = ceil_div(min(p.indexer.queries.length - token(0).row, kSide) * this->groups_per_query,
                       kGroups);

  TERCET_DEVICE void load() const {
    const int lane = lane_index(), warp = warp_index() % 4, tile = lane / kGroupHeads;
    Stages ring = this->shared.ring();
    for (int group = 0; group < steps * kGroups; group += kGroups) {
      const int first = pair(group).query, queries = pair(group + kGroups - 1).query - first + 1;
      ring.fill([&](Stage& stage, Barrier& full) {
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
          const Pair own = pair(group + 4 * half + warp, lane % kGroupHeads);
          const T* row = this->q_row(own);
          Copy::copy<kIndexerPanels>(stage.y[half], row);
          cp_async(shared_address(&stage.gates[tile][half * kPanelSide + Copy::row()]),
                   slab.gates_of(first_row + own.query, own.head, first_key + tile * kSide),
                   row ? 16 : 0);
        }
#pragma unroll 1
        for (int i = warp; i < 2 * queries; i += 4) {
          this->copy_d_scores(stage.d_scores[i], first + i / 2, first_key + i % 2 * kSide);
        }
        if (warp == 0) {
          const int64_t own =
              int64_t{first_row} * slab.padded_heads + group * kGroupHeads + 4 * lane;
          cp_async(shared_address(&stage.weights[4 * lane]), slab.weights + own, 16);
        }
        full.arrive_after_copies();
      });
    }
    cp_async_commit();
    cp_async_wait<0>();
  }

  // A transposing load gives a thread 16 gates of each of two pairs. Four of those keys are its
  // rows.
  TERCET_DEVICE void multiply(int role, const Turns& turns) const {
    const int first_step = warp_index() % 4 * 2, quad = lane_index() / 4;
    const int own_key = 16 * first_step + quad % 2 * 8 + quad / 2 * 2;  // + 16 product + row
    const Scaling scaling = slab.key_scaling(first_row);
    int groups_left = this->groups_per_query;  // of the current query

    Sums sums = {};
    this->add_up(sums, steps, turns, [&](const Stage& stage, Gradient& da) {
      const float* d_scores = &stage.d_scores[role][own_key];
      const auto* weights = reinterpret_cast<const float2*>(stage.weights) + lane_index() % 4;
      Fragment gates;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group % 2 == 0) {
          gates = ldmatrix<true>(
              shared_address(&stage.gates[role][group * kGroupHeads + lane_index()]));
        }
        const float2 two[2] = {weights[8 * group], weights[8 * group + 4]};
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const float2 of_rows = *reinterpret_cast<const float2*>(d_scores + 16 * n);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int half = i / 2, row = i % 2;
            const float factor = scaling.inner * (row == 0 ? of_rows.x : of_rows.y);
            const uint32_t word = gates.pairs[group % 2 * 2 + half] << (first_step + n);
            da[n][group / 4].steps[group % 4].pairs[i] =
                pack<T>(factor * two[half].x, factor * two[half].y) &
                spread_top_bits(word, row, 2 + row);
          }
        }
        const bool last = --groups_left == 0;
        d_scores += last ? 2 * kSide : 0;
        groups_left = last ? this->groups_per_query : groups_left;
      }
    });

#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int n = i / 2, row = i % 2, key = own_key + 16 * n + row,
                tile = first_key + role * kSide;
      if (slab.strips > 1) {
        store_row(sums[n], row, scaling.outer, slab.target + slab.place(first_row + key, tile));
      } else if (tile + key < p.indexer.selection.keys) {
        float* to = p.d_k.template at<float>({token(0).batch, tile + key});
#pragma unroll
        for (int j = 0; j < kSide / 2; j += 4) {
          auto& two = *reinterpret_cast<float2*>(to + fragment_column(lane_index(), j));
          two = {two.x + scaling.outer * sums[n][j + 2 * row],
                 two.y + scaling.outer * sums[n][j + 2 * row + 1]};
        }
      }
    }
  }
};

// The blocks for queries go first, from the last: they are the longest if causal.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    gradients(const __grid_constant__ LossParams p, const __grid_constant__ Slab slab,
              int query_blocks) {
  auto& shared = shared_storage<Storage>();
  const auto run = [](const auto& block) {
    block.run([&] { block.load(); },
              [&](int role, const Turns& turns) { block.multiply(role, turns); });
  };
  if (const int number = query_blocks - 1 - block_index(); number >= 0) {
    const int per_strip = slab.padded_heads / 2;
    run(ForQueries<T>{{p, slab, shared, number / per_strip * kSide},
                      number % per_strip * 2 * kGroups});
  } else if (const Slab::Corner corner = slab.tile(-1 - number, kTwoTiles); slab.sees(corner)) {
    run(ForKeys<T>{{p, slab, shared, corner.row}, corner.key});
  }
}

void differentiate(const LossParams& p, const Slab& slab, const Launch& launch) {
  const int query_blocks = slab.strips * slab.padded_heads / 2;
  const Grid grid{query_blocks + slab.tiles() / 2, kThreads, sizeof(Storage)};
  with_half_type(p.indexer.dtype,
                 [&]<class T>() { enqueue(launch, gradients<T>, grid, p, slab, query_blocks); });
  if (slab.strips > 1) add_key_tiles(p, slab, launch);
}

}  // namespace
}  // namespace tercet::dense_loss::sm90

void tercet::dense_loss::loss_sm90(const LossParams& p, Launch& launch) {
  run_loss(p, launch, sm90::sum_heads, Gates::kKept, [&](const LossParams& part, const Slab& slab) {
    sm90::differentiate(part, slab, launch);
  });
}
