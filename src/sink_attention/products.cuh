// Parameter sinks on a GPU. All queries of a batch row share the sinks, so for one head they are
// the rows of a plain matrix, and the work is three dense products with a pass between them:
//
//   forward    project  dots = q k^T             backward   project  dots, value_dots = d_out v^T
//              weigh                                        weigh
//              mix      out <- out, weights v               mix      d_q += d_dots k
//                                                           collect  d_k = d_dots^T q,
//                                                                    d_v = weights^T d_out
//
// Memory bounds every one of them, so the backends differ only in their Tiling: a block's Tile of
// kRows x 128, its Storage and its kThreads, and the kBlocks that share an SM. Only the weights,
// d_dots and the results are rounded to T.
#pragma once

#include "cuda/elementwise.cuh"
#include "cuda/tile.cuh"
#include "sink_attention/passes.cuh"

namespace tercet::sink_attention {

using gpu::kTileColumns;
using gpu::Matrix;
using gpu::Sum;

// A tensor with channels for each query and head, in one part or two.
struct Channels {
  SplitRows rows;
  Widths widths;

  // A tile's columns never span both parts.
  struct Piece {
    Rows rows;
    int first;         // in its part
    int count;         // to the end of its part
    int joined_first;  // in both parts together
  };

  [[nodiscard]] TERCET_HOST_DEVICE int pieces() const {
    return ceil_div(widths.latent, kTileColumns) + ceil_div(widths.rope, kTileColumns);
  }

  [[nodiscard]] TERCET_DEVICE Piece piece(int index) const {
    const int first = index * kTileColumns;
    if (first < widths.latent) return {rows.latent, first, widths.latent - first, first};
    const int in_rope = first - round_up(widths.latent, kTileColumns);
    return {rows.rope, in_rope, widths.rope - in_rope, widths.latent + in_rope};
  }
};

// Splits off the fastest digit of a block's number.
TERCET_DEVICE int next_digit(int& number, int base) {
  const int digit = number % base;
  number /= base;
  return digit;
}

// A block's queries of one head, and its tile of columns. Neighbouring blocks take neighbouring
// memory.
template <class Tiling>
struct Place {
  int column_tile;
  int head;
  Token first;  // in the slab
  int rows;

  static gpu::Grid grid(const Inputs& p, Slab slab, int column_tiles) {
    const int64_t row_tiles = slab.queries.batch * ceil_div(slab.queries.length, Tiling::kRows);
    return {row_tiles * p.heads * column_tiles, Tiling::kThreads, Tiling::kDynamicBytes};
  }

  TERCET_DEVICE Place(const Inputs& p, Slab slab, int column_tiles) {
    int number = gpu::block_index();
    column_tile = next_digit(number, column_tiles);
    head = next_digit(number, p.heads);
    first.row = next_digit(number, ceil_div(slab.queries.length, Tiling::kRows)) * Tiling::kRows;
    first.batch = number;
    rows = min(slab.queries.length - first.row, Tiling::kRows);
  }

  template <class T>
  [[nodiscard]] TERCET_DEVICE Matrix<T> sinks(const Inputs& p, const Rows& table, int width) const {
    return {table.at<T>({first.batch, 0}, head / p.group()), table.row_stride, p.sinks, width};
  }
};

// dots = x table^T
template <class Tiling, class T>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocks)
    project(Inputs p, Slab slab, Channels x, Rows table, Rows dots) {
  const Place<Tiling> own(p, slab, ceil_div(p.sinks, kTileColumns));
  const int first_sink = own.column_tile * kTileColumns;
  typename Tiling::Tile tile;
#pragma unroll 1
  for (int part = 0; part < (x.widths.rope ? 2 : 1); ++part) {
    const Rows rows = part ? x.rows.rope : x.rows.latent;
    const int width = part ? x.widths.rope : x.widths.latent, first = part * x.widths.latent;
    tile.template add<Sum::kAcross, Sum::kAcross>(
        Matrix<T>{rows.at<T>(slab.outside(own.first), own.head), rows.row_stride, own.rows, width},
        own.template sinks<T>(p, table, first + width).from(first_sink, first), Tiling::storage());
  }
  float* to = dots.at<float>(own.first, own.head) + first_sink;
  tile.for_each_pair([&](int row, int column, float left, float right) {
    if (row >= own.rows || first_sink + column >= dots.head_stride) return;
    __stcg(reinterpret_cast<float2*>(to + row * dots.row_stride + column), float2{left, right});
  });
}

