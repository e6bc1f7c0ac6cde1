// The part of CUB's block scan that the library uses.
#pragma once

#include "emulator/prelude.h"

namespace cub {

enum BlockScanAlgorithm : uint8_t { BLOCK_SCAN_WARP_SCANS };

// As in CUB, the storage is free again only after a barrier.
template <class T, int kThreads, BlockScanAlgorithm>
class BlockScan {
 public:
  using TempStorage = std::array<T, kThreads>;

  explicit BlockScan(TempStorage& values) : values_(values) {}

  void ExclusiveSum(T value, T& before, T& total) {
    values_[threadIdx.x] = value;
    __syncthreads();
    before = std::reduce(values_.begin(), values_.begin() + threadIdx.x);
    total = std::reduce(values_.begin() + threadIdx.x, values_.end(), before);
  }

  template <int kCount>
  void ExclusiveSum(T (&values)[kCount], T (&before)[kCount]) {
    T first, total;
    ExclusiveSum(std::reduce(values, values + kCount), first, total);
    std::exclusive_scan(values, values + kCount, before, first);
  }

 private:
  TempStorage& values_;
};

}  // namespace cub
