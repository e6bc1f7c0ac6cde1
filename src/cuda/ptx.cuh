// Thin wrappers for instructions that every supported card has.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#define TERCET_DEVICE __device__ __forceinline__

namespace tercet::gpu {

using bf16 = __nv_bfloat16;
using fp16 = __half;

TERCET_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes, of which those past `bytes` are zeros and are not read.
TERCET_DEVICE void cp_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// Starts the 128-byte line that holds this address on its way to L2.
TERCET_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

TERCET_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPendingGroups>
TERCET_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

// A lane's share of a 16 x 16 operand of 16-bit elements.
struct Fragment {
  uint32_t pairs[4];
};

template <bool kTranspose = false>
TERCET_DEVICE Fragment ldmatrix(uint32_t address) {
  Fragment f;
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(address)
                 : "memory");
  }
  return f;
}

// d[0..3] += a b, for a 16 x 8 result.
template <class T>
TERCET_DEVICE void mma(float* d, const Fragment& a, uint32_t b0, uint32_t b1) {
#define TERCET_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, bf16>) {
    TERCET_MMA("bf16");
  } else {
    TERCET_MMA("f16");
  }
#undef TERCET_MMA
}

// 2^x to 2 ulp, with results below 2^-126 flushed to zero.
TERCET_DEVICE float ex2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// log2(x), to 2^-22 in absolute terms where x is near 1.
TERCET_DEVICE float lg2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 1 / x to 1 ulp.
TERCET_DEVICE float rcp(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 1 / sqrt(x) to 2 ulp.
TERCET_DEVICE float rsqrt(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Unlike fmaxf, returns NaN if either argument is.
TERCET_DEVICE float max_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// Atomic adds that return nothing, and so need not wait.
TERCET_DEVICE void red_add(float* to, float x) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to), "f"(x));
}

TERCET_DEVICE void red_add(int64_t* to, int64_t x) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(x));
}

// Needs sm_90.
TERCET_DEVICE void red_add(float* to, float4 x) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x.x),
               "f"(x.y), "f"(x.z), "f"(x.w));
}

// The thread's index, read anew, so that what follows from it is not hoisted out of a loop and held
// in registers that the loop needs.
TERCET_DEVICE int fresh_thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return static_cast<int>(thread % 1024);
}

// Makes the compiler hold these values in registers here, neither earlier nor later.
template <int kCount>
TERCET_DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
TERCET_DEVICE void pin(uint32_t (&values)[kCount]) {
#pragma unroll
  for (uint32_t& value : values) asm volatile("" : "+r"(value)::"memory");
}

// Starts a copy of one float, or of a zero if `from` is null.
TERCET_DEVICE void cp_async_float(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(from ? 4 : 0)
               : "memory");
}

// Fills the result's low half with the top bit of one byte of `word`, and its high half likewise.
TERCET_DEVICE uint32_t spread_top_bits(uint32_t word, int low_byte, int high_byte) {
  uint32_t halves;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(halves)
      : "r"(word), "r"(0x8888 + 0x11 * low_byte + 0x1100 * high_byte));
  return halves;
}

}  // namespace tercet::gpu