// What a product is blended into: a tile of the result, and of its residual and shares if present.
template <class T>
struct Blend {
  static constexpr int kPitch = kTileColumns + 8;  // of the product in shared memory

  T* result;
  T* residual;
  const Shares* shares;
  int64_t result_stride, residual_stride, shares_stride;
  int rows, columns;

  // Starts the old values on their way while the product is computed.
  template <class Tiling>
  TERCET_DEVICE void prefetch() const {
    constexpr int kLine = 128 / sizeof(T), kRowLines = kTileColumns / kLine;
#pragma unroll 1
    for (int i = gpu::thread_index(); i < rows * kRowLines; i += Tiling::kThreads) {
      const int row = i / kRowLines, column = i % kRowLines * kLine;
      if (column >= columns) continue;
      gpu::prefetch_line(result + row * result_stride + column);
      if (residual) gpu::prefetch_line(residual + row * residual_stride + column);
    }
  }

  // A thread takes kCount columns, and loads several rows before it stores any.
  template <class Tiling, int kCount>
  TERCET_DEVICE void apply(const float* product) const {
    constexpr int kRowThreads = kTileColumns / kCount, kStep = Tiling::kThreads / kRowThreads;
    constexpr int kInFlight = 4;
    const int column = gpu::thread_index() % kRowThreads * kCount;
    if (column >= columns) return;
#pragma unroll 1
    for (int first = gpu::thread_index() / kRowThreads; first < rows; first += kInFlight * kStep) {
      gpu::Packed<T, kCount> old[kInFlight], lost[kInFlight]{};
      Shares share[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = first + i * kStep < rows ? first + i * kStep : first;
        old[i] = gpu::load_packed<kCount>(result + row * result_stride + column);
        if (residual) lost[i] = gpu::load_packed<kCount>(residual + row * residual_stride + column);
        share[i] = shares ? shares[row * shares_stride] : Shares{1, 1};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = first + i * kStep;
        if (row < rows) store<kCount>(row, column, product, old[i], lost[i], share[i]);
      }
    }
  }

  template <int kCount>
  TERCET_DEVICE void store(int row, int column, const float* product, gpu::Packed<T, kCount> old,
                           gpu::Packed<T, kCount> lost, Shares share) const {
    struct alignas(kCount > 1 ? 16 : 4) Added {
      float values[kCount];
    };
    const Added added = *reinterpret_cast<const Added*>(product + row * kPitch + column);
    gpu::Floats<kCount> x = gpu::widen<T, kCount>(old);
    const gpu::Floats<kCount> rest = gpu::widen<T, kCount>(lost);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      x[i] = share.old * (x[i] + rest[i]) + share.sinks * added.values[i];
    gpu::store_floats(result + row * result_stride + column, x);
    if (!residual) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = gpu::rounding_residual<T>(x[i]);
    gpu::store_floats(residual + row * residual_stride + column, x);
  }
};

