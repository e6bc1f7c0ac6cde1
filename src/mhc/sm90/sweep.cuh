// The frame of the two kernels that multiply by phi. A block owns a slice of the channels, in all
// four streams, and keeps that slice of phi in registers while tokens pass through a ring in shared
// memory, 16 to a step. Sums over channels leave in parts, one for each slice.
//
// The blocks of a slice take the steps in turn, so the whole grid moves through memory together.
//
// A warp works on pieces of 16 tokens by 16 channels. Lane 4 g + q has tokens g and g + 8, the two
// halves, and of each the channels from 4 q to 4 q + 3. That is the layout of mma's operands and
// results once a piece's channels are renumbered, which costs nothing if phi is loaded to match.
#pragma once

#include <algorithm>

#include "cuda/hopper.cuh"
#include "mhc/sm90/mixing.cuh"

namespace tercet::mhc::sm90 {

inline constexpr int kStepTokens = 16;
inline constexpr int kPieceChannels = 16;
inline constexpr int kSweepWarps = 8;
inline constexpr int kSweepThreads = kSweepWarps * kWarpThreads;
inline constexpr int kRowGroups = kUsualRows / 8;  // mma takes phi's rows eight at a time

using Quad = Packed<2>;

TERCET_DEVICE int own_token(int half) { return lane_index() / 4 + 8 * half; }

// One vector of a step's tokens. The padding spreads four tokens' pieces over all the banks.
template <int kChannels>
struct alignas(16) Slab {
  uint16_t rows[kStepTokens][kChannels + kPieceChannels];

  TERCET_DEVICE Quad& own(int piece, int half) {
    return *reinterpret_cast<Quad*>(
        &rows[own_token(half)][piece * kPieceChannels + lane_index() % 4 * 4]);
  }
};

// Merges a branch into the lane's channels of one token. `to` may be the sources.
template <class T, int kChannels>
TERCET_DEVICE void merge_piece(const Mixing& mixing, Slab<kChannels>* sources, Slab<kChannels>* to,
                               int piece, int half) {
  Quad own[kSources];
#pragma unroll
  for (int i = 0; i < kSources; ++i) own[i] = sources[i].own(piece, half);
#pragma unroll
  for (int j = 0; j < kStreams; ++j) to[j].own(piece, half) = merged<T>(mixing, own, j);
}

// Calls use(part) with bf16 fragments whose sum is exactly the given one.
template <class T, class Use>
TERCET_DEVICE void for_each_bf16_part(const Fragment& whole, Use use) {
  if constexpr (std::is_same_v<T, bf16>) {
    use(whole);
  } else {
    Fragment high, low;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const float2 pair = unpack<T>(whole.pairs[k]);
      const SplitPair parts = split(pair.x, pair.y);
      high.pairs[k] = parts.high;
      low.pairs[k] = parts.low;
    }
    use(high);
    use(low);
  }
}

// How many slices there are, and how many blocks share the tokens of each.
struct Schedule {
  int slices;
  int runs;

  // Takes the fewest waves of blocks that leave under a tenth of the SMs idle.
  static Schedule of(const Sizes& p, int slice_channels, const Launch& launch) {
    constexpr int kMaxWaves = 4;
    const int slices = ceil_div(p.width, slice_channels);
    int runs = 0;
    for (int waves = 1; waves <= kMaxWaves; ++waves) {
      const int places = waves * launch.multiprocessors();
      runs = std::max(places / slices, 1);
      if (10 * runs * slices >= 9 * places) break;
    }
    return {slices, std::min(runs, ceil_div(p.tokens, kStepTokens))};
  }

  [[nodiscard]] Grid grid(size_t shared_bytes) const {
    return {int64_t{slices} * runs, kSweepThreads, shared_bytes};
  }
};

// A step's tokens in a block's slice. What lies past the tensors' ends reads as zeros.
template <int kChannels>
class Step {
 public:
  TERCET_DEVICE Step(const Sizes& p, int slice, int first_token)
      : slice_(slice),
        first_token_(first_token),
        tokens_(min(kStepTokens, p.tokens - first_token)),
        channel_(slice * kChannels + own_channel()),
        has_channel_(channel_ < p.width) {}

  template <int kCount>
  TERCET_DEVICE void load(const Rows& from, Slab<kChannels>* to) const {
    for_each_chunk<kCount>(from, to, [](const uint16_t* global, uint16_t* shared, bool exists) {
      cp_async(shared_address(shared), global, exists ? 16 : 0);
    });
  }

  template <int kCount>
  TERCET_DEVICE void store(Slab<kChannels>* from, const Rows& to) const {
    for_each_chunk<kCount>(to, from, [](uint16_t* global, const uint16_t* shared, bool exists) {
      if (exists) *reinterpret_cast<uint4*>(global) = *reinterpret_cast<const uint4*>(shared);
    });
  }

