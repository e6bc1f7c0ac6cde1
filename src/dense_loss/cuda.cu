// The dense warm-up on any card. A block multiplies 64 queries by 128 keys, or 64 keys by 128
// queries, one head at a time. The gradients' formulas are those of sm90/gradients.cu, but each
// block finds its gates again, and passes da through scratch of its own.
#include "cuda/chunk.cuh"
#include "dense_loss/slabs.cuh"

namespace tercet::dense_loss {
namespace {

using namespace gpu;

static_assert(kTileColumns == kSide && 2 * kTileRows == kSide && kTileThreads == kSide);

// One head of the tokens from `first` to `end`, or of those that `picks` names.
template <class T>
TERCET_DEVICE Matrix<T> tokens_of(const Rows& rows, Token first, int end, int head, int width,
                                  const int* picks = nullptr) {
  return {rows.at<T>(first, head), rows.row_stride, picks ? kSide : end - first.row, width, picks};
}

template <class T>
TERCET_DEVICE Tile products(const Heads& heads, Token first_query, int first_key, int head,
                            TileStorage& shared) {
  Tile tile;
#pragma unroll 1
  for (int part = 0; part < (heads.widths.rope ? 2 : 1); ++part) {
    const int width = part ? heads.widths.rope : heads.widths.latent;
    tile.add<Sum::kAcross, Sum::kAcross>(
        tokens_of<T>(part ? heads.q.rope : heads.q.latent, first_query, heads.queries.length, head,
                     width),
        tokens_of<T>(part ? heads.k.rope : heads.k.latent, {first_query.batch, first_key},
                     heads.selection.keys, head / heads.per_key_head, width),
        shared);
  }
  return tile;
}

// A thread has four rows of a tile. These number them.
TERCET_DEVICE int nth_row(int n) { return Tile::warp_first_row() + lane_index() / 4 + 8 * n; }
TERCET_DEVICE int row_number(int row) { return (row - nth_row(0)) / 8; }

template <class T>
__global__ void __launch_bounds__(kTileThreads, 2)
    sum_over_heads(const __grid_constant__ Heads heads, Term term, Slab slab, float* to) {
  __shared__ TileStorage shared;
  Slab::Corner tile = slab.tile(block_index() / 2);
  tile.row += block_index() % 2 * kTileRows;
  const Token first = slab.query(tile.row);
  if (!slab.sees(tile) || first.row >= heads.queries.length) return;

  float sums[Tile::kValues / kTileThreads] = {};
  for (int head = 0; head < heads.count; ++head) {
    float constants[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int row = min(first.row + nth_row(n), heads.queries.length - 1);
      constants[n] = heads.constants.at<float>({first.batch, row})[head];
    }
    int i = 0;
    products<T>(heads, first, tile.key, head, shared).for_each([&](int row, int, float x) {
      const float c = constants[row_number(row)];
      sums[i++] += term == Term::kScore ? c * relu(x) : ex2((heads.scale * x - c) * kLog2E);
    });
  }
  const float share = term == Term::kScore ? 1 : 1 / static_cast<float>(heads.count);
  int i = 0;
  Tile().for_each([&](int row, int column, float /*zero*/) {
    const float sum = share * sums[i++];
    if (slab.holds(tile.row + row)) to[slab.place(tile.row + row, tile.key + column)] = sum;
  });
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks)
    attention_statistics(const __grid_constant__ StatisticsParams p, Tokens groups) {
  __shared__ TileStorage shared;
  __shared__ float2 halves[2][kTileRows];
  const int head = block_index() / groups.count();
  Token first = groups[block_index() % groups.count()];
  first.row *= kTileRows;
  const Span tiles = tiles_of(p.heads, first, kTileRows);
  Span keys[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) keys[n] = keys_of(p.heads, {first.batch, first.row + nth_row(n)});

  Softmax rows[4];
  for (int key = tiles.start; key < tiles.end; key += kSide) {
    Tile s = products<T>(p.heads, first, key, head, shared);
    float tops[4] = {-kInfinity, -kInfinity, -kInfinity, -kInfinity};
    s.for_each([&](int row, int column, float& x) {
      x = keys[row_number(row)].holds(key + column) ? p.heads.scale * x : -kInfinity;
      tops[row_number(row)] = max_nan(tops[row_number(row)], x);
    });
#pragma unroll
    for (int n = 0; n < 4; ++n) rows[n].raise(tops[n]);
    s.for_each([&](int row, int /*column*/, float x) { rows[row_number(row)].add(x); });
  }
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    rows[n].merge_lanes<4>();
    if (lane_index() % 4 == 0) halves[warp_index() % 2][nth_row(n)] = {rows[n].top, rows[n].sum};
  }
  __syncthreads();
  const int row = thread_index() / 2;
  Softmax whole{halves[lane_index() % 2][row].x, halves[lane_index() % 2][row].y};
  whole.merge_lanes<2>();
  if (lane_index() % 2 == 0) whole.store(p, {first.batch, first.row + row}, head);
}

struct Storage {
  TileStorage tiles;
  int picks[kSide];  // -1 for the tokens that take no part, since they may hold NaN

