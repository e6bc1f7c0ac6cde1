// What the GPU backends share. The query-by-key plane is cut into tiles of 128 x 128, and goes
// through scratch a slab of queries at a time:
//
//   sum_heads      the target p and the scores I, for each tile that a query sees
//   compare        each query's loss; dI replaces I
//   differentiate  d_q and d_weights of the slab, and its part of d_k
//
// Where not even one strip fits, the call is cut into shorter ones, each of a single, low strip.
// Each sum has a fixed order, so the results always repeat.
#pragma once

#include <functional>

#include "cuda/launch.cuh"
#include "dense_loss/params.h"

namespace tercet::dense_loss {

inline constexpr int kSide = 128;
inline constexpr int kTwoTiles = 2 * kSide;  // keys that a Hopper block takes at once

// Copies of the weights are padded to whole groups, each a tensor core's 16 rows.
inline constexpr int kGroupHeads = 16;

struct Span {
  int start = 0;
  int end = 0;

  [[nodiscard]] TERCET_DEVICE bool empty() const { return start >= end; }
  [[nodiscard]] TERCET_DEVICE bool holds(int key) const { return start <= key && key < end; }

  // The smallest span of whole tiles that holds those of all the warp's lanes.
  [[nodiscard]] TERCET_DEVICE Span tiles_of_warp() const {
    const int first = __reduce_min_sync(gpu::kAllLanes, empty() ? int{kMaxExtent} : start);
    const int last = __reduce_max_sync(gpu::kAllLanes, empty() ? 0 : end);
    return first < last ? Span{first / kSide * kSide, round_up(last, kSide)} : Span{};
  }

  [[nodiscard]] TERCET_DEVICE Span joined(Span other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {min(start, other.start), max(end, other.end)};
  }
};

// A query's keys. One past the end of its batch row has none.
TERCET_DEVICE Span keys_of(const Heads& heads, Token query) {
  if (query.row >= heads.queries.length) return {};
  const KeyList keys = heads.selection[query];
  return {keys.start, keys.end};
}

// The tiles that `count` consecutive queries see. A whole warp must call it.
TERCET_DEVICE Span tiles_of(const Heads& heads, Token first, int count) {
  Span span;
  for (int i = gpu::lane_index(); i < count; i += gpu::kWarpThreads) {
    span = span.joined(keys_of(heads, {first.batch, first.row + i}));
  }
  return span.tiles_of_warp();
}

// The largest of some logits, and the sum of their exponentials relative to it.
struct Softmax {
  float top = -gpu::kInfinity;
  float sum = 0;

  // Must precede the adding of any logit up to this one.
  TERCET_DEVICE void raise(float logit) {
    const float previous = top;
    top = gpu::max_nan(top, logit);
    sum *= weight(previous);
  }

  TERCET_DEVICE void add(float logit) { sum += weight(logit); }

  [[nodiscard]] TERCET_DEVICE float weight(float logit) const {
    return gpu::ex2((logit - (top == -gpu::kInfinity ? 0 : top)) * gpu::kLog2E);
  }

  template <int kLanes>
  TERCET_DEVICE void merge_lanes() {
    raise(gpu::max_lanes<kLanes>(top));
    sum = gpu::sum_lanes<kLanes>(sum);
  }

  TERCET_DEVICE void store(const StatisticsParams& p, Token query, int head) const {
    if (query.row >= p.heads.queries.length) return;
    p.max.at<float>(query)[head] = sum == 0 ? 0 : top;
    p.sum.at<float>(query)[head] = sum;
  }
};

// Gradients are far too small for fp16. So they are rounded after multiplying by `inner`, a power
// of two that brings the largest near 2^14, and their sums are multiplied by `outer`.
struct Scaling {
  float inner;
  float outer;

  static TERCET_DEVICE Scaling to_fit(float largest) {
    const unsigned exponent = clamped(__float_as_uint(largest) >> 23 & 0xff, 48U, 254U) - 13;
    return {__uint_as_float((254 - exponent) << 23), __uint_as_float(exponent << 23)};
  }
};

// Consecutive strips of 128 queries. A strip never spans two batch rows, so it may end past theirs.
struct Slab {
  int strips_per_batch;
  int first_strip;
  int strips;
  int height;        // the rows of a strip that have a place here; the others have no query
  int pitch;         // the keys, in whole pairs of tiles
  int padded_heads;  // the indexer's

