// The GPU kernels' index arithmetic, checked exhaustively on the host.
#include "cuda/layout.h"

#include <gtest/gtest.h>

#include <set>
#include <utility>

namespace tercet::gpu {
namespace {

TEST(Panel, SwizzleIsTheHardwares) {
  // Tensor cores flip bits 4 to 6 of an address by bits 7 to 9.
  for (int row = 0; row < kPanelSide; ++row) {
    for (int chunk = 0; chunk < 8; ++chunk) {
      const int plain = row * 128 + chunk * 16;
      EXPECT_EQ(panel_offset_bytes(row, chunk), plain ^ (plain >> 3 & 0x70));
    }
  }
}

TEST(Panel, DescriptorHoldsAddressOffsetsAndSwizzle) {
  const uint64_t descriptor = uint64_t{kDescriptorHigh} << 32 | descriptor_low(0x1038400);
  const auto field_bytes = [&](int bit) { return (descriptor >> bit & 0x3fff) * 16; };
  EXPECT_EQ(field_bytes(0), 0x38400U);  // without the block's rank in its cluster
  EXPECT_EQ(field_bytes(16), 8192U);
  EXPECT_EQ(field_bytes(32), 1024U);
  EXPECT_EQ(descriptor >> 62, 1U);
}

TEST(Fragment, LanesCoverSixteenRowsOnce) {
  std::set<std::pair<int, int>> places;
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    for (int i = 0; i < 128; ++i) places.emplace(fragment_row(lane, i), fragment_column(lane, i));
  }
  EXPECT_EQ(places.size(), 16U * 256);
  EXPECT_EQ(*places.begin(), std::pair(0, 0));
  EXPECT_EQ(*places.rbegin(), std::pair(15, 255));
}

TEST(Scatter, PermutesEachPanelsColumns) {
  for (const bool vectors : {false, true}) {
    std::set<int> positions;
    for (int column = 0; column < 576; ++column) {
      positions.insert(scatter_position(column, vectors));
      EXPECT_EQ(scatter_position(column, vectors) / 64, column / 64);
    }
    EXPECT_EQ(positions.size(), 576U);
  }
}

TEST(Scatter, WriterAndReaderAgree) {
  for (const bool vectors : {false, true}) {
    for (int lane = 0; lane < 4; ++lane) {
      for (int i = 0; i < 32; ++i) {
        const int element = i / 4 % 2 * 2 + i % 2;
        EXPECT_EQ(scatter_position(i / 8, lane, element, vectors),
                  scatter_position(fragment_column(lane, i), vectors));
      }
    }
  }
}

TEST(Scatter, SixteenLanesAddToConsecutiveAddresses) {
  for (int lane = 0; lane < 16; ++lane) {
    for (int element = 0; element < 4; ++element) {
      EXPECT_EQ(scatter_position(lane / 4, lane % 4, element, true), 4 * lane + element);
      EXPECT_EQ(scatter_position(lane / 4, lane % 4, element, false), 16 * element + lane);
    }
  }
}

TEST(Cursor, FlipsItsPhaseOnEachLap) {
  Cursor<5> cursor;
  for (int step = 0; step < 23; ++step, ++cursor) {
    EXPECT_EQ(cursor.index, step % 5);
    EXPECT_EQ(cursor.phase, step / 5 % 2);
    EXPECT_EQ(cursor.previous_index(), (step + 4) % 5);
  }
}

}  // namespace
}  // namespace tercet::gpu