  // Copies kBytes for each token into an array of records, from a byte of each record on.
  template <int kBytes, class Record>
  TERCET_DEVICE void load_records(const void* from, Record* to, int first_byte = 0) const {
    const int token = thread_index() / (kBytes / 16), byte = thread_index() % (kBytes / 16) * 16;
    if (token >= kStepTokens) return;
    const int64_t offset = int64_t{first_token_ + min(token, tokens_ - 1)} * kBytes + byte;
    cp_async(shared_address(to + token) + first_byte + byte,
             static_cast<const std::byte*>(from) + offset, token < tokens_ ? 16 : 0);
  }

  // The streams, and the branch that is to be merged into them.
  TERCET_DEVICE void load_sources(const PreInputs& p, Slab<kChannels>* sources,
                                  Mixing* mixing) const {
    constexpr int kRowBytes = kStreams * sizeof(float);
    load<kStreams>(p.x, sources);
    load<1>(p.previous.h_out, sources + kStreams);
    load_records<kStreams * kRowBytes>(p.previous.h_res, mixing);
    load_records<kRowBytes>(p.previous.h_post, mixing, kStreams * kRowBytes);
  }

  // Adds up what the warps found for each token, as this slice's part.
  template <int kCount>
  TERCET_DEVICE void store_sums(const float (&warp_sums)[kSweepWarps][kStepTokens * kCount],
                                const PartialSums& to) const {
    for (int i = thread_index(); i < tokens_ * kCount; i += kSweepThreads) {
      float sum = 0;
#pragma unroll
      for (const auto& own : warp_sums) sum += own[i];
      to.part(slice_)[int64_t{first_token_} * kCount + i] = sum;
    }
  }

 private:
  static constexpr int kRowChunks = kChannels / 8;
  static constexpr int kPassTokens = kSweepThreads / kRowChunks;

  static TERCET_DEVICE int own_channel() { return thread_index() % kRowChunks * 8; }

  template <int kCount, class Visit>
  TERCET_DEVICE void for_each_chunk(const Rows& rows, Slab<kChannels>* slabs, Visit visit) const {
#pragma unroll
    for (int pass = 0; pass < kStepTokens / kPassTokens; ++pass) {
      const int token = pass * kPassTokens + thread_index() / kRowChunks;
      const bool exists = has_channel_ && token < tokens_;
      uint16_t* global =
          rows.at<uint16_t>({0, exists ? first_token_ + token : 0}) + (exists ? channel_ : 0);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        visit(global + i * rows.head_stride, &slabs[i].rows[token][own_channel()], exists);
      }
    }
  }

  int slice_, first_token_, tokens_, channel_;
  bool has_channel_;
};

TERCET_DEVICE int own_slice(Schedule schedule) { return block_index() % schedule.slices; }
TERCET_DEVICE int own_run(Schedule schedule) { return block_index() / schedule.slices; }

// Takes each of the block's steps through load(step, stage), compute(stage) and store(step, stage).
// `prepare()` runs once, while the first loads are in flight.
template <int kChannels, class Stage, int kStages, class Prepare, class Load, class Compute,
          class Store>
TERCET_DEVICE void sweep(const Sizes& p, Schedule schedule, Stage (&ring)[kStages], Prepare prepare,
                         Load load, Compute compute, Store store) {
  const int slice = own_slice(schedule), stride = schedule.runs * kStepTokens;
  int next = own_run(schedule) * kStepTokens;
  const auto load_next = [&](Stage& stage) {
    if (next < p.tokens) load(Step<kChannels>(p, slice, next), stage);
    cp_async_commit();
    next += stride;
  };
  int token = next;
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) load_next(ring[i]);
  prepare();
#pragma unroll 1
  for (Cursor<kStages> at; token < p.tokens; token += stride, ++at) {
    cp_async_wait<kStages - 2>();
    __syncthreads();  // this step has landed, and the one before has been stored
    load_next(ring[at.previous_index()]);
    compute(ring[at.index]);
    __syncthreads();  // every warp's results are in shared memory
    store(Step<kChannels>(p, slice, token), ring[at.index]);
  }
}

// An element of phi, or 0 past its last row or channel.
TERCET_DEVICE float phi_at(const PreInputs& p, int row, int stream, int channel) {
  if (row >= p.rows() || channel >= p.width) return 0;
  return p.phi[int64_t{row} * p.columns() + (stream * p.width + channel)];
}

// Calls function.operator()<T, kMerges>().
template <class Function>
void with_form(const PreInputs& p, Function function) {
  with_half_type(p.dtype, [&]<class T>() {
    if (p.merges) {
      function.template operator()<T, true>();
    } else {
      function.template operator()<T, false>();
    }
  });
}

}  // namespace tercet::mhc::sm90
