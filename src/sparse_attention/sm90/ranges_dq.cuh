// The query-major half of the backward over ranges: dq = ds k, and the records of p and ds.
//
// A block takes some of a chunk's items, 64 keys at a time. Its pipeline runs on between items:
//
//   loader       copies q, d_out and the keys, a quarter of the channels at a time   56 registers
//   scorer       k [q; d_out]^T, and from it p and ds; records both                 136
//   2 x mixer    dq += ds k for two quarters each; writes dq                        160
//
// The scorer's rows are keys, as in the records, and each of its threads has the logit and the
// d_out . v of the same pairs. An item's `out` takes the place of a first tile of keys: delta is
// the diagonal of its product with d_out.
//
// Shared memory holds q and d_out (128 KiB), a ring of five quarters of a tile (5 x 16) and two
// panels of ds (2 x 8). A quarter is refilled as soon as it has been read, which hides most of the
// wait that a single tile's room would cause. Only p, ds and dq are rounded to 16 bits.
#pragma once

#include "sparse_attention/sm90/ranges_team.cuh"

namespace tercet::sparse_attention::sm90::ranges_dq {

inline constexpr int kQuarters = 4;
inline constexpr int kQuarterPanels = kLatentPanels / kQuarters;
inline constexpr int kQuarterWidth = kLatentWidth / kQuarters;
inline constexpr int kRingQuarters = 5;
inline constexpr int kScorerBarrier = 1;

struct Storage {
  struct Heads {
    Panel q, d_out;  // as one operand of 128 rows
  } heads[kLatentPanels];
  Panel ring[kRingQuarters][kQuarterPanels];
  Panel ds[2];  // with a row for each key
  struct alignas(8) Statistics {
    float lse_log2, delta;
  } statistics[kPanelSide];

  Barrier heads_full[kQuarters], heads_empty[kQuarters];
  Barrier ring_full[kRingQuarters], ring_empty[kRingQuarters];
  Barrier ds_full[2];
};

using QuarterCursor = Cursor<kRingQuarters>;

// A block's share of a chunk's items: every `step`th.
struct Items {
  Chunk chunk;
  int first, step, end;  // numbers within the chunk
  const UsedSlots* used;
  const Records& records;

  [[nodiscard]] TERCET_DEVICE Item item(const Inputs& p, int number) const {
    return {p.queries, p.heads, chunk.index * ceil_div(p.heads, kPanelSide) + number};
  }

