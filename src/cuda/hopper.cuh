// Thin wrappers for Hopper's own instructions. Include it only in sources built for sm_90a.
#pragma once

#include <cuda/ptx>

#include "cuda/warp.cuh"

namespace tercet::gpu {

inline constexpr size_t kMaxSharedBytes = 227 * 1024;

TERCET_DEVICE int warpgroup_index() { return uniform(thread_index() / kWarpgroupThreads); }

// The kernel's dynamic shared memory. It starts on 1024 bytes if the kernel has no static share.
template <class Storage>
TERCET_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

// Sets each thread's register count, which the kernel started at kAtLaunch, for a whole warpgroup.
template <int kCount, int kAtLaunch>
TERCET_DEVICE void setmaxnreg() {
  if constexpr (kCount > kAtLaunch) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  }
}

// Orders ordinary and cp.async writes to shared memory before wgmma's reads of it.
TERCET_DEVICE void fence_proxy_async() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

TERCET_DEVICE void prefetch_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

template <bool kTranspose = false>
TERCET_DEVICE void stmatrix(uint32_t address, const Fragment& f) {
#define TERCET_STMATRIX(order)                                                    \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" order                              \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),              \
               "r"(f.pairs[0]), "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3]) \
               : "memory")
  if constexpr (kTranspose) {
    TERCET_STMATRIX(".trans");
  } else {
    TERCET_STMATRIX("");
  }
#undef TERCET_STMATRIX
}

// An mbarrier. Its phases count from 0, and each ends after the set number of arrivals.
class Barrier {
 public:
  TERCET_DEVICE void init(int arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }

  // Every thread arrives for itself: racecheck cannot follow a lane that arrives for its warp.
  TERCET_DEVICE void arrive() { static_cast<void>(cuda::ptx::mbarrier_arrive(&state_)); }

  // One arrival, once this thread's cp.async copies have landed.
  TERCET_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&state_))
                 : "memory");
  }

  // Waits for the end of a phase, which must be the current or the previous one. Phase -1 is over.
  TERCET_DEVICE void wait(int phase) {
    asm volatile(
        "{\n"
        ".reg .pred over;\n"
        "again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n"
        "@!over bra again;\n"
        "}" ::"r"(shared_address(&state_)),
        "r"(phase & 1)
        : "memory");
  }

 private:
  uint64_t state_;
};

// Hardware barriers within one warpgroup, or between two. Number 0 belongs to __syncthreads.
TERCET_DEVICE void warpgroup_sync(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kWarpgroupThreads) : "memory");
}

TERCET_DEVICE void pair_sync(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(2 * kWarpgroupThreads) : "memory");
}

TERCET_DEVICE void pair_arrive(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(2 * kWarpgroupThreads) : "memory");
}

TERCET_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TERCET_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
TERCET_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Waits for every committed group of products but the last.
TERCET_DEVICE void wgmma_wait_earlier() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// clang-format off
#define TERCET_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TERCET_NAMES_16 TERCET_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TERCET_NAMES_32 TERCET_NAMES_16 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, " \
  "%30, %31"
#define TERCET_NAMES_64 TERCET_NAMES_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
  "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, " \
  "%60, %61, %62, %63"
#define TERCET_NAMES_128 TERCET_NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, " \
  "%78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, " \
  "%92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, " \
  "%106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, " \
  "%120, %121, %122, %123, %124, %125, %126, %127"
#define TERCET_VALUES_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define TERCET_VALUES_8(i) TERCET_VALUES_4(i), TERCET_VALUES_4((i) + 4)
#define TERCET_VALUES_16(i) TERCET_VALUES_8(i), TERCET_VALUES_8((i) + 8)
#define TERCET_VALUES_32(i) TERCET_VALUES_16(i), TERCET_VALUES_16((i) + 16)
#define TERCET_VALUES_64(i) TERCET_VALUES_32(i), TERCET_VALUES_32((i) + 32)
#define TERCET_VALUES_128(i) TERCET_VALUES_64(i), TERCET_VALUES_64((i) + 64)

