// The one building block of the portable kernels: a block's 64 x 128 tile of a matrix product.
//
// Operands stay in global memory, with any size, stride and alignment, and pass through a ring in
// shared memory. 16-bit types use mma.sync, and fp32 uses plain FMA in the same layout. A warp owns
// 32 x 64 of the tile, as two fragments of 16 rows.
#pragma once

#include "cuda/scatter.cuh"

namespace tercet::gpu {

inline constexpr int kTileRows = 64;
inline constexpr int kTileColumns = 128;
inline constexpr int kTileThreads = 128;
inline constexpr int kTileBlocks = 3;  // on one SM

// Rows and columns past the ends read as zeros.
template <class T>
struct Matrix {
  const T* data;
  int64_t stride;
  int rows;
  int columns;
  const int* picks = nullptr;  // row i is row picks[i] of data, or zeros where that is -1

  [[nodiscard]] TERCET_DEVICE Matrix from(int row, int column) const {
    return {data + (picks ? 0 : row * stride) + column, stride, rows - row, columns - column,
            picks ? picks + row : nullptr};
  }
};

// Up to 64 heads of a query, and the keys that `picks` names.
template <class T>
TERCET_DEVICE Matrix<T> heads_of(const Rows& rows, Token query, int first_head, int heads,
                                 int width) {
  return {rows.at<T>(query, first_head), rows.head_stride, min(heads - first_head, kTileRows),
          width};
}

template <class T>
TERCET_DEVICE Matrix<T> keys_of(const Rows& rows, int batch, const int* picks, int count,
                                int width) {
  return {rows.at<T>({batch, 0}), rows.row_stride, count, width, picks};
}

// The direction in which a product sums over an operand.
enum class Sum : uint8_t { kAcross, kDown };

struct TileStorage {
  static constexpr int kStages = 3;
  static constexpr int kDepthBytes = 64;
  static constexpr int kPadBytes = 16;  // keeps ldmatrix free of bank conflicts

  struct alignas(16) Stage {
    std::byte a[kTileRows * (kDepthBytes + kPadBytes)];
    std::byte b[kTileColumns * (kDepthBytes + kPadBytes)];
  } stages[kStages];
};

// One step of an operand in shared memory: kExtent rows or columns of the result, by kDepth.
template <class T, Sum kSum, int kExtent>
struct Staged {
  static constexpr int kPerChunk = 16 / sizeof(T);
  static constexpr int kDepth = TileStorage::kDepthBytes / sizeof(T);
  static constexpr bool kDown = kSum == Sum::kDown;
  static constexpr int kRows = kDown ? kDepth : kExtent;
  static constexpr int kColumns = kDown ? kExtent : kDepth;
  static constexpr int kPitch = kColumns + TileStorage::kPadBytes / sizeof(T);

  T* data;

  [[nodiscard]] TERCET_DEVICE T& at(int extent, int depth) const {
    return kDown ? data[depth * kPitch + extent] : data[extent * kPitch + depth];
  }

  TERCET_DEVICE void load(const Matrix<T>& m, int first_depth) const {
    constexpr int kRowChunks = kColumns / kPerChunk, kPassRows = kTileThreads / kRowChunks;
    const int own_column = thread_index() % kRowChunks * kPerChunk;
    const int column = own_column + (kDown ? 0 : first_depth);
    const int wanted = clamped(m.columns - column, 0, kPerChunk);
    const bool aligned = (reinterpret_cast<uintptr_t>(m.data) | m.stride * sizeof(T)) % 16 == 0;
#pragma unroll
    for (int pass = 0; pass < kRows / kPassRows; ++pass) {
      const int own_row = pass * kPassRows + thread_index() / kRowChunks;
      int row = own_row + (kDown ? first_depth : 0);
      if (row >= m.rows) {
        row = -1;
      } else if (m.picks) {
        row = m.picks[row];
      }
      const int count = row < 0 ? 0 : wanted;
      const T* from = m.data + row * m.stride + column;
      T* to = data + own_row * kPitch + own_column;
      if (aligned) {
        cp_async(shared_address(to), from, count * static_cast<int>(sizeof(T)));
      } else {
#pragma unroll 1
        for (int i = 0; i < kPerChunk; ++i) to[i] = i < count ? from[i] : T{};
      }
    }
  }

  // Its four 8 x 8 matrices are (extent, depth) = (0, 0), (8, 0), (0, 8), (8, 8).
  [[nodiscard]] TERCET_DEVICE Fragment fragment(int extent, int depth) const {
    const int lane = lane_index();
    const T& row = at(extent + (lane & 8) + (kDown ? 0 : lane % 8),
                      depth + lane / 16 * 8 + (kDown ? lane % 8 : 0));
    return ldmatrix<kDown>(shared_address(&row));
  }
};

class Tile {
 public:
  static constexpr int kValues = kTileRows * kTileColumns;

  static TERCET_DEVICE int warp_first_row() { return warp_index() / 2 * 32; }
  static TERCET_DEVICE int warp_first_column() { return warp_index() % 2 * 64; }

