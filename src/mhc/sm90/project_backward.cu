// Pre's backward once dm is known, as a sweep:
//
//   d_phi += dm^T u
//   du[i]  = (phi^T dm)[i] + factors[i] dh_in + factors[4] u[i] + d_streams[i]
//
// With a previous branch, u is merged again from x rather than read, and du goes on through post's
// backward in fp32, so that neither touches global memory.
//
// A slice is 128 channels, one piece to a warp. Its parts of phi and of d_phi take 48 registers
// each. phi and dm come as bf16 high and low parts, and all four products of those are added.
#include "mhc/sm90/sweep.cuh"

namespace tercet::mhc {
namespace sm90 {
namespace {

constexpr int kChannels = kSweepWarps * kPieceChannels;
constexpr int kStages = 4;
constexpr int kMergingStages = 3;

struct Job : PreBackwardParams {
  Schedule schedule;
  const SplitRowGradients* d_m;
  const float* factors;
  PartialSums d_phi_runs, d_mixing;
};

struct alignas(16) Factors {
  float values[8];
};

// The padding keeps ldmatrix free of bank conflicts.
struct PaddedRowGradients {
  SplitRowGradients parts;
  uint4 padding;
};

template <bool kMerges>
struct Storage {
  struct Stage {
    Slab<kChannels> sources[kMerges ? kSources : kStreams];  // if merging, then their gradients
    Slab<kChannels> d_u[kStreams];                           // d_streams; if not merging, then du
    Slab<kChannels> d_h_in;
    PaddedRowGradients d_m[kStepTokens];
    Factors factors[kStepTokens];
    Mixing mixing[kStepTokens];
  } ring[kMerges ? kMergingStages : kStages];
  Slab<kChannels> merged[kStreams];
  float warp_sums[kSweepWarps][kStepTokens * kUsualMixing];
};

// A lane's share of du: [stream][pair of channels][2 half + channel in the pair].
using StreamGradients = float[kStreams][2][4];

// The warp's piece of phi, and of its gradient.
class Products {
 public:
  explicit TERCET_DEVICE Products(const Job& p)
      : first_channel_(own_slice(p.schedule) * kChannels + warp_index() * kPieceChannels) {}

  TERCET_DEVICE void load_phi(const Job& p) {
    const int column = lane_index() / 4;  // of mma's result; lane q gets columns 2 q and 2 q + 1
#pragma unroll
    for (int i = 0; i < 2 * kStreams; ++i) {
      const int channel = first_channel_ + column / 2 * 4 + i % 2 * 2 + column % 2;
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        const int row = 8 * group + lane_index() % 4 * 2;
        phi_[i / 2][i % 2][group] =
            split(phi_at(p, row, i / 2, channel), phi_at(p, row + 1, i / 2, channel));
      }
    }
  }

  // d_u += dm phi. The depth of each mma is a group's high parts and then its low parts.
  TERCET_DEVICE void add_stream_gradients(const PaddedRowGradients* d_m,
                                          StreamGradients& d_u) const {
#pragma unroll
    for (int i = 0; i < 2 * kRowGroups; ++i) {
      const Fragment left = ldmatrix(address(d_m, i / 2, i % 2 == 0));
#pragma unroll
      for (int k = 0; k < 2 * kStreams; ++k) {
        const SplitPair right = phi_[k / 2][k % 2][i / 2];
        mma<bf16>(d_u[k / 2][k % 2], left, right.high, right.low);
      }
    }
  }