// x = shares.old x + shares.sinks weights table, or without shares x += weights table
template <class Tiling, class T>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocks)
    mix(Inputs p, Slab slab, Rows weights, Rows table, Channels x, Rows residual, Rows shares) {
  const Place<Tiling> own(p, slab, x.pieces());
  const Channels::Piece piece = x.piece(own.column_tile);
  const Token query = slab.outside(own.first);
  const Blend<T> blend{piece.rows.at<T>(query, own.head) + piece.first,
                       residual ? residual.at<T>(query, own.head) + piece.first : nullptr,
                       shares.at<Shares>(own.first, own.head),
                       piece.rows.row_stride,
                       residual.row_stride,
                       shares.row_stride,
                       own.rows,
                       piece.count};
  blend.template prefetch<Tiling>();

  auto& shared = Tiling::storage();
  typename Tiling::Tile tile;
  tile.template add<Sum::kAcross, Sum::kDown>(
      Matrix<T>{weights.at<T>(own.first, own.head), weights.row_stride, own.rows, p.sinks},
      own.template sinks<T>(p, table, piece.joined_first + piece.count).from(0, piece.joined_first),
      shared);

  // A trip through shared memory gives each thread neighbouring channels.
  static_assert(Tiling::kRows * Blend<T>::kPitch * sizeof(float) <= sizeof shared);
  auto* product = reinterpret_cast<float*>(&shared);
  tile.store(product, Blend<T>::kPitch);
  __syncthreads();
  if constexpr (!Tiling::kAligned) {
    if (!piece.rows.aligned(p.dtype) || !residual.aligned(p.dtype) || piece.count % gpu::kWide<T>) {
      return blend.template apply<Tiling, 1>(product);
    }
  }
  blend.template apply<Tiling, gpu::kWide<T>>(product);
}

template <class Tiling>
TERCET_HOST_DEVICE int64_t gradient_tiles(const Inputs& p, const Channels& x) {
  return int64_t{p.queries.batch} * p.sink_heads * ceil_div(p.sinks, Tiling::kRows) * x.pieces();
}

// sums += weights^T x. The parts share out a group's queries, head after head, in whole steps.
template <class Tiling, class T>
__global__ void __launch_bounds__(Tiling::kThreads, Tiling::kBlocks)
    collect(Inputs p, Slab slab, Rows weights, Channels x, Rows picks, Sums sums) {
  constexpr int kStepRows = 64;
  int number = gpu::block_index();
  const Channels::Piece piece = x.piece(next_digit(number, x.pieces()));
  const int first_sink = next_digit(number, ceil_div(p.sinks, Tiling::kRows)) * Tiling::kRows;
  const int part = next_digit(number, sums.parts), group = number;
  const int batch = group / p.sink_heads, first_head = group % p.sink_heads * p.group();

  const int head_steps = ceil_div(slab.queries.length, kStepRows);
  const int64_t steps = int64_t{head_steps} * p.group();
  const auto end = static_cast<int>(steps * (part + 1) / sums.parts);
  typename Tiling::Tile tile;
#pragma unroll 1
  for (auto step = static_cast<int>(steps * part / sums.parts); step < end;) {
    const int head = first_head + step / head_steps;
    const int count = min(head_steps - step % head_steps, end - step);
    const Token first{batch, step % head_steps * kStepRows};
    const int rows = min(count * kStepRows, slab.queries.length - first.row);
    // Picks read padding as zeros, as even a weight of 0 would pass on a NaN.
    tile.template add<Sum::kDown, Sum::kDown>(
        Matrix<T>{weights.at<T>(first, head) + first_sink, weights.row_stride, rows,
                  p.sinks - first_sink},
        Matrix<T>{piece.rows.at<T>({batch, 0}, head) + piece.first, piece.rows.row_stride, rows,
                  piece.count, picks.at<int>(first)},
        Tiling::storage());
    step += count;
  }

  float* to = sums.data + part * sums.part_size +
              (int64_t{group} * p.sinks + first_sink) * sums.width + piece.joined_first;
  tile.for_each_pair([&](int row, int column, float left, float right) {
    if (first_sink + row >= p.sinks) return;
    if (column < piece.count) gpu::red_add(to + row * sums.width + column, left);
    if (column + 1 < piece.count) gpu::red_add(to + row * sums.width + column + 1, right);
  });
}

