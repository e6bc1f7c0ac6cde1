// The twin of src/cuda/ptx.cuh.
#pragma once

#include "emulator/prelude.h"

#define TERCET_DEVICE inline

namespace tercet::gpu {

using bf16 = __nv_bfloat16;
using fp16 = __half;

template <class T>
inline constexpr auto kEmulatedType =
    std::is_same_v<T, bf16> ? emulator::Half::kBFloat16 : emulator::Half::kFloat16;

using emulator::shared_address;

inline void cp_async(uint32_t to, const void* from, int bytes) {
  emulator::copy_async(to, from, 16, bytes);
}

inline void prefetch_line(const void* /*address*/) {}

inline void cp_async_commit() { emulator::copy_commit(); }

template <int kPendingGroups>
void cp_async_wait() {
  emulator::copy_wait(kPendingGroups);
}

struct Fragment {
  uint32_t pairs[4];
};

template <bool kTranspose = false>
Fragment ldmatrix(uint32_t address) {
  Fragment f;
  emulator::load_matrices(f.pairs, 4, address, kTranspose);
  return f;
}

template <class T>
void mma(float* d, const Fragment& a, uint32_t b0, uint32_t b1) {
  emulator::mma(kEmulatedType<T>, d, a.pairs, b0, b1);
}

inline float ex2(float x) { return emulator::flush_to_zero(std::exp2(x)); }

inline float lg2(float x) { return std::log2(emulator::flush_to_zero(x)); }
inline float rcp(float x) { return emulator::flush_to_zero(1 / x); }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }

inline float max_nan(float a, float b) { return std::isunordered(a, b) ? a + b : std::max(a, b); }

inline void red_add(float* to, float x) {
  *to = emulator::flush_to_zero(*to + emulator::flush_to_zero(x));
}

inline void red_add(int64_t* to, int64_t x) { *reinterpret_cast<uint64_t*>(to) += x; }

inline void red_add(float* to, float4 x) {
  float4& sums = *reinterpret_cast<float4*>(to);
  red_add(&sums.x, x.x);
  red_add(&sums.y, x.y);
  red_add(&sums.z, x.z);
  red_add(&sums.w, x.w);
}

inline int fresh_thread() { return static_cast<int>(threadIdx.x); }

template <class T, int kCount>
void pin(T (& /*values*/)[kCount]) {}

inline void cp_async_float(float* to, const float* from) {
  emulator::copy_async(shared_address(to), from, 4, from ? 4 : 0);
}

inline uint32_t spread_top_bits(uint32_t word, int low_byte, int high_byte) {
  const auto half = [word](int byte) { return (word >> (8 * byte + 7) & 1) * 0xffff; };
  return half(low_byte) | half(high_byte) << 16;
}

}  // namespace tercet::gpu
