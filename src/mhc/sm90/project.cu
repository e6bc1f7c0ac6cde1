// Pre as a sweep that reads the streams once: m = phi u, the sum of squares, and the collapse. With
// a previous branch, u is merged from x in shared memory, rounded, and both projected and written
// out.
//
// A slice is 256 channels, two pieces to a worker, whose part of phi takes 96 registers as bf16
// high and low parts. The streams are exact in bf16 operands, so only phi's 17th bit and on are
// lost. The head has rows to spare, and keeps those bits in a second four: its d_alpha is a single
// sum, which often falls near zero.
//
// The movers collapse a step kLag steps after posting its sums, by when the run's other blocks have
// posted theirs. Nothing promises that those blocks are running, so a warp waits only so long. It
// then stops collapsing, and the kernel that derives the gates does the rest, to the same bits.
#include "mhc/sm90/exchange.cuh"

namespace tercet::mhc {
namespace sm90 {
namespace {

constexpr int kWorkerPieces = 2;
constexpr int kChannels = kWorkers * kWorkerPieces * kPieceChannels;
constexpr int kWorkerRegisters = 192;
constexpr int kLag = 2;
constexpr int kMaxPolls = 128;  // each takes about a microsecond
constexpr int kPollPauseNanoseconds = 100;

// A token's sums are its rows, a zero and the squares. A worker leaves all tokens' rows first.
constexpr int kSums = kUsualRows + 2;
constexpr int kFirstSquares = kStepTokens * kUsualRows;

struct Job : PreParams {
  Schedule schedule;
  PartialSums sums;
  Board board;
  int* collapsed_steps;  // by each warp of movers

  [[nodiscard]] TERCET_DEVICE int& own_collapsed_steps() const {
    return collapsed_steps[block_index() * kWorkers + warp_index() % kWorkers];
  }
};

template <bool kMerges>
struct Stage {
  Slab<kChannels> sources[kMerges ? kSources : kStreams];  // if merging, then u
  float sums[kWorkers][kStepTokens * kSums];
  Mixing mixing[kMerges ? kStepTokens : 1];
};

template <bool kMerges>
constexpr int kStages = kMerges ? 4 : 5;

template <bool kMerges>
using Storage = Ring<Stage<kMerges>, kStages<kMerges>>;

TERCET_DEVICE int own_piece(int index) { return warp_index() * kWorkerPieces + index; }

template <class T>
TERCET_DEVICE void merge_piece(Stage<true>& stage, int piece, Fragment (&u)[kStreams]) {
  Fragment sources[kSources];
#pragma unroll
  for (int i = 0; i < kSources; ++i) sources[i] = ldmatrix(stage.sources[i].piece(piece));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Mixing mixing = stage.mixing[own_token(half)];
    Packed<2> own[kSources];
#pragma unroll
    for (int i = 0; i < kSources; ++i)
      own[i] = {sources[i].pairs[half], sources[i].pairs[2 + half]};
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      const Packed<2> result = merged<T>(mixing, own, j);
      u[j].pairs[half] = result.pairs[0];
      u[j].pairs[2 + half] = result.pairs[1];
    }
  }
#pragma unroll
  for (int j = 0; j < kStreams; ++j) stmatrix(stage.sources[j].piece(piece), u[j]);
}

// What split() loses of two numbers, split in its turn.
TERCET_DEVICE SplitPair split_remainders(float first, float second) {
  const SplitPair parts = split(first, second);
  const float2 high = unpack<bf16>(parts.high), low = unpack<bf16>(parts.low);
  return split(first - high.x - low.x, second - high.y - low.y);
}

// A worker's pieces of phi.
class Projection {
 public:
  // A lane loads four channels at once, and trades two of them with its neighbour.
  TERCET_DEVICE Projection(const Job& p, int slice) {
    const int lane = lane_index();
    const auto load = [&](int i, int row) {
      const int channel = slice * kChannels + own_piece(i / kStreams) * kPieceChannels +
                          lane % 2 * kChunkChannels + lane / 2 % 2 * 4;
      return phi_at<float4>(p, row, i % kStreams, channel);
    };
#pragma unroll
    for (int i = 0; i < kWorkerPieces * kStreams; ++i) {
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        const float4 four = load(i, 8 * group + lane / 4);
        phi_[i][group][0] = split(four.x, four.y);
        phi_[i][group][1] = split(four.z, four.w);
      }
    }
    if (p.head && lane / 4 >= kStreams) {
#pragma unroll
      for (int i = 0; i < kWorkerPieces * kStreams; ++i) {
        const float4 four = load(i, lane / 4 - kStreams);
        phi_[i][0][0] = split_remainders(four.x, four.y);
        phi_[i][0][1] = split_remainders(four.z, four.w);
      }
    }
#pragma unroll
    for (int i = 0; i < kWorkerPieces * kStreams * kRowGroups; ++i) {
      auto& [first, second] = phi_[i / kRowGroups][i % kRowGroups];
      trade(first.high, second.high, 1);
      trade(first.low, second.low, 1);
    }
  }