template <class Tiling, class T>
void forward(const ForwardParams& p, Launch& launch) {
  if (!launch.planning()) clear_further_channels(p, launch);
  if (p.sinks == 0) return;
  const Slabs slabs(p, sizeof(float) + sizeof(T));
  const ForwardScratch scratch{slabs.take_vectors<float>(launch), slabs.take_vectors<T>(launch),
                               slabs.take<Shares>(launch, p.heads, 1)};
  if (launch.planning()) return;
  const Channels q{p.q, p.widths}, out{{p.out}, {p.value_dim}};
  slabs.for_each([&](Slab slab) {
    const auto grid = [&](int column_tiles) { return Place<Tiling>::grid(p, slab, column_tiles); };
    gpu::enqueue(launch, project<Tiling, T>, grid(ceil_div(p.sinks, kTileColumns)), p, slab, q,
                 p.keys, scratch.dots);
    weigh(p, launch, slab, scratch);
    gpu::enqueue(launch, mix<Tiling, T>, grid(out.pieces()), p, slab, scratch.weights, p.values,
                 out, p.residual, scratch.shares);
  });
}

// The sinks' gradients, from the terms that find_terms(slab, terms) gives for each slab.
template <class Tiling, class T, class FindTerms>
void sum_gradients(const BackwardParams& p, Launch& launch, const Slabs& slabs,
                   FindTerms find_terms) {
  const Terms terms{slabs.take_vectors<T>(launch), slabs.take_vectors<T>(launch),
                    slabs.take<int>(launch, 1, 1)};
  const Channels q{p.q, p.widths}, d_out{{p.d_out}, {p.value_dim}};
  // As many parts as fill the card once, if each gets some rows.
  const auto take_sums = [&](const Channels& x) {
    constexpr int64_t kPartRows = 256;
    const int64_t filling =
        Tiling::kBlocks * launch.multiprocessors() / gradient_tiles<Tiling>(p, x);
    const int64_t parts = std::min(filling, p.queries.length * p.group() / kPartRows);
    return Sums(p, launch, static_cast<int>(std::max<int64_t>(parts, 1)), x.widths.total());
  };
  const Sums d_keys = take_sums(q), d_values = take_sums(d_out);
  if (launch.planning()) return;

  d_keys.clear(launch);
  d_values.clear(launch);
  slabs.for_each([&](Slab slab) {
    const auto add_to = [&](const Sums& sums, const Rows& weights, const Channels& x) {
      const gpu::Grid grid{gradient_tiles<Tiling>(p, x) * sums.parts, Tiling::kThreads,
                           Tiling::kDynamicBytes};
      gpu::enqueue(launch, collect<Tiling, T>, grid, p, slab, weights, x, terms.picks, sums);
    };
    find_terms(slab, terms);
    add_to(d_keys, terms.d_dots, q);
    add_to(d_values, terms.weights, d_out);
  });
  d_keys.round_into(p, launch, p.d_keys, 1);
  d_values.round_into(p, launch, p.d_values, p.dropout.factor);
}

template <class Tiling, class T>
void backward(const BackwardParams& p, Launch& launch) {
  if (p.sinks == 0 || p.queries.batch == 0) return;
  const Slabs slabs(p, 2 * (sizeof(float) + sizeof(T)));
  const Rows dots = slabs.take_vectors<float>(launch);
  const Rows value_dots = slabs.take_vectors<float>(launch);
  const Channels q{p.q, p.widths}, d_q{p.d_q, p.widths}, d_out{{p.d_out}, {p.value_dim}};
  sum_gradients<Tiling, T>(p, launch, slabs, [&](Slab slab, const Terms& terms) {
    const auto by_sinks = Place<Tiling>::grid(p, slab, ceil_div(p.sinks, kTileColumns));
    gpu::enqueue(launch, project<Tiling, T>, by_sinks, p, slab, q, p.keys, dots);
    gpu::enqueue(launch, project<Tiling, T>, by_sinks, p, slab, d_out, p.values, value_dots);
    weigh(p, launch, slab, {terms, dots, value_dots});
    gpu::enqueue(launch, mix<Tiling, T>, Place<Tiling>::grid(p, slab, d_q.pieces()), p, slab,
                 terms.d_dots, p.keys, d_q, Rows{}, Rows{});
  });
}

}  // namespace tercet::sink_attention
