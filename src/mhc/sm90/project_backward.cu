// Pre's backward once dm is known, as a sweep:
//
//   d_phi += dm^T u
//   du[i]  = (phi^T dm)[i] + factors[i] dh_in + factors[4] u[i] + d_streams[i]
//
// With a previous branch, u is merged again from x rather than read, and du goes on through post's
// backward in fp32, so that neither touches global memory.
//
// A slice is 128 channels, one piece to a worker. Its parts of phi and of d_phi take 48 registers
// each. phi and dm come as bf16 high and low parts.
#include "mhc/sm90/sweep.cuh"

namespace tercet::mhc {
namespace sm90 {
namespace {

constexpr int kChannels = kWorkers * kPieceChannels;
constexpr int kMaxWaves = 4;

struct Job : PreBackwardParams {
  Schedule schedule;
  const SplitRowGradients* d_m;
  const float* factors;
  PartialSums d_phi_runs, d_mixing;
};

// An odd number of chunks, so that those of eight tokens lie in different banks.
struct Record {
  SplitRowGradients d_m;
  Factors factors;
  Mixing mixing;
};
static_assert(sizeof(Record) % 32 == 16);

template <bool kMerges>
struct Stage {
  Slab<kChannels> sources[kMerges ? kSources : kStreams];  // if merging, then their gradients
  Slab<kChannels> d_streams[kStreams];                     // then u if merging, or else du
  Slab<kChannels> d_h_in;
  Record records[kStepTokens];
  float sums[kWorkers][kMerges ? kStepTokens * kUsualMixing : 1];
};

template <bool kMerges>
constexpr int kStages = kMerges ? 4 : 5;

template <bool kMerges>
constexpr int kWorkerRegisters = kMerges ? 216 : 192;

template <bool kMerges>
using Storage = Ring<Stage<kMerges>, kStages<kMerges>>;

// A lane's share of du: [stream][chunk of the piece][2 half + channel in the pair].
using StreamGradients = float[kStreams][2][4];

// A worker's piece of phi, and of its gradient.
class Products {
 public:
  TERCET_DEVICE Products(const Job& p, const Share& share) {
#pragma unroll
    for (int i = 0; i < 2 * kStreams; ++i) {
      const int channel = first_channel(share) + i % 2 * kChunkChannels + lane_index() / 4;
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        const int row = 8 * group + lane_index() % 4 * 2;
        phi_[i][group] = split(phi_at(p, row, i / 2, channel), phi_at(p, row + 1, i / 2, channel));
      }
    }
  }

  // d_u += dm phi. An mma's depth is two groups of rows, or both parts of the third.
  TERCET_DEVICE void add_stream_gradients(const Record* records, StreamGradients& d_u) const {
    const auto add = [&](const Fragment& d_m, auto first, auto second) {
#pragma unroll
      for (int i = 0; i < 2 * kStreams; ++i) mma<bf16>(d_u[i / 2][i % 2], d_m, first(i), second(i));
    };
    const auto high = [&](int group) { return [&, group](int i) { return phi_[i][group].high; }; };
    const auto low = [&](int group) { return [&, group](int i) { return phi_[i][group].low; }; };
    const Fragment high_pair = ldmatrix(address(records, 0, 1));
    const Fragment low_pair = ldmatrix(address(records, kRowGroups, 1));
    const Fragment high_third = ldmatrix(address(records, 2, 0));
    const Fragment low_third = ldmatrix(address(records, kRowGroups + 2, 0));
    add(high_pair, high(0), high(1));
    add(high_pair, low(0), low(1));
    add(low_pair, high(0), high(1));
    add(high_third, high(2), low(2));
    add(low_third, high(2), low(2));
  }

  // d_phi^T += u^T dm
  template <class T>
  TERCET_DEVICE void add_phi_gradients(const Record* records, Slab<kChannels>* u) {
    Fragment d_m[kRowGroups];  // each is two of the six chunks
#pragma unroll
    for (int i = 0; i < kRowGroups; ++i) d_m[i] = ldmatrix<true>(address(records, 2 * i, 1));
    const int lane = lane_index(), token = lane / 16 * 8 + lane % 8;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const uint32_t row = shared_address(&u[stream].at(token, 2 * warp_index() + lane / 8 % 2));
      for_each_bf16_part<T>(ldmatrix<true>(row), [&](const Fragment& left) {
#pragma unroll
        for (int chunk = 2 * kRowGroups - 1; chunk >= 0; --chunk) {
          const uint32_t* right = d_m[chunk / 2].pairs + chunk % 2 * 2;
          mma<bf16>(d_phi_[stream][chunk % kRowGroups], left, right[0], right[1]);
        }
      });
    }
  }

