// Parameter sinks on Hopper: the products of products.cuh, on a 128 x 128 tile of wgmma. Where
// the fused kernels apply, only `collect` runs here.
//
// Each of a block's two warpgroups owns 64 rows. All threads copy the operands into a ring of three
// stages (96 KiB), two steps ahead of the products. Two blocks of at most 128 registers share an
// SM, so that one's first and last trips to memory hide under the other's work.
#include "cuda/panel.cuh"
#include "sink_attention/products.cuh"
#include "sink_attention/sm90/fused.cuh"

namespace tercet::sink_attention::sm90 {
namespace {

using namespace gpu;

constexpr int kBlockThreads = 2 * kWarpgroupThreads;
constexpr int kStages = 3;

// One step of an operand: 128 rows or columns of the result, by a depth of 64.
using Step = Panel[2];

struct Storage {
  Step a[kStages], b[kStages];
};

// The row of memory that stands for a row of the matrix, or -1 for zeros.
template <class T>
TERCET_DEVICE int find_row(const Matrix<T>& m, int row) {
  if (row >= m.rows) return -1;
  return m.picks ? m.picks[row] : row;
}

// Eight threads copy each row of a panel. Rows must start on 16 bytes.
template <Sum kSum, class T>
TERCET_DEVICE void copy(Step& to, const Matrix<T>& m, int first_depth) {
  constexpr bool kDown = kSum == Sum::kDown;
  constexpr int kPassRows = kBlockThreads / 8, kPasses = kPanelSide / kPassRows;
  const int chunk = thread_index() % 8, own_row = thread_index() / 8;
  int rows[2][kPasses];  // found first, as no load moves past a copy
#pragma unroll
  for (int panel = 0; panel < 2; ++panel) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int first_row = kDown ? first_depth : panel * kPanelSide;
      rows[panel][pass] = find_row(m, first_row + pass * kPassRows + own_row);
    }
  }
#pragma unroll
  for (int panel = 0; panel < 2; ++panel) {
    const int column = chunk * 8 + (kDown ? panel * kPanelSide : first_depth);
    const int bytes = clamped(m.columns - column, 0, 8) * static_cast<int>(sizeof(T));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = rows[panel][pass];
      cp_async(shared_address(&to[panel].chunk(pass * kPassRows + own_row, chunk)),
               m.data + row * m.stride + column, row < 0 ? 0 : bytes);
    }
  }
}

template <Sum kSum>
TERCET_DEVICE Operand<kSum == Sum::kDown> operand(const Panel& panel) {
  return {across(panel).descriptor};
}

// Has the interface of gpu::Tile.
class WideTile {
 public:
  template <Sum kSumA, Sum kSumB, class T>
  TERCET_DEVICE void add(const Matrix<T>& a, const Matrix<T>& b, Storage& shared) {
    const int steps = ceil_div(kSumA == Sum::kDown ? a.rows : a.columns, kPanelSide);
    const int half = warpgroup_index();
    const auto fetch = [&](int step) {
      if (step < steps) {
        copy<kSumA>(shared.a[step % kStages], a, step * kPanelSide);
        copy<kSumB>(shared.b[step % kStages], b, step * kPanelSide);
      }
      cp_async_commit();
    };
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) fetch(step);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      cp_async_wait<kStages - 2>();
      fence_proxy_async();
      __syncthreads();  // this step has landed, and both warpgroups have left the last one's stage
      begin(values_);
      multiply<T>(values_, operand<kSumA>(shared.a[step % kStages][half]),
                  operand<kSumB>(shared.b[step % kStages][0]));
      wgmma_commit();
      fetch(step + kStages - 1);
      await(values_);
    }
    __syncthreads();  // the ring is free again
  }

  template <class Visit>
  TERCET_DEVICE void for_each_pair(Visit visit) {
    const int first_row = thread_index() / kWarpgroupThreads * kPanelSide;
#pragma unroll
    for (int i = 0; i < kTileColumns / 2; i += 2) {
      visit(first_row + accumulator_row(i), fragment_column(lane_index(), i), values_[i],
            values_[i + 1]);
    }
  }

  TERCET_DEVICE void store(float* to, int pitch) {
    for_each_pair([&](int row, int column, float left, float right) {
      *reinterpret_cast<float2*>(to + row * pitch + column) = {left, right};
    });
  }

 private:
  Accumulator<kTileColumns> values_ = {};
};

struct Tiling {
  using Tile = WideTile;
  static constexpr int kRows = 2 * kPanelSide;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kBlocks = 2;
  static constexpr size_t kDynamicBytes = sizeof(Storage);
  static constexpr bool kAligned = true;

  static TERCET_DEVICE Storage& storage() { return shared_storage<Storage>(); }
};

}  // namespace
}  // namespace tercet::sink_attention::sm90

void tercet::sink_attention::forward_sm90(const ForwardParams& p, Launch& launch) {
  if (!sm90::fuses(p)) {
    gpu::with_half_type(p.dtype, [&]<class T>() { forward<sm90::Tiling, T>(p, launch); });
  } else if (!launch.planning()) {
    sm90::merge_fused(p, launch);
  }
}

void tercet::sink_attention::backward_sm90(const BackwardParams& p, Launch& launch) {
  gpu::with_half_type(p.dtype, [&]<class T>() {
    if (!sm90::fuses(p)) return backward<sm90::Tiling, T>(p, launch);
    sum_gradients<sm90::Tiling, T>(
        p, launch, Slabs(p, 2 * sizeof(T)),
        [&](Slab slab, const Terms& terms) { sm90::differentiate_fused(p, launch, slab, terms); });
  });
}
