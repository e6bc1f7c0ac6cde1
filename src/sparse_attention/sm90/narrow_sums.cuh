// Deterministic key sums that move 4 bytes an element, where the wide ones of scatter.cuh move 8.
//
// 32 bits are enough only if each key has a unit of its own. So the backward first runs a sample of
// the queries into the wide sums, which shows how large each key's gradient is, and then the
// others. Their adds go to the narrow sums if they are under the key's limit, and else to the wide
// ones. A key's limit and its count of adds together rule out an overflow.
//
// Which way an add goes, and how it is rounded, does not depend on the order of any adds.
#pragma once

#include <bit>

#include "sparse_attention/passes.cuh"

namespace tercet::sparse_attention::sm90 {

// The queries that one launch takes.
struct Share {
  static constexpr int kSamplePeriod = 32;
  enum Kind : uint8_t { kAll, kSample, kOthers };

  Kind kind;
  int count;

  static Share of(Kind kind, Tokens queries) {
    const int all = queries.count(), sampled = all / kSamplePeriod;
    return {kind, kind == kAll ? all : kind == kSample ? sampled : all - sampled};
  }

  // The sample has the last query of each period.
  TERCET_HOST_DEVICE uint32_t operator[](uint32_t i) const {
    if (kind == kAll) return i;
    return kind == kSample ? (i + 1) * kSamplePeriod - 1 : i + i / (kSamplePeriod - 1);
  }
};

// Two powers of two, as bf16. All zeros sends everything to the wide sums.
struct KeyUnit {
  uint32_t bits;

  // Narrow units in a wide one.
  [[nodiscard]] TERCET_DEVICE float ratio() const { return gpu::unpack<gpu::bf16>(bits).x; }
  // In wide units.
  [[nodiscard]] TERCET_DEVICE float limit() const { return gpu::unpack<gpu::bf16>(bits).y; }
};

// Rows as in KeySums, but a word holds the sums of two columns, as low + 2^32 high.
struct NarrowSums {
  int64_t* words = nullptr;
  KeyUnit* units = nullptr;
};

struct NarrowScratch {
  NarrowSums of_set[kKeySets];

  static bool suits(const Inputs& p, const Launch& launch);

  // Also asks the scratch to count each key's uses.
  static NarrowScratch take(BackwardScratch& scratch, Launch& launch);

  // After the sample, and after the other queries.
  void choose_units(const Inputs& p, const BackwardScratch& scratch, const Launch& launch) const;
  void add_to_wide(const BackwardScratch& scratch, const Launch& launch) const;
};

// As KeyUpdate<true>, but a key's 64 channels go to its narrow sums if all are under its limit.
class NarrowUpdate {
 public:
  // Adding kRounder to a float under 2^kMaxBits leaves the nearest integer in its last bits.
  static constexpr int kMaxBits = 22;

  // A warp's keys. A shuffle waits behind every atomic before it, so the units of the next update
  // are fetched before the adds of the last.
  struct Targets {
    uint32_t row_or_unit;  // lane i has the row of key i, and lane 16 + i its unit
    KeyUnit units[2];      // of this lane's two rows of the accumulator

    // Lanes i and 16 + i both name key i.
    TERCET_DEVICE Targets(int row, KeyUnit unit)
        : row_or_unit(gpu::fresh_lane() < 16 ? row : unit.bits) {
      fetch_units(gpu::fresh_lane());
    }

    TERCET_DEVICE void fetch_units(int lane) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        units[half] = {__shfl_sync(gpu::kAllLanes, row_or_unit, 16 + 8 * half + lane / 4)};
    }
  };

  // `scale` is that of the wide sums.
  TERCET_DEVICE NarrowUpdate(const float (&fragment)[32], const Targets& targets, float scale) {
    using namespace gpu;
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i)
      largest[own_row(i)] = fmaxf(largest[own_row(i)], fabsf(fragment[i]));
    const int quad = lane_index() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeyUnit unit = targets.units[half];
      over_[half] = __ballot_sync(kAllLanes, !(largest[half] * scale < unit.limit()));
      const bool wide = is_wide(8 * half + quad, half);
      const float factor = wide ? scale : scale * unit.ratio(), rounder = wide ? 0 : kRounder;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (own_row(i) == half) values_[i] = fmaf(fragment[i], factor, rounder);
      }
    }
    pin(values_);  // the accumulator is free from here on
  }

  TERCET_DEVICE void add_to(const gpu::KeySums& wide, const NarrowSums& narrow, Targets& targets,
                            int column) {
    using namespace gpu;
    Keys::trade_pieces(values_);
    uint32_t bits[32];  // words for the narrow sums; or a wide key's floats, less kRounders
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const uint64_t word =
          join(__float_as_uint(values_[i]), __float_as_uint(values_[i + 1])) - kRounders;
      bits[i] = static_cast<uint32_t>(word);
      bits[i + 1] = static_cast<uint32_t>(word >> 32);
    }
    pin(bits);

    const int lane = fresh_lane();
    const unsigned place = lane % 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rows[i] = static_cast<int>(
            __shfl_sync(kAllLanes, targets.row_or_unit, Keys::key(lane, 4 * half + i)));
      if (half == 1) targets.fetch_units(lane);
      const auto word = [&](int i, int pair) {
        const int first = 8 * i + 4 * pair + 2 * half;
        return join(bits[first], bits[first + 1]);
      };
      const auto add_narrow = [&](int i) {
        int64_t* to = in_row(narrow.words + (column / 2U + place), rows[i], wide.pitch / 2U);
        red_add(to, static_cast<int64_t>(word(i, 0)));
        red_add(to + 16, static_cast<int64_t>(word(i, 1)));
      };
      const auto add_wide = [&](int i) {
        int64_t* to =
            in_row(static_cast<int64_t*>(wide.data) + (column + place), rows[i], wide.pitch);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const auto x = static_cast<uint32_t>((word(i, e / 2) + kRounders) >> e % 2 * 32);
          red_add(to + 16 * e, static_cast<int64_t>(__float2ll_rn(__uint_as_float(x))));
        }
      };

      if (over_[half] == 0) {  // the usual case, with no branch between its adds
#pragma unroll
        for (int i = 0; i < 4; ++i) add_narrow(i);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!is_wide(Keys::key(lane, 4 * half + i), half)) {
          add_narrow(i);
        } else if (rows[i] >= 0) {  // a dead slot's limit is 0
          add_wide(i);
        }
      }
    }
  }

 private:
  using Keys = gpu::SharedKeys<4>;

  static constexpr float kRounder = 3 << kMaxBits;
  static constexpr uint64_t kRounders = std::bit_cast<uint32_t>(kRounder) * 0x100000001ULL;

  static TERCET_DEVICE uint64_t join(uint32_t low, uint32_t high) {
    return low | uint64_t{high} << 32;
  }

  [[nodiscard]] TERCET_DEVICE bool is_wide(int key, int half) const {
    return (over_[half] >> key % 8 * 4 & 15) != 0;
  }

  float values_[32];
  unsigned over_[2];  // the lanes that found a value over its limit, among each eight keys
};

}  // namespace tercet::sparse_attention::sm90