  // Leaves the worker's sums for each token.
  template <class T, bool kMerges>
  TERCET_DEVICE void apply(Stage<kMerges>& stage) const {
    float m[kRowGroups][4] = {}, squares[2][4] = {};
#pragma unroll
    for (int piece = 0; piece < kWorkerPieces; ++piece) {
      Fragment u[kStreams];
      if constexpr (kMerges) {
        merge_piece<T>(stage, own_piece(piece), u);
      } else {
#pragma unroll
        for (int j = 0; j < kStreams; ++j)
          u[j] = ldmatrix(stage.sources[j].piece(own_piece(piece)));
      }
#pragma unroll
      for (int j = 0; j < kStreams; ++j) add<T>(u[j], piece * kStreams + j, m, squares);
    }
    float* sums = stage.sums[warp_index()];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* rows = reinterpret_cast<float2*>(sums + own_token(half) * kUsualRows);
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        rows[4 * group + lane_index() % 4] = {m[group][2 * half], m[group][2 * half + 1]};
      }
      // The squares are the diagonal of u u^T.
      const float total =
          lane_index() / 4 % 2 ? squares[half][2 * half + 1] : squares[half][2 * half];
      if (lane_index() % 4 == lane_index() / 8) {
        reinterpret_cast<float2*>(sums + kFirstSquares)[own_token(half)] = {0, total};
      }
    }
  }

 private:
  template <class T>
  TERCET_DEVICE void add(const Fragment& u, int index, float (&m)[kRowGroups][4],
                         float (&squares)[2][4]) const {
    mma<T>(squares[0], u, u.pairs[0], u.pairs[2]);
    mma<T>(squares[1], u, u.pairs[1], u.pairs[3]);
    for_each_bf16_part<T>(u, [&](const Fragment& part) {
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        const auto& phi = phi_[index][group];
        mma<bf16>(m[group], part, phi[0].low, phi[1].low);
        mma<bf16>(m[group], part, phi[0].high, phi[1].high);
      }
    });
  }

  SplitPair phi_[kWorkerPieces * kStreams][kRowGroups][2];
};

// Writes the slice's part of a token's sums, for the gates and on the board.
TERCET_DEVICE void post_sums(const Job& p, int slice, const Cargo<kChannels>& cargo,
                             const float (&sums)[kWorkers][kStepTokens * kSums]) {
  constexpr int kRowLanes = kUsualRows / 2, kPreLanes = kStreams / 2;
  const int lane = mover_lane();
  float2 pair = sum_over_workers(sums, lane < kRowLanes ? mover_index() * kUsualRows + 2 * lane
                                                        : kFirstSquares + 2 * mover_index());
  if (p.head) {
    const auto spare = [](float own) { return __shfl_xor_sync(kAllLanes, own, kPreLanes); };
    const float2 rest{spare(pair.x), spare(pair.y)};
    if (lane < kPreLanes) pair = {pair.x + rest.x, pair.y + rest.y};
  }
  if (!cargo.exists()) return;
  const int place = lane < kRowLanes ? lane : lane - kRowLanes + kPreLanes;
  if (!p.pre_mix && (lane < kPreLanes || lane == kRowLanes || lane == kRowLanes + 1)) {
    store_relaxed(p.board.at(cargo.token(), slice).pairs + place, pair);
  }
  if (lane < kSums / 2) {
    reinterpret_cast<float2*>(p.sums.part(slice) + int64_t{cargo.token()} * kSums)[lane] = pair;
  }
}

// source(stream, index) is a chunk of u. The whole warp must call it.
template <class T, class Source>
TERCET_DEVICE void collapse(const Job& p, const Cargo<kChannels>& cargo, float own_weight,
                            Source source) {
  float weights[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) weights[i] = __shfl_sync(kAllLanes, own_weight, i, kStreams);
#pragma unroll
  for (int index = 0; index < Cargo<kChannels>::kLaneChunks; ++index) {
    if (!cargo.has_chunk(index)) break;
    Chunk u[kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; ++i) u[i] = source(i, index);
    store_streaming(cargo.in(p.out.h_in, 0, index),
                    weighted_sum<T>(u, [&](int i) { return weights[i]; }));
  }
}

