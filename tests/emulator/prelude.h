// Read before each .cu file: what nvcc knows without being told.
// NOLINTBEGIN(bugprone-reserved-identifier)
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_functions.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <stdexcept>

#include "emulator/machine.h"
#include "emulator/runtime.h"

#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#define __shared__ thread_local
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __CUDA_ARCH__ 900

#include "emulator/arithmetic.h"

// Threads never run at the same time, so plain accesses are atomic and fences have no work.

template <class T>
T atomicExch(T* at, std::type_identity_t<T> value) {
  const T old = *at;
  *at = value;
  return old;
}

#define TERCET_ATOMIC(name, result)          \
  template <class T>                         \
  T name(T* at, std::type_identity_t<T> x) { \
    return atomicExch(at, result);           \
  }
TERCET_ATOMIC(atomicAdd, *at + x)
TERCET_ATOMIC(atomicSub, *at - x)
TERCET_ATOMIC(atomicMax, std::max(*at, x))
TERCET_ATOMIC(atomicMin, std::min(*at, x))
TERCET_ATOMIC(atomicOr, *at | x)
TERCET_ATOMIC(atomicAnd, *at& x)
TERCET_ATOMIC(atomicInc, *at >= x ? 0 : *at + 1)
#undef TERCET_ATOMIC

template <class T>
T atomicCAS(T* at, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return atomicExch(at, *at == expected ? value : *at);
}

inline void __threadfence() {}
inline void __threadfence_block() {}

template <class T>
T __ldg(const T* from) {
  return *from;
}
#define __ldcs __ldg
#define __ldcg __ldg
#define __ldca __ldg
#define __ldlu __ldg

template <class T>
void __stcs(T* to, std::type_identity_t<T> value) {
  *to = value;
}
#define __stcg __stcs

inline size_t __cvta_generic_to_shared(const void* pointer) {
  return emulator::shared_address(pointer);
}

inline void __trap() { emulator::fail("traps"); }
inline void __nanosleep(unsigned /*nanoseconds*/) { emulator::yield(); }
#define __builtin_assume(truth) ((truth) ? void() : emulator::fail("makes a false assumption"))

inline void __syncthreads() { emulator::sync_block(false); }
inline void __barrier_sync(unsigned /*number*/) { __syncthreads(); }
inline int __syncthreads_count(int vote) { return emulator::sync_block(vote != 0); }
inline int __syncthreads_or(int vote) { return emulator::sync_block(vote != 0) > 0; }
inline int __syncthreads_and(int vote) { return emulator::sync_block(vote == 0) == 0; }
inline void __syncwarp(unsigned mask = emulator::kEveryLane) { emulator::sync_warp(mask); }

inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote != 0); }
inline int __any_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote != 0) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote == 0) == 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int from, int width = emulator::kLanes) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::shuffle(mask, bits, (emulator::lane() & -width) | (from & (width - 1)));
  std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = emulator::kLanes) {
  const int own = emulator::lane(), other = own ^ bits;
  return __shfl_sync(mask, value, other <= (own | (width - 1)) ? other : own);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = emulator::kLanes) {
  const int own = emulator::lane() % width;
  return __shfl_sync(mask, value, own >= distance ? own - distance : own, width);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = emulator::kLanes) {
  const int own = emulator::lane() % width;
  return __shfl_sync(mask, value, own + distance < width ? own + distance : own, width);
}

template <class T>
T __reduce_max_sync(unsigned mask, T value) {
  return std::ranges::max(emulator::gather("redux", value, mask, value));
}

template <class T>
T __reduce_min_sync(unsigned mask, T value) {
  return std::ranges::min(emulator::gather("redux", value, mask, value));
}

template <class T>
T __reduce_add_sync(unsigned mask, T value) {
  const auto values = emulator::gather("redux", value, mask);
  return std::accumulate(values.begin(), values.end(), T{});
}
// NOLINTEND(bugprone-reserved-identifier)