  // d_phi^T += u^T dm
  template <class T>
  TERCET_DEVICE void add_phi_gradients(const PaddedRowGradients* d_m, const Slab<kChannels>* u) {
    Fragment right[kRowGroups];
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group)
      right[group] = ldmatrix<true>(address(d_m, group, false));
    const int lane = lane_index(), token = lane / 16 * 8 + lane % 8;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const uint16_t* row = &u[stream].rows[token][warp_index() * kPieceChannels + (lane & 8)];
      for_each_bf16_part<T>(ldmatrix<true>(shared_address(row)), [&](const Fragment& left) {
#pragma unroll
        for (int group = 0; group < kRowGroups; ++group) {
          mma<bf16>(d_phi_[stream][group], left, right[group].pairs[2], right[group].pairs[3]);
          mma<bf16>(d_phi_[stream][group], left, right[group].pairs[0], right[group].pairs[1]);
        }
      });
    }
  }

  TERCET_DEVICE void store_phi_gradients(const Job& p) const {
    float* to = p.d_phi_runs.part(own_run(p.schedule));
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
#pragma unroll
      for (int i = 0; i < 4 * kRowGroups; ++i) {
        const int row = fragment_column(lane_index(), i);
        const int channel = first_channel_ + fragment_row(lane_index(), i);
        if (row >= p.rows() || channel >= p.width) continue;
        to[int64_t{row} * p.columns() + (stream * p.width + channel)] =
            d_phi_[stream][i / 4][i % 4];
      }
    }
  }

 private:
  // For ldmatrix: a group of rows for both halves of the tokens, in one part and then the other.
  static TERCET_DEVICE uint32_t address(const PaddedRowGradients* d_m, int group, bool low_first) {
    const SplitRowGradients& parts = d_m[lane_index() % 16].parts;
    const bool low = (lane_index() < 16) == low_first;
    return shared_address((low ? parts.low : parts.high) + 4 * group);
  }

  int first_channel_;
  SplitPair phi_[kStreams][2][kRowGroups];
  float d_phi_[kStreams][kRowGroups][4] = {};
};

// The terms of du that need no phi.
template <class T, class Stage>
TERCET_DEVICE void start_stream_gradients(Stage& stage, Slab<kChannels>* u, bool has_d_streams,
                                          StreamGradients& d_u) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Factors factors = stage.factors[own_token(half)];
    const Quad d_h_in = stage.d_h_in.own(warp_index(), half);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      const Quad own = u[i].own(warp_index(), half);
      const Quad given = has_d_streams ? stage.d_u[i].own(warp_index(), half) : Quad{};
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        float2 sum = unpack<T>(given.pairs[k]);
        sum = multiply_add(factors.values[i], unpack<T>(d_h_in.pairs[k]), sum);
        sum = multiply_add(factors.values[kStreams], unpack<T>(own.pairs[k]), sum);
        d_u[i][k][2 * half] = sum.x;
        d_u[i][k][2 * half + 1] = sum.y;
      }
    }
  }
}

template <class T>
TERCET_DEVICE void round_stream_gradients(const StreamGradients& d_u, Slab<kChannels>* to) {
#pragma unroll
  for (int i = 0; i < 2 * kStreams; ++i) {
    const int half = i % 2;
    const auto pair = [&](int k) {
      return pack<T>(d_u[i / 2][k][2 * half], d_u[i / 2][k][2 * half + 1]);
    };
    to[i / 2].own(warp_index(), half) = {pair(0), pair(1)};
  }
}

// Replaces the sources by their gradients, and leaves the warp's sums for the weights'.
template <class T>
TERCET_DEVICE void unmerge(const StreamGradients& d_u, Storage<true>::Stage& stage, float* sums) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Mixing mixing = stage.mixing[own_token(half)];
    Quad sources[kSources];
#pragma unroll
    for (int i = 0; i < kSources; ++i) sources[i] = stage.sources[i].own(warp_index(), half);
    float d_mixing[kUsualMixing] = {};
    const auto d_y = [&](int j, int k) {
      return float2{d_u[j][k][2 * half], d_u[j][k][2 * half + 1]};
    };
    merge_backward<T>(mixing, d_y, sources, d_mixing);
