// The part of CUB's block reduction that the library uses.
#pragma once

#include "emulator/prelude.h"

namespace cub {

template <class T, int kThreads>
class BlockReduce {
 public:
  using TempStorage = std::array<T, kThreads>;

  explicit BlockReduce(TempStorage& values) : values_(values) {}

  // As in CUB, only thread 0 gets the sum, and the storage is free again after a barrier.
  T Sum(T value) {
    values_[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x == 0) return std::reduce(values_.begin(), values_.end());
    emulator::poison(&value, sizeof value);
    return value;
  }

 private:
  TempStorage& values_;
};

}  // namespace cub
