// The emulated GPU's FP8 product.
#pragma once

#include <cstdint>

namespace emulator {

// As wgmma(), over a depth of 32 from two descriptors. It truncates its sums as a Hopper does.
void wgmma_e4m3(int columns, float* d, bool add, uint64_t a, uint64_t b);

}  // namespace emulator
