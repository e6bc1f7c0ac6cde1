// The frame of the two kernels that multiply by phi. A block owns a slice of the channels, in all
// four streams, and keeps that slice of phi in registers while tokens pass through a ring in shared
// memory, 16 to a step. Sums over channels leave in parts, one for each slice.
//
// The blocks of a slice take the steps in turn, so the whole grid moves through memory together.
// Those that take the same steps, one for each slice, make a run.
//
// Eight workers, which are warps, compute on pieces of 16 tokens by 16 channels and never touch
// global memory. Sixteen movers, which are half warps, each bring in and take out one token of
// every step. Warps meet only at the ring's barriers, so a full memory queue stalls no arithmetic.
#pragma once

#include <algorithm>

#include "cuda/hopper.cuh"
#include "mhc/sm90/mixing.cuh"

namespace tercet::mhc::sm90 {

inline constexpr int kStepTokens = 16;
inline constexpr int kPieceChannels = 16;
inline constexpr int kWorkers = 8;
inline constexpr int kMoverLanes = 16;
inline constexpr int kRoleThreads = kWorkers * kWarpThreads;
inline constexpr int kSweepThreads = 2 * kRoleThreads;
inline constexpr int kRowGroups = kUsualRows / 8;  // mma takes phi's rows eight at a time
static_assert(kStepTokens * kMoverLanes == kRoleThreads);

// One vector of a step's tokens. The swizzle spreads eight tokens' chunks over all the banks.
template <int kChannels>
struct alignas(128) Slab {
  Chunk chunks[kStepTokens][kChannels / kChunkChannels];

  TERCET_DEVICE Chunk& at(int token, int chunk) { return chunks[token][chunk ^ token % 8]; }

  // For ldmatrix and stmatrix. pairs[2 k + half] is then in own_token(half) and the k-th chunk.
  TERCET_DEVICE uint32_t piece(int index) {
    return shared_address(&at(lane_index() % 16, 2 * index + lane_index() / 16));
  }
};

// A worker's lane has two tokens of each step.
TERCET_DEVICE int own_token(int half) { return lane_index() / 4 + 8 * half; }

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

// An element or a vector of phi, or zeros past its last row or channel.
template <class Value = float>
TERCET_DEVICE Value phi_at(const PreInputs& p, int row, int stream, int channel) {
  if (row >= p.rows() || channel >= p.width) return {};
  return *reinterpret_cast<const Value*>(p.phi + int64_t{row} * p.columns() +
                                         (stream * p.width + channel));
}

// How many slices there are, and how many blocks share the tokens of each.
struct Schedule {
  int slices;
  int runs;

  // Takes the fewest waves of blocks that leave under a tenth of the SMs idle.
  static Schedule of(const Sizes& p, int slice_channels, int max_waves, const Launch& launch) {
    const int slices = ceil_div(p.width, slice_channels);
    int runs = 0;
    for (int waves = 1; waves <= max_waves; ++waves) {
      const int places = waves * launch.multiprocessors();
      runs = std::max(places / slices, 1);
      if (10 * runs * slices >= 9 * places) break;
    }
    return {slices, std::min(runs, ceil_div(p.tokens, kStepTokens))};
  }

  [[nodiscard]] TERCET_HOST_DEVICE int blocks() const { return slices * runs; }
};

// A block's place in the schedule. `uniform` keeps the compiler from dividing again in every step.
struct Share {
  int slice, run, runs, steps;

  TERCET_DEVICE Share(const Sizes& p, Schedule schedule)
      : slice(uniform(block_index() % schedule.slices)),
        run(uniform(block_index() / schedule.slices)),
        runs(schedule.runs),
        steps(uniform(ceil_div(ceil_div(p.tokens, kStepTokens) - run, runs))) {}
};

// The stages, and the barriers that hand each from the movers to the workers and back.
template <class Stage, int kStages>
class Ring {
 public:
  // The whole block must call it.
  TERCET_DEVICE void init() {
    if (thread_index() < kStages) {
      loaded_[thread_index()].init(2 * kRoleThreads);
      computed_[thread_index()].init(kRoleThreads);
    }
    __syncthreads();
  }

  TERCET_DEVICE Stage& operator[](int step) { return stages_[place(step)]; }

  // A mover has finished with the stage's last step, and has started all its copies for this one.
  TERCET_DEVICE void announce_loads(int step) {
    loaded_[place(step)].arrive();
    loaded_[place(step)].arrive_after_copies();
  }

  TERCET_DEVICE Stage& wait_for_workers(int step) {
    computed_[place(step)].wait(static_cast<int>(static_cast<unsigned>(step) / kStages));
    return stages_[place(step)];
  }

  // A worker's loop.
  template <class Compute>
  TERCET_DEVICE void for_each_stage(int steps, Compute compute) {
#pragma unroll 1
    for (Cursor<kStages> at; steps > 0; --steps, ++at) {
      loaded_[at.index].wait(at.phase);
      compute(stages_[at.index]);
      computed_[at.index].arrive();
    }
  }

 private:
  static TERCET_DEVICE unsigned place(int step) { return static_cast<unsigned>(step) % kStages; }