// Operands are numbered after the accumulator's registers, so each width names its own.
#define TERCET_WGMMA(type, shape, count, A, B, HIGH, ADD, FLAGS)                          \
  asm volatile(                                                                           \
      "{\n"                                                                               \
      ".reg .b64 a, b;\n"                                                                 \
      "mov.b64 a, {" A ", " HIGH "};\n"                                                   \
      "mov.b64 b, {" B ", " HIGH "};\n"                                                   \
      "wgmma.mma_async.sync.aligned." shape ".f32." type "." type                         \
      " {" TERCET_NAMES_##count "}, a, b, " ADD ", 1, 1, " FLAGS ";\n"                    \
      "}"                                                                                 \
      : TERCET_VALUES_##count(0)                                                          \
      : "r"(a), "r"(b), "n"(kDescriptorHigh), "n"(int{kAdd}), "n"(int{kTransposeA}),      \
        "n"(int{kTransposeB}))

#define TERCET_WGMMA_ANY_WIDTH(type)                                                      \
  if constexpr (kCount == 16) {                                                           \
    TERCET_WGMMA(type, "m64n32k16", 16, "%16", "%17", "%18", "%19", "%20, %21");          \
  } else if constexpr (kCount == 32) {                                                    \
    TERCET_WGMMA(type, "m64n64k16", 32, "%32", "%33", "%34", "%35", "%36, %37");          \
  } else if constexpr (kCount == 64) {                                                    \
    TERCET_WGMMA(type, "m64n128k16", 64, "%64", "%65", "%66", "%67", "%68, %69");         \
  } else {                                                                                \
    static_assert(kCount == 128);                                                         \
    TERCET_WGMMA(type, "m64n256k16", 128, "%128", "%129", "%130", "%131", "%132, %133");  \
  }

#define TERCET_WGMMA_HELD(type, shape, count, A, B, FLAGS)                                \
  asm volatile(                                                                           \
      "{\n"                                                                               \
      ".reg .b64 b;\n"                                                                    \
      "mov.b64 b, {" B "};\n"                                                             \
      "wgmma.mma_async.sync.aligned." shape ".f32." type "." type                         \
      " {" TERCET_NAMES_##count "}, {" A "}, b, " FLAGS ";\n"                             \
      "}"                                                                                 \
      : TERCET_VALUES_##count(0)                                                          \
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b),       \
        "n"(kDescriptorHigh), "n"(int{kAdd}), "n"(int{kTransposeB}))

#define TERCET_WGMMA_HELD_ANY_WIDTH(type)                                                 \
  if constexpr (kCount == 8) {                                                            \
    TERCET_WGMMA_HELD(type, "m64n16k16", 8, "%8, %9, %10, %11", "%12, %13",               \
                      "%14, 1, 1, %15");                                                  \
  } else if constexpr (kCount == 16) {                                                    \
    TERCET_WGMMA_HELD(type, "m64n32k16", 16, "%16, %17, %18, %19", "%20, %21",            \
                      "%22, 1, 1, %23");                                                  \
  } else if constexpr (kCount == 32) {                                                    \
    TERCET_WGMMA_HELD(type, "m64n64k16", 32, "%32, %33, %34, %35", "%36, %37",            \
                      "%38, 1, 1, %39");                                                  \
  } else {                                                                                \
    static_assert(kCount == 64);                                                          \
    TERCET_WGMMA_HELD(type, "m64n128k16", 64, "%64, %65, %66, %67", "%68, %69",           \
                      "%70, 1, 1, %71");                                                  \
  }
// clang-format on

// d = a b, or d += a b, over a depth of 16; d has 64 rows and 2 kCount columns. Operands are the
// low words of descriptors. The depth runs along an operand's rows, or down them if transposed.
template <class T, bool kAdd, bool kTransposeA, bool kTransposeB, int kCount>
TERCET_DEVICE void wgmma(float (&d)[kCount], uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, bf16>) {
    TERCET_WGMMA_ANY_WIDTH("bf16")
  } else {
    TERCET_WGMMA_ANY_WIDTH("f16")
  }
}

// The same, with a held in registers.
template <class T, bool kAdd, bool kTransposeB, int kCount>
TERCET_DEVICE void wgmma(float (&d)[kCount], const Fragment& a, uint32_t b) {
  if constexpr (std::is_same_v<T, bf16>) {
    TERCET_WGMMA_HELD_ANY_WIDTH("bf16")
  } else {
    TERCET_WGMMA_HELD_ANY_WIDTH("f16")
  }
}

}  // namespace tercet::gpu
