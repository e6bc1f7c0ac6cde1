// Sparse attention backward on Hopper.
//
//   p = exp(scale q k^T - lse)      ds = scale p (d_out v^T - delta)
//   dq = ds k                       dk += ds^T q + p^T d_out
//
// A block takes items of one query and 64 heads, 64 keys at a time. Adding a tile's dk to the sums
// in L2 takes longer than all of its products, so one warpgroup does nothing else. The other two do
// all the loading, and stay a tile ahead of it, from one item into the next:
//
//   left       p; half of dq                                                208 registers
//   right      ds; the other half of dq                                     208
//   scatter    dk, 64 channels at a time, and its adds                       88
//
// There is room for one key tile. The scatter warpgroup does not read it, so the next gather hides
// under the adds, as does the next item's delta. Only p, ds and the results are rounded to 16 bits.
//
// This file is the schedule. What a block holds and multiplies is its Block type, which is also its
// shared memory: Single in backward.cu, or Paired in backward_paired.cu. Each has
//
//   load_heads, write_p, write_ds, start_dq, store      for the left and right warpgroups
//   wait_for_ds, start_dk, release_ds                   for the scatter
//   kv, kPanels, column(panel)                          the channels that it gathers and adds
//
// It skips the queries that the kernels of ranges.cuh take.
#pragma once

#include "sparse_attention/sm90/narrow_sums.cuh"
#include "sparse_attention/sm90/ranges.cuh"
#include "sparse_attention/sm90/sweep.cuh"
#include "sparse_attention/sm90/tile_gradients.cuh"

namespace tercet::sparse_attention::sm90 {

inline constexpr int kBackwardThreads = 3 * kWarpgroupThreads;
inline constexpr int kHalfWidth = kLatentWidth / 2;
inline constexpr int kHalfRopeWidth = kPanelSide / 2;

// What one launch gets beside the call's parameters.
struct Job {
  bool paired;  // each query has an even number of items, which blocks take two at a time
  BackwardScratch scratch;
  Records records;
  Sweep sweep;
  Share share;
  NarrowScratch narrow;  // empty unless the share is of the queries outside the sample

  Job(const BackwardParams& p, Launch& launch)
      : paired(ceil_div(p.heads, kPanelSide) % 2 == 0 && launch.multiprocessors() > 1),
        scratch(p, launch),
        records(Records::take(p, launch)),
        sweep(Sweep::take(p, launch, paired ? 2 : 1)),
        share(Share::of(Share::kAll, p.queries)) {}

  [[nodiscard]] TERCET_HOST_DEVICE int items(int heads) const {
    return share.count * ceil_div(heads, kPanelSide);
  }
};

// The part of shared memory that every Block has.
struct Schedule {
  KeyList lists[kKeySets];  // of the item
  uint64_t live;
  int rows[2][kPanelSide];  // of even and odd tiles, because the scatter runs a tile behind
  KeyUnit units[2][kPanelSide];
  HeadStatistics heads;
  float2 p_sums[4][kWarpThreads];  // over each left warp's heads
  bool keeps_step;

  Barrier kv_full;   // with an item's first tile, also q, d_out and the statistics
  Barrier ds_full;   // and p
  Barrier ds_empty;  // every scatter warpgroup that reads them has finished

  TERCET_DEVICE void init(int scatter_warpgroups) {
    kv_full.init(4 * kWarpgroupThreads);
    ds_full.init(2 * kWarpgroupThreads);
    ds_empty.init(scatter_warpgroups * kWarpgroupThreads);
    keeps_step = true;
  }
};

// The left or the right warpgroup's share of dq.
struct QueryGradient {
  Accumulator<kHalfWidth> latent = {};
  Accumulator<kHalfRopeWidth> rope = {};
};

// An item's tiles, in the order of its sweep.
struct Tiles {
  UsedSlots used;
  int count;
  bool backwards;

  TERCET_DEVICE Tiles(UsedSlots slots, bool reversed)
      : used(slots), count(slots.pieces(kPanelSide)), backwards(reversed) {}

  TERCET_DEVICE UsedSlots::Piece operator[](int tile) const {
    return used.piece(backwards ? count - 1 - tile : tile, kPanelSide);
  }

