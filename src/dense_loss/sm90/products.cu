// Products of 128 queries and 128 keys on Hopper, for heads of any width.
//
//   sum_over_heads        a block keeps one tile and walks the heads: the target p, or the scores I
//   attention_statistics  a block keeps one head of a strip and walks its tiles
//
//   loader          copies 64 channels of the queries and of the keys to each stage   56 registers
//   2 x multiplier  s = q k^T for 64 queries; the exponentials or the ReLU           224
//
// The ring has six stages of 32 KiB. With 1, 2, 3 or 6 stages to a product, a stage keeps meeting
// the same channels, so the loader leaves an operand that has not changed: the indexer's keys, and
// the statistics' queries. A teacher with keys for each head changes both, and is bound by L2.
// Nothing is rounded to 16 bits.
#include "dense_loss/sm90/kernels.cuh"

namespace tercet::dense_loss::sm90 {
namespace {

struct Stage {
  Panel q[2];
  Panel k[2];
};

using Storage = Ring<Stage, 6>;
using Position = Cursor<Storage::kStages>;

TERCET_DEVICE int stages_per_product(Widths widths) {
  return ceil_div(widths.latent, kPanelSide) + ceil_div(widths.rope, kPanelSide);
}

// How many products ago a stage held the same channels, or 0 if it never does.
TERCET_DEVICE int period(Widths widths) {
  const int stages = stages_per_product(widths);
  return Storage::kStages % stages == 0 ? Storage::kStages / stages : 0;
}

// One head of 128 consecutive tokens, of which those from `end` on are zeros.
struct Source {
  Token first;
  int end;
  int head;
  bool in_place;  // the ring has it already

  template <class T>
  TERCET_DEVICE void copy(Panel* to, const Rows& rows, int channel, int width) const {
    if (in_place) return;
    constexpr int kPassRows = kWarpgroupThreads / 8;
    const int row = thread_index() / 8 % kPassRows, chunk = thread_index() % 8;
    const int bytes = 2 * clamped(width - channel - 8 * chunk, 0, 8), left = end - first.row - row;
    const uint32_t place = shared_address(to) + panel_offset_bytes(row, chunk);
    const T* from = rows.at<const T>({first.batch, first.row + row}, head) + channel + 8 * chunk;
    const auto copy_rows = [&](auto bytes_of) {
#pragma unroll
      for (int i = 0; i < kSide; i += kPassRows, from += kPassRows * rows.row_stride) {
        cp_async(place + i * kPanelRowBytes, from, bytes_of(i));
      }
    };
    // A constant size takes a fraction of the instructions, and the loader has none to spare.
    if (end - first.row >= kSide && width - channel >= kPanelSide) {
      copy_rows([](int /*i*/) { return 16; });
    } else {
      copy_rows([&](int i) { return i < left ? bytes : 0; });
    }
  }
};

template <class T>
TERCET_DEVICE void load_product(const Heads& heads, Source q, Source k, Storage& ring,
                                Position& position) {
  const auto load_part = [&](const Rows& q_rows, const Rows& k_rows, int width) {
#pragma unroll 1
    for (int channel = 0; channel < width; channel += kPanelSide) {
      ring.fill(position, [&](Stage& stage) {
        q.copy<T>(stage.q, q_rows, channel, width);
        k.copy<T>(stage.k, k_rows, channel, width);
      });
    }
  };
  load_part(heads.q.latent, heads.k.latent, heads.widths.latent);
  load_part(heads.q.rope, heads.k.rope, heads.widths.rope);
}

template <class T>
TERCET_DEVICE void take_product(Accumulator<kSide>& s, int stages, int half, Storage& ring,
                                Position& position) {
  const auto step = [&]<Into kInto>() {
    const Stage& stage = ring.take(position);
    begin();
    multiply<T, kInto>(s, across(stage.q[half]), across(stage.k[0]));
    finish(s);
    ring.empty[position.index].arrive();
    ++position;
  };
  step.template operator()<Into::kReplace>();
#pragma unroll 1
  for (int i = 1; i < stages; ++i) step.template operator()<Into::kAdd>();
}

template <class T, Term kTerm>
__global__ void __launch_bounds__(kThreads, 1)
    sum_over_heads(const __grid_constant__ Heads heads, const __grid_constant__ Slab slab,
                   float* to) {
  const Slab::Corner tile = slab.tile(block_index());
  if (!slab.sees(tile)) return;
  const Token first = slab.query(tile.row);
  auto& ring = shared_storage<Storage>();
  Position position;

  const auto load = [&] {
    const int lag = period(heads.widths);
    for (int head = 0; head < heads.count; ++head) {
      const bool same_keys = lag > 0 && head % heads.per_key_head >= lag;
      load_product<T>(
          heads, {first, heads.queries.length, head, false},
          {{first.batch, tile.key}, heads.selection.keys, head / heads.per_key_head, same_keys},
          ring, position);
    }
  };

  ring.run(load, [&](int half) {
    const int own = half * kPanelSide + accumulator_row(0), last = heads.queries.length - 1;
    const float* constants[2] = {
        heads.constants.at<float>({first.batch, min(first.row + own, last)}),
        heads.constants.at<float>({first.batch, min(first.row + own + 8, last)})};
    Accumulator<kSide> sums = {};
    float next[2] = {*constants[0], *constants[1]};
    for (int head = 0; head < heads.count; ++head) {
      Accumulator<kSide> s;
      take_product<T>(s, stages_per_product(heads.widths), half, ring, position);
      // The next product's fence would wait for these loads, so they hide under the sums.
      const float c[2] = {next[0], next[1]};
      next[0] = constants[0][min(head + 1, heads.count - 1)];
      next[1] = constants[1][min(head + 1, heads.count - 1)];
#pragma unroll
      for (int i = 0; i < kSide / 2; ++i) {
        if constexpr (kTerm == Term::kScore) {
          sums[i] += c[own_row(i)] * relu(s[i]);
        } else {
          sums[i] += ex2(fmaf(s[i], heads.scale * kLog2E, c[own_row(i)] * -kLog2E));
        }
      }
    }
    const float share = kTerm == Term::kScore ? 1 : rcp(static_cast<float>(heads.count));
    store_row(sums, 0, share, to + slab.place(tile.row + own, tile.key));
    store_row(sums, 1, share, to + slab.place(tile.row + own + 8, tile.key));
  });
}

// Neighbouring blocks share a head's keys in L2. The last strips, the longest if causal, go first.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    attention_statistics(const __grid_constant__ StatisticsParams p, Tokens strips) {
  const Heads& heads = p.heads;
  const int head = block_index() / strips.count();
  Token first = strips[strips.count() - 1 - block_index() % strips.count()];
  first.row *= kSide;
  const Span tiles = tiles_of(heads, first, kSide);
  auto& ring = shared_storage<Storage>();
  Position position;