  Span* spans;     // [strips]: the pairs of tiles that a strip sees. Nothing else is defined
  float* scores;   // [rows, pitch]: I, then dI, which is 0 for hidden keys
  float* target;   // [rows, pitch]
  float* weights;  // [rows, padded_heads], with 0 for padding
  float2* peaks;   // [rows]: the largest |dI|, and the largest |dI w|
  uint4* gates;    // [tiles, padded_heads, height]: a bit for each positive product, or null

  [[nodiscard]] TERCET_HOST_DEVICE int rows() const { return strips * kSide; }
  [[nodiscard]] TERCET_HOST_DEVICE int tiles() const { return strips * (pitch / kSide); }

  [[nodiscard]] TERCET_HOST_DEVICE Token query(int row) const {
    const int strip = first_strip + row / kSide;
    return {strip / strips_per_batch, strip % strips_per_batch * kSide + row % kSide};
  }

  [[nodiscard]] TERCET_DEVICE int64_t place(int row, int key) const {
    return int64_t{row} * pitch + key;
  }

  [[nodiscard]] TERCET_DEVICE bool holds(int row) const { return row % kSide < height; }

  // The gates of one head of a query, for the tile that starts at `key`.
  [[nodiscard]] TERCET_DEVICE uint4* gates_of(int row, int head, int key) const {
    const int64_t tile = int64_t{row / kSide} * (pitch / kSide) + key / kSide;
    return gates + (tile * padded_heads + head) * height + row % kSide;
  }

  // The batch rows that the slab touches, and the strips that it has of one of them.
  [[nodiscard]] TERCET_HOST_DEVICE int batches() const {
    return query(rows() - 1).batch - query(0).batch + 1;
  }
  [[nodiscard]] TERCET_DEVICE Span strips_of(int batch) const {
    const int first = batch * strips_per_batch - first_strip;
    return {max(first, 0), min(first + strips_per_batch, strips)};
  }

  struct Corner {
    int row;
    int key;
  };

  // Tiles are numbered down bands of strips, so that those in flight share operands in L2.
  [[nodiscard]] TERCET_DEVICE Corner tile(int number, int keys = kSide) const {
    constexpr int kBand = 16;
    const int band_tiles = kBand * (pitch / keys), first = number / band_tiles * kBand;
    const int down = min(strips - first, kBand), within = number % band_tiles;
    return {(first + within % down) * kSide, within / down * keys};
  }

  [[nodiscard]] TERCET_DEVICE bool sees(Corner tile) const {
    return spans[tile.row / kSide].holds(tile.key);
  }

  // For the products that a strip adds to d_k. A whole warp must call it.
  [[nodiscard]] TERCET_DEVICE Scaling key_scaling(int first_row) const {
    float largest = 0;
    for (int i = gpu::lane_index(); i < kSide; i += gpu::kWarpThreads) {
      largest = fmaxf(largest, peaks[first_row + i].y);
    }
    return Scaling::to_fit(gpu::max_lanes(largest));
  }
};

// A backend's kernels. SumHeads writes the scores, with their gates if the slab has a place for
// them, and the target if there is a teacher.
using SumHeads = void (*)(const Heads& indexer, const Heads* teacher, const Slab&, const Launch&);
using Differentiate = std::function<void(const LossParams&, const Slab&)>;

enum class Gates : uint8_t { kFoundAgain, kKept };

void run_index_statistics(const StatisticsParams& p, Launch& launch, SumHeads sum_heads);
void run_loss(const LossParams& p, Launch& launch, SumHeads sum_heads, Gates gates,
              const Differentiate& differentiate);

// Adds to d_k what each tile of slab.target holds: the sums of its 128 keys, 128 channels wide.
void add_key_tiles(const LossParams& p, const Slab& slab, const Launch& launch);

}  // namespace tercet::dense_loss