  // Past the last tile, this repeats it.
  [[nodiscard]] TERCET_DEVICE UsedSlots::Piece at_most(int tile) const {
    return (*this)[min(tile, count - 1)];
  }
};

// Calls visit(place in the job, item, tiles) for the block's items, loading the used slots one item
// ahead.
template <class Block, bool kFixedPoint, class Visit>
TERCET_DEVICE void for_each_own_item(const Inputs& p, const Job& job, Visit visit) {
  const auto items = static_cast<uint32_t>(job.items(p.heads));
  const auto per_query = static_cast<uint32_t>(ceil_div(p.heads, kPanelSide));
  const auto query_at = [&](uint32_t place) {
    return kFixedPoint ? job.share[place / per_query] : place / per_query;
  };
  const auto fetch = [&](uint32_t place) {
    return place < items ? job.scratch.used[query_at(place)] : UsedSlots{};
  };
  UsedSlots next = fetch(blockIdx.x);
  for (uint32_t place = blockIdx.x; place < items; place += gridDim.x) {
    const UsedSlots used{{uniform(next.of_set[0]), uniform(next.of_set[1])}};
    next = fetch(place + gridDim.x);
    if (!Block::kHasRope && job.records.hold(used)) continue;
    const auto number = static_cast<int>(query_at(place) * per_query + place % per_query);
    // Turning reorders the sum of dq, whose bits would then depend on a query's place in the batch.
    const bool backwards = !kFixedPoint && job.sweep.backwards(static_cast<int>(place));
    visit(static_cast<int>(place), Item(p.queries, p.heads, number), Tiles(used, backwards));
  }
}

// A tile's gather, whose addresses are found while the last keys are still in use.
template <class Block>
class KeyGather {
 public:
  // Each lane names a key, as for Copy.
  TERCET_DEVICE KeyGather(const SplitRows& rows, int batch, int key) {
    using T = Block::Element;
    const int lane = fresh_lane(), channel = lane % 8 * 8;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int own = __shfl_sync(kAllLanes, key, 4 * pass + lane / 8);
      const Token token{batch, max(own, 0)};
      latent_[pass] = rows.latent.at<const T>(token) + Block::column(0) + channel;
      rope_[pass] = rows.rope.at<const T>(token) + channel;
      bytes_[pass] = own < 0 ? 0 : 16;
    }
  }

  // Waits until both warpgroups have finished with the last keys.
  TERCET_DEVICE void start(Block& block) const {
    const int thread = fresh_thread();
    pair_sync(kKeysRead);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = thread / kWarpThreads * Copy::kWarpRows + 4 * pass + thread / 8 % 4;
      const uint32_t to = shared_address(block.kv) + panel_offset_bytes(row, thread % 8);
#pragma unroll
      for (int panel = 0; panel < Block::kPanels; ++panel) {
        const bool of_rope = Block::kHasRope && panel == Block::kPanels - 1;
        cp_async(to + panel * kPanelBytes,
                 of_rope ? rope_[pass] : latent_[pass] + panel * kPanelSide, bytes_[pass]);
      }
    }
  }

 private:
  static constexpr int kPasses = Copy::kWarpRows / 4;

  const Block::Element* latent_[kPasses];
  const Block::Element* rope_[kPasses];
  int bytes_[kPasses];
};

// Tells the other warps which keys a tile has.
template <bool kFixedPoint>
TERCET_DEVICE void name_keys(const Job& job, int set, int batch, int key, int phase,
                             Schedule& block) {
  Copy::write_mask(block.live, key >= 0);
  if (lane_index() >= Copy::kWarpRows) return;
  const int row = job.scratch.sums[set].row(batch, key);
  block.rows[phase][Copy::row()] = row;
  if constexpr (kFixedPoint) {
    const KeyUnit* units = job.narrow.of_set[set].units;
    block.units[phase][Copy::row()] = units && row >= 0 ? units[row] : KeyUnit{};
  }
}

// Starts a tile's sums on their way to L2 as whole rows, which memory serves faster than the
// pieces that the adds would ask for.
template <bool kFixedPoint, class Block>
TERCET_DEVICE void prefetch_sums(const Job& job, int set, int batch, int key) {
  const KeySums& sums = job.scratch.sums[set];
  auto* first = static_cast<uint32_t*>(kFixedPoint ? job.narrow.of_set[set].words : sums.data);
  if (!first || lane_index() >= Copy::kWarpRows) return;
  const int row = sums.row(batch, key), column = Block::column(0);
  const int end = Block::kBlocks == 2 && column == 0 ? kHalfWidth : sums.pitch;
  if (row >= 0)
    prefetch_l2(in_row(first + column, row, sums.pitch), (end - column) * sizeof *first);
}

