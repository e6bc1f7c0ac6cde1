// Products of 128 queries and 128 keys on Hopper, for heads of any width.
//
//   sum_over_heads        a block keeps two tiles and walks the heads: the target p or the scores I
//   attention_statistics  a block keeps one head of a strip and walks its tiles
//
//   loader          one thread starts tensor copies, of 64 channels to a stage       40 registers
//   2 x multiplier  s = q k^T for 64 queries; the exponentials or the ReLU           232
//
// Stages take 16 KiB: six for queries, which serve both tiles if they fit, and eight for keys.
// Where a stage keeps meeting the same channels, the loader leaves an operand that has not changed:
// the indexer's keys, and the statistics' queries. Nothing is rounded to 16 bits.
#include "cuda/tensor_map.cuh"
#include "dense_loss/sm90/kernels.cuh"

namespace tercet::dense_loss::sm90 {
namespace {

using Stage = Panel[2];
using QueryRing = Ring<Stage, 6>;
using KeyRing = Ring<Stage, 8>;

struct Storage {
  Stage q[QueryRing::kStages];
  Stage k[KeyRing::kStages];
  QueryRing::Barriers q_barriers;
  KeyRing::Barriers k_barriers;

  TERCET_DEVICE void init() {
    q_barriers.init(1);
    k_barriers.init(1);
    fence_proxy_async();  // tensor copies arrive at these
  }
};

// How many rounds ago a ring's stage held the same channels, or 0 if it never does.
template <class Ring>
TERCET_DEVICE int period(int stages_per_round) {
  return Ring::kStages % stages_per_round == 0 ? Ring::kStages / stages_per_round : 0;
}

struct SplitMaps {
  TensorMap<kSide> latent;
  TensorMap<kSide> rope;

  static SplitMaps of(const SplitRows& rows, Tokens tokens, int heads, Widths widths) {
    return {{rows.latent, tokens, heads, widths.latent}, {rows.rope, tokens, heads, widths.rope}};
  }
};

struct MappedHeads : Heads {
  SplitMaps q_maps;
  SplitMaps k_maps;

  static MappedHeads of(const Heads& heads) {
    const Tokens keys{heads.queries.batch, heads.selection.keys};
    return {heads, SplitMaps::of(heads.q, heads.queries, heads.count, heads.widths),
            SplitMaps::of(heads.k, keys, heads.count / heads.per_key_head, heads.widths)};
  }
};

// One head of 128 consecutive tokens.
struct Source {
  Token first;
  int head;
  bool in_place;  // the ring has it already

  template <class Ring>
  TERCET_DEVICE void load(Ring& ring, const TensorMap<kSide>& map, int channel) const {
    ring.fill([&](Stage& stage, Barrier& full) {
      if (in_place) return full.arrive();
      map.load(stage, first, head, channel, full);
    });
  }
};

// One warpgroup's way through both rings.
template <class T>
struct Products {
  const MappedHeads& heads;
  int stages;  // of one product
  QueryRing q_ring;
  KeyRing k_ring;

  TERCET_DEVICE Products(const MappedHeads& of, Storage& shared)
      : heads(of),
        stages(ceil_div(of.widths.latent, kPanelSide) + ceil_div(of.widths.rope, kPanelSide)),
        q_ring{shared.q, shared.q_barriers},
        k_ring{shared.k, shared.k_barriers} {}

  // `kept`: the multipliers have kept the last product's queries for this one.
  TERCET_DEVICE void load(Source q, Source k, bool kept) {
    const auto load_part = [&](const auto& q_map, const auto& k_map, int width) {
#pragma unroll 1
      for (int channel = 0; channel < width; channel += kPanelSide) {
        if (!kept) q.load(q_ring, q_map, channel);
        k.load(k_ring, k_map, channel);
      }
    };
    load_part(heads.q_maps.latent, heads.k_maps.latent, heads.widths.latent);
    load_part(heads.q_maps.rope, heads.k_maps.rope, heads.widths.rope);
  }

