// A kernel is written once, on the compiler's vector types, and is inlined into one function for
// the build's CPU level and one for AVX-512. Both are instantiated on the kernel's own lambda, so
// the linker cannot hand AVX-512 code to another caller.
#pragma once

#include <cstdint>

#if defined(__x86_64__) && !defined(TERCET_NO_AVX512)
#define TERCET_AVX512 __attribute__((target("avx512f")))
#endif

#define TERCET_INLINE __attribute__((always_inline))
#define TERCET_UNROLL _Pragma("GCC unroll 16")

namespace tercet::cpu {

template <int kLaneCount, int kTileSums>
struct Level {
  static constexpr int kLanes = kLaneCount;
  static constexpr int kSums = kTileSums;  // vectors in an outer tile
  typedef float Lanes __attribute__((vector_size(4 * kLanes), may_alias));  // NOLINT: needs typedef
  typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));            // NOLINT: as Lanes
  typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));           // NOLINT: as Lanes

  TERCET_INLINE static Lanes& at(float* data) { return *reinterpret_cast<Lanes*>(data); }
  TERCET_INLINE static const Lanes& at(const float* data) {
    return *reinterpret_cast<const Lanes*>(data);
  }

  // The same in a caller's tensor, whose rows may start anywhere.
  typedef float Loose __attribute__((vector_size(4 * kLanes), may_alias, aligned(4)));  // NOLINT
  TERCET_INLINE static Loose& loose(float* data) { return *reinterpret_cast<Loose*>(data); }
  TERCET_INLINE static const Loose& loose(const float* data) {
    return *reinterpret_cast<const Loose*>(data);
  }
};

#ifdef __AVX__
using BuildLevel = Level<8, 12>;
#else
using BuildLevel = Level<4, 8>;
#endif

#ifdef TERCET_AVX512
using WideLevel = Level<16, 24>;

template <class Kernel>
TERCET_AVX512 void run_wide(Kernel kernel) {
  kernel(WideLevel{});
}
#endif

// Calls `kernel(level)`, which must be marked TERCET_INLINE, with the widest level that the CPU
// has.
template <class Kernel>
void run(Kernel kernel) {
#ifdef TERCET_AVX512
  if (__builtin_cpu_supports("avx512f")) return run_wide(kernel);
#endif
  kernel(BuildLevel{});
}

TERCET_INLINE inline void prefetch_to_l2(const float* line) { __builtin_prefetch(line, 0, 2); }

}  // namespace tercet::cpu