template <class T>
TERCET_DEVICE void write_statistics(const BackwardParams& p, float* deltas, const Item& item,
                                    HeadStatistics& heads) {
  const int row = thread_index() / 4, head = item.first_head + row;
  const float lse = HeadStatistics::lse_of(p, item.query, head);
  const float delta = head_delta<T, 4>(p, item.query, head, head < p.heads ? kLatentWidth : 0);
  if (lane_index() % 4 == 0) heads.set(row, lse, delta, p, deltas, item);
}

// The left warpgroup does this while it would wait for ds.
TERCET_DEVICE void add_to_means(const Accumulator<64>& p, const HeadMeans& means, const Item& item,
                                int first_slot, Schedule& block) {
  float own[16] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) own[own_column(i)] += p[i];
  const int thread = fresh_thread();
  block.p_sums[thread / kWarpThreads][thread % kWarpThreads] = column_sums(own);
  warpgroup_sync(kSumsWritten);
  if (thread >= kPanelSide) return;
  float sum = 0;
#pragma unroll
  for (const auto& of_warp : block.p_sums) sum += reinterpret_cast<const float*>(of_warp)[thread];
  means.add(item, first_slot + thread, sum);
}

// Loads all that an item's first tile needs. Returns this lane's key for the second.
template <bool kFixedPoint, class Block>
TERCET_DEVICE int start_item(const BackwardParams& p, const Job& job, int place, const Item& item,
                             const Tiles& tiles, int phase, Block& block) {
  using T = Block::Element;
  const Sweep& sweep = job.sweep;
  const int batch = item.query.batch;
  const KeyList lists[] = {p.sets[0].selection[item.query], p.sets[1].selection[item.query]};
  const auto key_of = [&](UsedSlots::Piece tile) {
    const int slot = tile.first_slot + Copy::row();
    return tile.set == 0 ? lists[0][slot] : lists[1][slot];
  };
  const int set = tiles[0].set, key = key_of(tiles[0]);
  const int next_key = key_of(tiles.at_most(1));
  sweep.keep_step(place, job.items(p.heads), 0, 1, sweep.look(), block.keeps_step);
  KeyGather<Block>(p.sets[set].rows, batch, key).start(block);
  name_keys<kFixedPoint>(job, set, batch, key, phase, block);
  if (thread_index() == 0) {
    block.lists[0] = lists[0];
    block.lists[1] = lists[1];
  }
  if (sweep.prefetches) prefetch_sums<kFixedPoint, Block>(job, set, batch, key);
  const int number = item.index * ceil_div(p.heads, kPanelSide) + item.first_head / kPanelSide;
  if (warpgroup_index() == 0) prefetch_q<T, Block::kHasRope>(p, number);
  write_statistics<T>(p, job.scratch.delta, item, block.heads);
  block.ds_empty.wait(phase - 1);  // the last item's q and d_out have been read too
  block.load_heads(p, item);
  announce_loads(block.kv_full);
  return next_key;
}

template <bool kFixedPoint, class Block>
TERCET_DEVICE void differentiate_q(const BackwardParams& p, const Job& job, Block& block,
                                   int half) {
  const Sweep& sweep = job.sweep;
  const int items = job.items(p.heads);
  int phase = 0;
  for_each_own_item<Block, kFixedPoint>(p, job, [&](int place, const Item& item, Tiles tiles) {
    const int batch = item.query.batch;
    int next_key = -1;
    if (tiles.count > 0) {
      next_key = start_item<kFixedPoint>(p, job, place, item, tiles, phase, block);
    } else {
      sweep.count(0, 1);
    }

    QueryGradient dq;
    for (int tile = 0; tile < tiles.count; ++tile) {
      block.kv_full.wait(phase);
      fence_proxy_async();
      if (half == 0) {
        Accumulator<64> probabilities;
        block.write_p(probabilities, p.scale, phase);
        const auto [set, first_slot] = tiles[tile];
        if (const HeadMeans& means = job.scratch.means[set]; means.result) {
          add_to_means(probabilities, means, item, first_slot, block);
        }
      } else {
        block.write_ds(p.scale, phase);
      }
      block.ds_full.wait(phase);
      block.start_dq(dq, half, phase);

      // All that the next gather needs, while those products run.
      const int set = tiles.at_most(tile + 1).set, key = next_key;
      const KeyGather<Block> gather(p.sets[set].rows, batch, key);
      const UsedSlots::Piece later = tiles.at_most(tile + 2);
      const KeyList list = block.lists[later.set];
      const int fetched = list.fetch(later.first_slot + Copy::row());
      sweep.count(tile, tiles.count);
      const unsigned seen = sweep.look();
      await(dq.latent);
      if constexpr (Block::kHasRope) pin(dq.rope);
      phase ^= 1;
      if (tile + 1 == tiles.count) break;
      sweep.keep_step(place, items, tile + 1, tiles.count, seen, block.keeps_step);
      gather.start(block);
      block.kv_full.arrive_after_copies();
      name_keys<kFixedPoint>(job, set, batch, key, phase, block);
      block.kv_full.arrive();
      if (sweep.prefetches) prefetch_sums<kFixedPoint, Block>(job, set, batch, key);
      next_key = list.filter(fetched);
    }
    Block::store(dq, p, item, half);
  });
  block.ds_empty.wait(phase - 1);  // a block must outlast its partner's use of it
}