#pragma unroll
    for (int i = 0; i < kSources; ++i) stage.sources[i].own(warp_index(), half) = sources[i];
    constexpr int kLaneSums = kUsualMixing / 4;
    sum_and_spread<2, 1, kUsualMixing>(d_mixing);
#pragma unroll
    for (int k = 0; k < kLaneSums; ++k) {
      sums[own_token(half) * kUsualMixing + lane_index() % 4 * kLaneSums + k] = d_mixing[k];
    }
  }
}

template <class T, bool kMerges>
__global__ void __launch_bounds__(kSweepThreads, 1)
    project_backward(const __grid_constant__ Job p) {
  using Stage = Storage<kMerges>::Stage;
  auto& shared = shared_storage<Storage<kMerges>>();
  const bool has_d_streams = static_cast<bool>(p.d_out.streams);
  Products products(p);
  const auto load = [&](const Step<kChannels>& step, Stage& stage) {
    if constexpr (kMerges) {
      step.load_sources(p, stage.sources, stage.mixing);
    } else {
      step.load<kStreams>(p.x, stage.sources);
    }
    if (has_d_streams) step.load<kStreams>(p.d_out.streams, stage.d_u);
    step.load<1>(p.d_out.h_in, &stage.d_h_in);
    step.load_records<sizeof(SplitRowGradients)>(p.d_m, stage.d_m);
    step.load_records<sizeof(Factors)>(p.factors, stage.factors);
  };
  const auto compute = [&](Stage& stage) {
    Slab<kChannels>* u = kMerges ? shared.merged : stage.sources;
    if constexpr (kMerges) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Mixing mixing = stage.mixing[own_token(half)];
        merge_piece<T>(mixing, stage.sources, u, warp_index(), half);
      }
      __syncwarp();  // ldmatrix reads what other lanes have merged
    }
    StreamGradients d_u;
    start_stream_gradients<T>(stage, u, has_d_streams, d_u);
    products.add_stream_gradients(stage.d_m, d_u);
    products.add_phi_gradients<T>(stage.d_m, u);
    if constexpr (kMerges) {
      unmerge<T>(d_u, stage, shared.warp_sums[warp_index()]);
    } else {
      round_stream_gradients<T>(d_u, stage.d_u);
    }
  };
  const auto store = [&](const Step<kChannels>& step, Stage& stage) {
    step.store<kStreams>(kMerges ? stage.sources : stage.d_u, p.d_x);
    if constexpr (kMerges) {
      step.store<1>(stage.sources + kStreams, p.d_previous.h_out);
      step.store_sums<kUsualMixing>(shared.warp_sums, p.d_mixing);
    }
  };
  sweep<kChannels>(p, p.schedule, shared.ring, [&] { products.load_phi(p); }, load, compute, store);
  products.store_phi_gradients(p);
}

}  // namespace
}  // namespace sm90

void pre_backward_sm90(const PreBackwardParams& p, Launch& launch) {
  using namespace sm90;
  const Schedule schedule = Schedule::of(p, kChannels, launch);
  const GateGradients gradients = GateGradients::take(p, launch);
  auto* d_m = launch.take<SplitRowGradients>(p.tokens);
  const Job job{
      p,
      schedule,
      d_m,
      gradients.factors,
      PartialSums::take(launch, schedule.runs, int64_t{p.rows()} * p.columns()),
      PartialSums::take(launch, schedule.slices, p.merges ? int64_t{p.tokens} * kUsualMixing : 0)};
  enqueue_collapse_backward(p, gradients.dots, launch);
  enqueue_gates_backward(p, gradients, d_m, launch);
  with_form(p, [&]<class T, bool kMerges>() {
    if (launch.planning()) return;
    enqueue(launch, project_backward<T, kMerges>, schedule.grid(sizeof(Storage<kMerges>)), job);
  });
  enqueue_totals(p, gradients, job.d_phi_runs, job.d_mixing, launch);
}

}  // namespace tercet::mhc
