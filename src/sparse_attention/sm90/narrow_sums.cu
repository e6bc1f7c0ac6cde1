#include "sparse_attention/sm90/narrow_sums.cuh"

namespace tercet::sparse_attention::sm90 {
namespace {

using namespace gpu;

// One warp clears one key's narrow sums and chooses their unit. The limit is the power of two above
// the largest of the sampled sums, and up to 4 times that if the key's adds are few. A key with too
// many adds for kLeastBits, or with nothing in the sample, keeps to the wide sums.
__global__ void __launch_bounds__(kPassThreads)
    choose_unit(KeySums sums, NarrowSums narrow, const unsigned* uses, int adds_per_use) {
  constexpr int kLeastBits = 17, kAmpleBits = 20;  // between the unit and that power of two
  const int64_t row = warp_in_grid();
  if (row >= sums.keys.count()) return;
  const int64_t* wide = static_cast<const int64_t*>(sums.data) + row * sums.pitch;
  int64_t* words = narrow.words + row * sums.pitch / 2;
  float largest = 0;
#pragma unroll 4
  for (int i = lane_index(); i < sums.pitch; i += kWarpThreads)
    largest = fmaxf(largest, fabsf(static_cast<float>(wide[i])));
  for (int i = lane_index(); i < sums.pitch / 2; i += kWarpThreads) words[i] = 0;
  largest = max_lanes(largest);
  if (lane_index() != 0) return;

  int count_bits = 0, sum_bits = 0;
  frexpf(static_cast<float>(uses[row]) * static_cast<float>(adds_per_use), &count_bits);
  frexpf(largest, &sum_bits);
  const int add_bits = min(31 - count_bits, NarrowUpdate::kMaxBits);
  const int shift = max(sum_bits - min(add_bits, kAmpleBits), 0);
  const bool representable = ldexpf(*sums.scale, -shift) >= std::numeric_limits<float>::min();
  const bool usable = largest > 0 && add_bits >= kLeastBits && representable;
  narrow.units[row] = {usable ? pack<bf16>(ldexpf(1, -shift), ldexpf(1, shift + add_bits)) : 0};
}

__global__ void __launch_bounds__(kPassThreads) widen(KeySums sums, NarrowSums narrow) {
  const int64_t row = warp_in_grid();
  if (row >= sums.keys.count() || narrow.units[row].bits == 0) return;
  const int64_t unit = __float2ll_rn(1 / narrow.units[row].ratio());
  const int lane = lane_index();
  int64_t* wide = static_cast<int64_t*>(sums.data) + row * sums.pitch + lane / 16 * 16 + lane;
  const int64_t* words = narrow.words + row * sums.pitch / 2 + lane;
#pragma unroll 4
  for (int column = 0; column < sums.pitch; column += kPanelSide) {
    const int64_t word = words[column / 2], low = static_cast<int32_t>(word);
    wide[column] += low * unit;
    wide[column + 16] += ((word - low) >> 32) * unit;
  }
}

}  // namespace

bool NarrowScratch::suits(const Inputs& p, const Launch& launch) {
  const int64_t slots = std::max(p.sets[0].selection.slots, p.sets[1].selection.slots);
  const bool countable = p.queries.length * slots <= std::numeric_limits<unsigned>::max();
  return launch.deterministic() && p.queries.count() >= Share::kSamplePeriod && countable;
}

NarrowScratch NarrowScratch::take(BackwardScratch& scratch, Launch& launch) {
  NarrowScratch narrow;
  for (int set = 0; set < kKeySets; ++set) {
    const int64_t keys = scratch.sums[set].keys.count();
    narrow.of_set[set] = {launch.take<int64_t>(keys * scratch.sums[set].pitch / 2),
                          launch.take<KeyUnit>(keys)};
    scratch.key_uses[set] = launch.take<unsigned>(keys);
  }
  return narrow;
}

void NarrowScratch::choose_units(const Inputs& p, const BackwardScratch& scratch,
                                 const Launch& launch) const {
  for (int set = 0; set < kKeySets; ++set) {
    const KeySums& sums = scratch.sums[set];
    enqueue(launch, choose_unit, warp_each(sums.keys.count()), sums, of_set[set],
            scratch.key_uses[set], ceil_div(p.heads, kPanelSide));
  }
}

void NarrowScratch::add_to_wide(const BackwardScratch& scratch, const Launch& launch) const {
  for (int set = 0; set < kKeySets; ++set) {
    const KeySums& sums = scratch.sums[set];
    enqueue(launch, widen, warp_each(sums.keys.count()), sums, of_set[set]);
  }
}

}  // namespace tercet::sparse_attention::sm90
