// The scratch of both GPU backends, and the passes between their products.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "sink_attention/params.h"

namespace tercet::sink_attention {

// The same stretch of queries in every batch row. Scratch holds one slab at a time.
struct Slab {
  int first;
  Tokens queries;

  [[nodiscard]] TERCET_DEVICE Token outside(Token inside) const {
    return {inside.batch, first + inside.row};
  }
};

// Cuts the queries into slabs, whose scratch has a vector over the sinks for each query and head.
class Slabs {
 public:
  // `entry_bytes` is the scratch for one query, head and sink.
  Slabs(const Inputs& p, int entry_bytes)
      : queries_(p.queries), heads_(p.heads), pitch_(round_up(p.sinks, 8)) {
    constexpr int64_t kScratchBytes = int64_t{512} << 20, kWholeTiles = 128;
    const int64_t row_bytes = int64_t{queries_.batch} * heads_ * pitch_ * entry_bytes;
    int64_t fitting = kScratchBytes / std::max<int64_t>(row_bytes, 1);
    if (fitting > kWholeTiles) fitting -= fitting % kWholeTiles;
    length_ = static_cast<int>(std::min<int64_t>(std::max<int64_t>(fitting, 1), queries_.length));
  }

  template <class T>
  Rows take_vectors(Launch& launch) const {
    return take<T>(launch, heads_, pitch_);
  }

  // `width` elements for each of `heads` heads of each query.
  template <class T>
  Rows take(Launch& launch, int heads, int width) const {
    const int64_t row_stride = int64_t{heads} * width, batch_stride = length_ * row_stride;
    return {launch.take<T>(queries_.batch * batch_stride), batch_stride, row_stride, width};
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (int first = 0; first < queries_.length; first += length_) {
      visit(Slab{first, {queries_.batch, std::min(length_, queries_.length - first)}});
    }
  }

 private:
  Tokens queries_;
  int heads_, pitch_, length_;
};

struct ForwardScratch {
  Rows dots;     // fp32: q . key
  Rows weights;  // keep exp(z - max), so that a sink with most of the weight has exactly 1
  Rows shares;
};

// What the sinks' gradients are summed from.
struct Terms {
  Rows weights;  // keep exp(z - lse)
  Rows d_dots;
  Rows picks;  // int32: a query's row, or -1 if it sees no sink
};

struct BackwardScratch : Terms {
  Rows dots, value_dots;  // fp32: q . key and d_out . value
};

// A gradient of the sinks in fp32, as [parts, batch, sink heads, sinks, width]. Each part sums its
// own queries, and one block at a time adds to an element.
struct Sums {
  float* data;
  int parts;
  int width;
  int64_t part_size;

  Sums(const Inputs& p, Launch& launch, int part_count, int channels)
      : parts(part_count),
        width(channels),
        part_size(int64_t{p.queries.batch} * p.sink_heads * p.sinks * channels) {
    data = launch.take<float>(parts * part_size);
  }

  void clear(const Launch& launch) const;
  void round_into(const Inputs& p, const Launch& launch, const Rows& gradient, float factor) const;
};

void clear_further_channels(const ForwardParams& p, const Launch& launch);

// From the dot products to the rest of the scratch. The first also updates lse.
void weigh(const ForwardParams& p, const Launch& launch, Slab slab, const ForwardScratch& scratch);
void weigh(const BackwardParams& p, const Launch& launch, Slab slab,
           const BackwardScratch& scratch);

}  // namespace tercet::sink_attention
