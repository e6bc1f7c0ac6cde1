// The vocabulary of the sm90 kernels: 64 x 64 panels in shared memory or in a warpgroup's
// registers, products of panels, and the ways between them and global memory.
#pragma once

#include "cuda/hopper.cuh"

namespace tercet::gpu {

inline constexpr int kLatentWidth = 512;
inline constexpr int kLatentPanels = kLatentWidth / kPanelSide;
inline constexpr int kIndexerPanels = 2;

struct alignas(1024) Panel {
  std::byte bytes[kPanelBytes];

  TERCET_DEVICE uint4& chunk(int row, int index) {
    return *reinterpret_cast<uint4*>(bytes + panel_offset_bytes(row, index));
  }
};

// A warpgroup's fp32 result of 64 rows. Warp w of the four holds rows 16 w to 16 w + 15.
template <int kColumns>
using Accumulator = float[kColumns / 2];

// The row of this thread's element i.
TERCET_DEVICE int accumulator_row(int i) {
  return warp_index() % 4 * 16 + fragment_row(lane_index(), i);
}

// A panel in a warpgroup's registers, as the left operand of a product.
struct RegisterPanel {
  Fragment steps[4];

  template <class T>
  static TERCET_DEVICE RegisterPanel round(const float* values) {
    RegisterPanel panel;
#pragma unroll
    for (int step = 0; step < 4; ++step) panel.steps[step] = round_fragment<T>(values + 8 * step);
    return panel;
  }

  // The value that stands where an accumulator has its element i.
  template <class T>
  [[nodiscard]] TERCET_DEVICE float at(int i) const {
    const float2 pair = unpack<T>(steps[i / 8].pairs[i / 2 % 4]);
    return i % 2 == 0 ? pair.x : pair.y;
  }

  // Where this lane points ldmatrix or stmatrix, for 16 columns of a panel or of its transpose.
  template <bool kTranspose = false>
  static TERCET_DEVICE uint32_t address(const Panel& panel, int step) {
    const int lane = lane_index();
    if constexpr (kTranspose) {
      const int chunk = warp_index() % 4 * 2 + lane / 8 % 2;
      return shared_address(&panel) + panel_offset_bytes(lane / 16 * 8 + lane % 8, chunk) +
             step * 16 * kPanelRowBytes;
    }
    const int row = warp_index() % 4 * 16 + lane % 16;
    // The swizzle is an exclusive or, so later steps follow from the first.
    return shared_address(&panel) + (panel_offset_bytes(row, lane / 16) ^ step * 32);
  }

  template <bool kTranspose = false>
  static TERCET_DEVICE RegisterPanel load(const Panel& from) {
    RegisterPanel panel;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      panel.steps[step] = ldmatrix<kTranspose>(address<kTranspose>(from, step));
    }
    return panel;
  }

  template <bool kTranspose = false>
  TERCET_DEVICE void store(Panel& to) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      stmatrix<kTranspose>(address<kTranspose>(to, step), steps[step]);
    }
  }
};

TERCET_DEVICE void pin(RegisterPanel& panel) {
#pragma unroll
  for (Fragment& step : panel.steps) pin(step.pairs);
}

// An operand in shared memory, and the direction in which a product sums over it.
template <bool kDown>
struct Operand {
  uint32_t descriptor;

  [[nodiscard]] TERCET_DEVICE uint32_t step(int step) const {
    return descriptor + step * (kDown ? 16 * kPanelRowBytes : 32) / 16;
  }
  TERCET_DEVICE Operand operator+(int panels) const {
    return {descriptor + panels * (kPanelBytes / 16)};
  }
};

// Sums along each row. A result wider than 64 takes the rows of the following panels too.
TERCET_DEVICE Operand<false> across(const Panel& panel, int first_row = 0) {
  return {descriptor_low(shared_address(&panel) + first_row * kPanelRowBytes)};
}

// Sums down each column. A result wider than 64 takes the columns of the following panels too.
TERCET_DEVICE Operand<true> down(const Panel& panel, int first_column = 0) {
  return {descriptor_low(shared_address(&panel) + 2 * first_column)};
}

enum class Into : uint8_t { kReplace, kAdd };

// Starts d = a b or d += a b over a depth of 64. Put products between begin() and finish().
template <class T, Into kInto = Into::kAdd, int kCount, bool kDownA, bool kDownB>
TERCET_DEVICE void multiply(float (&d)[kCount], Operand<kDownA> a, Operand<kDownB> b) {
  wgmma<T, kInto == Into::kAdd, kDownA, kDownB>(d, a.step(0), b.step(0));
#pragma unroll
  for (int step = 1; step < 4; ++step)
    wgmma<T, true, kDownA, kDownB>(d, a.step(step), b.step(step));
}

