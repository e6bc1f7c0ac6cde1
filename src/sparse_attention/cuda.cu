// Sparse attention on any card. The formulas are those of sm90/forward.cu and sm90/backward.cu.
//
// A block takes items of one query and 64 heads, 512 slots at a time. No width is known at compile
// time, so a chunk's logits and the unfinished tiles of the result live in the block's own scratch,
// which stays in L2. Only p, ds and the results are rounded to T.
#include "cuda/chunk.cuh"
#include "sparse_attention/passes.cuh"

namespace tercet::sparse_attention {
namespace {

using namespace gpu;

constexpr int kChunkValues = kTileRows * Chunk::kSlots;

struct Storage {
  TileStorage tiles;
  Chunk chunk;
  float statistics[4][kTileRows];
};

// A block's scratch.
template <class T>
struct Scratch {
  float* logits;  // forward only
  T* p;
  T* ds;  // backward only
  float* result;
  int result_tiles;

  static Scratch take(Launch& launch, int64_t blocks, bool backward, int result_tiles) {
    return {launch.take<float>(backward ? 0 : blocks * kChunkValues),
            launch.take<T>(blocks * kChunkValues),
            launch.take<T>(backward ? blocks * kChunkValues : 0),
            launch.take<float>(blocks * result_tiles * Tile::kValues), result_tiles};
  }

  [[nodiscard]] TERCET_DEVICE Scratch of_block() const {
    const int64_t block = block_index(), chunk = block * kChunkValues;
    return {logits + chunk, p + chunk, ds + chunk, result + block * result_tiles * Tile::kValues};
  }
};

struct ChunkInfo {
  int set;
  int first_slot;
  int count;
  bool first, last;
};

// Calls visit(item, chunk) for each chunk of each of the block's items. An item without keys has
// one empty chunk, whose products write its zeros.
template <class Visit>
TERCET_DEVICE void for_each_chunk(const Inputs& p, const UsedSlots* all_used, Chunk& chunk,
                                  Visit visit) {
  for (int64_t number = block_index(); number < Item::count(p.queries, p.heads);
       number += gridDim.x) {
    const Item item(p.queries, p.heads, static_cast<int>(number));
    const UsedSlots used = all_used[item.index];
    const int chunks = max(used.pieces(Chunk::kSlots), 1);
    for (int index = 0; index < chunks; ++index) {
      const auto [set, first_slot] = used.piece(index, Chunk::kSlots);
      const int count = chunk.load(p.sets[set].selection[item.query], first_slot,
                                   set == 0 ? used.of_set[0] : used.of_set[1]);
      visit(item, ChunkInfo{set, first_slot, count, index == 0, index == chunks - 1});
    }
  }
}

// Advances one head's online softmax, in base 2, by a chunk. A warp calls it.
template <class T>
TERCET_DEVICE void update_softmax(const float* logits, int count, T* p, float& max, float& sum,
                                  float& rescale, float& max_logit) {
  constexpr int kOwn = Chunk::kSlots / kWarpThreads;
  const float old_max = max, old_sum = sum;
  float own[kOwn], top = max_logit, added = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int slot = i * kWarpThreads + lane_index();
    own[i] = slot < count ? logits[slot] : -kInfinity;
    top = fmaxf(top, own[i]);
  }
  top = max_lanes(top);
  const float new_max = fmaxf(old_max, top);
  const float shift = new_max == -kInfinity ? 0 : new_max;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const float weight = ex2(own[i] - shift);
    p[i * kWarpThreads + lane_index()] = static_cast<T>(weight);
    added += weight;
  }
  added = sum_lanes(added);
  __syncwarp();  // every lane has read the old statistics
  if (lane_index() != 0) return;
  rescale = ex2(old_max - shift);
  max = new_max;
  max_logit = top;
  sum = old_sum * rescale + added;
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks)
    forward(const __grid_constant__ ForwardParams p, const UsedSlots* used,
            Scratch<T> all_scratch) {
  __shared__ Storage shared;
  float *max = shared.statistics[0], *sum = shared.statistics[1], *rescale = shared.statistics[2];
  float* max_logits = shared.statistics[3];
  const Scratch<T> scratch = all_scratch.of_block();
  const int* keys = shared.chunk.keys;

  for_each_chunk(p, used, shared.chunk, [&](const Item& item, ChunkInfo chunk) {
    const SplitRows& k = p.sets[chunk.set].rows;
    const int heads = min(p.heads - item.first_head, kTileRows), width = p.widths.latent;
    if (const int row = thread_index(); chunk.first && row < kTileRows) {
      max[row] = p.sinks && row < heads ? p.sinks[item.first_head + row] * kLog2E : -kInfinity;
      sum[row] = max[row] == -kInfinity ? 0 : 1;
      rescale[row] = 0;
      max_logits[row] = -kInfinity;
    }
    for (int slot = 0; slot < chunk.count; slot += kTileColumns) {
      Tile s = dot_products<T>(p.q, k, p.widths, item.query, item.first_head, p.heads, keys + slot,
                               shared.tiles);
      s.for_each([&](int /*row*/, int column, float& value) {
        value = keys[slot + column] < 0 ? -kInfinity : value * (p.scale * kLog2E);
      });
      s.store(scratch.logits + slot, Chunk::kSlots);
    }
    __syncthreads();
#pragma unroll 2
    for (int row = warp_index(); row < heads; row += kTileThreads / kWarpThreads) {
      update_softmax(scratch.logits + row * Chunk::kSlots, chunk.count,
                     scratch.p + row * Chunk::kSlots, max[row], sum[row], rescale[row],
                     max_logits[row]);
    }
    __syncthreads();

    const Matrix<T> weights{scratch.p, Chunk::kSlots, heads, chunk.count};
    const Matrix<T> v = keys_of<T>(k.latent, item.query.batch, keys, chunk.count, width);
    float* parked = scratch.result;
    for (int channel = 0; channel < width; channel += kTileColumns, parked += Tile::kValues) {
      Tile out;
      if (!chunk.first) {
        out.resume(parked);
        out.for_each([&](int row, int /*column*/, float& value) { value *= rescale[row]; });
      }
      out.add<Sum::kAcross, Sum::kDown>(weights, v.from(0, channel), shared.tiles);
      if (!chunk.last) {
        out.suspend(parked);
        continue;
      }
      out.for_each([&](int row, int /*column*/, float& value) {
        value *= sum[row] == 0 ? 0 : __fdividef(1, sum[row]);
      });
      out.store_heads<T>(p.out, item.query, item.first_head, p.heads, channel, width);
      if (!p.residual) continue;
      out.for_each(
          [](int /*row*/, int /*column*/, float& value) { value = rounding_residual<T>(value); });
      out.store_heads<T>(p.residual, item.query, item.first_head, p.heads, channel, width);
    }
    if (const int row = thread_index(); chunk.last && row < heads) {
      p.lse.at<float>(item.query)[item.first_head + row] = (max[row] + log2f(sum[row])) * kLn2;
      if (p.max_logits)
        p.max_logits.at<float>(item.query)[item.first_head + row] = max_logits[row] * kLn2;
    }
  });
}