// From the last panel of a tile's dk to the first. Each is multiplied while the one before is
// added. take(dk) frees the accumulator, and add(what it took, column) does the rest.
template <class Block, class Take, class Add>
TERCET_DEVICE void scatter_tile(Block& block, Take take, Add add) {
  constexpr int kLast = Block::kPanels - 1;
  Accumulator<64> dk;
  block.template start_dk<Block::kHasRope>(dk, kLast);
  await(dk);
#pragma unroll 1
  for (int panel = kLast; panel >= 0; --panel) {
    if (panel == 0) block.release_ds();
    auto update = take(dk);
    if (panel > 0) block.template start_dk<false>(dk, panel - 1);
    add(update, Block::column(panel));
    await(dk);
  }
}

template <bool kFixedPoint, class Block>
TERCET_DEVICE void differentiate_keys(const BackwardParams& p, const Job& job, Block& block) {
  const float scale = KeyUpdate<kFixedPoint>::scale(job.scratch.sums[0]);
  int phase = 0;
  for_each_own_item<Block, kFixedPoint>(p, job, [&](int /*place*/, const Item&, Tiles tiles) {
    for (int tile = 0; tile < tiles.count; ++tile, phase ^= 1) {
      const int set = tiles[tile].set;
      const KeySums& sums = job.scratch.sums[set];
      block.wait_for_ds(phase);
      const int thread = fresh_thread(), first = thread / kWarpThreads % 4 * 16;
      const int row = block.rows[phase][first + thread % 16];
      if constexpr (kFixedPoint) {
        NarrowUpdate::Targets targets(row, block.units[phase][first + thread % 16]);
        const NarrowSums& narrow = job.narrow.of_set[set];
        scatter_tile(
            block, [&](const Accumulator<64>& dk) { return NarrowUpdate(dk, targets, scale); },
            [&](NarrowUpdate& x, int column) { x.add_to(sums, narrow, targets, column); });
      } else {
        scatter_tile(
            block, [](const Accumulator<64>& dk) { return KeyUpdate<false>(dk); },
            [&](const KeyUpdate<false>& x, int column) { x.add_to(sums, row, column, 1); });
      }
    }
  });
}

template <class Block, bool kFixedPoint>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    backward(const __grid_constant__ BackwardParams p, const __grid_constant__ Job job) {
  constexpr int kLaunchRegisters = 168;
  auto& block = shared_storage<Block>();
  block.open();
  const int role = warpgroup_index();
  if (role < 2) {
    setmaxnreg<208, kLaunchRegisters>();
    differentiate_q<kFixedPoint>(p, job, block, role);
  } else {
    setmaxnreg<88, kLaunchRegisters>();
    differentiate_keys<kFixedPoint>(p, job, block);
  }
}

template <template <class, bool> class Block>
void start_backward(const BackwardParams& p, const Job& job, const Launch& launch) {
  const auto start = [&]<class Of>() {
    const int blocks =
        std::min(job.items(p.heads), launch.multiprocessors()) / Of::kBlocks * Of::kBlocks;
    const auto kernel = launch.deterministic() ? backward<Of, true> : backward<Of, false>;
    enqueue(launch, kernel, {blocks, kBackwardThreads, sizeof(Of), Of::kBlocks}, p, job);
  };
  with_half_type(p.dtype, [&]<class T>() {
    if (p.widths.rope) {
      start.template operator()<Block<T, true>>();
    } else {
      start.template operator()<Block<T, false>>();
    }
  });
}

void start_paired_backward(const BackwardParams& p, const Job& job, const Launch& launch);

}  // namespace tercet::sparse_attention::sm90
