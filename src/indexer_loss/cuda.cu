// The indexer's side of the KL loss on any card. The formulas are those of sm90/loss.cu.
//
// In the backward, a block takes one query and 64 heads, 512 slots at a time, and keeps da and the
// unfinished tiles of dq in its own scratch. Only da and the results are rounded to T.
#include "cuda/chunk.cuh"
#include "indexer_loss/passes.cuh"

namespace tercet::indexer_loss {
namespace {

using namespace gpu;

constexpr int kChunkValues = kTileRows * Chunk::kSlots;

template <class T>
__global__ void __launch_bounds__(kTileThreads, 4)
    forward(const __grid_constant__ ForwardParams p) {
  const Token query = p.queries[block_index()];
  const KeyList list = p.selection[query];
  write_index_scores<T>(p, query, list, 0, list.slots, p.d_scores.at<float>(query));
}

struct Storage {
  TileStorage tiles;
  Chunk chunk;
  float d_weights[2][kTileRows];  // over each half of the tiles' columns
};

TERCET_HOST_DEVICE int64_t dq_values(int width) {
  return int64_t{ceil_div(width, kTileColumns)} * Tile::kValues;
}

template <class T>
TERCET_DEVICE void differentiate(const BackwardParams& p, const KeySums& sums, const Item& item,
                                 T* da, float* dq_scratch, Storage& shared) {
  const KeyList list = p.selection[item.query];
  const int used = used_slots(list), batch = item.query.batch;
  const Factors factors = Factors::of<T>(p, item.query, used);
  const Matrix<T> q = heads_of<T>(p.q, item.query, item.first_head, p.heads, p.width);
  const float* weights = p.weights.at<float>(item.query) + item.first_head;
  const int first_row = Tile::warp_first_row() + lane_index() / 4;
  float d_weights[4] = {};  // of the rows first_row + 8 i

  for (int first = 0; first == 0 || first < used; first += Chunk::kSlots) {
    const int count = shared.chunk.load(list, first, used);
    const int* keys = shared.chunk.keys;
    const float* d_scores = p.d_scores.at<float>(item.query) + first;
    for (int slot = 0; slot < count; slot += kTileColumns) {
      Tile a = dot_products<T>({p.q}, {p.k}, {p.width, 0}, item.query, item.first_head, p.heads,
                               keys + slot, shared.tiles);
      a.for_each([&](int row, int column, float& value) {
        const float d_score = slot + column < count ? d_scores[slot + column] : 0;
        const float weight = factors.inner * weights[min(row, q.rows - 1)];
        d_weights[(row - first_row) / 8] += d_score * relu(value);
        value = value > 0 ? d_score * weight : 0;
      });
      a.store(da + slot, Chunk::kSlots);
    }
    __syncthreads();

    const Matrix<T> da_matrix{da, Chunk::kSlots, q.rows, count};
    const Matrix<T> k = keys_of<T>(p.k, batch, keys, count, p.width);
    for (int channel = 0; channel < p.width; channel += kTileColumns) {
      Tile dq;
      if (first > 0) dq.resume(dq_scratch + dq_values(channel));
      dq.add<Sum::kAcross, Sum::kDown>(da_matrix, k.from(0, channel), shared.tiles);
      if (first + Chunk::kSlots < used) {
        dq.suspend(dq_scratch + dq_values(channel));
      } else {
        dq.for_each([&](int /*row*/, int /*column*/, float& value) { value *= factors.outer; });
        dq.store_heads<T>(p.d_q, item.query, item.first_head, p.heads, channel, p.width);
      }
      for (int slot = 0; slot < count; slot += kTileRows) {
        Tile dk;
        dk.add<Sum::kDown, Sum::kDown>(da_matrix.from(0, slot), q.from(0, channel), shared.tiles);
        dk.scatter(sums, batch, keys + slot, channel, p.width - channel, factors.outer);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float sum = sum_lanes<4>(d_weights[i]);
    if (lane_index() % 4 == 0) shared.d_weights[warp_index() % 2][first_row + 8 * i] = sum;
  }
  __syncthreads();
  if (const int row = thread_index(); row < q.rows) {
    p.d_weights.at<float>(item.query)[item.first_head + row] =
        factors.d_loss * (shared.d_weights[0][row] + shared.d_weights[1][row]);
  }
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, kTileBlocks)
    backward(const __grid_constant__ BackwardParams p, const __grid_constant__ KeySums sums, T* da,
             float* dq) {
  __shared__ Storage shared;
  const int64_t block = block_index();
  for (int64_t number = block; number < Item::count(p.queries, p.heads); number += gridDim.x) {
    differentiate(p, sums, Item(p.queries, p.heads, static_cast<int>(number)),
                  da + block * kChunkValues, dq + block * dq_values(p.width), shared);
  }
}

}  // namespace

void forward_cuda(const ForwardParams& p, Launch& launch) {
  if (launch.planning()) return;
  with_float_type(p.dtype, [&]<class T>() {
    enqueue(launch, forward<T>, {p.queries.count(), kTileThreads}, p);
  });
  compare_with_target(p, launch);
}

void backward_cuda(const BackwardParams& p, Launch& launch) {
  const BackwardScratch scratch(p, launch);
  const int64_t blocks = resident_blocks(launch, Item::count(p.queries, p.heads));
  with_float_type(p.dtype, [&]<class T>() {
    T* da = launch.take<T>(blocks * kChunkValues);
    auto* dq = launch.take<float>(blocks * dq_values(p.width));
    if (launch.planning()) return;
    scratch.prepare(p, launch);
    enqueue(launch, backward<T>, {blocks, kTileThreads}, p, scratch.sums, da, dq);
    scratch.finish(p, launch);
  });
}

}  // namespace tercet::indexer_loss