  Stage stages_[kStages];
  Barrier loaded_[kStages], computed_[kStages];
};

// Gives the workers kWorkerRegisters and the movers the rest, and calls each one's function.
template <int kWorkerRegisters, class Work, class Move>
TERCET_DEVICE void take_roles(Work work, Move move) {
  constexpr int kLaunchRegisters = 65536 / kSweepThreads;
  if (warpgroup_index() < kRoleThreads / kWarpgroupThreads) {
    setmaxnreg<kWorkerRegisters, kLaunchRegisters>();
    work();
  } else {
    setmaxnreg<2 * kLaunchRegisters - kWorkerRegisters, kLaunchRegisters>();
    move();
  }
}

TERCET_DEVICE int mover_index() { return thread_index() / kMoverLanes % kStepTokens; }
TERCET_DEVICE int mover_lane() { return thread_index() % kMoverLanes; }

// A mover's token of one step, in the block's slice. What lies past the tensors' ends loads as
// zeros. A lane always takes the same chunks of a slab, so it can refill them as soon as they are
// out.
template <int kChannels>
class Cargo {
 public:
  static constexpr int kLaneChunks = kChannels / kChunkChannels / kMoverLanes;

  TERCET_DEVICE Cargo(const Sizes& p, const Share& share, int step)
      : token_((share.run + step * share.runs) * kStepTokens + mover_index()),
        channel_(share.slice * kChannels + mover_lane() * kChunkChannels),
        exists_(token_ < p.tokens),
        channels_left_(exists_ ? p.width - channel_ : 0) {
    __builtin_assume(token_ >= 0 && channel_ >= 0);
  }

  [[nodiscard]] TERCET_DEVICE int token() const { return token_; }
  [[nodiscard]] TERCET_DEVICE bool exists() const { return exists_; }
  [[nodiscard]] TERCET_DEVICE bool has_chunk(int index) const {
    return index * kChunkStride < channels_left_;
  }

  [[nodiscard]] TERCET_DEVICE Chunk* in(const Rows& rows, int stream, int index) const {
    return reinterpret_cast<Chunk*>(rows.at<uint16_t>({0, token_}, stream) + channel_) +
           index * kMoverLanes;
  }
  static TERCET_DEVICE Chunk& in(Slab<kChannels>& slab, int index) {
    return (&slab.at(mover_index(), mover_lane()))[index * kMoverLanes];
  }

  template <int kCount>
  TERCET_DEVICE void load(const Rows& from, Slab<kChannels>* to) const {
#pragma unroll
    for (int i = 0; i < kCount * kLaneChunks; ++i) {
      const int stream = i / kLaneChunks, index = i % kLaneChunks;
      cp_async(shared_address(&in(to[stream], index)), in(from, stream, index),
               from && has_chunk(index) ? 16 : 0);
    }
  }

  // Starts the same vectors on their way to L2, a line to a lane.
  template <int kCount>
  TERCET_DEVICE void prefetch(const Rows& from) const {
    constexpr int kLineChannels = 64, kLines = kChannels / kLineChannels;
    static_assert(kCount * kLines <= kMoverLanes);
    const int stream = mover_lane() / kLines;
    const int shift = mover_lane() % kLines * kLineChannels - mover_lane() * kChunkChannels;
    if (!exists_ || stream >= kCount || shift >= channels_left_) return;
    prefetch_line(from.at<uint16_t>({0, token_}, stream) + (channel_ + shift));
  }

  // Copies the token's entry in an array of Record.
  template <class Record>
  TERCET_DEVICE void load_record(const void* from, Record& to) const {
    const int byte = 16 * mover_lane();
    if (byte >= sizeof(Record)) return;
    cp_async(shared_address(&to) + byte,
             static_cast<const std::byte*>(from) + token_ * sizeof(Record) + byte,
             exists_ ? 16 : 0);
  }

  // The streams, and the branch that is to be merged into them.
  TERCET_DEVICE void load_sources(const PreInputs& p, Slab<kChannels>* sources,
                                  Mixing& mixing) const {
    load<kStreams>(p.x, sources);
    load<1>(p.previous.h_out, sources + kStreams);
    load_record(p.previous.h_res, reinterpret_cast<float (&)[kStreams * kStreams]>(mixing.weights));
    load_record(p.previous.h_post, mixing.weights[kStreams]);
  }

  template <int kCount>
  TERCET_DEVICE void store(Slab<kChannels>* from, const Rows& to) const {
#pragma unroll
    for (int index = 0; index < kLaneChunks; ++index) {
      if (!has_chunk(index)) break;
      Chunk chunks[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) chunks[i] = in(from[i], index);
#pragma unroll
      for (int i = 0; i < kCount; ++i) store_streaming(in(to, i, index), chunks[i]);
    }
  }

 private:
  static constexpr int kChunkStride = kMoverLanes * kChunkChannels;

  int token_, channel_;
  bool exists_;
  int channels_left_;
};

// Adds up a pair of neighbours in what each worker has found.
template <int kCount>
TERCET_DEVICE float2 sum_over_workers(const float (&sums)[kWorkers][kCount], int first) {
  float2 total{};
#pragma unroll
  for (const auto& own : sums) {
    const float2 pair = *reinterpret_cast<const float2*>(own + first);
    total = {total.x + pair.x, total.y + pair.y};
  }
  return total;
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
