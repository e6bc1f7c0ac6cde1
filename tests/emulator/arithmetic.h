// CUDA's arithmetic intrinsics. Approximate ones are exact here, but keep their limits of range.
// NOLINTBEGIN(bugprone-reserved-identifier)
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace emulator {

inline float flush_to_zero(float x) {
  return std::fabs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

template <class Int>
Int saturate(float whole) {
  using Limits = std::numeric_limits<Int>;
  if (std::isnan(whole)) return sizeof(Int) == 8 ? static_cast<Int>(INT64_MIN) : 0;
  if (whole >= static_cast<float>(Limits::max())) return Limits::max();
  return whole <= static_cast<float>(Limits::min()) ? Limits::min() : static_cast<Int>(whole);
}

inline float rsqrt(float x) { return 1 / std::sqrt(x); }

}  // namespace emulator

using std::isfinite, std::isinf, std::isnan, std::signbit;

template <class A, class B, class T = std::common_type_t<A, B>>
T min(A a, B b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmin(a, b);
  return static_cast<T>(b) < static_cast<T>(a) ? b : a;
}

template <class A, class B, class T = std::common_type_t<A, B>>
T max(A a, B b) {
  if constexpr (std::is_floating_point_v<T>) return std::fmax(a, b);
  return static_cast<T>(a) < static_cast<T>(b) ? b : a;
}

// glibc has taken these names.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __tanhf tanhf
#define rsqrtf emulator::rsqrt

inline float __frsqrt_rn(float x) { return emulator::rsqrt(x); }
inline float __fsqrt_rn(float x) { return std::sqrt(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __fdividef(float a, float b) { return a * emulator::flush_to_zero(1 / b); }
inline float __saturatef(float x) { return std::fmin(std::fmax(x, 0.0F), 1.0F); }

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline int __float2int_rn(float x) { return emulator::saturate<int>(std::nearbyint(x)); }
inline int64_t __float2ll_rn(float x) { return emulator::saturate<int64_t>(std::nearbyint(x)); }

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __popcll(uint64_t bits) { return std::popcount(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __ffs(unsigned bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

// The toolkit has the other 16-bit operations for the host.
template <class Half>
Half __hfma(Half a, Half b, Half c) {
  const auto wide = [](Half x) { return static_cast<double>(static_cast<float>(x)); };
  return static_cast<Half>(wide(a) * wide(b) + wide(c));
}

template <class Pair>
Pair __hfma2(Pair a, Pair b, Pair c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
// NOLINTEND(bugprone-reserved-identifier)