  TERCET_DEVICE void multiply(Accumulator<kSide>& s, int half, const Turns& turns, bool keep) {
    // A multiplier that held the turn for longer could wait for a stage that the other must free.
    constexpr int kTurnStages = 4;
    const auto start = q_ring.position;
    int q = q_ring.take(), k = k_ring.take();
    turns.take();
    begin();
    gpu::multiply<T, Into::kReplace>(s, across(q_ring.stages[q][half]),
                                     across(k_ring.stages[k][0]));
    wgmma_commit();
    if (stages == 1) turns.pass();
#pragma unroll 1
    for (int stage = 1; stage < stages; ++stage) {
      const int last_q = q, last_k = k;
      q = q_ring.take();
      k = k_ring.take();
      begin();
      gpu::multiply<T>(s, across(q_ring.stages[q][half]), across(k_ring.stages[k][0]));
      wgmma_commit();
      if (stage + 1 == min(stages, kTurnStages)) turns.pass();
      wgmma_wait_earlier();
      if (!keep) q_ring.release(last_q);
      k_ring.release(last_k);
    }
    await(s);
    if (!keep) q_ring.release(q);
    k_ring.release(k);
    if (keep) q_ring.position = start;
  }
};

// This lane's word of the gates of each of its two rows.
TERCET_DEVICE uint2 find_gates(const Accumulator<kSide>& s) {
  // Subtraction gives +0 for either zero, so its sign is set just where x is positive.
  const auto append = [](uint32_t word, float x) {
    return word << 1 | __float_as_uint(0 - x) >> 31;
  };
  uint2 words{};
#pragma unroll
  for (int bit = 0; bit < 32; ++bit) {
    const int byte = 3 - bit / 8, step = bit % 8, i = 8 * step + byte / 2 * 4 + byte % 2;
    words = {append(words.x, s[i]), append(words.y, s[i + 2])};
  }
  return words;
}

template <class T, Term kTerm, bool kGates = false>
TERCET_DEVICE void sum_two_tiles(const MappedHeads& heads, const Slab& slab, Slab::Corner corner,
                                 float* to) {
  const Token first = slab.query(corner.row);
  auto& shared = shared_storage<Storage>();
  Products<T> products(heads, shared);
  const bool keeps_queries = products.stages <= QueryRing::kStages;

  const auto load = [&] {
    if (thread_index() % kWarpgroupThreads != 0) return;
    const int lag = period<KeyRing>(2 * products.stages);
    for (int head = 0; head < heads.count; ++head) {
      const bool same_keys = lag > 0 && head % heads.per_key_head >= lag;
#pragma unroll 1
      for (int tile = 0; tile < 2; ++tile) {
        const Token first_key{first.batch, corner.key + tile * kSide};
        products.load({first, head, false}, {first_key, head / heads.per_key_head, same_keys},
                      tile == 1 && keeps_queries);
      }
    }
  };

  run_roles<40>(shared, load, [&](int half, const Turns& turns) {
    const int own = half * kPanelSide + accumulator_row(0), last = heads.queries.length - 1;
    const float* constants[2] = {
        heads.constants.at<float>({first.batch, min(first.row + own, last)}),
        heads.constants.at<float>({first.batch, min(first.row + own + 8, last)})};
    Accumulator<kSide> sums[2] = {};
    float next[2] = {*constants[0], *constants[1]};
    for (int head = 0; head < heads.count; ++head) {
      const float c[2] = {next[0], next[1]};
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        Accumulator<kSide> s;
        products.multiply(s, half, turns, tile == 0 && keeps_queries);
        if (tile == 0) {
          next[0] = constants[0][min(head + 1, heads.count - 1)];
          next[1] = constants[1][min(head + 1, heads.count - 1)];
        }
        // The branch also keeps the assembler from putting off the sums until the next turn.
        if (corner.key + tile * kSide >= heads.selection.keys) continue;
        if constexpr (kGates) {
          uint4* gates = slab.gates_of(corner.row + own, head, corner.key + tile * kSide);
          const uint2 words = find_gates(s);
#pragma unroll
          for (int row = 0; row < 2; ++row) {
            if (slab.holds(own + 8 * row)) {
              reinterpret_cast<uint32_t*>(gates + 8 * row)[lane_index() % 4] =
                  row == 0 ? words.x : words.y;
            }
          }
        }
#pragma unroll
        for (int i = 0; i < kSide / 2; ++i) {
          if constexpr (kTerm == Term::kScore) {
            sums[tile][i] += c[own_row(i)] * relu(s[i]);
          } else {
            sums[tile][i] += ex2(fmaf(s[i], heads.scale * kLog2E, c[own_row(i)] * -kLog2E));
          }
        }
      }
    }
    const float share = kTerm == Term::kScore ? 1 : rcp(static_cast<float>(heads.count));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!slab.holds(own + 8 * row)) continue;
      float* start = to + slab.place(corner.row + own + 8 * row, corner.key);
      store_row(sums[0], row, share, start);
      store_row(sums[1], row, share, start + kSide);
    }
  });
}