// Polls until both tokens of the warp have their weights. Returns false if it gives up.
TERCET_DEVICE bool await_weight(Weigher& weigher, int token, float& weight) {
#pragma unroll 1
  for (int polls = 0;; ++polls) {
    weight = weigher.weight(token);
    if (!__any_sync(kAllLanes, isnan(weight))) return true;
    if (polls == kMaxPolls) return false;
    if (polls > 0) __nanosleep(kPollPauseNanoseconds);
    weigher.request(token);
  }
}

template <class T, bool kMerges>
TERCET_DEVICE void move(const Job& p, const Share& share, Storage<kMerges>& ring) {
  const int steps = share.steps;
  const auto cargo_of = [&](int step) { return Cargo<kChannels>(p, share, step); };
  Weigher weigher(p, p.board);
  int collapsed = 0;
#pragma unroll 1
  for (int step = -kStages<kMerges>; step < steps; ++step) {
    if (const int ahead = step + kLag; ahead >= 0 && ahead < steps) {
      Stage<kMerges>& stage = ring.wait_for_workers(ahead);
      post_sums(p, share.slice, cargo_of(ahead), stage.sums);
      if constexpr (kMerges) cargo_of(ahead).template store<kStreams>(stage.sources, p.u);
    }
    if (float weight; step == collapsed && await_weight(weigher, cargo_of(step).token(), weight)) {
      collapse<T>(p, cargo_of(step), weight, [&](int i, int index) {
        return Cargo<kChannels>::in(ring[step].sources[i], index);
      });
      ++collapsed;
    }
    if (step + 1 == collapsed) weigher.request(cargo_of(collapsed).token());
    if (const int next = step + kStages<kMerges>; next < steps) {
      Stage<kMerges>& stage = ring[next];
      if constexpr (kMerges) {
        cargo_of(next).load_sources(p, stage.sources, stage.mixing[mover_index()]);
        // This ring is a stage shorter, so L2 stands in for one.
        cargo_of(next + 1).template prefetch<kStreams>(p.x);
        cargo_of(next + 1).template prefetch<1>(p.previous.h_out);
      } else {
        cargo_of(next).template load<kStreams>(p.x, stage.sources);
      }
      ring.announce_loads(next);
    }
  }
  if (lane_index() == 0) p.own_collapsed_steps() = collapsed;
}

template <class T, bool kMerges>
__global__ void __launch_bounds__(kSweepThreads, 1) project(const __grid_constant__ Job p) {
  auto& ring = shared_storage<Storage<kMerges>>();
  ring.init();
  const Share share(p, p.schedule);
  const auto work = [&] {
    const Projection projection(p, share.slice);
    ring.for_each_stage(share.steps, [&](Stage<kMerges>& stage) { projection.apply<T>(stage); });
  };
  take_roles<kWorkerRegisters>(work, [&] { move<T, kMerges>(p, share, ring); });
}

// The first blocks stand for the sweep's, and collapse what those left. The rest derive the gates.
template <class T>
__global__ void __launch_bounds__(kRoleThreads, 3) finish(const __grid_constant__ Job p) {
  if (const int block = block_index() - p.schedule.blocks(); block >= 0) {
    return derive_gates<kStreams, 2>(p, p.sums, kSums, nullptr, block);
  }
  const Share share(p, p.schedule);
  Weigher weigher(p, p.board);
#pragma unroll 1
  for (int step = p.own_collapsed_steps(); step < share.steps; ++step) {
    const Cargo<kChannels> cargo(p, share, step);
    weigher.request(cargo.token());
    collapse<T>(p, cargo, weigher.weight(cargo.token()),
                [&](int i, int index) { return *cargo.in(p.u, i, index); });
  }
}

}  // namespace
}  // namespace sm90

void pre_sm90(const PreParams& p, Launch& launch) {
  using namespace sm90;
  const Schedule schedule = Schedule::of(p, kChannels, 1, launch);  // a run must not span waves
  const Job job{p, schedule, PartialSums::take(launch, schedule.slices, int64_t{p.tokens} * kSums),
                Board::take(p, schedule.slices, launch),
                launch.take<int>(int64_t{schedule.blocks()} * kWorkers)};
  if (launch.planning() || p.tokens == 0) return;
  job.board.enqueue_clear(p, launch);
  with_form(p, [&]<class T, bool kMerges>() {
    enqueue(launch, project<T, kMerges>,
            {schedule.blocks(), kSweepThreads, sizeof(Storage<kMerges>)}, job);
    enqueue(launch, finish<T>, {schedule.blocks() + ceil_div(p.tokens, kGateTokens), kRoleThreads},
            job);
  });
}

}  // namespace tercet::mhc