  // Calls visit(item number, used slots) for those that the records hold.
  template <class Visit>
  TERCET_DEVICE void for_each(const Inputs& p, Visit visit) const {
    const auto fetch = [&](int number) {
      return number < end ? used[number / ceil_div(p.heads, kPanelSide)] : UsedSlots{};
    };
    UsedSlots next = fetch(first);
    for (int number = first; number < end; number += step) {
      const UsedSlots current{{uniform(next.of_set[0]), uniform(next.of_set[1])}};
      next = fetch(number + step);
      if (records.hold(current)) visit(number, current);
    }
  }
};

// The tiles that precede an item's keys in the ring: out, and its residual.
TERCET_DEVICE int output_tiles(const BackwardParams& p) { return p.residual ? 2 : 1; }

// The slots of a set from one on.
TERCET_DEVICE int slots_from(UsedSlots used, UsedSlots::Piece piece) {
  return (piece.set == 0 ? used.of_set[0] : used.of_set[1]) - piece.first_slot;
}

template <class T>
TERCET_DEVICE void load(const BackwardParams& p, const Items& items, Storage& shared) {
  QuarterCursor place;
  int heads_phase = 0;
  const auto push_tile = [&](const T* from, int64_t stride, int rows) {
#pragma unroll 1
    for (int quarter = 0; quarter < kQuarters; ++quarter, ++place, from += kQuarterWidth) {
      shared.ring_empty[place.index].wait(place.phase - 1);
      copy_rows<kPanelSide, kQuarterPanels>(shared.ring[place.index], from, stride, 0, rows);
      shared.ring_full[place.index].arrive_after_copies();
    }
  };

  items.for_each(p, [&](int number, UsedSlots used) {
    const int tiles = used.pieces(kPanelSide);
    if (tiles == 0) return;
    const Item item = items.item(p, number);
    const int starts[] = {p.sets[0].selection[item.query].start,
                          p.sets[1].selection[item.query].start};
    const int heads = p.heads - item.first_head;
#pragma unroll 1
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      const auto copy = [&](Panel& to, const Rows& rows) {
        const T* from = rows.at<T>(item.query, item.first_head) + quarter * kQuarterWidth;
        copy_rows<kPanelSide, kQuarterPanels, 2>(&to, from, rows.head_stride, 0, heads);
      };
      shared.heads_empty[quarter].wait(heads_phase - 1);
      copy(shared.heads[quarter * kQuarterPanels].d_out, p.d_out);
      copy(shared.heads[quarter * kQuarterPanels].q, p.q.latent);
      shared.heads_full[quarter].arrive_after_copies();
    }
    ++heads_phase;

#pragma unroll 1
    for (int tile = 0; tile < output_tiles(p); ++tile) {
      const Rows& rows = tile == 0 ? p.out : p.residual;
      push_tile(rows.at<T>(item.query, item.first_head), rows.head_stride, heads);
    }
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const UsedSlots::Piece piece = used.piece(tile, kPanelSide);
      const Rows& rows = p.sets[piece.set].rows.latent;
      const int first_key = (piece.set == 0 ? starts[0] : starts[1]) + piece.first_slot;
      push_tile(rows.at<T>({item.query.batch, first_key}), rows.row_stride,
                slots_from(used, piece));
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}

// Also keeps delta for the sinks' gradient. A head past the last has zeros for q and d_out and an
// infinite lse, and so adds nothing.
template <class T>
TERCET_DEVICE void write_statistics(const BackwardParams& p, float* deltas, const Item& item,
                                    int heads_phase, QuarterCursor& place, Storage& shared) {
  const int own = lane_index() % 2;  // of the quad's two rows
  const int row = accumulator_row(2 * own), head = item.first_head + row;
  const float lse = head < p.heads ? p.lse.at<float>(item.query)[head] : kInfinity;
  const float given = head < p.heads && p.delta ? p.delta.at<float>(item.query)[head] : 0;

  Accumulator<kPanelSide> products = {};
#pragma unroll 1
  for (int step = 0; step < kQuarters * output_tiles(p); ++step, ++place) {
    const int quarter = step % kQuarters;
    const auto out = across(shared.ring[place.index][0]);
    const auto d_out = across(shared.heads[quarter * kQuarterPanels].d_out);
    shared.heads_full[quarter].wait(heads_phase);
    shared.ring_full[place.index].wait(place.phase);
    fence_proxy_async();
    begin(products);
#pragma unroll
    for (int i = 0; i < kQuarterPanels; ++i) multiply<T>(products, out + i, d_out + 2 * i);
    finish(products);
    shared.ring_empty[place.index].arrive();
  }

  float diagonal[2] = {};
  const int offset = accumulator_row(0) - fragment_column(lane_index(), 0);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (fragment_column(0, i) - fragment_row(0, i) == offset) diagonal[own_row(i)] = products[i];
  }
  const float of_rows[] = {sum_lanes<4>(diagonal[0]), sum_lanes<4>(diagonal[1])};
  const float delta = given + (own == 0 ? of_rows[0] : of_rows[1]);
  if (lane_index() % 4 < 2) {
    shared.statistics[row] = {lse * kLog2E, delta};
    if (head < p.heads) deltas[item.index * p.heads + head] = delta;
  }
  warpgroup_sync(kScorerBarrier);
}

template <class T>
TERCET_DEVICE void score(const BackwardParams& p, float* deltas, const Items& items,
                         Storage& shared) {
  const float scale_log2 = p.scale * kLog2E;
  const int query_items = ceil_div(p.heads, kPanelSide);
  QuarterCursor place;
  Cursor<2> turn;
  int heads_phase = 0;
  items.for_each(p, [&](int number, UsedSlots used) {
    const int tiles = used.pieces(kPanelSide);
    if (tiles == 0) return;
    write_statistics<T>(p, deltas, items.item(p, number), heads_phase++, place, shared);

    for (int tile = 0; tile < tiles; ++tile, ++turn) {
      const bool last = tile == tiles - 1;
      Accumulator<2 * kPanelSide> both;
#pragma unroll
      for (int quarter = 0; quarter < kQuarters; ++quarter, ++place) {
        const auto keys = across(shared.ring[place.index][0]);
        const auto heads = across(shared.heads[quarter * kQuarterPanels].q);
        shared.ring_full[place.index].wait(place.phase);
        fence_proxy_async();
        begin();
        if (quarter == 0) {
          multiply<T, Into::kReplace>(both, keys, heads);
        } else {
          multiply<T>(both, keys, heads);
        }
        multiply<T>(both, keys + 1, heads + 2);
        wgmma_commit();
        if (quarter == 0) continue;
        wgmma_wait_earlier();
        if (last) shared.heads_empty[quarter - 1].arrive();
      }
      await(both);
      if (last) shared.heads_empty[kQuarters - 1].arrive();

      const int live_rows = slots_from(used, used.piece(tile, kPanelSide));
      Accumulator<kPanelSide> weights, ds;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const auto [lse_log2, delta] = shared.statistics[fragment_column(lane_index(), i)];
        weights[i] = ex2(both[i] * scale_log2 - lse_log2);
        ds[i] = weights[i] * (p.scale * (both[32 + i] - delta));
      }
      auto rounded = RegisterPanel::round<T>(ds);
      if (live_rows < kPanelSide) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (accumulator_row(2 * i) >= live_rows) rounded.steps[i / 4].pairs[i % 4] = 0;
        }
      }
      rounded.store(shared.ds[turn.index]);
      fence_proxy_async();
      shared.ds_full[turn.index].arrive();

      const auto record = [&](const Accumulator<kPanelSide>& values, Records::Part part) {
        const Rows to = items.records.of_item<T>(items.chunk.in_slab * query_items + number, part);
        store_heads<T>(values, to, {}, tile * kPanelSide, tile * kPanelSide + live_rows, 0);
      };
      record(ds, Records::kDs);
      record(weights, Records::kP);
    }
    warpgroup_sync(kScorerBarrier);
    if (thread_index() % kWarpgroupThreads == 0)
      count_up(items.chunk.recorded + number / query_items);
    __syncwarp();
  });
}