  TERCET_DEVICE void store_phi_gradients(const Job& p, const Share& share) const {
    float* to = p.d_phi_runs.part(share.run);
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
#pragma unroll
      for (int i = 0; i < 4 * kRowGroups; ++i) {
        const int row = fragment_column(lane_index(), i);
        const int channel = first_channel(share) + fragment_row(lane_index(), i);
        if (row >= p.rows() || channel >= p.width) continue;
        to[int64_t{row} * p.columns() + (stream * p.width + channel)] =
            d_phi_[stream][i / 4][i % 4];
      }
    }
  }

 private:
  static TERCET_DEVICE int first_channel(const Share& share) {
    return share.slice * kChannels + warp_index() * kPieceChannels;
  }

  // For ldmatrix: two chunks of dm for all tokens. It has the groups' high and then low parts.
  static TERCET_DEVICE uint32_t address(const Record* records, int first, int distance) {
    return shared_address(&records[lane_index() % 16].d_m) +
           16 * (first + lane_index() / 16 * distance);
  }

  SplitPair phi_[2 * kStreams][kRowGroups];
  float d_phi_[kStreams][kRowGroups][4] = {};
};

// For ldmatrix and stmatrix. pairs[i] is then in stream i, own_token(half) and the piece's chunk k.
TERCET_DEVICE uint32_t across(Slab<kChannels>* streams, int half, int k) {
  return shared_address(
      &streams[lane_index() / 8].at(8 * half + lane_index() % 8, 2 * warp_index() + k));
}

// Adds the terms of du that need no phi to one pair of channels, and returns it.
TERCET_DEVICE float2 with_own_terms(const float* d_u, const Factors& factors, int stream,
                                    float2 d_h_in, float2 u) {
  return multiply_add(factors.shares[0] + factors.shares[1], u,
                      multiply_add(factors.weights[stream], d_h_in, {d_u[0], d_u[1]}));
}

template <class T>
TERCET_DEVICE void finish_gradients(const StreamGradients& d_u, Stage<false>& stage) {
  const Fragment d_h_in = ldmatrix(stage.d_h_in.piece(warp_index()));
  const Factors factors[] = {stage.records[own_token(0)].factors,
                             stage.records[own_token(1)].factors};
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    Fragment own = ldmatrix(stage.sources[j].piece(warp_index()));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 sum = with_own_terms(d_u[j][i / 2] + i % 2 * 2, factors[i % 2], j,
                                        unpack<T>(d_h_in.pairs[i]), unpack<T>(own.pairs[i]));
      own.pairs[i] = pack<T>(sum.x, sum.y);
    }
    stmatrix(stage.d_streams[j].piece(warp_index()), own);
  }
}

// Leaves u, the sources' gradients in their place, and the worker's sums for the weights'.
template <class T>
TERCET_DEVICE void finish_gradients(const StreamGradients& d_u, Stage<true>& stage) {
  const Fragment d_h_in = ldmatrix(stage.d_h_in.piece(warp_index()));
  Fragment h_out = ldmatrix(stage.sources[kStreams].piece(warp_index()));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Factors factors = stage.records[own_token(half)].factors;
    const Mixing mixing = stage.records[own_token(half)].mixing;
    Fragment x[] = {ldmatrix(across(stage.sources, half, 0)),
                    ldmatrix(across(stage.sources, half, 1))};
    float d_mixing[kUsualMixing] = {};
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      auto& [a, b, c, d] = x[k].pairs;
      Packed<1> sources[kSources] = {{a}, {b}, {c}, {d}, {h_out.pairs[2 * k + half]}};
      Fragment u;
      float2 d_y[kStreams];
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        const float2 exact =
            weighted_pair<T>(sources, 0, [&](int i) { return mixing.weights[i][j]; });
        u.pairs[j] = pack<T>(exact.x, exact.y);
        d_y[j] = with_own_terms(d_u[j][k] + 2 * half, factors, j,
                                unpack<T>(d_h_in.pairs[2 * k + half]), exact);
      }
      stmatrix(across(stage.d_streams, half, k), u);
      merge_backward<T>(mixing, [&](int j, int /*pair*/) { return d_y[j]; }, sources, d_mixing);
#pragma unroll
      for (int i = 0; i < kStreams; ++i) x[k].pairs[i] = sources[i].pairs[0];
      h_out.pairs[2 * k + half] = sources[kStreams].pairs[0];
      stmatrix(across(stage.sources, half, k), x[k]);
    }
    constexpr int kLaneSums = kUsualMixing / 4;
    sum_and_spread<2, 1, kUsualMixing>(d_mixing);
    float* sums = stage.sums[warp_index()] + own_token(half) * kUsualMixing;