// The first `target_blocks` find the target. The others, which are shorter, fill their last wave.
template <class T, bool kGates>
__global__ void __launch_bounds__(kThreads, 1)
    sum_over_heads(const __grid_constant__ MappedHeads indexer,
                   const __grid_constant__ MappedHeads teacher, const __grid_constant__ Slab slab,
                   int target_blocks) {
  const bool for_target = block_index() < target_blocks;
  const Slab::Corner corner =
      slab.tile(block_index() - (for_target ? 0 : target_blocks), kTwoTiles);
  if (!slab.sees(corner)) return;
  if (for_target) {
    sum_two_tiles<T, Term::kProbability>(teacher, slab, corner, slab.target);
  } else {
    sum_two_tiles<T, Term::kScore, kGates>(indexer, slab, corner, slab.scores);
  }
}

// Neighbouring blocks share a head's keys in L2. The last strips, the longest if causal, go first.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    attention_statistics(const __grid_constant__ StatisticsParams p,
                         const __grid_constant__ MappedHeads heads, Tokens strips) {
  const int head = block_index() / strips.count();
  Token first = strips[strips.count() - 1 - block_index() % strips.count()];
  first.row *= kSide;
  const Span tiles = tiles_of(heads, first, kSide);
  auto& shared = shared_storage<Storage>();
  Products<T> products(heads, shared);

  const auto load = [&] {
    if (thread_index() % kWarpgroupThreads != 0) return;
    const int lag = period<QueryRing>(products.stages);
    for (int key = tiles.start; key < tiles.end; key += kSide) {
      const bool same_queries = lag > 0 && key - tiles.start >= lag * kSide;
      products.load({first, head, same_queries},
                    {{first.batch, key}, head / heads.per_key_head, false}, false);
    }
  };

  run_roles<40>(shared, load, [&](int half, const Turns& turns) {
    const int own = first.row + half * kPanelSide + accumulator_row(0);
    const Span keys[2] = {keys_of(heads, {first.batch, own}),
                          keys_of(heads, {first.batch, own + 8})};
    Softmax rows[2];
    for (int key = tiles.start; key < tiles.end; key += kSide) {
      Accumulator<kSide> s;
      products.multiply(s, half, turns, false);
#pragma unroll
      for (float& logit : s) logit *= heads.scale;
      if (key < max(keys[0].start, keys[1].start) || key + kSide > min(keys[0].end, keys[1].end)) {
#pragma unroll
        for (int i = 0; i < kSide / 2; ++i) {
          if (!keys[own_row(i)].holds(key + fragment_column(lane_index(), i))) s[i] = -kInfinity;
        }
      }
      float tops[2] = {-kInfinity, -kInfinity};
#pragma unroll
      for (int i = 0; i < kSide / 2; ++i) tops[own_row(i)] = max_nan(tops[own_row(i)], s[i]);
      rows[0].raise(tops[0]);
      rows[1].raise(tops[1]);
#pragma unroll
      for (int i = 0; i < kSide / 2; ++i) rows[own_row(i)].add(s[i]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rows[row].merge_lanes<4>();
      if (lane_index() % 4 == 0) rows[row].store(p, {first.batch, own + 8 * row}, head);
    }
  });
}

}  // namespace

void sum_heads(const Heads& indexer, const Heads* teacher, const Slab& slab, const Launch& launch) {
  const int blocks = slab.tiles() / 2, target_blocks = teacher ? blocks : 0;
  with_half_type(indexer.dtype, [&]<class T>() {
    auto* kernel = slab.gates ? sum_over_heads<T, true> : sum_over_heads<T, false>;
    enqueue(launch, kernel, {target_blocks + blocks, kThreads, sizeof(Storage)},
            MappedHeads::of(indexer), teacher ? MappedHeads::of(*teacher) : MappedHeads{}, slab,
            target_blocks);
  });
}

}  // namespace tercet::dense_loss::sm90

namespace tercet::dense_loss {

void attention_statistics_sm90(const StatisticsParams& p, Launch& launch) {
  if (launch.planning()) return;
  const Tokens strips{p.heads.queries.batch, ceil_div(p.heads.queries.length, kSide)};
  const gpu::Grid grid{strips.count() * p.heads.count, sm90::kThreads, sizeof(sm90::Storage)};
  gpu::with_half_type(p.heads.dtype, [&]<class T>() {
    gpu::enqueue(launch, sm90::attention_statistics<T>, grid, p, sm90::MappedHeads::of(p.heads),
                 strips);
  });
}

void index_statistics_sm90(const StatisticsParams& p, Launch& launch) {
  run_index_statistics(p, launch, sm90::sum_heads);
}

}  // namespace tercet::dense_loss