  TERCET_DEVICE void pick(int token, bool wanted) {
    picks[thread_index()] = wanted ? token : -1;
    __syncthreads();
  }
};

// Adds da y to `sum`, from a channel on, where da = gradient(row, column) if x y^T is positive.
template <class T, class Gradient>
TERCET_DEVICE void add_gated(Tile& sum, const Matrix<T>& x, const Matrix<T>& y, int channel, T* da,
                             TileStorage& shared, Gradient gradient) {
  Tile a;
  a.add<Sum::kAcross, Sum::kAcross>(x, y, shared);
  a.for_each([&](int row, int column, float& v) { v = v > 0 ? gradient(row, column) : 0; });
  a.store(da, kSide);
  __syncthreads();
  sum.add<Sum::kAcross, Sum::kDown>({da, kSide, kTileRows, kSide}, y.from(0, channel), shared);
}

// Leaves u in d_q. An item is one head of 64 queries.
template <class T>
__global__ void __launch_bounds__(kTileThreads, 2)
    sum_for_queries(const __grid_constant__ LossParams p, const __grid_constant__ Slab slab,
                    T* da) {
  __shared__ Storage shared;
  const Heads& heads = p.indexer;
  const int width = heads.widths.latent, length = heads.queries.length;
  da += int64_t{block_index()} * Tile::kValues;
  for (int item = block_index(); item < 2 * slab.strips * heads.count; item += gridDim.x) {
    const int first_row = item / heads.count * kTileRows, head = item % heads.count;
    const Token first = slab.query(first_row);
    const Span tiles = tiles_of(heads, first, kTileRows);
    Scaling scalings[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) scalings[n] = Scaling::to_fit(slab.peaks[first_row + nth_row(n)].x);

    for (int channel = 0; channel < width; channel += kTileColumns) {
      Tile u;
      for (int key = tiles.start; key < tiles.end; key += kSide) {
        bool seen = false;
        for (int i = 0; i < kTileRows; ++i) {
          seen |= keys_of(heads, {first.batch, first.row + i}).holds(key + thread_index());
        }
        shared.pick(key + thread_index(), seen);
        add_gated(u, tokens_of<T>(heads.q.latent, first, length, head, width),
                  tokens_of<T>(heads.k.latent, {first.batch, 0}, 0, 0, width, shared.picks),
                  channel, da, shared.tiles, [&](int row, int column) {
                    if (!slab.holds(first_row + row)) return 0.0F;
                    return scalings[row_number(row)].inner *
                           slab.scores[slab.place(first_row + row, key + column)];
                  });
      }
      u.for_each([&](int row, int column, float value) {
        if (first.row + row >= length || channel + column >= width) return;
        p.d_q.at<float>({first.batch, first.row + row}, head)[channel + column] =
            scalings[row_number(row)].outer * value;
      });
    }
  }
}

// One warp turns one head's u into d_q and d_weights.
template <class T>
__global__ void __launch_bounds__(kPassThreads) finish_queries(LossParams p, Slab slab) {
  const Heads& heads = p.indexer;
  const Token query = slab.query(static_cast<int>(warp_in_grid() / heads.count));
  if (query.row >= heads.queries.length) return;
  const auto head = static_cast<int>(warp_in_grid() % heads.count);
  const bool live = !keys_of(heads, query).empty();
  const float weight = heads.constants.at<float>(query)[head];
  float* u = p.d_q.at<float>(query, head);
  float sum = 0;
  for (int i = lane_index(); i < heads.widths.latent; i += kWarpThreads) {
    sum += static_cast<float>(heads.q.latent.at<T>(query, head)[i]) * u[i];
    u[i] = live ? weight * u[i] : 0;
  }
  sum = sum_lanes(sum);
  if (lane_index() == 0) p.d_weights.at<float>(query)[head] = live ? sum : 0;
}

// Adds to d_k. An item is 64 keys of one batch row.
template <class T>
__global__ void __launch_bounds__(kTileThreads, 2)
    sum_for_keys(const __grid_constant__ LossParams p, const __grid_constant__ Slab slab,
                 Tokens items, T* da) {
  __shared__ Storage shared;
  const Heads& heads = p.indexer;
  const int width = heads.widths.latent, keys = heads.selection.keys;
  da += int64_t{block_index()} * Tile::kValues;
  for (int item = block_index(); item < items.count(); item += gridDim.x) {
    const Token first{slab.query(0).batch + items[item].batch, items[item].row * kTileRows};
    const Span strips = slab.strips_of(first.batch);
    for (int first_row = strips.start * kSide; first_row < strips.end * kSide; first_row += kSide) {
      if (!slab.sees({first_row, first.row})) continue;
      const Scaling scaling = slab.key_scaling(first_row);
      const Token own = slab.query(first_row + thread_index());
      shared.pick(own.row, !keys_of(heads, own).empty());
      for (int channel = 0; channel < width; channel += kTileColumns) {
        Tile sum;
        for (int head = 0; head < heads.count; ++head) {
          add_gated(sum, tokens_of<T>(heads.k.latent, first, keys, 0, width),
                    tokens_of<T>(heads.q.latent, {first.batch, 0}, 0, head, width, shared.picks),
                    channel, da, shared.tiles, [&](int key, int query) {
                      const int row = first_row + query;
                      if (!slab.holds(row)) return 0.0F;
                      return slab.scores[slab.place(row, first.row + key)] *
                             slab.weights[int64_t{row} * slab.padded_heads + head] * scaling.inner;
                    });
        }
        sum.for_each([&](int row, int column, float value) {
          if (first.row + row >= keys || channel + column >= width) return;
          p.d_k.at<float>({first.batch, first.row + row})[channel + column] +=
              scaling.outer * value;
        });
      }
    }
  }
}

void sum_heads(const Heads& indexer, const Heads* teacher, const Slab& slab, const Launch& launch) {
  const Grid grid{2 * slab.tiles(), kTileThreads};
  with_float_type(indexer.dtype, [&]<class T>() {
    if (teacher) {
      enqueue(launch, sum_over_heads<T>, grid, *teacher, Term::kProbability, slab, slab.target);
    }
    enqueue(launch, sum_over_heads<T>, grid, indexer, Term::kScore, slab, slab.scores);
  });
}

}  // namespace