  // Adds the product of a and b. Every thread of the block must call it.
  template <Sum kSumA, Sum kSumB, class T>
  TERCET_DEVICE void add(const Matrix<T>& a, const Matrix<T>& b, TileStorage& shared) {
    using A = Staged<T, kSumA, kTileRows>;
    using B = Staged<T, kSumB, kTileColumns>;
    constexpr int kStages = TileStorage::kStages;
    const int steps = ceil_div(A::kDown ? a.rows : a.columns, A::kDepth);
    const auto a_of = [&](int step) {
      return A{reinterpret_cast<T*>(shared.stages[step % kStages].a)};
    };
    const auto b_of = [&](int step) {
      return B{reinterpret_cast<T*>(shared.stages[step % kStages].b)};
    };
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      cp_async_wait<kStages - 2>();
      if (step >= 0) __syncthreads();
      if (const int next = step + kStages - 1; next < steps) {
        a_of(next).load(a, next * A::kDepth);
        b_of(next).load(b, next * A::kDepth);
      }
      cp_async_commit();
      if (step >= 0) multiply(a_of(step), b_of(step));
    }
    __syncthreads();  // the ring is free again
  }

  // Calls visit(row, column, value) for this thread's values, and visit(row, column, left, right)
  // for its pairs of neighbours.
  template <class Visit>
  TERCET_DEVICE void for_each(Visit visit) {
    for_each_pair([&](int row, int column, float& left, float& right) {
      visit(row, column, left);
      visit(row, column + 1, right);
    });
  }

  template <class Visit>
  TERCET_DEVICE void for_each_pair(Visit visit) {
#pragma unroll
    for (int f = 0; f < 2; ++f) {
#pragma unroll
      for (int i = 0; i < 32; i += 2) visit(row(f, i), column(i), values_[f][i], values_[f][i + 1]);
    }
  }

  // Rounds the whole tile into scratch that is aligned and large enough.
  template <class T>
  TERCET_DEVICE void store(T* to, int pitch) {
    struct alignas(2 * sizeof(T)) Pair {
      T left, right;
    };
    for_each_pair([&](int row, int column, float left, float right) {
      *reinterpret_cast<Pair*>(to + row * pitch + column) = {static_cast<T>(left),
                                                             static_cast<T>(right)};
    });
  }

  // Rounds the part that exists into heads of a query.
  template <class T>
  TERCET_DEVICE void store_heads(const Rows& rows, Token query, int first_head, int heads,
                                 int first_channel, int width) {
    T* to = rows.at<T>(query, first_head) + first_channel;
    for_each([&](int row, int column, float value) {
      if (first_head + row >= heads || first_channel + column >= width) return;
      to[row * rows.head_stride + column] = static_cast<T>(value);
    });
  }

  // Parks the tile in kValues floats of scratch, and fetches it again.
  TERCET_DEVICE void suspend(float* scratch) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float* v = &values_[i / 8][i % 8 * 4];
      reinterpret_cast<float4*>(scratch)[i * kTileThreads + thread_index()] = {v[0], v[1], v[2],
                                                                               v[3]};
    }
  }

  TERCET_DEVICE void resume(const float* scratch) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 v = reinterpret_cast<const float4*>(scratch)[i * kTileThreads + thread_index()];
      memcpy(&values_[i / 8][i % 8 * 4], &v, sizeof v);
    }
  }

  // Returns, in thread j, the sum of column j.
  TERCET_DEVICE float sum_columns(TileStorage& shared) const {
    float own[16] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) own[own_column(i)] += values_[0][i] + values_[1][i];
    auto* halves = reinterpret_cast<float*>(&shared);
    reinterpret_cast<float2*>(halves)[thread_index()] = column_sums(own);
    __syncthreads();
    const float sum = halves[thread_index()] + halves[kTileColumns + thread_index()];
    __syncthreads();
    return sum;
  }

  // Adds rows to the sums of the keys that they stand for, from a column of the sums on.
  // `channels` is how many of the tile's columns exist.
  TERCET_DEVICE void scatter(const KeySums& sums, int batch, const int* keys, int column,
                             int channels, float factor) const {
    if (warp_first_column() >= channels) return;
    column += warp_first_column();
#pragma unroll
    for (int f = 0; f < 2; ++f) {
      const int row = sums.row(batch, keys[warp_first_row() + 16 * f + lane_index() % 16]);
      if (sums.scale) {
        KeyUpdate<true>(values_[f]).add_to(sums, row, column, factor * *sums.scale);
      } else {
        KeyUpdate<false>(values_[f]).add_to(sums, row, column, factor);
      }
    }
  }

 private:
  static TERCET_DEVICE int row(int f, int i) {
    return warp_first_row() + 16 * f + fragment_row(lane_index(), i);
  }
  static TERCET_DEVICE int column(int i) {
    return warp_first_column() + fragment_column(lane_index(), i);
  }

  template <class T, Sum kSumA, Sum kSumB>
  TERCET_DEVICE void multiply(Staged<T, kSumA, kTileRows> a, Staged<T, kSumB, kTileColumns> b) {
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll 2
      for (int depth = 0; depth < a.kDepth; ++depth) {
        for_each([&](int row, int column, float& value) {
          value += a.at(row, depth) * b.at(column, depth);
        });
      }
    } else {
#pragma unroll
      for (int depth = 0; depth < a.kDepth; depth += 16) {
        const Fragment left[2] = {a.fragment(warp_first_row(), depth),
                                  a.fragment(warp_first_row() + 16, depth)};
#pragma unroll
        for (int piece = 0; piece < 4; ++piece) {
          const Fragment right = b.fragment(warp_first_column() + 16 * piece, depth);
#pragma unroll
          for (int f = 0; f < 2; ++f) {
            mma<T>(&values_[f][8 * piece], left[f], right.pairs[0], right.pairs[2]);
            mma<T>(&values_[f][8 * piece + 4], left[f], right.pairs[1], right.pairs[3]);
          }
        }
      }
    }
  }

  float values_[2][32] = {};
};

}  // namespace tercet::gpu
