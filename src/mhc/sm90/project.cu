// m = phi u and the sum of squares, as a sweep. With a previous branch, u is merged from x in
// shared memory, rounded, and both projected and written out.
//
// A slice is 256 channels, two pieces to a warp, whose part of phi takes 96 registers as bf16 high
// and low parts. The streams are exact in bf16 operands, so only phi's 17th bit and on are lost.
#include "mhc/sm90/sweep.cuh"

namespace tercet::mhc {
namespace sm90 {
namespace {

constexpr int kWarpPieces = 2;
constexpr int kChannels = kSweepWarps * kWarpPieces * kPieceChannels;
constexpr int kStages = 4;
constexpr int kSums = kUsualRows + 1;

template <bool kMerges>
struct Storage {
  struct Stage {
    Slab<kChannels> sources[kMerges ? kSources : kStreams];
    Mixing mixing[kStepTokens];
  } ring[kStages];
  float warp_sums[kSweepWarps][kStepTokens * kSums];
};

TERCET_DEVICE int own_piece(int index) { return warp_index() * kWarpPieces + index; }

class Projection {
 public:
  TERCET_DEVICE void load_phi(const PreInputs& p, int slice) {
#pragma unroll
    for (int i = 0; i < kWarpPieces * kStreams; ++i) {
      const int channel =
          slice * kChannels + own_piece(i / kStreams) * kPieceChannels + lane_index() % 4 * 4;
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        const auto at = [&](int k) {
          return phi_at(p, 8 * group + lane_index() / 4, i % kStreams, channel + k);
        };
        phi_[i][group][0] = split(at(0), at(1));
        phi_[i][group][1] = split(at(2), at(3));
      }
    }
  }

  // Leaves the warp's sums for each token.
  template <class T>
  TERCET_DEVICE void apply(Slab<kChannels>* u, float* sums) const {
    float m[kRowGroups][4] = {}, squares[2] = {};
#pragma unroll
    for (int i = 0; i < kWarpPieces * kStreams; ++i) {
      Fragment tokens;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Quad quad = u[i % kStreams].own(own_piece(i / kStreams), half);
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          tokens.pairs[2 * k + half] = quad.pairs[k];
          squares[half] =
              add_dot(unpack<T>(quad.pairs[k]), unpack<T>(quad.pairs[k]), squares[half]);
        }
      }
      for_each_bf16_part<T>(tokens, [&](const Fragment& part) {
#pragma unroll
        for (int group = 0; group < kRowGroups; ++group) {
          const auto& phi = phi_[i][group];
          mma<bf16>(m[group], part, phi[0].low, phi[1].low);
          mma<bf16>(m[group], part, phi[0].high, phi[1].high);
        }
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* own = sums + own_token(half) * kSums;
      const float total = sum_lanes<4>(squares[half]);
      if (lane_index() % 4 == 0) own[kUsualRows] = total;
#pragma unroll
      for (int i = 0; i < 2 * kRowGroups; ++i) {
        own[i / 2 * 8 + lane_index() % 4 * 2 + i % 2] = m[i / 2][2 * half + i % 2];
      }
    }
  }

 private:
  SplitPair phi_[kWarpPieces * kStreams][kRowGroups][2];
};

template <class T, bool kMerges>
__global__ void __launch_bounds__(kSweepThreads, 1)
    project(const __grid_constant__ PreParams p, Schedule schedule, PartialSums sums) {
  using Stage = Storage<kMerges>::Stage;
  auto& shared = shared_storage<Storage<kMerges>>();
  Projection projection;
  const auto prepare = [&] { projection.load_phi(p, own_slice(schedule)); };
  const auto load = [&](const Step<kChannels>& step, Stage& stage) {
    if constexpr (kMerges) {
      step.load_sources(p, stage.sources, stage.mixing);
    } else {
      step.load<kStreams>(p.x, stage.sources);
    }
  };
  const auto compute = [&](Stage& stage) {
    if constexpr (kMerges) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Mixing mixing = stage.mixing[own_token(half)];
#pragma unroll
        for (int i = 0; i < kWarpPieces; ++i) {
          merge_piece<T>(mixing, stage.sources, stage.sources, own_piece(i), half);
        }
      }
    }
    projection.apply<T>(stage.sources, shared.warp_sums[warp_index()]);
  };
  const auto store = [&](const Step<kChannels>& step, Stage& stage) {
    if constexpr (kMerges) step.store<kStreams>(stage.sources, p.u);
    step.store_sums<kSums>(shared.warp_sums, sums);
  };
  sweep<kChannels>(p, schedule, shared.ring, prepare, load, compute, store);
}

}  // namespace
}  // namespace sm90

void pre_sm90(const PreParams& p, Launch& launch) {
  using namespace sm90;
  const Schedule schedule = Schedule::of(p, kChannels, launch);
  const PartialSums sums = PartialSums::take(launch, schedule.slices, int64_t{p.tokens} * kSums);
  with_form(p, [&]<class T, bool kMerges>() {
    if (launch.planning()) return;
    enqueue(launch, project<T, kMerges>, schedule.grid(sizeof(Storage<kMerges>)), p, schedule,
            sums);
  });
  enqueue_gates(p, sums, kSums, launch);
  enqueue_collapse(p, launch);
}

}  // namespace tercet::mhc