#pragma unroll
    for (int k = 0; k < kLaneSums; ++k) sums[lane_index() % 4 * kLaneSums + k] = d_mixing[k];
  }
  stmatrix(stage.sources[kStreams].piece(warp_index()), h_out);
  __syncwarp();  // d_phi reads what other lanes have merged
}

template <class T, bool kMerges>
TERCET_DEVICE void work(const Job& p, const Share& share, Storage<kMerges>& ring) {
  Products products(p, share);
  ring.for_each_stage(share.steps, [&](Stage<kMerges>& stage) {
    StreamGradients d_u;
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      const Fragment given = ldmatrix(stage.d_streams[j].piece(warp_index()));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack<T>(given.pairs[i]);
        d_u[j][i / 2][i % 2 * 2] = pair.x;
        d_u[j][i / 2][i % 2 * 2 + 1] = pair.y;
      }
    }
    __syncwarp();  // other lanes will write over d_streams
    products.add_stream_gradients(stage.records, d_u);
    finish_gradients<T>(d_u, stage);
    products.add_phi_gradients<T>(stage.records, kMerges ? stage.d_streams : stage.sources);
  });
  products.store_phi_gradients(p, share);
}

template <bool kMerges>
TERCET_DEVICE void load(const Job& p, const Cargo<kChannels>& cargo, Stage<kMerges>& stage) {
  Record& record = stage.records[mover_index()];
  if constexpr (kMerges) {
    cargo.load_sources(p, stage.sources, record.mixing);
  } else {
    cargo.load<kStreams>(p.x, stage.sources);
  }
  cargo.load<kStreams>(p.d_out.streams, stage.d_streams);
  cargo.load<1>(p.d_out.h_in, &stage.d_h_in);
  cargo.load_record(p.d_m, record.d_m);
  cargo.load_record(p.factors, record.factors);
}

template <bool kMerges>
TERCET_DEVICE void store(const Job& p, int slice, const Cargo<kChannels>& cargo,
                         Stage<kMerges>& stage) {
  cargo.store<kStreams>(kMerges ? stage.sources : stage.d_streams, p.d_x);
  if constexpr (kMerges) {
    cargo.store<1>(stage.sources + kStreams, p.d_previous.h_out);
    const int first = 2 * mover_lane();
    if (!cargo.exists() || first >= kUsualMixing) return;
    float* to = p.d_mixing.part(slice) + int64_t{cargo.token()} * kUsualMixing;
    *reinterpret_cast<float2*>(to + first) =
        sum_over_workers(stage.sums, mover_index() * kUsualMixing + first);
  }
}

template <bool kMerges>
TERCET_DEVICE void move(const Job& p, const Share& share, Storage<kMerges>& ring) {
  const int steps = share.steps;
#pragma unroll 1
  for (int step = -kStages<kMerges>; step < steps; ++step) {
    if (step >= 0) store(p, share.slice, {p, share, step}, ring.wait_for_workers(step));
    if (const int next = step + kStages<kMerges>; next < steps) {
      load(p, {p, share, next}, ring[next]);
      ring.announce_loads(next);
    }
  }
}

template <class T, bool kMerges>
__global__ void __launch_bounds__(kSweepThreads, 1)
    project_backward(const __grid_constant__ Job p) {
  auto& ring = shared_storage<Storage<kMerges>>();
  ring.init();
  const Share share(p, p.schedule);
  take_roles<kWorkerRegisters<kMerges>>([&] { work<T, kMerges>(p, share, ring); },
                                        [&] { move<kMerges>(p, share, ring); });
}

}  // namespace
}  // namespace sm90

void pre_backward_sm90(const PreBackwardParams& p, Launch& launch) {
  using namespace sm90;
  const Schedule schedule = Schedule::of(p, kChannels, kMaxWaves, launch);
  const GateGradients gradients = GateGradients::take(p, launch);
  auto* d_m = launch.take<SplitRowGradients>(p.tokens);
  const Job job{
      p,
      schedule,
      d_m,
      gradients.factors,
      PartialSums::take(launch, schedule.runs, int64_t{p.rows()} * p.columns()),
      PartialSums::take(launch, schedule.slices, p.merges ? int64_t{p.tokens} * kUsualMixing : 0)};
  enqueue_weight_gradients(p, gradients, d_m, launch);
  with_form(p, [&]<class T, bool kMerges>() {
    if (launch.planning()) return;
    enqueue(launch, project_backward<T, kMerges>,
            {schedule.blocks(), kSweepThreads, sizeof(Storage<kMerges>)}, job);
  });
  enqueue_totals(p, gradients, job.d_phi_runs, job.d_mixing, launch);
}

}  // namespace tercet::mhc
