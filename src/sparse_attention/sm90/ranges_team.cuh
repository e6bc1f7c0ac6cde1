// What the blocks that work on one chunk of queries have in common.
#pragma once

#include "cuda/between_blocks.cuh"
#include "sparse_attention/sm90/ranges.cuh"

namespace tercet::sparse_attention::sm90 {

inline constexpr int kRangesThreads = 4 * kWarpgroupThreads;
inline constexpr int kRangesLaunchRegisters = 128;

// Up to 64 consecutive queries of one batch row.
struct Chunk {
  Token first;
  int index;    // of the first query
  int in_slab;  // likewise
  int queries;
  int* recorded;  // for each query, the items whose records are complete
};

// A warpgroup starts copying kPanels * 64 elements from each of kRows evenly spaced rows. Those
// outside [low, high) become zeros, and are not read.
template <int kRows, int kPanels, int kPanelStride = 1, class T>
TERCET_DEVICE void copy_rows(Panel* to, const T* from, int64_t stride, int low, int high) {
  constexpr int kPassRows = kWarpgroupThreads / 8;
  const int thread = thread_index() % kWarpgroupThreads, own = thread / 8;
  const uint32_t place = shared_address(to) + panel_offset_bytes(own, thread % 8);
  from += own * stride + thread % 8 * 8;
#pragma unroll
  for (int row = 0; row < kRows; row += kPassRows, from += kPassRows * stride) {
    const int bytes = low - own <= row && row < high - own ? 16 : 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cp_async(place + row * kPanelRowBytes + panel * kPanelStride * kPanelBytes,
               from + panel * kPanelSide, bytes);
    }
  }
}

}  // namespace tercet::sparse_attention::sm90
