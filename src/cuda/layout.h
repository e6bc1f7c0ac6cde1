// Where elements live in shared memory, in registers and in scatter buffers. Plain integer
// functions, so that host tests can check them exhaustively.
#pragma once

#include <cstdint>

#include "core/rows.h"

namespace tercet::gpu {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;

// Tensor cores read shared memory in panels of 64 rows by 64 16-bit elements.
inline constexpr int kPanelSide = 64;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPanelBytes = kPanelSide * kPanelRowBytes;

// The 128-byte swizzle: where a row keeps each of its eight 16-byte chunks.
TERCET_HOST_DEVICE constexpr int panel_offset_bytes(int row, int chunk) {
  return row * kPanelRowBytes + (chunk ^ (row % 8)) * 16;
}

// A wgmma descriptor for consecutive panels that start at a shared-memory address. One form serves
// both orientations: groups of 8 rows lie 1024 bytes apart, and groups of 64 columns a panel apart.
TERCET_HOST_DEVICE constexpr uint32_t descriptor_low(uint32_t address) {
  return (address & 0x3ffffU) >> 4 | (kPanelBytes >> 4) << 16;
}
inline constexpr uint32_t kDescriptorHigh = (8 * kPanelRowBytes >> 4) | 1U << 30;

// A position in a ring of buffers, and the phase of that buffer's barriers.
template <int kSize>
struct Cursor {
  int index = 0;
  int phase = 0;

  TERCET_HOST_DEVICE constexpr Cursor& operator++() {
    const bool wraps = index == kSize - 1;
    index = wraps ? 0 : index + 1;
    phase ^= wraps ? 1 : 0;
    return *this;
  }

  [[nodiscard]] TERCET_HOST_DEVICE constexpr int previous_index() const {
    return (index == 0 ? kSize : index) - 1;
  }
};

// A warp holds 16 rows of an accumulator. These place a lane's element i, for wgmma and mma alike.
TERCET_HOST_DEVICE constexpr int fragment_row(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
TERCET_HOST_DEVICE constexpr int fragment_column(int lane, int i) {
  return i / 4 * 8 + lane % 4 * 2 + i % 2;
}

// Scatter buffers permute each run of 64 columns, so that the lanes of one atomic instruction hit
// consecutive addresses with the elements that they already hold. A lane holds 4 elements of each
// 16-column piece, which a vector atomic adds at once and scalar atomics add one by one.
TERCET_HOST_DEVICE constexpr int scatter_position(int piece, int quad_lane, int element,
                                                  bool vectors) {
  return vectors ? 16 * piece + 4 * quad_lane + element : 16 * element + 4 * piece + quad_lane;
}

TERCET_HOST_DEVICE constexpr int scatter_position(int column, bool vectors) {
  const int element = column / 8 % 2 * 2 + column % 2;
  return column / 64 * 64 + scatter_position(column / 16 % 4, column / 2 % 4, element, vectors);
}

}  // namespace tercet::gpu
