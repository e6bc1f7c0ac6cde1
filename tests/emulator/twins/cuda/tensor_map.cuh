// The twin of src/cuda/tensor_map.cuh.
#pragma once

#include "cuda/hopper.cuh"

namespace tercet::gpu {

template <int kTokens>
class TensorMap {
 public:
  TensorMap() = default;

  TensorMap(const Rows& rows, Tokens tokens, int heads, int width)
      : rows_(rows), tokens_(tokens), heads_(heads), width_(width) {}

  void load(void* to, Token first, int head, int channel, Barrier& full) const {
    if (!rows_ || !rows_.aligned(DType::kFloat16)) emulator::fail("uses a bad tensor map");
    if (shared_address(to) % 1024 != 0) emulator::fail("misaligns a swizzled tensor copy");
    alignas(16) std::byte box[kTokens * kPanelRowBytes] = {};
    const bool exists = head < heads_ && first.batch < tokens_.batch;
    for (int row = 0; exists && row < std::min(kTokens, tokens_.length - first.row); ++row) {
      const auto* from = rows_.at<const uint16_t>({first.batch, first.row + row}, head) + channel;
      for (int i = 0; i < std::min(kPanelSide, width_ - channel); i += 8) {
        const size_t count = std::min(8, width_ - channel - i);
        std::memcpy(box + panel_offset_bytes(row, i / 8), from + i, count * sizeof(uint16_t));
      }
    }
    emulator::mbarrier_expect_bytes(&full, sizeof box);
    full.arrive();
    emulator::bulk_load(shared_address(to), box, sizeof box, &full);
  }

  void store(const void* from, Token first, int head, int channel) const {
    if (!rows_ || !rows_.aligned(DType::kFloat16)) emulator::fail("uses a bad tensor map");
    if (shared_address(from) % 1024 != 0) emulator::fail("misaligns a swizzled tensor copy");
    const bool exists = head < heads_ && first.batch < tokens_.batch;
    for (int row = 0; exists && row < std::min(kTokens, tokens_.length - first.row); ++row) {
      auto* to = rows_.at<uint16_t>({first.batch, first.row + row}, head) + channel;
      for (int i = 0; i < std::min(kPanelSide, width_ - channel); i += 8)
        emulator::bulk_store(to + i, shared_address(from) + panel_offset_bytes(row, i / 8), 16);
    }
    emulator::bulk_commit();
    emulator::bulk_wait(0);
  }

 private:
  Rows rows_;
  Tokens tokens_;
  int heads_ = 0;
  int width_ = 0;
};

}  // namespace tercet::gpu