template <class T, Into kInto = Into::kAdd, int kCount, bool kDownB>
TERCET_DEVICE void multiply(float (&d)[kCount], const RegisterPanel& a, Operand<kDownB> b) {
  wgmma<T, kInto == Into::kAdd, kDownB>(d, a.steps[0], b.step(0));
#pragma unroll
  for (int step = 1; step < 4; ++step) wgmma<T, true, kDownB>(d, a.steps[step], b.step(step));
}

// Opens a run of products. Name the accumulators whose present values they add to, and any
// operands in registers that were only just computed.
template <class... Accumulators>
TERCET_DEVICE void begin(Accumulators&... accumulators) {
  (pin(accumulators), ...);
  wgmma_fence();
}

// Waits for committed products into these accumulators.
template <class... Accumulators>
TERCET_DEVICE void await(Accumulators&... accumulators) {
  wgmma_wait();
  (pin(accumulators), ...);
}

// Closes a run of products and waits for it.
template <class... Accumulators>
TERCET_DEVICE void finish(Accumulators&... accumulators) {
  wgmma_commit();
  await(accumulators...);
}

// kWarps warps copy 64 rows from anywhere into panels, eight lanes to each 128 bytes. Every lane
// names one row, the one that row() gives, and its warp copies the rows that its lanes name.
template <int kWarps>
struct Gather {
  static constexpr int kWarpRows = kPanelSide / kWarps;

  static TERCET_DEVICE int first_row() { return warp_index() % kWarps * kWarpRows; }
  static TERCET_DEVICE int row() { return first_row() + lane_index() % kWarpRows; }

  // Starts copying kPanels * 64 elements from each row, or zeros where `from` is null.
  template <int kPanels, int kPanelStride = 1, class T>
  static TERCET_DEVICE void copy(Panel* to, const T* from) {
    const int lane = lane_index();
#pragma unroll
    for (int pass = 0; pass < kWarpRows / 4; ++pass) {
      const int owner = 4 * pass + lane / 8;
      const uint64_t source = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(from), owner);
      const auto* chunk = reinterpret_cast<const std::byte*>(source) + lane % 8 * 16;
      const uint32_t place = shared_address(to) + panel_offset_bytes(first_row() + owner, lane % 8);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        cp_async(place + panel * kPanelStride * kPanelBytes, chunk + panel * kPanelRowBytes,
                 source ? 16 : 0);
      }
    }
  }

  // Whole attention rows: the latent panels, then the RoPE panel if there is one.
  template <bool kRope, class T>
  static TERCET_DEVICE void copy_split(Panel* to, const T* latent, const T* rope) {
    copy<kLatentPanels>(to, latent);
    if constexpr (kRope) copy<1>(to + kLatentPanels, rope);
  }

  // Records this warp's part of a mask with one bit for each live row.
  static TERCET_DEVICE void write_mask(uint64_t& mask, bool live) {
    using Part = std::conditional_t<kWarpRows == 16, uint16_t, uint8_t>;
    const unsigned votes = __ballot_sync(kAllLanes, live);
    if (lane_index() == 0) {
      reinterpret_cast<volatile Part*>(&mask)[warp_index() % kWarps] = static_cast<Part>(votes);
    }
  }
};

// Sets the columns whose bit in `mask` is clear.
TERCET_DEVICE void fill_dead_columns(Accumulator<64>& values, uint64_t mask, float fill) {
  if (mask == ~uint64_t{0}) return;
  mask >>= fragment_column(lane_index(), 0);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if ((mask >> fragment_column(0, i) & 1) == 0) values[i] = fill;
  }
}

template <class T>
TERCET_DEVICE const T* key_row(const Rows& rows, int batch, int key, int channel = 0) {
  return key < 0 ? nullptr : rows.at<const T>({batch, key}) + channel;
}

template <class T>
TERCET_DEVICE T* head_row(const Rows& rows, Token query, int head, int heads, int channel = 0) {
  return head < heads ? rows.at<T>(query, head) + channel : nullptr;
}

// Rounds an accumulator whose rows are heads, and writes it from a channel on. Each quad of lanes
// transposes 32 columns first, so that a lane stores 16 bytes.
template <class T, int kCount>
TERCET_DEVICE void store_heads(const float (&values)[kCount], const Rows& rows, Token query,
                               int first_head, int heads, int channel) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    T* to = head_row<T>(rows, query, first_head + accumulator_row(2 * row), heads,
                        channel + lane_index() % 4 * 8);
#pragma unroll
    for (int piece = 0; piece < kCount / 16; ++piece) {
      const float* own = values + 16 * piece + 2 * row;
      uint4 pairs{pack<T>(own[0], own[1]), pack<T>(own[4], own[5]), pack<T>(own[8], own[9]),
                  pack<T>(own[12], own[13])};
      trade(pairs.x, pairs.y, 1);
      trade(pairs.z, pairs.w, 1);
      trade(pairs.x, pairs.z, 2);
      trade(pairs.y, pairs.w, 2);
      if (to) __stcs(reinterpret_cast<uint4*>(to + 32 * piece), pairs);
    }
  }
}

}  // namespace tercet::gpu