  const auto load = [&] {
    const int lag = period(heads.widths);
    for (int key = tiles.start; key < tiles.end; key += kSide) {
      const bool same_queries = lag > 0 && key - tiles.start >= lag * kSide;
      load_product<T>(heads, {first, heads.queries.length, head, same_queries},
                      {{first.batch, key}, heads.selection.keys, head / heads.per_key_head, false},
                      ring, position);
    }
  };

  ring.run(load, [&](int half) {
    const int own = first.row + half * kPanelSide + accumulator_row(0);
    const Span keys[2] = {keys_of(heads, {first.batch, own}),
                          keys_of(heads, {first.batch, own + 8})};
    Softmax rows[2];
    for (int key = tiles.start; key < tiles.end; key += kSide) {
      Accumulator<kSide> s;
      take_product<T>(s, stages_per_product(heads.widths), half, ring, position);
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

void sum_heads(const Heads& heads, Term term, const Slab& slab, float* sums, const Launch& launch) {
  with_half_type(heads.dtype, [&]<class T>() {
    auto* kernel = term == Term::kScore ? sum_over_heads<T, Term::kScore>
                                        : sum_over_heads<T, Term::kProbability>;
    enqueue(launch, kernel, {slab.tiles(), kThreads, sizeof(Storage)}, heads, slab, sums);
  });
}

}  // namespace tercet::dense_loss::sm90

namespace tercet::dense_loss {

void attention_statistics_sm90(const StatisticsParams& p, Launch& launch) {
  if (launch.planning()) return;
  const Tokens strips{p.heads.queries.batch, ceil_div(p.heads.queries.length, kSide)};
  const gpu::Grid grid{strips.count() * p.heads.count, sm90::kThreads, sizeof(sm90::Storage)};
  gpu::with_half_type(p.heads.dtype, [&]<class T>() {
    gpu::enqueue(launch, sm90::attention_statistics<T>, grid, p, strips);
  });
}

void index_statistics_sm90(const StatisticsParams& p, Launch& launch) {
  run_index_statistics(p, launch, sm90::sum_heads);
}

}  // namespace tercet::dense_loss