void attention_statistics_cuda(const StatisticsParams& p, Launch& launch) {
  if (launch.planning()) return;
  const Tokens groups{p.heads.queries.batch, ceil_div(p.heads.queries.length, kTileRows)};
  with_float_type(p.heads.dtype, [&]<class T>() {
    enqueue(launch, attention_statistics<T>, {groups.count() * p.heads.count, kTileThreads}, p,
            groups);
  });
}

void index_statistics_cuda(const StatisticsParams& p, Launch& launch) {
  run_index_statistics(p, launch, sum_heads);
}

void loss_cuda(const LossParams& p, Launch& launch) {
  const int heads = p.indexer.count, blocks = 2 * launch.multiprocessors();
  const auto resident = [&](int items) { return Grid{std::min(items, blocks), kTileThreads}; };
  with_float_type(p.indexer.dtype, [&]<class T>() {
    T* da = launch.take<T>(int64_t{blocks} * Tile::kValues);
    run_loss(
        p, launch, sum_heads, Gates::kFoundAgain, [&](const LossParams& part, const Slab& slab) {
          const Tokens keys{slab.batches(), ceil_div(p.indexer.selection.keys, kTileRows)};
          enqueue(launch, sum_for_queries<T>, resident(2 * slab.strips * heads), part, slab, da);
          enqueue(launch, finish_queries<T>, warp_each(int64_t{slab.rows()} * heads), part, slab);
          enqueue(launch, sum_for_keys<T>, resident(keys.count()), part, slab, keys, da);
        });
  });
}

}  // namespace tercet::dense_loss