// The mixers take alternate quarters, so that the ring's next two places are the first to be free.
template <class T>
TERCET_DEVICE void mix(const BackwardParams& p, const Items& items, Storage& shared, int mixer) {
  QuarterCursor place;
  Cursor<2> turn;
  if (mixer == 1) ++place;
  items.for_each(p, [&](int number, UsedSlots used) {
    const int tiles = used.pieces(kPanelSide);
    if (tiles > 0) place.index = (place.index + kQuarters * output_tiles(p)) % kRingQuarters;
    Accumulator<kQuarterWidth> dq[2] = {};
    for (int left = tiles; left > 0; --left, ++turn) {
      shared.ds_full[turn.index].wait(turn.phase);
#pragma unroll
      for (auto& part : dq) {
        begin(part);
        multiply<T>(part, down(shared.ds[turn.index]), down(shared.ring[place.index][0]));
        finish(part);
        shared.ring_empty[place.index].arrive();
        ++place;
        ++place;
      }
    }

    const Item item = items.item(p, number);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      store_heads<T>(dq[i], p.d_q.latent, item.query, item.first_head, p.heads,
                     (2 * i + mixer) * kQuarterWidth);
    }
  });
}

template <class T>
TERCET_DEVICE void run(const BackwardParams& p, float* deltas, const Items& items,
                       Storage& shared) {
  if (thread_index() == 0) {
    for (Barrier& full : shared.heads_full) full.init(kWarpgroupThreads);
    for (Barrier& empty : shared.heads_empty) empty.init(kWarpgroupThreads);
    for (Barrier& full : shared.ring_full) full.init(kWarpgroupThreads);
    for (Barrier& empty : shared.ring_empty) empty.init(kWarpgroupThreads);
    for (Barrier& full : shared.ds_full) full.init(kWarpgroupThreads);
  }
  __syncthreads();

  const int role = warpgroup_index();
  if (role < 2) {
    setmaxnreg<160, kRangesLaunchRegisters>();
    mix<T>(p, items, shared, role);
  } else if (role == 2) {
    setmaxnreg<136, kRangesLaunchRegisters>();
    score<T>(p, deltas, items, shared);
  } else {
    setmaxnreg<56, kRangesLaunchRegisters>();
    load<T>(p, items, shared);
  }
}

}  // namespace tercet::sparse_attention::sm90::ranges_dq
