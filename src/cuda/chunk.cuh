// What the portable kernels do with a query's keys: name a chunk of them, and multiply it.
#pragma once

#include <algorithm>

#include "core/indexer.h"
#include "cuda/launch.cuh"
#include "cuda/tile.cuh"

namespace tercet::gpu {

// Consecutive slots of a list, in shared memory.
struct Chunk {
  static constexpr int kSlots = 512;

  int keys[kSlots];  // -1 in dead slots and past the end

  // Returns how many of the chunk's slots come before `used`. The whole block must call it.
  TERCET_DEVICE int load(const KeyList& list, int first_slot, int used) {
    __syncthreads();
    for (int i = thread_index(); i < kSlots; i += kTileThreads) keys[i] = list[first_slot + i];
    __syncthreads();
    return clamped(used - first_slot, 0, kSlots);
  }
};

// A kernel that keeps scratch for each block runs as few blocks as fill the card.
inline int resident_blocks(const Launch& launch, int items) {
  return std::min(items, kTileBlocks * launch.multiprocessors());
}

// q . k for 64 heads of a query and 128 keys.
template <class T>
TERCET_DEVICE Tile dot_products(const SplitRows& q, const SplitRows& k, Widths widths, Token query,
                                int first_head, int heads, const int* keys, TileStorage& shared) {
  Tile tile;
#pragma unroll 1
  for (int part = 0; part < (widths.rope ? 2 : 1); ++part) {
    const int width = part ? widths.rope : widths.latent;
    tile.add<Sum::kAcross, Sum::kAcross>(
        heads_of<T>(part ? q.rope : q.latent, query, first_head, heads, width),
        keys_of<T>(part ? k.rope : k.latent, query.batch, keys, kTileColumns, width), shared);
  }
  return tile;
}

// Returns, in thread j, the sum over all heads of term(statistic[head], q[head] . k[keys[j]]).
template <class T, class Term>
TERCET_DEVICE float sum_over_heads(const SplitRows& q, const SplitRows& k, Widths widths,
                                   Token query, int heads, const float* statistics, const int* keys,
                                   TileStorage& shared, Term term) {
  float sum = 0;
  for (int first = 0; first < heads; first += kTileRows) {
    Tile tile = dot_products<T>(q, k, widths, query, first, heads, keys, shared);
    tile.for_each([&](int row, int /*column*/, float& value) {
      const float result = term(statistics[min(first + row, heads - 1)], value);
      value = first + row < heads ? result : 0;
    });
    sum += tile.sum_columns(shared);
  }
  return sum;
}

// Writes value(keys of a tile) to to[slot] for the slots from `first` to `end`, or 0 in dead ones.
template <class Value>
TERCET_DEVICE void write_slots(const KeyList& list, int first, int end, float* to, Value value) {
  __shared__ int keys[kTileColumns];
  for (; first < end; first += kTileColumns) {
    const int slot = first + thread_index(), key = list[slot];
    keys[thread_index()] = key;
    const float result = __syncthreads_or(key >= 0) ? value(keys) : 0;
    if (slot < end) to[slot] = key >= 0 ? result : 0;
  }
}

// Writes the indexer's scores for those slots.
template <class T>
TERCET_DEVICE void write_index_scores(const IndexerParams& p, Token query, const KeyList& list,
                                      int first, int end, float* to) {
  __shared__ TileStorage shared;
  write_slots(list, first, end, to, [&](const int* keys) {
    return sum_over_heads<T>({p.q}, {p.k}, {p.width, 0}, query, p.heads, p.weights.at<float>(query),
                             keys, shared, [](float weight, float a) { return weight * relu(a); });
  });
}

}  // namespace tercet::gpu