// Writes a chunk's p and ds to the block's scratch.
template <class T>
TERCET_DEVICE void write_p_and_ds(const BackwardParams& p, const BackwardScratch& common,
                                  const Item& item, ChunkInfo chunk, const Scratch<T>& scratch,
                                  Storage& shared) {
  float *lse_log2 = shared.statistics[0], *delta = shared.statistics[1];
  if (chunk.first) {
    const int row = thread_index() / 2, head = min(item.first_head + row, p.heads - 1);
    const float found = head_delta<T, 2>(p, item.query, head, p.widths.latent);
    if (lane_index() % 2 == 0) {
      lse_log2[row] = p.lse.at<float>(item.query)[head] * kLog2E;
      delta[row] = found;
      if (head == item.first_head + row) common.delta[item.index * p.heads + head] = found;
    }
  }
  const SplitRows& k = p.sets[chunk.set].rows;
  for (int slot = 0; slot < chunk.count; slot += kTileColumns) {
    const int* keys = shared.chunk.keys + slot;
    Tile s =
        dot_products<T>(p.q, k, p.widths, item.query, item.first_head, p.heads, keys, shared.tiles);
    s.for_each([&](int row, int column, float& value) {
      value = keys[column] < 0 ? 0 : ex2(value * (p.scale * kLog2E) - lse_log2[row]);
    });
    s.store(scratch.p + slot, Chunk::kSlots);
    if (const HeadMeans& means = common.means[chunk.set]; means.result) {
      s.for_each([&](int row, int /*column*/, float& value) {
        if (item.first_head + row >= p.heads) value = 0;
      });
      means.add(item, chunk.first_slot + slot + thread_index(), s.sum_columns(shared.tiles));
    }

    Tile d = dot_products<T>({p.d_out}, k, {p.widths.latent, 0}, item.query, item.first_head,
                             p.heads, keys, shared.tiles);
    d.for_each([&](int row, int column, float& value) {
      const auto probability = static_cast<float>(scratch.p[row * Chunk::kSlots + slot + column]);
      value = p.scale * probability * (value - delta[row]);
    });
    d.store(scratch.ds + slot, Chunk::kSlots);
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks)
    backward(const __grid_constant__ BackwardParams p,
             const __grid_constant__ BackwardScratch common, Scratch<T> all_scratch) {
  __shared__ Storage shared;
  const Scratch<T> scratch = all_scratch.of_block();
  const int* keys = shared.chunk.keys;

  for_each_chunk(p, common.used, shared.chunk, [&](const Item& item, ChunkInfo chunk) {
    write_p_and_ds(p, common, item, chunk, scratch, shared);
    const SplitRows& rows = p.sets[chunk.set].rows;
    const KeySums& sums = common.sums[chunk.set];
    const auto d_out = heads_of<T>(p.d_out, item.query, item.first_head, p.heads, p.widths.latent);
    const Matrix<T> weights{scratch.p, Chunk::kSlots, d_out.rows, chunk.count};
    const Matrix<T> ds{scratch.ds, Chunk::kSlots, d_out.rows, chunk.count};
    float* parked = scratch.result;
#pragma unroll 1
    for (int rope = 0; rope < 2; ++rope) {
      const int width = rope ? p.widths.rope : p.widths.latent, batch = item.query.batch;
      const auto q =
          heads_of<T>(rope ? p.q.rope : p.q.latent, item.query, item.first_head, p.heads, width);
      const auto k = keys_of<T>(rope ? rows.rope : rows.latent, batch, keys, chunk.count, width);
      for (int channel = 0; channel < width; channel += kTileColumns, parked += Tile::kValues) {
        Tile dq;
        if (!chunk.first) dq.resume(parked);
        dq.add<Sum::kAcross, Sum::kDown>(ds, k.from(0, channel), shared.tiles);
        if (chunk.last) {
          dq.store_heads<T>(rope ? p.d_q.rope : p.d_q.latent, item.query, item.first_head, p.heads,
                            channel, width);
        } else {
          dq.suspend(parked);
        }
        for (int slot = 0; slot < chunk.count; slot += kTileRows) {
          Tile dk;
          dk.add<Sum::kDown, Sum::kDown>(ds.from(0, slot), q.from(0, channel), shared.tiles);
          if (!rope) {
            dk.add<Sum::kDown, Sum::kDown>(weights.from(0, slot), d_out.from(0, channel),
                                           shared.tiles);
          }
          dk.scatter(sums, batch, keys + slot, rope * sums.rope_column + channel, width - channel,
                     1);
        }
      }
    }
  });
}

}  // namespace

void forward_cuda(const ForwardParams& p, Launch& launch) {
  auto* used = launch.take<UsedSlots>(p.queries.count());
  const int blocks = resident_blocks(launch, Item::count(p.queries, p.heads));
  with_float_type(p.dtype, [&]<class T>() {
    const auto scratch =
        Scratch<T>::take(launch, blocks, false, ceil_div(p.widths.latent, kTileColumns));
    if (launch.planning()) return;
    count_slots(p, launch, used);
    enqueue(launch, forward<T>, {blocks, kTileThreads}, p, used, scratch);
  });
}

void backward_cuda(const BackwardParams& p, Launch& launch) {
  const BackwardScratch common(p, launch);
  const int blocks = resident_blocks(launch, Item::count(p.queries, p.heads));
  const int tiles = ceil_div(p.widths.latent, kTileColumns) + ceil_div(p.widths.rope, kTileColumns);
  with_float_type(p.dtype, [&]<class T>() {
    const auto scratch = Scratch<T>::take(launch, blocks, true, tiles);
    if (launch.planning()) return;
    common.prepare(p, launch);
    enqueue(launch, backward<T>, {blocks, kTileThreads}, p, common, scratch);
    common.finish(p, launch);
  });
}

}  // namespace tercet::sparse_attention
